"""Random numbers: no two tasks draw the same ones, and a seeded script repeats with any number of workers.

A generator that a task holds or names is sent as it is, and the driver's then moves on to a new stream, as
a local call would have moved it. Stream `n` is a hash of the state that the user gave it and of `n`, so a
worker can make that of any call of a `map`.

A task may also reach a global generator through a library, unseen. The worker seeds its own for that from
the driver's state and the task's number, and the driver's is left alone.
"""

import collections
import ctypes
import functools
import gc
import hashlib
import importlib
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.inspecting.bytecode import Access
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import live
from safeexec._state import pickled_values
from safeexec._state.variables import places, records
from safeexec._state.variables.own import CLOSURE
from safeexec._state.variables.places import Step
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.script import Sent
from safeexec._system import this_process
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

NUMPY, PYTHON, TORCH = "numpy.random", "random", "torch"  # the modules that have a global generator

# None of these draws from a global generator. `numpy.random` counts as a package of its own.
_NEVER_DRAW = {"numpy", "jax", "jaxlib", "safeexec", "cloudpickle", *sys.stdlib_module_names} - {
    *("random", "_random", "statistics", "importlib", "pkgutil", "pickle", "runpy", "timeit")
}
_END_OF_RANDOM = random.Random.__mro__[1].__basicsize__
_BYTES_OF_MT19937 = 625 * 4


class Stream(NamedTuple):
    """The first call gets `data`, and the one at position `n` gets stream `number + n` of `root`."""

    module: str | None  # the one whose global generator it is
    data: bytes | None  # None if the first call gets its stream too
    root: bytes | None  # None if every call gets `data`
    number: int


def _entropy(root: bytes, number: int, size: int = 16) -> bytes:
    return hashlib.shake_128(b"%b%d" % (root, number)).digest(size)


def _global_generator(module: str) -> Any:
    found = sys.modules[module]
    return found.default_generator if module == TORCH else found.random.__self__


# The generators: `random.Random`, NumPy's `RandomState` and `BitGenerator`, torch's, and `nnx.RngKey`.


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, live.loaded_types((NUMPY, "RandomState"))):
        return generator.get_state(legacy=False)
    if isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"))):
        return generator.state
    if isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        return generator.get_state().numpy().tobytes()
    return _key_data(generator if _is_key(generator) else generator[...]).tobytes()


def _copy_state(source: Any, generator: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    elif isinstance(generator, live.loaded_types((NUMPY, "RandomState"))):
        if generator is _global_generator(NUMPY):  # The driver's may be of another kind.
            sys.modules[NUMPY].set_bit_generator(source.__reduce__()[1][0])
        generator.set_state(_state(source))
    elif isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"))):
        generator.__setstate__(source.__getstate__())  # with its `SeedSequence`, from which `spawn` draws
    elif isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        generator.set_state(source.get_state())
    else:
        generator.set_value(source[...])


def _seed(generator: Any, root: bytes, number: int) -> None:
    entropy = _entropy(root, number)
    if isinstance(generator, random.Random):
        generator.seed(int.from_bytes(entropy))
    elif hasattr(generator, "random_sample"):  # a `RandomState`
        try:
            generator.seed(sys.modules["numpy"].frombuffer(entropy, "<u4"))
        except TypeError:  # It has another bit generator than MT19937.
            bits = type(generator.__reduce__()[1][0])(int.from_bytes(entropy))
            generator.set_state(bits.state | {"has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"))):
        _copy_state(type(generator)(int.from_bytes(entropy)), generator)
    elif isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        generator.manual_seed(int.from_bytes(entropy[:8]))
    else:
        generator.set_value(_new_key(generator[...], root, number))


# JAX's keys


def _is_key(obj: Any) -> bool:
    """A typed key, or what `jax.random.PRNGKey` gives."""
    if type(obj).__name__ == "PRNGKeyArray":
        return True
    return type(obj).__name__ == "ArrayImpl" and obj.dtype == "uint32" and obj.shape == (2,)


def _key_data(key: Any) -> Any:
    is_typed = type(key).__name__ == "PRNGKeyArray"
    return sys.modules["numpy"].asarray(sys.modules["jax"].random.key_data(key) if is_typed else key)


def _key_like(key: Any, data: Any) -> Any:
    jax = sys.modules["jax"]
    array = jax.device_put(data, key.sharding if key.committed and not key.ndim else None)
    is_typed = type(key).__name__ == "PRNGKeyArray"
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(key)) if is_typed else array


def _new_key(key: Any, root: bytes, number: int) -> Any:
    old = _key_data(key)
    return _key_like(
        key, sys.modules["numpy"].frombuffer(_entropy(root, number, old.nbytes), "<u4").reshape(old.shape)
    )


# On the driver


class _Reading(NamedTuple):
    """What the code in a task's reach does about random numbers."""

    may_draw: bool  # from a global generator, in any way
    draws: list[tuple[types.CodeType, Access]]  # the calls that may be draws, such as `np.random.normal`
    advanced: set[tuple[str, ...]]  # the ways to the keys that it may split, such as `self`, `key`


