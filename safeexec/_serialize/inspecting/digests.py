"""Digests of everything in the reach of an object, at a cost in proportion to that reach.

Unlike a fingerprint, a digest is quick and may differ for equal objects. It never stays the same when
something in reach has changed.
"""

import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import xxhash

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling import blobs, classification, pickler
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.classification import Kind
from safeexec._serialize.pickling.contents import Address
from safeexec._serialize.reducers import classes, code, functions, live, objects

_TEXT = (str, bytes)
_SCALARS = classification.ATOMS - {*_TEXT, bytearray}
_pickling_hooks = operator.attrgetter("__reduce_ex__", "__reduce__", "__getstate__")
_COST_OF_A_VERTEX = 1024  # in bytes that could be pickled and hashed in the same time
_SHORT_TUPLE, _SHORT_TEXT = 64, 1024


class NestedWrapperError(Exception):
    """A wrapper holds another one that has no blob yet."""


class OverBudgetError(Exception):
    """A digest would cost more than it is worth."""


class DigestSource(pickler.BlobSource, Protocol):
    def array_digest(self, array: Any) -> bytes: ...

    def spend(self, size: int) -> None:
        """Hears of the bytes that are about to be hashed, and may raise `OverBudgetError`."""


class InThisProcess:
    """A source for digests that never leave the process. A wrapper or read-only array counts by its address.

    Args:
        untouched: Arrays that are known to hold what their blobs do, as in `Load.arrays`.
        by_content: Whether to read the read-only arrays too, so that digests of two loads can be compared.
    """

    purpose = pickler.Purpose.RESULT

    def __init__(self, untouched: Mapping[int, tuple[Any, bytes]], *, by_content: bool = False) -> None:
        self._untouched, self._by_content = untouched, by_content

    def blob(self, wrapper: object) -> Address:
        return Address(Blob(b"%x" % id(wrapper), b""))

    def spend(self, size: int) -> None:
        pass

    def array_digest(self, array: Any) -> bytes:
        known = self._untouched.get(id(array))
        if not array.flags.writeable and not self._by_content:
            return repr(blobs.address(array)[:3]).encode()
        return known[1] if known else blobs.data_key(blobs.array_bytes(array))


class Digest(NamedTuple):
    value: bytes | None  # None if something in reach cannot be pickled, or was not wanted
    constant: bool  # whether nothing in reach can change


class _Vertex(NamedTuple):
    """One object, less the functions, classes and other parts that have digests of their own."""

    digest: bytes | None
    edges: list[Any]
    constant: bool


_NONE = _Vertex(None, [], False)
_hash = xxhash.xxh3_128_digest


def is_immutable(value: object) -> bool:
    module = type(value).__module__ or ""
    if module.startswith("numpy"):
        numpy = sys.modules["numpy"]
        return isinstance(value, numpy.number | numpy.bool_ | numpy.dtype | numpy.ufunc)
    if names.is_jax(module):
        if isinstance(value, sys.modules["jax"].Array):
            return not (live.split_keys and live.split_keys.get(value))
        return names.library_name_of(value) is not None
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType)
    return type(value) in (range, object)


