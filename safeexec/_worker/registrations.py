"""Repeating the driver's registrations in autoray, quimb and flax, once a task has imported those."""

import warnings
from collections.abc import Callable
from typing import Any

from safeexec._compat import registries
from safeexec._errors import SafeExecWarning
from safeexec._state import values

_Entry = tuple[str, bytes]


class Registrar:
    def __init__(self) -> None:
        self._key: bytes | None = None
        self._wanted: list[_Entry] = []
        self._loaded: dict[_Entry, tuple[Any, Any] | None] = {}
        self._undo: dict[_Entry, Callable[[], object]] = {}

    def adopt(self, key: bytes | None, wanted: list[_Entry]) -> None:
        if key == self._key:
            return
        self._key, self._wanted, kept = key, wanted, set(wanted)
        for entry in reversed(list(self._undo)):
            if entry not in kept:
                self._undo.pop(entry)()
        self._loaded = {entry: pair for entry, pair in self._loaded.items() if entry in kept}
        self.register()

    def register(self) -> None:
        """Also called when one of the libraries has been imported, since it makes entries of its own."""
        for entry in self._wanted:
            if registries.is_ready(entry[0]):
                if entry not in self._loaded:
                    self._loaded[entry] = None  # Loading it may import a library, and so lead back here.
                    self._loaded[entry] = _load(entry[1])
                if (pair := self._loaded[entry]) and (undo := registries.put(entry[0], *pair)):
                    self._undo.setdefault(entry, undo)


def _load(data: bytes) -> Any:
    try:
        return values.load(data)
    except Exception as error:
        warnings.warn(
            f"A worker cannot repeat something that the driver registered in autoray, quimb or flax "
            f"({type(error).__name__}: {error}). Install what it needs on the workers.",
            SafeExecWarning,
            stacklevel=1,
        )
        return None
