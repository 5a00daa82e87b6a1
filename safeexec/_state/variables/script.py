"""The variables of functions and classes that travel by value, as those of a script or notebook do.

Each task brings its own copy of them, so nothing needs undoing. The worker's own values are laid over that.
"""

import builtins
import collections
import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._serialize.loading import context
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.pickling.serial_numbers import serials
from safeexec._serialize.reducers import classes, code, functions, objects
from safeexec._state.variables import places
from safeexec._state.variables.own import (
    CLOSURE,
    Slot,
    edit_between,
    has_cached_property,
    inner_slots,
    is_inherited,
    outline,
    own,
)
from safeexec._state.variables.places import Place, Step
from safeexec._state.variables.usage import VariableUse
from safeexec._system.forks import PerProcess
from safeexec._system.tables import LRU

#: Starts the keys of a script's versions. A module's closure that travels by value has its own copy of that
#: module's variables, so the two need different keys.
COPY = "copy"

# Stands for a variable that the task's code does not name, so that the driver has not sent it.
_UNSENT = object()

_HOLDERS = dict, list, tuple  # besides the user's objects, those in which a part may be filled

#: Functions that travelled by value, each with the globals that came for it.
Loaded = list[tuple[types.FunctionType, dict[str, Any]]]


class Binding(NamedTuple):
    place: Place
    holder: Any
    step: Step
    sent: Any  # the driver's value


def module_of(obj: Any) -> str:
    name = obj.__module__ if isinstance(obj, type) else obj.__globals__.get("__name__")
    return "__main__" if name == "__mp_main__" else str(name)


def bindings(loaded: Loaded, class_states: Iterable[tuple[type, dict[str, Any]]]) -> Iterator[Binding]:
    """The globals that these functions name, their closures, and the attributes of these classes."""
    seen: set[Hashable] = set()
    for function, sent in loaded:
        module, scope = module_of(function), function.__globals__
        for name in bytecode.facts(function.__code__).globals:
            if (id(scope), name) not in seen and (name in sent or name not in vars(builtins)):
                seen.add((id(scope), name))
                yield Binding((module, name), scope, ("item", name), sent.get(name, ABSENT))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in seen:
                seen.add(id(cell))
                step = "cell", name
                yield Binding((module, CLOSURE, name), function, step, places.read(function, step))
    for cls, attributes in class_states:
        for name, value in attributes.items():
            if not name.startswith(("__", "_abc_")):
                yield Binding((module_of(cls), cls.__qualname__, name), cls, name, value)


# On the driver


class Sent:
    """The variables in one stream."""

    def __init__(self, found: Iterable[types.FunctionType], found_classes: Iterable[type]) -> None:
        self.functions = [each for each in found if not functions.library_of(each)]
        self.classes = list(found_classes)
        loaded = [(each, each.__globals__) for each in self.functions]
        self.bindings = list(bindings(loaded, ((cls, classes.attributes(cls)) for cls in self.classes)))

    def empty(self) -> list[Binding]:
        return [each for each in self.bindings if CLOSURE not in each.place and places.is_empty(each.sent)]

    def may_be_filled(self, usage: VariableUse) -> bool:
        if usage.lazy_parts or usage.is_dynamic or any(map(has_cached_property, self.classes)):
            return True
        assigned = usage.assigned & usage.made_from.keys()  # This leaves out most of `self.x = ...`.
        if self.classes and assigned:
            return True
        return any(
            each.place[-1] in assigned or isinstance(each.sent, places.CONTAINERS) for each in self.empty()
        )

    def versions(self, digest: Callable[[object], bytes | None], usage: VariableUse) -> dict[Place, Hashable]:
        found: dict[Place, Hashable] = {}
        is_lazy = usage.lazy_parts or any(map(has_cached_property, self.classes))
        for place, holder, step, value in self.bindings:
            if CLOSURE in place and usage.lazy_parts and places.is_empty(value):
                found[COPY, *place] = serial(places.cell(holder, step[1]))
            elif CLOSURE in place and (places.is_record(value) or (is_lazy and isinstance(value, _HOLDERS))):
                found[COPY, *place] = version(value, digest), serial(value)
            elif CLOSURE not in place or usage.lazy_parts:
                found[COPY, *place] = version(value, digest)
        for function in self.functions:
            body, module = function.__code__, module_of(function)
            made_from = bytecode.facts(body).flow.made_from
            if made_from:  # It may fill something, from its code and from what its closure holds.
                read = set().union(*made_from.values())
                closure = functions.captures(function).closure
                held = (version(value, digest) for name, value in closure.items() if name in read)
                recipe = code.marshalled(body).digest, *held
                found[COPY, module, f"def {body.co_qualname}"] = recipe
                for name in made_from.keys() & closure.keys():
                    key = COPY, module, CLOSURE, name
                    found[key] = found.get(key), recipe
        return found


