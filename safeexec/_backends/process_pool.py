"""loky and `ProcessPoolExecutor`, and keeping tasks off forks of a running JAX, which deadlock."""

import os
from typing import Any

from safeexec._backends.base import Backend
from safeexec._backends.pool.backend import BrokenPoolError, PoolBackend
from safeexec._backends.pool.process import WorkerProcess
from safeexec._compat import jax_presence, stdlib
from safeexec._errors import ShutdownError

_OWN_MODULES = ("concurrent.futures.process", "loky.", "joblib.externals.loky.")
_INHERITED = 70  # an exit status


class ProcessPoolBackend(Backend):
    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        # A subclass may pickle at once, and `max_tasks_per_child` must count the user's tasks.
        is_stock = type(executor).__module__.startswith(_OWN_MODULES)
        self.reads_late = is_stock and not stdlib.counts_tasks(executor)

    def check_takes_new_work(self) -> None:
        """Lets a closed pool refuse in its own words, which it could not do for a task that joins a batch."""
        if stdlib.is_shut_down(self.executor):
            self.executor.submit(int)

    def stand_in(self) -> Backend | None:
        """Decided at the first task, which is when the pool would fork."""
        context = stdlib.process_context(self.executor)
        if context is None or not context.get_start_method().startswith("fork"):
            return None
        if inherits_jax(context, has_forked=stdlib.has_processes(self.executor)):
            return _StandIn(self.executor)
        self.executor.submit(int)  # It forks now, before anything can start JAX.
        return None


class _StandIn(PoolBackend):
    """Workers of safeexec's own that behave as those of `executor` would: one death breaks the pool."""

    def __init__(self, executor: Any) -> None:
        super().__init__(stdlib.max_workers(executor) or 1, stdlib.initializer(executor))
        self.executor = executor

    @property
    def outlives_workers(self) -> bool:
        return False

    def _worker_ended(self, process: WorkerProcess, cause: str) -> None:
        detail = process.start_failure.strip()
        self._break(BrokenPoolError(f"A worker ended: {cause}. This pool cannot be used again. {detail}"))

    def check_takes_new_work(self) -> None:
        if stdlib.is_shut_down(self.executor):
            raise ShutdownError("cannot schedule new futures after shutdown")
        self.check_open()

    def shutdown(self, wait: bool = True) -> None:
        self.executor.shutdown(wait=wait)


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


def _exit_if_inherited() -> None:
    """A JAX that was started in this process has threads. A fork has none but the one that forked."""
    has_threads = os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) > 1
    os._exit(_INHERITED if jax_presence.started() and not has_threads else 0)
