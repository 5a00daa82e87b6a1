"""Random numbers: no two tasks draw the same ones, and a seeded script repeats with any number of workers.

A generator that a task holds or names is sent as it is, and the driver's then moves on to a new stream, as
a local call would have moved it. Stream `n` is a hash of the state that the user gave it and of `n`, so a
worker can make that of any call of a `map`.

A task may also reach a global generator through a library, unseen. The worker seeds its own for that from
the driver's state and the task's number, and the driver's is left alone. If an initializer has seeded it,
that seed takes the place of the driver's state. `worker_generators` has the other ones that workers make.
"""

import collections
import ctypes
import importlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from safeexec._errors import SendError
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.bytecode import Access
from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import live
from safeexec._state import pickled_values
from safeexec._state.random_numbers import generators, numbering, setups, split_keys
from safeexec._state.random_numbers.split_keys import ONE_OF_MANY, Holders
from safeexec._state.variables import places
from safeexec._state.variables.places import Step
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.script import Sent
from safeexec._system import this_process
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

NUMPY, PYTHON, TORCH = generators.NUMPY, generators.PYTHON, generators.TORCH

# None of these draws from a global generator. `numpy.random` counts as a package of its own.
_NEVER_DRAW = {"numpy", "jax", "jaxlib", "safeexec", "cloudpickle", *sys.stdlib_module_names} - {
    *("random", "_random", "statistics", "importlib", "pkgutil", "pickle", "runpy", "timeit")
}
# emcee's copies the state of NumPy's global generator, so tasks that shared that would draw alike.
_SAMPLER = "EnsembleSampler"
_END_OF_RANDOM = random.Random.__mro__[1].__basicsize__
_BYTES_OF_MT19937 = 625 * 4
_UNUSED_BITS, _MARK = 0x7FFFFFFF, 0x5AFE5EED
_OF_THE_INITIALIZER = b"initializer"  # in place of a root: use the state that the worker's initializer left


class Stream(NamedTuple):
    """The first call gets `data`, and the one at position `n` gets stream `number + n` of `root`."""

    module: str | None  # the one whose global generator it is
    data: bytes | None  # None if the first call gets its stream too
    root: bytes | None  # None if every call gets `data`
    number: int


# On the driver


class _Reading(NamedTuple):
    """What the code in a task's reach does about random numbers."""

    may_draw: bool  # from a global generator, in any way
    draws: list[tuple[types.CodeType, Access]]  # the calls that may be draws, such as `np.random.normal`
    split: setups.Split
    words: set[str]
    may_make_one: bool  # whether it makes or seeds a generator anywhere


def _read(plan: Plan) -> _Reading:
    if "random" not in plan.notes:
        facts = [bytecode.facts(code) for code in plan.code.everything]
        words = setups.words_of(plan)
        is_opaque = any(
            each.computes_globals or each.computes_imports or each.computes_attributes for each in facts
        )
        is_opaque = is_opaque or any(each.key is None for each in plan.variables.values())
        paths = (access.path for each in facts if "random" in each.names for access in each.flow.accesses)
        names_random = any("random" in path[1:] and path[0] != "jax" for path in paths)  # as in `np.random`
        may_draw = is_opaque or not plan.libraries <= _NEVER_DRAW or names_random
        called = [(code, bytecode.facts(code).flow) for code in plan.code.called]
        draws = [
            (code, each) for code, flow in called for each in flow.accesses if each.path[-1] in _draw_names()
        ]
        split = split_keys.names(plan)
        makes = setups.may_make_one(words, splits=bool(split))
        _refuse_iterators(plan)
        plan.notes["random"] = _Reading(may_draw, draws if may_draw else [], split, words, makes)
    return plan.notes["random"]  # type: ignore[no-any-return]


def _refuse_iterators(plan: Plan) -> None:
    """Each worker would run its own copy of a module's Python generator, from the same seed."""
    for place, found in plan.variables.items():
        frame = found.obj.gi_frame if type(found.obj) is types.GeneratorType else None
        if frame is None or not any(
            places.name_of(place[-1]) in bytecode.facts(code).words for code in plan.code.called
        ):
            continue
        facts = bytecode.facts(frame.f_code)
        held = (*frame.f_locals.values(), *map(frame.f_globals.get, facts.globals))
        wrappers = live.loaded_types((NUMPY, "Generator"))
        if setups.may_make_one(facts.names, splits="split" in facts.names) or any(
            live.is_generator(each) or isinstance(each, wrappers) or live.is_key(each) for each in held
        ):
            raise SendError(
                f"Cannot send {places.label(place)}, a Python generator of random numbers: each worker's own "
                "would yield the same ones. Draw on the driver and pass the values, have the task use the "
                f"random generator itself, or name it in {place[0]}.__safeexec_local__ to accept this."
            )


