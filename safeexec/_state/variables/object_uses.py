"""On the driver: which objects a call may read and write, found by following its bytecode over them.

`usage` goes by names, so it cannot tell `self.params` from `state.params`. This looks each path up in the
objects themselves, and runs none of their code. What it cannot follow, such as the result of a library's
function, counts as a new object.
"""

import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, digests, watch
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.reducers import functions, jits, objects
from safeexec._state.variables import places

_LONGEST_CHAIN = 40  # of calls and wrappers that is followed
_BY_COMPUTED_NAME = frozenset({"setattr", "delattr", "vars", "__dict__", "nnx"})
_VIEWS = "reshape", "ravel", "view", "transpose", "squeeze"  # These methods of an array may not copy it.
_MODES = "train", "eval", "set_attributes"  # These methods of a module of nnx change it.
#: Calls that count as writes, though `bytecode` lists no access for them.
WRITING_CALLS = frozenset({*_MODES, "__setattr__", "setattr"})
_WITH = "__enter__", "__exit__"


class Found(NamedTuple):
    obj: Any
    variable: str | None = None  # the one from which the code came to it


class Write(NamedTuple):
    holder: Any
    name: str | None  # of the attribute or entry, if the code shows it
    variable: str | None  # None too if only the value shows that it is a write, as for `alias += 1`


Arguments = Mapping[int | str, list[Found]]


class _Frame(NamedTuple):
    function: types.FunctionType
    globals: dict[str, Any]
    flow: bytecode.Flow
    locals: dict[str, list[Found]]
    forwarded: Arguments  # what it may hand on with `*args` and `**kwargs`
    depth: int


