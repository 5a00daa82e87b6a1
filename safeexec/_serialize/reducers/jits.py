"""Jits, and the other wrappers that travel like them: pmaps, executables, programs and numba's functions.

Each is pickled when first sent, and then stays loaded on the worker under a key.
"""

import gc
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from safeexec._compat import jax_presence, numba
from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.reducers import functions

T = TypeVar("T")

#: The kinds of wrapper that read what they capture when JAX traces them.
TRACING = "jit", "pmap", "library jit"


class Resident(Generic[T]):
    """Travels like a jit: pickled when first sent, then named by its key and routed to its holder.

    Tasks on one worker see the same `value` object, so it may memoise what it derives from itself.
    """

    def __init__(self, value: T, name: str = "resident") -> None:
        self.value = value
        self.name = name


class Wrapper(NamedTuple):
    """A wrapper taken apart: `build(inner, options)` puts it together again."""

    kind: str
    build: Callable[..., Any]
    inner: Any
    options: dict[str, Any]
    attributes: dict[str, Any]

    def reduce(self) -> tuple[Any, ...]:
        args = (self.inner, self.options) if self.options else (self.inner,)
        state = (self.attributes, None, None, set_attributes) if self.attributes else ()
        return self.build, args, *state


def set_attributes(wrapper: object, attributes: dict[str, Any]) -> None:
    vars(wrapper).update(attributes)


def resident(value: Any, options: dict[str, Any]) -> Resident[Any]:
    return Resident(value, **options)


def kind_of(obj: Any) -> str | None:
    cls = type(obj)
    if cls is Resident:
        return "resident"
    if cls is types.FunctionType:
        if not names.is_jax(obj.__globals__.get("__name__")):
            return None
    else:
        module = cls.__module__ or ""
        if module == "safeexec._program":
            return "program"
        if module.startswith("numba."):
            return "numba" if numba.is_compiled(obj) else None
        if not module.startswith(("jax", "safeexec._jax")):
            return "library jit" if callable(obj) and _is_library_jit(obj) else None
    if not jax_presence.imported():
        return None
    from safeexec._jax import jit_and_pmap

    return jit_and_pmap.kind_of(obj)


def is_checkpoint(obj: Any) -> bool:
    """Whether `jax.checkpoint` made it. It is no wrapper, but JAX keeps the trace of its function."""
    if type(obj) is not types.FunctionType or not names.is_jax(obj.__globals__.get("__name__")):
        return False
    held = (obj, *gc.get_referents(*obj.__closure__ or ()))  # JAX puts a function for tracebacks around it.
    made = (each.__code__.co_qualname for each in held if type(each) is types.FunctionType)
    return any(each.startswith(("checkpoint.", "remat")) for each in made)


def keeps_traces(obj: Any) -> bool:
    return kind_of(obj) in TRACING or is_checkpoint(obj)


def _is_library_jit(obj: object) -> bool:
    """A decorator that holds a jit, such as flax's `nnx.jit`. The jit may know it by identity."""
    held = getattr(obj, "__dict__", {})
    if "__wrapped__" not in held or not names.is_library(type(obj).__module__):
        return False
    own = (value for value in held.values() if value is not held["__wrapped__"])
    return any(names.is_jax(type(value).__module__) and kind_of(value) == "jit" for value in own)


def take_apart(obj: Any, kind: str) -> Wrapper:
    if kind == "resident":
        return Wrapper(kind, resident, obj.value, {"name": obj.name}, {})
    if kind == "library jit":
        return Wrapper(kind, context.blank, type(obj), {}, functions.own_attributes(obj))
    if kind == "program":
        build, (archive, samples) = obj.__reduce__()
        return Wrapper(kind, build, archive, samples, {})
    if kind == "numba":
        return Wrapper(kind, *numba.take_apart(obj), {})
    from safeexec._jax import jit_and_pmap

    build, inner, options = jit_and_pmap.take_apart(obj, kind)
    added = {}
    if kind == "jit":
        inherited = getattr(inner, "__dict__", {})
        for name, value in functions.own_attributes(obj).items():
            if not name.startswith("__") and inherited.get(name, sys) is not value:
                added[name] = value
    return Wrapper(kind, build, inner, options, added)


def label(obj: Any) -> str:
    """A short name for a callable, for tables and messages."""
    if type(obj) is Resident:
        return obj.name
    for _ in range(8):
        name = getattr(obj, "__qualname__", None)
        if isinstance(name, str) and not name.startswith("<unnamed"):
            return name.rpartition("<locals>.")[2]
        inner = getattr(obj, "__wrapped__", None) or getattr(obj, "func", None)
        if not callable(inner):
            break
        obj = inner
    return type(obj).__name__
