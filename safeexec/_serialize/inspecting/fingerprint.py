"""A digest of an object's code and data that is the same in every process, unlike its pickle."""

import dataclasses
import hashlib
import inspect
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, object_parts
from safeexec._serialize.pickling import blobs, classification, nesting
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.reducers import annotations, classes, code, jits, objects

_MEANINGFUL_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
# These say where a definition stands, or describe it to people and type checkers.
_INCIDENTAL = frozenset(
    f".__{name}__"
    for name in (
        *("module", "qualname", "name", "doc", "firstlineno", "static_attributes"),
        *("annotations", "annotate", "type_params", "parameters", "orig_bases"),
    )
)


def fingerprint(obj: object) -> str:
    """A digest that is the same after a round trip and in other processes of this Python minor version.

    It covers code, constants, defaults, captured values, jit options and the user's helper functions.
    Installed libraries count by name alone.

    Raises:
        SafeExecError: Some part cannot be serialised. The message gives the path to it.
    """
    try:
        return nesting.with_room(lambda: _Definitions().digest(obj)).hex()
    except Exception as error:
        raise object_parts.send_error([("obj", obj)], error) from error


def _hash(tag: str, parts: Iterable[bytes]) -> bytes:
    hasher = hashlib.sha256(tag.encode() + b"\0")
    for part in parts:
        hasher.update(b"%d:" % len(part))
        hasher.update(part)
    return hasher.digest()


class _Definitions:
    """Wrappers and classes are hashed one by one, each seeing the others as of the round before.

    A round trip may unroll a cycle among them, or join a copy to an original, and this is blind to both.
    """

    def __init__(self) -> None:
        self._nodes: dict[int, tuple[Any, bool]] = {}
        self._previous: dict[int, bytes] = {}
        self.arrays: dict[int, tuple[object, bytes]] = {}

    def edge(self, node: Any, imported: bool) -> bytes:
        self._nodes.setdefault(id(node), (node, imported))
        return b"node " + self._previous.get(id(node), b"")

    def digest(self, root: object) -> bytes:
        while True:
            top, current = _Fingerprinter(self, imported=False).digest(root), {}
            while pending := [address for address in self._nodes if address not in current]:
                for address in pending:
                    node, imported = self._nodes[address]
                    current[address] = _Fingerprinter(self, imported=imported).node(node)
            distinct = set(current.values())
            if len(distinct) == len(set(self._previous.values())):
                return _hash("graph", [top, *sorted(distinct)])
            self._previous = current


