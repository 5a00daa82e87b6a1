"""Which objects the trace of a function may read.

Finding them takes long, so it is done once for each function, and gives ways to them. Each task follows those
ways to its own objects.
"""

import collections
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.pickling.identity import is_pytree
from safeexec._state.traces import paths
from safeexec._state.traces.object_uses import Found, Uses, Write, is_users_function
from safeexec._state.variables import places
from safeexec._state.variables.places import Step
from safeexec._system.tables import IdentityTable


class Cells:
    """What the traces of one task may read, among the objects that the task can get at."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, Step], Any] = {}  # the holder of each, by its id and the step
        self.whole: dict[int, Any] = {}  # containers and arrays
        self.around: dict[int, set[int]] = {}  # for each of those, its id and those of its holders
        self.handed_on: set[int] = set()  # the objects of which any attribute in `names` may be read
        self.names: set[str] = set()
        self.variables: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.entries or self.whole)

    def ids(self) -> set[int]:
        return {*self.whole, *self.handed_on, *(holder for holder, _ in self.entries)}

    def sees_any(self, writes: Iterable[Write]) -> bool:
        """A write to a variable that the traces read by name is left to `variables`."""
        ids, named = self.ids(), {(holder, places.name_of(step)) for holder, step in self.entries}
        owners = {id(aliases.owner_of(each)) for each in self.whole.values() if aliases.is_array(each)}
        for holder, name, variable in writes:
            if variable in self.variables or isinstance(holder, tuple | type | types.ModuleType):
                continue
            if aliases.is_array(holder):
                is_seen = id(aliases.owner_of(holder)) in owners
            elif name is None:
                is_seen = id(holder) in ids
            else:
                is_handed_on = id(holder) in self.handed_on and name in self.names
                is_seen = is_handed_on or id(holder) in self.whole or (id(holder), name) in named
            if is_seen:
                return True
        return False


class _Node(NamedTuple):
    """One object on the way to those that are read."""

    holder: int | None  # the index of another node. If None, `step` is the object, or None for the function.
    step: Any
    is_shared: bool
    entries: list[tuple[Step, object]]  # each with the `_outline` of what was there
    size: int | None  # of a container that is read whole, and 0 for an array
    is_handed_on: bool


def _outline(obj: Any) -> object:
    """While this stays the same, the code that reads `obj` goes the same ways."""
    if type(obj) is types.FunctionType:
        return obj.__code__
    return None if type(obj) in ATOMS or obj is ABSENT else type(obj)


class _Search:
    def __init__(self, function: Any, attributes: Collection[str]) -> None:
        self.uses = uses = Uses(enters_jits=True)
        self.whole: dict[int, Any] = {}
        self.handed_on: dict[int, Any] = {}
        self._seen: set[int] = set()
        uses.names.update(attributes)
        uses.ends[id(function)] = function
        uses.call(Found(function), {})
        # What is read by name may lead to more code, and so to more names.
        count = -1
        while count != (count := len(uses.ends) + len(uses.names) + len(uses.opaque)):
            self._seen -= uses.opaque.keys()
            self._add_whole(uses.ends.values())
            for obj in list(self.handed_on.values()):
                uses.look_up_by_name(obj)
        # What a trace writes itself, such as a count of traces, changes without the task's doing.
        for holder, name, _ in uses.writes:
            if name is not None:
                uses.entries.get(id(holder), (None, {}))[1].pop(places.step_named(holder, name), None)
            elif not aliases.is_array(holder):
                self.whole.pop(id(holder), None)

    def _add_whole(self, roots: Iterable[Any]) -> None:
        pending = collections.deque((each, False) for each in roots)
        # As for a progress bar that a callback moves on.
        written = (each.holder for each in self.uses.writes if each.name is None)
        self._seen.update(id(e) for e in written if not (aliases.is_array(e) or places.is_record(e)))
        while pending:
            obj, is_librarys = pending.popleft()
            if id(obj) in self._seen or paths.is_fixed(obj):
                continue
            self._seen.add(id(obj))
            self.uses.call(Found(obj), {})
            if paths.is_code(obj):
                if type(obj) is types.FunctionType and not (
                    is_users_function(obj) or "__wrapped__" in vars(obj)
                ):
                    pending += ((part, True) for _, part in paths.parts(obj))
                continue
            if paths.is_users_object(obj):
                self.handed_on[id(obj)] = obj
                if not (id(obj) in self.uses.opaque or is_pytree(obj)):
                    continue
            is_container = isinstance(obj, (*places.CONTAINERS, tuple))
            is_librarys = is_librarys if is_container else not places.is_record(obj)
            if aliases.is_array(obj) or (is_container and not (is_librarys and isinstance(obj, dict))):
                self.whole.update({} if isinstance(obj, tuple) else {id(obj): obj})
            else:  # A library may fill a cache of its own when it is only read.
                for step in paths.steps(obj):
                    if not (is_librarys and places.is_empty(paths.read(obj, step))):
                        self.uses.note_entry(obj, step)
            parts = (part for _, part in paths.parts(obj))
            pending += ((part, is_librarys) for part in parts if not (is_librarys and places.is_empty(part)))


class _Reads:
    """It holds none of the function's own objects, so that the function can be freed."""

    def __init__(self, function: Any, attributes: Collection[str]) -> None:
        search = _Search(function, attributes)
        uses = search.uses
        self.names, self.variables, self.attributes = uses.names, uses.variables, attributes
        wanted = {address: holder for address, (holder, _) in uses.entries.items()}
        wanted |= search.whole | search.handed_on
        tree = paths.Tree(function, uses.names)
        growing = tree.grow()
        for address, obj in wanted.items():
            while address not in tree.nodes:
                if next(growing, None) is None:  # as for a module that is imported inside a function
                    tree.add_root(obj)
                    growing = tree.grow()
        needed: set[int] = set()
        for each in wanted:
            at: int | None = each
            while at is not None and at not in needed:
                needed.add(at)
                at = tree.nodes[at][1]
        order = {address: index for index, address in enumerate(filter(needed.__contains__, tree.nodes))}
        self.nodes = []
        for address in order:
            obj, holder, step = tree.nodes[address]
            named = uses.entries.get(address, (None, ()))[1]
            entries = [(each, _outline(paths.read(obj, each))) for each in named if _is_read(each, uses)]
            size = None if address not in search.whole else 0 if aliases.is_array(obj) else len(obj)
            way = step if holder is not None else None if obj is function else obj
            facts = paths.is_shared(obj), entries, size, address in search.handed_on
            self.nodes.append(_Node(None if holder is None else order[holder], way, *facts))

    def add_to(self, cells: Cells, function: Any, twins: Mapping[int, Any] | None) -> bool:
        """False if the function's objects are no longer as they were, so that something may be missing."""
        found: list[tuple[Any, bool, bool]] = []  # each object, and whether it is the jit's or in a twin
        is_current = True
        for index, (holder, step, is_shared, entries, size, is_handed_on) in enumerate(self.nodes):
            if holder is None:
                obj, is_own, is_twin = function if step is None else step, step is None, False
            else:
                obj, is_own, is_twin = found[holder]
                obj = paths.read(obj, step)
            is_own = is_own and twins is not None and not is_shared
            if is_own and twins and id(obj) in twins:
                obj, is_own, is_twin = twins[id(obj)], False, twins[id(obj)] is not obj
            found.append((obj, is_own, is_twin and not is_shared))
            is_container = isinstance(obj, places.CONTAINERS)
            if not found[-1][2]:
                is_current &= all(_outline(paths.read(obj, each)) is outline for each, outline in entries)
                is_current &= not is_container or size in (None, len(obj))
            if is_own or obj is ABSENT:
                continue
            cells.entries.update(((id(obj), each), obj) for each, _ in entries)
            if is_handed_on:
                cells.handed_on.add(id(obj))
            if size is not None and (is_container or aliases.is_array(obj)):
                cells.whole[id(obj)] = obj
                at: int | None = None if is_container else index
                while at is not None:
                    cells.around.setdefault(id(obj), set()).add(id(found[at][0]))
                    at = self.nodes[at].holder
        cells.names |= self.names
        cells.variables |= self.variables
        return is_current


