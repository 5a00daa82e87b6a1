"""Keys that let an unchanged function or object keep its identity on a worker.

JAX caches on identity, so `jax.jit(g)` inside a task, or a static `self`, would otherwise compile anew for
each task. A key covers everything in the object's reach, so a changed object never meets an old trace.
"""

import collections
import functools
import hashlib
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, Self

from safeexec._compat import jax_presence
from safeexec._serialize import (
    annotations,
    blobs,
    classes,
    code,
    functions,
    names,
    pickler,
    reducers,
    serials,
    wrappers,
)
from safeexec._serialize.blobs import Blob
from safeexec._system import this_process

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_PICKLING_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_MAX_OBJECTS = 128
# Data that is neither called nor a `self` is rarely a static argument, so little is spent on it.
_SPARE_STREAM_BYTES, _SPARE_ARRAY_BYTES = 1 << 18, 1 << 24


class CycleError(Exception):
    """A wrapper leads back to an outer one, so it belongs in that one's stream."""


class _NotWorthItError(Exception):
    pass


class Source(pickler.BlobSource, Protocol):
    def constant(self, array: Any) -> Blob: ...


class _Node(NamedTuple):
    digest: bytes
    edges: list[Any]
    constant: bool


def _is_immutable(value: object) -> bool:
    module = type(value).__module__ or ""
    if module.startswith("numpy"):
        numpy = sys.modules["numpy"]
        return isinstance(value, numpy.number | numpy.bool_ | numpy.dtype | numpy.ufunc)
    if names.is_jax(module):
        return isinstance(value, sys.modules["jax"].Array) or names.library_name_of(value) is not None
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType)
    return type(value) in (range, object)


def _is_plain_instance(obj: object) -> bool:
    """Whether `obj` is nothing but its `__dict__`."""
    cls = type(obj)
    return (
        (cls.__new__ is object.__new__ or reducers.is_jax_decorator(obj))
        and cls.__dictoffset__ != 0
        and all(getattr(cls, hook) is getattr(object, hook) for hook in _PICKLING_HOOKS)
        and not any(hasattr(cls, hook) for hook in ("__setstate__", "__del__", "__getnewargs__"))
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and cls not in reducers.registered
        and cls not in pickler.Pickler.dispatch_table
    )


def _is_pytree(obj: object) -> bool:
    if not jax_presence.imported():
        return False
    from safeexec._jax import pytrees

    return pytrees.is_node(obj)


