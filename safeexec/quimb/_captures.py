"""Finding objects among what a loss or a gate's function holds or captures."""

import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

T = TypeVar("T")

# Their code and objects hold no loss of the user's, and would be slow to look through.
_LIBRARIES = frozenset({"autoray", "cotengra", "jax", "jaxlib", "numpy", "quimb", "safeexec", "scipy"})


def reachable(kind: type[T], values: Iterable[Any]) -> Iterator[T]:
    """The objects of a kind among `values`, and in what these hold or capture."""
    seen: dict[int, Any] = {}
    pending = list(values)
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if isinstance(value, kind):
                yield value
            else:
                pending += _held_by(value)


def _held_by(value: Any) -> Iterable[Any]:
    """What a container holds, or what the user's own function or object can reach by name."""
    if isinstance(value, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial | MethodType | CellType):
        return gc.get_referents(value)
    if isinstance(value, FunctionType):
        codes = [value.__code__] if _is_users(value.__module__) else []
        for code in codes:
            codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        return *named, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, type):
        return (*vars(value).values(), *value.__bases__) if _is_users(value.__module__) else ()
    return gc.get_referents(value) if _is_users(type(value).__module__) else ()


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names
