"""Threads for work that releases the GIL. What is computed never depends on how many there are."""

import functools
import os
import resource
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import loky

from safeexec._system.forks import PerProcess
from safeexec.quimb import _blas

T = TypeVar("T")

_NAME = "safeexec-engine"
# In address space: glibc's arena for a thread, the usual stack, and OpenBLAS's buffer for each caller.
_ARENA_BYTES, _STACK_BYTES, _BLAS_BYTES = 64 << 20, 8 << 20, 32 << 20
# SciPy's own BLAS, and compiling the kernels.
_OTHER_BYTES = 48 << 20


def ulimits() -> dict[str, int]:
    """Those of `ulimit -v` and `ulimit -d` that are set, by psutil's name for what they count."""
    kinds = {"vms": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}
    limits = {counted: resource.getrlimit(kind)[0] for counted, kind in kinds.items()}
    return {counted: limit for counted, limit in limits.items() if limit != resource.RLIM_INFINITY}


def _helper_bytes() -> int:
    return _ARENA_BYTES + max(resource.getrlimit(resource.RLIMIT_STACK)[0], _STACK_BYTES)


def _affordable(threads: int) -> int:
    """Helpers may take an eighth of what `ulimit` allows."""
    return min([threads, *(1 + one // 8 // (_helper_bytes() + _BLAS_BYTES) for one in ulimits().values())])


def reserved_bytes() -> int:
    """The address space that work may yet take beside its arrays. BLAS ends the process if it lacks any."""
    threads = available()
    started = sum(thread.name.startswith(_NAME) for thread in threading.enumerate())
    helpers = max(threads - started, 0) if threads > 1 else 0
    return helpers * _helper_bytes() + threads * _BLAS_BYTES + _OTHER_BYTES


def available() -> int:
    """The cores of this process, or `OMP_NUM_THREADS` if that is fewer, as on the workers of `pool()`."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    cores = _affordable(int(loky.cpu_count()))
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores


class _Helpers(PerProcess):
    def renew(self) -> None:
        most = _affordable(os.cpu_count() or 1)
        self.pool = ThreadPoolExecutor(most, _NAME, initializer=_blas.limit_this_thread)


_helpers = _Helpers()


def run_all(tasks: Sequence[Callable[[], object]], threads: int) -> None:
    """Run `tasks` on this thread and up to `threads - 1` others. None is still running when this returns."""
    if len(tasks) == 1:
        tasks[0]()
        return
    remaining = list(reversed(tasks))

    def work() -> None:
        while True:
            try:
                task = remaining.pop()
            except IndexError:
                return
            task()

    helping = [_helpers.pool.submit(work) for _ in range(min(threads, len(tasks)) - 1)]
    try:
        work()
    finally:
        remaining.clear()
        started = [future for future in helping if not future.cancel()]
        wait(started)
    for future in started:
        future.result()


def in_shares(work: Callable[[range], T], count: int, shares: int, threads: int) -> list[T]:
    """`work` on each of `shares` consecutive parts of `range(count)`. They do not depend on `threads`."""
    results: dict[int, T] = {}

    def run(share: int) -> None:
        results[share] = work(range(share * count // shares, (share + 1) * count // shares))

    run_all([functools.partial(run, share) for share in range(shares)], threads)
    return [results[share] for share in range(shares)]