class Digests:
    """Digests of what functions, classes and objects hold now. Valid only while they do not change."""

    def __init__(self, source: Source, *, only_constants: bool = False) -> None:
        self._source = source
        self._only_constants = only_constants
        self._nodes: dict[int, tuple[object, _Node]] = {}
        self._values: dict[int, tuple[object, _Node]] = {}
        self._spare: list[int] | None = None
        self.captured_arrays: set[tuple[Any, ...]] = set()

    def of(self, obj: object) -> tuple[bytes, bool]:
        """A digest of everything in reach of `obj`, and whether all of that is immutable."""
        first = self._node(obj)
        if not first.edges:
            return first.digest, first.constant
        order, numbers, parts, constant = [obj], {id(obj): 0}, [], True
        for unit in order:
            node = self._node(unit)
            constant = constant and node.constant
            parts.append(node.digest)
            for edge in node.edges:
                if id(edge) not in numbers:
                    numbers[id(edge)] = len(order)
                    order.append(edge)
                parts.append(b"%d," % numbers[id(edge)])
        return blobs.digest(b"".join(parts)), constant

    def _node(self, unit: Any) -> _Node:
        if id(unit) not in self._nodes:
            header, values, constant = self._contents(unit)
            self._nodes[id(unit)] = unit, self._combine(header, values, constant)
        return self._nodes[id(unit)][1]

    def _contents(self, unit: Any) -> tuple[Any, Iterable[object], bool]:
        if type(unit) is types.FunctionType:
            held, facts = functions.captures(unit), code.facts(unit.__code__)
            labelled = dict(held.labelled())
            header = facts.marshalled, unit.__qualname__, unit.__globals__.get("__name__"), tuple(labelled)
            return header, labelled.values(), not facts.rebinds
        if self._only_constants:
            raise _NotWorthItError
        if isinstance(unit, type):
            attributes = classes.attributes(unit)
            return (classes.token(unit), tuple(attributes)), (*unit.__bases__, *attributes.values()), False
        if type(unit) is functools.partial:
            values = (unit.func, *unit.args, *unit.keywords.values(), *vars(unit).values())
            return (len(unit.args), *unit.keywords, *vars(unit)), values, False
        if type(unit) is reducers.MEMOISED_TYPE:
            return "memoised", (unit.__wrapped__,), False
        attributes = functions.own_attributes(unit)
        return tuple(map(str, attributes)), (type(unit), *attributes.values()), False

    def _combine(self, header: object, values: Iterable[object], constant: bool) -> _Node:
        parts, edges = [], []
        for value in values:
            if type(value) in _ATOMS:
                parts.append((value,))
            else:
                node = self._value(value)
                parts.append(node.digest)  # type: ignore[arg-type]
                edges += node.edges
                constant = constant and node.constant
        return _Node(blobs.digest(code.marshal_value((header, parts))), edges, constant)

    def _value(self, value: Any) -> _Node:
        if type(value) is types.ModuleType and names.is_importable(value.__name__):
            return _Node(value.__name__.encode(), [], True)
        if id(value) not in self._values:
            self._values[id(value)] = value, self._examine(value)
        return self._values[id(value)][1]

    def _examine(self, value: Any) -> _Node:
        if type(value) is tuple and len(value) <= 64:
            return self._combine("tuple", value, True)
        if type(value) is types.FunctionType and annotations.is_annotate(value):
            return _Node(b"annotate", [], True)
        kind = wrappers.kind_of(value)
        if kind or isinstance(value, types.FunctionType | type):
            if name := names.library_name_of(value):
                return _Node(":".join(name).encode(), [], True)
            if kind and (blob := self._source.blob(value, kind)):
                return _Node(blob.key, [], True)
            if not kind and (not isinstance(value, type) or classes.goes_by_value(value)):
                return _Node(b"edge", [value], True)
        constant = _is_immutable(value)
        if self._only_constants and not constant:
            raise _NotWorthItError
        hasher = hashlib.sha256()
        digester = _Digester(self._source, functools.partial(self._write, hasher), self._array_digest)
        digester.dump(value)
        return _Node(hasher.digest(), digester.edges, constant)

    def _write(self, hasher: Any, data: bytes) -> None:
        self._spend(0, memoryview(data).nbytes)
        hasher.update(data)

    def _spend(self, account: int, size: int) -> None:
        if self._spare is not None:
            self._spare[account] -= size
            if self._spare[account] < 0:
                raise _NotWorthItError

    def _array_digest(self, array: Any) -> bytes:
        self._spend(1, array.nbytes)
        if self._spare is not None:
            return blobs.digest(blobs.array_bytes(array))
        self.captured_arrays.add(blobs.address(array))
        return self._source.constant(array).key


class _Digester(pickler.Pickler):
    """Pickles data into a hash, stopping at functions and classes, which have digests of their own."""

    def __init__(self, source: Source, write: Callable[[Any], None], array_digest: Callable[[Any], bytes]):
        super().__init__(source, write=write)
        self.edges: list[Any] = []
        self._array_digest = array_digest

    def reduce_function(self, function: Any) -> Any:
        self.edges.append(function)
        return str, ("edge",)

    def reduce_class(self, cls: type) -> Any:
        return self.reduce_function(cls) if classes.goes_by_value(cls) else super().reduce_class(cls)

    def reduce_large_array(self, array: Any) -> Any:
        return blobs.reduce_constant(array, self._array_digest(array))


