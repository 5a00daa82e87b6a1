"""Executors that choose the worker themselves, and hold the tasks that wait.

A worker that cannot see the driver's files says so before it runs anything. The task is then sent again, with
all that it needs.
"""

from collections.abc import Hashable
from concurrent.futures import BrokenExecutor, Future

from safeexec._backends.base import Backend
from safeexec._backends.process_pool import ProcessPoolBackend
from safeexec._driver.call import Call
from safeexec._driver.dispatcher import RemoteDispatcher, refuse_inputs
from safeexec._driver.task import Task
from safeexec._errors import ShutdownError
from safeexec._serialize.pickling import blobs
from safeexec._worker import run

_BACKLOG_PER_WORKER, _MAX_PILE, _MAX_PILE_BYTES = 8, 32, 1 << 18
_MAX_ROUTES = 4096


def plain_backend(executor: object) -> Backend:
    return ProcessPoolBackend(executor) if ProcessPoolBackend.accepts(executor) else Backend(executor)


class DirectDispatcher(RemoteDispatcher):
    def __init__(self, backend: Backend) -> None:
        super().__init__(getattr(backend, "executor", backend))
        self._backend = backend
        # Not held by the callbacks, which a future keeps for as long as it lives.
        self._tasks: dict[Future[bytes], Task] = {}
        self._is_quick: dict[Hashable, bool] = {}  # by route, going by its latest task

    @property
    def workers(self) -> int | None:
        return getattr(self._backend, "workers", None)

    def dispatch(self, task: Task, call: Call) -> None:
        if not refuse_inputs(task, call.inputs):
            self._hand_over(task)

    def _hand_over(self, task: Task, *enclosed: bytes) -> None:
        task.bytes_sent += len(task.request) + sum(map(len, enclosed))
        backend = self._backend
        if not enclosed and isinstance(backend, ProcessPoolBackend) and (most := self._pile_size(task)) > 1:
            inner = backend.submit_with_others(run, task.request, task.route, most)
        else:
            inner = backend.submit(run, task.request, *enclosed)
        if not enclosed:
            task.future.inner = inner
        self._tasks[inner] = task
        inner.add_done_callback(self._finished)

    def _pile_size(self, task: Task) -> int:
        """It grows with the backlog, so that the workers finish together even if the calls turn out slow."""
        if len(self._tasks) < 2 * _BACKLOG_PER_WORKER or not self._is_quick.get(task.route):
            return 1
        most = len(self._tasks) // (_BACKLOG_PER_WORKER * (self.workers or 1))
        return min(most, _MAX_PILE, _MAX_PILE_BYTES // len(task.request))

    def _finished(self, inner: Future[bytes]) -> None:
        task = self._tasks.pop(inner)
        try:
            received = task.read(inner.result())
            if received.reply.outcomes is not None:
                self._note_speed(task, received.reply.seconds)
                task.record(received, self.ledger)
                task.settle(received)
            elif task.future.start():
                self._resend(task)
        except BaseException as error:
            if not inner.cancelled():
                task.fail(error)
            elif not task.future.withdraw():
                task.fail(ShutdownError("The executor cancelled this task before its data had arrived."))

    def _note_speed(self, task: Task, seconds: float) -> None:
        if len(self._is_quick) > _MAX_ROUTES:
            self._is_quick.clear()
        self._is_quick[task.route] = seconds < ProcessPoolBackend.quick_seconds

    def _resend(self, task: Task) -> None:
        try:
            self._hand_over(task, b"".join(blobs.pack(task.all_blobs())))
        except BrokenExecutor:
            raise
        except RuntimeError as error:
            raise ShutdownError(
                "The inner executor closed before this task's data reached its worker, so the task did "
                "not run. Shut down the wrapper instead: it waits."
            ) from error

    def close(self, *, stop_inner: bool) -> None:
        try:
            if stop_inner:
                self._backend.shutdown(wait=True)
        finally:
            self.remove_folder()
