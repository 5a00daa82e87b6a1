"""What a worker keeps of its own, in scripts and modules alike: what tasks filled, and what initializers set.

Everything else that a task writes is undone, or is dropped with the task's copy.
"""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, object_parts, walk
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._serialize.reducers import functions
from safeexec._state import pickled_values
from safeexec._state.variables import places
from safeexec._state.variables.places import Place, Step
from safeexec._system.forks import PerProcess

#: For each variable in a task's reach, something that changes when the driver changes that variable.
Versions = Mapping[Place, Hashable]
#: Stands where a class's name would, in the place of a variable of a script's closure.
CLOSURE = "<closure>"

_DEEPEST, _MOST_OBJECTS = 6, 20_000
_ATOMS = type(None), bool, int, float, complex, str, bytes


class Slot:
    """A place that is empty on the driver, and where it lies in this process."""

    def __init__(self, place: Place, holder: Any, step: Step, empty: Any, *, is_tested: bool = False) -> None:
        self.is_tested = is_tested  # True if only `if part is None: part = ...` may fill it
        self.place, self.holder, self.step, self.empty = place, holder, step, empty
        self.note()

    def note(self) -> None:
        self.value, self._size = self.read(), self.size()

    def read(self) -> Any:
        return places.read(self.holder, self.step)

    def size(self) -> int:
        value = self.read()
        return len(value) if isinstance(value, places.CONTAINERS) else 0

    def is_rebound(self) -> bool:
        return self.read() is not self.value

    def has_changed(self) -> bool:
        return self.is_rebound() or self.size() != self._size

    def put(self, value: Any) -> None:
        places.write(self.holder, self.step, value)
        self.note()


def inner_slots(place: Place, root: Any, lazy: Collection[str]) -> Iterator[Slot]:
    """The empty parts of a variable that the code sets only if they are empty, as `cached_property` does.

    Other empty parts are settings, such as `{"clip": None}`, and one task's choice must not reach the next.
    """
    paths, found = {id(root): place}, []

    def parts(obj: Any) -> Iterator[Any]:
        path, steps = (
            paths[id(obj)],
            dict.fromkeys(itertools.islice(places.steps_into(obj), places.MOST_PARTS)),
        )
        if isinstance(obj, dict):
            steps.update(dict.fromkeys(("item", name) for name in lazy))
        elif (
            (places.is_record(obj) or callable(obj))
            and type(obj).__dictoffset__
            and not isinstance(obj, type)
        ):
            steps.update(
                dict.fromkeys([*(n for n in lazy if not is_inherited(type(obj), n)), *_cached(type(obj))])
            )
        for step in steps:
            part = places.read(obj, step)
            if not places.is_empty(part):
                if type(part) not in _ATOMS and len(path) < _DEEPEST:
                    paths.setdefault(id(part), (*path, step))
                    yield part
            elif places.name_of(step) in lazy or step in _cached(type(obj)):
                found.append(Slot((*path, step), obj, step, part, is_tested=step not in _cached(type(obj))))

    for _ in itertools.islice(walk.reachable([root], parts), places.MOST_PARTS):
        pass
    return iter(found)


def _cached(cls: type) -> list[str]:
    attributes = (vars(base).items() for base in cls.__mro__[:-1])
    return [
        name for each in attributes for name, value in each if isinstance(value, functools.cached_property)
    ]


def has_cached_property(cls: type) -> bool:
    return bool(_cached(cls))


def is_inherited(cls: type, name: str, skip: int = 0) -> bool:
    """Whether `cls` gives a value to `name`, which is then not missing but overridden if it is set."""
    return not places.is_empty(
        next((vars(base)[name] for base in cls.__mro__[skip:] if name in vars(base)), None)
    )


class Fill(NamedTuple):
    value: Any
    guards: Versions  # of what the tasks that filled it could reach


def spoilt_fills(
    filled: Collection[Slot],
    overwritten: Set[str],
    setups: Mapping[str, Set[str]],
    variables: Collection[tuple[str, Any]],
) -> set[Place]:
    """The places of the fills that may have to do with what the same call overwrote, and so must go with it.

    A table that was made from an overridden setting is not the driver's table. And after
    `if not ready: settings.load(); ready = True`, keeping only `ready` would have later tasks skip the load.

    Args:
        setups: See `VariableUse`. Nothing is known of other fills, so they all go.
        variables: The name and the value of each one in the task's reach.
    """
    if not overwritten:
        return set()
    reach = {slot: _reach_of(slot, setups, variables) for slot in filled}
    spoilt, changed = set[Place](), set(overwritten)
    while found := [slot for slot, words in reach.items() if words is None or words & changed]:
        for slot in found:
            del reach[slot]
            spoilt.add(slot.place)
            changed.add(places.name_of(slot.step))
    return spoilt


def _reach_of(
    slot: Slot, setups: Mapping[str, Set[str]], variables: Collection[tuple[str, Any]]
) -> set[str] | None:
    """The names of all that the code which fills `slot` can get at. None if that is not known."""
    words = set(setups.get(places.name_of(slot.step), ()))

    def parts(obj: Any) -> list[Any]:
        if isinstance(obj, type):
            bases = (vars(base) for base in obj.__mro__ if not names.is_library(base.__module__))
            return [
                each for base in bases for name, each in base.items() if name in words or name[:2] == "__"
            ]
        if type(obj) is types.FunctionType:
            words.update(() if functions.library_of(obj) else bytecode.facts(obj.__code__).words)
            return functions.captures(obj).values()
        wrapped = places.read(obj, "__wrapped__", None)  # A jit or a cache that goes by name shows no parts.
        return [type(obj), wrapped, *object_parts.referents(obj)]

    count = 0
    while count != (count := len(words)):
        roots = (obj for name, obj in variables if name in words)
        found = list(itertools.islice(walk.reachable(roots, parts), _MOST_OBJECTS))
        if len(found) == _MOST_OBJECTS:
            return None
        held = {id(obj) for obj in found if type(obj) not in _ATOMS}
        words.update(name for name, obj in variables if id(obj) in held)
        words.update(map(places.name_of, slot.place[1:]))  # It may be an attribute, made from the others.
    return words if count else None


