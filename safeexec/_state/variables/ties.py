"""On a worker: making the modules' variables share what `sharing` has found that the driver's do."""

import types
from collections.abc import Mapping
from typing import Any

from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import aliases, views
from safeexec._serialize.reducers import array_classes, jits
from safeexec._state.traces import paths
from safeexec._state.variables import places
from safeexec._state.variables.own import own
from safeexec._state.variables.places import Place, Step
from safeexec._state.variables.plans import Manifest
from safeexec._state.variables.records import Record
from safeexec._state.variables.sharing import Location, Overlap, Root, Sharing


class Ties:
    """Serves one adoption of a manifest, whose variables have the driver's contents already.

    Args:
        problems: Is told of the variables that cannot be made as they are on the driver, and why.
    """

    def __init__(self, wanted: Manifest, records: Mapping[Place, Record], problems: dict[Place, str]) -> None:
        self._wanted, self._records, self._problems = wanted, records, problems
        self._touched: set[Place] = set()
        self._doubles: set[tuple[int, Step]] = set()  # the ways to objects that have another's attributes

    def make(self) -> None:
        for overlap in self._wanted.overlaps:
            self._overlap(overlap)
        for one, other in self._wanted.ties:
            mine, obj = self._at(one), self._at(other)
            # A part follows what an initializer made of a variable. Otherwise the edit has parted the two.
            is_parted = _is_edited(other[0]) and not (one[1] and not other[1])
            if mine is not obj and type(mine) is type(obj) and not is_parted and self._can_replace(*one):
                self._replace(one, obj)

    def in_excess(self) -> list[Place]:
        """The variables that share more than the driver's, and must be loaded as copies."""
        sent = (each for each in self._wanted.variables if each.key and not _is_edited(each.place))
        records = [self._records[each.place] for each in sent if each.place in self._records]
        if not records[1:]:
            return []
        roots = {each.place: Root(each.obj, each.pickled, each.variable.is_empty) for each in records}
        fills = {(id(slot.holder), slot.step) for each in records for slot in each.slots.values()}
        found = Sharing(roots, fills | self._doubles).beyond(self._wanted.ties, self._wanted.overlaps)
        return [each.place for each in records if each.place in found and self._can_replace(each.place)]

    def finish(self) -> bool:
        """Watch the new parts, in each variable that holds them. False if there are none."""
        tied = {place for tie in self._wanted.ties for place, _ in tie} if self._touched else set()
        for place in (tied | self._touched) & self._records.keys():
            if place in self._touched or not self._records[place].watch.holds():
                self._records[place].watch_anew()
        return bool(self._touched)

    def rebind(self, record: Record, obj: Any) -> None:
        places.write(record.holder, record.place[-1], obj)
        record.sent = record.obj = obj
        self._touched.add(record.place)

    def _overlap(self, overlap: Overlap) -> None:
        """Lay these parts of variables in one piece of memory again."""
        found = [
            (where, layout, mine)
            for where, layout in overlap.views.items()
            if where != overlap.whole and self._can_replace(*where)
            if aliases.can_be_view(mine := self._at(where))
            and (mine.shape, mine.dtype) == (layout[1], layout[3])
        ]
        if overlap.whole:
            memory = self._at(overlap.whole)
            layouts = list(map(aliases.layout_of, aliases.with_memory([memory])))
            edit = own.edits.get(overlap.whole[0])
            is_edited = edit is not None and not (edit.is_in_place or overlap.whole[1])
            if is_edited or layouts != [overlap.views[overlap.whole]]:
                return
        else:
            around = (
                views.memory_around(mine, layout, overlap.memory, only_blank=overlap.is_lent)
                for _, layout, mine in found
            )
            starts = {each is not None and aliases.address(each) for each in around}
            if len(starts) < 2 and all(starts):
                return
            memory = views.blank(*overlap.memory)
        for where, layout, mine in found:
            if aliases.layout_of(mine, aliases.address(memory)) != layout:
                view = views.view(memory, layout, type(mine), None if overlap.whole else mine)
                array_classes.set_attributes(view, array_classes.attributes(mine))
                self._replace(where, view)

    def _at(self, where: Location) -> Any:
        """What is there, or was before a task filled it."""
        record = self._records.get(where[0])
        if record is None:
            return ABSENT
        slot = record.slots.get((*where[0], *where[1]))
        return slot.empty if slot else paths.follow(record.obj, where[1])[-1]

    def _can_replace(self, place: Place, path: paths.Path = ()) -> bool:
        record, edit = self._records.get(place), own.edits.get(place)
        for step in path:
            edit = edit.parts.get(step) if edit and edit.parts else edit
        is_drivers = edit is None or bool(path and edit.parts)  # An initializer may have written inside it.
        return record is not None and is_drivers and not isinstance(record.holder, tuple)

    def _replace(self, where: Location, new: Any) -> None:
        """Tuples and methods on the way are made anew."""
        (place, path), record = where, self._records[where[0]]
        if record.slots.pop((*place, *path), None):  # What was filled in belongs to the earlier object.
            own.fills.pop((*place, *path), None)
        way, wanted = paths.follow(record.obj, path), new
        try:
            for step, holder in reversed(list(zip(path, way, strict=False))):
                key = places.name_of(step)
                if isinstance(holder, tuple) and not isinstance(step, str):
                    new = tuple.__new__(type(holder), (*holder[:key], new, *holder[key + 1 :]))
                elif type(holder) is types.MethodType and key == "__self__":
                    new = types.MethodType(holder.__func__, new)
                elif jits.kind_of(holder):  # It cannot be made to call another object.
                    self._doubles.add((id(way[-2]), path[-1]))
                    return self._give_attributes(place, way[-1], wanted)
                else:
                    paths.write(holder, step, new)
                    return self._touched.add(place)
            self.rebind(record, new)
        except Exception as error:
            self._problems[place] = f"a part that it shares there is a copy ({type(error).__name__}: {error})"

    def _give_attributes(self, place: Place, double: Any, source: Any) -> None:
        if vars(double) is not vars(source):
            object.__setattr__(double, "__dict__", vars(source))
            self._touched.add(place)


def _is_edited(place: Place) -> bool:
    return any(place[:end] in own.edits for end in range(2, len(place) + 1))
