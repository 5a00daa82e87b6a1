"""The ways from a jit to what it has captured. They lead to the same parts in a copy of that jit."""

import collections
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, digests, watch
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import classification
from safeexec._serialize.pickling.aliases import is_array, plain
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS, Kind
from safeexec._serialize.reducers import functions, jits, objects
from safeexec._state.variables import places
from safeexec._state.variables.places import Place, Step

#: Besides the kinds of `Step`, there are "global" for a function's, "value" for a position in a dict, and
#: "flat" for one in an array of objects.
Path = tuple[Step, ...]

FIXED_ATOMS = ATOMS - {bytearray}

_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def is_code(obj: Any) -> bool:
    """Whether `obj` is only there to be called, unlike a layer of a network."""
    kinds = type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial
    return isinstance(obj, (*kinds, objects.MEMOISED_TYPE)) or jits.kind_of(obj) is not None


def is_fixed(obj: Any) -> bool:
    if type(obj) in CONTAINERS:
        return False
    if type(obj) in ATOMS or obj is ABSENT or type(obj) in weakref.ProxyTypes:
        return True
    if objects.is_jax_decorator(obj) and not names.is_library(getattr(obj, "__module__", None)):
        return False
    return not (is_array(obj) or is_code(obj)) and (watch.is_fixed(obj) or digests.is_immutable(obj))


def is_users_object(obj: Any) -> bool:
    return places.is_record(obj) and not isinstance(obj, (*CONTAINERS, *places.CONTAINERS))


def is_changeable(obj: Any) -> bool:
    """Whether `obj` itself, and not only a part of it, may be written to."""
    if type(obj) is types.FunctionType:
        return bool(vars(obj).keys() - {"__wrapped__"}) and not functions.library_of(obj)
    return not (is_fixed(obj) or is_code(obj) or isinstance(obj, tuple | frozenset))


def is_shared(obj: Any) -> bool:
    """Whether a process has only one of `obj`, however many jits and tasks hold it."""
    if type(obj) in CONTAINERS:
        return False
    kind, name = classification.classify(obj)
    return kind is Kind.CLASS or name is not None


def read(holder: Any, step: Step) -> Any:
    if isinstance(step, str) or step[0] not in ("global", "value", "flat"):
        return places.read(holder, step)
    if step[0] == "flat":
        return plain(holder).flat[step[1]] if is_array(holder) and step[1] < holder.size else ABSENT
    if step[0] == "global":
        return holder.__globals__.get(step[1], ABSENT) if type(holder) is types.FunctionType else ABSENT
    values = dict.values(holder) if isinstance(holder, dict) else ()
    return next(itertools.islice(values, step[1], None), ABSENT)


def write(holder: Any, step: Step, value: Any) -> None:
    if isinstance(step, str):
        places.write(holder, step, value)
    elif step[0] == "global":
        holder.__globals__[step[1]] = value
    elif step[0] == "flat":
        plain(holder)[sys.modules["numpy"].unravel_index(step[1], holder.shape)] = value
    elif step[0] == "value":
        holder[list(holder)[step[1]]] = value
    elif step[0] == "slot" and isinstance(holder, functools.partial):
        state = {name: getattr(holder, name) for name in _FIELDS[functools.partial]} | {step[1]: value}
        holder.__setstate__((*state.values(), vars(holder)))  # type: ignore[attr-defined]
    else:
        places.write(holder, step, value)


def follow(root: Any, path: Path) -> list[Any]:
    """All that lies on the way, from `root` to the end."""
    return list(itertools.accumulate(path, read, initial=root))


def find(place: Place, path: Path) -> Any:
    """For a task that holds a module's variable, or a part of one."""
    if (found := follow(places.at(place), path)[-1]) is ABSENT:
        raise LookupError(f"the task holds {places.label((*place, *path))}, which the worker's module lacks")
    return found