_DRAW_NAMES = {name for name in dir(random.Random) if not name.startswith("_")}


def _draw_names() -> set[str]:
    if "standard_t" not in _DRAW_NAMES and "numpy" in sys.modules:
        _DRAW_NAMES.update(name for name in dir(importlib.import_module(NUMPY).RandomState) if name[0] != "_")
        _DRAW_NAMES.update(("sample", "ranf"))
    return _DRAW_NAMES


def _named_modules(plan: Plan, sent: Sent | None, only: str | None = None) -> Iterator[str]:
    """The modules whose global generator the task's code calls by name, or `only` by this method."""
    functions = {id(each.__code__): each for each in sent.functions} if sent else {}
    for code, (_, scope, path, *_) in _read(plan).draws:
        function, imported = functions.get(id(code)), bytecode.facts(code).flow.imported
        if scope == "local" and path[0] in imported:
            root, path = sys.modules, (*imported[path[0]].split("."), *path[1:])
            found: Any = root.get(path[0])
        elif scope == "closure" and function:
            found = places.read(function, ("cell", path[0]))
        elif scope == "global" and (function or id(code) in plan.homes):
            found = (function.__globals__ if function else vars(sys.modules[plan.homes[id(code)]])).get(
                path[0]
            )
        else:
            continue
        for name in path[1:-1]:
            found = getattr(found, name, None) if type(found) is types.ModuleType else None
        if path[1:] and type(found) is types.ModuleType and found.__name__ in (NUMPY, PYTHON):
            generator = generators.of_module(found.__name__)
            if only in (None, path[-1]) and (hasattr(generator, path[-1]) or path[-1] in ("sample", "ranf")):
                yield found.__name__


