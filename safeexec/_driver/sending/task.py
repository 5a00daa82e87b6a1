"""A job is what one `submit` or `map` has pickled. A task is a run of its calls, with a future."""

import bisect
import itertools
import os
import sys
import time
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safeexec._backends.base import Backend
from safeexec._compat import jax_presence
from safeexec._driver.call import Call
from safeexec._driver.dispatcher import FutureFactory
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.sending.spool import Spool
from safeexec._errors import TaskTimeoutError, WorkerDiedError, explained
from safeexec._protocol import messages, plain
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._system import this_process

if TYPE_CHECKING:
    from safeexec._driver.sending.assignment import Worker
    from safeexec._driver.sending.batching import Batch

# Of the arguments of a `map` in one task.
_MAX_ARGUMENT_BYTES = 1 << 18
_numbers = itertools.count(1)


class Site(NamedTuple):
    """What the jobs of one executor have in common."""

    spool: Spool
    folder: str  # the spool's
    stack_folder: str  # where a worker that runs out of time leaves its stack
    owner: bytes
    disk_cache: tuple[str, int]  # its folder and its limit
    backend: Backend


class Job:
    """Holds the files and objects that its tasks need. It keeps none of the call's large buffers."""

    spare_keys: Collection[bytes] = ()  # of blobs that are made only if a worker asks for them

    def __init__(
        self,
        call: Call,
        options: Options,
        site: Site,
        *,
        calls: plain.Calls | None = None,
        new_future: FutureFactory | None = None,
        is_chunk: bool = False,
        is_initializer: bool = False,
    ) -> None:
        """`calls` are the arguments of a `map`, which take the place of those in `call`."""
        self.options, self.site, self.calls, self.new_future = options, site, calls, new_future
        self.name, self.label, self.route, self.jits = call.name, call.label, call.route, call.jits
        self.state, self.originals, self.inputs = call.state, call.originals, call.inputs
        self.hints: dict[str, Any] = {}
        self.gives_list = is_chunk or bool(calls)
        #: Equal for jobs whose calls are likely to take as long.
        self.kind: Hashable = (self.route, len(call.stream)) if calls else self.route
        self.created = time.time()
        self._may_hand_back = not site.backend.holds_queue
        self._blobs, self._spare_blob = call.blobs, call.spare_blob
        self._kept_alive = call.classes, call.handles
        self._files, self.bytes_sent = site.spool.add_blobs(call.blobs)
        head, middle, tail = call.split_stream()
        self._buffers = []
        for buffer in call.buffers if middle is None else (*call.buffers, middle):
            file, written = site.spool.add_buffer(buffer)
            self._buffers.append(file)
            self.bytes_sent += written
        self.stream_ends = head, tail
        self.count = len(calls.offsets) - 1 if calls else 1
        #: The fields of a `Request` that all its tasks share, which are those from `driver` on.
        self.fields = (
            this_process.token(),
            site.owner,
            site.folder,
            site.disk_cache if options.cache else None,
            sys.modules["jax"].config.jax_compilation_cache_dir if jax_presence.imported() else None,
            is_initializer,
            call.state_header,
            call.log_levels.key,
            [file.key for file in self._files + self._buffers],
            None if middle is None else self._buffers[-1].key,
            [(file.key, not each.readonly) for file, each in zip(self._buffers, call.buffers, strict=False)],
            is_chunk,
            call.mutable,
            call.plain,
            self._may_hand_back,
        )
        if not is_initializer:
            call.buffers, call.stream = (), b""  # `spare_blob` keeps the call alive.

    @property
    def may_share(self) -> bool:
        """Whether its calls may share a round trip. A timeout, a hint or a cluster's job is for one."""
        backend = self.site.backend
        # An unknown executor may count its tasks, or give each a process of its own.
        is_allowed = backend.reads_late or bool(
            self.calls and self._may_hand_back and backend.workers_persist
        )
        return is_allowed and self.options.timeout is None and not self.hints

    def all_blobs(self) -> list[Blob]:
        """What a worker that cannot see the driver's files needs."""
        buffers = (file.as_blob() for file in dict.fromkeys(self._buffers))
        return [*blobs.closure(self._blobs), *buffers, *map(self._spare_blob, self.spare_keys)]

    def is_spooled(self) -> bool:
        return all(file.is_written for file in (*self._files, *self._buffers))


