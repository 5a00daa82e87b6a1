"""The parts of the modules' variables, and which of them are one object or share memory.

Each variable is pickled alone, which would part `CONFIG` from the `MODEL.config` that it is. And a worker
keeps what its own import made if that is equal, which may share what the driver has since parted. So both
sides take the same walk, and the worker makes its result the driver's.
"""

import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import digests, watch
from safeexec._serialize.pickling import aliases, views
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.classification import CONTAINERS
from safeexec._state.traces import paths
from safeexec._state.traces.paths import FIXED_ATOMS, Path
from safeexec._state.variables import places
from safeexec._state.variables.places import Place, Step

#: A variable, and the way from it to a part.
Location = tuple[Place, Path]
#: The first is the object that the second is.
Tie = tuple[Location, Location]


class Overlap(NamedTuple):
    """Some memory that parts of variables lie in."""

    views: dict[Location, aliases.Layout]
    whole: Location | None  # the one among them that is all of it, if there is one
    memory: views.Memory
    is_lent: bool  # whether tasks lay views of their own in it


class Root(NamedTuple):
    """The value of a variable."""

    obj: Any
    pickled: Container[int]  # the ids of the objects in its pickle
    is_empty: bool  # on the driver, so that what it holds is a worker's own


class _Tree(paths.Tree):
    """Of what travels in one variable."""

    def __init__(self, place: Place, root: Root, fills: Container[tuple[int, Step]]) -> None:
        super().__init__(root.obj)
        self.place, self._pickled, self._fills = place, root.pickled, fills
        is_function = paths.is_code(root.obj) and not isinstance(root.obj, type | types.ModuleType)
        self._function = root.obj if is_function and id(root.obj) in root.pickled else None

    def parts(self, holder: Any) -> Iterable[tuple[Step, Any]]:
        # A function that is defined here goes by name elsewhere, but has its defaults and closure here.
        attributes = () if holder is self._function else None
        found = _in_array(holder) if aliases.can_be_view(holder) else paths.parts(holder, attributes)
        # A library may keep caches and the like, which it leaves out of its pickle.
        is_open = type(holder) in CONTAINERS or places.is_record(holder) or paths.is_code(holder)
        return [
            (step, part)
            for step, part in found
            if (is_open or id(part) in self._pickled)
            and (isinstance(step, str) or step[0] != "global")
            and not (self._fills and (id(holder), step) in self._fills)
        ]


def _in_array(array: Any) -> Iterable[tuple[Step, Any]]:
    """Its attributes, such as a mask, and the objects that are its items."""
    found = [(step, places.read(array, step)) for step in places.steps_into(array)]
    if array.dtype.kind == "O":
        items = enumerate(aliases.plain(array).flat)
        found += ((("flat", index), item) for index, item in items if type(item) not in FIXED_ATOMS)
    return found


class Part(Alias):
    """An object in a variable. The way to it is worked out only when it is needed."""

    def __init__(self, obj: Any, tree: _Tree) -> None:
        self.obj, self.tree = obj, tree

    def location(self) -> Location:
        return self.tree.place, self.tree.path(self.obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return paths.find, self.location()


class Sharing:
    """One walk through these variables.

    Args:
        fills: The id of a holder and the step from it, for each part that is a worker's own and is left out.
    """

    def __init__(self, roots: Mapping[Place, Root], fills: Container[tuple[int, Step]] = ()) -> None:
        #: By id, those that can change, each where it is first found.
        self.parts: dict[int, Part] = {}
        self.ties: list[Tie] = []
        trees = [
            _Tree(place, root, fills) for place, root in roots.items() if type(root.obj) not in FIXED_ATOMS
        ]
        for tree in trees:
            if _can_change(obj := roots[tree.place].obj):
                first = self.parts.setdefault(id(obj), Part(obj, tree))
                self.ties += [] if first.tree is tree else [((tree.place, ()), first.location())]
        empty = {id(root.obj) for root in roots.values() if root.is_empty}
        for tree in trees:
            known = self.parts.get(address := id(roots[tree.place].obj))
            if address not in empty and (known is None or known.tree is tree):
                self._walk(tree)

    def _walk(self, tree: _Tree) -> None:
        found: dict[int, Part] = {}
        for holder, step, obj in tree.grow(self.parts):
            if (first := self.parts.get(id(obj)) or found.get(id(obj))) is None:
                if _can_change(obj):
                    found[id(obj)] = Part(obj, tree)
            # One variable's pickle keeps its own ties, but an array may be replaced by a view.
            elif first.tree is not tree or aliases.can_be_view(obj):
                self.ties.append(((tree.place, (*tree.path(holder), step)), first.location()))
        self.parts |= found

    def overlaps(self, room: Callable[[Any], aliases.Span | None] = lambda _: None) -> list[Overlap]:
        """Between variables, or of an array that has a `room` for the views of tasks."""
        members = aliases.with_memory(each.obj for each in self.parts.values())
        rooms, found = {id(each): span for each in members if (span := room(each))}, []
        for run in aliases.runs(members, rooms):
            is_lent = any(id(each) in rooms for each in run.members)
            parts = [self.parts[id(each)] for each in run.members]
            if is_lent or (len({each.tree for each in parts}) > 1 and run.is_shared()):
                whole, (span, memory) = run.whole(), views.memory_for(run)
                start = span.start if whole is None else run.span.start
                layouts = {each.location(): aliases.layout_of(each.obj, start) for each in parts}
                there = None if whole is None else self.parts[id(whole)].location()
                found.append(Overlap(layouts, there, memory, is_lent))
        return found

    def beyond(self, ties: Iterable[Tie], overlaps: Iterable[Overlap]) -> set[Place]:
        """The variables that must be copied, so that no more than that is shared."""
        found = {one[0] for one, other in set(self.ties).difference(ties) if one[0] != other[0]}
        numbers = {where: number for number, each in enumerate(overlaps) for where in each.views}
        for each in self.overlaps():
            kept = each.whole or next(iter(each.views))
            apart = (where for where in each.views if numbers.get(where) != numbers.get(kept, -1))
            found.update(place for place, _ in apart if place != kept[0])
        return found


def _can_change(obj: Any) -> bool:
    if (cls := type(obj)) in CONTAINERS:
        return cls not in (tuple, frozenset)
    if aliases.can_be_view(obj):
        return watch.is_writable(obj) and not watch.is_fixed(obj)
    is_mutable = getattr(cls, "__hash__", None) in (None, object.__hash__) and cls is not object
    return is_mutable and places.is_data(obj) and not (watch.is_fixed(obj) or digests.is_immutable(obj))