def steps(obj: Any, attributes: Collection[str] | None = None) -> Iterator[Step]:
    """To what travels with `obj`. Given the `attributes` that code reads, also to what it finds by name."""
    cls = type(obj)
    if is_fixed(obj) or is_array(obj):
        return
    if is_shared(obj):
        home = obj.__name__ if cls is types.ModuleType else getattr(obj, "__module__", None)
        is_by_value = issubclass(cls, type) and classification.classify(obj)[1] is None
        if not is_by_value and (attributes is None or names.is_library(home)):
            return
        if issubclass(cls, type | types.ModuleType):
            named = (
                name for name in vars(obj) if attributes is None or name in attributes or name == "setup"
            )
            methods = (name for name, each in vars(obj).items() if name[:2] == "__" and callable(each))
            yield from dict.fromkeys([*(name for name in named if name[:2] != "__"), *methods])
            yield from [("slot", "__bases__")] * issubclass(cls, type)
            return
    kind = jits.kind_of(obj)
    if kind and kind != "library jit":
        yield from ["__wrapped__"] * (kind in jits.TRACING)
        return
    if issubclass(cls, dict):
        keys = enumerate(dict.keys(obj))
        yield from (("item", key) if places.is_key(key) else ("value", index) for index, key in keys)
    elif issubclass(cls, list | tuple | collections.deque):
        yield from (("item", index) for index in range(len(obj)))
    elif cls is types.FunctionType:
        yield from (("cell", name) for name in obj.__code__.co_freevars)
        if not functions.library_of(obj):
            yield from (("global", name) for name in bytecode.facts(obj.__code__).globals)
    for base in cls.__mro__:
        yield from (("slot", name) for name in _FIELDS.get(base, ()))
        members = vars(base).items() if "__slots__" in vars(base) else ()
        yield from (("slot", name) for name, each in members if type(each) is types.MemberDescriptorType)
    if cls.__dictoffset__:
        yield from list(functions.own_attributes(obj))
    if places.is_record(obj):
        yield "slot", "__class__"


class Tree:
    """The shortest way to each object in reach, which is searched only as far as `grow` is consumed."""

    def __init__(self, root: Any, attributes: Collection[str] | None = None) -> None:
        #: By id: each object, the id of its holder, and the step from there. A root has neither.
        self.nodes: dict[int, tuple[Any, int | None, Step]] = {}
        self._pending: collections.deque[Any] = collections.deque()
        self._attributes = attributes
        self.add_root(root)

    def add_root(self, root: Any) -> None:
        self.nodes[id(root)] = root, None, ""
        self._pending.append(root)

    def grow(self, ends: Collection[int] = ()) -> Iterator[tuple[Any, Step, Any]]:
        """Each holder, step and part, the nearest first. Objects with the ids `ends` stay shut."""
        while self._pending:
            holder = self._pending.popleft()
            for step, part in self.parts(holder):
                if id(part) not in self.nodes:
                    self.nodes[id(part)] = part, id(holder), step
                    if id(part) not in ends or is_code(part):
                        self._pending.append(part)
                yield holder, step, part

    def parts(self, holder: Any) -> Iterable[tuple[Step, Any]]:
        return parts(holder, self._attributes)

    def path(self, obj: Any) -> Path:
        found, (_, holder, step) = [], self.nodes[id(obj)]
        while holder is not None:
            found.append(step)
            _, holder, step = self.nodes[holder]
        return tuple(reversed(found))


def parts(holder: Any, attributes: Collection[str] | None = None) -> Iterable[tuple[Step, Any]]:
    """Those that are no numbers or strings, of which a container may hold millions."""
    if type(holder) in (dict, list, tuple):
        values = holder.values() if type(holder) is dict else holder
        if FIXED_ATOMS.issuperset(map(type, values)):
            return ()
        found: Iterable[tuple[Step, Any]] = zip(steps(holder), values, strict=False)
    else:
        # Reading each of these by its position would take quadratic time.
        kind: Any = next((each for each in (dict, collections.deque) if issubclass(type(holder), each)), None)
        items = () if kind is None else dict.values(holder) if kind is dict else kind.__iter__(holder)
        ways = steps(holder, attributes)
        found = [(step, item) for item, step in zip(items, ways, strict=False)]
        found += ((step, read(holder, step)) for step in ways)
    return [(step, part) for step, part in found if not _is_atomic(part)]


def _is_atomic(obj: Any) -> bool:
    is_flat = type(obj) is tuple and FIXED_ATOMS.issuperset(map(type, obj))
    return is_flat or type(obj) in FIXED_ATOMS or obj is ABSENT
