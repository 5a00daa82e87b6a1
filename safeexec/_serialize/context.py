"""What rebuilding functions need to know about the load that calls them."""

import contextvars
import dataclasses
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from safeexec._serialize import stored_names
from safeexec._system.framing import Chunk
from safeexec._system.tables import LRU


class Arena:
    """The objects that keep their identity from task to task. Only one task uses an arena at a time."""

    def __init__(self) -> None:
        self.kept: LRU[bytes, Any] = LRU(256, 2**29)
        self.namespaces: LRU[bytes, dict[str, Any]] = LRU(256)


class Source(Protocol):
    """A blob that has arrived."""

    data: Chunk

    def value(self) -> Any: ...


@dataclasses.dataclass(slots=True)
class Load:
    sources: Mapping[bytes, Source]
    arena: Arena | None = None
    originals: Mapping[bytes, Any] = dataclasses.field(default_factory=dict)
    # Filled in as the load goes.
    keepers: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    constants: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    programs: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    class_states: list[tuple[type, dict[str, Any]]] = dataclasses.field(default_factory=list)

    def run(self, stream: Chunk, buffers: Iterable[Any] = (), *, stored: bool = False) -> Any:
        """Unpickle `stream`. One that is `stored` may name code that has moved."""
        outer = _current.set(self)
        try:
            return (stored_names.unpickle if stored else pickle.loads)(stream, buffers=buffers)
        finally:
            _current.reset(outer)


_current: contextvars.ContextVar[Load] = contextvars.ContextVar("load")


def current() -> Load:
    return _current.get()


def fetch(key: bytes) -> Any:
    """The program that travels beside the stream under `key`."""
    load = current()
    load.programs[key] = load.sources[key].value()
    return load.programs[key]


def original(key: bytes) -> Any:
    """The object that this process sent under `key`, with the task whose result is being loaded."""
    return current().originals[key]


def earlier(key: bytes | None) -> Any:
    """The object that an earlier task knew under `key`, or this load has already made, or None."""
    load = current()
    if key is None or load.arena is None:
        return None
    found = load.keepers.get(key)
    return load.arena.kept.get(key) if found is None else found


def keep(key: bytes | None, obj: Any) -> Any:
    if key is not None:
        current().keepers[key] = obj
    return obj


def kept(key: bytes, build: Callable[..., Any], *args: Any) -> Any:
    found = earlier(key)
    return keep(key, build(*args) if found is None else found)


def blank(cls: type[Any]) -> Any:
    return object.__new__(cls)


def replace_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).clear()
    vars(obj).update(attributes)
