"""Generators that the driver never sees, since each worker makes its own from the same seed.

The driver numbers the calls that may reach one, in `numbering`. Before a call, the worker looks for
generators in all that it keeps: what an initializer set, fills, caches, and the modules that only tasks
import. It gives each the stream with the call's number. Call 0 gets them as they were made.

That leaves the call that makes one. What its setup draws, such as a model's weights, must be the same on
every worker, and what it draws afterwards must not. So the worker looks again as soon as the setup ends.
Python shows that moment only to `sys.settrace`, which is therefore set while a setup has yet to run. A
branch counts only if it is seen to fill what it tests, so a seed under any other `if` stands.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import pickle
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.reducers import live, objects
from safeexec._state.module_text import sources
from safeexec._state.random_numbers import generators, setups
from safeexec._state.random_numbers.generators import NUMPY, Positioner
from safeexec._state.random_numbers.setups import Count, Numbers, Setup
from safeexec._state.random_numbers.tested_parts import TestedParts
from safeexec._state.variables import places
from safeexec._state.variables.own import Slot
from safeexec._state.variables.task import TaskVariables
from safeexec._system.forks import PerProcess
from safeexec._system.tables import LRU

_MOST_PARTS = 100_000  # of one value that are looked at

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


def _reachable(roots: list[Any], holders: list[tuple[Any, places.Step]]) -> Iterator[Any]:
    """All that may be a generator or hold one. Adds the holder and the step of each part to `holders`."""

    def inside(obj: Any) -> list[Any]:
        with contextlib.suppress(Exception):  # An object may refuse to be read.
            holders.extend(found := _parts(obj) if len(holders) < _MOST_PARTS else [])
            return list(filter(_may_lead_to_one, itertools.starmap(places.read, found)))
        return []

    return walk.reachable(filter(_may_lead_to_one, roots), inside)


def _put_key(holder: Any, step: places.Step, key: Any, number: int) -> None:
    places.write(holder, step, generators.new_key(key, generators.digest(key), number) if number else key)


class _Found(PerProcess):
    """What this worker has found so far."""

    def renew(self) -> None:
        self.resets: LRU[Hashable, Reset] = LRU(4096)  # by the id of a generator, or where a key lies
        # For each thing that is kept: its id and size when it was looked through, and what was in it.
        self.inside: LRU[Hashable, tuple[int, object, list[Reset]]] = LRU(1024)
        self.first_keys: dict[places.Place, Any] = {}  # those that variables were filled with
        # The global generators that each has seeded, by module. One that fills by key has some for each key.
        self.seeded: dict[tuple[Setup | str, int | None], dict[str, Positioner]] = {}
        self.followed: set[Setup] = set()  # those that have run, and filled no slot that shows it
        self.idle: set[Hashable] = set()  # the kinds of task whose last call had no generator and no setup
        self.thread = threading.local()


_found = _Found()


class _Ran(NamedTuple):
    """A setup or an import that has run and left something that later calls find."""

    source: Setup | str
    result: Any = None  # on its way into a cache or a `defaultdict`
    in_argument: Slot | None = None  # what it has filled, if that is not the worker's to keep
    is_hidden: bool = False  # whether no slot shows what it has filled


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
        sources = *self._setups, *self._imports
        self._counts = dict(zip(sources, map(Count._make, self._numbers.counts), strict=True))
        self._variables, self._supplied, self._seed_globals = variables, supplied, seed_globals
        self._position, self._outer_tracer = 0, sys.gettrace()
        self._arguments: list[Slot] = []
        self._done: set[Hashable] = set()  # what has the present call's stream
        self._pending: list[Setup] = []
        # While a setup runs: the global generators before it, and whether it may have seeded them.
        self._before: dict[str, Positioner] | None = None
        self._may_have_seeded = False
        self._depth = 0  # how many setups are running, one inside the other
        self._entered: set[Setup] = set()  # since the outermost began
        self._ran: list[_Ran] = []  # those of them that have ended

    def is_idle(self) -> bool:
        return self._kind in _found.idle

    def draws_nothing(self) -> bool:
        """As `is_idle`, but it needs no earlier call, and holds only once the variables are in force."""
        return self.is_idle() or not (self._setups or self._imports or any(self._variables.initialized()))

    def before_call(self, position: int, call: Any) -> None:
        self._position, self._done, self._before = position, set(), None
        self._depth = 0
        if self._numbers.in_arguments:
            self._arguments = setups.in_arguments(call, self._setups)
        for slot in self._variables.slots() if self._split else ():
            if places.is_empty(slot.read()):
                _found.first_keys.pop(slot.place, None)
        self._look()
        self._trace(list(filter(self._may_run, self._setups)))
        for source in (*filter(sys.modules.__contains__, self._imports), *self._setups):
            key = self._key(source)
            has_run = source not in self._pending if key is None else self._number(source)
            if has_run:
                self._give_globals(source, _found.seeded.get((source, key), {}))
        _found.thread.current = self
        is_idle = not (self._done or self._pending) and all(map(sys.modules.__contains__, self._imports))
        (_found.idle.add if is_idle else _found.idle.discard)(self._kind)

    def close(self) -> None:
        _found.thread.current = None
        self._trace([])

    # The present call's numbers

    def _key(self, source: Setup | str) -> int | None:
        """Stands for the key that the call looks up in what `source` fills, if the driver knows it."""
        firsts = self._counts[source].first_with_key
        return firsts[self._position] if firsts else None

    def _number(self, source: Setup | str) -> int:
        number = self._counts[source].number + self._position
        return 0 if number == self._key(source) else number

    def _number_for(self, slot: Slot, value: Any) -> int:
        """That of the setups which fill `slot`, as far as their words show."""
        name, code = places.name_of(slot.step), setups.maker(value)
        found = (
            [
                each
                for each in self._setups
                if name in each.tested or (code and setups.name_of(code) == each.function)
            ]
            or [each for each in self._setups if name in each.assigns or name in each.writes]
            or self._setups
        )
        return max(map(self._number, found))

    def _number_in_argument(self, slot: Slot) -> int:
        numbers = self._numbers.in_arguments
        return numbers.get(slot.place, max(numbers.values())) + self._position

    # Finding generators

    def _kept(self) -> Iterator[tuple[Hashable, Any, object, int]]:
        """Each thing that is kept: its name, itself, its size if a setup fills it, and its number."""
        variables, initialized = self._variables, self._numbers.initialized
        if initialized is not None:
            for place, obj in variables.initialized():
                yield ("set", place), obj, 0, initialized + self._position
        for cache in variables.caches() if self._setups else ():
            code = setups.maker(cache)
            mine = [each for each in self._setups if code and setups.name_of(code) == each.function]
            size = cache.cache_info()[1:] if mine else 0
            yield id(cache), cache, size, max(map(self._number, mine or self._setups))
        # A memo that grows with each call is not read again, unless a setup fills it.
        for slot in variables.slots() if self._setups else ():
            value = slot.read()
            is_filled = setups.maker(value) or any(slot.place[-1] in each.writes for each in self._setups)
            yield slot.place, value, slot.size() if is_filled else 0, self._number_for(slot, value)
        for name in filter(sys.modules.__contains__, self._imports):
            yield name, vars(sys.modules[name]), 0, self._number(name)

    def _is_split(self, holder: Any, step: places.Step) -> bool:
        """Whether this is a JAX key that the task replaces."""
        methods = [method for method, name in self._split if name == places.name_of(step)]
        is_named = any(not each or setups.has_method(holder, each) for each in methods)
        return is_named and type(holder) is not tuple and live.is_key(places.read(holder, step))

    def _look(self, *, afresh: bool = False, gives_streams: bool = True) -> None:
        """Through all that the worker keeps. Unless `afresh`, only where something has been put since."""
        initialized = self._numbers.initialized
        for slot in self._variables.slots() if self._split else ():
            if self._is_split(slot.holder, slot.step) and (self._setups or initialized is not None):
                first = _found.first_keys.setdefault(slot.place, slot.read())
                reset = functools.partial(_put_key, slot.holder, slot.step, first)
                number = (
                    self._number_for(slot, first) if self._setups else (initialized or 0) + self._position
                )
                self._give([reset], number if gives_streams else None, slot.place)
        for key, value, size, number in self._kept():
            known = _found.inside.get(key)
            if afresh or known is None or known[:2] != (id(value), size):
                _found.inside.put(key, known := (id(value), size, self._resets(value)))
            self._give(known[2], number if gives_streams else None)
        for slot in self._arguments:
            self._give(self._resets(slot.read()), self._number_in_argument(slot) if gives_streams else None)

    def _give(self, resets: Iterable[Reset], number: int | None, key: Hashable = None) -> None:
        """Once in each call. With no number, they stay as they are for the rest of it."""
        for reset in resets:
            if (key or reset) not in self._done:
                self._done.add(key or reset)
                if number is not None:
                    reset(number)

    def _give_globals(self, source: Setup | str, seeded: Mapping[str, Positioner]) -> None:
        """Apart from those that the driver has seeded since, unless this is the first call with its key."""
        number = self._number(source)
        overruled = self._counts[source].overruled if number or self._key(source) is None else ()
        self._give((each for module, each in seeded.items() if module not in overruled), number)

    def _resets(self, root: Any) -> list[Reset]:
        holders: list[tuple[Any, places.Step]] = []
        makers: dict[Hashable, Callable[[], Reset]] = {}
        others = {*map(id, self._supplied.values()), *map(id, generators.of_modules().values())}
        for obj in _reachable([root], holders):
            if live.is_generator(obj) and id(obj) not in others:
                makers[id(obj)] = functools.partial(Positioner, obj)
            elif isinstance(obj, live.loaded_types(("flax.nnx", "RngCount"))):
                makers[id(obj)] = functools.partial(generators.rewinder, obj)
        for holder, step in holders if self._split else ():
            if self._is_split(holder, step):
                key = places.read(holder, step)
                makers[id(holder), step] = functools.partial(functools.partial, _put_key, holder, step, key)
        found = {key: _found.resets.get(key) or make() for key, make in makers.items()}
        for key, reset in found.items():
            _found.resets.put(key, reset)
        return list(found.values())

    # Following setups

    def _slots_of(self, setup: Setup) -> list[Slot]:
        return [slot for slot in (*self._variables.slots(), *self._arguments) if setups.fills(setup, slot)]

    def _may_run(self, setup: Setup) -> bool:
        """What is filled by key and has got no generator so far is taken to get none."""

        def holds_generators(key: Hashable) -> bool:
            known = _found.inside.get(key)
            return bool(known and known[2]) or (setup.seeds and self._key(setup) is not None)

        if not setup.tested:
            keepers: dict[Hashable, Any] = {id(each): each for each in self._variables.caches()}
            keepers |= {slot.place: slot.read() for slot in self._variables.slots()}
            for key, keeper in keepers.items():
                if (code := setups.maker(keeper)) and setups.name_of(code) == setup.function:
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
        code = frame.f_code
        if is_property := code is functools.cached_property.__get__.__code__:  # It stores the result.
            code = setups.maker(frame.f_locals["self"]) or code
        name = code.co_qualname, code.co_firstlineno
        mine = [each for each in self._pending if each.function == name and each not in self._entered]
        if not mine:
            return None
        if is_property or not mine[-1].tested:
            return self._follow_function(mine[-1], frame.f_locals["instance"] if is_property else None)
        return self._follow_guards(mine, bytecode.facts(code).guards)

    def _follow_function(self, setup: Setup, owner: Any) -> Any:
        """The tracer for a function whose result is kept. `owner` is the object of a `cached_property`."""

        def on_event(frame: types.FrameType, event: str, value: Any) -> Any:
            if event == "return":
                self._end(_Ran(setup, value) if owner is None else self._lasting(setup, [owner], []))
                self._settle([setup])
            return on_event

        self._begin(setup)
        return on_event

    def _follow_guards(self, mine: list[Setup], guards: list[bytecode.Guard]) -> Any:
        """The tracer for a function with guarded branches."""
        by_line = {min(g.lines): (each, g) for each in mine for g in guards[::-1] if g.tested <= each.tested}
        running: list[tuple[Setup, bytecode.Guard, TestedParts]] = []
        seen: dict[int, Setup] = {}  # by the line of each test that has been made

        def begin(frame: types.FrameType, setup: Setup, guard: bytecode.Guard) -> None:
            parts = TestedParts(frame, guard.tested, (slot.holder for slot in self._slots_of(setup)))
            if parts.may_be_filled:
                running.append((setup, guard, parts))
                self._begin(setup)
                if guard.later_calls:
                    frame.f_trace_opcodes = True
                    sys.settrace(self._on_call)  # Python 3.12 reads that flag only here.

        def end(frame: types.FrameType) -> None:
            setup, _, parts = running.pop()
            frame.f_trace_opcodes = any(guard.later_calls for _, guard, _ in running)
            filled = parts.filled(frame)
            self._end(self._lasting(setup, filled, parts.globals, frame.f_globals))
            self._settle([setup] if filled else [])

        def on_event(frame: types.FrameType, event: str, _: Any) -> Any:
            if event == "opcode":
                if running and frame.f_lasti in running[-1][1].later_calls and running[-1][2].filled(frame):
                    again = running[-1][:2]  # The line may fill something else too.
                    end(frame)
                    if again[0] in self._pending:
                        begin(frame, *again)
                return on_event
            while running and (event == "return" or frame.f_lineno not in running[-1][1].lines):
                end(frame)
            if event == "return" and seen:
                self._settle(seen.values())
            setup, guard = by_line.get(frame.f_lineno, (None, None)) if event == "line" else (None, None)
            if setup and guard and setup in self._pending and not any(guard is each[1] for each in running):
                if frame.f_lineno in seen:  # A loop must not stay traced for a branch that fills nothing.
                    self._settle([setup])
                    if setup not in self._pending:
                        return on_event
                seen[frame.f_lineno] = setup
                begin(frame, setup, guard)
            return on_event

        return on_event

    def _settle(self, followed: Iterable[Setup]) -> None:
        """Stop tracing for the setups that will not run again, unless this is inside another."""
        if not self._depth:
            _found.followed.update(each for each in followed if not self._slots_of(each))
            self._trace(list(filter(self._may_run, self._setups)))

    def _lasting(self, setup: Setup, filled: list[Any], held: list[Any], scope: Any = None) -> _Ran | None:
        """None unless a later call would find one of the objects that the setup has `filled`.

        Args:
            held: The values of some variables in `scope`, which is the setup's global namespace.
        """
        ids = set(map(id, filled))

        def is_filled(obj: Any) -> bool:
            if type(obj) is types.ModuleType:
                return id(obj) in ids or id(vars(obj)) in ids
            return id(obj) in ids or (type(obj) is types.FunctionType and id(obj.__code__) in ids)

        def shows_it(slot: Slot) -> bool:
            return is_filled(slot.holder) or bool(slot.size() and is_filled(slot.read()))

        if not filled:
            return None
        if any(map(shows_it, self._variables.slots())):
            return _Ran(setup)
        if slot := next(filter(shows_it, self._arguments), None):
            return _Ran(setup, in_argument=slot)
        if id(scope) in ids or any(isinstance(each, type | types.ModuleType) for each in filled):
            return _Ran(setup, is_hidden=True)
        if any(map(is_filled, _reachable([*held, *(each[1] for each in self._kept())], []))):
            return _Ran(setup, is_hidden=True)
        for slot in self._arguments:
            if any(map(is_filled, _reachable([slot.read()], []))):
                return _Ran(setup, in_argument=slot)
        return None

    def _begin(self, source: Setup | str) -> None:
        seeds = isinstance(source, Setup) and source.seeds
        if not self._depth:
            self._look(gives_streams=False)  # A generator that the task has put there is as it wants it.
            self._before, self._may_have_seeded, self._ran = None, False, []
        if self._before is None and (seeds or self._imports):
            self._before = generators.positioners()
        self._depth += 1
        self._may_have_seeded |= seeds
        self._entered.update([source] if isinstance(source, Setup) else ())

    def _end(self, ran: _Ran | None) -> None:
        """Only the outermost gives out streams, since what it draws must be the same on every worker."""
        self._depth -= 1
        self._ran += [ran] if ran else []
        if self._depth:
            return
        self._entered.clear()
        if self._ran and self._may_have_seeded:
            self._take_over_globals(self._ran[-1])
        for each in self._ran[-1:] if ran else self._ran:
            self._give(self._resets(each.result), self._number(each.source))
        if any(not each.is_hidden and not each.in_argument for each in self._ran):
            _found.followed.clear()  # What is new may hold objects whose setups have yet to run.
        self._look(afresh=any(each.is_hidden for each in self._ran), gives_streams=bool(self._ran))

    def _take_over_globals(self, ran: _Ran) -> None:
        """Give the global generators that a setup has seeded their streams, and put back the others."""
        seeded = generators.positioners()
        self._seed_globals()  # for a module that the setup has imported
        for module, start in (generators.positioners() | (self._before or {})).items():
            start(0)
            if seeded[module].root == start.root:
                del seeded[module]
        if ran.in_argument:
            self._give(seeded.values(), self._number_in_argument(ran.in_argument))
        else:
            _found.seeded[ran.source, self._key(ran.source)] = seeded
            self._give_globals(ran.source, seeded)

    @contextlib.contextmanager
    def around_import(self, module: str, top: types.CodeType) -> Iterator[None]:
        if is_followed := module in self._imports:
            self._begin(module)
        self._may_have_seeded |= any("seed" in word.lower() for word in top.co_names)
        try:
            yield
        finally:
            if is_followed:
                self._end(_Ran(module, is_hidden=True))


def _around_import(module: str, top: types.CodeType) -> contextlib.AbstractContextManager[None]:
    current: OwnGenerators | None = getattr(_found.thread, "current", None)
    return current.around_import(module, top) if current else contextlib.nullcontext()


sources.around_import.append(_around_import)
