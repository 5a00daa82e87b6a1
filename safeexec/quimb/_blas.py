"""Holding BLAS to one thread, because its rounding depends on how many it has."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
import threadpoolctl

from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock


def _is_per_thread(library: Any) -> bool:
    """MKL and OpenMP keep a limit for each calling thread. So does an OpenBLAS that is built on OpenMP."""
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return library.internal_api in ("mkl", "openmp")


@functools.cache
def _libraries() -> tuple[list[Any], list[Any]]:
    """Those whose limit is the whole process's, and those whose limit is each thread's."""
    found = threadpoolctl.ThreadpoolController().lib_controllers
    return [each for each in found if not _is_per_thread(each)], list(filter(_is_per_thread, found))


def _limit_to_one(libraries: list[Any]) -> list[tuple[Any, int]]:
    """Returns what `_restore` needs."""
    before = [(library, library.num_threads) for library in libraries]
    for library in libraries:
        library.set_num_threads(1)
    return before


def _restore(before: list[tuple[Any, int]]) -> None:
    for library, threads in before:
        library.set_num_threads(threads)


def limit_this_thread() -> None:
    """Permanently. It initialises helper threads, which run while their caller is in `one_blas_thread`."""
    _limit_to_one(_libraries()[1])


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """From 3.8, threadpoolctl silently ignores every thread but the first that set OpenBLAS's limit."""
    releases = [getattr(library, "clear_controlling_thread", None) for library in _libraries()[0]]
    for release in filter(None, releases):
        release(force=True)
    yield
    for release in filter(None, releases):
        release()


class _ThreadLimit(PerProcess):
    """Each thread sets and lifts its own limits. The last to leave lifts those of the whole process."""

    def renew(self) -> None:
        self._lock = Lock()
        self._holders: set[object] = set()
        self._before: list[tuple[Any, int]] | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder, (shared, own) = object(), _libraries()
        own_before = []
        try:
            with self._lock:
                self._holders.add(holder)
                if self._before is None:
                    with _in_control():
                        self._before = _limit_to_one(shared)
            if own:
                own_before = _limit_to_one(own)
            yield
        finally:
            _restore(own_before)
            with self._lock:
                self._holders.discard(holder)
                if self._before is not None and not self._holders:
                    before, self._before = self._before, None
                    with _in_control():
                        _restore(before)


_limit = _ThreadLimit()

#: A context manager or decorator. It nests, and several threads may be inside at once.
one_blas_thread = _limit.held
