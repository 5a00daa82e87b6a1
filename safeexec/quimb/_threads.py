"""Threads for work that releases the GIL. What is computed never depends on how many there are."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import loky

from safeexec._system.forks import PerProcess
from safeexec.quimb import _blas

T = TypeVar("T")


def available() -> int:
    """The cores of this process, or `OMP_NUM_THREADS` if that is fewer, as on the workers of `pool()`."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    cores = int(loky.cpu_count())
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores


class _Helpers(PerProcess):
    def renew(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), "safeexec-engine", initializer=_blas.limit_this_thread)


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
