"""Which objects the trace of a function may read, in one task.

The `search` takes long, so it is done once for each function, and gives ways to them. Each task follows those
ways to its own objects.
"""

import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._state.traces import paths
from safeexec._state.traces.object_uses import Uses, Write
from safeexec._state.traces.search import Search
from safeexec._state.variables import places
from safeexec._state.variables.places import Step
from safeexec._system.tables import IdentityTable


class Cells:
    """What the traces of one task may read, among the objects that the task can get at."""

    def __init__(self) -> None:
        self.ids: set[int] = set()  # of all that is in the next three
        self.entries: dict[tuple[int, Step], Any] = {}  # the holder of each, by its id and the step
        self.whole: dict[int, Any] = {}  # containers and arrays
        self.around: dict[int, set[int]] = {}  # for each array, its id and those of its holders
        self.handed_on: set[int] = set()  # the objects of which any attribute in `names` may be read
        # By the traces themselves, such as a count of them.
        self.written: dict[int, Collection[str | None]] = {}
        self.calls_back = False  # whether a callback may write to a jit's own copy of a task's object
        self.names: set[str] = set()
        self.variables: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.entries or self.whole or self.calls_back)

    def unwritten_entries(self) -> Iterator[tuple[Any, Step]]:
        """The holders and steps, but for those that the traces write to, which differ after each of them."""
        for (address, step), holder in self.entries.items():
            if places.name_of(step) not in self.written.get(address, ()):
                yield holder, step

    def is_written_whole(self, obj: Any) -> bool:
        return None in self.written.get(id(obj), ())

    def sees_any(self, writes: Collection[Write]) -> bool:
        """A write to a variable that the traces read by name is left to `variables`."""
        for holder, name, variable in writes:
            if variable in self.variables or isinstance(holder, tuple | type | types.ModuleType):
                continue
            if aliases.is_array(holder):
                arrays = filter(aliases.is_array, self.whole.values())
                is_seen = any(aliases.owner_of(each) is aliases.owner_of(holder) for each in arrays)
            elif name is None:
                is_seen = id(holder) in self.ids
            else:
                is_handed_on = id(holder) in self.handed_on and name in self.names
                is_named = (id(holder), places.step_named(holder, name)) in self.entries
                is_seen = is_handed_on or is_named or id(holder) in self.whole
            if is_seen:
                return True
        return False


class _Node(NamedTuple):
    """One object on the way to those that are read."""

    holder: int | None  # the index of another node. If None, `step` is the object, or None for the function.
    step: Any
    is_shared: bool
    entries: list[tuple[Step, int]]  # each with the `_outline` of what was there
    size: int | None  # of a container that is read whole, and 0 for an array
    is_handed_on: bool
    written: Collection[str | None]  # as in `Search`


def _outline(obj: Any) -> int:
    """While this stays the same, the code that reads `obj` goes the same ways."""
    if type(obj) is types.FunctionType:
        return id(obj.__code__)
    return 0 if type(obj) in ATOMS or obj is ABSENT else id(type(obj))  # A class may hold the jit.


