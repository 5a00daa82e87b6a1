"""Deciding which of a task's functions and objects keep their identity for later tasks."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from safeexec._serialize import blob_cache, context, identity
from safeexec._system.tables import LRU

_free: list[context.Arena] = []
_constant_functions: LRU[bytes, Any] = LRU(512, 2**29)

os.register_at_fork(after_in_child=_free.clear)


def lease() -> context.Arena:
    try:
        return _free.pop()
    except IndexError:
        return context.Arena()


class Keeper:
    """Keeps what JAX may have traced, unless the task had changed it by the time of the trace."""

    def __init__(self, load: context.Load, entries: Mapping[bytes, blob_cache.Entry], size: int) -> None:
        self._load, self._entries, self._size = load, entries, size
        self._pristine = identity.present_digests(load.keepers) if load.keepers else {}
        self._traced: set[str] = set()

    def before_trace(self, name: str) -> None:
        if name not in self._traced:
            self._traced.add(name)
            now = identity.present_digests({key: self._load.keepers[key] for key in self._pristine})
            self._pristine = {key: seen for key, seen in self._pristine.items() if now.get(key) == seen}

    def key_of(self, obj: object) -> bytes | None:
        return self._keys.get(id(obj))

    def is_unchanged(self, key: bytes) -> bool:
        if key not in self._load.keepers:
            return True  # a program, or a function with nothing mutable in reach
        now = identity.present_digests({key: self._load.keepers[key]})
        return key in self._pristine and now.get(key) == self._pristine[key]

    @functools.cached_property
    def _keys(self) -> dict[int, bytes]:
        load, entries = self._load, self._entries
        tables = (
            *(entry.constants for entry in entries.values()),
            load.programs,
            load.constants,
            load.keepers,
        )
        return {id(obj): key for table in tables for key, obj in table.items()}

    def finish(self) -> None:
        load = self._load
        if not self._traced or load.arena is None:
            return
        share = self._size // max(1, len(load.keepers) + len(load.constants))
        for key, function in load.constants.items():
            _constant_functions.put(key, function, share)
        for key, obj in load.keepers.items():
            if key in self._pristine:
                load.arena.kept.put(key, obj, share)
            else:
                load.arena.kept.discard(key)


def give_back(arena: context.Arena, load: context.Load) -> None:
    for key in load.constants:
        _constant_functions.get(key)
    if not len(arena.kept):
        arena.namespaces.clear()  # They would only pin the globals of its last task.
    _free.append(arena)


def forget() -> None:
    _free.clear()
    _constant_functions.clear()
