"""Where tasks wait if the back end can address a worker, as `pool()` and dask can.

They wait here, where they can be cancelled, until a worker is about to be free. `Routing` holds that state.
Any thread may post a change to it, and the router's own thread makes the changes in order.
"""

import collections
import contextlib
import copy
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from safeexec import _worker
from safeexec._backends.base import Backend
from safeexec._driver.futures import TaskFuture
from safeexec._driver.sending.assignment import Assignment, Routing, Worker
from safeexec._driver.sending.batching import Batch, BatchSizes
from safeexec._driver.sending.task import Task

# A socket takes this much in one piece, so Ctrl-C cannot leave half of it sent.
_MAX_DIRECT_BYTES = 1 << 14


class Router:
    """`send(worker, task, batch_size)` hands a task to the back end. `check_open` raises if it is closed."""

    def __init__(
        self,
        backend: Backend,
        sizes: BatchSizes,
        send: Callable[[Worker, Task, int], None],
        check_open: Callable[[], None],
    ) -> None:
        self._backend, self._send, self._check_open = backend, send, check_open
        self._routing = Routing(backend, sizes)
        self._changes: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]] = collections.deque()
        self._alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the thread
        self._lock = threading.Lock()  # held by whoever changes the routing
        self._blocked: set[Task] = set()  # waiting for the dask futures among their arguments

    def start(self) -> None:
        # Made only now: Python 3.13.0 cannot start a thread that was made before a fork.
        self._thread = threading.Thread(target=self._loop, name="safeexec-router", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._alarm.put(False)
        self._thread.join()

    # From any thread

    def call_soon(self, change: Callable[..., object], *args: Any) -> None:
        self._changes.append((change, args))
        self._alarm.put(True)

    def _call_now(self, change: Callable[..., object], *args: Any) -> bool:
        """Waking the thread costs as much as an empty task, so skip it if no other task is concerned."""
        if self._routing.queues or self._changes:
            return False
        acquired: list[bool] = []
        try:
            acquired.extend(map(self._lock.acquire, [False]))  # No Ctrl-C can come between these two.
            if not acquired[0] or self._routing.queues or self._changes:
                return False
            change(*args)
            return True
        finally:
            if acquired and acquired[0]:
                self._lock.release()

    def enqueue(self, tasks: Sequence[Task]) -> None:
        first = tasks[0]
        is_simple = len(tasks) == 1 and not first.job.inputs and first.request_bytes() < _MAX_DIRECT_BYTES
        if not (is_simple and self._call_now(self._place_one, first)):
            self.call_soon(self._admit, *tasks)

    def _place_one(self, task: Task) -> None:
        try:
            if assignment := self._routing.assign_at_once(task):
                self._hand_over(assignment)
            else:
                self._routing.enqueue(task)
            self._place() if self._routing.queues else self._backend.flush_tasks()
        except BaseException as error:  # Ctrl-C, at any point.
            self.call_soon(self._fail_unsent, error)
            raise
        if self._routing.wake_at < math.inf:
            self._alarm.put(True)

    def release(self, task: Task, *seconds: float) -> None:
        """`task` has left its worker, having run and compiled for so many `seconds`."""
        if not self._call_now(self._routing.release, task, *seconds):
            self.call_soon(self._routing.release, task, *seconds)

    def put_back(self, task: Task) -> None:
        self.call_soon(self._routing.put_back, task)

    def set_slots(self, slots: Mapping[Hashable, int]) -> None:
        self.call_soon(self._routing.set_slots, slots)

    def remove(self, worker: Hashable, give_up: Callable[[Batch], None]) -> None:
        """`give_up` is called with each batch that the worker still has."""

        def change() -> None:
            for task in reversed(self._routing.remove(worker)):
                if task.batch is not None:
                    give_up(task.batch)

        self.call_soon(change)

    def abandon(self, error: BaseException) -> None:
        self.call_soon(self._fail_all, error)

    def forget(self, keys: list[bytes]) -> None:
        """Have the workers that were sent these blobs free them."""

        def change() -> None:
            if self._routing.forget(keys):
                self._backend.broadcast(_worker.forget, b"".join(keys))

        self.call_soon(change)

    def placed_tasks_of(self, future: TaskFuture[Any]) -> list[Task]:
        return [task for task in self._routing.placed() if task.future is future]

    def count_waiting(self) -> dict[str, int]:
        return self._routing.count_waiting()

    # Under the lock

    def _loop(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        """Sleep until there are changes, and make them. False after the last one."""
        pause, goes_on = self._routing.wake_at - time.time(), True
        with contextlib.suppress(queue.Empty):
            goes_on = self._alarm.get(timeout=None if pause == math.inf else max(0.0, pause))
        while goes_on and not self._alarm.empty():
            goes_on = self._alarm.get()
        with self._lock:
            try:
                while self._changes:
                    change, args = self._changes.popleft()
                    change(*args)
                self._place()
            except BaseException as error:  # Such as from a third party's back end.
                self._fail_all(error)
                self._alarm.put(True)
        return goes_on

    def _admit(self, *tasks: Task) -> None:
        for task in tasks:
            # A task that was placed before its dask futures are done would keep a worker idle.
            pending = next((each for each in task.job.inputs if not each.done()), None)
            if pending is None:
                self._blocked.discard(task)
                self._routing.enqueue(task)
            else:
                self._blocked.add(task)
                pending.add_done_callback(lambda _, task=task: self.call_soon(self._admit, task))

    def _place(self) -> None:
        routing = self._routing
        routing.wake_at = math.inf
        if not routing.queues:
            return
        try:
            self._check_open()
        except Exception as error:
            self._fail_waiting(error)
        while assignment := routing.assign():
            self._hand_over(assignment)
        self._backend.flush_tasks()

    def _hand_over(self, assignment: Assignment) -> None:
        try:
            self._send(*assignment)
        except Exception as error:
            self._routing.release(assignment[1])
            assignment[1].fail(error)

    def _fail_unsent(self, error: BaseException) -> None:
        for task in self._routing.placed():
            if task.batch is None or not task.batch.is_sent:
                self._routing.release(task)
                task.fail(error)

    def _fail_all(self, error: BaseException) -> None:
        self._fail_waiting(error)
        for task in [*self._blocked, *self._routing.placed()]:
            task.fail(copy.copy(error))
        self._blocked.clear()

    def _fail_waiting(self, error: BaseException) -> None:
        for task in self._routing.take_waiting():
            task.fail(copy.copy(error))
