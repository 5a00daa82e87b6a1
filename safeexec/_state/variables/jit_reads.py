"""On the driver: which of the objects that a jit has captured it may read while it is traced."""

import collections
import functools
import gc
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, digests, walk, watch
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS
from safeexec._serialize.reducers import functions, jits, live, objects
from safeexec._state.variables import places
from safeexec._state.variables.usage import CONSTRUCTORS


class Reads(NamedTuple):
    """It holds none of the user's objects, so that a jit can be freed."""

    ids: frozenset[int]  # by `identity`, of those that can change
    words: frozenset[str]  # in its code
    code: frozenset[int]  # the ids of that code
    computes_names: bool

    def has_attribute(self, holder: Any, name: str) -> bool:
        return identity(holder) in self.ids and (
            name in self.words or self.computes_names or _is_node(holder)
        )


def of(roots: Iterable[Any]) -> Reads:
    """For these jits, or functions that a task jits. An attribute counts only if their code names it."""
    reader = _Reader()
    found = walk.reachable(roots, lambda obj: (part for part in reader.parts(obj) if type(part) not in ATOMS))
    ids = frozenset(identity(each) for each in found if is_plain_data(each) or places.is_record(each))
    return Reads(ids, frozenset(reader.words), frozenset(reader.code), reader.computes_names)


def identity(obj: Any) -> int:
    """The same for an array and its views."""
    return id(aliases.owner_of(obj) if is_array(obj) else obj)


def is_array(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_plain_data(obj: Any) -> bool:
    """Whether `obj` can change and is not an object of the user's: a container, an array or a library's."""
    if isinstance(obj, places.CONTAINERS) or is_array(obj):
        return True
    return not (type(obj) in CONTAINERS or callable(obj) or places.is_record(obj) or _is_fixed(obj))


def entries(holder: Any) -> Iterator[tuple[Any, Any]]:
    return ((places.name_of(step), places.read(holder, step)) for step in places.steps_into(holder))


def _is_fixed(obj: Any) -> bool:
    return watch.is_fixed(obj) or digests.is_immutable(obj) or live.is_generator(obj)


def _is_value(part: Any) -> bool:
    """A method counts only if it is named. Otherwise none would be left to count as the task's own."""
    return not (type(part) is types.FunctionType or isinstance(part, types.ModuleType | property))


def _is_node(obj: Any) -> bool:
    """A pytree is read whole by JAX, whatever the code names."""
    if not jax_presence.imported():
        return False
    from safeexec._jax import pytrees

    return pytrees.is_node(obj)


class _Reader:
    def __init__(self) -> None:
        self.words: set[str] = set()
        self.code: set[int] = set()
        self.computes_names = False
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)  # attributes, until one is named

    def parts(self, obj: Any) -> Iterable[Any]:
        if type(obj) in CONTAINERS:
            return gc.get_referents(obj)
        if kind := jits.kind_of(obj):
            return [getattr(obj, "__wrapped__", None)] if kind in jits.TRACING else ()
        if type(obj) is types.FunctionType:
            is_librarys = functions.library_of(obj) and names.library_name_of(obj)
            return () if is_librarys else [*functions.captures(obj).values(), *self._newly_named(obj)]
        if type(obj) in (functools.cached_property, objects.MEMOISED_TYPE):
            return [*vars(obj).values()]
        if isinstance(obj, type | types.ModuleType):
            module, bases = (obj.__module__, obj.__bases__) if isinstance(obj, type) else (obj.__name__, ())
            return () if names.is_library(module) else [*bases, *self._named(obj, vars(obj).items())]
        if is_array(obj) or _is_fixed(obj):
            return ()
        if places.is_record(obj) and not isinstance(obj, (*CONTAINERS, *places.CONTAINERS)):
            return [type(obj), *self._named(obj, entries(obj))]
        return gc.get_referents(obj)

    def _named(self, holder: Any, attributes: Iterable[tuple[str, Any]]) -> Iterator[Any]:
        is_whole = self.computes_names or _is_node(holder)
        for name, part in list(attributes):
            if name.startswith("__") and isinstance(holder, type | types.ModuleType):
                yield from [part] if callable(part) and name not in CONSTRUCTORS else ()  # an operator
            elif name in self.words or (is_whole and _is_value(part)):
                yield part
            else:
                self._unnamed[name].append(part)

    def _newly_named(self, function: types.FunctionType) -> list[Any]:
        if names.is_library(function.__globals__.get("__name__")):
            return []
        self.code.add(id(function.__code__))
        facts = bytecode.facts(function.__code__)
        self.words |= facts.words
        found = [part for name in facts.words for part in self._unnamed.pop(name, ())]
        if not self.computes_names and (facts.computes_attributes or facts.names & {"asdict", "astuple"}):
            self.computes_names = True
            found += filter(_is_value, itertools.chain.from_iterable(self._unnamed.values()))
        return found