def outline(obj: Any, depth: int = _DEEPEST) -> Any:
    """Plain data that is equal for equal objects: a dict of the parts' outlines, or else a tuple."""
    if obj is ABSENT or type(obj) in _ATOMS:
        return "atom", None if obj is ABSENT else repr(obj)
    if (
        depth
        and _has_entries(obj)
        and len(getattr(obj, "__dict__", ()) if places.is_record(obj) else obj) <= places.MOST_PARTS
    ):
        return {step: outline(places.read(obj, step), depth - 1) for step in places.steps_into(obj)}
    return type(obj).__name__, pickled_values.key_of(obj)


def _has_entries(obj: Any) -> bool:
    if isinstance(obj, dict):
        return len(obj) == sum(1 for _ in places.steps_into(obj))
    cls: Any = type(obj)
    is_only_attributes = cls.__new__ is object.__new__ or cls is types.SimpleNamespace
    return cls is list or (places.is_record(obj) and is_only_attributes)


@dataclasses.dataclass
class Edit:
    """What an initializer did to a variable or to one part of it. Either it has `parts`, or a `value`."""

    before: Any  # the outline of what the driver had
    value: Any = ABSENT
    parts: dict[Step, "Edit"] = dataclasses.field(default_factory=dict)
    watch: Watch | None = None
    is_outdated: bool = False
    is_in_place: bool = False  # whether it wrote into the driver's object, which its views then show

    def values(self, place: Place) -> Iterator[tuple[Place, Any]]:
        """What the initializer set, for an edit at `place`."""
        for step, part in self.parts.items():
            yield from part.values((*place, step))
        if not (self.parts or self.is_outdated):
            yield place, self.value

    def applied_to(self, theirs: Any, *, is_current: bool = True) -> Any:
        """The driver's value, with what the initializer set where the driver has changed nothing since.

        Args:
            is_current: False for a copy that may be old, such as a jit's.
        """
        if self.parts:
            for step, part in self.parts.items() if _has_entries(theirs) else ():
                if not isinstance(theirs, list) or places.read(theirs, step) is not ABSENT:
                    places.write(
                        theirs, step, part.applied_to(places.read(theirs, step), is_current=is_current)
                    )
            return theirs
        if self.is_outdated:
            return theirs
        if theirs is not self.value and outline(theirs) != self.before:
            self.is_outdated = is_current
            return theirs
        if self.watch is not None and not self.watch.holds():
            self.watch.restore()
        return self.value


def edit_between(
    before: Any, after: Any, place: Place, may_have_set: Callable[[Place], bool] = lambda _: True
) -> Edit | None:
    """From the outline `before` to the object `after`. None unless they differ where it may be set."""
    if isinstance(before, dict) and _has_entries(after):
        steps = dict.fromkeys([*before, *places.steps_into(after)])
        is_resized = isinstance(after, list) and len(after) != len(before)
        if not is_resized and len(steps) <= places.MOST_PARTS:
            missing = outline(ABSENT)
            found = {
                step: edit_between(
                    before.get(step, missing), places.read(after, step), (*place, step), may_have_set
                )
                for step in steps
            }
            parts = {step: edit for step, edit in found.items() if edit}
            return Edit(before, parts=parts) if parts else None
    if outline(after) == before or not may_have_set(place):
        return None
    # A task's changes to the initializer's value are undone, unless the variable is empty on the driver.
    watch = None if before in _EMPTY_OUTLINES else Watch.of(after)
    return Edit(before, after, watch=watch and watch.start(restorable=True))


_EMPTY_OUTLINES = [outline(each) for each in (ABSENT, None, False, dict[str, Any]())]


class _Own(PerProcess):
    def renew(self) -> None:
        self.fills: dict[Place, Fill] = {}
        self.edits: dict[Place, Edit] = {}
        self.ever_filled: set[Place] = set()

    def expire(self, versions: Versions) -> list[Place]:
        """Drop what was filled from variables that the driver has changed since, and give its places."""
        expired = [
            place
            for place, (_, guards) in self.fills.items()
            if any(guards[each] != versions[each] for each in guards.keys() & versions.keys())
        ]
        for place in expired:
            del self.fills[place]
        return expired

    def values(self) -> list[Any]:
        edited = (value for place, edit in list(self.edits.items()) for _, value in edit.values(place))
        return [*edited, *(each.value for each in list(self.fills.values()))]

    def lay(self, slot: Slot) -> None:
        fill = self.fills.get(slot.place)
        slot.put(slot.empty if fill is None else fill.value)

    def keep(self, slot: Slot, value: Any, versions: Versions, *, is_spoilt: bool) -> bool:
        """Keep what a task has put in `slot`, unless it is among the `spoilt_fills`."""
        place = slot.place
        earlier = self.fills.pop(place, None)
        if is_spoilt or value is ABSENT:
            return False
        # A closure's variables differ from task to task, as arguments do. So a change of one drops only the
        # fill that is in that variable.
        guards = {key: each for key, each in versions.items() if CLOSURE not in key or key[1:] == place[:3]}
        if earlier is not None and earlier.value is value:
            guards = {**earlier.guards, **guards}
        self.fills[place] = Fill(value, guards)
        self.ever_filled.add(place)
        return True


own = _Own()
