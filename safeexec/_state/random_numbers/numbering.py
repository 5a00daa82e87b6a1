"""On the driver: finding the setups that a task can reach, and numbering the calls that reach each.

Call 0 gets a setup's generators as they were made, which are the local call's numbers. It is the first call
since the driver changed what the setup is made from, or the first with its key or its object.
"""

import dataclasses
import functools
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.reducers import live, objects
from safeexec._state.random_numbers import call_keys, generators, setups
from safeexec._state.random_numbers.setups import Count, Numbers, Reached, Setup
from safeexec._state.variables import places, script
from safeexec._state.variables.invocation import Invocation
from safeexec._state.variables.own import CLOSURE, inner_slots
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Plan
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import IdentityTable

_MOST_KEYS = 1 << 18  # of one setup that are remembered
_MOST_ITEMS = 64  # in a value that may serve as a seed


class Calls(NamedTuple):
    """Those of one request."""

    call: Any  # the function, its arguments and its keyword arguments
    number: int  # how many there are
    mapped: Sequence[Iterable[Any]]  # the further arguments of a `map`


class _Reading(NamedTuple):
    """What the driver needs of one setup."""

    setup: Setup
    code: types.CodeType
    filled: frozenset[str]  # the names of the variables and parts that keep its result
    inputs: frozenset[str]  # the words that the result is made from
    takes_objects: bool  # whether it reads `self` or another local variable, whose origin may be unknown


def _is_definition(obj: object) -> bool:
    """A class, or a function of Python's or of Cython's."""
    return type(obj) is type or (callable(obj) and hasattr(type(obj), "__code__"))


def _read(plan: Plan, variables: dict[str, Any], *, splits: bool) -> Iterator[_Reading]:
    def reading(
        code: types.CodeType, tested: frozenset[str], filled: Set[str], words: Set[str], takes: Set[str]
    ) -> Iterator[_Reading]:
        words = frozenset(words).union(*(bytecode.facts(each).words for each in plan.code.named(words)))
        held = (variables[word] for word in words & variables.keys())  # perhaps under another name
        words |= {str(getattr(each, "__name__", "")) for each in held if _is_definition(each)}
        if setups.may_make_one(words, splits=splits):
            seeds = any("seed" in word.lower() for word in words) and bool({"random", "torch"} & words)
            writes, assigns = tested | (words & usage.changed), words & usage.assigned
            setup = Setup(setups.name_of(code), tested, writes, assigns, seeds)
            inputs = words | plan.code.aliased(code, takes - tested)
            yield _Reading(setup, code, frozenset(filled), inputs, bool(takes - tested or "self" in tested))

    usage = plan.usage
    empty = {name for name, obj in variables.items() if places.is_empty(obj)}
    for whole in plan.code.called:
        flow = bytecode.facts(whole).flow
        missing = {each.path[-1] for each in flow.accesses if each[:2] == ("assign", "global")} - {*variables}
        for code in bytecode.nested(whole):
            # A closure that the task makes may end up in a fill.
            in_closure = (
                bytecode.facts(code).flow.set_once & {*code.co_freevars} if code is not whole else set()
            )
            for guard in bytecode.facts(code).guards:
                tested = guard.tested | plan.code.aliased(whole, guard.tested)
                is_written = usage.assigned | usage.changed | (tested - guard.tested)
                if filled := tested & ((empty & is_written) | missing | usage.lazy_parts | in_closure):
                    yield from reading(code, tested, filled, guard.words, guard.takes)
    for obj in variables.values():
        if maker := setups.maker(obj):
            tested = frozenset(("self", str(obj.attrname)) if type(obj) is functools.cached_property else ())
            filled = frozenset(name for name, each in variables.items() if each is obj)
            yield from reading(maker, tested, filled, bytecode.facts(maker).words, set())


def _reached(
    plan: Plan, variables: dict[str, Any], split: setups.Split
) -> tuple[list[_Reading], tuple[str, ...], bytes]:
    """The setups, the imports, and the pickled `Reached`."""
    outline = [(name, type(obj), places.is_empty(obj)) for name, obj in variables.items()]
    if plan.notes.get("reached", [None])[0] != outline:
        tops = (bytecode.facts(code).words for code in plan.code.everything if code.co_name == "<module>")
        modules = plan.versions if any(setups.may_make_one(each, splits=bool(split)) for each in tops) else ()
        imports = tuple(place[0] for place in modules if not place[1:] and place[0] not in sys.modules)
        found = {each.setup: each for each in _read(plan, variables, splits=bool(split))}
        data = pickle.dumps(Reached(tuple(found), imports, split))
        plan.notes["reached"] = outline, ([*found.values()], imports, data)
    return plan.notes["reached"][1]  # type: ignore[no-any-return]


