"""Deciding which of a task's functions and objects keep their identity for later tasks."""

import functools
from collections.abc import Mapping
from typing import Any

from safeexec._serialize import blob_cache, blobs, context
from safeexec._serialize.blobs import Blob
from safeexec._serialize.contents import Address
from safeexec._serialize.digests import Digests
from safeexec._serialize.pickler import Purpose
from safeexec._system.forks import PerProcess
from safeexec._system.tables import LRU


class _Kept(PerProcess):
    """What this worker keeps from one task for the next."""

    def renew(self) -> None:
        self.free_arenas: list[context.Arena] = []
        self.constant_functions: LRU[bytes, Any] = LRU(512, 2**29)


_kept = _Kept()


def lease() -> context.Arena:
    try:
        return _kept.free_arenas.pop()
    except IndexError:
        return context.Arena()


class _AsLoaded:
    """The source of digests on a worker, where a wrapper or a read-only array is known by its address."""

    purpose = Purpose.RESULT

    def __init__(self, untouched: Mapping[int, tuple[Any, bytes]]) -> None:
        self._untouched = untouched

    def blob(self, wrapper: object) -> Address:
        return Address(Blob(b"%x" % id(wrapper), b""))

    def spend(self, size: int) -> None:
        pass

    def array_digest(self, array: Any) -> bytes:
        if not array.flags.writeable:
            return repr(blobs.address(array)[:3]).encode()
        known = self._untouched.get(id(array))
        return known[1] if known else blobs.data_key(blobs.array_bytes(array))


class Keeper:
    """Keeps what JAX may have traced, unless the task had changed it by the time of the trace."""

    def __init__(self, load: context.Load, entries: Mapping[bytes, blob_cache.Entry], size: int) -> None:
        self._load, self._entries, self._size = load, entries, size
        # Arrays that came as blobs are not read now, since their keys say what they hold.
        self._as_loaded = Digests(_AsLoaded(load.arrays))
        self._pristine = self._digests(self._as_loaded)
        self._traced: set[str] = set()
        self._at_return: dict[bytes, bytes] | None = None

    def _digests(self, digests: Digests) -> dict[bytes, bytes]:
        try:
            found = {key: digests.of(obj).value for key, obj in self._load.keyed.items()}
        except RecursionError:
            return {}
        return {key: value for key, value in found.items() if value is not None}

    def before_trace(self, name: str) -> None:
        if name not in self._traced and self._pristine:
            now = self._digests(Digests(_AsLoaded({})))
            self._pristine = {key: seen for key, seen in self._pristine.items() if now.get(key) == seen}
        self._traced.add(name)

    def key_of(self, obj: object) -> bytes | None:
        return self._keys.get(id(obj))

    def is_unchanged(self, key: bytes) -> bool:
        if key not in self._load.keyed:
            return True  # a wrapper, or a function with nothing mutable in reach
        if self._at_return is None:
            self._at_return = self._digests(Digests(_AsLoaded({})))
        return key in self._pristine and self._at_return.get(key) == self._pristine[key]

    def begin_result(self) -> None:
        self._at_return = None

    @functools.cached_property
    def _keys(self) -> dict[int, bytes]:
        load, entries = self._load, self._entries
        tables = (
            *(entry.constants for entry in entries.values()),
            load.wrappers,
            load.constants,
            load.keyed,
        )
        return {id(obj): key for table in tables for key, obj in table.items()}

    def finish(self) -> None:
        load = self._load
        if not self._traced or load.arena is None:
            return
        share = self._size // max(1, len(load.keyed) + len(load.constants))
        for key, function in load.constants.items():
            _kept.constant_functions.put(key, function, share)
        for key, obj in load.keyed.items():
            if key in self._pristine:
                load.arena.kept.put(key, obj, share)
            else:
                load.arena.kept.discard(key)


def give_back(arena: context.Arena, load: context.Load) -> None:
    for key in load.constants:
        _kept.constant_functions.get(key)
    if not len(arena.kept):
        arena.namespaces.clear()  # They would only pin the globals of its last task.
    _kept.free_arenas.append(arena)


def forget() -> None:
    _kept.free_arenas.clear()
    _kept.constant_functions.clear()
