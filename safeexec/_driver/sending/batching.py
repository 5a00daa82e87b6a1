"""Short calls share a round trip, in batches of about 20 ms of work.

`BatchSizes` learns how many calls that is. The calls of a `map` are cut into tasks of that size, and tasks
from `submit` are joined up to it. A worker hands back what is left of a batch that turns out slow.
"""

import math
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from safeexec._driver.sending.task import Job, Task
from safeexec._protocol import messages
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

_TARGET_SECONDS = 0.02
# A `map` that is over this soon goes to one worker, if it has enough calls to make up for a slow one.
_ROUND_TRIP_SECONDS, _MIN_CALLS_PER_SLOT = 0.001, 4
_MAX_GROWTH = 8
_MAX_BYTES = 1 << 18
# Where nothing can be handed back, each worker's share comes in this many batches, so they end together.
_BATCHES_PER_WORKER = 8
# And no more tasks than this are joined there, since their futures end together.
_MAX_JOINED = 32


class BatchSizes:
    """For each kind of job, how many calls fit in a batch, going by its latest reply. Thread safe."""

    def __init__(self) -> None:
        self._known: LRU[Hashable, tuple[int, float]] = LRU(4096)  # with the seconds that each call took

    def learn(self, job: Job, calls: int, seconds: float) -> None:
        if job.may_share:
            each, before = max(seconds / (calls if job.calls else 1), 1e-7), self.most(job)
            # A few quick calls say little about thousands.
            limit = max(before, _MAX_GROWTH * (calls if job.calls else before))
            self._known.put(job.kind, (max(1, min(int(_TARGET_SECONDS / each), limit)), each))

    def _recall(self, job: Job) -> tuple[int, float]:
        return (job.may_share and self._known.get(job.kind)) or (1, math.inf)

    def most(self, job: Job) -> int:
        return self._recall(job)[0]

    def of_map(self, job: Job, left: int, slots: int) -> int:
        """How many of the `left` calls of a `map` go next. Batches shrink towards its end."""
        (most, each), count = self._recall(job), job.count
        if _MIN_CALLS_PER_SLOT * slots <= count <= most and count * each < _ROUND_TRIP_SECONDS:
            return count
        share = math.ceil(count / slots)
        return share if share <= most else max(1, min(most, left // (2 * slots)))

    def without_hand_back(self, job: Job, backlog: int, slots: int) -> int:
        """For an engine that holds the queue, and so may be closed by the time that calls came back."""
        share = backlog // (_BATCHES_PER_WORKER * slots)
        return min(share if job.calls else min(share, _MAX_JOINED), self.most(job)) if share > 1 else 1


class Batch:
    """The tasks of one round trip.

    An open one takes more tasks until the engine turns it into bytes, which a process pool does only when a
    worker is about to be free. So they are in the engine's queue all along, and can still be cancelled.
    """

    inner: Future[Any] | None = None  # the back end's future, until that has ended
    is_sent = is_interrupted = False

    def __init__(self, task: Task, *, is_open: bool) -> None:
        self.kind = task.job.kind
        self._tasks, self._bytes, self._is_open = [task], len(task.request), is_open
        self._seconds = math.inf if task.worker is None else messages.HAND_BACK_SECONDS
        self._lock = Lock()
        task.batch = self

    def admit(self, task: Task, size: int) -> bool:
        """Add `task`, unless this batch has left, is of another kind, or has `size` tasks."""
        with self._lock:
            if not self._is_open or task.job.kind != self.kind or len(self._tasks) >= size:
                return False
            if self._bytes + len(task.request) > _MAX_BYTES:
                return False
            task.batch = self
            self._bytes += len(task.request)
            self._tasks.append(task)
            return True

    def __bytes__(self) -> bytes:
        """Closes the batch. A task that was cancelled meanwhile goes as an empty request."""
        with self._lock:
            self._is_open = False
            requests = [task.request if task.future.start() else b"" for task in self._tasks]
        return b"".join(messages.join_batch(requests, self._seconds))

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)

    def take(self) -> list[Task]:
        """Its tasks, for the first caller only."""
        with self._lock:
            tasks, self._tasks, self._is_open, self.inner = self._tasks, [], False, None
            return tasks
