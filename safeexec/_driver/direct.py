"""Executors that choose the worker themselves.

Any worker may meet any program, so programs are left in the scratch folder for those on this host. A worker
elsewhere reports what it lacks before it runs anything, and the task is sent again with its programs.
"""

import contextlib
import os
import threading
from concurrent.futures import BrokenExecutor, Future

from safeexec._backends.base import Backend
from safeexec._driver.dispatcher import RemoteDispatcher
from safeexec._driver.task import Task
from safeexec._errors import ShutdownError
from safeexec._serialize import blobs
from safeexec._serialize.blobs import Blob
from safeexec._system.files import write_atomically
from safeexec._system.tables import LRU
from safeexec._worker import run


class DirectDispatcher(RemoteDispatcher):
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._spooled: LRU[bytes, bool] = LRU(4096, 2**31)
        self._spooling = threading.Lock()
        # Not held by the callbacks, which a future keeps for as long as it lives.
        self._tasks: dict[Future[bytes], Task] = {}
        self._on_finished = self._finished  # bound once, since fewer objects mean fewer collections

    @property
    def workers(self) -> int | None:
        return getattr(self._backend, "workers", None)

    def dispatch(self, task: Task) -> None:
        if not all(self._spooled.get(blob.key) for blob in task.blobs):
            with self._spooling:
                for blob in blobs.closure(task.blobs):
                    if not self._spooled.get(blob.key):
                        self._spool(blob)
                        task.bytes_sent += len(blob.data)
        self._hand_over(task)

    def _spool(self, blob: Blob) -> None:
        with contextlib.suppress(OSError):  # On a full disk, workers ask for it instead.
            write_atomically(os.path.join(self.folder, blob.key.hex()), *blobs.pack([blob]), durable=False)
        for key in self._spooled.put(blob.key, True, len(blob.data)):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.folder, key.hex()))

    def _hand_over(self, task: Task, *enclosed: bytes) -> None:
        task.bytes_sent += task.size + sum(map(len, enclosed))
        inner = self._backend.submit(run, task.request, *enclosed)
        if not enclosed:
            task.future.inner = inner
        self._tasks[inner] = task
        inner.add_done_callback(self._on_finished)

    def _finished(self, inner: Future[bytes]) -> None:
        task = self._tasks.pop(inner)
        try:
            answer = task.read(inner.result())
            if answer.reply.outcomes is not None:
                task.settle(answer)
            elif task.future.start():
                self._resend(task)
        except BaseException as error:
            if not inner.cancelled():
                task.fail(error)
            elif not task.future.withdraw():
                task.fail(ShutdownError("The executor cancelled this task before its program had arrived."))

    def _resend(self, task: Task) -> None:
        try:
            self._hand_over(task, b"".join(blobs.pack(blobs.closure(task.blobs))))
        except BrokenExecutor:
            raise
        except RuntimeError as error:
            raise ShutdownError(
                "The inner executor closed before this task's program reached its worker, so the task did "
                "not run. Shut down the wrapper instead: it waits."
            ) from error

    def close(self, *, stop_inner: bool) -> None:
        try:
            if stop_inner:
                self._backend.shutdown(wait=True)
        finally:
            self.release_scratch()