def _as_seed(value: Any, words: Set[str], *, is_named: bool, depth: int = 3) -> Hashable:
    """What a setup with these words may take a seed from in `value`, as plain data.

    Of an object whose parts it names, only those count. So a change of `CONFIG.rate` does not make a setup
    that reads `CONFIG.seed` repeat its numbers.
    """
    if call_keys.is_plain(value):
        return repr(value) if is_named else None
    if generators.is_seed_sequence(value):
        return repr((value.entropy, value.spawn_key)) if is_named else None
    if live.is_key(value):
        return generators.key_data(value).tobytes() if is_named else None
    if not depth or type(value) is types.FunctionType:
        return None
    steps = list(itertools.islice(places.steps_into(value), _MOST_ITEMS))
    named = [step for step in steps if places.name_of(step) in words]
    return tuple(
        (step, _as_seed(places.read(value, step), words, is_named=True, depth=depth - 1))
        for step in named or (steps if is_named else ())
    )


def _recipe(reading: _Reading, variables: Mapping[Place, Any], module: str | None) -> dict[Any, Hashable]:
    """The code and the values that a setup is made from."""
    found: dict[Any, Hashable] = {}
    for place, value in variables.items():
        is_named = place[-1] in reading.inputs
        if CLOSURE not in place and place[-1] not in reading.filled and (is_named or reading.takes_objects):
            found[place] = _as_seed(value, reading.inputs, is_named=is_named)
    if "<" not in (code := reading.code).co_qualname:
        found[module, f"def {code.co_qualname}"] = code.co_code, *filter(call_keys.is_plain, code.co_consts)
    return found


@dataclasses.dataclass
class _Tally:
    """The calls that have reached one thing that a setup fills."""

    seedings: Mapping[str, int]  # how often the driver had seeded each global generator at the first call
    calls: int = 0
    recipe: dict[Any, Hashable] = dataclasses.field(default_factory=dict)
    # The number of the first call with each key. None once there has been a call whose key is not known.
    first_with_key: dict[Hashable, int] | None = dataclasses.field(default_factory=dict)
    labels: object = None  # of the parts that those keys have

    def note_keys(self, keys: Iterable[Any], number: int) -> tuple[int, ...]:
        found = []
        for each, key in enumerate(keys, number):
            labels = [label for label, _ in key]
            self.labels = self.labels or labels
            known = self.first_with_key
            if known is None or not key or labels != self.labels or len(known) > _MOST_KEYS:
                self.first_with_key = None
                return ()
            found.append(known.setdefault(key, each))
        return tuple(found)