def is_array(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_fixed(obj: Any) -> bool:
    if type(obj) in ATOMS or obj is ABSENT:
        return True
    return not (is_array(obj) or is_code(obj)) and (watch.is_fixed(obj) or digests.is_immutable(obj))


def is_users_object(obj: Any) -> bool:
    return places.is_record(obj) and not isinstance(obj, (*CONTAINERS, *places.CONTAINERS))


def is_code(obj: Any) -> bool:
    """Whether `obj` is only there to be called, unlike a layer of a network."""
    kinds = (
        type,
        types.ModuleType,
        types.FunctionType,
        types.MethodType,
        functools.partial,
        objects.MEMOISED_TYPE,
    )
    return isinstance(obj, kinds) or jits.kind_of(obj) is not None


def wrapped_by_a_jit(obj: Any) -> Any:
    """The function inside a jit, or inside a library's object such as `filter_jit` gives. Otherwise None."""
    is_librarys = str(type(obj).__module__).startswith("equinox.") and "Jit" in type(obj).__name__
    return getattr(obj, "__wrapped__", None) if is_librarys or jits.kind_of(obj) in jits.TRACING else None


def _opened(found: Found) -> Found:
    """A task gets the object in a handle's place."""
    return Found(found.obj.original) if isinstance(found.obj, Prepickled) else found


def _changeable(found: Iterable[Found]) -> list[Found]:
    return [each for each in map(_opened, found) if not is_fixed(each.obj)]


def _items(found: Iterable[Found]) -> list[Found]:
    """Those of the containers among them."""
    return [
        Found(item, variable)
        for obj, variable in found
        if isinstance(obj, dict | list | tuple)
        for item in itertools.islice(gc.get_referents(obj), places.MOST_PARTS)
        if type(item) not in ATOMS
    ]


def _class_attribute(obj: Any, name: str) -> Any:
    classes = obj.__mro__ if isinstance(obj, type) else type(obj).__mro__
    return next((vars(base)[name] for base in classes if name in vars(base)), ABSENT)


class Uses:
    """What the calls that it is told of may do.

    Args:
        enters_jits: If false, it only lists them, since their code runs only while they are traced.
    """

    def __init__(self, *, enters_jits: bool) -> None:
        self.parts: dict[
            tuple[int, str], Any
        ] = {}  # those that are read, by their holder's id and their name
        self.ends: dict[int, Any] = {}  # the objects that are used in a way that no path shows
        self.opaque: dict[int, Any] = {}  # those of them whose attributes are read by computed names
        self.names: set[str] = set()  # of all the attributes in the code
        self.variables: set[str] = set()
        self.writes: list[Write] = []
        self.traced: dict[int, Any] = {}  # the jits, and the functions that are given to JAX's transforms
        self._enters_jits = enters_jits
        self._methods: dict[tuple[int, str], Any] = {}  # one object for each, so that calls can be compared
        self._results: dict[Any, tuple[Any, list[Found]]] = {}

    def call(self, callee: Found, given: Arguments, depth: int = _LONGEST_CHAIN) -> list[Found]:
        """Gives what it may return."""
        obj, variable = callee = _opened(callee)
        if not depth or not callable(obj) or isinstance(obj, type):
            return []
        if type(obj) is types.MethodType:
            return self._call_with(Found(obj.__func__), [Found(obj.__self__, variable)], {}, given, depth)
        if type(obj) is functools.partial:
            first = [Found(each) for each in obj.args]
            return self._call_with(Found(obj.func), first, obj.keywords, given, depth)
        if (inner := wrapped_by_a_jit(obj)) is not None:
            self.traced[id(obj)] = obj
            return self.call(Found(inner), given, depth - 1) if self._enters_jits else []
        if type(obj) is types.FunctionType and not names.is_library(obj.__globals__.get("__name__")):
            return self._run(obj, given, depth - 1)
        self.ends[id(obj)] = obj
        if places.is_record(obj):
            return self._method(callee, "__call__", given, depth)
        inner = places.read(obj, "__wrapped__")  # as by `vmap`, `contextmanager` or a cache
        return [] if type(obj) is objects.MEMOISED_TYPE else self.call(Found(inner), given, depth - 1)

    def look_up_by_name(self, holder: Any) -> None:
        """Have any of the names in the code so far lead to that attribute of `holder`."""
        present = {*map(places.name_of, places.steps_into(holder))}.union(*map(vars, type(holder).__mro__))
        for name in self.names & present:
            if (id(holder), name) not in self.parts and not name.startswith("__"):
                for found in self.part(Found(holder), name):
                    self.ends[id(found.obj)] = found.obj
                    self.call(found, {})

    def _call_with(
        self, callee: Found, first: list[Found], keywords: Mapping[str, Any], given: Arguments, depth: int
    ) -> list[Found]:
        bound: dict[int | str, list[Found]] = {name: [Found(each)] for name, each in keywords.items()}
        bound.update(enumerate([each] for each in first))
        bound.update((key + len(first) if isinstance(key, int) else key, v) for key, v in given.items())
        return self.call(callee, bound, depth - 1)

    def _method(self, holder: Found, name: str, given: Arguments, depth: int) -> list[Found]:
        return self._call_with(Found(_class_attribute(holder.obj, name)), [holder], {}, given, depth)

    def _run(self, function: types.FunctionType, given: Arguments, depth: int) -> list[Found]:
        code = function.__code__
        given = {label: kept for label, each in given.items() if (kept := _changeable(each))}
        key = id(function), *((label, id(obj), at) for label, each in given.items() for obj, at in each)
        if key in self._results:
            return self._results[key][1]
        results: list[Found] = []
        self._results[key] = (function, given), results  # It keeps the ids in use.
        parameters, facts = code.co_varnames[: code.co_argcount], bytecode.facts(code)
        bound = {name: [Found(each)] for name, each in (function.__kwdefaults__ or {}).items()}
        defaults = zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        bound.update((name, [Found(each)]) for name, each in defaults)
        bound.update((name, given[index]) for index, name in enumerate(parameters) if index in given)
        bound.update((label, each) for label, each in given.items() if isinstance(label, str))
        is_open = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        frame = _Frame(function, function.__globals__, facts.flow, bound, given if is_open else {}, depth)
        self.names |= facts.words if facts.computes_attributes else facts.names
        for callee, arguments in frame.flow.calls:
            self._follow_call(frame, callee, arguments)
        for access in frame.flow.accesses:
            if access.action == "read":
                self._follow_read(frame, (access.scope, access.path), facts)
            else:
                self._follow_write(frame, access, facts)
        for target, name in frame.flow.indirect:
            if isinstance(target, frozenset):
                holders = self._results_of(frame, target)
            else:
                holders = self._resolve(frame, target)
            self.writes += (Write(obj, name, variable) for obj, variable in holders)
        for holder in given.get(0, ()) if "super" in facts.globals else ():
            for base, name in itertools.product(type(holder.obj).__mro__[1:], facts.names):
                self._call_with(Found(vars(base).get(name)), [holder], {}, {}, depth)
        results += (each for way in frame.flow.returned for each in self._resolve(frame, way))
        return results

    def _follow_call(
        self, frame: _Frame, callee: bytecode.Way, arguments: Mapping[int | str, bytecode.Way]
    ) -> list[Found]:
        given = {label: self._resolve(frame, way) for label, way in arguments.items()} or frame.forwarded
        name, first = callee[1][-1], given.get(0, ())
        if name in bytecode.TRANSFORMS:
            self.traced.update((id(obj), obj) for each in given.values() for obj, _ in each if callable(obj))
        elif name == "__setattr__":
            self.writes += (Write(obj, None, None) for obj, _ in first)
        elif name == "getattr":
            steps = ((obj, at, step) for obj, at in first for step in places.steps_into(obj))
            return _changeable(Found(places.read(obj, step), at) for obj, at, step in steps)
        elif callee[1][1:] and name in (*_VIEWS, *_MODES):
            holders = self._resolve(frame, (callee[0], callee[1][:-1]))
            layers = (
                each for each in holders if name in _MODES and hasattr(type(each.obj), "set_attributes")
            )
            self.writes += (Write(obj, None, None) for obj, _ in layers)
            if views := [each for each in holders if is_array(each.obj)]:
                return views
        return [
            each for found in self._resolve(frame, callee) for each in self.call(found, given, frame.depth)
        ]

    def _results_of(self, frame: _Frame, callees: Set[str]) -> list[Found]:
        calls = (each for each in frame.flow.calls if each[0][1][-1] in callees) if callees else ()
        return [found for each in calls for found in self._follow_call(frame, *each)]

    def _follow_read(self, frame: _Frame, way: bytecode.Way, facts: bytecode.Facts) -> None:
        resolved = self._resolve(frame, way)
        if "__dict__" in facts.names and way[1][1:]:  # A path leaves it out, as in `self.__dict__.items()`.
            resolved += self._resolve(frame, (way[0], way[1][:-1]))
        for found in resolved:
            if {"getattr", "setattr"} <= facts.names and is_users_object(found.obj):
                # It may follow a dotted name to any of the objects inside.
                inside = (part for _, _, part in places.parts(found.obj, ()) if is_users_object(part))
                self.writes += (Write(each, None, found.variable) for each in inside)
            self.ends[id(found.obj)] = found.obj
            if facts.computes_attributes or "asdict" in facts.names:
                self.opaque[id(found.obj)] = found.obj
            if not places.is_record(found.obj):
                self.call(found, {}, frame.depth)  # It may be a callback.
            elif frame.function.__code__.co_exceptiontable:  # It may be in a `with` statement.
                for name in _WITH:
                    self._method(found, name, {}, frame.depth)

    def _follow_write(self, frame: _Frame, access: bytecode.Access, facts: bytecode.Facts) -> None:
        action, scope, path, *_ = access
        if key := frame.flow.augmented.get(access):
            action, path = "assign", (*path, key)
        if action == "assign" and access in frame.flow.augmented:
            is_alias = scope == "local" and not path[1:]
            changed = (each for each in self._resolve(frame, (scope, path)) if not places.is_record(each.obj))
            self.writes += (Write(obj, None, None if is_alias else variable) for obj, variable in changed)
        if action == "assign" and not path[1:]:
            return
        name = path[-1] if action == "assign" else None
        holders = self._resolve(frame, (scope, path[:-1] if name else path))
        if name:  # A computed key before it is no part of the path.
            holders += _items(each for each in holders if places.part_named(each.obj, name) is ABSENT)
        for found in holders:
            obj, variable = found
            if is_users_object(obj):
                setter = _class_attribute(obj, name) if name else None
                if isinstance(setter, property):
                    self._call_with(Found(setter.fset), [found], {}, {}, frame.depth)
                for each in ("__setitem__", "__setattr__") if action != "change" else ():
                    self._method(found, each, {}, frame.depth)
                if not name and facts.names.isdisjoint(_BY_COMPUTED_NAME):
                    continue  # `self.update(batch)` calls a method, which has been followed.
            self.writes.append(Write(obj, name, variable))

    def _resolve(self, frame: _Frame, way: bytecode.Way) -> list[Found]:
        scope, (root, *rest) = way
        if scope == "local":
            found = self._local(frame, root)
        else:
            self.variables.add(root)
            value = (
                frame.globals.get(root) if scope == "global" else places.read(frame.function, ("cell", root))
            )
            found = [Found(value, root)]
        for name in rest:
            found = [part for each in found for part in self.part(each, name, frame.depth)]
        if type(way) is bytecode.Inexact:
            found = [*found, *(items := _items(found)), *_items(items)[: places.MOST_PARTS]]
        return _changeable(found)

    def _local(self, frame: _Frame, name: str) -> list[Found]:
        flow, done = frame.flow, f"all of {name}"
        if done not in frame.locals:
            found = frame.locals[done] = list(frame.locals.get(name, ()))
            if name in flow.imported:
                module, _, member = flow.imported[name].rpartition(".")
                whole = sys.modules.get(flow.imported[name])
                found.append(Found(whole or places.read(sys.modules.get(module), member), member))
            for way in flow.aliases.get(name, ()):
                found += self._resolve(frame, way)
            found += self._results_of(frame, flow.results.get(name, frozenset()))
            found[:] = {id(each.obj): each for each in found}.values()
        return frame.locals[done]

    def part(self, holder: Found, name: str, depth: int = _LONGEST_CHAIN) -> list[Found]:
        """The attribute or entry. For an object that cannot be looked into, that object itself."""
        obj, variable = holder = _opened(holder)
        if is_fixed(obj):
            return []
        if isinstance(obj, type | types.ModuleType):
            if names.is_library(obj.__module__ if isinstance(obj, type) else obj.__name__):
                return []
            self.variables.add(name)
            part = _class_attribute(obj, name) if isinstance(obj, type) else places.read(obj, name)
            return [Found(part.__func__ if isinstance(part, staticmethod | classmethod) else part, name)]
        part = self.parts[id(obj), name] = places.part_named(obj, name)
        if part is not ABSENT:
            return [Found(part, variable)]
        member = _class_attribute(obj, name)
        if member is not ABSENT and not is_users_object(obj):
            self.ends[id(obj)] = obj  # as by `table.items()` or `array.T`
        if not places.is_record(obj):
            if is_code(obj) or (member is not ABSENT and not is_array(obj)):
                return []
            return _items([holder]) if type(obj) in CONTAINERS else [holder]
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            return self._call_with(Found(getter), [holder], {}, {}, depth)
        if isinstance(member, staticmethod | classmethod):
            return [Found(member.__func__)]
        if type(member) is types.FunctionType or wrapped_by_a_jit(member) is not None:
            if type(member) is types.FunctionType and functions.library_of(member):
                self.ends[id(obj)] = obj  # as by flax's `apply`
            method = self._methods.setdefault((id(obj), name), types.MethodType(member, obj))
            return [Found(method, variable)]
        if member is not ABSENT:
            return [Found(member, name)]
        return [
            each for way in ("__getattr__", "__getitem__") for each in self._method(holder, way, {}, depth)
        ]
