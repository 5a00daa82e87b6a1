"""Which objects a call may read and write, found by following its bytecode over them.

`usage` goes by names, so it cannot tell `self.params` from `state.params`. This looks each path up in the
objects themselves, and runs none of their code. What it cannot follow, such as the result of a library's
function, counts as a new object. Many items of one container take the same ways, so only a few are followed.
"""

import collections
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.bytecode import ANYWHERE, Access, Site, Store, Way
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.aliases import is_array
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS
from safeexec._serialize.reducers import functions, jits, objects
from safeexec._state.traces import paths
from safeexec._state.traces.paths import is_code, is_fixed, is_users_object
from safeexec._state.variables import places
from safeexec._state.variables.places import Step

_LONGEST_CHAIN = 40  # of calls and wrappers that is followed
#: Arrays of this size are compared before each use of a trace.
SMALL_BYTES = 1 << 15
_FEW = 8  # of the items of a container, and of the calls of one function
_SETS_BY_COMPUTED_NAME = frozenset({"setattr", "delattr", "vars", "__dict__", "nnx"})
_READS_BY_COMPUTED_NAME = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter", "getmembers"})
_VIEW_ATTRIBUTES = "T", "mT", "real", "imag", "flat"
_VIEWS = "reshape", "ravel", "view", "transpose", "squeeze"  # These methods of an array may not copy it.
_READING_BUILTINS = "len", "print", "float", "int", "isinstance"
_SHAPE_ATTRIBUTES = "shape", "ndim", "size", "dtype"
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
    function: Any
    facts: bytecode.Facts
    parameters: dict[str, list[Found]]
    stored: dict[int, list[Found]]  # by the id of each `Store`
    followed: collections.Counter[Way]  # the reads whose value is followed further, as into a function
    only_read: collections.Counter[Way]  # the reads whose value only goes to a jit, or the like
    forwarded: Arguments  # what it may hand on with `*args` and `**kwargs`
    depth: int

    def place_of(self, access: Access) -> int:
        return access.index if access in self.facts.flow.outermost else ANYWHERE


def wrapped_by_a_jit(obj: Any) -> Any:
    """The function inside a jit, or inside a library's object such as `filter_jit` gives. Otherwise None."""
    is_librarys = str(type(obj).__module__).startswith("equinox.") and "Jit" in type(obj).__name__
    return getattr(obj, "__wrapped__", None) if is_librarys or jits.keeps_traces(obj) else None


def _changeable(found: Iterable[Found]) -> list[Found]:
    return [each for each in found if not is_fixed(each.obj)]


def _class_attribute(obj: Any, name: str) -> Any:
    return places.inherited(obj if isinstance(obj, type) else type(obj), name)