def _is_read(step: Step, uses: Uses) -> bool:
    return isinstance(step, str) or step[0] not in ("global", "cell") or step[1] not in uses.rebound


_known: IdentityTable[_Reads] = IdentityTable(4096)


def add(
    cells: Cells, function: Any, twins: Mapping[int, Any] | None = None, attributes: Collection[str] = ()
) -> None:
    """Add what the trace of `function` may read.

    Args:
        twins: For a jit with copies of its own, the task's object for the id of each that it has too.
        attributes: For an object that a trace is given, the names that are read.
    """
    known = _known.get(function)
    if known is None or known.attributes != attributes or not known.add_to(cells, function, twins):
        _known.put(function, known := _Reads(function, attributes))
        known.add_to(cells, function, twins)


def is_lazy(holder: Any, step: Step, lazy_parts: Collection[str]) -> bool:
    """Whether this entry is empty now, and is there to be filled. `variables` follows those."""
    if not places.is_empty(paths.read(holder, step)):
        return False
    name = places.name_of(step)
    is_variable = isinstance(holder, type | types.ModuleType) or step[0] in ("global", "cell")
    if is_variable and isinstance(holder, type) and places.inherited(holder, name) is not ABSENT:
        is_variable = places.is_empty(places.inherited(holder, name))
    is_cached = isinstance(places.inherited(type(holder), name), functools.cached_property)
    return name in lazy_parts or is_cached or is_variable
