"""The variables of the user's modules as each task must find them, and undoing what a call wrote to them."""

import functools
import types
from collections.abc import Collection, Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._state import pickled_values
from safeexec._state.variables import places
from safeexec._state.variables.own import Slot, Versions, inner_slots, is_inherited, outline, own
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Manifest, Variable
from safeexec._state.variables.usage import VariableUse

#: Slots, each with what a call has put there.
Filled = list[tuple[Slot, Any]]


class Record:
    """One variable.

    Args:
        sent: The driver's value.
        obj: The same, with what an initializer set.
        epoch: How often definitions had been replaced when it was loaded.
        live: The generators and the like in it, by key.
    """

    def __init__(self, variable: Variable, sent: Any, obj: Any, epoch: int, live: dict[bytes, Any]) -> None:
        self.variable, self.sent, self.obj, self.epoch, self.live = variable, sent, obj, epoch, live
        self.place, self.holder = variable.place, places.at(variable.place[:-1])
        self.slots: dict[Place, Slot] = {}
        self.is_empty = False  # whether the whole variable is a slot
        self.is_spoilt = False  # whether only loading it again will restore it
        self.was_spoilt = False
        # These are of the latest `undo`.
        self.had_changed_array = False
        self.had_only_cached = False  # as far as can be told, in a library's object
        self._key: bytes | None = None  # of its pickle, if it holds a library's objects
        self.jits: list[Any] = []
        self.functions: list[Any] = []
        self.pickled: Collection[int] = ()  # as in `Value`
        self.watch_anew()

    def watch_anew(self) -> None:
        """Follows the replacement of a part by an equal one."""
        self.watch = Watch() if self.is_empty else self._watch()
        self.slots = {at: slot for at, slot in self.slots.items() if places.at(at[:-1]) is slot.holder}
        for slot in self.slots.values():
            self.watch.ignore(slot.empty)
        self.watch.start(restorable=True)

    def _watch(self) -> Watch:
        """A watch on the object's contents."""
        obj, watch, edit = self.obj, Watch(), own.edits.get(self.place)
        if edit and edit.value is obj:
            watch.include(edit.watch or Watch())
        elif isinstance(obj, places.CONTAINERS) and (self.variable.key is None or not obj):
            watch.contents(obj)
        elif self.variable.key is None:  # Its parts are variables of their own, but a task may add one.
            if places.is_record(obj) and type(obj).__dictoffset__:
                watch.contents(object.__getattribute__(obj, "__dict__"))
        elif not (isinstance(obj, type) or places.is_empty(obj) or type(obj) in (int, float, bool, str)):
            value = pickled_values.Value(obj, define=self.variable.defines, on_driver=False)
            self.jits, self.functions, self.pickled = value.jits, value.held_functions, value.pickled
            watch, self._key = value.watch, value.key if value.has_library_objects else None
        return watch

    def is_rebound(self) -> bool:
        return not self.is_empty and places.read(self.holder, self.place[-1]) is not self.obj

    def has_changed(self) -> bool:
        is_filled = any(slot.has_changed() for slot in self.slots.values())
        return is_filled or self.is_rebound() or not self.watch.holds()

    def undo(self) -> bool:
        """False if there was nothing to undo."""
        was_rebound = self.is_rebound()
        if was_rebound:
            places.write(self.holder, self.place[-1], self.obj)
        is_intact = self.is_spoilt or self.watch.holds()
        self.had_changed_array = not is_intact and self.watch.has_changed_array()
        self.had_only_cached = (
            not (is_intact or was_rebound) and bool(self._key) and self.watch.has_only_grown()
        )
        if is_intact:
            return was_rebound
        define = self.variable.defines
        if self._key and not self.slots and pickled_values.key_of(self.obj, define=define) == self._key:
            self.accept()  # It pickles the same, so a library has only filled a private cache.
            return was_rebound
        if not self.watch.restore() and self.variable.key is not None:
            self.is_spoilt = self.was_spoilt = True
        return True

    def accept(self) -> None:
        """Make its present contents the ones that `undo` restores."""
        if not self.is_spoilt:
            self.watch.start(restorable=True)

    def lay_fills(self, usage: VariableUse, variables: Collection[Place]) -> None:
        """Find its slots for a task with this `usage`, and put in what the worker has kept for them."""
        place, step = self.place, self.place[-1]
        is_variable = len(place) == 2 or isinstance(self.holder, type) or step[0] == "cell"
        may_be_filled = is_variable or places.name_of(step) in usage.lazy_parts
        if self.is_empty or (may_be_filled and (self.variable.is_empty or places.is_empty(self.sent))):
            self.is_empty, self.watch = True, Watch()
            found = [Slot(place, self.holder, step, self.obj)]
        else:
            own.fills.pop(place, None)
            is_data = not issubclass(type(self.obj), type | types.ModuleType)
            inside = inner_slots(place, self.obj, usage.lazy_parts) if is_data else ()
            found = [slot for slot in inside if slot.place not in variables]
        for slot in found:
            if self.slots.setdefault(slot.place, slot) is slot:
                self.watch.ignore(slot.empty)
        for slot in self.slots.values():
            if not slot.has_changed() or slot.place not in own.fills:
                own.lay(slot)

    def is_class_definition(self) -> bool:
        name = self.place[0], ".".join(map(str, self.place[1:]))
        return issubclass(type(self.obj), type) and names.name_of(self.obj) == name


