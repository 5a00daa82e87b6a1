"""JAX's compiling wrappers as a function plus options, and back."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from safeexec._jax import compat, executables


def kind_of(obj: object) -> str | None:
    # By exact type, since `grad` and `vmap` of a jit inherit its attributes.
    if type(obj) is compat.JIT_TYPE:
        return "jit"
    if isinstance(obj, types.FunctionType):
        return "pmap" if compat.is_pmap(obj) else None
    if type(obj) is jax.export.Exported:
        return "library jit"
    return "executable" if isinstance(obj, jax.stages.Compiled | jax.stages.Lowered) else None


def take_apart(obj: Any, kind: str) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    if kind == "jit":
        if parts := compat.jit_parts(obj):
            return jit, *parts
        return unpickled_jit, obj.__wrapped__, {"state": obj.__getstate__()}
    if kind == "pmap":
        return pmap, obj.__wrapped__, compat.pmap_options(obj)
    return executables.load, *executables.take_apart(obj)


def jit(function: Any, options: dict[str, Any] | None = None) -> Any:
    return jax.jit(function, **(options or {}))


def unpickled_jit(function: Any, options: dict[str, Any]) -> Any:
    """A jit from the state that JAX pickles for it."""
    jitted: Any = compat.JIT_TYPE.__new__(compat.JIT_TYPE)
    jitted.__setstate__(options["state"])
    return functools.update_wrapper(jitted, function, updated=())


def pmap(function: Any, options: dict[str, Any]) -> Any:
    return jax.pmap(function, **options)
