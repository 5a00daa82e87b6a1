"""The pickler: replaces each compiled wrapper by a key, and collects the blobs behind the keys."""

import enum
import functools
import pickle
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import cloudpickle

from safeexec._compat import pandas_frames
from safeexec._errors import SendError
from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import aliases, blobs, classification, views
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.classification import Kind
from safeexec._serialize.pickling.contents import KEY, MEMOISED, Address, StreamContents
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.pickling.returning import ResultIdentities, TaskObjects
from safeexec._serialize.pickling.serial_numbers import serials
from safeexec._serialize.reducers import (
    array_classes,
    classes,
    code,
    connections,
    functions,
    jits,
    live,
    objects,
    small_arrays,
    unsendable,
)
from safeexec._system import this_process

PROTOCOL = 5
_BUILDER_PACKAGES = (
    "safeexec._serialize.reducers.",
    "safeexec._serialize.loading.",
    "safeexec._jax.values",
)


class Purpose(enum.Enum):
    TASK = enum.auto()
    HANDLE = enum.auto()
    RESULT = enum.auto()
    STORAGE = enum.auto()


class BlobSource(Protocol):
    purpose: Purpose

    def blob(self, wrapper: object) -> Address | None:
        """Where `wrapper` travels, or None if it belongs in this stream."""


class KeySource(Protocol):
    def function_key(self, function: types.FunctionType) -> tuple[bytes | None, bool]:
        """The key under which workers keep `function`, and whether nothing in its reach can change."""

    def captures(self, function: types.FunctionType) -> functions.Captures: ...

    def object_key(self, obj: object) -> bytes | None: ...

    def constant(self, array: Any) -> Blob | None: ...


class _Namespace:
    """Stands for a dict of globals, so that the functions which share one still do when loaded."""

    def __init__(self, *args: Any) -> None:
        self.args = args


