"""The dispatcher of safeexec's own worker processes."""

from collections.abc import Callable, Iterable
from typing import Any

from safeexec._backends.pool.backend import PoolBackend
from safeexec._driver.call import Call
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.routed import RoutedDispatcher
from safeexec._driver.spool import Spool
from safeexec._serialize.pickling import blobs


class PoolDispatcher(RoutedDispatcher):
    """Adds the initializer, which each worker runs as its first task."""

    def __init__(
        self,
        backend: PoolBackend,
        initializer: Callable[..., object] | None,
        args: Iterable[Any],
        cache: bool,
    ) -> None:
        super().__init__(backend)
        self._pool, self._options = backend, Options(cache=cache)
        self._initializer = None if initializer is None else Call(initializer, tuple(args), {}, None)
        self.is_fit_to_fork = type(backend) is PoolBackend and self.engine is backend

    def start(self, spool: Spool) -> None:
        self.is_fit_to_fork = False
        if (call := self._initializer) is not None:
            # Kept, since it holds the files that every later worker needs too.
            task = self._first_task = self._make_task(
                spool, TaskFuture(self.engine), call, self._options, False, None, initializer=True
            )
            is_spooled = all(file.is_written for file in (*task.files, *task.buffers))
            self._pool.initializer = (
                task.request,
                b"" if is_spooled else b"".join(blobs.pack(task.all_blobs())),
            )
        super().start(spool)
