"""JAX's settings for a task on a thread, which shares the process-wide ones with the driver."""

import contextlib
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from safeexec._errors import SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.reducers import functions
from safeexec._state.jax_settings import Settings

_MAX_OBJECTS = 2000


@contextlib.contextmanager
def jax_settings(settings: Settings, roots: list[Any]) -> Iterator[None]:
    """Pinned, so that the driver may change its own, unless that would override the task's update."""
    if _may_configure_jax(roots):
        with settings.applied():
            yield
        return
    x64 = sys.modules["jax"].enable_x64
    before = x64.value
    with settings.applied(pinned=True):
        pinned = x64.value
        yield
    if x64.value not in (before, pinned):
        warnings.warn(
            f"jax_enable_x64 was changed while a task ran on a thread, and the task kept {pinned}, as it "
            "was at submit. If the task made that change, have it use a `with jax.enable_x64(...)` block.",
            SafeExecWarning,
            stacklevel=1,
        )


def _may_configure_jax(roots: list[Any]) -> bool:
    """Whether `jax.config.update` is in reach: in the user's code, or in a library function that it calls."""
    update = sys.modules["jax"].config.update
    found = walk.reachable(filter(callable, roots), lambda obj: filter(callable, _parts(obj)))
    return any(
        obj == update
        if type(obj) is types.MethodType
        else type(obj) is types.FunctionType and _sets_options(obj)
        for obj in itertools.islice(found, _MAX_OBJECTS)
    )


def _sets_options(function: types.FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    if names.is_jax(module):
        return False
    facts = bytecode.facts(function.__code__)
    if "update" in facts.words and any(name == "config" or name.startswith("jax_") for name in facts.words):
        return True
    # The top level of a module may do so, too.
    imported = (name for level, name, _ in facts.imports if not level)
    return not names.is_library(module) and not all(map(sys.modules.__contains__, imported))


def _parts(obj: Any) -> list[Any]:
    if isinstance(obj, functools.partial):
        return [obj.func, *obj.args, *obj.keywords.values()]
    if isinstance(obj, types.MethodType):
        return [obj.__func__, type(obj.__self__)]
    if isinstance(obj, type):
        own = (base for base in obj.__mro__ if not names.is_library(base.__module__))
        return [each for base in own for each in vars(base).values()]
    wrapped = getattr(obj, "__dict__", {}).get("__wrapped__")
    if type(obj) is not types.FunctionType:
        return [type(obj), wrapped, getattr(obj, "__func__", None) if isinstance(obj, staticmethod) else None]
    if functions.library_of(obj):
        return [wrapped]
    facts = bytecode.facts(obj.__code__)

    def attributes(held: Any) -> list[Any]:
        is_open = isinstance(held, types.ModuleType) and not names.is_jax(held.__name__)
        return [vars(held)[name] for name in facts.words & vars(held).keys()] if is_open else []

    imported = map(sys.modules.get, facts.modules(obj.__globals__.get("__package__")))
    return list(walk.reachable([*functions.captures(obj).values(), *imported], attributes))