class _Sink:
    def __init__(self, write: Callable[[Any], object]) -> None:
        self.write = write


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one stream.

    Args:
        annotated: Whether functions keep their annotations.
        can_send: If given, what it rejects among the attributes of arrays gets a stand-in. Except in a
            result, so does what it rejects among the globals of methods and in classes.
    """

    def __init__(
        self,
        source: BlobSource,
        keys: KeySource | None = None,
        *,
        out_of_band: bool = False,
        known_classes: Collection[type] = (),
        extra_reducers: Mapping[tuple[str, str], Callable[[], objects.Reducer]] | None = None,
        received: TaskObjects | None = None,
        write: Callable[[Any], object] | None = None,
        annotated: bool = True,
        in_wrapper: bool = False,
        can_send: Callable[[object], bool] | None = None,
    ) -> None:
        self._chunks: list[bytes] = []
        self.buffers: list[memoryview] = []
        # Callbacks must not refer to the pickler: a cycle would keep its memo, and every argument, alive.
        collect = functools.partial(_collect_buffer, self.buffers) if out_of_band else None
        super().__init__(_Sink(write or self._chunks.append), PROTOCOL, collect)
        self.blobs: dict[bytes, Blob] = {}
        self.arrays: dict[bytes, Blob] = {}  # those of the blobs that are large arrays
        self.contents = StreamContents()
        self.wrappers: dict[bytes, str] = {}  # the label of each, by key
        self.has_code = False
        self.mutable = False
        self._copied: list[Any] = []  # NumPy's arrays, of any size and class
        self._bodies: set[int] = set()  # the ids of those that only carry the data of a subclass's instance
        self._views: dict[int, Alias] = {}
        self._source = source
        self._keys = keys
        self._annotated, self._in_wrapper = annotated, in_wrapper
        self._can_send_attribute = can_send
        self._can_send = None if source.purpose is Purpose.RESULT else can_send
        self._small_arrays: type | None = None  # `ndarray`, once it is known to need no other reducer
        self._jax_arrays: set[type] = set()
        self._ordinary: set[type] = set()
        self._known_classes = known_classes
        self._extra_reducers = extra_reducers
        self._returning = received and ResultIdentities(received)
        self._namespaces: dict[int, _Namespace] = {}
        self._cells: dict[int, tuple[types.FunctionType, int]] = {}

    memo: Any

    # cloudpickle's would hide a RecursionError, after which there is a second try with more room.
    dump = pickle.Pickler.dump

    def stream(self, obj: object, given: Sequence[Alias] = (), shared: Sequence[Alias] = ()) -> bytes:
        """`shared` are the `views` of an earlier pickler of the same."""
        self._views = {id(each.obj): each for each in shared if aliases.can_be_view(each.obj)}
        for each in filter(None, (given, [each for each in shared if id(each.obj) not in self._views])):
            self._begin_with(each)
        self.dump(self._returning.enclose(obj) if self._returning else obj)
        return b"".join(self._chunks)

    def extended(self, alias: Alias) -> bytes:
        """The stream again. Loading it now ends with a call, whose arguments may be among its objects."""
        self._chunks[-1] = self._chunks[-1].removesuffix(pickle.STOP) + pickle.DUP
        self.dump(alias)
        self._chunks[-1] = self._chunks[-1].removesuffix(pickle.STOP) + pickle.POP
        return b"".join((*self._chunks, pickle.POP, pickle.STOP))

    def views(self, given: Sequence[Alias] = ()) -> list[Alias]:
        """Follows `stream`. If there are any, it must be made again with them."""
        if not (self._copied or given):
            return []
        copied = [each for each in self._copied if id(each) not in self._bodies]
        return views.among(copied, self.memo.copy, aliases.with_memory(each.obj for each in given))

    def _begin_with(self, first: Sequence[Alias]) -> None:
        """Have the rest of the stream refer to these in place of their objects.

        Pickle calls no reducer for a dict or a list, but it does look each object up in its memo.
        """
        self.dump(first)
        self._chunks[-1] = self._chunks[-1].removesuffix(pickle.STOP) + pickle.POP
        memo: Any = self.memo.copy()
        for alias in first:
            if id(alias.obj) not in memo:
                memo[id(alias.obj)] = memo.pop(id(alias))[0], alias.obj
        self.memo = memo

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if self._views and (view := self._views.get(id(obj))):
            return self._with_attributes(view)
        if self._views and pandas_frames.copies_on_write(obj) and cls not in objects.registered:
            return obj.copy().__reduce_ex__(PROTOCOL)
        if cls in self._ordinary:
            return self._reduce_ordinary(obj)
        if cls in self._jax_arrays:
            return self._reduce_jax_array(obj)
        if cls is self._small_arrays and (small := small_arrays.reduce_small(obj)):
            self._copied.append(obj)
            return small
        if obj is getattr or (cls is types.FunctionType and _is_builder(obj)):
            return NotImplemented
        if cls is _Namespace:
            return functions.namespace, obj.args
        if self._extra_reducers and (load := self._extra_reducers.get((cls.__module__, cls.__qualname__))):
            return load()(obj)
        if self._returning and (reduction := self._returning.reduce(obj)):
            return reduction
        kind, name = classification.classify(obj)
        if name:
            return self._reduce_by_name(obj, kind, name)
        if kind is Kind.OBJECT:
            return self._reduce_object(obj)
        if kind is Kind.ARRAY:
            if self._source.purpose is not Purpose.STORAGE and (small := small_arrays.reduce_small(obj)):
                self._small_arrays = None if self._returning else cls
                self._copied.append(obj)
                return small
            if obj.base is not None and (reduction := self._reduce_live(obj, live.key_of(obj))):
                return reduction
            self._copied.append(obj)
            return self.reduce_large_array(obj) if blobs.is_large(obj) else NotImplemented
        if kind is Kind.FUNCTION:
            return self.reduce_function(obj)
        if kind is Kind.CLASS:
            return self.reduce_class(obj)
        if kind is Kind.WRAPPER:
            return self._reduce_wrapper(obj)
        return self._reduce_handle(obj) if kind is Kind.HANDLE else NotImplemented

    def _reduce_by_name(self, obj: Any, kind: Kind, name: names.Name) -> Any:
        if names.is_users(name[0]):
            self.contents.named.append((name, obj))
        else:
            self.contents.note_library(name[0], obj)
        if kind is Kind.MODULE:
            return objects.module, name[:1]
        if kind is Kind.WRAPPER:
            if not names.is_jax(obj.__module__):
                self.wrappers[".".join(name).encode()] = jits.label(obj)
            return names.resolve, name
        if kind is Kind.CLASS:
            if not classes.is_written_in_python(obj) and names.library_name_of(obj) is None:
                return super().reducer_override(obj)  # It knows where to find the interpreter's own.
            if registration := classes.pytree_registration(obj):
                return names.resolve, name, registration, None, None, classes.register
        return NotImplemented if name[1] == obj.__qualname__ else (names.resolve, name)

    def _reduce_object(self, obj: Any) -> Any:
        cls = type(obj)
        if is_jax_array(obj) and cls not in objects.registered:
            if not self._returning:
                self._jax_arrays.add(cls)
            return self._reduce_jax_array(obj)
        reduction = objects.reduce(obj)
        if reduction is None and classification.is_connected(cls):
            return self._reduce_special(obj)
        if cls is types.MethodType or (cls is types.BuiltinMethodType and live.is_generator(obj.__self__)):
            self.contents.others[None, getattr(obj, "__name__", "")] = None
        elif reduction and reduction[0] is objects.memoised:
            self.contents.others[MEMOISED, getattr(obj, "__name__", "")] = None
        elif reduction is None and callable(obj):  # It may be compiled code, which pickle sends by name.
            self.contents.note_library(getattr(obj, "__module__", None) or cls.__module__, obj)
        if reduction and reduction[0] is names.resolve and names.is_users(reduction[1][0]):
            self.contents.named.append((reduction[1], obj))
        if self._keys and (key := self._keys.object_key(obj)):
            return _reduce_keyed(obj, key, reduction)
        if cls is types.CodeType:
            self.has_code = True
        if (
            reduction is None
            and not self._returning
            and objects.never_apply(cls)
            and cls is not types.BuiltinFunctionType
            and cls not in self.dispatch_table
        ):
            self._ordinary.add(cls)
        return reduction or NotImplemented

    def _reduce_ordinary(self, obj: Any) -> Any:
        """The short way, for the many further instances of a class that needs nothing special."""
        key = self._keys and self._keys.object_key(obj)
        return _reduce_keyed(obj, key, None) if key else obj.__reduce_ex__(PROTOCOL)

    def _reduce_jax_array(self, array: Any) -> Any:
        from safeexec._jax import values

        self.mutable = True  # A call may donate it.
        if live.may_be_keys(array):
            self.contents.others[None, KEY] = None
        split = live.split_keys and self._reduce_live(array, live.split_keys.get(array))
        return split or values.reduce(array) or NotImplemented

    def _reduce_special(self, obj: Any) -> Any:
        """For an object whose copy must stay connected to the original, or be compared with it."""
        if isinstance(obj, connections.types()):
            return self.reduce_connection(obj)
        if isinstance(obj, live.loaded_types(*live.VIEWS)):
            is_stored = self._source.purpose is Purpose.STORAGE and not self.sends_live(obj)
            return NotImplemented if is_stored else self._reduce_view(obj)
        if not live.is_nnx_variable(obj):
            return self._reduce_live(obj, live.key_of(obj)) or NotImplemented
        if self._source.purpose not in (Purpose.TASK, Purpose.HANDLE) or self._in_wrapper:
            return NotImplemented
        key = b"nnx %x" % id(obj)
        self.contents.held[key], self.mutable = obj, True
        build, args, *rest = obj.__reduce_ex__(PROTOCOL)
        return live.marked, (key, build, *args), *rest

    def _reduce_view(self, obj: Any) -> Any:
        """A record, or an instance of a subclass of `ndarray`."""
        is_mapped = self.sends_live(obj) and live.mapped_root(obj) is not None
        if is_mapped:
            is_memmap = isinstance(obj, live.loaded_types(("numpy", "memmap")))
            if (
                mapped := self._reduce_live(obj, live.key_of(obj))
                if is_memmap
                else live.reduce_mapped_view(obj)
            ):
                return mapped
        if not aliases.can_be_view(obj):
            return NotImplemented
        is_by_parts = array_classes.pickles_by_default(obj)
        if not (is_by_parts and is_mapped):
            self._copied.append(obj)
        if not is_by_parts:
            return NotImplemented
        alias = views.alone(obj)
        self._bodies.add(id(alias.args[0]))
        return self._with_attributes(alias)

    def _with_attributes(self, view: Alias) -> Any:
        attributes = self._attributes(view.obj)
        state = (view.then, attributes) if view.then or attributes else None
        return view.find, view.args, state, None, None, views.finish

    def _attributes(self, array: Any) -> dict[str, Any]:
        attributes, can_send = array_classes.attributes(array), self._can_send_attribute
        return unsendable.replaced(attributes, can_send, type(array).__qualname__) if can_send else attributes

    def reduce_connection(self, obj: Any) -> Any:
        if self._source.purpose is Purpose.STORAGE:
            return NotImplemented
        reduction, holder = connections.reduce(obj, is_held=self._source.purpose is not Purpose.RESULT)
        self.contents.held[b"connection %x" % id(holder)] = holder
        return reduction

    def sends_live(self, obj: Any) -> bool:
        """A jit draws only while it is traced, so it keeps the random numbers that it was sent with."""
        is_frozen = self._in_wrapper and (live.is_generator(obj) or is_jax_array(obj))
        return self._source.purpose in (Purpose.TASK, Purpose.HANDLE) and not is_frozen

    def _reduce_live(self, obj: Any, key: bytes | None) -> Any:
        if key is None or not self.sends_live(obj):
            return None
        self.contents.live[key] = obj
        return live.fetch, (key,)

    def _reduce_wrapper(self, obj: Any) -> Any:
        kind = str(jits.kind_of(obj))
        if kind == "executable" and self._source.purpose is Purpose.STORAGE:
            raise SendError("machine code runs only where it was compiled. Send the jit, or freeze() it")
        address = self._source.blob(obj)
        if address is None:
            return jits.take_apart(obj, kind).reduce()
        key = address.blob.key
        self.blobs[key], self.wrappers[address.key] = address.blob, address.label
        return context.fetch, (key,) if address.position is None else (key, address.position)

    def _reduce_handle(self, handle: Prepickled) -> Any:
        if self._source.purpose not in (Purpose.TASK, Purpose.HANDLE):
            return NotImplemented  # Its own `__reduce__` raises the error that says why.
        self.contents.handles.append(handle)
        self.blobs.update((blob.key, blob) for blob in (handle.stream, *handle.needs))
        self.wrappers.update(handle.wrappers)
        return handle.reduction()

    def reduce_class(self, cls: type) -> Any:
        if cls in self._known_classes:
            return classes.known, (classes.token(cls), cls.__qualname__)
        self.contents.classes.append(cls)
        make, shape, (attributes, *state), *rest = classes.reduce(cls, annotated=self._annotated)
        if self._can_send:
            attributes = unsendable.replaced(attributes, self._can_send, cls.__qualname__)
        return make, shape, (attributes, *state), *rest

    def reduce_function(self, function: types.FunctionType) -> Any:
        self.contents.functions.append(function)
        key, constant = self._keys.function_key(function) if self._keys else (None, False)
        held = self._keys.captures(function) if self._keys else functions.captures(function)
        if self._can_send and unsendable.is_method(function):
            scope, closure = (
                unsendable.replaced(values, self._can_send, function.__qualname__)
                for values in (held.globals, held.closure)
            )
            held = held._replace(globals=scope, closure=closure)
        if held.library:
            self.contents.note_library(held.library)
        body, scope = self._code(function, held), function.__globals__
        place = scope.get("__name__"), scope.get("__package__")
        tail = functions.state(function, held, annotated=self._annotated), None, None, functions.fill
        if constant:
            return functions.make_constant, (body, held.library or place, key), *tail
        if not held.library and id(scope) not in self._namespaces:
            # A function that came back from a worker has new globals each time.
            name = key if key and serials.is_inherited(function) else b"%x" % id(scope)
            kept_as = (this_process.token() + name,) if key else ()
            self._namespaces[id(scope)] = _Namespace(*place, *kept_as)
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
        return code.marshalled(body).data

    def reduce_large_array(self, array: Any) -> Any:
        blob = self._keys.constant(array) if self._keys else None
        if blob is None:
            return blobs.reduce_array(array)
        self.blobs[blob.key] = self.arrays[blob.key] = blob
        return blobs.reduce_constant(array, blob.key)


def _is_builder(function: types.FunctionType) -> bool:
    """Whether it is one of the functions that reductions name, such as `context.fetch`."""
    is_global = function.__code__.co_name == function.__code__.co_qualname != "<lambda>"
    return is_global and str(function.__globals__.get("__name__")).startswith(_BUILDER_PACKAGES)


def is_jax_array(obj: object) -> bool:
    """True for a key too, but not for a tracer."""
    return type(obj).__name__ in ("ArrayImpl", "PRNGKeyArray") and names.is_jax(type(obj).__module__)


def _collect_buffer(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Leave large buffers out of the stream, so that they are copied once, into the message."""
    raw = buffer.raw()
    if len(raw) < blobs.LARGE_ARRAY_BYTES:
        return True
    buffers.append(raw)
    return False


def _reduce_keyed(obj: Any, key: bytes, reduction: Any) -> Any:
    if type(obj) is objects.MEMOISED_TYPE:
        return objects.kept_memoised, (key, *reduction[1])
    if type(obj) is functools.partial:
        return context.kept, (key, functools.partial, obj.func), obj.__reduce__()[2]
    attributes = functions.own_attributes(obj)
    return context.kept, (key, context.blank, type(obj)), attributes, None, None, context.replace_attributes
