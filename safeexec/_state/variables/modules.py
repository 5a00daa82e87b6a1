"""The variables of the user's own modules on a worker.

Modules travel by name, like a library, and stay loaded. So a worker brings their variables into line with a
task's manifest, and after each call undoes what the call wrote.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from safeexec._errors import SafeExecError, SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.reducers import live, objects
from safeexec._serialize.reducers.unsendable import LOCKS
from safeexec._state import source_text, sources, values
from safeexec._state.sources import Source
from safeexec._state.values import Value
from safeexec._state.variables import places
from safeexec._state.variables.observations import ABSENT_KEY
from safeexec._state.variables.own import (
    Edit,
    Slot,
    Versions,
    edit_between,
    inner_slots,
    is_inherited,
    outline,
    own,
)
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Manifest, Variable
from safeexec._state.variables.usage import Usage

_MAX_PASSES = 4


@dataclasses.dataclass(slots=True, eq=False)
class _Record:
    """One variable as each task must find it."""

    variable: Variable
    holder: Any
    sent: Any  # the driver's value
    obj: Any  # the same, with what an initializer set
    epoch: int
    live: dict[bytes, Any]
    watch: Watch = dataclasses.field(default_factory=Watch)  # on what `obj` holds
    slots: dict[Place, Slot] = dataclasses.field(default_factory=dict)
    key: bytes | None = None  # of its pickle, if not every change inside it counts
    is_empty: bool = False
    is_spoilt: bool = False  # whether it must be loaded again
    was_spoilt: bool = False


class View(NamedTuple):
    """The records of one manifest, with one watch on them all."""

    key: bytes
    records: list[_Record]
    slots: list[Slot]
    scopes: dict[Place, Any]  # the modules and classes, in which a task may set new names
    watch: Watch
    costly: list[Watch]  # on large values that the task is not seen to change
    live: dict[bytes, Any]

    def outlines(self) -> dict[Place, Any]:
        return {each.variable.place: outline(each.obj) for each in self.records}

    def has_a_container_in(self, wanted: Collection[str]) -> bool:
        found = (each for each in self.records if each.variable.place[-1] in wanted)
        return any(isinstance(each.obj, places.CONTAINERS) and not each.is_empty for each in found)


class Outdated(NamedTuple):
    """What no longer holds after the driver's changes."""

    definitions: bool = False
    traces: bool = False


