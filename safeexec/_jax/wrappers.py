"""JAX's compiling wrappers as a function plus options, and back."""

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
        return jit, *compat.jit_parts(obj)
    if kind == "pmap":
        return pmap, *compat.pmap_parts(obj)
    return executables.load, *executables.take_apart(obj)


def jit(function: Any, options: dict[str, Any] | None = None) -> Any:
    return jax.jit(function, **(options or {}))


def pmap(function: Any, options: dict[str, Any]) -> Any:
    return jax.pmap(function, **options)