class Identities(Digests):
    """Hands out the keys for one stream of a task."""

    def __init__(self, source: Source, *, in_program: bool, root: Any) -> None:
        # What a program captures is frozen with it, so only sharing its constant functions is of use.
        super().__init__(source, only_constants=in_program)
        self.saw_mutable = False
        self._allow_constants = True
        self._saw_constant = self._saw_rebinding = False
        self._keys: dict[int, tuple[object, bytes | None, bool]] = {}
        self._occurrences: collections.Counter[bytes] = collections.Counter()
        self._objects = 0
        self._budget = [_SPARE_STREAM_BYTES, _SPARE_ARRAY_BYTES]
        self._root = root
        self._selves: set[int] = set()

    def constants_may_change(self) -> bool:
        """Whether one function could assign to a variable that another, taken for constant, reads."""
        return self._saw_constant and self._saw_rebinding

    def without_constants(self) -> Self:
        self._allow_constants = False
        self._keys.clear()
        self._occurrences.clear()
        return self

    def by_key(self) -> dict[bytes, object]:
        return {key: obj for obj, key, _ in self._keys.values() if key is not None}

    def function_key(self, function: types.FunctionType) -> tuple[bytes | None, bool]:
        self._saw_rebinding = self._saw_rebinding or code.facts(function.__code__).rebinds
        return self._key(function)

    def object_key(self, obj: Any) -> bytes | None:
        if self._only_constants:
            return None
        cls: Any = type(obj)
        if cls is types.MethodType:
            self._selves.add(id(obj.__self__))
            return None
        if cls is reducers.MEMOISED_TYPE:
            return None if names.library_name_of(obj) else self._key(obj)[0]
        if id(obj) in self._keys:
            return self._keys[id(obj)][1]
        # A bound method compares its `self` by identity, whatever that object's own `==` does.
        has_methods = callable(obj) or id(obj) in self._selves
        if cls.__hash__ is not object.__hash__ and (not has_methods or _is_pytree(obj)):
            return None
        if self._objects >= _MAX_OBJECTS or not (cls is functools.partial or _is_plain_instance(obj)):
            return None
        wanted = has_methods or self._is_argument_of_jit(obj)
        if not (wanted or "jax" in sys.modules) or (cls is not functools.partial and reducers.by_name(obj)):
            return None
        self._objects += 1
        self._spare = None if wanted else self._budget
        try:
            return self._key(obj)[0]
        finally:
            self._spare = None

    def _is_argument_of_jit(self, obj: object) -> bool:
        function, args, kwargs = self._root
        jitted = wrappers.kind_of(getattr(function, "__func__", function))
        return bool(jitted) and any(obj is arg for arg in (*args, *kwargs.values()))

    def _key(self, obj: object) -> tuple[bytes | None, bool]:
        if id(obj) not in self._keys:
            self._keys[id(obj)] = obj, *self._new_key(obj)
        return self._keys[id(obj)][1:]

    def _new_key(self, obj: object) -> tuple[bytes | None, bool]:
        try:
            digest, constant = self.of(obj)
        except CycleError:
            raise
        except Exception:  # Either not worth a key, or unpicklable, which the real pickler will report.
            self.saw_mutable = True
            return None, False
        if constant and self._allow_constants:
            self._saw_constant = True
            return self._numbered(digest), True
        self.saw_mutable = True
        if self._only_constants:
            return None, False
        # Two equal objects may be changed differently by their tasks, so they must not share a trace.
        return self._numbered(blobs.digest(digest, this_process.token(), serials.of(obj))), False

    def _numbered(self, digest: bytes) -> bytes:
        """Twins in one stream must stay two objects."""
        self._occurrences[digest] += 1
        return digest + b"%d" % self._occurrences[digest]

    def constant(self, array: Any) -> Blob | None:
        captured = self._only_constants or blobs.address(array) in self.captured_arrays
        return self._source.constant(array) if captured else None


class _AsLoaded:
    """A source for digests on a worker, where programs are known by address and arrays by a checksum."""

    purpose = pickler.Purpose.RESULT

    def blob(self, wrapper: object, kind: str) -> Blob:
        return Blob(b"%x" % id(wrapper), b"")

    def constant(self, array: Any) -> Blob:
        return Blob(b"%x" % zlib.crc32(blobs.array_bytes(array)), b"")

    def saw_function(self, function: types.FunctionType, held: functions.Captures) -> None:
        pass

    def saw_class(self, cls: type) -> None:
        pass


def present_digests(objects: dict[bytes, Any]) -> dict[bytes, bytes]:
    """Digests that change when a task changes something in the reach of one of `objects`."""
    digests, found = Digests(_AsLoaded()), {}
    for key, obj in objects.items():
        try:
            found[key] = digests.of(obj)[0]
        except Exception:  # The task has stored something unpicklable there, which is a change.
            continue
    return found
