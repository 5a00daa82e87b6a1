"""Holding BLAS to one thread, because its rounding depends on how many it has."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
import threadpoolctl


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _ThreadLimit:
    """The limit holds for the whole process, so the last thread to leave lifts it."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._limiter: Any = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        holder = object()
        try:
            with self._lock:
                self._holders.add(holder)
                self._limiter = self._limiter or _libraries().limit(limits=1)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if self._limiter and not self._holders:
                    limiter, self._limiter = self._limiter, None
                    limiter.restore_original_limits()


_limit = _ThreadLimit()
os.register_at_fork(after_in_child=_limit.renew)

#: A context manager or decorator. It nests, and several threads may be inside at once.
one_blas_thread = _limit.held
