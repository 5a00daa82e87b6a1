"""Which dispatcher serves an executor."""

import sys
import threading
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from safeexec._backends import base
from safeexec._compat import dask, jax_presence, stdlib
from safeexec._driver.direct import DirectDispatcher
from safeexec._driver.dispatcher import Dispatcher, Function
from safeexec._driver.futures import TaskFuture
from safeexec._driver.pinned import PinnedDispatcher
from safeexec._driver.threads import ThreadDispatcher
from safeexec._errors import InputTypeError, ShutdownError
from safeexec._protocol import messages

_WELL_KNOWN = ("concurrent.futures.", "loky.", "distributed.")


def dispatcher_for(executor: Any, *, owns: bool) -> Dispatcher:
    if not type(executor).__module__.startswith(_WELL_KNOWN) and (found := base.from_entry_points(executor)):
        return DirectDispatcher(found)
    if (client := dask.client_of(executor)) is not None:
        from safeexec._backends.dask import DaskLanes

        return PinnedDispatcher(DaskLanes(client, owns=owns))
    if not isinstance(executor, Executor):
        given = f"the class {executor.__name__}" if isinstance(executor, type) else type(executor).__name__
        raise InputTypeError(
            "wrap() accepts a concurrent.futures.Executor (such as a thread, process, loky or MPI pool), a "
            f"dask Client, or an engine with a back end in the {base.ENTRY_POINTS!r} entry point group. It "
            f"got {given}. For workers of safeexec's own, call safeexec.pool()."
        )
    interpreters = getattr(sys.modules.get("concurrent.futures.interpreter"), "InterpreterPoolExecutor", ())
    if isinstance(executor, ThreadPoolExecutor) and not isinstance(executor, interpreters):
        return ThreadDispatcher(executor)
    return _ForkGuard(executor) if stdlib.forks(executor) else DirectDispatcher(base.Backend(executor))


class _ForkGuard(Dispatcher):
    """A fork of a running JAX deadlocks. Where a pool's workers would be one, a sibling runs instead."""

    def __init__(self, executor: Executor) -> None:
        super().__init__()
        self._executor = executor
        self._chosen: Dispatcher | None = None
        self._lock = threading.Lock()

    @property
    def workers(self) -> int | None:
        return stdlib.max_workers(self._executor)

    def submit(
        self, future: TaskFuture[Any], fn: Function, args: Any, kwargs: dict[str, Any], mode: messages.Mode
    ) -> None:
        if stdlib.is_shut_down(self._executor):
            raise ShutdownError("cannot schedule new futures after shutdown")
        (self._chosen or self._choose()).submit(future, fn, args, kwargs, mode)

    def _choose(self) -> Dispatcher:
        from safeexec._backends.pool.backend import PoolLanes

        executor = self._executor
        with self._lock:
            if self._chosen is None:
                chosen: Dispatcher
                if (
                    jax_presence.forked_while_started()
                    if stdlib.has_processes(executor)
                    else jax_presence.started()
                ):
                    initializer = stdlib.initializer(executor)
                    chosen = PinnedDispatcher(
                        PoolLanes(self.workers or 1, initializer=initializer, fragile=True)
                    )
                else:
                    executor.submit(int)  # It forks now, before anything can start JAX.
                    chosen = DirectDispatcher(base.Backend(executor))
                chosen.ledger = self.ledger
                self._chosen = chosen
            return self._chosen

    def abort(self) -> None:
        if self._chosen is not None:
            self._chosen.abort()

    def close(self, *, stop_inner: bool) -> None:
        if stop_inner:
            self._executor.shutdown()
        if self._chosen is not None:
            self._chosen.close(stop_inner=False)
