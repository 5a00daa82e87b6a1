"""Importing this module registers the joblib back end "safeexec", which scikit-learn can use too."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from safeexec._driver.executor import SafeExecutor, pool, wrap

__all__: list[str] = []

_lock = threading.Lock()
_latest: SafeExecutor | None = None


def _reusable_pool(workers: int) -> SafeExecutor:
    """One pool outlives each `Parallel` call, since its compiled code is the point."""
    global _latest
    with _lock:
        if _latest is None or _latest.size != workers:
            _latest = pool(workers)  # The one it replaces stops when its last user drops it.
        return _latest


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, executor: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._given = None if executor is None else wrap(executor, owns=False)
        self._executor = self._given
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
        workers = self.effective_n_jobs(n_jobs)
        if workers > 1:
            self._executor = self._given or _reusable_pool(workers)
        return workers

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> Future[Any]:
        future = (self._executor or _reusable_pool(1)).submit(func)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()


joblib.register_parallel_backend("safeexec", _Backend)