def _read(plan: Plan) -> _Reading:
    if "random" not in plan.notes:
        facts = [bytecode.facts(code) for code in plan.code.everything]
        words = set().union(*(each.words for each in facts))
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
        splits = not words.isdisjoint(("split", "fold_in"))
        advanced = {
            ("self", *path[1:]) if scope == "local" and path[:1] == code.co_varnames[:1] else path
            for code, flow in (called if splits else ())
            for scope, path in flow.advanced
        }
        plan.notes["random"] = _Reading(may_draw, draws if may_draw else [], advanced)
    return plan.notes["random"]  # type: ignore[no-any-return]


_DRAW_NAMES = {name for name in dir(random.Random) if not name.startswith("_")}


def _draw_names() -> set[str]:
    if "standard_t" not in _DRAW_NAMES and "numpy" in sys.modules:
        _DRAW_NAMES.update(name for name in dir(importlib.import_module(NUMPY).RandomState) if name[0] != "_")
        _DRAW_NAMES.update(("sample", "ranf"))
    return _DRAW_NAMES


def _named_modules(plan: Plan, sent: Sent | None) -> Iterator[str]:
    """The modules whose global generator the task's code draws from by name."""
    functions = {id(each.__code__): each for each in sent.functions} if sent else {}
    for code, (_, scope, path, _) in _read(plan).draws:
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
            generator = _global_generator(found.__name__)
            if hasattr(generator, path[-1]) or path[-1] in ("sample", "ranf"):
                yield found.__name__


Holders = list[tuple[Any, Step]]


def split_keys(plan: Plan, sent: Sent | None, call: object) -> Holders:
    """Where the keys lie that the task replaces by splitting them, as in `KEY, sub = split(KEY)`."""
    advanced = _read(plan).advanced
    if not advanced or not jax_presence.imported():
        return []
    variables = [(each.place, each.holder, each.step) for each in sent.bindings] if sent else []
    variables += ((place, records.read(place[:-1]), place[-1]) for place in plan.variables)
    of_parts = {path[-1] for path in advanced if path[1:]}
    aliases = {(id(places.read(holder, step)), place[-1]) for place, holder, step in variables}
    found: Holders = []
    for place, holder, step in variables:
        name, value = places.name_of(step), places.read(holder, step)
        if len(place) == 2 or CLOSURE in place or step[0] == "cell":
            owners = (path[-2] for path in advanced if path[1:] and path[-1] == name)  # as in `module.KEY`
            is_split = (name,) in advanced or any(
                (id(holder), owner) in aliases or place[0].rpartition(".")[2] == owner for owner in owners
            )
        else:
            is_split = name in of_parts
        if is_split and type(value) is list:
            found += ((value, each) for each in places.steps_into(value))
        elif is_split:
            found.append((holder, step))

    # Among the arguments, an object that splits its own key is a generator. Any other key is a seed.
    of_self = {path[1] for path in advanced if path[0] == "self" and len(path) == 2}

    def parts(obj: Any, attributes: set[str], entries: set[str]) -> Iterator[Any]:
        if type(obj) in (types.MethodType, functools.partial):
            yield from gc.get_referents(obj)
        for step in itertools.islice(places.steps_into(obj), places.MOST_PARTS):
            name, wanted = places.name_of(step), entries if step[0] == "item" else attributes
            if (name,) in advanced if step[0] == "cell" else name in wanted:
                found.append((obj, step))
            yield places.read(obj, step)

    in_variables = [places.read(*each[1:]) for each in variables]
    for roots, attributes, entries in ((in_variables, of_parts, of_parts), ([call], of_self, set[str]())):
        objects = walk.reachable(roots, functools.partial(parts, attributes=attributes, entries=entries))
        collections.deque(itertools.islice(objects, 10 * places.MOST_PARTS), 0)
    keys = {
        (id(holder), step): (holder, step) for holder, step in found if _is_key(places.read(holder, step))
    }
    return list(keys.values())


def mark(holders: Holders) -> bool:
    """Have these keys sent as live objects from now on. True if the task must be pickled again."""
    unmarked = [each for each in holders if not live.split_keys.get(places.read(*each))]
    for holder, step in unmarked:
        key = places.read(holder, step)
        copy = _key_like(key, _key_data(key))  # Other variables may hold the same array, and only read it.
        live.split_keys.put(copy, b"%b%b%d" % (live.SPLIT_KEY, this_process.token(), next(_streams.numbers)))
        places.write(holder, step, copy)
    return bool(unmarked)


