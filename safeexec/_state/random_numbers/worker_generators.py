"""Generators that the driver never sees, since each worker makes its own from the same seed.

The driver numbers the calls that may reach one. Before a call, the worker looks for generators in all that it
keeps: what an initializer set, fills, caches, and the modules that only tasks import. It gives each the
stream with the call's number. Call 0 gets them as they were made.

That leaves the call that makes one. What its setup draws, such as a model's weights, must be the same on
every worker, and what it draws afterwards must not. So the worker looks again as soon as the setup ends.
Python shows that moment only to `sys.settrace`, which is therefore set while a setup has yet to run.
"""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.reducers import live, objects
from safeexec._state.module_text import sources
from safeexec._state.random_numbers import generators
from safeexec._state.random_numbers.generators import NUMPY, Positioner
from safeexec._state.variables import TaskVariables, places
from safeexec._state.variables.own import Slot, inner_slots
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.script import Sent
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU, IdentityTable

_MAKERS = frozenset(
    {"default_rng", "RandomState", "Random", "Generator", "Rngs", "LatinHypercube", "Sobol", "random_state"}
)
_MOST_PARTS = 100_000  # of one value that are looked at
_MAKER_ATTRIBUTES: dict[type, str] = {
    objects.MEMOISED_TYPE: "__wrapped__",
    collections.defaultdict: "default_factory",
    functools.cached_property: "func",
}


class Setup(NamedTuple):
    """Code that runs once on each worker and may make a generator.

    It is a guarded branch, or a function whose result is kept, by a cache, a `defaultdict` or a property.
    """

    function: tuple[str, int]  # see `_name`
    tested: frozenset[str]  # the names in the guard's test. For a `cached_property`, its own and "self".
    writes: frozenset[str]  # the containers that it may add to
    seeds: bool  # whether it may seed a global generator


class Reached(NamedTuple):
    """What a task can reach that may make generators."""

    setups: tuple[Setup, ...] = ()
    imports: tuple[str, ...] = ()  # the user's modules that the driver has not imported
    split: frozenset[str] = frozenset()  # the names of the JAX keys that it replaces


class Numbers(NamedTuple):
    """Of a request's first call, for the generators in each kind of place. It travels as a plain tuple."""

    reached: bytes  # a pickled `Reached`
    initialized: int | None
    kept: int
    in_arguments: int | None


def may_make_one(words: Set[str], *, splits: bool) -> bool:
    makers = _MAKERS | {"key", "PRNGKey"} if splits else _MAKERS
    return not makers.isdisjoint(words) or any("seed" in word.lower() for word in words)


def _seeds(words: Set[str]) -> bool:
    return any("seed" in word.lower() for word in words) and not {"random", "torch"}.isdisjoint(words)