class _Counters(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        self.by_name: dict[Hashable, _Tally] = {}
        self.by_object: IdentityTable[tuple[int, Hashable]] = IdentityTable(1 << 16)  # calls, and recipe


_counters = _Counters()


class _Source(NamedTuple):
    """A setup or an import, as one request finds it."""

    names: list[Hashable]  # of its tallies
    recipe: dict[Any, Hashable]
    keys: list[Hashable]  # for each call. A single empty one if they are not known.
    has_run: bool  # on the driver


def _holders(setup: Setup, plan: Plan, variables: Mapping[Place, Any]) -> list[Hashable]:
    """Names for the objects whose part the setup may fill, and for the fills that may come to hold one."""
    found: list[Hashable] = []
    for place, obj in variables.items():
        if places.is_empty(obj) or type(obj) is objects.MEMOISED_TYPE:
            found.append(place[-1])
        elif not issubclass(type(obj), type | types.ModuleType):
            for slot in inner_slots(place, obj, plan.usage.lazy_parts):
                if setups.fills(setup, slot) or slot.empty is not ABSENT or not slot.is_tested:
                    found.append(script.serial(slot.holder))
    return found


def _source(
    reading: _Reading,
    plan: Plan,
    sent: script.Sent | None,
    variables: dict[Place, Any],
    calls: Calls,
    *,
    sees_all: bool,
) -> _Source:
    """`sees_all` is False if an initializer or an import may have made objects that the driver lacks."""
    kept = {place: obj for place, obj in variables.items() if places.name_of(place[-1]) in reading.filled}
    names: list[Hashable] = [place for place in kept if CLOSURE not in place]
    for place, holder, step, _ in sent.bindings if sent else ():
        if CLOSURE in place and place in kept:
            names.append(script.serial(places.cell(holder, step[1])))
    caches = [obj for obj in kept.values() if type(obj) is objects.MEMOISED_TYPE]
    if caches:  # Modules may have it under several names.
        names = [(caches[0].__module__, reading.code.co_qualname)]
    parts = reading.filled - {places.name_of(place[-1]) for place in kept}
    names += parts
    accesses = bytecode.facts(reading.code).flow.accesses
    of_self = {each.path[1] for each in accesses if each.action == "assign" and each.path[:-1] == ("self",)}
    is_property = any(type(obj) is functools.cached_property for obj in kept.values())
    if is_property or reading.filled <= of_self | (parts & plan.usage.lazy_parts):  # Each object has its own.
        holders = [
            (name, each) for each in _holders(reading.setup, plan, variables) for name in reading.filled
        ]
        names = [*holders, *(() if holders and sees_all else names)]
    call = Invocation.of(*calls.call)
    note = f"keys of {reading.setup.function} {sorted(reading.filled)} in {id(call.code)}"
    if note not in plan.notes:
        plan.notes[note] = call_keys.origins(plan, call.code, reading.filled)
    keys: list[Hashable] = [()]
    if origins := plan.notes[note]:
        by_name = {place[-1]: obj for place, obj in variables.items()}
        rows = zip(*calls.mapped, strict=False) if calls.mapped else [()]
        keys = [call_keys.key(origins, call, row, by_name) for row in rows]
    recipe = _recipe(reading, variables, plan.homes.get(id(reading.code)))
    return _Source(names, recipe, keys, any(each.cache_info().currsize for each in caches))


def _count(sources: list[_Source], calls: int, seedings: Mapping[str, int]) -> Iterator[Count]:
    """Reserve the numbers. Setups that fill the same thing share its tally."""
    known = _counters.by_name
    for source in sources:
        for name in source.names:
            tally = known.get(name)
            if tally is None or any(tally.recipe.get(key, now) != now for key, now in source.recipe.items()):
                tally = known[name] = _Tally(seedings)
            tally.recipe |= source.recipe
    before = {name: known[name].calls for source in sources for name in source.names}
    for source in sources:
        number, tallies = max(map(before.__getitem__, source.names)), [known[name] for name in source.names]
        for tally in tallies:
            tally.calls, tally.seedings = max(tally.calls, number + calls), tally.seedings or seedings
        then = {} if source.has_run else tallies[0].seedings
        overruled = tuple(module for module, times in seedings.items() if then.get(module) != times)
        yield Count(number, overruled, min(each.note_keys(source.keys, number) for each in tallies))


def _count_in_arguments(readings: list[_Reading], calls: Calls) -> dict[Place, int]:
    if not any("self" in each.setup.tested for each in readings):
        return {}
    slots = setups.in_arguments(calls.call, [each.setup for each in readings])
    words = frozenset().union(*(each.inputs for each in readings))
    numbers = {}
    for address, holder in {id(slot.holder): slot.holder for slot in slots}.items():
        recipe = _as_seed(holder, words, is_named=False)
        number, earlier = _counters.by_object.get(holder) or (0, None)
        numbers[address] = number if recipe == earlier else 0
        _counters.by_object.put(holder, (numbers[address] + calls.number, recipe))
    return {slot.place: numbers[id(slot.holder)] for slot in slots}


def number(
    plan: Plan,
    sent: script.Sent | None,
    calls: Calls,
    split: setups.Split,
    initialized: int | None,
    seedings: Callable[[], Mapping[str, int]],
) -> tuple[Any, ...] | None:
    """The `Numbers` for these calls. None if they can reach no generator that a worker makes.

    Args:
        initialized: Their first number among the calls that reach what an initializer set, if they do.
        seedings: Gives how often the driver has seeded each global generator.
    """
    variables = {place: each.obj for place, each in plan.variables.items()}
    variables |= {each.place: each.sent for each in sent.bindings} if sent else {}
    by_name = {places.name_of(place[-1]): obj for place, obj in variables.items()}
    readings, imports, data = _reached(plan, by_name, split)
    if not (readings or imports or initialized is not None):
        return None
    sees_all = initialized is None and not imports
    sources = [_source(each, plan, sent, variables, calls, sees_all=sees_all) for each in readings]
    sources += (_Source([(module,)], {}, [()], has_run=False) for module in imports)
    seeded = seedings() if imports or any(each.setup.seeds for each in readings) else {}
    with _counters.lock:
        counts = tuple(map(tuple, _count(sources, calls.number, seeded)))
        return tuple(Numbers(data, initialized, counts, _count_in_arguments(readings, calls)))
