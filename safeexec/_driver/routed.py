"""Back ends that can address a worker, such as `pool()` and dask.

Tasks wait here, where they can be cancelled, until a worker is about to be free. One thread changes that
state on events from a queue, so neither a callback nor Ctrl-C can catch it halfway through a change. Only
`_free` takes a short cut, under that thread's lock.
"""

import collections
import contextlib
import copy
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from safeexec import _worker
from safeexec._backends.base import Backend
from safeexec._driver.call import Call
from safeexec._driver.dispatcher import RemoteDispatcher, refuse_inputs
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.routing import Routing, Worker
from safeexec._driver.spool import Spool
from safeexec._driver.task import Task
from safeexec._errors import ShutdownError, TaskInterruptedError, TaskTimeoutError, WorkerDiedError, explained
from safeexec._protocol import messages
from safeexec._serialize.pickling import blobs
from safeexec._system.tables import LRU

Event = tuple[Callable[..., object], tuple[Any, ...]]


class RoutedDispatcher(RemoteDispatcher):
    """Also the `Roster` that its back end reports to."""

    def __init__(self, backend: Backend, *, takes_inputs: bool = False) -> None:
        """One that `takes_inputs` hands dask futures among the arguments to its back end."""
        super().__init__(getattr(backend, "executor", None) or backend)
        self._backend, self._takes_inputs = backend, takes_inputs
        self._routing = Routing(backend)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._awake = threading.Lock()  # held by whoever changes the routing
        self._in_flight: dict[Future[Any], tuple[Hashable, Task]] = {}
        self._blocked: set[Task] = set()  # waiting for their dask futures
        self._aborted: BaseException | None = None
        self.batch_sizes: LRU[Hashable, int] = LRU(256)  # the latest for each function given to `map`

    @property
    def workers(self) -> int | None:
        return self._backend.workers

    def start(self, spool: Spool) -> None:
        self._backend.connect(self)
        # Made only now: Python 3.13.0 cannot start a thread that was made before a fork.
        self._thread = threading.Thread(target=self._loop, name="safeexec-router", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self._aborted is not None:
            raise copy.copy(self._aborted)
        self._backend.check_open()

    def check_options(self, options: Options) -> None:
        self.hints(options)

    def hints(self, options: Options) -> dict[str, Any]:
        return self._backend.hints(timeout=options.timeout, resources=options.resources)

    def allows_batches(self, options: Options) -> bool:
        """Timeouts and hints apply to one call. So does a job, on an engine without lasting workers."""
        return options.timeout is None and self._backend.workers_persist and not self.hints(options)

    def dispatch(self, task: Task, call: Call) -> None:
        task.hints = self.hints(task.options)
        if not call.inputs:
            self._post(self._routing.enqueue, task)
        elif self._takes_inputs or not refuse_inputs(task, call.inputs):
            task.hints = {**task.hints, "inputs": call.inputs}
            self._post(self._await_inputs, task)

    def interrupt(self, future: TaskFuture[Any]) -> None:
        if type(self._backend).interrupt is Backend.interrupt:
            super().interrupt(future)
        error = TaskInterruptedError("This task was ended by interrupt().")
        for inner, (_, task) in self._in_flight.copy().items():
            if task.future is future:
                task.is_interrupted = True
                try:
                    self._backend.interrupt(inner)
                except BaseException:
                    task.is_interrupted = False
                    raise
        future.fail(error)
        self._post(self._interrupt_late, future)

    def restart(self) -> None:
        self._start_safely()
        try:
            self._backend.restart()
        except OSError as error:
            raise explained(error) from error.__cause__

    def forget(self, keys: list[bytes]) -> None:
        super().forget(keys)
        self._post(self._on_forget, keys)

    def abort(self) -> None:
        self._aborted = ShutdownError("The executor was stopped by Ctrl-C while this task ran.")
        if self.bar_start():
            self.abandon(self._aborted)
            self._backend.disconnect(kill=True)

    def close(self, *, stop_inner: bool) -> None:
        try:
            if self.bar_start():
                self._events.put(None)
                self._thread.join()
                if stop_inner:
                    self._backend.broadcast(_worker.release, self.owner)
                self._backend.disconnect(kill=False)
            if stop_inner:
                self._backend.shutdown(wait=True)
        finally:
            self.remove_folder()

    # The back end's reports, on its threads

    def joined(self, worker: Hashable, slots: int = 1) -> None:
        self._post(self._routing.set_slots, worker, slots)

    def left(self, worker: Hashable, cause: str = "it left") -> None:
        self._post(self._on_left, worker, cause)

    def abandon(self, error: BaseException) -> None:
        self._post(self._on_abandon, error)

    def waiting(self) -> Mapping[str, int]:
        counts: collections.Counter[str] = collections.Counter()
        behind: dict[str, int] = {}
        for task in self._routing.waiting.copy():
            if not task.future.done():
                counts[task.name] += 1
                behind[task.name] = task.calls_behind
        return counts + collections.Counter(behind)

    def _finished(self, inner: Future[Any]) -> None:
        worker, task = self._in_flight.pop(inner, (None, None))
        if task is None:
            return
        if inner.cancelled() or task.is_interrupted:
            self._post(self._send_again, worker, task)
        elif isinstance(error := inner.exception(), WorkerDiedError):
            self._post(self._on_death, worker, task, str(error))
        else:
            try:
                self._take_reply(worker, task, inner.result())
            except BaseException as error:
                self._post(self._routing.finish, worker, task)
                task.fail(error)

    def _take_reply(self, worker: Hashable, task: Task, message: Any) -> None:
        received = task.read(message)
        reply = received.reply
        if reply.outcomes is None:
            self._post(self._on_miss, worker, task)
            return
        if task.options.timeout is not None:
            self._stack_at_timeout(task)
        task.record(received, self.ledger)
        # dask's `retries`, unlike safeexec's, also cover a task that raises.
        if task.failures < task.hints.get("retries", 0) and any(
            o[0] == messages.FAILURE for o in reply.outcomes
        ):
            task.failures += 1
            self._post(self._send_again, worker, task)
            return
        # First, so that whoever the result wakes finds the worker free.
        self._free(worker, task, reply.seconds, reply.jax_work[1] if reply.jax_work else 0)
        task.settle(received)

    def _free(self, worker: Hashable, task: Task, seconds: float, build_seconds: float) -> None:
        """Waking the router costs as much as an empty task, so it sleeps on if it has nothing to place."""
        if not self._routing.waiting and self._awake.acquire(blocking=False):
            try:
                if not self._routing.waiting:
                    self._routing.finish(worker, task, seconds, build_seconds)
                    return
            finally:
                self._awake.release()
        self._post(self._routing.finish, worker, task, seconds, build_seconds)

    def _post(self, handler: Callable[..., Any], *args: Any) -> None:
        self._events.put((handler, args))

    # On the router's thread

    def _loop(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        """Sleep until there are events, and handle them. False after the last one."""
        pause = self._routing.wake_at - time.time()
        event: Event | None = (int, ())
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=None if pause == math.inf else max(0.0, pause))
        with self._awake:
            try:
                while event is not None:
                    event[0](*event[1])
                    if self._events.empty():
                        break
                    event = self._events.get()
                self._place_tasks()
            except BaseException as error:  # Such as from a third party's back end.
                self._on_abandon(error)
        return event is not None

    def _place_tasks(self) -> None:
        routing = self._routing
        if routing.waiting:
            try:
                self.check_open()
            except Exception as error:
                self._fail_waiting(error)
        for worker, task, repeats in routing.assignments():
            try:
                self._send(worker, task, repeats)
            except Exception as error:
                routing.finish(worker.name, task)
                task.fail(error)

    def _send(self, worker: Worker, task: Task, repeats: bool) -> None:
        payloads = [task.request]
        if task.misses or worker.lacks_files or not self._backend.workers_persist:
            # After a miss on a worker that was sent its blobs, it has evicted some.
            everything = task.misses > 1 or not self._backend.workers_persist
            new = [blob for blob in task.all_blobs() if everything or not worker.blobs.get(blob.key)]
            for blob in new:
                worker.blobs.put(blob.key, True)
            payloads += [b"".join(blobs.pack(new))] if new else []
        task.bytes_sent += sum(map(len, payloads))
        task.sent_at = time.monotonic()
        hints = {**task.hints, "name": task.name, "repeats": repeats}
        inner = self._backend.submit_to(worker.name, _worker.run, *payloads, **hints)
        self._in_flight[inner] = worker.name, task
        inner.add_done_callback(self._finished)

    def _await_inputs(self, task: Task) -> None:
        """A task that was pinned sooner would keep a worker idle."""
        pending = next((each for each in task.hints.get("inputs", ()) if not each.done()), None)
        if pending is None:
            self._blocked.discard(task)
            self._routing.enqueue(task)
        else:
            self._blocked.add(task)
            pending.add_done_callback(lambda _: self._post(self._await_inputs, task))

    def _interrupt_late(self, future: TaskFuture[Any]) -> None:
        """The task was being sent while `interrupt` looked for it."""
        for inner, (_, task) in self._in_flight.copy().items():
            if task.future is future and not task.is_interrupted:
                task.is_interrupted = True
                with contextlib.suppress(NotImplementedError):
                    self._backend.interrupt(inner)

    def _on_forget(self, keys: list[bytes]) -> None:
        holders = [worker for worker in self._routing.workers.values() if any(map(worker.blobs.get, keys))]
        for worker in holders:
            for key in keys:
                worker.blobs.discard(key)
        if holders:
            self._backend.broadcast(_worker.forget, b"".join(keys))

    def _on_miss(self, name: Hashable, task: Task) -> None:
        if worker := self._routing.workers.get(name):
            task.misses += 1 + worker.lacks_files_since(task.sent_at)
            worker.found_to_lack_files = min(worker.found_to_lack_files, time.monotonic())
        self._send_again(name, task)

    def _send_again(self, name: Hashable, task: Task) -> None:
        if self._routing.finish(name, task) and not task.is_interrupted:
            self._routing.waiting.appendleft(task)

    def _on_left(self, name: Hashable, cause: str) -> None:
        for inner, (worker, task) in reversed(self._in_flight.copy().items()):
            if worker == name and not inner.done() and self._in_flight.pop(inner, None) is not None:
                self._on_death(name, task, cause)
        self._routing.remove(name)

    def _on_death(self, name: Hashable, task: Task, cause: str) -> None:
        if not self._routing.finish(name, task):
            return
        if task.options.timeout is not None and (
            error := self._timeout_error(task, task.options.timeout, cause)
        ):
            task.fail(error)
            return
        task.deaths += 1
        if task.deaths <= (self._backend.retries if task.options.retries is None else task.options.retries):
            self._routing.waiting.appendleft(task)
            return
        attempts = f" in each of {task.deaths} attempts" if task.deaths > 1 else ""
        task.fail(
            WorkerDiedError(
                f"The worker died while running {task.label}{attempts}: {cause}. Look in its log. If the "
                "task is safe to repeat, submit it through options(retries=...)."
            )
        )

    def _timeout_error(self, task: Task, seconds: float, cause: str) -> TaskTimeoutError | None:
        stack = self._stack_at_timeout(task)
        # A worker on another host leaves no file, so the clock must tell.
        if not (stack or (stack is None and time.monotonic() - task.sent_at >= seconds)):
            return None
        error = TaskTimeoutError(f"{task.label} was ended after its timeout of {seconds:g} s.")
        error.add_note(stack.partition("\n")[2].rstrip() if stack else cause)
        return error

    def _stack_at_timeout(self, task: Task) -> str | None:
        path = messages.timeout_file(self.folder, task.number)
        try:
            stack = Path(path).read_text(errors="replace")
            os.unlink(path)
        except OSError:
            return None
        return stack

    def _on_abandon(self, error: BaseException) -> None:
        self._fail_waiting(error)
        for task in [*self._blocked, *(task for _, task in self._in_flight.copy().values())]:
            task.fail(copy.copy(error))
        self._blocked.clear()

    def _fail_waiting(self, error: BaseException) -> None:
        self._routing.wake_at = math.inf
        while self._routing.waiting:
            self._routing.waiting.popleft().fail(copy.copy(error))
