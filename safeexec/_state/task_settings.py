"""Undoing the environment variables and log levels that a task has set, before the next one on its worker.

What an import, a library or a one-time setup sets must stay, since nothing would set it again. Only the stack
at the moment of the change tells them apart, so a worker wraps the standard library's four setters.
"""

import functools
import logging
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._state.guards import cache_around, guards
from safeexec._state.variables import places
from safeexec._telemetry.recording import active, activities

_SERVING = "safeexec._worker.serving"  # the module that calls a task's function

# For each setting, the request that first changed it, and what puts it back.
changed: dict[object, tuple[object, Callable[[], object]]] = {}


def _is_one_time_setup(frame: types.FrameType) -> bool:
    code, scope = frame.f_code, frame.f_globals
    if cache_around(frame):
        return True
    return any(
        each.first <= frame.f_lineno < each.end
        and each.name in scope
        and (places.is_empty(scope[each.name]) or each.name in bytecode.facts(code).flow.set_once)
        for each in guards(code)
    )


def _is_for_this_task(frame: Any) -> bool:
    while frame.f_globals.get("__name__") in ("os", "collections.abc") and frame.f_back:
        frame = frame.f_back
    caller = frame.f_globals.get("__name__")
    if caller != _SERVING and (names.is_library(caller) or "addHandler" in frame.f_code.co_names):
        return False
    while frame and (module := frame.f_globals.get("__name__")) != _SERVING:
        if frame.f_code.co_name == "<module>" or (not names.is_library(module) and _is_one_time_setup(frame)):
            return False
        frame = frame.f_back
    return True


def _wrap(owner: Any, name: str, remember: Callable[..., tuple[object, Callable[[], object]]]) -> None:
    """`remember` takes the setter's arguments, and gives the setting and what would put it back."""
    setter = getattr(owner, name)

    @functools.wraps(setter)
    def noting(*args: Any, **kwargs: Any) -> None:
        setting, put_back = remember(*args, **kwargs)
        setter(*args, **kwargs)
        if (activity := active()) and _is_for_this_task(sys._getframe(1)):
            changed.setdefault(setting, (activity, put_back))
        else:
            changed.pop(setting, None)

    noting.__module__ = getattr(owner, "__module__", owner.__name__)  # Pickle finds it there.
    setattr(owner, name, noting)


def _variable(key: Any, *_: Any) -> tuple[object, Callable[[], object]]:
    name = os.fsdecode(key)
    old = os.environ.get(name)

    def put_back() -> None:
        os.environ[name] = old or ""
        if old is None:
            del os.environ[name]

    return name, put_back


def _level(self: logging.Logger, level: Any) -> tuple[object, Callable[[], object]]:
    return self, functools.partial(self.setLevel, self.level)


def _disabled(level: Any = None) -> tuple[object, Callable[[], object]]:
    return logging, functools.partial(logging.disable, logging.root.manager.disable)


@functools.cache
def install() -> None:
    _wrap(os, "putenv", _variable)  # `os.environ` calls these two.
    _wrap(os, "unsetenv", _variable)
    _wrap(logging.Logger, "setLevel", _level)
    _wrap(logging, "disable", _disabled)


def undo() -> None:
    """Comes before each call. What a task on another thread has set stays while that one runs."""
    if changed:
        for activity, put_back in list(changed.values()):
            if activity is activities.thread.activity or not any(activity is a for a in activities.running):
                put_back()


def keep() -> None:
    """Comes after an initializer."""
    changed.clear()
