"""Undoing what a task has set in the environment and in `logging`, before the next task on its worker.

What an import, a library or a one-time setup sets must stay, since nothing would set it again. Comparing
states cannot tell that from the task's own change in the same call. Only the stack at the moment of the
change can, so a worker wraps the standard library's setters.
"""

import contextlib
import functools
import itertools
import logging
import os
import sys
import traceback
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.reducers import objects
from safeexec._state.variables import places
from safeexec._state.variables.own import Fill, own
from safeexec._telemetry.recording import active, activities

_SERVING = "safeexec._worker.serving"  # the module that calls a task's function
_PASSING_ON = "os", "collections.abc", "logging", "logging.config"  # These set what their caller asks for.

#: A setting, and what puts it back as it is now.
_Noted = tuple[Hashable, Callable[[], object]]


class _Change(NamedTuple):
    request: object
    put_back: Callable[[], object]
    setups: list[Callable[[], bool]]  # one for each `if` around the change: did it fill what it tests?


#: The first change of each setting by a task that is running, or has just run.
changed: dict[Hashable, _Change] = {}


def _users_frames(frame: Any) -> list[types.FrameType] | None:
    """Those that lead to a change. None if a library, an import or a `functools.cache` makes it."""
    while frame.f_globals.get("__name__") in _PASSING_ON and frame.f_back:
        frame = frame.f_back
    found, caller = [], frame
    while frame and (module := frame.f_globals.get("__name__")) != _SERVING:
        if frame.f_code.co_name == "<module>" or (not names.is_library(module) and _is_cached(frame)):
            return None
        if not names.is_library(module):
            found.append(frame)
        elif frame is caller:
            return None
        frame = frame.f_back
    return found


def _is_cached(frame: types.FrameType) -> bool:
    """Whether `frame` runs under a `functools.cache`, which its own globals or its caller's name."""
    callers = itertools.islice(traceback.walk_stack(frame), 3)  # A script's cache has a frame of its own.
    return any(type(each.f_globals.get(frame.f_code.co_name)) is objects.MEMOISED_TYPE for each, _ in callers)


def _setups(frame: types.FrameType) -> Iterator[Callable[[], bool]]:
    """For the guards, such as `if not READY:`, that `frame` is in."""
    facts, scope = bytecode.facts(frame.f_code), frame.f_globals
    is_module = getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is scope
    for guard in (each for each in facts.guards if frame.f_lineno in each.lines):
        yield functools.partial(_has_new_fill, guard.tested, dict(own.fills))
        for name in guard.tested & scope.keys() if is_module else ():  # The module may be kept local.
            if places.is_empty(scope[name]) or name in facts.flow.set_once:
                yield functools.partial(_is_set, scope, name)


def _has_new_fill(tested: frozenset[str], before: dict[Any, Fill]) -> bool:
    new = (place for place, fill in list(own.fills.items()) if fill is not before.get(place))
    return any(places.name_of(place[-1]) in tested for place in new)


def _is_set(scope: dict[str, Any], name: str) -> bool:
    return not places.is_empty(scope.get(name))


def _wrap(owner: Any, name: str, note: Callable[..., _Noted | None]) -> None:
    """`note` takes the setter's arguments."""
    setter = getattr(owner, name)

    @functools.wraps(setter)
    def noting(*args: Any, **kwargs: Any) -> None:
        noted = note(*args, **kwargs)
        setter(*args, **kwargs)
        if noted is None:
            return
        frames = _users_frames(sys._getframe(1)) if (request := active()) else None
        if frames is None:
            changed.pop(noted[0], None)
        elif noted[0] not in changed:
            changed[noted[0]] = _Change(request, noted[1], [each for at in frames for each in _setups(at)])

    noting.__module__ = getattr(owner, "__module__", owner.__name__)  # Pickle finds it there.
    setattr(owner, name, noting)


def _variable(key: Any, *_: Any) -> _Noted:
    name = os.fsdecode(key)
    old = os.environ.get(name)

    def put_back() -> None:
        os.environ[name] = old or ""
        if old is None:
            del os.environ[name]

    return name, put_back


def _attribute(logger: logging.Logger, name: str, _: Any) -> _Noted | None:
    """A flag such as `logger.is_configured` goes with the handlers that it stands for."""
    if name == "parent" or not ("manager" in vars(logger) or logger is logging.root):  # It is being made.
        return None
    old = places.read(logger, name)
    setter = logger.setLevel if name == "level" else functools.partial(places.write, logger, name)
    return (logger, name), functools.partial(setter, old)


def _handler(self: logging.Logger, hdlr: logging.Handler) -> _Noted:
    def remove() -> None:
        self.removeHandler(hdlr)
        hdlr.flush()
        if isinstance(hdlr, logging.FileHandler):
            hdlr.mode = "a"  # Then it opens its file again, should anything still use it.
            hdlr.close()

    return (self, hdlr), functools.partial(self.addHandler, hdlr) if hdlr in self.handlers else remove


def _disabled(level: Any = None) -> _Noted:
    return logging, functools.partial(logging.disable, logging.root.manager.disable)


@functools.cache
def install() -> None:
    _wrap(os, "putenv", _variable)  # `os.environ` calls these two.
    _wrap(os, "unsetenv", _variable)
    _wrap(logging.Logger, "__setattr__", _attribute)
    _wrap(logging.Logger, "addHandler", _handler)
    _wrap(logging.Logger, "removeHandler", _handler)
    _wrap(logging, "disable", _disabled)


def undo() -> None:
    """Comes before each call. What a task on another thread has set stays while that one runs."""
    for setting, change in reversed(changed.copy().items()):
        if change.request is activities.thread.activity or change.request not in activities.running:
            changed.pop(setting, None)
            if not any(lasts() for lasts in change.setups):
                with contextlib.suppress(OSError, ValueError):  # The task may have closed a handler's file.
                    change.put_back()


def keep() -> None:
    """Comes after an initializer."""
    changed.clear()
