"""What a result holds of the driver's own objects.

JAX compares functions and plain objects by identity. So a result with mere copies would not have the
structure of the argument that it came from, and would be traced anew when it is sent again.
"""

import gc
import types
from collections.abc import Callable
from typing import Any, Protocol

from safeexec._compat import jax_presence
from safeexec._serialize.inspecting import walk
from safeexec._serialize.loading import context
from safeexec._serialize.pickling.serial_numbers import serials
from safeexec._serialize.reducers import jits


class TaskObjects(Protocol):
    """The objects that a task was given."""

    def key_of(self, obj: object) -> bytes | None: ...

    def note_returned(self, obj: object) -> bytes | None:
        """Hears that `obj` is part of a result, and answers as `key_of` does."""

    def is_unchanged(self, key: bytes) -> bool: ...

    def begin_result(self) -> None:
        """Hears that a call has ended, so that what it may have changed is looked at again."""


class ResultIdentities:
    """Serves one stream. Jits and the static parts of pytrees go back by key, since they are not meant to
    change. The rest go back as copies, which the driver then sends under the serials of their originals.
    """

    def __init__(self, received: TaskObjects) -> None:
        received.begin_result()
        self._received = received
        self._static: dict[int, tuple[object, bytes | None]] = {}
        self._copies: list[tuple[object, bytes]] = []

    def enclose(self, result: object) -> object:
        """Pickles as `result`. Its copies are listed after it, when all are known."""
        return _CallOnLoad(_first, result, _CallOnLoad(_inherit, self._copies))

    def reduce(self, obj: Any) -> Any:
        if type(obj) is _CallOnLoad:
            return obj.reduction
        key = self._received.note_returned(obj)
        if key is not None:
            if jits.kind_of(obj) or self._static.get(id(obj), (obj, None))[1]:
                return context.original, (key,)
            self._copies.append((obj, key))
        if jax_presence.imported():
            from safeexec._jax import pytrees

            # The pickler meets a node before its parts, so they are found in time.
            self._search(pytrees.static_parts(obj))
        return None

    def _search(self, roots: list[Any]) -> None:
        def note(part: Any) -> list[Any]:
            if id(part) in self._static:
                return []
            key = self._received.key_of(part)
            key = key if key and self._received.is_unchanged(key) else None
            self._static[id(part)] = part, key
            is_leaf = key or isinstance(part, type | types.FunctionType | types.ModuleType)
            return [] if is_leaf else gc.get_referents(part)

        if roots:
            list(walk.reachable(roots, note))


class _CallOnLoad:
    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self.reduction = function, args


def _first(result: object, _: None) -> object:
    return result


def _inherit(copies: list[tuple[object, bytes]]) -> None:
    for copy, key in copies:
        serials.inherit(copy, context.original(key))