# What cannot be referred to weakly is kept alive, so that its id is not reused.
_numbered: LRU[int, tuple[object, bytes]] = LRU(1024)


def serial(obj: object) -> bytes:
    """Tells apart equal objects, and the cells of closures that one function has made."""
    if type(obj).__weakrefoffset__:
        return serials.of(obj)
    known = _numbered.get(id(obj))
    if known is None:
        for address, entry in _numbered.items():
            if sys.getrefcount(entry[0]) <= 2:  # Only the entry and this call hold it.
                _numbered.discard(address)
        _numbered.put(id(obj), known := (obj, os.urandom(8)))
    return known[1]


def version(value: object, digest: Callable[[object], bytes | None]) -> Hashable:
    if value is ABSENT:
        return None
    if type(value) in (type(None), bool, int, float):
        return repr(value)
    return digest(value) or id(value)


# On a worker


def overrides() -> dict[Place, dict[str, Any]]:
    """The fills, for a load to put in at once, since tasks on other threads share its classes."""
    found: dict[Place, dict[str, Any]] = {}
    for place, fill in list(own.fills.items()):
        if len(place) <= 3 and CLOSURE not in place and isinstance(place[-1], str):
            found.setdefault(place[:-1], {})[place[-1]] = fill.value
    return found


class ScriptVariables:
    """Serves one load: lays the worker's own values over the driver's, then finds what the task has set.

    Args:
        jits: The task's, whose functions have copies of their own that outlast the task.
        of_modules: The fills in the user's modules, which the script may have imported by name.
    """

    def __init__(
        self,
        load: context.Load,
        jits: list[Entry],
        usage: VariableUse,
        of_modules: list[Any],
        *,
        is_initializer: bool,
    ) -> None:
        class_states = dict([*(each for jit in jits for each in jit.class_states), *load.class_states])
        self._usage, self._classes = usage, list(class_states)
        self._bindings = list(bindings(load.functions, class_states.items()))
        self._in_jits = list(bindings([each for jit in jits for each in jit.functions], ()))
        self.memoised = [each for each in load.keyed.values() if type(each) is objects.MEMOISED_TYPE]
        self._scopes = self._find_scopes(load)
        self.slots: list[Slot] = []
        self._lent: list[tuple[Binding, Any]] = []
        self._before = {each.place: outline(each.sent) for each in self._bindings} if is_initializer else {}
        self._lay()
        self._names = [set(_table(holder)) for _, holder in self._scopes]
        # These are followed separately, so a change in one is not a change of a variable that holds it.
        apart = *self.values(), *(holder for _, holder in self._scopes), *(f for f, _ in load.functions)
        ignored = {*map(id, (*apart, *of_modules)), *(id(slot.empty) for slot in self.slots)}
        ignored.update(id(each.sent) for each in self._bindings if places.is_empty(each.sent))
        self._watched: list[tuple[Binding, Any, Watch | None]] = []
        for each in self._bindings:
            if not (each.sent is _UNSENT or places.is_empty(each.sent)):
                value = places.read(each.holder, each.step)
                watch = Watch.of(value, ignored) if places.is_data(value) else Watch()
                self._watched.append((each, value, watch if watch is None else watch.start()))

    def _find_scopes(self, load: context.Load) -> list[tuple[Place, Any]]:
        """The namespaces and classes. A name that was once filled there counts as a variable."""
        found = {id(each.__globals__): ((module_of(each),), each.__globals__) for each, _ in load.functions}
        scopes: list[tuple[Place, Any]] = [*found.values()]
        scopes += (((module_of(cls), cls.__qualname__), cls) for cls in self._classes)
        known = {(id(each.holder), each.place) for each in self._bindings}
        for prefix, holder in scopes:
            for place in (*own.ever_filled, *own.edits):
                if place[:-1] == prefix and (id(holder), place) not in known and isinstance(place[-1], str):
                    self._bindings.append(Binding(place, holder, _step(holder, place[-1]), _UNSENT))
        # `globals()["SCALE"] = 2` names nothing, so the variable may have come only with a jit.
        rebound = {path[0] for path in self._usage.writes if not path[1:]}
        is_any = any(path[0] == bytecode.ANY for path in self._usage.writes)
        mine = {each.place for each in self._bindings if each.sent is not _UNSENT}
        for each in self._in_jits:
            if each.place not in mine and not each.place[2:] and (is_any or each.place[1] in rebound):
                self._bindings += (each._replace(holder=h) for at, h in scopes if at == each.place[:1])
        return scopes

    def _lay(self) -> None:
        lazy = self._usage.lazy_parts
        cells = collections.Counter(each.place for each in self._bindings if CLOSURE in each.place)
        looks_inside = lazy or any(map(has_cached_property, self._classes))
        for index, (place, holder, step, sent) in enumerate((*self._bindings, *self._in_jits)):
            is_tasks = index < len(self._bindings)
            value = ABSENT if sent is _UNSENT else sent
            if CLOSURE in place:
                if not is_tasks or cells[place] > 1:  # Several closures have a variable of this name.
                    continue
            elif place in own.edits:
                value = own.edits[place].applied_to(value, is_current=is_tasks and sent is not _UNSENT)
            if (sent is _UNSENT or places.is_empty(sent)) and (CLOSURE not in place or place[-1] in lazy):
                slots = [Slot(place, holder, step, value)]
            else:
                places.write(holder, step, value)
                if is_tasks:
                    own.fills.pop(place, None)
                slots = list(inner_slots(place, value, lazy)) if looks_inside and is_tasks else []
            for slot in slots:
                own.lay(slot)
            self.slots += slots if is_tasks else ()

    def values(self) -> list[Any]:
        """The fills and the initializer's values. They may be large, and tasks may change them."""
        found = [slot.value for slot in self.slots if slot.value is not slot.empty]
        edited = (own.edits[each.place] for each in self._bindings if each.place in own.edits)
        return found + [edit.value for edit in edited if edit.watch is None]

    def variables(self) -> Iterator[tuple[Place, Any]]:
        """The variables that are not empty on the driver."""
        return ((each.place, value) for each, value, _ in self._watched)

    def has_filled(self) -> bool:
        return any(slot.has_changed() for slot in self.slots)

    def changed_arrays(self) -> set[str]:
        """The names of the variables in which the task has written to an array."""
        return {each.place[-1] for each, _, watch in self._watched if watch and watch.has_changed_array()}

    def watch_traced(self, watch: Watch) -> None:
        """Add the variables of which a jit has its own."""
        in_jits = {each.place for each in self._in_jits if each.place[-1] in self._usage.traced}
        for place, holder, step, sent in self._bindings:
            if place in in_jits and not places.is_empty(sent):
                watch.entry(functools.partial(places.read, holder), step)

    def before_trace(self) -> None:
        """Let the task's jits see what it has set so far."""
        usage = self._usage
        mine = {}
        written = {path[0] for path in usage.writes} | usage.changed | self.changed_arrays()
        for place, holder, step, sent in self._bindings:
            value, is_changed = places.read(holder, step), place[-1] in written and places.is_data(sent)
            if CLOSURE in place:
                may_differ = is_changed or (value is not sent and place[-1] in usage.assigned)
            else:
                may_differ = sent is not _UNSENT and (
                    is_changed or value is not sent or places.is_empty(sent)
                )
            if may_differ:
                mine[place] = value
        for each in self._in_jits:
            if each.place in mine:
                self._lent.append((each, places.read(each.holder, each.step)))
                places.write(each.holder, each.step, mine[each.place])

    def finish(self, overwritten: set[str]) -> list[Slot]:
        """Give the slots that the task has filled, and add the names that it has written over."""
        slots = [slot for slot in self.slots if slot.has_changed()]
        filled = [(slot, slot.read()) for slot in slots]
        for slot in slots:
            places.write(slot.holder, slot.step, slot.value)  # So the fill does not count as an overwrite.
        written = {path[0] for path in self._usage.writes if path[1:]}
        for (place, holder, step, _), value, watch in self._watched:
            # For what is too large to watch, the bytecode says.
            is_changed = place[-1] in written if watch is None else not watch.holds()
            if is_changed or places.read(holder, step) is not value:
                overwritten.add(place[-1])
        for slot, value in filled:
            places.write(slot.holder, slot.step, value)
        slots = self._without_parts(slots)
        for slot in self.new_slots():
            if isinstance(slot.holder, type) and is_inherited(slot.holder, slot.place[-1], 1):
                overwritten.add(slot.place[-1])
            else:
                slots.append(slot)
        for each, value in reversed(self._lent):
            places.write(each.holder, each.step, value)
        return slots

    def _without_parts(self, filled: list[Slot]) -> list[Slot]:
        """An empty container that another variable holds is a part of that, and so starts empty each time."""
        containers = (e for e in filled if isinstance(e.empty, places.CONTAINERS) and e.read() is e.empty)
        whole = {id(each.empty) for each in containers if not each.place[2:]}
        values = [value for _, value, _ in self._watched if places.is_data(value)] if whole else []
        held = whole.intersection(id(part) for value in values for _, _, part in places.parts(value, ()))
        return [each for each in filled if id(each.empty) not in held]

    def new_slots(self) -> Iterator[Slot]:
        """For the names that the task has added to a namespace or a class."""
        known = {slot.place for slot in self.slots}
        for (prefix, holder), before in zip(self._scopes, self._names, strict=True):
            for name in _table(holder).keys() - before:
                if not name.startswith("__") and (*prefix, name) not in known:
                    yield Slot((*prefix, name), holder, _step(holder, name), ABSENT)

    def keep_as_initialized(self) -> None:
        found = [(each.place, each.holder, each.step) for each in self._bindings if CLOSURE not in each.place]
        for prefix, holder in self._scopes:
            added = (name for name in _table(holder) if not name.startswith(("__", "_abc_")))
            new = (name for name in added if (*prefix, name) not in self._before)
            found += (((*prefix, name), holder, _step(holder, name)) for name in new)
        for place, holder, step in found:
            before, value = self._before.get(place, outline(ABSENT)), places.read(holder, step)
            if edit := edit_between(before, value, place):
                own.edits[place] = edit


def _table(scope: Any) -> Any:
    return vars(scope) if isinstance(scope, type) else scope


def _step(scope: Any, name: str) -> Step:
    return name if isinstance(scope, type) else ("item", name)


@contextlib.contextmanager
def standing_in(definitions: dict[str, Any]) -> Iterator[None]:
    """Make `__main__` hold the script's definitions, where `pickle` and `typing.get_type_hints` look.

    That lasts only while tasks run, since other users of this worker may need the real one.
    """
    with _main.lock:
        if not _main.tasks:
            _main.real, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
            vars(stand_in).update(vars(_main.real))
            sys.modules["__main__"] = stand_in
        _main.tasks += 1
        vars(sys.modules["__main__"]).update(definitions)
    try:
        yield
    finally:
        with _main.lock:
            _main.tasks -= 1
            if not _main.tasks:
                sys.modules["__main__"] = _main.real


class _Main(PerProcess):
    tasks = 0
    real: types.ModuleType

    def renew(self) -> None:
        self.lock = threading.Lock()


_main = _Main()
