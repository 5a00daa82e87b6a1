"""Bounded and weak tables."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LRU(PerProcess, Generic[K, V]):
    """Keeps the most recently used entries within a count and a total size. Thread safe.

    The newest entry always stays, so that one oversized value is still reused.
    """

    def __init__(self, max_entries: int, max_bytes: float = float("inf")) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._bytes = 0
        super().__init__()

    def renew(self) -> None:
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: K, value: V, size: int = 0) -> list[K]:
        """Store `value` and return the keys that made room for it."""
        with self._lock:
            self.discard(key)
            self._entries[key] = (value, size)
            self._bytes += size
            evicted = []
            while len(self) > 1 and (len(self) > self._max_entries or self._bytes > self._max_bytes):
                oldest, (_, freed) = self._entries.popitem(last=False)
                self._bytes -= freed
                evicted.append(oldest)
            return evicted

    def discard(self, key: K) -> None:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is not None:
                self._bytes -= entry[1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return [(key, entry[0]) for key, entry in list(self._entries.items())]


class IdentityTable(Generic[V]):
    """Maps objects to values by identity, whatever their `==` says, and forgets them when they die."""

    def __init__(self, max_entries: int, max_bytes: float = float("inf")) -> None:
        self._entries: LRU[int, tuple[weakref.ref[Any], V]] = LRU(max_entries, max_bytes)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, obj: object) -> V | None:
        entry = self._entries.get(id(obj))
        return entry[1] if entry is not None and entry[0]() is obj else None

    def put(self, obj: object, value: V, size: int = 0) -> None:
        """Remember `value`, unless `obj` cannot be weakly referenced."""
        address, entries = id(obj), self._entries
        try:
            reference = weakref.ref(obj, lambda _: entries.discard(address))
        except TypeError:
            return
        entries.put(address, (reference, value), size)
