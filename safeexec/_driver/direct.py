"""Executors that choose the worker themselves, and hold the tasks that wait.

A worker that cannot see the driver's files says so before it runs anything. The task is then sent again, with
all that it needs.
"""

from concurrent.futures import BrokenExecutor, Future

from safeexec._backends.base import Backend
from safeexec._driver.call import Call
from safeexec._driver.dispatcher import RemoteDispatcher, refuse_inputs
from safeexec._driver.task import Task
from safeexec._errors import ShutdownError
from safeexec._serialize import blobs
from safeexec._worker import run


class DirectDispatcher(RemoteDispatcher):
    def __init__(self, backend: Backend) -> None:
        super().__init__(getattr(backend, "executor", backend))
        self._backend = backend
        # Not held by the callbacks, which a future keeps for as long as it lives.
        self._tasks: dict[Future[bytes], Task] = {}
        self._on_finished = self._finished  # bound once, since fewer objects mean fewer collections

    @property
    def workers(self) -> int | None:
        return getattr(self._backend, "workers", None)

    def dispatch(self, task: Task, call: Call) -> None:
        if not refuse_inputs(task, call.inputs):
            self._hand_over(task)

    def _hand_over(self, task: Task, *enclosed: bytes) -> None:
        task.bytes_sent += len(task.request) + sum(map(len, enclosed))
        inner = self._backend.submit(run, task.request, *enclosed)
        if not enclosed:
            task.future.inner = inner
        self._tasks[inner] = task
        inner.add_done_callback(self._on_finished)

    def _finished(self, inner: Future[bytes]) -> None:
        task = self._tasks.pop(inner)
        try:
            received = task.read(inner.result())
            if received.reply.outcomes is not None:
                task.record(received, self.ledger)
                task.settle(received)
            elif task.future.start():
                self._resend(task)
        except BaseException as error:
            if not inner.cancelled():
                task.fail(error)
            elif not task.future.withdraw():
                task.fail(ShutdownError("The executor cancelled this task before its data had arrived."))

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
