"""The blobs that this process has received, and the programs loaded from them."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from safeexec._serialize import blobs, classes, context
from safeexec._system.framing import Chunk

_UNLOADED = object()


def _limit(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else default


def keys_in(frame: Chunk) -> list[bytes]:
    """A blob's key, then the keys of the blobs that it needs."""
    return [bytes(frame[start : start + blobs.KEY_BYTES]) for start in range(0, len(frame), blobs.KEY_BYTES)]


class Entry:
    """One blob, loaded on first use and at most once."""

    def __init__(self, data: Chunk, needs: dict[bytes, "Entry"]) -> None:
        self.data = data
        self.needs = needs
        self.owners: set[bytes] = set()
        self.constants: dict[bytes, Any] = {}  # the functions inside that have keys, once it is loaded
        self._value: Any = _UNLOADED
        self._class_states: list[tuple[type, dict[str, Any]]] = []
        self._lock = threading.RLock()

    def value(self) -> Any:
        with self._lock:
            if self._value is _UNLOADED:
                load = context.Load(self.needs)
                self._value = load.run(self.data, stored=True)
                needed = (state for entry in self.needs.values() for state in entry._class_states)
                self._class_states = list({s[0]: s for s in (*needed, *load.class_states)}.values())
                for constants in (*(entry.constants for entry in self.needs.values()), load.constants):
                    self.constants |= constants
        return self._value

    def private_copy(self) -> memoryview:
        """The data, for one task to change."""
        return memoryview(bytearray(self.data))

    def restore_classes(self) -> Iterator[type]:
        """Put back the classes that the program was frozen with, in case it is traced again."""
        for cls, values in self._class_states:
            classes.restore(cls, values)
            yield cls


class BlobCache:
    """Keeps the most recently used blobs, and whatever they need, within a count and a size."""

    def __init__(self) -> None:
        self._max_entries = _limit("SAFEEXEC_CACHE_PROGRAMS", 512)
        self._max_bytes = _limit("SAFEEXEC_CACHE_BYTES", 2**30)
        self._recent: OrderedDict[bytes, Entry] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[bytes, Entry] = weakref.WeakValueDictionary()
        self._bytes = 0
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._recent)

    def receive(self, frames: Sequence[Chunk]) -> dict[bytes, Entry]:
        """Take in the frames of `blobs.pack`, skipping any blob whose needs are not here."""
        received = {}
        with self._lock:
            for keys, frame in zip(frames[::2], frames[1::2], strict=True):
                data = memoryview(frame)
                key, *needed = keys_in(keys)
                entry = self._alive.get(key)
                needs = {name: found for name in needed if (found := self._alive.get(name))}
                if entry is None and len(needs) == len(needed):
                    # A small view would keep the whole of a large message alive.
                    whole = 2 * len(data) > memoryview(data.obj).nbytes
                    entry = self._alive[key] = Entry(data.toreadonly() if whole else bytes(data), needs)
                    self._bytes += len(data)
                    weakref.finalize(entry, self._released, len(data)).atexit = False
                if entry is not None:
                    received[key] = entry
        return received

    def _released(self, size: int) -> None:
        with self._lock:
            self._bytes -= size

    def find(self, key: bytes) -> Entry | None:
        return self._alive.get(key)

    def use(self, entries: dict[bytes, Entry], owner: bytes = b"") -> None:
        """Mark `entries` as the most recent, and evict others to make room."""
        with self._lock:
            for key, entry in entries.items():
                entry.owners.add(owner)
                self._recent[key] = entry
                self._recent.move_to_end(key)
            while len(self) > len(entries) and (
                len(self) > self._max_entries or self._bytes > self._max_bytes
            ):
                self._recent.popitem(last=False)

    def evict(self, unwanted: Callable[[Entry], bool] = bool) -> None:
        with self._lock:
            for key in [key for key, entry in self._recent.items() if unwanted(entry)]:
                del self._recent[key]

    def load(
        self,
        stream: Chunk,
        frames: Sequence[Chunk],
        buffers: Iterable[Any] = (),
        originals: Mapping[bytes, Any] | None = None,
    ) -> Any:
        """Load a stream that comes with all its blobs. Programs seen before are not loaded again."""
        entries = self.receive(frames) if frames else {}
        if entries:
            self.use(entries)
        return context.Load(entries, originals=originals or {}).run(stream, buffers, stored=originals is None)


_shared = BlobCache()


def shared() -> BlobCache:
    return _shared


def _renew() -> None:
    global _shared
    _shared = BlobCache()


os.register_at_fork(after_in_child=_renew)
