"""The pickler: replaces each compiled wrapper by a key, and collects the blobs behind the keys."""

import enum
import functools
import pickle
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import cloudpickle

from safeexec._errors import SendError
from safeexec._serialize import (
    annotations,
    blobs,
    classes,
    code,
    context,
    functions,
    names,
    reducers,
    serials,
    wrappers,
)
from safeexec._serialize.blobs import Blob
from safeexec._serialize.returning import Arrivals, Returning
from safeexec._system import this_process

PROTOCOL = 5


class Purpose(enum.Enum):
    TASK = enum.auto()
    RESULT = enum.auto()
    STORAGE = enum.auto()


class BlobSource(Protocol):
    purpose: Purpose

    def blob(self, wrapper: object, kind: str) -> Blob | None:
        """The blob for `wrapper`, or None if it is part of a cycle and must stay in this stream."""

    def saw_function(self, function: types.FunctionType, held: functions.Captures) -> None: ...

    def saw_class(self, cls: type) -> None: ...


class Identities(Protocol):
    def function_key(self, function: types.FunctionType) -> tuple[bytes | None, bool]:
        """The key under which workers keep `function`, and whether nothing in its reach can change."""

    def object_key(self, obj: object) -> bytes | None: ...

    def constant(self, array: Any) -> Blob | None: ...


class _Namespace:
    """Stands for a dict of globals, so that the functions which share one still do when loaded."""

    def __init__(self, *args: Any) -> None:
        self.args = args


class _Sink:
    def __init__(self, write: Callable[[Any], object]) -> None:
        self.write = write


