"""JAX's settings for a task on a thread, which shares the process-wide ones with the driver."""

import contextlib
import functools
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from safeexec._errors import SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.reducers import functions
from safeexec._state.jax_settings import Settings
from safeexec._state.modules import bytecode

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
    pending = [(root, frozenset[str]()) for root in roots]
    seen: set[tuple[int, object]] = set()
    update = sys.modules["jax"].config.update
    for obj, used in pending:
        if len(seen) > _MAX_OBJECTS:
            break
        if isinstance(obj, types.MethodType) and obj == update:
            return True
        if isinstance(obj, types.ModuleType):
            if (id(obj), used) not in seen and not names.is_jax(obj.__name__):
                seen.add((id(obj), used))
                pending += ((vars(obj)[name], used) for name in used & vars(obj).keys())
        elif callable(obj) and (id(obj), None) not in seen:
            seen.add((id(obj), None))
            if type(obj) is types.FunctionType:
                if _sets_options(obj):
                    return True
                used = bytecode.usage(obj.__code__).names
            pending += ((part, used) for part in _parts(obj))
    return False


def _sets_options(function: types.FunctionType) -> bool:
    module = function.__globals__.get("__name__")
    if names.is_jax(module):
        return False
    usage = bytecode.usage(function.__code__)
    if "update" in usage.names and any(name == "config" or name.startswith("jax_") for name in usage.names):
        return True
    # The top level of a module may do so, too.
    imported = (name for level, name, _ in usage.imports if not level)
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
    imported = bytecode.usage(obj.__code__).modules(obj.__globals__.get("__package__"))
    return [*functions.captures(obj).values(), *map(sys.modules.get, imported)]
