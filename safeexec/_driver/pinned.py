"""Back ends that can pin a task to a worker: `pool()` and dask.

Tasks wait here, where they can be cancelled, until a worker is about to be free. One thread owns that state
and takes events from a queue, so neither a callback nor Ctrl-C can catch it halfway through a change.
"""

import copy
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from safeexec._backends.lanes import Lanes
from safeexec._driver.dispatcher import RemoteDispatcher
from safeexec._driver.routing import Routing, Worker
from safeexec._driver.task import Task
from safeexec._errors import ShutdownError, WorkerDiedError
from safeexec._serialize import blobs
from safeexec._system import framing, scratch_folder
from safeexec._system.framing import Chunk

Event = tuple[Callable[..., None], tuple[Any, ...]]


class PinnedDispatcher(RemoteDispatcher):
    queues_locally = True

    def __init__(self, lanes: Lanes) -> None:
        super().__init__()
        self._lanes = lanes
        self._routing = Routing(lanes.quick_seconds, lanes.prefetch)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._breakage: BaseException | None = None

    @property
    def workers(self) -> int:
        return self._lanes.workers

    def start(self, scratch: scratch_folder.Scratch) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._loop, name="safeexec-router", daemon=True)
            self._thread.start()
            try:
                self._lanes.start(self, scratch, self.owner)
            except BaseException as error:
                self.broken(error if isinstance(error, Exception) else ShutdownError("Interrupted at start."))
                raise

    def check_open(self) -> None:
        if self._breakage is not None:
            raise copy.copy(self._breakage)
        self._lanes.check_open()

    def hold(self, chunks: Sequence[Chunk]) -> Any:
        return self._lanes.hold(chunks)

    def dispatch(self, task: Task) -> None:
        self._post(self._routing.waiting.append, task)

    def abort(self) -> None:
        self.broken(ShutdownError("The executor was stopped by Ctrl-C while this task ran."))
        if self._thread is not None:
            self._lanes.close(kill=True)

    def close(self, *, stop_inner: bool) -> None:
        try:
            if self._thread is not None:
                self._lanes.close(kill=False)
                self._events.put(None)
                self._thread.join()
        finally:
            self.release_scratch()

    # The back end's reports, on its threads

    def joined(self, worker: Hashable, slots: int) -> None:
        self._post(self._routing.workers.__setitem__, worker, Worker(worker, slots))

    def left(self, worker: Hashable, cause: str, running: int | None) -> None:
        self._post(self._on_left, worker, cause, running)

    def replied(self, worker: Hashable, ticket: Task, message: Chunk) -> None:
        try:
            answer = ticket.read(message)
        except Exception as error:
            self.failed(worker, ticket, error)
            return
        reply = answer.reply
        if reply.outcomes is None:
            ticket.was_missed = True
            self.handed_back(worker, ticket)
        else:
            # Posted first, so that whoever the result wakes finds the worker free.
            self._post(self._routing.finish, worker, ticket, reply.seconds, reply.build_seconds)
            ticket.settle(answer)

    def handed_back(self, worker: Hashable, ticket: Task) -> None:
        self._post(self._on_handed_back, worker, ticket)

    def lost(self, worker: Hashable, ticket: Task, cause: str) -> None:
        self._post(self._on_lost, worker, ticket, cause)

    def failed(self, worker: Hashable, ticket: Task, error: BaseException) -> None:
        self._post(self._routing.finish, worker, ticket)
        ticket.fail(error)

    def broken(self, error: BaseException) -> None:
        self._breakage = self._breakage or error
        self._post(lambda: None)

    def _post(self, handler: Callable[..., Any], *args: Any) -> None:
        self._events.put((handler, args))

    # On the router's thread

    def _loop(self) -> None:
        running = True
        while running:
            try:
                running = self._handle_events()
                self._place_tasks()
            except BaseException as error:  # Such as a callback that calls `sys.exit`.
                self.broken(error)

    def _handle_events(self) -> bool:
        pause = self._routing.wake_at - time.perf_counter()
        try:
            event = self._events.get(timeout=None if pause == math.inf else max(0.0, pause))
            while event is not None:
                event[0](*event[1])
                event = self._events.get_nowait()
        except queue.Empty:
            return True
        return False

    def _place_tasks(self) -> None:
        routing = self._routing
        if self._breakage is not None:
            for name in list(routing.workers):
                routing.waiting += routing.remove(name)
            routing.wake_at = math.inf
            while routing.waiting:
                routing.waiting.popleft().fail(copy.copy(self._breakage))
        elif routing.waiting and not routing.workers:
            self._lanes.starved()
        for worker, task, repeat in routing.assignments():
            try:
                self._send(worker, task, repeat)
            except Exception as error:
                self.failed(worker.name, task, error)

    def _send(self, worker: Worker, task: Task, repeat: bool) -> None:
        enclosed: list[Chunk] = []
        if task.was_missed or not all(worker.blobs.get(blob.key) for blob in task.blobs):
            new = [b for b in blobs.closure(task.blobs) if task.was_missed or not worker.blobs.get(b.key)]
            for blob in new:
                worker.blobs.put(blob.key, True)
            enclosed = blobs.pack(new)
        task.bytes_sent += task.size + framing.size(enclosed)
        if repeat and not enclosed:
            self._lanes.send_repeat(worker.name, task, task.request)
        else:
            self._lanes.send(worker.name, task, task.request, enclosed, task.was_missed)

    def _on_handed_back(self, name: Hashable, task: Task) -> None:
        if self._routing.finish(name, task):
            self._routing.waiting.appendleft(task)

    def _on_left(self, name: Hashable, cause: str, running: int | None) -> None:
        for position, task in reversed(list(enumerate(self._routing.remove(name)))):
            if running is None or position < running:
                self._rerun(task, cause)
            else:
                self._routing.waiting.appendleft(task)

    def _on_lost(self, name: Hashable, task: Task, cause: str) -> None:
        if self._routing.finish(name, task):
            self._rerun(task, cause)

    def _rerun(self, task: Task, cause: str) -> None:
        task.deaths += 1
        if task.deaths <= self._lanes.retries:
            self._routing.waiting.appendleft(task)
            return
        attempts = f" in each of {task.deaths} attempts" if task.deaths > 1 else ""
        message = f"The worker died while running {task.label}{attempts}: {cause}. {self._lanes.advice}"
        task.fail(WorkerDiedError(message))