def reference(obj: Any) -> Any:
    """The reduction of a function or wrapper that can be imported, else None."""
    name = names.library_name_of(obj)
    if name is None:
        return None
    plain = type(obj) is types.FunctionType and name[1] == obj.__qualname__
    return NotImplemented if plain else (names.resolve, name)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one stream."""

    def __init__(
        self,
        source: BlobSource,
        identities: Identities | None = None,
        *,
        out_of_band: bool = False,
        known_classes: Collection[type] = (),
        extra_reducers: Mapping[tuple[str, str], Callable[[], reducers.Reducer]] | None = None,
        arrivals: Arrivals | None = None,
        write: Callable[[Any], object] | None = None,
    ) -> None:
        self._chunks: list[bytes] = []
        self.buffers: list[memoryview] = []
        # Callbacks must not refer to the pickler: a cycle would keep its memo, and every argument, alive.
        collect = functools.partial(_collect_buffer, self.buffers) if out_of_band else None
        super().__init__(_Sink(write or self._chunks.append), PROTOCOL, collect)
        self.blobs: dict[bytes, Blob] = {}
        self.programs: dict[bytes, str] = {}
        self.has_code = False
        self.mutable = False
        self._source = source
        self._identities = identities
        self._known_classes = known_classes
        self._extra_reducers = extra_reducers
        self._returning = arrivals and Returning(arrivals)
        self._namespaces: dict[int, _Namespace] = {}
        self._cells: dict[int, tuple[types.FunctionType, int]] = {}

    def stream(self, obj: object) -> bytes:
        self.dump(self._returning.enclose(obj) if self._returning else obj)
        return b"".join(self._chunks)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is _Namespace:
            return functions.namespace, obj.args
        if reducers.registered and cls in reducers.registered:
            return reducers.registered[cls](obj)
        if self._extra_reducers and (load := self._extra_reducers.get((cls.__module__, cls.__qualname__))):
            return load()(obj)
        if blobs.is_array(obj):  # Asked early, since most of a task's objects are arrays.
            return self.reduce_large_array(obj) if blobs.is_large(obj) else NotImplemented
        if self._returning and (reduction := self._returning.reduce(obj)):
            return reduction
        if issubclass(cls, type):
            return self.reduce_class(obj)
        if kind := wrappers.kind_of(obj):
            return self._reduce_wrapper(obj, kind)
        if cls is types.FunctionType:
            if annotations.is_annotate(obj):
                return annotations.reduce_annotate(obj)
            by_name = reference(obj)
            return self.reduce_function(obj) if by_name is None else by_name
        reduction = reducers.reduce(obj)
        key = self._identities.object_key(obj) if self._identities else None
        if key is not None:
            return _kept(obj, key, reduction)
        if cls is types.CodeType:
            self.has_code = True
        return reduction or NotImplemented

    def _reduce_wrapper(self, obj: Any, kind: str) -> Any:
        by_name = reference(obj)
        if by_name is not None:
            if not names.is_jax(obj.__module__):
                self.programs[f"{obj.__module__}.{obj.__qualname__}".encode()] = wrappers.label(obj)
            return by_name
        if kind == "executable" and self._source.purpose is Purpose.STORAGE:
            raise SendError("machine code runs only where it was compiled. Send the jit, or freeze() it")
        blob = self._source.blob(obj, kind)
        if blob is None:
            return wrappers.take_apart(obj, kind).reduce()
        self.blobs[blob.key] = blob
        self.programs[blob.key] = blob.name
        return context.fetch, (blob.key,)

    def reduce_class(self, cls: type) -> Any:
        if cls in self._known_classes:
            return classes.known, (classes.token(cls), cls.__qualname__)
        name = names.library_name_of(cls)
        if name is None:
            if not classes.goes_by_value(cls):
                return super().reducer_override(cls)
            self._source.saw_class(cls)
            return classes.reduce(cls)
        registration = classes.pytree_registration(cls)
        if registration is not None:
            return names.resolve, name, registration, None, None, classes.register
        return NotImplemented if name[1] == cls.__qualname__ else (names.resolve, name)

    def reduce_function(self, function: types.FunctionType) -> Any:
        held = functions.captures(function)
        self._source.saw_function(function, held)
        key, constant = self._identities.function_key(function) if self._identities else (None, False)
        body, scope = self._code(function, held), function.__globals__
        place = scope.get("__name__"), scope.get("__package__")
        tail = functions.state(function, held), None, None, functions.fill
        if constant:
            return functions.make_constant, (body, held.library or place, key), *tail
        if not held.library and id(scope) not in self._namespaces:
            # A function that came back from a worker has new globals each time.
            name = b"%x" % id(scope) if key is None or serials.inherited(function) is None else key
            in_arena = (this_process.token() + name,) if key else ()
            self._namespaces[id(scope)] = _Namespace(*place, *in_arena)
        shared = []
        for index, cell in enumerate(function.__closure__ or ()):
            owner, position = self._cells.setdefault(id(cell), (function, index))
            if owner is not function:
                shared.append((index, owner, position))
        home = held.library or self._namespaces[id(scope)]
        return functions.make, (body, home, tuple(shared), key) if shared or key else (body, home), *tail

    def _code(self, function: types.FunctionType, held: functions.Captures) -> bytes | tuple[str, int]:
        self.has_code = True
        body = function.__code__
        if held.library and names.is_jax(held.library) and (name := code.reference(held.library, body)):
            return name
        if self._source.purpose is Purpose.STORAGE:
            return code.marshal_code(code.without_folders(body))
        return code.facts(body).marshalled

    def reduce_large_array(self, array: Any) -> Any:
        blob = self._identities.constant(array) if self._identities else None
        if blob is None:
            return blobs.reduce_array(array)
        self.blobs[blob.key] = blob
        return blobs.reduce_constant(array, blob.key)


def _collect_buffer(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Leave large buffers out of the stream, so that they are copied once, into the message."""
    raw = buffer.raw()
    if len(raw) < blobs.LARGE_ARRAY_BYTES:
        return True
    buffers.append(raw)
    return False


def _kept(obj: Any, key: bytes, reduction: Any) -> Any:
    if type(obj) is reducers.MEMOISED_TYPE:
        return context.kept, (key, reduction[0], *reduction[1])
    if type(obj) is functools.partial:
        return context.kept, (key, functools.partial, obj.func), obj.__reduce__()[2]
    attributes = functions.own_attributes(obj)
    return context.kept, (key, context.blank, type(obj)), attributes, None, None, context.replace_attributes