def empty(slot: Slot) -> None:
    """A container is emptied in place, since other variables may hold it too."""
    edit = own.edits.get(slot.place)
    if isinstance(slot.empty, places.CONTAINERS) and (edit is None or edit.parts):
        slot.empty.clear()
        if edit is not None:
            edit.applied_to(slot.empty)
    slot.put(slot.empty)


class View:
    """The records of one manifest, with one watch on them all.

    Args:
        added: The names that tasks have added to modules and classes. Those that this one adds go there too.
    """

    def __init__(
        self, manifest: Manifest, records: list[Record], added: dict[Place, Slot], *, is_alone: bool
    ) -> None:
        self.records, self._added = records, added
        self.is_current = True  # until any record changes
        self.undone: list[Record] = []  # by the latest `undo`
        self._lazy_parts = manifest.usage.lazy_parts
        self.live = {name: obj for record in records for name, obj in record.live.items()}
        self._scopes = {record.place[:1]: places.at(record.place[:1]) for record in records}
        self._scopes |= {record.place: record.obj for record in records if record.is_class_definition()}
        for record in records:
            record.lay_fills(manifest.usage, manifest.versions)
        self.slots = [slot for place, slot in added.items() if place[:1] in self._scopes]
        self.slots += (slot for record in records for slot in record.slots.values())
        self.large: list[Watch] = []  # on large values, which are hashed only after each call
        self.watch = watch = Watch()
        for record in records:
            # Fills and parts have just been put in. Any other difference may be another running task's doing.
            if is_alone or record.slots or record.variable.key is None:
                record.accept()
            step, variable = record.place[-1], record.variable
            is_attribute = isinstance(step, str)
            watch.entry(vars(record.holder).get if is_attribute else _reader(record.holder), step)
            is_large = variable.key is not None and variable.data is None
            is_quiet = is_large and not (record.was_spoilt or record.place in manifest.written)
            watch.include(record.watch, only_references=is_quiet)
            self.large += [record.watch] * is_quiet
        for slot in self.slots:
            watch.entry(_reader(slot.holder), slot.step)
            watch.probe(slot.size)
        for holder in self._scopes.values():
            watch.probe(vars(holder).__len__)
        self._start()

    def _start(self) -> None:
        self.notes: dict[Any, Any] = {}  # what others have derived from the variables as they are
        self._names = {prefix: set(vars(holder)) for prefix, holder in self._scopes.items()}
        self.watch.start()

    def has_overwritten(self, among: Collection[Place]) -> bool:
        """For another thread to ask, while a call is running."""
        records = () if self.watch.holds() else (each for each in self.records if each.place in among)
        return any(not (each.slots or each.is_spoilt) and each.has_changed() for each in records)

    def outlines(self) -> dict[Place, Any]:
        return {record.place: outline(record.obj) for record in self.records}

    def variables(self) -> Iterator[tuple[Place, Any]]:
        """The variables that are not empty on the driver."""
        return ((record.place, record.obj) for record in self.records if not record.is_empty)

    def undo(self) -> tuple[set[str], Filled] | None:
        """Undo what a call has written. Gives the names of those variables, and what it has filled.

        None if it wrote nothing.
        """
        self.undone = []
        if self.watch.holds() and all(watch.holds() for watch in self.large):
            return None
        filled = [(slot, slot.read()) for slot in self.slots if slot.has_changed()]
        tested = (places.name_of(slot.step) for slot, _ in filled if slot.is_tested)
        overwritten = set(tested) - self._lazy_parts
        for slot in list(self.new_slots()):
            if isinstance(slot.holder, type) and is_inherited(slot.holder, slot.place[-1], 1):
                slot.put(ABSENT)
                overwritten.add(slot.place[-1])
            else:
                self._added[slot.place] = slot
                filled.append((slot, slot.read()))
        for record in self.records:
            for slot in () if record.is_empty else record.slots.values():
                # Take the new fill out until `keep`, or `undo` would see it as a write over the variable.
                places.write(slot.holder, slot.step, slot.value)
            if record.undo():
                self.undone += [record] * (record.variable.key is not None)
                overwritten.update(map(places.name_of, record.place[1:]))
        return overwritten, filled

    def new_slots(self) -> Iterator[Slot]:
        """For the names that a call has added to a module or a class."""
        known = {*(record.place for record in self.records), *self._added}
        for prefix, holder in self._scopes.items():
            for name in vars(holder).keys() - self._names[prefix]:
                is_submodule = isinstance(vars(holder)[name], types.ModuleType)
                if not (name.startswith("__") or is_submodule or (*prefix, name) in known):
                    yield Slot((*prefix, name), holder, name, ABSENT)

    def keep(self, filled: Filled, versions: Versions, spoilt: Collection[Place]) -> None:
        """Follows `undo`, once it is known what else the call has overwritten."""
        for slot, value in filled:
            if own.keep(slot, value, versions, is_spoilt=slot.place in spoilt):
                slot.put(value)
            else:
                empty(slot)
        for record in self.records if filled else ():
            if record.slots:
                record.accept()
        self._start()


def _reader(holder: Any) -> Any:
    return functools.partial(places.read, holder)
