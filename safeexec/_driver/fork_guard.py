"""Keeping tasks off workers that are forks of a running JAX, which deadlock."""

import os
from typing import Any

from safeexec._compat import jax_presence, stdlib
from safeexec._driver.direct import DirectDispatcher, plain_backend
from safeexec._driver.dispatcher import Dispatcher, Function
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._errors import ShutdownError
from safeexec._system.locks import Lock

_INHERITED = 70


def _exit_if_inherited() -> None:
    """A JAX that was started in this process has threads. A fork has none but the one that forked."""
    has_threads = os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) > 1
    os._exit(_INHERITED if jax_presence.started() and not has_threads else 0)


def inherits_jax(context: Any, *, has_forked: bool) -> bool:
    """Whether workers from the `multiprocessing` context `context` have a copy of a running JAX."""
    if context.get_start_method() == "fork":
        return jax_presence.forked_while_started() if has_forked else jax_presence.started()
    if context.get_start_method() != "forkserver" or not jax_presence.started():
        return False
    # The server may have imported the script, and the script may start JAX outside its `__main__` guard.
    probe = context.Process(target=_exit_if_inherited)
    probe.start()
    probe.join()
    return bool(probe.exitcode == _INHERITED)


def replacement(executor: Any, workers: int, cache: bool) -> Dispatcher:
    """Workers of safeexec's own, with the size and initializer of `executor`."""
    from safeexec._backends.pool.backend import PoolBackend
    from safeexec._driver.own_pool import PoolDispatcher

    return PoolDispatcher(PoolBackend(workers, replaces=executor), *stdlib.initializer(executor), cache)


class ForkGuard(Dispatcher):
    """Chooses between a forking executor and a replacement at the first task, when it would fork."""

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        self._executor = executor
        self._chosen: Dispatcher | None = None
        self._lock = Lock()

    @property
    def workers(self) -> int | None:
        return stdlib.max_workers(self._executor)

    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        several: bool,
    ) -> None:
        if stdlib.is_shut_down(self._executor):
            raise ShutdownError("cannot schedule new futures after shutdown")
        (self._chosen or self._choose(options)).submit(future, fn, args, kwargs, options, several)

    def _choose(self, options: Options) -> Dispatcher:
        executor = self._executor
        with self._lock:
            if self._chosen is None:
                if inherits_jax(stdlib.process_context(executor), has_forked=stdlib.has_processes(executor)):
                    chosen = replacement(executor, self.workers or 1, options.cache)
                else:
                    executor.submit(int)  # It forks now, before anything can start JAX.
                    chosen = DirectDispatcher(plain_backend(executor))
                chosen.ledger = self.ledger
                self._chosen = chosen
            return self._chosen

    def forget(self, keys: list[bytes]) -> None:
        if self._chosen is not None:
            self._chosen.forget(keys)

    def abort(self) -> None:
        if self._chosen is not None:
            self._chosen.abort()

    def close(self, *, stop_inner: bool) -> None:
        if stop_inner:
            self._executor.shutdown()
        if self._chosen is not None:
            self._chosen.close(stop_inner=False)