class _Streams(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        # For each generator: a digest of the state it was left in, and its next stream's root and number.
        self._chains: LRU[bytes, tuple[object, bytes, int]] = LRU(4096)
        self._derived: dict[str, tuple[object, bytes, int]] = {}
        self.torch_seed: int | None = None
        self._seedings: collections.Counter[str] = collections.Counter()

    def take(
        self, key: bytes, generator: Any, count: int, move: Callable[[bytes, int], Any] | None
    ) -> Stream:
        """`move` gives the driver's generator another stream, and returns what then holds the state."""
        data = generators.dumps(generator)
        if move is None:
            return Stream(None, data, None, 0)
        if generators.is_seed_sequence(generator):
            generators.skip_children(generator, count)
            return Stream(None, data, b"", 0)
        state = generators.digest(generator)
        left, root, number = self._chains.get(key) or (None, b"", 0)
        if left != state:
            root, number = state, 0
        self._chains.put(key, (generators.digest(move(root, number + count)), root, number + count))
        if number and key.startswith(ONE_OF_MANY):  # The driver's has not moved.
            data = generators.dumps(generators.new_key(generator, root, number))
        return Stream(None, data, root, number)

    def look(self, module: str) -> tuple[object, int]:
        """The state of a global generator, and how often it has been seen to be seeded."""
        state, is_reseeded = _peek(module)
        self._seedings[module] += is_reseeded
        return state, self._seedings[module]

    def seedings(self) -> dict[str, int]:
        """How often the driver has been seen to seed each global generator."""
        with self.lock:
            return {module: self.look(module)[1] for module in (PYTHON, NUMPY, TORCH)}

    def take_global(self, module: str, generator: Any, count: int) -> Stream:
        """As `take`. Moving the generator on does not count as a seed of the driver's."""

        def move(root: bytes, number: int) -> Any:
            generators.seed(generator, root, number)
            _peek(module)
            return generator

        self.look(module)
        return self.take(module.encode(), generator, count, move if count else None)._replace(module=module)

    def derive(self, module: str, count: int) -> Stream:
        """Streams for a global generator that leave the driver's alone. Numbers restart when it changes."""
        now = self.look(module)
        seen, root, number = self._derived.get(module) or (None, b"", 0)
        if seen != now:
            root, number = blobs.digest(module.encode(), pickle.dumps(now[0])), 0
        self._derived[module] = now, root, number + count
        return Stream(module, None, root, number)


_streams = _Streams()


def _fields_of_random() -> bytes:
    start = object.__basicsize__
    return ctypes.string_at(id(generators.of_module(PYTHON)) + start, _END_OF_RANDOM - start)


def _peek(module: str) -> tuple[object, bool]:
    """The state of a global generator, and whether it has been seeded since the last look, if that shows."""
    if module not in sys.modules:
        return this_process.token(), False
    if module == PYTHON:  # The fields of the C object, since `getstate` takes twenty times as long.
        state = _fields_of_random()
        # After the index comes the first word, of which only the top bit bears on later draws. The others
        # take a mark, which `seed` removes.
        word = int.from_bytes(state[4:8], sys.byteorder)
        is_reseeded = word & _UNUSED_BITS != _MARK and any(state[:4])
        if is_reseeded:
            version, words, gauss = random.getstate()
            random.setstate((version, (words[0] & ~_UNUSED_BITS | _MARK, *words[1:]), gauss))
        return _fields_of_random() if is_reseeded else state, is_reseeded
    if module == TORCH:  # Only a seed that differs from the last one shows.
        generator = generators.of_module(module)
        earlier, _streams.torch_seed = _streams.torch_seed, generator.initial_seed()
        return generators.state_of(generator), earlier not in (None, _streams.torch_seed)
    numpy_random = sys.modules[NUMPY]
    bits = numpy_random.get_bit_generator()
    if type(bits) is not numpy_random.MT19937:
        return generators.digest(bits), False
    state = ctypes.string_at(bits.ctypes.state_address, _BYTES_OF_MT19937)  # `bits.state` takes 45 µs.
    is_reseeded = bits.seed_seq is None  # `np.random.seed` clears it, and no draw depends on it.
    if is_reseeded:
        bits.__setstate__((bits.state, numpy_random.SeedSequence(int.from_bytes(blobs.digest(state)))))
    return state, is_reseeded


class Initialized:
    """What an executor's initializer may do about generators, and how many calls have reached that."""

    def __init__(self) -> None:
        self._names: Set[str] | None = frozenset()  # that it sets. None if it may be any.
        self._seeded: dict[str, int] = {}  # the modules, and how often the driver had seeded each by then
        self._calls = 0

    def read(self, functions: list[Any], plan: Plan, sent: Sent | None) -> None:
        self._names = None if plan.usage.is_dynamic else plan.usage.assigned | plan.usage.changed
        named = {*_named_modules(plan, sent, "seed"), *[TORCH] * ("manual_seed" in _read(plan).words)}
        for module in generators.of_modules():
            seed = getattr(sys.modules[module], "manual_seed" if module == TORCH else "seed")
            if module in named or any(each is seed for each in functions):
                self._seeded[module] = _streams.look(module)[1]

    def seeded(self) -> list[str]:
        """The modules whose global generator it has seeded, and the driver has not since."""
        return [module for module, times in self._seeded.items() if _streams.look(module)[1] == times]

    def number(self, plan: Plan, count: int) -> int | None:
        """The first of `count`, for calls that may reach what it set."""
        reading = _read(plan)
        is_reached = bool(reading.words if self._names is None else self._names & reading.words)
        is_reached = is_reached or bool(plan.empty and "distributed" in sys.modules)  # as by `Client.run`
        if not (is_reached or (self._seeded and reading.may_draw)):
            return None
        with _streams.lock:
            self._calls += count
            return self._calls - count


def describe(
    held: Mapping[bytes, Any],
    holders: Holders,
    plan: Plan,
    sent: Sent | None,
    calls: numbering.Calls,
    initialized: Initialized | None,
) -> tuple[dict[bytes, Stream], Any]:
    """Reserve the streams for these calls, and the numbers for `worker_generators`.

    With no calls, the driver's generators are sent as they are.
    """
    reading, numbers, count = _read(plan), None, calls.number
    first = initialized.number(plan, count) if initialized and count else None
    seeded = initialized.seeded() if initialized and first is not None and reading.may_draw else []
    if count and (reading.may_make_one or first is not None):
        numbers = numbering.number(plan, sent, calls, reading.split, first, _streams.seedings)
    if not (held or reading.may_draw):
        return {}, numbers
    given = {module: Stream(module, None, _OF_THE_INITIALIZER, first or 0) for module in seeded}
    return _streams_for(held, holders, plan, sent, given, count), numbers


def _streams_for(
    held: Mapping[bytes, Any],
    holders: Holders,
    plan: Plan,
    sent: Sent | None,
    given: dict[str, Stream],
    count: int,
) -> dict[bytes, Stream]:
    named = set(_named_modules(plan, sent)) if _read(plan).draws else set()
    if _SAMPLER in _read(plan).words and NUMPY in sys.modules:
        named.add(NUMPY)
    if count and not (held or named):  # the usual case
        with _streams.lock:
            wanted = (PYTHON, NUMPY, TORCH) if TORCH in sys.modules else (PYTHON, NUMPY)
            return {module.encode(): given.get(module) or _streams.derive(module, count) for module in wanted}
    found: dict[bytes, Stream] = {}
    by_key = {live.split_keys.get(places.read(*each)): each for each in holders}
    with _streams.lock:
        for module in (PYTHON, NUMPY, TORCH):
            generator = generators.of_module(module) if module in sys.modules else None
            key = live.key_of(generator) if held else None
            key = key if key and key in held else module.encode()
            if module in given:
                found[key] = given[module]
            elif module in named or (key in held and not plan.named.isdisjoint(_draw_names())):
                found[key] = _streams.take_global(module, generator, count)
            elif count and (generator or module != TORCH):
                found[key] = _streams.derive(module, count)
            elif key in held:
                found[key] = Stream(module, None, None, 0)
        for key, obj in held.items():
            if key.startswith(live.SPLIT_KEY):
                move = _key_mover(key, *by_key[key]) if count and key in by_key else None
                found[key] = _streams.take(key, obj, count, move)
            elif key not in found:
                is_only_read = generators.is_seed_sequence(obj) and not _may_spawn(plan)
                found[key] = _streams.take(key, obj, count, _mover(obj, 0 if is_only_read else count))
    return found


def _may_spawn(plan: Plan) -> bool:
    return "spawn" in _read(plan).words or "spawn" in plan.named


def _mover(generator: Any, count: int) -> Callable[[bytes, int], Any] | None:
    def move(root: bytes, number: int) -> Any:
        generators.seed(generator, root, number)
        return generator

    return move if count else None


def _key_mover(key: bytes, holder: Any, step: Step) -> Callable[[bytes, int], Any]:
    def move(root: bytes, number: int) -> Any:
        if key.startswith(ONE_OF_MANY):
            return places.read(holder, step)
        new = generators.new_key(places.read(holder, step), root, number)
        live.split_keys.put(new, key)
        places.write(holder, step, new)
        return new

    return move


# On a worker


def make(key: bytes, stream: Stream, position: int) -> Any:
    """The generator or key for the call at `position`."""
    if stream.module is not None:
        importlib.import_module(stream.module)
        return generators.of_module(stream.module)
    obj = pickled_values.load(stream.data or b"")
    if position and stream.root is not None:
        if key.startswith(live.SPLIT_KEY):
            return generators.new_key(obj, stream.root, stream.number + position)
        position_at(obj, stream, position)
    if key.startswith(live.GENERATOR):
        pickled_values.drivers_keys.put(id(obj), (obj, key))
    return obj


def position_at(generator: Any, stream: Stream, position: int) -> None:
    """Give a generator that exists already the state for the call at `position`."""
    generators.position(generator, stream.data, stream.root, stream.number, position)


_as_initialized: dict[str, generators.Positioner] = {}


def keep_as_initialized() -> None:
    _as_initialized.update(generators.positioners())


def seed_globals(streams: Iterable[Stream], position: int) -> None:
    """Those of the modules that are imported, and those that the task names."""
    for stream in streams:
        module, data, root, number = stream
        if data is not None:
            position_at(make(b"", stream, position), stream, position)
        elif root == _OF_THE_INITIALIZER and module in _as_initialized:
            _as_initialized[module](number + position)
        elif root is not None and module in sys.modules:
            generators.seed(generators.of_module(module), root, number + position)
