"""Replacing objects deep inside another. Only what leads to them is copied."""

import collections
import dataclasses
import functools
import gc
import io
import math
import pickle
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from safeexec._compat import jax_presence
from safeexec._serialize import names
from safeexec._serialize.inspecting import walk
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.reducers import functions, jits
from safeexec._system.tables import IdentityTable

T = TypeVar("T")

_TRANSPARENT = (
    *(list, tuple, dict, set, frozenset, collections.deque, collections.UserDict, collections.UserList),
    *(functools.partial, types.MethodType, types.SimpleNamespace),
)
_NEVER_COPIED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_COMPILING = ("jit", "pmap")
# A jit is copied once, so that it is traced once.
_copied_jits: IdentityTable[Any] = IdentityTable(512)


def _parts(obj: Any) -> list[Any]:
    """What `obj` holds. Nothing for a class, a module or most objects of libraries."""
    if (kind := jits.kind_of(obj)) in _COMPILING:
        return [jits.take_apart(obj, str(kind)).inner]
    if type(obj) is types.FunctionType:
        return functions.captures(obj).values()
    if isinstance(obj, type | types.ModuleType | Prepickled):
        return []
    if isinstance(obj, _TRANSPARENT) or not names.is_library(type(obj).__module__) or _is_record(obj):
        return gc.get_referents(obj)
    return []


def _is_record(obj: object) -> bool:
    if dataclasses.is_dataclass(obj) or "__wrapped__" in getattr(obj, "__dict__", ()):
        return True
    if not jax_presence.imported():
        return False
    from safeexec._jax import pytrees

    return pytrees.is_node(obj)


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """All that `roots` hold, without looking into classes, modules or the objects of libraries."""
    return walk.reachable(roots, lambda obj: filter(gc.is_tracked, _parts(obj)))


def replace(root: T, cls: type, replacement: Callable[[Any], Any]) -> T:
    """`root` with `replacement(x)` in the place of each `x` of type `cls`."""
    parts: dict[int, list[Any]] = {}

    def successors(obj: Any) -> Iterable[Any]:
        parts[id(obj)] = _parts(obj)
        return filter(gc.is_tracked, parts[id(obj)])

    finished: set[int] = set()
    holders: dict[int, Any] = {}
    for members in walk.components(root, successors, finished, math.inf):
        finished.update(map(id, members))
        if type(members[0]) is cls or any(id(part) in holders for m in members for part in parts[id(m)]):
            holders.update((id(member), member) for member in members)
    if not holders:
        return root
    memo = {id(part): part for address in holders for part in parts[address] if id(part) not in holders}
    scopes: dict[int, dict[str, Any]] = {}
    to_fill = [obj for obj in holders.values() if type(obj) is types.FunctionType and not jits.kind_of(obj)]
    for address, obj in holders.items():
        if type(obj) is cls:
            memo[address] = replacement(obj)
    for function in to_fill:
        memo[id(function)] = _blank_function(function, holders, scopes)
    copy = _copier(memo)
    for address, obj in holders.items():
        if (kind := jits.kind_of(obj)) in _COMPILING:
            memo[address] = _copy_jit(obj, str(kind), copy)
    for function in to_fill:
        _fill_function(memo[id(function)], function, holders, copy)
    return copy(root)


def _copier(memo: dict[int, Any]) -> Callable[[T], T]:
    """Copies what is not in `memo`, once. `deepcopy` would not look a function up there from Python 3.14."""
    file = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if isinstance(obj, _NEVER_COPIED):
                memo.setdefault(id(obj), obj)
            return id(obj) if id(obj) in memo else None

        def reducer_override(self, obj: Any) -> Any:
            is_method = type(obj) is types.MethodType
            return (types.MethodType, (obj.__func__, obj.__self__)) if is_method else NotImplemented

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, address: int) -> Any:
            return memo[address]

    pickler, unpickler = Pickler(file, pickle.HIGHEST_PROTOCOL), Unpickler(file)

    def copy(obj: Any) -> Any:
        start = file.tell()
        pickler.dump(obj)
        file.seek(start)
        return unpickler.load()

    return copy


def _copy_jit(jitted: Any, kind: str, copy: Callable[[Any], Any]) -> Any:
    found = _copied_jits.get(jitted)
    if found is None:
        wrapper = jits.take_apart(jitted, kind)
        found = wrapper.build(copy(wrapper.inner), wrapper.options)
        _copied_jits.put(jitted, found)
    return found


def _blank_function(
    function: types.FunctionType, holders: dict[int, Any], scopes: dict[int, dict[str, Any]]
) -> types.FunctionType:
    """A copy that shares its globals and cells with the original, except where something is replaced."""
    held, scope = functions.captures(function), function.__globals__
    if any(id(value) in holders for value in held.globals.values()):
        own = {name: value for name, value in scope.items() if name.startswith("__")}
        scope = scopes.setdefault(id(scope), own)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(
        types.CellType() if id(held.closure.get(name)) in holders else cell for name, cell in cells
    )
    blank = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    blank.__qualname__, blank.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    return blank


def _fill_function(
    blank: types.FunctionType,
    function: types.FunctionType,
    holders: dict[int, Any],
    copy: Callable[[Any], Any],
) -> None:
    def copied(values: dict[str, Any]) -> dict[str, Any]:
        return {name: copy(value) for name, value in values.items()}

    held = functions.captures(function)
    if blank.__globals__ is not function.__globals__:
        blank.__globals__.update(copied(held.globals))
    for name, cell in zip(function.__code__.co_freevars, blank.__closure__ or (), strict=True):
        if id(held.closure.get(name)) in holders:
            cell.cell_contents = copy(held.closure[name])
    blank.__defaults__ = tuple(map(copy, held.defaults))
    blank.__kwdefaults__, blank.__dict__ = copied(held.kwdefaults), copied(held.attributes)
