"""Handles: objects that are sent to each worker once."""

import collections
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from safeexec._compat import jax_presence
from safeexec._errors import SendError
from safeexec._serialize.inspecting import explain, object_parts, substitution
from safeexec._serialize.loading import blob_cache, context
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import jits, live

#: Gives what a stream must end with, from the jits in it and from the memo of its pickler.
Ending = Callable[[list[tuple[Any, bytes]], Any], Alias | None]


class Handle(Prepickled):
    """Stands for an object as it was when it was put. A task that is given the handle gets the object."""

    def __init__(self, obj: object, ending: Ending | None = None) -> None:
        serializer = Serializer(Purpose.HANDLE)
        try:
            pickler, data = serializer.pickle(obj)
        except Exception as error:
            raise object_parts.send_error([("obj", obj)], error) from error
        if note := ending and ending(serializer.wrappers(), pickler.memo):
            data = pickler.extended(note)
        functions = {k: v for k, v in serializer.keyed.items() if type(v) is types.FunctionType}
        salt = blobs.digest(b"handle", *sorted(functions))
        salted = {key + salt: function for key, function in functions.items()}
        super().__init__(
            Blob(blobs.data_key(memoryview(data)), data),
            tuple(pickler.blobs.values()),
            pickler.wrappers,
            tuple(dict.fromkeys(serializer.classes)),
            collections.ChainMap(salted, serializer.originals),
            serializer.mentions,
            serializer.live,
            salt,
        )
        # The blobs that are of no use without this handle.
        self.blobs: tuple[Blob, ...] = (self.stream, *pickler.arrays.values())
        self._has_identity = any(obj is each for each in serializer.keyed.values())
        self._description = explain.describe(obj)
        self._local: _LocalCopies | None = None
        _alive.add(self)

    def __repr__(self) -> str:
        return f"<Handle to {self._description}, {explain.format_size(sum(len(b.data) for b in self.blobs))}>"

    def __reduce__(self) -> NoReturn:
        raise SendError("a handle means something only in a task. Use the object that was put")

    def __copy__(self) -> "Handle":
        return self

    def __deepcopy__(self, memo: object) -> "Handle":
        return self

    def load(self) -> Any:
        """A fresh copy of the object, in this process."""
        return self._copies().fresh()

    def _copies(self) -> "_LocalCopies":
        self._local = self._local or _LocalCopies(self.stream, self.needs, self.live, self.salt)
        return self._local


_alive: weakref.WeakSet[Handle] = weakref.WeakSet()


class _LocalCopies:
    """Loads a handle's object in the driver. Copies share static parts, so JAX does not trace again."""

    def __init__(self, stream: Blob, needs: tuple[Blob, ...], shared: dict[bytes, Any], salt: bytes) -> None:
        self._stream, self._supplier, self._salt = stream, shared.__getitem__, salt
        self._sources: dict[bytes, blob_cache.Entry] = {}
        for blob in blobs.closure(needs):
            self._sources[blob.key] = blob_cache.Entry(
                blob.data, {b.key: self._sources[b.key] for b in blob.needs}
            )
        self._first = context.Load(self._sources, salt=salt)
        with live.supplied_by(self._supplier):
            self.for_jits = self._first.run(stream.data)
        static = _static_objects(self.for_jits)
        self._shared = {key: obj for key, obj in self._first.keyed.items() if id(obj) in static}

    def fresh(self) -> Any:
        with live.supplied_by(self._supplier):
            return context.Load(self._sources, salt=self._salt, shared=self._shared).run(self._stream.data)


def _static_objects(root: object) -> set[int]:
    """The `id` of all that is in the static part of a pytree, and of each object with a jitted method."""
    if not jax_presence.imported():
        return set()
    from safeexec._jax import pytrees

    def has_jit(cls: Any) -> bool:
        return any(jits.kind_of(value) for base in cls.__mro__ for value in vars(base).values())

    everything = list(substitution.reachable([root]))
    jitted = set(filter(has_jit, set(map(type, everything))))
    static = substitution.reachable(part for obj in everything for part in pytrees.static_parts(obj))
    return {id(obj) for obj in everything if type(obj) in jitted} | set(map(id, static))


def resolve(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The call with a copy of each handle's object in the handle's place, for a pool that does not pickle."""
    if not _alive:
        return fn, args, kwargs
    # A jit changes none of its arguments, and may know a static one by identity.
    unchanging = set(map(id, (*args, *kwargs.values()))) if jits.kind_of(fn) == "jit" else set()

    def load(handle: Handle) -> Any:
        shared = handle._has_identity and id(handle) in unchanging
        return handle._copies().for_jits if shared else handle.load()

    return substitution.replace((fn, args, kwargs), Handle, load)