class Uses:
    """What the calls that it is told of may do.

    Args:
        enters_jits: If false, it only lists them, since their code runs only while they are traced.
        wanted: The ids of the objects that are followed before any others.
    """

    def __init__(self, *, enters_jits: bool, wanted: Set[int] = frozenset()) -> None:
        #: By id, each object with the steps to those of its entries, attributes and variables that are read.
        self.entries: dict[int, tuple[Any, dict[Step, None]]] = {}
        self.ends: dict[int, Any] = {}  # the objects that are used in a way that no path shows
        self.opaque: dict[int, Any] = {}  # those of them whose attributes are read by computed names
        self.names: set[str] = set()  # of all the attributes in the code
        self.variables: set[str] = set()
        self.rebound: set[str] = set()  # the variables that are assigned to
        self.writes: list[Write] = []
        self.traced: dict[int, Any] = {}  # the jits, and the functions that are given to JAX's transforms
        self._enters_jits, self._wanted = enters_jits, wanted
        self._handed_on: set[int] = set()  # the ids of what may be written to by ways that are not followed
        self._methods: dict[
            tuple[int, int | str], Any
        ] = {}  # one object for each, so that calls can be compared
        self._results: dict[Any, tuple[Any, list[Found]]] = {}
        self._items: dict[int, tuple[Any, list[Any]]] = {}
        self._runs = collections.Counter[tuple[int, bool]]()

    def run_task(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        """A chunk of a `map` has a list with the arguments of each of its calls."""
        columns = zip(*args, strict=True) if type(args) is list else ([each] for each in args)
        labelled: list[tuple[int | str, Any]] = [*enumerate(columns), *((k, [v]) for k, v in kwargs.items())]
        self.call(Found(function), {label: list(map(Found, self.few_of(each))) for label, each in labelled})
        for holder in list(filter(is_users_object, self.opaque.values())):
            self.names.update(each for _, column in labelled for each in column if type(each) is str)
            self.look_up_by_name(holder)  # as by `getattr(model, name)(...)`

    def may_hand_on(self, ids: Set[int]) -> bool:
        """Whether code that was not followed may have got at an object with one of these ids."""
        return not self._handed_on.isdisjoint(ids)

    def note_entry(self, holder: Any, step: Step) -> None:
        self.entries.setdefault(id(holder), (holder, {}))[1][step] = None

    def _inherited(self, obj: Any, name: str) -> Any:
        """The class's attribute, which counts as read."""
        for base in (obj if isinstance(obj, type) else type(obj)).__mro__:
            if not names.is_library(base.__module__):
                self.note_entry(base, name)
            if name in vars(base):
                return vars(base)[name]
        return ABSENT

    def _unwrapped(self, member: Any, cls: Any) -> Any:
        if isinstance(member, classmethod):
            return self._methods.setdefault((id(cls), id(member)), types.MethodType(member.__func__, cls))
        return member.__func__ if isinstance(member, staticmethod) else member

    def few_of(self, values: Collection[Any]) -> list[Any]:
        """Some that are wanted, and the first of each type."""
        by_id = dict(zip(map(id, values), values, strict=True)) if self._wanted else {}
        wanted = itertools.islice(filter(self._wanted.__contains__, by_id), _FEW)
        samples = dict(zip(map(type, values), values, strict=True)).values()
        others = values if len(values) <= _FEW else itertools.islice(samples, _FEW)
        found = itertools.chain(map(by_id.get, wanted), others)
        return list({id(each): each for each in found if type(each) not in ATOMS}.values())

    def _inside(self, found: Iterable[Found]) -> list[Found]:
        """A few items of the containers among them."""
        items = {}
        for obj, variable in found:
            if isinstance(obj, dict | list | tuple):
                if id(obj) not in self._items:
                    self._items[id(obj)] = obj, self.few_of(gc.get_referents(obj))
                items.update({id(each): Found(each, variable) for each in self._items[id(obj)][1]})
        return sorted(items.values(), key=lambda each: id(each.obj) not in self._wanted)[: 2 * _FEW]

    def call(self, callee: Found, given: Arguments, depth: int = _LONGEST_CHAIN) -> list[Found]:
        """Gives what it may return."""
        obj, variable = callee
        if depth <= 0:
            self._handed_on.update(id(each.obj) for found in given.values() for each in found)
        if isinstance(obj, type):  # Its instance may keep the arguments.
            self.ends.update(
                (id(each.obj), each.obj) for found in ([callee], *given.values()) for each in found
            )
        if depth <= 0 or not callable(obj) or is_fixed(obj) or isinstance(obj, type):
            return []
        if type(obj) is types.MethodType:
            return self._call_with(Found(obj.__func__), [Found(obj.__self__, variable)], {}, given, depth)
        if type(obj) is functools.partial:
            for name in obj.keywords:
                self.note_entry(obj.keywords, ("item", name))
            return self._call_with(Found(obj.func), list(map(Found, obj.args)), obj.keywords, given, depth)
        if (inner := wrapped_by_a_jit(obj)) is not None:
            self.traced[id(obj)] = obj
            return self.call(Found(inner), given, depth - 1) if self._enters_jits else []
        if is_users_function(obj):
            return self._run(obj, given, depth - 1)
        self.ends[id(obj)] = obj
        if places.is_record(obj):
            return self._method(callee, "__call__", given, depth)
        inner = places.read(obj, "__wrapped__")  # as by `vmap` or `contextmanager`
        if inner is ABSENT:  # A method's `self` and a `partial`'s arguments are among these.
            self.ends.update((id(each.obj), each.obj) for found in given.values() for each in found)
        is_cached = type(obj) is objects.MEMOISED_TYPE and not self._enters_jits
        return [] if is_cached else self.call(Found(inner), given, depth - 1)

    def look_up_by_name(self, holder: Any) -> None:
        """Have any of the names in the code so far lead to that attribute of `holder`."""
        present = {*map(places.name_of, places.steps_into(holder))}.union(*map(vars, type(holder).__mro__))
        for name in self.names & present:
            is_known = places.step_named(holder, name) in self.entries.get(id(holder), (None, ()))[1]
            if not (is_known or name.startswith("__")):
                self._use(self._part(Found(holder), name, _LONGEST_CHAIN), _LONGEST_CHAIN)

    def _use(self, found: Iterable[Found], depth: int) -> None:
        """They are used in some way that cannot be followed, so a function may be called."""
        for each in found:
            self.ends[id(each.obj)] = each.obj
            if not places.is_record(each.obj):
                self.call(each, {}, depth)

    def _call_with(
        self, callee: Found, first: list[Found], keywords: Mapping[str, Any], given: Arguments, depth: int
    ) -> list[Found]:
        bound: dict[int | str, list[Found]] = {name: [Found(each)] for name, each in keywords.items()}
        bound.update(enumerate([each] for each in first))
        bound.update((key + len(first) if isinstance(key, int) else key, v) for key, v in given.items())
        return self.call(callee, bound, depth - 1)

    def _method(self, holder: Found, name: str, given: Arguments, depth: int) -> list[Found]:
        return self._call_with(Found(self._inherited(holder.obj, name)), [holder], {}, given, depth)

    def _run(self, function: types.FunctionType, given: Arguments, depth: int) -> list[Found]:
        given = {label: kept for label, each in given.items() if (kept := _changeable(each))}
        arguments = [(label, id(obj), at) for label, each in given.items() for obj, at in each]
        if (key := (id(function), *arguments)) in self._results:
            return self._results[key][1]
        kind = id(function), any(each[1] in self._wanted for each in arguments)
        self._runs[kind] += 1
        if self._runs[kind] > _FEW:
            self._handed_on.update(id(obj) for each in given.values() for obj, _ in each)
            self.ends.update((id(obj), obj) for each in given.values() for obj, _ in each)
            return []
        results: list[Found] = []
        self._results[key] = (function, given), results  # It keeps the ids in use.
        code = function.__code__
        parameters, facts = code.co_varnames[: code.co_argcount], bytecode.facts(code)
        bound = {name: [Found(each)] for name, each in (function.__kwdefaults__ or {}).items()}
        defaults = zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        bound.update((name, [Found(each)]) for name, each in defaults)
        bound.update((name, given[index]) for index, name in enumerate(parameters) if index in given)
        bound.update((label, each) for label, each in given.items() if isinstance(label, str))
        forwarded = given if _takes_any_arguments(function) else {}
        frame = _Frame(
            function, facts, bound, {}, collections.Counter(), collections.Counter(), forwarded, depth
        )
        self._follow(frame)
        for holder in given.get(0, ()) if "super" in facts.globals else ():
            for base, name in itertools.product(type(holder.obj).__mro__[1:], facts.names):
                self._call_with(Found(vars(base).get(name)), [holder], {}, {}, depth)
        results += (each for way in facts.flow.returned for each in self._resolve(frame, way, ANYWHERE))
        return results

    def _follow(self, frame: _Frame) -> None:
        facts, flow = frame.facts, frame.facts.flow
        self.names |= facts.words if facts.computes_attributes else facts.names
        stores = sorted(itertools.chain.from_iterable(flow.stores.values()), key=lambda each: each.at)
        for store in stores:  # In order, so that a long chain of them needs no recursion.
            self._stored(frame, store)
        aliases: list[Any] = [each.value for each in stores if type(each.value) is tuple]
        frame.followed.update(aliases)
        for site in flow.sites:
            self._follow_call(frame, site)
            frame.followed.update(self._followed_by(frame, site))
            if not self._enters_jits and self._only_reads(frame, site):
                frame.only_read.update(site.given.values())
        for access in flow.accesses:
            self._follow_read(frame, access) if access.action == "read" else self._follow_write(frame, access)
        for store, name in flow.indirect:
            self.writes += (Write(obj, name, variable) for obj, variable in self._stored(frame, store))

    def _keyed(self, frame: _Frame, site: Site) -> Way | None:
        """The path that `getattr(self, "rate", 1)` or `table.get("rate")` stands for."""
        scope, (*holder, name) = site.callee
        if name == "getattr" and 1 in site.texts and type(first := site.given.get(0)) is tuple:
            return first[0], (*first[1], site.texts[1])
        if name == "get" and holder and 0 in site.texts:
            found = self._resolve(frame, (scope, tuple(holder)), site.at)
            return (scope, (*holder, site.texts[0])) if all(type(e.obj) is dict for e in found) else None
        return None

    def _followed_by(self, frame: _Frame, site: Site) -> list[Way]:
        if self._keyed(frame, site):
            return [site.given[0] if site.callee[1] == ("getattr",) else site.callee]
        callees = [each.obj for each in self._resolve(frame, site.callee, site.at)]
        inner = [each.__func__ if type(each) is types.MethodType else each for each in callees]
        is_followed = inner and all(is_users_function(e) and not _takes_any_arguments(e) for e in inner)
        return [way for way in site.given.values() if type(way) is tuple and is_followed]

    def _follow_call(self, frame: _Frame, site: Site) -> list[Found]:
        if way := self._keyed(frame, site):
            self._use(found := self._resolve(frame, way, site.at), frame.depth)
            return found
        given = {label: self._resolve(frame, way, site.at) for label, way in site.given.items()}
        (scope, (*holder, name)), first = site.callee, given.get(0, ())
        if name in bytecode.TRANSFORMS:
            self.traced.update((id(obj), obj) for each in given.values() for obj, _ in each if callable(obj))
        elif name == "__setattr__":
            self.writes += (Write(obj, None, None) for obj, _ in first)
        elif name == "getattr":
            self.opaque.update((id(obj), obj) for obj, _ in first)
            steps = ((obj, at, step) for obj, at in first for step in places.steps_into(obj))
            return _changeable(Found(places.read(obj, step), at) for obj, at, step in steps)
        elif holder and name in (*_VIEWS, *bytecode.MODES):
            holders = self._resolve(frame, (scope, tuple(holder)), site.at)
            layers = (obj for obj, _ in holders if _class_attribute(obj, "set_attributes") is not ABSENT)
            self.writes += (Write(obj, None, None) for obj in layers if name in bytecode.MODES)
            if views := [each for each in holders if is_array(each.obj)]:
                return views
        callees = self._resolve(frame, site.callee, site.at)
        return [each for one in callees for each in self.call(one, given or frame.forwarded, frame.depth)]

    def _only_reads(self, frame: _Frame, site: Site) -> bool:
        """Whether this call neither changes its arguments, nor gives them back."""
        scope, (root, *rest) = site.callee
        start = frame.function.__globals__.get(root, ABSENT) if scope == "global" else None
        if start is ABSENT:
            return root in _READING_BUILTINS
        if isinstance(start, types.ModuleType) and names.is_jax(start.__name__):
            return not any("tree" in each for each in (start.__name__, *rest))
        callees = [each.obj for each in self._resolve(frame, site.callee, site.at)]
        inner = (each.__func__ if type(each) is types.MethodType else each for each in callees)
        return bool(callees) and all(map(wrapped_by_a_jit, inner))

    def _follow_read(self, frame: _Frame, access: Access) -> None:
        way, named = (access.scope, access.path), frame.facts.names
        frame.followed[way] -= 1
        if frame.followed[way] >= 0:
            return
        found = self._resolve(frame, way, frame.place_of(access))
        if "__dict__" in named and access.path[1:]:  # A path leaves it out, as in `self.__dict__.items()`.
            found += self._resolve(frame, (access.scope, access.path[:-1]), frame.place_of(access))
        self._use(found, frame.depth)
        frame.only_read[way] -= 1
        if frame.only_read[way] < 0:
            self._handed_on.update(id(each.obj) for each in found)
        for each in (each for each in found if is_users_object(each.obj)):
            if frame.facts.matches_classes or not named.isdisjoint(_READS_BY_COMPUTED_NAME):
                self.opaque[id(each.obj)] = each.obj
            if {"getattr", "setattr"} <= named:  # It may follow a dotted name to any of the objects inside.
                inside = (part for _, _, part in places.parts(each.obj, ()) if is_users_object(part))
                self.writes += (Write(part, None, each.variable) for part in inside)
            for name in _WITH if frame.function.__code__.co_exceptiontable else ():
                self._method(each, name, {}, frame.depth)

    def _follow_write(self, frame: _Frame, access: Access) -> None:
        (action, scope, path, *_), at = access, frame.place_of(access)
        if key := frame.facts.flow.augmented.get(access):
            action, path = "assign", (*path, key)
        if action == "assign" and access in frame.facts.flow.augmented:
            is_alias = scope == "local" and not path[1:]
            found = (
                each for each in self._resolve(frame, (scope, path), at) if not places.is_record(each.obj)
            )
            # `rows = DATA[mask]; rows -= 1` changes a copy. If it is a view, a watch notices.
            found = (
                each
                for each in found
                if not (is_alias and is_array(each.obj) and each.obj.nbytes <= SMALL_BYTES)
            )
            self.writes += (Write(obj, None, None if is_alias else variable) for obj, variable in found)
        if action == "assign" and not path[1:]:
            self.rebound.update(path[: scope != "local"])
            return
        name = path[-1] if action == "assign" else None
        holders = self._resolve(frame, (scope, path[:-1] if name else path), at)
        if name:  # A computed key before it is no part of the path.
            holders += self._inside(each for each in holders if places.part_named(each.obj, name) is ABSENT)
        for holder in _changeable(holders):
            if is_users_object(holder.obj):
                if isinstance(setter := name and _class_attribute(holder.obj, name), property):
                    self._call_with(Found(setter.fset), [holder], {}, {}, frame.depth)
                for each in ("__setitem__", "__setattr__") if action != "change" else ():
                    self._method(holder, each, {}, frame.depth)
                if not name and frame.facts.names.isdisjoint(_SETS_BY_COMPUTED_NAME):
                    continue  # `self.update(batch)` calls a method, which has been followed.
            self.writes.append(Write(holder.obj, name, holder.variable))

    def _resolve(self, frame: _Frame, way: Way, at: int) -> list[Found]:
        """What this path may lead to at this instruction."""
        scope, (root, *rest) = way
        if scope == "local":
            found = self._local(frame, root, at)
        else:
            self.variables.add(root)
            self.note_entry(frame.function, step := ("cell" if scope == "closure" else "global", root))
            found = [Found(paths.read(frame.function, step), root)]
        for name in rest:
            found = [part for each in found for part in self._part(each, name, frame.depth)]
        if type(way) is bytecode.Inexact:
            # With an index for each axis, and no slice, an item of an array is a number and not a view.
            indices = 0 if frame.facts.slices else frame.facts.flow.indices.get(way, 1)
            whole = (e for e in found if not is_array(e.obj) or e.obj.ndim > indices)
            found = [*whole, *(items := self._inside(found)), *self._inside(items)]
        return _changeable(found)

    def _local(self, frame: _Frame, name: str, at: int) -> list[Found]:
        flow = frame.facts.flow
        if name in flow.imported:
            module, _, member = flow.imported[name].rpartition(".")
            whole = sys.modules.get(flow.imported[name])
            return [Found(whole, member)] if whole else self._part(Found(sys.modules.get(module)), member, 0)
        stores = [each for each in flow.stores.get(name, ()) if at == ANYWHERE or each.at < at]
        last = max((each.at for each in stores if each.at < at < each.sure_until), default=ANYWHERE)
        found = [*frame.parameters.get(name, ())] if last == ANYWHERE else []
        found += (one for each in stores if not 0 <= each.at < last for one in self._stored(frame, each))
        return list({id(each.obj): each for each in found}.values())

    def _stored(self, frame: _Frame, store: Store) -> list[Found]:
        if id(store) not in frame.stored:
            frame.stored[id(store)] = []  # It may be made from the same variable.
            if isinstance(store.value, Site):
                frame.stored[id(store)] = self._follow_call(frame, store.value)
            elif store.value:
                frame.stored[id(store)] = self._resolve(frame, store.value, store.at)
        return frame.stored[id(store)]

    def _part(self, holder: Found, name: str, depth: int) -> list[Found]:
        """The attribute or entry. For an object that cannot be looked into, that object itself."""
        obj, variable = holder
        if is_fixed(obj):
            return []
        if isinstance(obj, type | types.ModuleType):
            if names.is_library(obj.__module__ if isinstance(obj, type) else obj.__name__):
                return []
            self.variables.add(name)
            self.note_entry(obj, name)
            part = self._inherited(obj, name) if isinstance(obj, type) else places.read(obj, name)
            return [Found(self._unwrapped(part, obj), name)]
        self.note_entry(obj, step := places.step_named(obj, name))
        if isinstance(obj, dict) and type(obj).__dictoffset__:
            self.note_entry(obj, name)
        if (part := places.read(obj, step)) is not ABSENT:
            return [Found(part, variable)]
        member = self._inherited(obj, name)
        if member is not ABSENT and not is_users_object(obj):
            self.ends[id(obj)] = obj  # as by `table.items()` or `array.T`
            self._handed_on.update([id(obj)] * (name not in _SHAPE_ATTRIBUTES))
        if not places.is_record(obj):
            if is_code(obj) or (member is not ABSENT and name not in _VIEW_ATTRIBUTES):
                return []
            return self._inside([holder]) if type(obj) in CONTAINERS else [holder]
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            return self._call_with(Found(getter), [holder], {}, {}, depth)
        if isinstance(member, staticmethod | classmethod):
            return [Found(self._unwrapped(member, type(obj)))]
        if type(member) is types.FunctionType or wrapped_by_a_jit(member) is not None:
            if type(member) is types.FunctionType and functions.library_of(member):
                self.ends[id(obj)] = obj  # as by flax's `apply`
            return [Found(self._methods.setdefault((id(obj), name), types.MethodType(member, obj)), variable)]
        if member is not ABSENT:
            return [Found(member, name)]
        return [
            each for way in ("__getattr__", "__getitem__") for each in self._method(holder, way, {}, depth)
        ]


def is_users_function(obj: Any) -> bool:
    return type(obj) is types.FunctionType and not names.is_library(obj.__globals__.get("__name__"))


def _takes_any_arguments(function: Any) -> bool:
    return bool(function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
