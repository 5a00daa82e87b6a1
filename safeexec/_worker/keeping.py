"""Deciding which of a task's functions and objects keep their identity for later tasks."""

import os
from typing import Any

from safeexec._cache import LRU
from safeexec._serialize import context, identity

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

    def __init__(self, load: context.Load, size: int) -> None:
        self._load, self._size = load, size
        self._pristine = identity.present_digests(load.keepers) if load.keepers else {}
        self._traced: set[str] = set()

    def before_trace(self, name: str) -> None:
        if name not in self._traced:
            self._traced.add(name)
            now = identity.present_digests({key: self._load.keepers[key] for key in self._pristine})
            self._pristine = {key: seen for key, seen in self._pristine.items() if now.get(key) == seen}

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