class Task:
    """The calls of `job` from `start` up to `stop`. One of a `map` is split as workers become free."""

    request = b""  # as it was last sent
    sent_at = 0.0
    worker: "Worker | None" = None  # where it is now, if safeexec chose
    batch: "Batch | None" = None
    deaths = failures = misses = 0
    is_interrupted = False

    def __init__(self, job: Job, future: TaskFuture[Any], start: int = 0, stop: int | None = None) -> None:
        self.job, self.future, self.number = job, future, next(_numbers)
        self.start, self.stop = start, stop or job.count

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, size: int) -> "Task | None":
        """Keep at most `size` calls, and return the rest as a new task, if there are any."""
        job = self.job
        if job.calls is None or job.new_future is None:
            return None
        offsets = job.calls.offsets
        fitting = bisect.bisect(offsets, offsets[self.start] + _MAX_ARGUMENT_BYTES) - 1
        cut = max(self.start + 1, min(self.start + size, fitting))
        if cut >= self.stop:
            return None
        rest = Task(job, job.new_future(cut), cut, self.stop)
        rest.deaths, self.stop = self.deaths, cut
        return rest

    def request_bytes(self) -> int:
        """Roughly."""
        (head, tail), calls = self.job.stream_ends, self.job.calls
        return len(head) + len(tail) + (calls.offsets[self.stop] - calls.offsets[self.start] if calls else 0)

    def pack(self) -> bytes:
        job, seconds = self.job, self.job.options.timeout
        timeout = None if seconds is None else (seconds, self._stack_file())
        calls = job.calls.pack(self.start, self.stop) if job.calls else b""
        fields = self.number, self.start, self.stop - self.start, timeout, *job.fields
        return b"".join(messages.pack(fields, [*job.stream_ends, calls]))

    def fail(self, error: BaseException) -> None:
        self.future.fail(explained(error))

    def timeout_error(self, cause: str) -> TaskTimeoutError | None:
        """For a task that has no reply: the error to give if that is because its time ran out."""
        if (seconds := self.job.options.timeout) is None:
            return None
        stack = self.take_stack()
        # A worker on another host leaves no file, so the clock must tell.
        is_far = stack is None and self.worker is not None and self.worker.lacks_files
        if not (stack or (is_far and time.monotonic() - self.sent_at >= seconds)):
            return None
        error = TaskTimeoutError(f"{self.job.label} was ended after its timeout of {seconds:g} s.")
        error.add_note(stack.partition("\n")[2].rstrip() if stack else cause)
        return error

    def after_death(self, cause: str, retries: int) -> BaseException | None:
        """The error that ends this task now that its worker has died, or None if it may run again."""
        self.deaths += 1
        if self.deaths <= retries:
            return None
        attempts = f" in each of {self.deaths} attempts" if self.deaths > 1 else ""
        return WorkerDiedError(
            f"The worker died while running {self.job.label}{attempts}: {cause}. Look in its log. If the "
            "task is safe to repeat, submit it through options(retries=...)."
        )

    def take_stack(self) -> str | None:
        """What the worker's watchdog wrote, which is empty unless time ran out. Deletes its file."""
        try:
            stack = Path(self._stack_file()).read_text(errors="replace")
            os.unlink(self._stack_file())
        except OSError:
            return None
        return stack

    def _stack_file(self) -> str:
        site = self.job.site
        return f"{site.stack_folder}/timeout-{site.owner.hex()}-{self.number}"