class _Streams(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        self.numbers = itertools.count()
        # For each generator: a digest of the state it was left in, and its next stream's root and number.
        self._chains: LRU[bytes, tuple[object, bytes, int]] = LRU(4096)
        self._derived: dict[str, tuple[object, bytes, int]] = {}

    def take(
        self, key: bytes, generator: Any, count: int, move: Callable[[bytes, int], Any] | None
    ) -> Stream:
        """`move` gives the driver's generator another stream, and returns what then holds the state."""
        data = Serializer(Purpose.RESULT).pickle(generator)[1]
        if move is None:
            return Stream(None, data, None, 0)
        state = _digest(generator)
        left, root, number = self._chains.get(key) or (None, b"", 0)
        if left != state:
            root, number = state, 0
        self._chains.put(key, (_digest(move(root, number + count)), root, number + count))
        return Stream(None, data, root, number)

    def derive(self, module: str, count: int) -> Stream:
        """Without touching the driver's stream. Tasks are numbered from its last change."""
        state, is_reseeded = _peek(module)
        seen, root, number = self._derived.get(module) or (None, b"", 0)
        if is_reseeded or seen != state:
            root, number = blobs.digest(module.encode(), pickle.dumps(state)), 0
        self._derived[module] = state, root, number + count
        return Stream(module, None, root, number)


_streams = _Streams()


def _digest(generator: Any) -> bytes:
    return blobs.digest(pickle.dumps(_state(generator), 5))


def _peek(module: str) -> tuple[object, bool]:
    """The state of a global generator, and whether it has been seeded since the last look, if that shows."""
    if module not in sys.modules:
        return this_process.token(), False
    if module == PYTHON:  # The fields of the C object, since `getstate` takes twenty times as long.
        start = object.__basicsize__
        return ctypes.string_at(id(_global_generator(module)) + start, _END_OF_RANDOM - start), False
    if module != NUMPY:
        return _state(_global_generator(module)), False
    numpy_random = sys.modules[NUMPY]
    bits = numpy_random.get_bit_generator()
    if type(bits) is not numpy_random.MT19937:
        return _digest(bits), False
    state = ctypes.string_at(bits.ctypes.state_address, _BYTES_OF_MT19937)  # `bits.state` takes 45 µs.
    is_reseeded = bits.seed_seq is None  # `np.random.seed` clears it, and no draw depends on it.
    if is_reseeded:
        bits.__setstate__((bits.state, numpy_random.SeedSequence(int.from_bytes(blobs.digest(state)))))
    return state, is_reseeded


def describe(
    held: Mapping[bytes, Any], holders: Holders, plan: Plan, sent: Sent | None, count: int
) -> dict[bytes, Stream]:
    """Reserve each generator's streams for `count` calls. With 0, all are sent as they are."""
    if not held and not _read(plan).may_draw:
        return {}
    named = set(_named_modules(plan, sent)) if _read(plan).draws else ()
    if count and not (held or named):  # the usual case
        with _streams.lock:
            wanted = (PYTHON, NUMPY, TORCH) if TORCH in sys.modules else (PYTHON, NUMPY)
            return {module.encode(): _streams.derive(module, count) for module in wanted}
    found: dict[bytes, Stream] = {}
    by_key = {live.split_keys.get(places.read(*each)): each for each in holders}
    with _streams.lock:
        for module in (PYTHON, NUMPY, TORCH):
            generator = _global_generator(module) if module in sys.modules else None
            key = live.key_of(generator) if held else None
            key = key if key and key in held else module.encode()
            if module in named or (key in held and not plan.named.isdisjoint(_draw_names())):
                found[key] = _streams.take(
                    module.encode(), generator, count, _mover(generator, count)
                )._replace(module=module)
            elif count and (generator or module != TORCH):
                found[key] = _streams.derive(module, count)
            elif key in held:
                found[key] = Stream(module, None, None, 0)
        for key, obj in held.items():
            if key.startswith(live.SPLIT_KEY):
                move = _key_mover(key, *by_key[key]) if count and key in by_key else None
                found[key] = _streams.take(key, obj, count, move)
            elif key not in found:
                found[key] = _streams.take(key, obj, count, _mover(obj, count))
    return found


def _mover(generator: Any, count: int) -> Callable[[bytes, int], Any] | None:
    def move(root: bytes, number: int) -> Any:
        _seed(generator, root, number)
        return generator

    return move if count else None


def _key_mover(key: bytes, holder: Any, step: Step) -> Callable[[bytes, int], Any]:
    def move(root: bytes, number: int) -> Any:
        new = _new_key(places.read(holder, step), root, number)
        live.split_keys.put(new, key)
        places.write(holder, step, new)
        return new

    return move


# On a worker


def make(key: bytes, stream: Stream, position: int) -> Any:
    """The generator or key for the call at `position`."""
    if stream.module is not None:
        importlib.import_module(stream.module)
        return _global_generator(stream.module)
    obj = pickled_values.load(stream.data or b"")
    if position and stream.root is not None:
        if key.startswith(live.SPLIT_KEY):
            return _new_key(obj, stream.root, stream.number + position)
        _seed(obj, stream.root, stream.number + position)
    return obj


def position_at(generator: Any, stream: Stream, position: int) -> None:
    """Give a generator that exists already the state for the call at `position`."""
    if stream.root is not None and (position or stream.data is None):
        _seed(generator, stream.root, stream.number + position)
    elif stream.data is not None:
        _copy_state(pickled_values.load(stream.data), generator)


def seed_globals(streams: Iterable[Stream], position: int) -> None:
    """Those of the modules that are imported, and those that the task names."""
    for stream in streams:
        if stream.module in sys.modules:
            position_at(_global_generator(stream.module), stream, position)
        elif stream.data is not None:
            position_at(make(b"", stream, position), stream, position)
