"""What rebuilding functions need to know about the load that calls them."""

import contextvars
import dataclasses
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from safeexec._serialize import migrations
from safeexec._serialize.pickling import nesting
from safeexec._system.framing import Chunk
from safeexec._system.tables import LRU

# So many objects stay whatever their size, or those of one large task would evict each other.
_ALWAYS_KEPT = 8


class TracedObjects:
    """Objects by key, bounded by their pickled size and by what their traces and executables hold."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: LRU[bytes, tuple[Any, int]] = LRU(512, most_bytes)
        self._largest = most_bytes // _ALWAYS_KEPT
        self.discard = self._entries.discard

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: bytes) -> Any:
        entry = self._entries.get(key)
        return entry and entry[0]

    def keep(self, key: bytes, obj: object, pickled_bytes: int, newly_retained_bytes: int) -> None:
        earlier = self._entries.get(key)
        retained = newly_retained_bytes + (earlier[1] if earlier and earlier[0] is obj else 0)
        self._entries.put(key, (obj, retained), min(pickled_bytes + retained, self._largest))


class KeptObjects:
    """The objects that keep their identity from task to task. Only one task uses them at a time."""

    def __init__(self, most_bytes: int) -> None:
        self.objects = TracedObjects(most_bytes)
        self.namespaces: LRU[bytes, dict[str, Any]] = LRU(256)


class ReceivedBlob(Protocol):
    """A blob that has arrived."""

    data: Chunk

    def value(self) -> Any:
        """The wrapper that it holds, which is loaded once."""

    def private_copy(self) -> memoryview:
        """Its data, for one task to change."""


@dataclasses.dataclass(slots=True)
class Load:
    sources: Mapping[bytes, ReceivedBlob]
    kept: KeptObjects | None = None
    originals: Mapping[bytes, Any] = dataclasses.field(default_factory=dict)
    # Objects that are in use elsewhere, and so are left as they are.
    shared: Mapping[bytes, Any] = dataclasses.field(default_factory=dict)
    salt: bytes = b""  # set within a handle
    is_private: bool = False  # whether even constant functions are made anew
    # Values that take the place of those in the stream, by their module, and by their class if they have one.
    overrides: Mapping[tuple[Any, ...], Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    # Filled in as the load goes. The first four are by key.
    keyed: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    constants: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    wrappers: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    nnx_variables: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    # By id, with the keys of their blobs.
    arrays: dict[int, tuple[Any, bytes]] = dataclasses.field(default_factory=dict)
    class_states: list[tuple[type, dict[str, Any]]] = dataclasses.field(default_factory=list)
    # The functions that have globals of their own, each with those that came for it.
    functions: list[tuple[Any, dict[str, Any]]] = dataclasses.field(default_factory=list)
    # What classes expect to find in `__main__`.
    script_names: dict[str, Any] = dataclasses.field(default_factory=dict)
    twins: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)  # the objects that jits hold too
    depth: int = 0

    def run(self, stream: Chunk, buffers: Iterable[Any] = (), *, stored: bool = False) -> Any:
        """Unpickle `stream`. One that is `stored` may name code that has moved."""
        unpickle = migrations.unpickle if stored else pickle.loads
        self.depth = getattr(_current.get(None), "depth", 0) + 1
        outer = _current.set(self)
        try:
            if self.depth != _DEEP:
                return unpickle(stream, buffers=buffers)
            with nesting.headroom():
                return unpickle(stream, buffers=buffers)
        finally:
            _current.reset(outer)


# A wrapper is loaded from within the load of the one that holds it. From here on that needs more room.
_DEEP = 8
_current: contextvars.ContextVar[Load] = contextvars.ContextVar("load")


def current() -> Load:
    return _current.get()


def member_key(key: bytes, position: int | None) -> bytes:
    """The key of a wrapper, given that of its blob."""
    return key if position is None else b"%b/%d" % (key, position)


def fetch(key: bytes, position: int | None = None) -> Any:
    """The wrapper that travels beside the stream under `key`."""
    load = current()
    value = load.sources[key].value()
    wrapper = load.wrappers[member_key(key, position)] = value if position is None else value[position]
    return wrapper


def original(key: bytes) -> Any:
    """The object that this process sent under `key`, with the task whose result is being loaded."""
    return current().originals[key]


def earlier(key: bytes | None) -> Any:
    """The object that an earlier task knew under `key`, or this load has already made, or None."""
    load = current()
    if key is None or load.kept is None:
        return load.shared.get(key) if key else None
    found = load.keyed.get(key)
    return load.kept.objects.get(key) if found is None else found


def keep(key: bytes | None, obj: Any) -> Any:
    if key is not None:
        current().keyed[key] = obj
    return obj


def kept(key: bytes, build: Callable[..., Any], *args: Any) -> Any:
    found = earlier(key)
    return keep(key, build(*args) if found is None else found)


def overridden(place: tuple[Any, ...], values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with the overrides for the module or class at `place`."""
    found = current().overrides.get(place)
    return values | dict(found) if found else values


def is_shared(obj: object) -> bool:
    load = _current.get(None)
    return load is not None and any(obj is each for each in load.shared.values())


def blank(cls: type[Any]) -> Any:
    return object.__new__(cls)


def replace_attributes(obj: object, attributes: dict[str, Any]) -> None:
    if not is_shared(obj):
        vars(obj).clear()
        vars(obj).update(attributes)