class Digests:
    """Digests of what functions, classes and objects hold now. Valid only while they do not change."""

    def __init__(self, source: DigestSource, *, only_constants: bool = False) -> None:
        self._source = source
        self._only_constants = only_constants
        self._vertices: dict[int, tuple[object, _Vertex]] = {}
        self._finished: dict[int, Digest] = {}
        self._plain_classes: dict[type, bool] = {}
        self._data = _DataDigests(source)
        self.captures: dict[int, functions.Captures] = {}

    def of(self, obj: object) -> Digest:
        if id(obj) not in self._finished:
            for members in walk.components(obj, self._edges, self._finished):
                self._finish(members)
        return self._finished[id(obj)]

    def assume(self, obj: object, value: bytes | None) -> None:
        """Take `value` for the digest of `obj`, which is then not looked into."""
        self._vertices[id(obj)] = obj, _NONE
        self._finished[id(obj)] = Digest(value, False)

    def _edges(self, obj: Any) -> list[Any]:
        if id(obj) not in self._vertices:
            try:
                vertex = self._examine(obj)
            except (NestedWrapperError, OverBudgetError, RecursionError):
                raise
            except Exception:  # If it cannot be pickled, the real pickler will say so.
                vertex = _NONE
            self._vertices[id(obj)] = obj, vertex
        return self._vertices[id(obj)][1].edges

    def _finish(self, members: list[Any]) -> None:
        """The members of a cycle share one digest, and are told apart by their place in it."""
        vertices, finished = self._vertices, self._finished
        # Starting from the lowest digest makes the result the same wherever the cycle was entered.
        start = min(members, key=lambda m: vertices[id(m)][1].digest or b"") if members[1:] else members[0]
        order, places, constant = [id(start)], {id(start): b"0,"}, True
        parts: list[Any] = []
        for address in order:
            vertex = vertices[address][1]
            constant = constant and vertex.constant
            parts.append(vertex.digest)
            for edge in map(id, vertex.edges):
                if edge in finished:
                    parts.append(finished[edge].value)
                    constant = constant and finished[edge].constant
                else:
                    if edge not in places:
                        places[edge] = b"%d," % len(order)
                        order.append(edge)
                    parts.append(places[edge])
        whole = None if None in parts else _hash(b"".join(parts))
        for address, place in places.items():
            finished[address] = Digest(whole and (_hash(whole + place) if members[1:] else whole), constant)

    def _examine(self, obj: Any) -> _Vertex:
        kind, name = classification.classify(obj)
        if name:
            return _Vertex(_hash(":".join(name).encode()), [], True)
        if kind is Kind.FUNCTION:
            held = self.captures[id(obj)] = functions.captures(obj)
            facts = bytecode.facts(obj.__code__)
            body = code.marshalled(obj.__code__).digest
            header = body, obj.__qualname__, obj.__globals__.get("__name__"), held.names()
            return _vertex(header, held.values(), constant=not facts.rebinds)
        if kind is Kind.WRAPPER and (address := self._source.blob(obj)):
            return _Vertex(_hash(address.key), [], True)
        if type(obj) in _TEXT:
            return _Vertex(_hash(code.marshal_value(obj)), [], True)
        if type(obj) is tuple and len(obj) <= _SHORT_TUPLE:
            return _vertex("tuple", obj, constant=True)
        constant = kind is Kind.OBJECT and (type(obj) is types.FunctionType or is_immutable(obj))
        if self._only_constants and not constant:
            return _NONE
        if kind is Kind.CLASS:
            attributes = classes.attributes(obj)
            return _vertex((classes.token(obj), *attributes), (*obj.__bases__, *attributes.values()))
        if kind is Kind.OBJECT and not constant and (vertex := self._holder(obj)):
            return vertex
        return _Vertex(*self._data.of(obj, apart=constant or kind is Kind.ARRAY), constant)

    def _holder(self, obj: Any) -> _Vertex | None:
        """An object that is nothing but references to others, which it may well share."""
        cls = type(obj)
        if cls is functools.partial:
            values = (obj.func, *obj.args, *obj.keywords.values(), *vars(obj).values())
            return _vertex((len(obj.args), *obj.keywords, *vars(obj)), values)
        if cls is types.MethodType:
            return _vertex("method", (obj.__func__, obj.__self__))
        if cls is objects.MEMOISED_TYPE and not names.library_name_of(obj):
            return _vertex("memoised", (obj.__wrapped__,))
        if not self.is_plain_instance(obj):
            return None
        attributes = functions.own_attributes(obj)
        self._source.spend(_COST_OF_A_VERTEX + 64 * len(attributes))
        return _vertex(tuple(map(str, attributes)), (cls, *attributes.values()))

    def is_plain_instance(self, obj: object) -> bool:
        """Whether `obj` is nothing but its `__dict__`."""
        cls = type(obj)
        if cls not in self._plain_classes:
            self._plain_classes[cls] = (
                (cls.__new__ is object.__new__ or objects.is_jax_decorator(obj))
                and cls.__dictoffset__ != 0
                and _pickling_hooks(cls) == _pickling_hooks(object)
                and not any(
                    map(hasattr, itertools.repeat(cls), ("__setstate__", "__del__", "__getnewargs__"))
                )
                and not any(vars(base).get("__slots__") for base in cls.__mro__)
                and cls not in objects.registered
                and not classification.is_connected(cls)
                and cls not in pickler.Pickler.dispatch_table
            )
        return self._plain_classes[cls] and objects.keeps_attributes(obj)


