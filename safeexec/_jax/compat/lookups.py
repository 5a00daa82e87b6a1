"""Being asked before JAX uses a trace of an earlier task.

The value of a user context is part of the key of all of JAX's caches of traces, so JAX stores it with each
entry and compares it at each call of a jit, a `scan` or the like. Ours is a `_Mark`: the number of an epoch,
in a new object for each entry, so that a comparison also tells which entry JAX is about to use.
"""

import concurrent.futures
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from safeexec._jax.compat.capability import capability
from safeexec._system.forks import PerProcess
from safeexec._telemetry import recording

# Without it, the stack is looked at more often.
_is_outside_transforms: Callable[[], bool] = getattr(
    sys.modules.get("jax._src.core"), "trace_state_clean", bool
)


class _Mark(int):
    call: "_Call | None" = None  # in which it was made, if that was watched
    is_apart = False  # whether that call had changed something by then

    def __hash__(self) -> int:
        """JAX takes a hash on its way to each new entry, and none in a call that is compiled already."""
        if context().get_global() is self:
            context().set_global(_Mark(self))
        _report_traced_code()
        return int(self)


class _WatchedMark(_Mark):
    call: "_Call"

    def __eq__(self, other: Any) -> bool:
        running = context().value.call
        if self.call is running:
            return other.call is running or self.call.may_use(other)
        if running is not None and other.call is running:
            return bool(running.may_use(self))
        return int(self) == int(other) and not (self.is_apart or other.is_apart)

    def __hash__(self) -> int:
        if context().value is self and (lookups := self.call.lookups):
            self.is_apart = lookups.before_trace()
            lookups.renew_mark(self)
        _report_traced_code()
        return int(self)


def _report_traced_code() -> None:
    """Each operation in a trace looks into a cache, and so shows which functions are being traced."""
    if not _is_outside_transforms() and (activity := recording.active()) and activity.note_traced:
        for frames in _frames_in_traces():
            if activity.note_traced(frames):
                return


def _frames_in_traces() -> Iterator[list[types.FrameType]]:
    """Those of each trace in progress, from the innermost."""
    found: list[types.FrameType] = []
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name.startswith("trace_to_jaxpr"):
            yield found
            found = []
        found.append(frame)
        frame = frame.f_back


@functools.cache
def context() -> Any:
    """Making it changes the key of every trace, so a worker does that along with importing JAX."""
    return jax.make_user_context(_Mark(0))


class _Epochs(PerProcess):
    present = last_cleared = 0

    def renew(self) -> None:
        self.open: set[Lookups] = set()


_epochs = _Epochs()


def forget_traces(*, is_alone: bool) -> None:
    """`jax.clear_caches` crashes a thread that is comparing a key, so among others a new epoch begins."""
    if is_alone and not _epochs.open:
        _epochs.last_cleared = _epochs.present
        jax.clear_caches()
    else:
        _epochs.present += 1
        context().set_global(_Mark(_epochs.present))


def past_epochs() -> int:
    """How many have left their traces in memory."""
    return _epochs.present - _epochs.last_cleared


class _Call:
    """As in a process of its own, a call goes on with each trace that it has used, whatever it changes."""

    def __init__(self, lookups: "Lookups") -> None:
        self.lookups: Lookups | None = lookups
        self.used: dict[int, _Mark] = {}

    def may_use(self, mark: _Mark) -> bool:
        if id(mark) in self.used:
            return True
        lookups = self.lookups
        if lookups is None or mark.is_apart or int(mark) != lookups.epoch or lookups.is_apart_now():
            return False
        self.used[id(mark)] = mark
        return True

    def end(self) -> None:
        """JAX's caches go on holding this object, so it lets go of the task."""
        self.lookups = None
        self.used.clear()


class Lookups:
    """In force until `close`. Once something has changed, it lets JAX take up no further earlier traces.

    Args:
        has_changed: Whether anything has since it was last asked. JAX holds locks, so it must use no jit.
        after_change: Runs after each change, before JAX traces anything.
    """

    def __init__(self, has_changed: Callable[[], bool], after_change: Callable[[], None]) -> None:
        self.is_apart = self.was_asked = self._is_due = False
        self.epoch, self._thread = _epochs.present, threading.get_ident()
        self._has_changed, self._after_change = has_changed, after_change
        self._call = _Call(self)
        self._block = context()(self._new_mark())
        self._block.__enter__()
        _epochs.open.add(self)
        context().set_global(self._new_mark())  # for the threads that the task starts

    def _new_mark(self) -> _WatchedMark:
        mark = _WatchedMark(self.epoch)
        mark.call, mark.is_apart = self._call, self.is_apart
        return mark

    def renew_mark(self, old: _Mark) -> None:
        if context().get_global() is old:
            context().set_global(self._new_mark())
        elif threading.get_ident() == self._thread:
            context()(self._new_mark()).__enter__()  # The end of `_block` undoes this too.

    def next_call(self) -> None:
        is_global = getattr(context().get_global(), "call", None) is self._call
        self._call.end()
        self._call, self.was_asked = _Call(self), False
        context()(self._new_mark()).__enter__()
        if is_global:
            context().set_global(self._new_mark())

    def close(self) -> None:
        self._call.end()
        self._block.__exit__(None, None, None)
        _epochs.open.discard(self)
        if getattr(context().get_global(), "call", None) is self._call:
            context().set_global(_Mark(_epochs.present))

    def is_apart_now(self) -> bool:
        if self._has_changed():
            self.is_apart = self._is_due = True
        self.was_asked = True
        return self.is_apart

    def before_trace(self) -> bool:
        """Gives `is_apart`."""
        if self.is_apart_now() and self._is_due:
            self._is_due = False
            self._after_change()
        return self.is_apart


@capability("traced code", "a jit misses changes to the variables that the code in its arguments reads")
def shows_traced_code() -> bool:
    found: list[types.FrameType] = []

    def trace() -> None:
        with jax.disable_jit(False), jax.no_tracing(False):
            jax.jit(lambda: found.extend(next(_frames_in_traces()))).trace()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(trace).result()
    return bool(found)


@capability("watched traces", "a jit is traced again in each task that can reach an object which it reads")
def are_asked() -> bool:
    events: list[str] = []
    example = jax.jit(lambda: events.append("trace"))

    def trace() -> None:
        with jax.disable_jit(False), jax.no_tracing(False), context()(_Mark(_epochs.present)):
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