def _name(code: types.CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _maker(keeper: Any) -> types.CodeType | None:
    """The code whose results a `functools.cache`, a `defaultdict` or a `cached_property` keeps."""
    attribute = _MAKER_ATTRIBUTES.get(type(keeper))
    function = getattr(keeper, attribute) if attribute else None
    return function.__code__ if type(function) is types.FunctionType else None


def _fills(setup: Setup, slot: Slot) -> bool:
    """Whether `slot` is what the setup tests."""
    if places.name_of(slot.step) not in setup.tested:
        return False
    if "self" in setup.tested:
        return any(
            setup.function[0].startswith(f"{each.__qualname__}.") for each in type(slot.holder).__mro__
        )
    return slot.place[1] in setup.tested or slot.read() is not ABSENT  # Any object lacks most names.


def _in_arguments(call: Any, setups: Collection[Setup]) -> list[Slot]:
    """The parts of a task's function and arguments that a setup fills, as in `if self.rng is None:`."""
    function = call[0] if type(call) is tuple else None
    roots = (
        call,
        gc.get_referents(function) if type(function) in (types.MethodType, functools.partial) else (),
    )
    slots = inner_slots(("", ""), roots, frozenset().union(*(each.tested for each in setups)))
    return [slot for slot in slots if any(_fills(each, slot) for each in setups)]


# On the driver


def _setups(plan: Plan, variables: dict[str, Any], *, splits: bool) -> Iterator[Setup]:
    def setup(code: types.CodeType, tested: frozenset[str], words: Set[str]) -> Iterator[Setup]:
        words = frozenset(words).union(*(bytecode.facts(each).words for each in plan.code.named(words)))
        if may_make_one(words, splits=splits):
            yield Setup(_name(code), tested, tested | (words & usage.changed), _seeds(words))

    usage = plan.usage
    empty = {name for name, obj in variables.items() if places.is_empty(obj)}
    for whole in plan.code.called:
        flow = bytecode.facts(whole).flow
        missing = {each.path[-1] for each in flow.accesses if each[:2] == ("assign", "global")} - {*variables}
        for code in bytecode.nested(whole):
            for guard in bytecode.facts(code).guards:
                tested = guard.tested | plan.code.aliased(whole, guard.tested)
                is_written = usage.assigned | usage.changed | (tested - guard.tested)
                if tested & ((empty & is_written) | missing | usage.lazy_parts):
                    yield from setup(code, tested, guard.words)
    for obj in variables.values():
        if maker := _maker(obj):
            tested = frozenset(("self", str(obj.attrname)) if type(obj) is functools.cached_property else ())
            yield from setup(maker, tested, bytecode.facts(maker).words)


def _reached(plan: Plan, sent: Sent | None, split: frozenset[str]) -> tuple[Reached, bytes]:
    variables = {places.name_of(place[-1]): each.obj for place, each in plan.variables.items()}
    variables |= {each.place[-1]: each.sent for each in sent.bindings} if sent else {}
    outline = [(name, type(obj), places.is_empty(obj)) for name, obj in variables.items()]
    if plan.notes.get("reached", [None])[0] != outline:
        tops = (bytecode.facts(code).words for code in plan.code.everything if code.co_name == "<module>")
        modules = plan.versions if any(may_make_one(each, splits=bool(split)) for each in tops) else ()
        imports = tuple(place[0] for place in modules if not place[1:] and place[0] not in sys.modules)
        found = Reached(tuple(dict.fromkeys(_setups(plan, variables, splits=bool(split)))), imports, split)
        plan.notes["reached"] = outline, (found, pickle.dumps(found))
    return plan.notes["reached"][1]  # type: ignore[no-any-return]


class _Counters(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        self.by_name: collections.Counter[str] = collections.Counter()
        self.by_object: IdentityTable[int] = IdentityTable(1 << 16)


_counters = _Counters()


def number(
    plan: Plan, sent: Sent | None, call: object, split: frozenset[str], initialized: int | None, count: int
) -> tuple[Any, ...] | None:
    """Reserve the numbers for `count` calls, above all that any of their setups has had.

    Args:
        initialized: Their first number among the calls that reach what an initializer set, if they do.
    """
    (setups, imports, _), data = _reached(plan, sent, split)
    if not (setups or imports or initialized is not None):
        return None
    lasting = plan.usage.assigned | plan.usage.changed | plan.usage.lazy_parts
    named = [*imports, *(name for each in setups for name in each.tested & lasting or each.function[:1])]
    holders = (
        [slot.holder for slot in _in_arguments(call, setups)]
        if any("self" in each.tested for each in setups)
        else []
    )
    with _counters.lock:
        kept = max(map(_counters.by_name.__getitem__, named), default=0)
        for name in named:
            _counters.by_name[name] = kept + count
        in_arguments = max((_counters.by_object.get(each) or 0 for each in holders), default=None)
        for each in holders:
            _counters.by_object.put(each, (in_arguments or 0) + count)
    return tuple(Numbers(data, initialized, kept, in_arguments))


# On a worker

#: Gives a generator or a key the stream with a number.
Reset = Callable[[int], object]
_load = functools.lru_cache(256)(pickle.loads)


def _may_lead_to_one(obj: Any) -> bool:
    """False for an atom, and for a proxy, which may raise whatever it is asked, even by `isinstance`."""
    with contextlib.suppress(Exception):
        return type(obj) not in ATOMS and obj.__class__ is type(obj)
    return False


def _parts(obj: Any) -> list[tuple[Any, places.Step]]:
    """The holder and the step of each, also inside the objects of libraries."""
    is_librarys = isinstance(obj, type | types.FunctionType) and names.is_library(obj.__module__)
    if is_librarys or isinstance(obj, types.ModuleType) or live.is_generator(obj):
        return []
    if type(obj) in (types.MethodType, types.BuiltinMethodType, functools.partial, objects.MEMOISED_TYPE):
        obj = gc.get_referents(obj)
    steps: Iterable[places.Step] = places.steps_into(obj)
    if isinstance(obj, dict | tuple):
        keys = reversed(obj) if isinstance(obj, dict) else range(len(obj))  # the newest first
        steps = (("item", key) for key in keys if not (type(key) is str and key.startswith("__")))
    elif isinstance(obj, live.loaded_types((NUMPY, "Generator"))):
        steps = [("slot", "bit_generator")]
    elif type(obj).__dictoffset__ and not (places.is_record(obj) or type(obj) is types.FunctionType):
        steps = list(vars(obj))
    return [(obj, step) for step in itertools.islice(steps, places.MOST_PARTS)]


def _put_key(holder: Any, step: places.Step, key: Any, number: int) -> None:
    places.write(holder, step, generators.new_key(key, generators.digest(key), number) if number else key)


class _Found(PerProcess):
    """What this worker has found so far."""

    def renew(self) -> None:
        self.resets: LRU[Hashable, Reset] = LRU(4096)  # by the id of a generator, or where a key lies
        # For each thing that is kept: its id and size when it was looked through, and what was in it.
        self.inside: LRU[Hashable, tuple[int, object, list[Reset]]] = LRU(1024)
        self.first_keys: dict[places.Place, Any] = {}  # those that variables were filled with
        self.seeded: dict[Setup | str, list[Reset]] = {}  # the global generators that each has seeded
        self.followed: set[Setup] = set()  # those that have run, and filled no slot that shows it
        self.idle: set[Hashable] = set()  # the kinds of task whose last call had no generator and no setup
        self.thread = threading.local()


_found = _Found()


class OwnGenerators:
    """Serves one request.

    Args:
        supplied: The driver's generators, which have their streams already.
        seed_globals: Gives the global generators the streams that came with the call.
    """

    def __init__(
        self,
        numbers: Any,
        variables: TaskVariables,
        supplied: Mapping[bytes, Any],
        seed_globals: Callable[[], None],
    ) -> None:
        self._numbers = Numbers._make(numbers)
        self._kind = self._numbers.reached, variables.manifest_key
        self._setups, self._imports, self._split = _load(self._numbers.reached)
        self._variables, self._supplied, self._seed_globals = variables, supplied, seed_globals
        self._position, self._outer_tracer = 0, sys.gettrace()
        self._arguments: list[Slot] = []
        self._done: set[Hashable] = set()  # what has the present call's stream
        self._pending: list[Setup] = []
        # While a setup runs: the global generators before it, and whether it may have seeded them.
        self._before: dict[str, Positioner] | None = None
        self._may_have_seeded = False

    def is_idle(self) -> bool:
        return self._kind in _found.idle

    def before_call(self, position: int, call: Any) -> None:
        self._position, self._done, self._before = position, set(), None
        if self._numbers.in_arguments is not None:
            self._arguments = _in_arguments(call, self._setups)
        for slot in self._variables.slots() if self._split else ():
            if places.is_empty(slot.read()):
                _found.first_keys.pop(slot.place, None)
        self._look()
        self._trace(list(filter(self._may_run, self._setups)))
        for source in (*filter(sys.modules.__contains__, self._imports), *self._setups):
            if source not in self._pending:
                self._give(_found.seeded.get(source, ()), self._numbers.kept)
        _found.thread.current = self
        is_idle = not (self._done or self._pending) and all(map(sys.modules.__contains__, self._imports))
        (_found.idle.add if is_idle else _found.idle.discard)(self._kind)

    def close(self) -> None:
        _found.thread.current = None
        self._trace([])

    # Finding generators

    def _look(self, *, afresh: bool = False, gives_streams: bool = True) -> None:
        """Through all that the worker keeps. Unless `afresh`, only where something has been put since."""
        numbers, variables = self._numbers, self._variables
        kept: list[tuple[Hashable, Any, object, int | None]] = []
        if numbers.initialized is not None:
            kept += ((("set", place), obj, 0, numbers.initialized) for place, obj in variables.initialized())
        for slot in variables.slots() if self._setups or self._split else ():
            value, number = slot.read(), numbers.kept if self._setups else numbers.initialized
            if places.name_of(slot.step) in self._split and generators.is_key(value):
                first = _found.first_keys.setdefault(slot.place, value)
                reset = functools.partial(_put_key, slot.holder, slot.step, first)
                self._give([reset], number if gives_streams else None, slot.place)
            elif self._setups:  # A memo that grows with each call is not read again, unless a setup fills it.
                is_filled = _maker(value) or any(slot.place[-1] in each.writes for each in self._setups)
                kept.append((slot.place, value, slot.size() if is_filled else 0, number))
        for cache in variables.caches() if self._setups else ():
            is_filled = any(_name(code) == each.function for each in self._setups if (code := _maker(cache)))
            kept.append((id(cache), cache, cache.cache_info()[1:] if is_filled else 0, numbers.kept))
        for name in filter(sys.modules.__contains__, self._imports):
            kept.append((name, vars(sys.modules[name]), 0, numbers.kept))
        for key, value, size, number in kept:
            known = _found.inside.get(key)
            if afresh or known is None or known[:2] != (id(value), size):
                _found.inside.put(key, known := (id(value), size, self._resets(value)))
            self._give(known[2], number if gives_streams else None)
        for slot in self._arguments:
            self._give(self._resets(slot.read()), numbers.in_arguments if gives_streams else None)

    def _give(self, resets: Iterable[Reset], number: int | None, key: Hashable = None) -> None:
        """Once in each call. With no number, they stay as they are for the rest of it."""
        for reset in resets:
            if (key or reset) not in self._done:
                self._done.add(key or reset)
                if number is not None:
                    reset(number + self._position)

    def _resets(self, root: Any) -> list[Reset]:
        holders: list[tuple[Any, places.Step]] = []

        def inside(obj: Any) -> list[Any]:
            with contextlib.suppress(Exception):  # An object may refuse to be read.
                holders.extend(found := _parts(obj) if len(holders) < _MOST_PARTS else [])
                return list(filter(_may_lead_to_one, itertools.starmap(places.read, found)))
            return []

        makers: dict[Hashable, Callable[[], Reset]] = {}
        others = {*map(id, self._supplied.values()), *map(id, generators.of_modules().values())}
        for obj in walk.reachable(filter(_may_lead_to_one, [root]), inside):
            if live.is_generator(obj) and id(obj) not in others:
                makers[id(obj)] = functools.partial(Positioner, obj)
            elif isinstance(obj, live.loaded_types(("flax.nnx", "RngCount"))):
                makers[id(obj)] = functools.partial(generators.rewinder, obj)
        for holder, step in holders if self._split else ():
            key = places.read(holder, step)
            if places.name_of(step) in self._split and generators.is_key(key) and type(holder) is not tuple:
                makers[id(holder), step] = functools.partial(functools.partial, _put_key, holder, step, key)
        found = {key: _found.resets.get(key) or make() for key, make in makers.items()}
        for key, reset in found.items():
            _found.resets.put(key, reset)
        return list(found.values())

    # Following setups

    def _slots_of(self, setup: Setup) -> list[Slot]:
        return [slot for slot in (*self._variables.slots(), *self._arguments) if _fills(setup, slot)]

    def _may_run(self, setup: Setup) -> bool:
        """What is filled by key and has got no generator so far is taken to get none."""

        def holds_generators(key: Hashable) -> bool:
            known = _found.inside.get(key)
            return bool(known and known[2])

        if not setup.tested:
            keepers: dict[Hashable, Any] = {id(each): each for each in self._variables.caches()}
            keepers |= {slot.place: slot.read() for slot in self._variables.slots()}
            for key, keeper in keepers.items():
                if (code := _maker(keeper)) and _name(code) == setup.function:
                    is_table = isinstance(keeper, dict)
                    size = len(keeper) if is_table else keeper.cache_info().currsize
                    return not size or (holds_generators(key) and (is_table or any(inspect.getargs(code))))
            return False
        slots, usage = self._slots_of(setup), self._variables.usage
        for slot in slots:
            if places.is_empty(value := slot.read()):
                return True
            is_by_key = isinstance(value, places.CONTAINERS) and slot.place[-1] not in usage.assigned
            if is_by_key and isinstance(value, dict) and (named := setup.tested & usage.lazy_parts):
                return not named <= value.keys()  # as in `if "rng" not in STATE:`
            if is_by_key and holds_generators(slot.place):
                return True
        return not slots and setup not in _found.followed

    def _trace(self, pending: list[Setup]) -> None:
        self._pending = pending
        if pending:
            sys.settrace(self._on_call)
        elif sys.gettrace() == self._on_call:
            sys.settrace(self._outer_tracer)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code, holder = frame.f_code, "self"
        if is_property := code is functools.cached_property.__get__.__code__:  # It stores the result.
            code, holder = _maker(frame.f_locals["self"]) or code, "instance"
        name = code.co_qualname, code.co_firstlineno
        mine = [each for each in self._pending if each.function == name]
        if not mine or self._before is not None:
            return None
        guards = bytecode.facts(code).guards
        by_line = {min(g.lines): (each, g) for each in mine for g in guards[::-1] if g.tested <= each.tested}
        running: tuple[Setup, bytecode.Guard | None] | None = None
        if is_property or not mine[-1].tested:
            running = mine[-1], None
            self._begin(seeds=mine[-1].seeds)

        def on_event(frame: types.FrameType, event: str, value: Any) -> Any:
            nonlocal running
            if running and (event == "return" or (running[1] and frame.f_lineno not in running[1].lines)):
                setup, running = running[0], None
                owner = frame.f_locals.get(holder) if "self" in setup.tested else None
                slots = (each for each in self._slots_of(setup) if owner is None or each.holder is owner)
                is_seen = not setup.tested or any(slots)
                self._end(setup, None if setup.tested else value, afresh=not is_seen)
                _found.followed.clear() if is_seen else _found.followed.add(setup)
                self._trace(list(filter(self._may_run, self._setups)))
            entered = by_line.get(frame.f_lineno) if event == "line" and not running else None
            if entered and entered[0] in self._pending:
                running = entered
                self._begin(seeds=entered[0].seeds)
            return on_event

        return on_event

    def _begin(self, *, seeds: bool) -> None:
        self._look(gives_streams=False)  # A generator that the task has put there itself is as it wants it.
        self._before = generators.positioners() if seeds or self._imports else {}
        self._may_have_seeded = seeds

    def _end(self, source: Setup | str, result: Any = None, *, afresh: bool = False) -> None:
        """`result` is on its way into a cache or a `defaultdict`."""
        before, self._before = self._before or {}, None
        if self._may_have_seeded:
            seeded = generators.positioners()
            self._seed_globals()  # for a module that the setup has imported
            for module, start in (generators.positioners() | before).items():
                start(0)
                if seeded[module].root == start.root:
                    del seeded[module]
            _found.seeded[source] = list(seeded.values())
            self._give(seeded.values(), self._numbers.kept)
        self._give(self._resets(result), self._numbers.kept)
        self._look(afresh=afresh)

    @contextlib.contextmanager
    def around_import(self, module: str, top: types.CodeType) -> Iterator[None]:
        is_outermost = module in self._imports and self._before is None
        if is_outermost:
            self._begin(seeds=False)
        self._may_have_seeded |= any("seed" in word.lower() for word in top.co_names)
        try:
            yield
        finally:
            if is_outermost:
                self._end(module, afresh=True)


def _around_import(module: str, top: types.CodeType) -> contextlib.AbstractContextManager[None]:
    current: OwnGenerators | None = getattr(_found.thread, "current", None)
    return current.around_import(module, top) if current else contextlib.nullcontext()


sources.around_import.append(_around_import)
