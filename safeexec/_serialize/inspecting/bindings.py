"""Noticing that something which a wrapper reads has been rebound since the wrapper was pickled."""

import types
import weakref
from collections.abc import Callable
from typing import Any

from safeexec._compat import jax_presence
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.pickling.contents import StreamContents
from safeexec._serialize.reducers import functions

_UNBOUND = object()


def _hold(value: object) -> Callable[[], object]:
    """Weakly where possible, since the value may lead back to the wrapper and keep it alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _read(function: types.FunctionType, global_names: tuple[str, ...]) -> list[object]:
    scope = function.__globals__
    values = [scope.get(name, _UNBOUND) for name in global_names]
    values += (function.__code__, function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(_UNBOUND)
    return values


def clears_so_far() -> int | None:
    """How often JAX's caches have been cleared, after which it reads a jit's captures again."""
    if not jax_presence.imported():
        return None
    from safeexec._jax.compat import cache_clears

    return cache_clears.count()


class Bindings:
    """What the variables of a stream's functions, and the names that it imports, were bound to."""

    def __init__(self, contents: StreamContents) -> None:
        self._cache_clears = clears_so_far()
        self._named = [(name, _hold(obj)) for name, obj in contents.named]
        self._functions: list[tuple[weakref.ref[types.FunctionType], tuple[str, ...], list[Any]]] = []
        for function in contents.functions:
            library = functions.library_of(function)
            if not names.is_jax(library):
                read = () if library else bytecode.facts(function.__code__).globals
                self._functions.append((weakref.ref(function), read, list(map(_hold, _read(function, read)))))

    def still_hold(self, clears: int | None) -> bool:
        if self._cache_clears not in (None, clears):
            return False
        for reference, global_names, before in self._functions:
            function = reference()
            if function is None:
                continue  # made during pickling, or replaced in place, which is not tracked
            for value, held in zip(_read(function, global_names), before, strict=True):
                # A dead reference reads None, which is not the None that may have replaced it.
                if value is not held() or (value is None and isinstance(held, weakref.ref)):
                    return False
        return all(
            names.is_importable(name[0]) and names.look_up(*name) is held() for name, held in self._named
        )
