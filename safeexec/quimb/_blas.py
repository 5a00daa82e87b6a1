"""Holding BLAS to one thread, because its rounding depends on how many it has."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
import threadpoolctl

from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _in_control() -> Iterator[None]:
    """From 3.8, threadpoolctl silently ignores every thread but the first that set OpenBLAS's limit."""
    releases = [
        getattr(library, "clear_controlling_thread", None) for library in _libraries().lib_controllers
    ]
    for release in filter(None, releases):
        release(force=True)
    yield
    for release in filter(None, releases):
        release()


class _ThreadLimit(PerProcess):
    """The limit holds for the whole process, so the last thread to leave lifts it."""

    def renew(self) -> None:
        self._lock = Lock()
        self._holders: set[object] = set()
        self._limiter: Any = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                self._holders.add(holder)
                if not self._limiter:
                    with _in_control():
                        self._limiter = _libraries().limit(limits=1)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if self._limiter and not self._holders:
                    limiter, self._limiter = self._limiter, None
                    with _in_control():
                        limiter.restore_original_limits()


_limit = _ThreadLimit()

#: A context manager or decorator. It nests, and several threads may be inside at once.
one_blas_thread = _limit.held
