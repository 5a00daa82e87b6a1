"""The dispatcher of safeexec's own worker processes."""

from collections.abc import Callable, Iterable
from typing import Any

from safeexec._backends.pool.backend import PoolBackend
from safeexec._driver.call import Call
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.routed import RoutedDispatcher
from safeexec._driver.spool import Spool
from safeexec._serialize import blobs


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

    def start(self, spool: Spool) -> None:
        if self._initializer is not None:
            future: TaskFuture[Any] = TaskFuture(self.engine)
            task = self._make_task(
                spool, future, self._initializer, self._options, False, None, initializer=True
            )
            self._pool.initializer = task.request, b"".join(blobs.pack(task.all_blobs()))
        super().start(spool)
