"""The variables of the user's own modules on a worker.

Modules travel by name, like a library, and stay loaded. So a worker brings their variables into line with
each task's manifest, and keeps `records` of them by which it undoes what a call wrote.
"""

import contextlib
import importlib
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._errors import SafeExecError, SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.reducers import live, objects
from safeexec._serialize.reducers.unsendable import LOCKS
from safeexec._state import pickled_values
from safeexec._state.module_text import source_text, sources
from safeexec._state.module_text.sources import Source
from safeexec._state.variables import places
from safeexec._state.variables.observations import ABSENT_KEY
from safeexec._state.variables.own import (
    Edit,
    Slot,
    edit_between,
    outline,
    own,
)
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Manifest, Variable
from safeexec._state.variables.records import Filled, Record, View, empty
from safeexec._state.variables.ties import Ties

_MAX_PASSES = 4


class Outdated(NamedTuple):
    """What the worker must drop because of the driver's changes."""

    definitions: bool = False
    traces: bool = False


class ModuleVariables:
    """Those of this process."""

    def __init__(self, *, forked: bool) -> None:
        """`forked` says that the modules which are loaded now came from a driver, with its changes."""
        self._importer, self._forked = sources.Importer(self._running), forked
        self._records: dict[Place, Record] = {}
        self._added: dict[Place, Slot] = {}  # the names that tasks have added to modules and classes
        self._views: dict[bytes, View] = {}
        self._traced: set[Place] = set()
        self._memoised: set[Place] = set()
        self._unimportable: set[bytes] = set()
        self._sources_key: bytes | None = None
        self._parted: bytes | None = None  # the latest manifest, if no more is shared than it says
        self._epoch = 0  # counts the times that definitions were replaced
        # The modules that a task imported, and whose top level wrote to other modules' variables.
        self._with_effects: list[str] = []
        self._has_new_effects = False
        # These are set only during `adopt`.
        self._entry: Entry | None = None
        self._changed: set[Place] = set()
        self._problems: dict[Place, str] = {}

    def in_force(self, key: bytes) -> View | None:
        view = self._views.get(key)
        return view if view is not None and view.watch.holds() else None

    def _drop_views(self) -> None:
        while self._views:
            self._views.popitem()[1].is_current = False

    def adopt(self, key: bytes, entry: Entry, *, is_alone: bool) -> tuple[View, Outdated]:
        """Put a manifest in force. `is_alone` says that no other task is running."""
        wanted: Manifest = entry.value()
        epoch, self._entry, self._problems = self._epoch, entry, {}
        keys = {key for each in wanted.variables for key in each.live if key.startswith(live.GENERATOR)}
        held = {key: each.live[key] for each in self._records.values() for key in keys & each.live.keys()}
        # Variables that share a generator on the driver must do so here.
        supply = live.supplier.get(held.__getitem__)
        try:
            if is_alone:
                self._review(wanted)
            with live.supplied_by(lambda key: held[key] if key in held else supply(key)):
                self._update(wanted, entry)
                self._share(key, wanted)
            if len(self._views) > 1024:
                self._drop_views()
            if key in self._views:
                self._views[key].is_current = False
            view = self._views[key] = View(wanted, self._records_of(wanted), self._added, is_alone=is_alone)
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

    def _spoil(self, records: Iterable[Record]) -> None:
        for record in records:
            record.is_spoilt = True
            self._drop_views()

    def _records_of(self, manifest: Manifest) -> list[Record]:
        return [self._records[each.place] for each in manifest.variables if each.place in self._records]

    def empty(self, expired: Collection[Place]) -> None:
        """Take out the fills at these places."""
        for place in self._added.keys() & expired:
            empty(self._added[place])
        for record in self._records.values():
            for place in record.slots.keys() & expired:
                empty(record.slots[place])
                record.accept()
        self._drop_views()
        self._forget_imports()

    def clear_caches(self) -> None:
        for record in self._records.values():
            if cache := objects.cache_in(record.obj):
                cache.cache_clear()

    def settle(self, view: View, filled: Filled, *, has_overwritten: bool) -> None:
        """Follows `view.undo` and `view.keep`."""
        spoilt = {id(record.sent) for record in view.records if record.is_spoilt}
        if spoilt:
            self._spoil(record for record in self._records.values() if id(record.sent) in spoilt)
        if any(slot.place in self._added for slot, _ in filled):
            self._drop_views()
        if self._has_new_effects and has_overwritten:
            self._forget_imports()
        self._has_new_effects = False

    def _forget_imports(self) -> None:
        """Unload the modules whose writes to others, such as to a registry, have just been undone."""
        while self._with_effects:
            name = self._with_effects.pop()
            module, (parent, _, last) = sys.modules.pop(name, None), name.rpartition(".")
            self._importer.ran.pop(name, None)
            if module is not None and places.at((parent, last)) is module:
                places.write(sys.modules[parent], last, ABSENT)

    def keep_as_initialized(self, view: View, before: Mapping[Place, Any]) -> None:
        for record in view.records:
            place = record.variable.place
            if record.variable.key is None:  # Its parts are variables of their own.
                edit = None if places.at(place) is record.obj else Edit(before[place], places.at(place))
            else:
                edit = edit_between(before[place], places.at(place), place)
            if edit:
                own.edits[place], edit.is_in_place = edit, places.at(place) is record.sent
            if edit or record.variable.key is None:
                self._record(record.variable, record.sent, places.at(place), record.live)
        self._drop_views()

    def _review(self, wanted: Manifest) -> None:
        """Deal with what has been written since the last task that could reach it."""
        for record in self._records_of(wanted):
            if not record.is_spoilt and record.has_changed() and not self._was_set_from_outside(record):
                record.undo()

    def _was_set_from_outside(self, record: Record) -> bool:
        """`Client.run` and plugins are the initializers of dask, and may come at any time."""
        variable, place = record.variable, record.place
        if "distributed" not in sys.modules or not variable.data or variable.live or variable.defines:
            return False
        is_rebound = record.is_rebound() or any(slot.is_rebound() for slot in record.slots.values())
        if own.fills and not is_rebound:  # A task may have filled it through another variable.
            return False
        mine, sent = places.at(place), pickled_values.load(variable.data)
        if edit := edit_between(outline(sent), mine, place):
            own.edits[place] = edit
            own.fills.pop(place, None)
            self._changed.add(place)
            self._record(variable, sent, mine, {})
        return edit is not None

    def _update(self, wanted: Manifest, entry: Entry) -> None:
        if wanted.sources and (wanted.sources != self._sources_key or self._importer not in sys.meta_path):
            self._sources_key = None
            given, known = entry.needs[wanted.sources].value(), self._importer.sources
            if any(known.get(source.name, source).edition != source.edition for source in given):
                self._drop_views()
            for source in self._importer.outdated(given):
                self._run_again(source)
            self._sources_key = wanted.sources
        for module in dict.fromkeys(each.place[0] for each in wanted.variables):
            self._import(module)
        self._set_all(wanted.variables)

    def _share(self, key: bytes, wanted: Manifest) -> None:
        """Have the variables share exactly what they do on the driver."""
        ties = Ties(wanted, self._records, self._problems)
        ties.make()
        if self._parted != key and (excess := ties.in_excess()):
            for place in excess:
                variable = self._records[place].variable
                try:
                    sent, held = self._load_copy(variable)
                except Exception as error:
                    self._problems[place] = f"there it is a copy ({type(error).__name__}: {error})"
                    continue
                own.fills.pop(place, None)  # It may be the object that was shared.
                ties.rebind(self._record(variable, sent, sent, held), sent)
            ties.make()
        self._parted = key
        if ties.finish():
            self._drop_views()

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
        self._drop_views()
        self._importer.run_again(source)

    @contextlib.contextmanager
    def _running(self, source: Source) -> Iterator[None]:
        """Goes around the top level of each module."""
        entry, self._parted = self._entry, None
        intact = [] if entry else [each for each in list(self._records.values()) if not each.has_changed()]
        yield
        if entry and source.edited:  # before another module imports names from it
            mine = (each for each in entry.value().variables if each.place[0] == source.name)
            self._set_all(mine, final=False)
        if any(record.has_changed() for record in intact):
            self._with_effects.append(source.name)
            self._has_new_effects = True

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
        place, holder = variable.place, places.at(variable.place[:-1])
        mine, record = places.at(place), self._records.get(place)
        if holder is ABSENT:
            return
        if record and self._is_up_to_date(record, variable, holder):
            record.variable = variable  # The driver may have put an equal object there.
            return
        is_reload = record is not None and record.is_spoilt
        if record is not None and record.variable.version != variable.version:
            self._changed.add(place)
        self._added.pop(place, None)
        sent, held = mine, dict[bytes, Any]()
        if variable.key is None:
            sent = self._unsendable(variable, mine)
        elif is_reload or (record and place in own.edits) or not _is_equal(variable, mine):
            sent, held = self._load(variable)
            if record is None and place not in own.edits and place not in own.fills:
                self._find_earlier_edit(variable, sent, mine)
            if not variable.live and not is_reload and _pickle_alike(sent, mine, variable):
                sent = mine
            elif variable.defines and mine is not ABSENT and sent is not mine:
                self._epoch += 1
            elif sent is mine and places.shape_of(mine) != variable.shape and not variable.defines:
                self._problems[place] = "the class has other bases, fields or members"
        obj = own.edits[place].applied_to(sent) if place in own.edits else sent
        if obj is not mine:
            places.write(holder, place[-1], obj)
            if not is_reload:
                self._changed.add(place)
        self._record(variable, sent, obj, held).was_spoilt = bool(record and record.was_spoilt)

    def _is_up_to_date(self, record: Record, variable: Variable, holder: Any) -> bool:
        names_old_code = variable.linked and record.epoch != self._epoch
        is_same = record.variable.version == variable.version and record.holder is holder
        return is_same and not record.is_spoilt and not names_old_code

    def _record(self, variable: Variable, sent: Any, obj: Any, held: dict[bytes, Any]) -> Record:
        record = self._records[variable.place] = Record(variable, sent, obj, self._epoch, held)
        self._drop_views()
        return record

    def _load(self, variable: Variable) -> tuple[Any, dict[bytes, Any]]:
        if variable.key == ABSENT_KEY:
            return ABSENT, {}
        for record in self._records.values():  # Variables that share an object on the driver do so here.
            is_alias = record.variable.address == variable.address and record.variable.key == variable.key
            if (
                is_alias
                and record.place != variable.place
                and record.epoch == self._epoch
                and not record.is_spoilt
            ):
                return record.sent, record.live
        return self._load_copy(variable)

    def _load_copy(self, variable: Variable) -> tuple[Any, dict[bytes, Any]]:
        entry: Any = self._entry
        obj = pickled_values.load(variable.data or entry.needs[variable.key].data)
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
                if edit := edit_between(before, mine, variable.place):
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


def _is_equal(variable: Variable, mine: Any) -> bool:
    if places.shape_of(mine) != variable.shape or variable.live:
        return False
    if mine is ABSENT or (variable.defines and isinstance(mine, type)):
        return True  # A class's attributes are set one by one.
    return pickled_values.key_of(mine, define=variable.defines) == variable.key


def _is_librarys(obj: object) -> bool:
    is_module = isinstance(obj, types.ModuleType)
    return names.is_library(getattr(obj, "__name__" if is_module else "__module__", None))


def _pickle_alike(theirs: Any, mine: Any, variable: Variable) -> bool:
    """Compares in this process, since a set may pickle in another order on the driver."""
    if type(theirs) is not type(mine) or mine is ABSENT or isinstance(mine, type):
        return False
    return pickled_values.key_of(theirs) == pickled_values.key_of(mine, define=variable.defines)