def _vertex(header: object, values: Iterable[Any], *, constant: bool = False) -> _Vertex:
    atoms, edges = [], []
    for value in values:
        if type(value) in _SCALARS or (type(value) in _TEXT and len(value) <= _SHORT_TEXT):
            atoms.append(value)
        else:
            atoms.append(())
            edges.append(value)
    return _Vertex(_hash(code.marshal_value((header, atoms))), edges, constant)


class _DataDigests:
    """Digests data by pickling it, which is far quicker than walking it.

    Values that overlap would each pay for what they share. Once that has cost several times what the data
    does, the rest go through one pickler, and the digest of each covers those before it too.
    """

    def __init__(self, source: DigestSource) -> None:
        self._source = source
        self._seen: dict[int, object] = {}
        self._visits = self._bytes = self._largest = 0
        self._shared: _HashingPickler | None = None
        self._previous: list[Any] = []

    def of(self, value: object, *, apart: bool) -> tuple[bytes, list[Any]]:
        """A digest, and the objects that it leaves out. A value that is `apart` overlaps no other."""
        if apart:
            return _HashingPickler(self._source, {}).digest(value)
        if self._visits < 1.5 * len(self._seen) + 256 and self._bytes < 3 * self._largest + (1 << 18):
            hashing = _HashingPickler(self._source, self._seen)
            found = hashing.digest(value)
            self._visits += hashing.visits
            self._bytes += hashing.size[0]
            self._largest = max(self._largest, hashing.size[0])
            return found
        hashing, previous = self._shared or _HashingPickler(self._source, {}), self._previous
        self._shared, self._previous = None, []  # A failure leaves the pickler's memo unfit for use.
        digest, edges = hashing.digest(value)
        self._shared, self._previous = hashing, [value]
        return digest, edges + previous


class _HashingPickler(pickler.Pickler):
    """Pickles data into a hash, stopping at functions and classes, which have digests of their own."""

    def __init__(self, source: DigestSource, seen: dict[int, object]) -> None:
        self.visits, self.size = 0, [0]
        self._hasher, self._seen = xxhash.xxh3_128(), seen
        self._edges: list[Any] = []
        self._array_digest = source.array_digest
        super().__init__(source, write=functools.partial(_write, self._hasher, self.size, source.spend))

    def digest(self, value: object) -> tuple[bytes, list[Any]]:
        self._edges = []
        self.dump(value)
        return self._hasher.digest(), self._edges

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not type:
            self.visits += 1
            self._seen[id(obj)] = obj
        return super().reducer_override(obj)

    def reduce_function(self, function: Any) -> Any:
        self._edges.append(function)
        return str, ()

    def reduce_class(self, cls: type) -> Any:
        return self.reduce_function(cls)

    def reduce_connection(self, obj: Any) -> Any:
        return str, (id(obj),)

    def sends_live(self, obj: Any) -> bool:
        """A mapped file is never read for a digest."""
        return super().sends_live(obj) or hasattr(obj, "strides")

    def reduce_large_array(self, array: Any) -> Any:
        return blobs.reduce_constant(array, self._array_digest(array))


def _write(hasher: Any, size: list[int], spend: Callable[[int], None], data: Any) -> None:
    length = memoryview(data).nbytes
    spend(length)
    size[0] += length
    hasher.update(data)