class ModuleVariables:
    """Those of this process."""

    def __init__(self, *, forked: bool) -> None:
        """`forked` says that the modules which are loaded now came from a driver, with its changes."""
        self._importer, self._forked = sources.Importer(self._on_run), forked
        self._records: dict[Place, _Record] = {}
        self._added: dict[Place, Slot] = {}  # the names that tasks have added to modules and classes
        self._names: dict[Place, set[str]] = {}  # all the names there
        self._views: dict[bytes, View] = {}
        self._traced: set[Place] = set()
        self._memoised: set[Place] = set()
        self._unimportable: set[bytes] = set()
        self._sources_key: bytes | None = None
        self._epoch = 0  # counts the times that definitions were replaced
        # These serve one update.
        self._entry: Entry | None = None
        self._changed: set[Place] = set()
        self._problems: dict[Place, str] = {}

    def in_force(self, key: bytes) -> View | None:
        view = self._views.get(key)
        return view if view is not None and view.watch.holds() else None

    def is_current(self, view: View) -> bool:
        return self._views.get(view.key) is view

    def adopt(self, key: bytes, entry: Entry, *, is_alone: bool) -> tuple[View, Outdated]:
        """Put a manifest in force. `is_alone` says that no other task is running."""
        wanted: Manifest = entry.value()
        epoch, self._entry, self._problems = self._epoch, entry, {}
        keys = {key for each in wanted.variables for key in each.live if key.startswith(live.GENERATOR)}
        held = {key: each.live[key] for each in self._records.values() for key in keys & each.live.keys()}
        supply = live.supplier()  # Variables that share a generator on the driver must do so here.
        try:
            if is_alone:
                self._review(wanted)
            with live.supplied_by(lambda key: held[key] if key in held else supply(key)):
                self._update(wanted, entry)
            if len(self._views) > 1024:
                self._views.clear()
            view = self._views[key] = self._view(key, wanted)
        finally:
            self._entry, changed, self._changed = None, self._changed, set()
        if not changed.isdisjoint(self._memoised):
            self.clear_caches()
        outdated = Outdated(self._epoch != epoch, not changed.isdisjoint(self._traced))
        self._traced = {*wanted.traced, *(() if outdated.traces else self._traced)}
        self._memoised |= wanted.memoised
        for place, problem in self._problems.items():
            warnings.warn(
                f"On a worker, {places.label(place)} is not as it is on the driver: {problem}. Set it in "
                f"the pool's initializer, or name it in {place[0]}.{sources.SWITCH} to accept this.",
                SafeExecWarning,
                stacklevel=1,
            )
        return view, outdated

    def reload(self, holds: Callable[[Collection[bytes]], bool]) -> None:
        """Have the variables that hold such live objects loaded again before their next use."""
        self._spoil(each for each in self._records.values() if holds(each.live))

    def _spoil(self, records: Iterable[_Record]) -> None:
        for record in records:
            record.is_spoilt = True
            self._views.clear()

    def empty(self, expired: Collection[Place]) -> None:
        """Take out the fills at these places."""
        for record in (None, *self._records.values()):
            slots = self._added if record is None else record.slots
            for slot in (slots[place] for place in expired if place in slots):
                self._empty(slot)
                self._views.clear()
                if record is not None:
                    record.watch.start(restorable=True)

    def _empty(self, slot: Slot) -> None:
        if isinstance(slot.empty, places.CONTAINERS) and not (
            slot.place in own.edits and not own.edits[slot.place].parts
        ):
            slot.empty.clear()
            if slot.place in own.edits:
                own.edits[slot.place].applied_to(slot.empty)
        slot.put(slot.empty)

    def clear_caches(self) -> None:
        for record in self._records.values():
            if type(record.obj) is objects.MEMOISED_TYPE:
                record.obj.cache_clear()

    def undo(self, view: View, *, is_last: bool) -> tuple[set[str], list[tuple[Slot, Any]]] | None:
        """Undo what a call has written. Gives the names of the variables, and the slots that it filled.

        None if it wrote nothing. Large values are read only after the last call of a batch.
        """
        if view.watch.holds() and not (is_last and not all(each.holds() for each in view.costly)):
            return None
        filled = [(slot, slot.read()) for slot in view.slots if slot.has_changed()]
        overwritten = set()
        for prefix, holder in view.scopes.items():
            for name in self._new_names(prefix, holder):
                value = vars(holder)[name]
                if isinstance(holder, type) and is_inherited(holder, name, 1):
                    places.write(holder, name, ABSENT)
                    overwritten.add(name)
                else:
                    slot = self._added[*prefix, name] = Slot((*prefix, name), holder, name, ABSENT)
                    filled.append((slot, value))
        for record in view.records:
            for slot in record.slots.values():
                if not record.is_empty:  # so that a fill does not count as a change of the whole
                    places.write(slot.holder, slot.step, slot.value)
            if self._undo(record):
                overwritten.update(map(places.name_of, record.variable.place[1:]))
        return overwritten, filled

    def keep_fills(
        self,
        view: View,
        filled: list[tuple[Slot, Any]],
        versions: Versions,
        overwritten: set[str],
        usage: Usage,
    ) -> None:
        for slot, value in filled:
            if own.keep(slot, value, versions, overwritten, usage):
                slot.put(value)
            else:
                self._empty(slot)
        for record in view.records if filled else ():
            if record.slots and not record.is_spoilt:
                record.watch.start(restorable=True)
        if any(slot.place in self._added for slot, _ in filled):
            self._views.clear()
        self._note_names(view.scopes)
        view.watch.start()

    def _undo(self, record: _Record) -> bool:
        """False if there was nothing to undo."""
        place = record.variable.place
        is_rebound = not record.is_empty and read(place) is not record.obj and read(place[:-1]) is not ABSENT
        if is_rebound:
            _write(place, record.obj)
        if record.is_spoilt or record.watch.holds():
            return is_rebound
        if (
            record.key
            and not record.slots
            and values.key_of(record.obj, define=record.variable.defines) == record.key
        ):
            record.watch.start(restorable=True)  # A library's object has only filled a cache of its own.
            return is_rebound
        if not record.watch.restore() and record.variable.key is not None:
            record.was_spoilt = True
            self._spoil(each for each in self._records.values() if each.sent is record.sent)
        return True

    def _new_names(self, prefix: Place, holder: Any) -> list[str]:
        found = vars(holder).keys() - self._names[prefix]
        return [
            n
            for n in found
            if not n.startswith("__")
            and not isinstance(vars(holder)[n], types.ModuleType)
            and (*prefix, n) not in self._records
            and (*prefix, n) not in self._added
        ]

    def _note_names(self, scopes: Mapping[Place, Any]) -> None:
        self._names.update((prefix, set(vars(holder))) for prefix, holder in scopes.items())

    def keep_as_initialized(self, view: View, before: dict[Place, Any]) -> None:
        for record in view.records:
            place = record.variable.place
            if record.variable.key is None:  # Its parts are variables of their own.
                edit = None if read(place) is record.obj else Edit(before[place], read(place))
            else:
                edit = edit_between(before[place], read(place), lambda *_: True, place)
            if edit:
                own.edits[place] = edit
            if edit or record.variable.key is None:
                self._record(record.variable, record.sent, read(place), record.live)
        self._views.clear()

    def _review(self, wanted: Manifest) -> None:
        """Deal with what has been written since the last task that could reach it."""
        for record in filter(None, map(self._records.get, (each.place for each in wanted.variables))):
            variable = record.variable
            is_rebound = read(variable.place) is not record.obj and not record.is_empty
            is_set = any(slot.has_changed() for slot in record.slots.values())
            if record.is_spoilt or not (is_rebound or is_set or not record.watch.holds()):
                continue
            # `Client.run` and plugins are the initializers of dask, and may come at any time.
            if "distributed" in sys.modules and variable.data and not variable.live and not variable.defines:
                mine, sent = read(variable.place), values.load(variable.data)
                if edit := edit_between(outline(sent), mine, lambda *_: True, variable.place):
                    own.edits[variable.place] = edit
                    own.fills.pop(variable.place, None)
                    self._changed.add(variable.place)
                    self._record(variable, sent, mine, {})
                    continue
            self._undo(record)

    def _update(self, wanted: Manifest, entry: Entry) -> None:
        if wanted.sources and (wanted.sources != self._sources_key or self._importer not in sys.meta_path):
            self._sources_key = None
            given, known = entry.needs[wanted.sources].value(), self._importer.sources
            if any(known.get(source.name, source).edition != source.edition for source in given):
                self._views.clear()
            for source in self._importer.outdated(given):
                self._run_again(source)
            self._sources_key = wanted.sources
        for module in dict.fromkeys(each.place[0] for each in wanted.variables):
            self._import(module)
        self._set_all(wanted.variables)

    def _view(self, key: bytes, wanted: Manifest) -> View:
        usage, watch, costly = wanted.usage, Watch(), []
        records = list(filter(None, map(self._records.get, (each.place for each in wanted.variables))))
        scopes = {(each.variable.place[0],): read(each.variable.place[:1]) for each in records}
        slots = [slot for place, slot in self._added.items() if place[:1] in scopes]
        for record in records:
            place, holder = record.variable.place, read(record.variable.place[:-1])
            if isinstance(record.obj, type) and names.name_of(record.obj) == (
                place[0],
                ".".join(map(str, place[1:])),
            ):
                scopes[place] = record.obj
            self._find_slots(record, holder, usage)
            slots += record.slots.values()
            watch.entry(
                vars(holder).get if isinstance(place[-1], str) else functools.partial(places.read, holder),
                place[-1],
            )
            is_at_risk = record.was_spoilt or place in wanted.written
            if record.variable.key and record.variable.data is None and not is_at_risk:
                costly.append(record.watch)
                watch.include(record.watch, only_references=True)
            else:
                watch.include(record.watch)
        for record in records:
            if not record.is_spoilt:
                record.watch.start(restorable=True)
        for slot in slots:
            watch.entry(functools.partial(places.read, slot.holder), slot.step)
            watch.probe(slot.size)
        for holder in scopes.values():
            watch.probe(vars(holder).__len__)
        self._note_names(scopes)
        held = {name: obj for each in records for name, obj in each.live.items()}
        return View(key, records, slots, scopes, watch.start(), costly, held)

    def _find_slots(self, record: _Record, holder: Any, usage: Usage) -> None:
        place = record.variable.place
        is_variable = len(place) == 2 or isinstance(holder, type) or place[-1][0] == "cell"
        if record.is_empty or (
            (record.variable.is_empty or places.is_empty(record.sent))
            and (is_variable or places.name_of(place[-1]) in usage.lazy_parts)
        ):
            record.is_empty, record.watch = True, Watch()
            found: Iterable[Slot] = [Slot(place, holder, place[-1], record.obj)]
        else:
            own.fills.pop(place, None)
            is_data = not isinstance(record.obj, type | types.ModuleType)
            found = inner_slots(place, record.obj, usage.lazy_parts) if is_data else ()
        for slot in found:
            is_a_part = slot.place != place and slot.place in self._records
            if slot.place not in record.slots and not is_a_part:
                record.slots[slot.place] = slot
                record.watch.ignore(slot.empty)
        for slot in record.slots.values():
            if not slot.has_changed() or slot.place not in own.fills:
                own.lay(slot)

    def _import(self, module: str) -> None:
        edition = self._importer.sources[module].edition
        if edition not in self._unimportable:
            try:
                importlib.import_module(module)
            except Exception:  # If the task does need it, then its own import will say why.
                self._unimportable.add(edition)

    def _run_again(self, source: Source) -> None:
        mine = [place for place in self._records if place[0] == source.name]
        for place in mine:
            del self._records[place]
        self._changed.update(mine)
        self._epoch += 1
        self._views.clear()
        self._importer.run_again(source)

    def _on_run(self, source: Source) -> None:
        if source.edited and (entry := self._entry):  # before another module imports names from it
            mine = (each for each in entry.value().variables if each.place[0] == source.name)
            self._set_all(mine, final=False)

    def _set_all(self, variables: Iterable[Variable], *, final: bool = True) -> None:
        """A value may name a definition that is set after it, and is then looked at again."""
        ordered = sorted(variables, key=lambda each: (len(each.place), not each.defines, each.shape))
        for attempts_left in reversed(range(_MAX_PASSES)):
            epoch, failed = self._epoch, False
            for variable in ordered:
                try:
                    self._set(variable)
                except Exception as error:
                    if isinstance(error, SafeExecError) and variable.live:  # A mapped file is missing.
                        raise
                    failed = True
                    if final and not attempts_left:
                        self._problems[variable.place] = f"{type(error).__name__}: {error}"
            if self._epoch == epoch and not failed:
                return

    def _set(self, variable: Variable) -> None:
        place = variable.place
        if read(place[:-1]) is ABSENT:
            return
        mine, record = read(place), self._records.get(place)
        is_same = record is not None and record.variable.version == variable.version
        if (
            record
            and is_same
            and not record.is_spoilt
            and (not variable.linked or record.epoch == self._epoch)
            and read(place[:-1]) is record.holder
        ):
            return
        if record is not None and not is_same:
            self._changed.add(place)
        self._added.pop(place, None)
        sent, held = mine, dict[bytes, Any]()
        if variable.key is None:
            sent = self._unsendable(variable, mine)
        elif (record and (record.is_spoilt or place in own.edits)) or not self._is_equal(variable, mine):
            sent, held = self._load(variable)
            if record is None and place not in own.edits and place not in own.fills:
                self._find_earlier_edit(variable, sent, mine)
            if (
                not variable.live
                and not (record and record.is_spoilt)
                and _pickle_alike(sent, mine, variable)
            ):
                sent = mine
            elif variable.defines and mine is not ABSENT and sent is not mine:
                self._epoch += 1
            elif sent is mine and places.shape_of(mine) != variable.shape and not variable.defines:
                self._problems[place] = "the class has other bases, fields or members"
        obj = own.edits[place].applied_to(sent) if place in own.edits else sent
        if obj is not mine:
            _write(place, obj)
            if not (record and record.is_spoilt):
                self._changed.add(place)
        self._record(variable, sent, obj, held).was_spoilt = bool(record and record.was_spoilt)

    def _record(self, variable: Variable, sent: Any, obj: Any, held: dict[bytes, Any]) -> _Record:
        record = self._records[variable.place] = _Record(
            variable, read(variable.place[:-1]), sent, obj, self._epoch, held
        )
        edit = own.edits.get(variable.place)
        if edit and edit.value is obj:
            record.watch.include(edit.watch or Watch())
        elif variable.key is None:
            table = (
                obj
                if type(obj) in (dict, list)
                else getattr(obj, "__dict__", None)
                if places.is_record(obj)
                else None
            )
            if table is not None:
                record.watch.contents(table)
        elif (
            not isinstance(obj, type)
            and not places.is_empty(obj)
            and type(obj) not in (int, float, bool, str)
        ):
            value = Value(obj, define=variable.defines, follow_names=False)
            record.watch, record.key = value.watch, value.key if value.has_library_objects else None
        elif isinstance(obj, places.CONTAINERS):
            record.watch.contents(obj)
        record.watch.start(restorable=True)
        self._views.clear()
        return record

    def _is_equal(self, variable: Variable, mine: Any) -> bool:
        if places.shape_of(mine) != variable.shape or variable.live:
            return False
        if mine is ABSENT or (
            variable.defines and isinstance(mine, type)
        ):  # Its attributes are set one by one.
            return True
        return values.key_of(mine, define=variable.defines) == variable.key

    def _load(self, variable: Variable) -> tuple[Any, dict[bytes, Any]]:
        if variable.key == ABSENT_KEY:
            return ABSENT, {}
        for record in self._records.values():  # Variables that share an object on the driver do so here.
            other = record.variable
            is_alias = (other.address, other.key) == (
                variable.address,
                variable.key,
            ) and other.place != variable.place
            if is_alias and record.epoch == self._epoch and not record.is_spoilt:
                return record.sent, record.live
        entry: Any = self._entry
        obj = values.load(variable.data or entry.needs[variable.key].data)
        return obj, {key: live.fetch(key) for key in variable.live}

    def _find_earlier_edit(self, variable: Variable, theirs: Any, mine: Any) -> None:
        """A module that was imported before the first task may have been set up by what safeexec cannot see.

        If the driver has the variable as the module's text makes it, then the difference is the worker's.
        """
        module, *path = variable.place
        importer = self._importer
        if self._forked or module not in importer.found_loaded or variable.changed or variable.defines:
            return
        expression = source_text.initial_value(importer.sources[module].text, path)
        if expression is None or mine is ABSENT or theirs is ABSENT:
            return
        scope = vars(sys.modules[module])
        is_derived = not all(
            _is_librarys(scope[n]) for n in scope.keys() & bytecode.facts(expression).globals
        )
        if places.is_empty(theirs) or not (is_derived or module in importer.assumed):
            with contextlib.suppress(Exception):
                before = outline(eval(expression, scope))
                if edit := edit_between(before, mine, lambda *_: True, variable.place):
                    own.edits[variable.place] = edit

    def _unsendable(self, variable: Variable, mine: Any) -> Any:
        """The worker keeps its own, and makes a lock if it lacks one."""
        manifest: Manifest = self._entry.value()  # type: ignore[union-attr]
        is_expected = variable.changed or variable.place[-1] in manifest.usage.assigned
        if places.shape_of(mine) == variable.shape or is_expected:
            return mine  # The driver has warned, or the task makes it when it needs it.
        if variable.shape in LOCKS:
            return LOCKS[variable.shape]()
        self._problems[variable.place] = f"there it is a {variable.shape}, which cannot be sent"
        return mine


def read(place: Place) -> Any:
    return functools.reduce(places.read, place[1:], sys.modules.get(place[0], ABSENT))


def _write(place: Place, obj: Any) -> None:
    places.write(read(place[:-1]), place[-1], obj)


def _is_librarys(obj: object) -> bool:
    is_module = isinstance(obj, types.ModuleType)
    return names.is_library(getattr(obj, "__name__" if is_module else "__module__", None))


def _pickle_alike(theirs: Any, mine: Any, variable: Variable) -> bool:
    """Keys from two processes can differ by the order of a set."""
    if type(theirs) is not type(mine) or mine is ABSENT or isinstance(mine, type):
        return False
    return values.key_of(theirs) == values.key_of(mine, define=variable.defines)
