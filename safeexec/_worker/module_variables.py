"""Bringing the variables of the user's modules into line with the driver's.

What the driver changed is set. What only this worker set stays. The first time that a variable differs, the
expression that initialises it tells which of the two has happened.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.loading import blob_cache
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.pickling import kinds
from safeexec._serialize.reducers import objects
from safeexec._state import values
from safeexec._state.modules import bytecode, manifest, sources, text
from safeexec._state.modules.manifest import Manifest, Place, Source, Variable
from safeexec._state.modules.variables import LOCKS
from safeexec._state.values import ABSENT
from safeexec._worker import keeping
from safeexec._worker.module_sources import Importer

_MAX_PASSES = 4


@dataclasses.dataclass(slots=True)
class _Record:
    """The driver's variable as it was last dealt with, and the object that stood here afterwards."""

    variable: Variable
    obj: Any
    epoch: int
    was_set: bool = False
    is_own: bool = False  # whether an initializer set it

    @property
    def is_enforced(self) -> bool:
        """Whether it is put back when a task has rebound it. None is left for tasks to load into."""
        return self.was_set and self.obj is not None


class OwnModules:
    def __init__(self, *, forked: bool) -> None:
        """`forked` says that the modules which are loaded now came from a driver, with its changes."""
        self._importer = Importer(self._on_run)
        self._inherited = set(sys.modules) if forked else set()
        self._records: dict[Place, _Record] = {}
        self._as_run: dict[Place, Any] = {}  # what running each module here made
        self._traced: set[Place] = set()
        self._memoised: set[Place] = set()
        self._unimportable: set[bytes] = set()
        self._sources_key = b""
        self._epoch = 0  # counts the times that definitions were replaced
        # For each manifest in force, the variables to put back if a task rebinds them.
        self._in_force: dict[bytes, list[_Record]] = {}
        # These serve one update.
        self._entry: Entry | None = None
        self._just_run: set[str] = set()
        self._changed: set[Place] = set()
        self._problems: dict[Place, str] = {}

    def is_in_force(self, key: bytes) -> bool:
        records = self._in_force.get(key)
        return records is not None and all(_read(each.variable.place) is each.obj for each in records)

    def adopt(self, key: bytes, entry: Entry) -> bool:
        """Put a manifest in force. True if functions or classes were replaced."""
        wanted: Manifest = entry.value()
        epoch, self._entry = self._epoch, entry
        self._just_run, self._problems = set(), {}
        try:
            self._update(wanted, entry)
        finally:
            self._entry = None
            self._invalidate(replaced=self._epoch != epoch)
        self._traced |= wanted.traced
        self._memoised |= wanted.memoised
        if len(self._in_force) > 1024:
            self._in_force.clear()
        records = (self._records.get(each.place) for each in wanted.variables if not each.assigned)
        self._in_force[key] = [each for each in records if each and each.is_enforced]
        for place, problem in self._problems.items():
            warnings.warn(
                f"On a worker, {manifest.label(place)} is not as it is on the driver: {problem}. Set it in "
                f"the pool's initializer, or name it in {place[0]}.{sources.SWITCH} to accept this.",
                SafeExecWarning,
                stacklevel=1,
            )
        return self._epoch != epoch

    def keep_changes(self) -> None:
        """What an initializer has just set outlasts a reload."""
        for record in self._records.values():
            obj, variable = _read(record.variable.place), record.variable
            if obj is not record.obj or (not variable.linked and values.key_of(obj) != variable.key):
                record.obj, record.is_own, record.was_set = obj, True, False
        self._in_force.clear()

    def _update(self, wanted: Manifest, entry: Entry) -> None:
        if wanted.sources != self._sources_key or self._importer not in sys.meta_path:
            self._sources_key = b""
            given, known = entry.needs[wanted.sources].value(), self._importer.sources
            if any(known.get(source.name, source).edition != source.edition for source in given):
                self._in_force.clear()
            for source in self._importer.outdated(given):
                self._run_again(source)
            self._sources_key = wanted.sources
        for module in dict.fromkeys(each.place[0] for each in wanted.variables):
            self._import(module)
        self._set_all(wanted.variables)

    def _import(self, module: str) -> None:
        edition = self._importer.sources[module].edition
        if edition not in self._unimportable:
            try:
                importlib.import_module(module)
            except Exception:  # If the task does need it, then its own import will say why.
                self._unimportable.add(edition)

    def _run_again(self, source: Source) -> None:
        mine = [place for place in self._records if place[0] == source.name]
        kept = [record for place in mine if (record := self._records.pop(place)).is_own]
        self._changed.update(mine)
        self._epoch += 1
        self._in_force.clear()
        try:
            self._importer.run_again(source)
        finally:
            for record in kept:
                with contextlib.suppress(Exception):  # What held it has gone.
                    _write(record.variable.place, record.obj)
                    self._records[record.variable.place] = record

    def _on_run(self, source: Source) -> None:
        self._just_run.add(source.name)
        self._as_run.update(_variables_of(source.name))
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
                    failed = True
                    if final and not attempts_left:
                        self._problems[variable.place] = f"{type(error).__name__}: {error}"
            if self._epoch == epoch and not failed:
                return

    def _set(self, variable: Variable) -> None:
        place = variable.place
        if _read(place[:-1]) is ABSENT:
            return
        own, record = _read(place), self._records.get(place)
        same_as_before = record is not None and record.variable.version == variable.version
        if (
            record
            and same_as_before
            and (not variable.linked or record.epoch == self._epoch or record.is_own)
        ):
            if own is not record.obj and record.is_enforced and not variable.assigned:
                self._replace(place, record.obj)
            return
        if record is not None and not same_as_before:
            self._changed.add(place)
            self._in_force.clear()
        fresh = _Record(variable, own, self._epoch, was_set=record is not None and not same_as_before)
        if variable.key is None:
            self._compare_unsendable(variable, own)
        elif not self._is_equal(variable, own):
            theirs = self._load(variable)
            if record is None and not variable.changed and self._is_untouched(variable, theirs, own):
                fresh.is_own = True
            elif theirs is not own and not _pickle_alike(theirs, own, variable):
                fresh.obj, fresh.was_set = theirs, True
                self._replace(place, theirs)
                if variable.defines and own is not ABSENT:
                    self._epoch += 1
                fresh.epoch = self._epoch
            elif manifest.shape_of(own) != variable.shape and not variable.defines:
                self._problems[place] = "the class has other bases, fields or members"
        self._records[place] = fresh

    def _replace(self, place: Place, obj: Any) -> None:
        _write(place, obj)
        self._changed.add(place)

    def _is_equal(self, variable: Variable, own: Any) -> bool:
        if manifest.shape_of(own) != variable.shape:
            return False
        if own is ABSENT or (
            variable.defines and isinstance(own, type)
        ):  # Its attributes are set one by one.
            return True
        return values.key_of(own, define=variable.defines) == variable.key

    def _load(self, variable: Variable) -> Any:
        if variable.key == manifest.ABSENT_KEY:
            return ABSENT
        for record in self._records.values():  # Variables that share an object on the driver do so here.
            other = record.variable
            is_alias = (other.address, other.key) == (variable.address, variable.key)
            if is_alias and record.epoch == self._epoch and not record.is_own:
                return record.obj
        entry: Any = self._entry
        return values.load(variable.data or entry.needs[variable.key].data)

    def _is_untouched(self, variable: Variable, theirs: Any, own: Any) -> bool:
        """Whether the driver has the variable as its module made it, so that the worker changed it."""
        module, *path = variable.place
        if own is ABSENT or theirs is ABSENT or variable.defines:
            return False
        expression = text.initial_value(self._importer.sources[module].text, path)
        initial = functools.partial(_evaluate, expression, vars(sys.modules[module]))
        if values.is_generator(theirs):  # One without a seed is meant to differ between processes.
            return values.is_generator(own) and initial() != initial()
        if module in self._just_run or (expression and self._may_be_stale(variable.place, own, expression)):
            return False
        is_empty = theirs is None or (type(theirs) in (dict, list, set, tuple) and not theirs)
        if expression is None:
            return is_empty and (len(path) > 1 or self._module_assigns(module, path[-1]))
        is_uncertain = module in self._importer.assumed or module in self._inherited
        if is_uncertain and not is_empty and not self._module_assigns(module, path[-1]):
            return False
        return initial() == values.key_of(theirs)

    def _may_be_stale(self, place: Place, own: Any, expression: types.CodeType) -> bool:
        """Whether `own` may be just what `expression` gave before other variables changed."""
        usage, scope = bytecode.usage(expression), vars(sys.modules[place[0]])
        if place in self._as_run:
            is_derived = not all(_is_librarys(scope[name]) for name in scope.keys() & usage.globals)
            return own is self._as_run[place] and (is_derived or type(own) in kinds.ATOMS)
        return any(each.was_set and other[-1] in usage.names for other, each in self._records.items())

    def _module_assigns(self, module: str, name: str) -> bool:
        return name in bytecode.usage(text.compiled(self._importer.sources[module].text, None)).assigned

    def _compare_unsendable(self, variable: Variable, own: Any) -> None:
        if manifest.shape_of(own) == variable.shape or variable.assigned or variable.changed:
            return  # The task loads it when it needs it, or the driver has warned.
        locks = {cls.__qualname__: make for cls, make in LOCKS.items()}
        if variable.shape in locks:
            self._replace(variable.place, locks[variable.shape]())
        else:
            self._problems[variable.place] = f"there it is a {variable.shape}, which cannot be sent"

    def _invalidate(self, *, replaced: bool) -> None:
        """Drop whatever was computed from a variable that has changed."""
        changed, self._changed = self._changed, set()
        if replaced:
            keeping.forget()
        if not changed.isdisjoint(self._memoised):
            self._memoised.clear()
            self._in_force.clear()
            for record in self._records.values():
                if type(record.obj) is objects.MEMOISED_TYPE:
                    record.obj.cache_clear()
        if not changed.isdisjoint(self._traced):
            self._traced.clear()
            self._in_force.clear()
            blob_cache.shared().unload()
            if jax_presence.imported():
                sys.modules["jax"].clear_caches()


def _read(place: Place) -> Any:
    return functools.reduce(manifest.read, place[1:], sys.modules.get(place[0], ABSENT))


def _write(place: Place, obj: Any) -> None:
    manifest.write(_read(place[:-1]), place[-1], obj)


def _variables_of(module: str) -> Iterator[tuple[Place, Any]]:
    for name, obj in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
        yield (module, name), obj
        if issubclass(type(obj), type) and obj.__module__ == module:
            yield from (((module, name, attribute), each) for attribute, each in vars(obj).items())


def _is_librarys(obj: object) -> bool:
    is_module = isinstance(obj, types.ModuleType)
    return names.is_library(getattr(obj, "__name__" if is_module else "__module__", None))


def _pickle_alike(theirs: Any, own: Any, variable: Variable) -> bool:
    """Keys from two processes can differ by the order of a set."""
    if type(theirs) is not type(own) or own is ABSENT or isinstance(own, type):
        return False
    return values.key_of(theirs) == values.key_of(own, define=variable.defines)


def _evaluate(expression: Any, scope: dict[str, Any]) -> object:
    """The key of its value, or something that equals nothing else."""
    try:
        return values.key_of(eval(expression, scope)) or object()
    except Exception:
        return object()
