"""The blobs that this process has received, and the jits loaded from them."""

import contextlib
import gc
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from safeexec._serialize.inspecting import walk
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import jits
from safeexec._system import framing, mapping
from safeexec._system.forks import PerProcess
from safeexec._system.framing import Chunk
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

_UNLOADED = object()
# Entries that only one task has used may fill this much of the cache, so that a stream of them stays small.
_SHARE_OF_NEWCOMERS, _MIN_NEWCOMERS = 1 / 4, 32
# Jits sit in reference cycles, and the collector cannot see how much memory they hold.
_BYTES_BETWEEN_COLLECTIONS = 32 << 20


def _limit(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else default


def _keys_in(frame: Chunk) -> list[bytes]:
    """A blob's key, then the keys of the blobs that it needs."""
    return [bytes(frame[start : start + blobs.KEY_BYTES]) for start in range(0, len(frame), blobs.KEY_BYTES)]


class Entry:
    """One blob, loaded on first use and at most once."""

    def __init__(self, data: Chunk, needs: dict[bytes, "Entry"], path: str | None = None) -> None:
        self.data = data
        self.needs = needs
        self.path = path  # the driver's file that it was read from
        self.owners: set[bytes] = set()
        self.compiled_bytes = 0  # what its traces and executables hold
        self.is_stored = False  # whether it came in stored bytes, which may name code that has moved
        self.is_private = False  # whether it is one task's copy, which shares no function with the others
        self._lock = Lock()
        self.unload()

    def unload(self) -> None:
        self.constants: dict[bytes, Any] = {}  # the functions inside that have keys, once it is loaded
        self.functions: list[tuple[Any, dict[str, Any]]] = []  # as in `Load`
        self._value: Any = _UNLOADED
        self.class_states: list[tuple[type, dict[str, Any]]] = []

    @property
    def is_loaded(self) -> bool:
        return self._value is not _UNLOADED

    @property
    def holds_jits(self) -> bool:
        found = self._value if type(self._value) is tuple else (self._value,)
        return any(jits.kind_of(each) in jits.TRACING for each in found)

    def value(self) -> Any:
        with self._lock:
            if self._value is _UNLOADED:
                load = context.Load(self.needs, is_private=self.is_private)
                self._value = load.run(self.data, stored=self.is_stored)
                needed = (state for entry in self.needs.values() for state in entry.class_states)
                self.class_states = list({s[0]: s for s in (*needed, *load.class_states)}.values())
                self.constants, self.functions = load.constants, load.functions
            return self._value

    def private_copy(self) -> memoryview:
        """The data, for one task to change. From a file, only the pages that it changes are copied."""
        if self.path is not None and len(self.data) >= mapping.WORTH_MAPPING:
            with contextlib.suppress(OSError):
                return framing.unpack(mapping.read_file(self.path))[1]
        return memoryview(bytearray(self.data))


def loaded_with_needs(entries: Iterable[Entry]) -> list[Entry]:
    """Those that are loaded and all that they have loaded in turn, each once."""
    found: dict[Entry, None] = {}
    pending = list(entries)
    while pending:
        entry = pending.pop()
        if entry.is_loaded and entry not in found:
            found[entry] = None
            pending += entry.needs.values()
    return list(reversed(found))


def unloaded_copies(entries: Mapping[bytes, Entry]) -> dict[bytes, Entry]:
    """For a task that must have its jits to itself."""
    copies: dict[int, Entry] = {}
    for root in entries.values():
        for (each,) in walk.components(root, lambda entry: entry.needs.values(), copies):
            needs = {key: copies[id(needed)] for key, needed in each.needs.items()}
            copies[id(each)] = each
            if each.holds_jits or not each.is_loaded:
                copies[id(each)] = Entry(each.data, needs, each.path)
                copies[id(each)].is_private = True
    return {key: copies[id(each)] for key, each in entries.items()}


class BlobCache(PerProcess):
    """Keeps the most recently used blobs, and whatever they need, within a count and a size."""

    def renew(self) -> None:
        self._max_entries = _limit("SAFEEXEC_CACHE_PROGRAMS", 512)
        self._max_bytes = _limit("SAFEEXEC_CACHE_BYTES", 2**30)
        self._recent: OrderedDict[bytes, Entry] = OrderedDict()
        self._newcomers: dict[bytes, int] = {}  # with their sizes, oldest first
        self._newcomer_bytes = 0
        self._evicted: LRU[bytes, bool] = LRU(8192)
        self._alive: weakref.WeakValueDictionary[bytes, Entry] = weakref.WeakValueDictionary()
        self._bytes = self._uncollected_bytes = 0
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._recent)

    def receive(self, frames: Sequence[Chunk]) -> dict[bytes, Entry]:
        """Take in the frames of `blobs.pack`, skipping any blob whose needs are not here."""
        pairs = zip(frames[::2], frames[1::2], strict=True)
        received = {}
        for (key, *needed), frame in ((_keys_in(keys), frame) for keys, frame in pairs):
            if entry := self._add(key, needed, memoryview(frame)):
                received[key] = entry
        return received

    def _add(
        self, key: bytes, needed: list[bytes], data: memoryview, path: str | None = None
    ) -> Entry | None:
        with self._lock:
            entry = self._alive.get(key)
            needs = {name: found for name in needed if (found := self._alive.get(name))}
            if entry is None and len(needs) == len(needed):
                # A small view would keep the whole of a large message alive.
                whole = 2 * len(data) > memoryview(data.obj).nbytes
                entry = self._alive[key] = Entry(data.toreadonly() if whole else bytes(data), needs, path)
                self._bytes += len(data)
                weakref.finalize(entry, self._released, len(data)).atexit = False
            return entry

    def _released(self, size: int) -> None:
        with self._lock:
            self._bytes -= size

    def find(self, key: bytes, folder: str | None = None) -> Entry | None:
        """The entry, read from the driver's `folder` with all that it needs if it is not here."""
        entry = self._recent.get(key) or self._alive.get(key)
        if entry is not None or folder is None:
            return entry
        files: dict[bytes, tuple[list[bytes], memoryview, str]] = {}
        found, pending = {}, [key]
        while pending:
            name = pending[-1]
            if name in files:
                entry = self._add(name, *files[name])
            elif (entry := self._alive.get(name)) is None:
                path = os.path.join(folder, name.hex())
                try:
                    keys, data = framing.unpack(mapping.read_file(path))
                except OSError:
                    return None
                files[name] = _keys_in(keys)[1:], data, path
                pending += files[name][0]
                continue
            found[pending.pop()] = entry  # held, so that it lasts until what needs it is added
        return found[key]

    def use(self, entries: Mapping[bytes, Entry], owner: bytes = b"", compiled_bytes: int = 0) -> None:
        """Keep what a task has used, and evict others to make room.

        Mere data from the driver's files is not kept: it is quick to map again, and is freed with its file.
        """
        with self._lock:
            grown = compiled_bytes > 0
            if grown and (loaded := [entry for entry in entries.values() if entry.is_loaded]):
                self._charge(loaded, compiled_bytes)
            for key, entry in entries.items():
                if key in self._recent:
                    self._recent.move_to_end(key)
                    self._newcomer_bytes -= self._newcomers.pop(key, 0)
                elif entry.path is None or entry.is_loaded:
                    self._recent[key], grown = entry, True
                    if not self._evicted.get(key):
                        self._newcomers[key] = len(entry.data) + entry.compiled_bytes
                        self._newcomer_bytes += self._newcomers[key]
                entry.owners.add(owner)
            if grown:
                self._make_room(entries)

    def _charge(self, entries: list[Entry], size: int) -> None:
        """JAX does not say whose executable it has built, so those that have none yet are taken first."""
        payers = [entry for entry in entries if not entry.compiled_bytes] or entries
        share = size // len(payers)
        for entry in payers:
            entry.compiled_bytes += share
            self._bytes += share
            weakref.finalize(entry, self._released, share).atexit = False

    def _make_room(self, spared: Collection[bytes]) -> None:
        before = self._bytes
        while self._newcomer_bytes > _SHARE_OF_NEWCOMERS * self._max_bytes:
            if (key := next(iter(self._newcomers))) in spared or len(self._newcomers) <= _MIN_NEWCOMERS:
                break
            self._evict(key)
        while len(self) > self._max_entries or self._bytes > self._max_bytes:
            if (oldest := next(iter(self._recent), None)) is None or oldest in spared:
                break
            self._evict(oldest)
        self._uncollected_bytes += before - self._bytes
        if self._uncollected_bytes > _BYTES_BETWEEN_COLLECTIONS:
            self._uncollected_bytes = 0
            gc.collect()

    def _evict(self, key: bytes) -> None:
        self._evicted.put(key, True)
        self._newcomer_bytes -= self._newcomers.pop(key, 0)
        del self._recent[key]

    def evict(self, unwanted: Callable[[bytes, Entry], bool] = lambda key, entry: True) -> None:
        with self._lock:
            for key in [key for key, entry in self._recent.items() if unwanted(key, entry)]:
                self._evict(key)

    def unload(self) -> None:
        """Have every jit built again from its bytes, since code that it refers to has changed."""
        with self._lock:
            for entry in list(self._alive.values()):
                entry.unload()

    def load(
        self,
        stream: Chunk,
        frames: Sequence[Chunk],
        buffers: Iterable[Any] = (),
        originals: Mapping[bytes, Any] | None = None,
    ) -> Any:
        """Load a result, or without `originals` stored bytes. Jits seen before are not loaded again."""
        entries = self.receive(frames) if frames else {}
        for entry in entries.values() if originals is None else ():
            entry.is_stored = True
        if entries:
            self.use(entries)
        return context.Load(entries, originals=originals or {}).run(stream, buffers, stored=originals is None)


_shared = BlobCache()


def shared() -> BlobCache:
    return _shared
