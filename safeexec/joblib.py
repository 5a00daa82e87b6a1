"""Importing this module registers the joblib back end "safeexec", which scikit-learn can use too."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from safeexec._driver.executor import SafeExecutor, pool, with_current_state, wrap
from safeexec._errors import InputError, SendError, UnsupportedError
from safeexec._serialize.inspecting.fingerprint import fingerprint
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock

__all__: list[str] = []

# Ending a task costs its worker's compiled code, so a task that is nearly done gets a moment.
_GRACE_SECONDS = 0.2


class _ReusablePool(PerProcess):
    """One pool outlives each `Parallel` call, since its compiled code is the point."""

    def renew(self) -> None:
        self._lock = Lock()
        self._recipe: object = None
        self.latest: SafeExecutor | None = None

    def get(self, workers: int, initializer: Any = None, initargs: Any = ()) -> SafeExecutor:
        try:
            recipe: object = workers, initializer and fingerprint((initializer, initargs))
        except SendError:
            recipe = object()
        with self._lock:
            if self.latest is None or self._recipe != recipe:
                # The one it replaces stops when its last user drops it.
                self.latest, self._recipe = pool(workers, initializer=initializer, initargs=initargs), recipe
            return self.latest

    def discard(self, executor: SafeExecutor | None) -> None:
        if self.latest is executor:
            self.latest = None


_reusable = _ReusablePool()


class _JoblibBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, executor: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._given = None if executor is None else wrap(executor, owns=False)
        self._executor = self._for_call = self._given
        self._unfinished: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Use a positive number, or -1 for all workers.")
        n_jobs = 1 if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        # With one job, joblib would run the tasks in this process instead of on the executor it was given.
        available = joblib.cpu_count() if self._given is None else max(2, self._given.size)
        return max(1, available + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        workers, options = self.effective_n_jobs(n_jobs), self.backend_kwargs | options
        initializer, initargs = options.get("initializer"), options.get("initargs", ())
        if initializer is not None and self._given is not None:
            raise InputError(
                "initializer= cannot apply to the executor that was given, whose workers are not joblib's to "
                "start. Pass it to that executor instead, as in safeexec.pool(initializer=...)."
            )
        if workers > 1:
            self._executor = self._given or _reusable.get(workers, initializer, initargs)
        return workers

    def start_call(self) -> None:
        """joblib submits later batches from another thread, which has none of the caller's settings."""
        self._for_call = self._executor and with_current_state(self._executor)

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> Future[Any]:
        try:
            future = (self._for_call or _reusable.get(1)).submit(func)
        except Exception as error:  # On joblib's other thread it would be lost, and the call would hang.
            _reusable.discard(self._executor)
            future = Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        running = [future for future in self._unfinished.copy() if not future.cancel()]
        for future in wait(running, _GRACE_SECONDS).not_done:
            with contextlib.suppress(UnsupportedError, InputError):
                if self._for_call is not None:
                    self._for_call.interrupt(future)

    def terminate(self) -> None:
        self.reset_batch_stats()


joblib.register_parallel_backend("safeexec", _JoblibBackend)