class _Fingerprinter:
    """`imported` says that what is being read is not sent, so need not be picklable."""

    def __init__(self, graph: _Definitions, *, imported: bool) -> None:
        self._graph, self._imported = graph, imported
        self._depths: dict[int, int] = {}
        self._finished: dict[int, tuple[object, bytes]] = {}

    def node(self, obj: Any) -> bytes:
        kind = jits.kind_of(obj)
        if kind == "program":
            return _hash(kind, [obj.text.encode()])
        if kind == "library jit" and hasattr(obj, "mlir_module_serialized"):  # from `jax.export`
            return _hash(kind, [obj.mlir_module_serialized, repr((obj.in_tree, obj.out_tree)).encode()])
        return self._parts(object_parts.by_value(obj, kind), obj)

    def digest(self, obj: Any) -> bytes:
        if type(obj) in classification.ATOMS:
            return type(obj).__name__.encode() + code.marshal_value(obj)
        address = id(obj)
        if address in self._finished:
            return self._finished[address][1]
        if address in self._depths:
            return b"up %d" % (len(self._depths) - self._depths[address])
        if jits.kind_of(obj) or isinstance(obj, type):
            return self._reference(obj)
        # A tuple inside a cycle may be one object here and two equal ones after a round trip.
        if type(obj) is tuple:
            return _hash("tuple", map(self.digest, obj))
        self._depths[address] = len(self._depths)
        try:
            self._finished[address] = obj, self._examine(obj)
        finally:
            del self._depths[address]
        return self._finished[address][1]

    def _reference(self, obj: Any) -> bytes:
        name = names.library_name_of(obj)
        if isinstance(obj, type) and not classes.is_written_in_python(obj):
            return self.digest((obj.__module__, obj.__qualname__))
        if name and names.is_library(name[0]):
            return self.digest(name)
        return self._graph.edge(obj, self._imported or name is not None)

    def _examine(self, obj: Any) -> bytes:
        cls = type(obj)
        if isinstance(obj, Prepickled):
            return _hash("handle", [obj.stream.key])
        if cls is types.CodeType:
            return self._code(obj)
        if cls.__module__.startswith(("numba.core.types", "numba.core.typing")):
            return _hash("numba", [str(obj).encode()])  # Their state holds serial numbers.
        if cls in annotations.ALIAS_TYPES:
            return self.digest((obj.__module__, obj.__reduce__()))
        if cls is pickle.PickleBuffer:
            return _hash("buffer", [obj.raw()])
        if cls is object or cls in annotations.PARAMETER_PREFIXES or cls.__module__ == "flax.ids":
            return cls.__name__.encode()  # These are nothing but an identity.
        if id(obj) in self._graph.arrays:
            return self._graph.arrays[id(obj)][1]
        if cls not in objects.registered and (found := self._array(obj)):
            if not obj.dtype.hasobject:
                self._graph.arrays[id(obj)] = obj, found
            return found
        if cls is dataclasses.Field:
            return _hash("field", [self.digest(getattr(obj, name)) for name in _FIELD_PARTS])
        try:
            parts = object_parts.take_apart(obj)
        except Exception as error:
            if not self._imported or isinstance(error, RecursionError):
                raise
            return cls.__name__.encode()  # It is never sent, since what holds it is imported.
        if parts.name is None:
            return self._parts(parts, obj)
        if names.is_library(parts.name[0]) or not isinstance(obj, _DEFINITIONS):
            return self.digest(parts.name)
        imported, self._imported = self._imported, True
        try:
            if cls is objects.MEMOISED_TYPE:
                return self._parts(object_parts.from_reduction(obj, objects.reduce_memoised(obj)))
            return self._parts(object_parts.by_value(obj, None), obj)
        finally:
            self._imported = imported

    def _parts(self, parts: object_parts.ObjectParts, obj: Any = None) -> bytes:
        if parts.kind in ("set", "frozenset"):
            return _hash(parts.kind, sorted(self.digest(item) for _, item in parts.children))
        digests = []
        if parts.kind == "class":
            digests.append(obj.__name__.encode())
        elif parts.kind == "function":
            digests += self._function(obj, parts)
        describes = parts.kind in ("class", "function") or (callable(obj) and hasattr(obj, "__wrapped__"))
        for label, child in parts.children:
            if not (describes and label in _INCIDENTAL):
                # Labels of other parts can depend on which objects happen to be identical.
                named = parts.kind != "dict" and (parts.kind != "object" or label in parts.attributes)
                digests += (label.encode() if named else b"", self.digest(child))
        return _hash(parts.kind, digests)

    def _function(self, function: types.FunctionType, parts: object_parts.ObjectParts) -> list[bytes]:
        home = function.__globals__.get("__name__")
        digests = [self._code(function.__code__), self.digest(home if names.is_library(home) else None)]
        if names.is_jax(home):
            from safeexec._jax import compat

            parts.children[:] = compat.settle_shard_map_cells(parts.children)
        used = sorted(bytecode.facts(function.__code__).names)
        imported, self._imported = self._imported, True
        # `helpers.f(x)` reads `f` as surely as `f(x)` does.
        modules = [child for _, child in parts.children if _is_users_module(child)]
        for module in modules:
            for name in (name for name in used if name in vars(module)):
                value = vars(module)[name]
                digests.append(self.digest(value))
                if _is_users_module(value) and value not in modules:
                    modules.append(value)
        self._imported = imported
        return digests

    def _code(self, body: types.CodeType) -> bytes:
        counts = body.co_argcount, body.co_posonlyargcount, body.co_kwonlyargcount
        variables = body.co_names, body.co_varnames, body.co_freevars, body.co_cellvars
        shape = body.co_code, body.co_exceptiontable, body.co_flags & _MEANINGFUL_FLAGS, counts, variables
        return _hash("code", [code.marshal_value(shape), self.digest(body.co_consts)])

    def _array(self, obj: Any) -> bytes | None:
        numpy = sys.modules.get("numpy")
        if numpy is None:
            return None
        if type(obj) is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
            # A round trip spells out the mask and the fill value that were left to their defaults.
            return self.digest(("masked", obj.data, numpy.ma.getmaskarray(obj), obj.fill_value))
        tag = "numpy"
        if names.is_jax(type(obj).__module__):
            from safeexec._jax import values

            if not values.is_array(obj):
                return None
            obj, tag = numpy.asarray(obj), f"jax {obj.weak_type}"
        if type(obj) is not numpy.ndarray:
            return None
        if obj.dtype.hasobject:
            content = self.digest(obj.tolist())
        else:
            content = hashlib.sha256(blobs.array_bytes(numpy.ascontiguousarray(obj))).digest()
        return _hash(tag, [repr((obj.dtype, obj.shape)).encode(), content])


_DEFINITIONS = (types.FunctionType, objects.MEMOISED_TYPE)
_FIELD_PARTS = ("name", "default", "default_factory", "init", "compare", "kw_only", "metadata")


def _is_users_module(obj: object) -> bool:
    return type(obj) is types.ModuleType and not names.is_library(obj.__name__)
