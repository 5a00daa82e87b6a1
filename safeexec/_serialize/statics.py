"""Returning the static parts of a result's pytrees as the driver's own objects.

JAX compares most of them by identity. With a copy, a result would not have the structure of the argument
that it came from, and would be traced anew when it is sent again.
"""

import gc
import types
from collections.abc import Callable
from typing import Any

from safeexec import _presence
from safeexec._serialize import context

# Gives the key by which the driver knows an object, provided that the task has left it unchanged.
Origin = Callable[[object], bytes | None]


class Statics:
    """Serves one stream. The pickler meets a node before its parts, so they are found in time."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._searched: dict[int, tuple[object, bytes | None]] = {}

    def reduce(self, obj: object) -> Any:
        _, key = self._searched.get(id(obj), (obj, None))
        if key is not None:
            return context.original, (key,)
        if _presence.imported():
            from safeexec._jax import pytrees

            self._search(pytrees.static_parts(obj))
        return None

    def _search(self, pending: list[Any]) -> None:
        for part in pending:
            if id(part) not in self._searched:
                key = self._origin(part)
                self._searched[id(part)] = part, key
                if key is None and not isinstance(part, type | types.FunctionType | types.ModuleType):
                    pending += gc.get_referents(part)