class _Reads:
    """It holds none of the function's own objects, so that the function can be freed."""

    def __init__(self, function: Any, attributes: Collection[str]) -> None:
        search = Search(function, attributes)
        uses = search.uses
        self.names, self.variables, self.attributes = uses.names, uses.variables, attributes
        self._calls_back = search.calls_back
        wanted = {address: holder for address, (holder, _) in uses.entries.items()}
        wanted |= search.whole | search.handed_on | {id(each.holder): each.holder for each in uses.writes}
        tree = paths.Tree(function, uses.names)
        growing = tree.grow()
        for address, obj in wanted.items():
            while address not in tree.nodes:
                if next(growing, None) is None:  # as for a module that is imported inside a function
                    tree.add_root(obj)
                    growing = tree.grow()
        needed = _with_holders(wanted, lambda address: tree.nodes[address][1])
        #: The index of each node, by the id that its object had.
        self._order = {address: n for n, address in enumerate(filter(needed.__contains__, tree.nodes))}
        self._nodes: list[_Node] = []
        for address in self._order:
            obj, holder, step = tree.nodes[address]
            named = uses.entries.get(address, (None, ()))[1]
            entries = [(each, _outline(paths.read(obj, each))) for each in named if _is_read(each, uses)]
            size = None if address not in search.whole else 0 if aliases.is_array(obj) else len(obj)
            way = step if holder is not None else None if obj is function else obj
            facts = paths.is_shared(obj), entries, size, address in search.handed_on
            index = None if holder is None else self._order[holder]
            self._nodes.append(_Node(index, way, *facts, search.written.get(address, ())))
        self._shared: tuple[set[int], list[int]] | None = None

    def _in_reach(self, twins: Mapping[int, Any]) -> list[int]:
        """The nodes that a task shares with a jit that came by value, and those on the way to them."""
        roots = {self._order[each] for each in self._order.keys() & twins.keys()}
        if self._shared is None or self._shared[0] != roots:
            shared, scopes = set(roots), []
            for index, node in enumerate(self._nodes):
                if node.is_shared or node.holder in shared or (node.holder is None and node.step is not None):
                    shared.add(index)
                elif any(step[0] in ("global", "cell") for step, _ in node.entries):
                    scopes.append(index)  # A fill may have been put there since.
            self._shared = roots, sorted(_with_holders([*shared, *scopes], lambda n: self._nodes[n].holder))
        return self._shared[1]

    def add_to(self, cells: Cells, function: Any, twins: Mapping[int, Any] | None) -> bool:
        """False if the function's objects are no longer as they were, so that something may be missing."""
        found: dict[int, tuple[Any, bool, bool]] = {}  # each object, and whether it is the jit's or in a twin
        is_current = True
        for index in range(len(self._nodes)) if twins is None else self._in_reach(twins):
            holder, step, is_shared, entries, size, is_handed_on, written = self._nodes[index]
            if holder is None:
                obj, is_own, is_twin = function if step is None else step, step is None, False
            else:
                obj, is_own, is_twin = found[holder]
                obj = paths.read(obj, step)
            is_own, is_twin = is_own and twins is not None and not is_shared, is_twin and not is_shared
            if twins and not is_twin and id(obj) in twins:
                obj, is_own, is_twin = twins[id(obj)], False, twins[id(obj)] is not obj
            found[index] = obj, is_own, is_twin
            is_container = isinstance(obj, places.CONTAINERS)
            if not is_twin:
                is_current &= all(_outline(paths.read(obj, each)) == outline for each, outline in entries)
                is_current &= not is_container or size in (None, len(obj)) or bool(written)
            if is_own or obj is ABSENT:
                continue
            if entries or is_handed_on or size is not None:
                cells.ids.add(id(obj))
            cells.entries.update(((id(obj), each), obj) for each, _ in entries)
            if is_handed_on:
                cells.handed_on.add(id(obj))
            if written:
                cells.written[id(obj)] = written
                cells.calls_back |= is_twin and self._calls_back
            if size is not None and (is_container or aliases.is_array(obj)):
                cells.whole[id(obj)] = obj
                if not is_container:
                    way = _with_holders([index], lambda n: self._nodes[n].holder)
                    holders = (found[n][0] for n in way if not paths.is_code(found[n][0]))
                    cells.around.setdefault(id(obj), set()).update(id(each) for each in holders)
        cells.names |= self.names
        cells.variables |= self.variables
        return is_current


def _with_holders(parts: Iterable[int], holder_of: Callable[[int], int | None]) -> set[int]:
    found: set[int] = set()
    for each in parts:
        at: int | None = each
        while at is not None and at not in found:
            found.add(at)
            at = holder_of(at)
    return found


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
