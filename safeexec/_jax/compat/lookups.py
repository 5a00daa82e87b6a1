"""Being asked each time that JAX looks for a trace.

The value of a user context is part of the key of all of JAX's caches of traces, so JAX compares it at each
call of a jit, a `scan` or the like. Ours is the number of an epoch, or a `Lookups` that stands for one.
"""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax

from safeexec._jax.compat.capability import capability
from safeexec._system.forks import PerProcess


@functools.cache
def context() -> Any:
    """Making it changes the key of every trace, so a worker does that along with importing JAX."""
    return jax.make_user_context(0)


class _Epochs(PerProcess):
    present = last_cleared = 0

    def renew(self) -> None:
        self.open: set[int] = set()  # the id of each `Lookups` that is in force


_epochs = _Epochs()


def forget_traces(*, is_alone: bool) -> None:
    """`jax.clear_caches` crashes a thread that is comparing a key, so among others a new epoch begins."""
    if is_alone and not _epochs.open:
        _epochs.last_cleared = _epochs.present
        jax.clear_caches()
    else:
        _epochs.present += 1
        context().set_global(_epochs.present)


def past_epochs() -> int:
    """How many have left their traces in memory."""
    return _epochs.present - _epochs.last_cleared


class Lookups:
    """In force until `close`. It equals its epoch until something has changed, and then only itself.

    Args:
        has_changed: Whether anything has since it was last asked. JAX holds locks, so it must not use JAX.
        before_trace: Runs after each change, before JAX traces anything.
    """

    def __init__(self, has_changed: Callable[[], bool], before_trace: Callable[[], None]) -> None:
        self.is_apart = self.was_asked = self._is_due = False
        self._has_changed = has_changed
        self._before_trace: Callable[[], object] = before_trace
        self._epoch = _epochs.present
        self._block = context()(self)
        self._block.__enter__()
        _epochs.open.add(id(self))
        context().set_global(self)  # for the threads that the task starts

    def close(self) -> None:
        """JAX's caches go on holding this object, so it lets go of the task."""
        self._has_changed = self._before_trace = bool
        self._block.__exit__(None, None, None)
        _epochs.open.discard(id(self))
        if context().get_global() is self:
            context().set_global(_epochs.present)

    def _is_apart_now(self) -> bool:
        if self._has_changed():
            self.is_apart = self._is_due = True
        self.was_asked = True
        return self.is_apart

    def __eq__(self, other: object) -> bool:
        if self._is_apart_now():
            return False
        if type(other) is Lookups:
            return not other._is_apart_now() and other._epoch == self._epoch
        return other == self._epoch

    def __hash__(self) -> int:
        """The caches that JAX asks just before it traces use the hash, and its quickest does not."""
        if self._is_apart_now() and self._is_due:
            self._is_due = False
            self._before_trace()
        return self._epoch


@capability("watched traces", "a jit is traced again in each task that can reach an object which it reads")
def are_asked() -> bool:
    events: list[str] = []
    example = jax.jit(lambda: events.append("trace"))

    def trace() -> None:
        with jax.disable_jit(False), jax.no_tracing(False), context()(_epochs.present):
            example.trace()
            for has_changed in (bool, lambda: "change" not in events):
                lookups = Lookups(has_changed, lambda: events.append("change"))
                try:
                    example.trace()
                finally:
                    lookups.close()

    # On a thread of its own, since this one may be in the middle of a trace.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(trace).result()
    return events == ["trace", "change", "trace"]
