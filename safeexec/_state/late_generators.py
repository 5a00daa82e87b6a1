"""Generators that the driver never sees, since each worker makes its own: at an import, or in a lazy fill.

The driver numbers the tasks that reach such a source. A worker looks for generators as soon as the source has
run, and from then on gives each call the stream with its number. Call 0 gets them as they were made.
"""

import contextlib
import dis
import functools
import itertools
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.reducers import live, objects
from safeexec._state import generators, sources
from safeexec._state.generators import NUMPY, PYTHON, TORCH
from safeexec._state.guards import Guard, cache_around, guards
from safeexec._state.variables import places
from safeexec._state.variables.own import own
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.script import Sent
from safeexec._system.forks import PerProcess
from safeexec._system.tables import LRU
from safeexec._telemetry.recording import activities

_CONSTRUCTORS = frozenset(
    {"default_rng", "RandomState", "Random", "Generator", "SeedSequence", "Rngs", "LatinHypercube", "Sobol"}
)
Path = tuple[str, ...]


class Source(NamedTuple):
    kind: str  # "import", "fill" or "cache"
    name: str  # of the module, the global that is tested, or the function
    functions: tuple[str, ...] = ()  # those in which it runs
    paths: tuple[Path, ...] = ()  # what it may fill, from the globals of such a function
    split: tuple[str, ...] = ()  # the names of the JAX keys that tasks replace
    version: object = None  # changes when a cache is made anew


# On the driver


def _seeds(words: Collection[str]) -> bool:
    return any("seed" in word.lower() for word in words) and not {"random", "torch"}.isdisjoint(words)


def may_make_one(words: Collection[str], callees: Iterable[types.CodeType], *, splits: bool) -> bool:
    return any(
        not _CONSTRUCTORS.isdisjoint(each)
        or _seeds(each)
        or (splits and not {"key", "PRNGKey"}.isdisjoint(each))
        for each in (words, *(bytecode.facts(code).names for code in callees))
    )


def _run_at_import(top: types.CodeType, plan: Plan) -> Iterator[types.CodeType]:
    """The functions and classes that the top level names, other than to define them."""
    inner = [each for each in top.co_consts if isinstance(each, types.CodeType)]
    loaded = _loaded(top)

    def named(words: Collection[str]) -> list[types.CodeType]:
        return [each for each in inner if each.co_name in words]

    bodies = [each for each in inner if "__qualname__" in each.co_names and _CONSTRUCTORS & {*each.co_names}]
    yield from walk.reachable([*named(loaded), *bodies], lambda code: named(bytecode.facts(code).names))
    yield from plan.code.named(loaded)


def _loaded(code: types.CodeType) -> set[str]:
    return {
        step.argval
        for step in dis.get_instructions(code)
        if step.opname.startswith("LOAD_") and step.opcode in dis.hasname
    }


def _fills(plan: Plan, unset: set[str], keys: tuple[str, ...]) -> Iterator[Source]:
    fills: dict[str, tuple[set[str], set[Path]]] = {}
    may_fill = plan.code.called if unset or plan.usage.lazy_parts else ()
    for code in (part for each in may_fill for part in bytecode.nested(each)):
        for guard in guards(code):
            paths: set[Path] = {(guard.name, part) for part in plan.usage.lazy_parts & guard.words}
            paths |= {(name,) for name in unset if guard.name in unset}
            if paths and may_make_one(guard.words, plan.code.named(guard.words), splits=bool(keys)):
                functions, known = fills.setdefault(guard.name, (set(), set()))
                functions.add(code.co_qualname)
                known |= paths
    for name, (functions, paths) in fills.items():
        yield Source("fill", name, tuple(sorted(functions)), tuple(sorted(paths)), keys)


def find(plan: Plan, sent: Sent | None, split: Collection[str]) -> Iterator[Source]:
    """Those in a task's reach."""
    keys, splits = tuple(sorted(split)), bool(split)
    if "import makes generators" not in plan.notes:
        tops = (code for code in plan.code.everything if code.co_name == "<module>")
        plan.notes["import makes generators"] = any(
            may_make_one(top.co_names, _run_at_import(top, plan), splits=splits) for top in tops
        )
    if plan.notes["import makes generators"]:
        unimported = (place[0] for place in plan.versions if not place[1:] and place[0] not in sys.modules)
        yield from (Source("import", name, split=keys) for name in unimported)

    empty = (*plan.empty, *(each.place for each in (sent.empty() if sent else ())))
    unset = {place[1] for place in empty if not place[2:]} & plan.usage.assigned
    if plan.notes.get("fills", [None])[0] != unset:
        plan.notes["fills"] = unset, list(_fills(plan, unset, keys))
    yield from plan.notes["fills"][1]

    held = (
        *(each.obj for each in plan.variables.values()),
        *(b.sent for b in (sent.bindings if sent else ())),
    )
    for cached in {id(each): each for each in held if type(each) is objects.MEMOISED_TYPE}.values():
        function = cached.__wrapped__
        if type(function) is types.FunctionType and not function.__code__.co_argcount:
            facts = bytecode.facts(function.__code__)
            if may_make_one(facts.names, plan.code.named(facts.words), splits=splits):
                read = (function.__globals__.get(name) for name in facts.globals)
                version = id(cached), *(each for each in read if type(each) in (int, float, str))
                yield Source("cache", function.__name__, (function.__qualname__,), (), keys, version)


# On a worker

#: Those that are positioned already: the driver's, and those that have been found here. By their `id`.
known: LRU[int, Any] = LRU(1024)

Reset = Callable[[int], object]  # takes a call's number


def _parts(obj: Any) -> Iterable[tuple[Any, places.Step]]:
    if isinstance(obj, types.ModuleType) or live.is_generator(obj):
        return ()
    if isinstance(obj, type | types.FunctionType) and names.is_library(obj.__module__):
        return ()
    steps: list[places.Step] = list(itertools.islice(places.steps_into(obj), places.MOST_PARTS))
    if isinstance(obj, tuple):
        steps = [("item", index) for index in range(min(len(obj), places.MOST_PARTS))]
    elif isinstance(obj, live.loaded_types((NUMPY, "Generator"))):
        steps.append(("slot", "bit_generator"))
    elif type(obj) in (types.MethodType, types.BuiltinMethodType):
        steps.append(("slot", "__self__"))
    elif type(obj) is functools.partial:
        steps += (("slot", name) for name in ("func", "args", "keywords"))
    elif not steps and type(obj).__dictoffset__:
        with contextlib.suppress(Exception):  # A proxy may raise whatever it is asked.
            steps += vars(obj)
    return ((obj, step) for step in steps)


def _resets(roots: list[tuple[Any, places.Step]], split: Collection[str]) -> list[Reset]:
    holders = list(roots)

    def inside(obj: Any) -> list[Any]:
        found = list(_parts(obj))
        holders.extend(found)
        return [places.read(*each) for each in found]

    found: list[Reset] = []
    shared = [generators.of_module(module) for module in (PYTHON, NUMPY, TORCH) if module in sys.modules]
    reached = walk.reachable([places.read(*each) for each in roots], inside)
    for obj in itertools.islice(reached, 100 * places.MOST_PARTS):
        if known.get(id(obj)) is not None or any(obj is each for each in shared):
            continue
        if live.is_generator(obj):
            known.put(id(obj), obj)
            found.append(generators.Positioner(obj))
        elif isinstance(obj, live.loaded_types(("flax.nnx", "RngCount"))):
            found.append(lambda _, count=obj, start=obj[...]: count.set_value(start))  # type: ignore[misc]
    for holder, step in holders if split else ():
        if places.name_of(step) in split and generators.is_key(key := places.read(holder, step)):
            found += [] if isinstance(holder, tuple) else [functools.partial(_put_key, holder, step, key)]
    return found


def _put_key(holder: Any, step: places.Step, key: Any, number: int) -> None:
    places.write(holder, step, generators.new_key(key, generators.digest(key), number) if number else key)


class _Made(PerProcess):
    def renew(self) -> None:
        # For each source that has run, what it left, and whether that is still in use.
        self.sources: dict[tuple[Any, ...], tuple[list[Reset], Callable[[], object]]] = {}


class _Call(threading.local):
    numbers: dict[Source, int] = {}  # noqa: RUF012
    activity: object = None  # of the request that they came with
    seed_again: Callable[[], object] = staticmethod(lambda: None)
    imported: list[tuple[Source, list[Reset]]] | None = None  # by the import that is under way


_made, _call = _Made(), _Call()


def _key(source: Source) -> tuple[Any, ...]:
    return source.kind, source.name, source.version


def _adopt(source: Source, found: list[Reset], is_in_use: Callable[[], object] = lambda: True) -> None:
    _made.sources[_key(source)] = found, is_in_use
    for position in found:
        position(_call.numbers[source])


def _global_states() -> dict[str, Reset]:
    modules = (module for module in (PYTHON, NUMPY, TORCH) if module in sys.modules)
    return {module: generators.Positioner(generators.of_module(module)) for module in modules}


def _seeded_since(before: dict[str, Any], words: Collection[str]) -> list[Reset]:
    """For the global generators that a source has seeded. They then go back to the call's own streams."""
    if not any("seed" in word.lower() for word in words):
        return []
    now: dict[str, Any] = _global_states()
    _call.seed_again()
    start: dict[str, Any] = _global_states() | before
    found = []
    for module, state in now.items():
        start[module](0)
        found += [state] * (state.root != start[module].root)
    return found


def _in_module(module: types.ModuleType, source: Source) -> list[Reset]:
    return _resets([(module, name) for name in vars(module) if not name.startswith("__")], source.split)


@contextlib.contextmanager
def _around_import(module: types.ModuleType, top: types.CodeType) -> Iterator[None]:
    """Until the outermost import is over, top levels draw what they would on the driver."""
    source = next((each for each in _call.numbers if each[:2] == ("import", module.__name__)), None)
    if source is None or _call.activity is not activities.thread.activity:
        yield
        return
    is_outermost, before = _call.imported is None, _global_states()
    imported = _call.imported = [] if _call.imported is None else _call.imported
    try:
        yield
        seeded = _seeded_since(before, top.co_names)
        imported.append((source, seeded))
    finally:
        if is_outermost:
            _call.imported = None
    if is_outermost:
        for each, found in imported:
            _adopt(each, found + _in_module(sys.modules.get(each.name, module), each))
    else:
        for position in seeded:
            position(0)


sources.around_import.append(_around_import)


class _Tracer:
    """Follows a call, by `sys.settrace`, until its pending fills have run."""

    def __init__(self, pending: list[Source]) -> None:
        self._pending, self._activity, self._outer = pending, activities.thread.activity, sys.gettrace()
        self._functions = {name for source in pending for name in source.functions}

    def stop(self) -> None:
        sys.settrace(self._outer)

    def __call__(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if activities.thread.activity is not self._activity:
            self.stop()
        elif frame.f_code.co_qualname in self._functions:
            return self._follower(frame)
        return None

    def _follower(self, frame: types.FrameType) -> Any:
        code, scope = frame.f_code, frame.f_globals
        mine = [source for source in self._pending if code.co_qualname in source.functions]
        entered: dict[tuple[Source, Guard | None], tuple[list[Path], dict[str, Any]]] = {
            (source, None): ([], _global_states()) for source in mine if source.kind == "cache"
        }

        def on_event(frame: types.FrameType, event: str, value: Any) -> Any:
            for (source, guard), (paths, before) in list(entered.items()):
                if event == "return" or (guard and not guard.first <= frame.f_lineno < guard.end):
                    del entered[source, guard]
                    if guard:
                        self._filled(source, [_holder(scope, each) for each in paths], before, guard.words)
                    elif cached := cache_around(frame):
                        roots: Any = [([value], ("item", 0))]
                        is_in_use = functools.partial(_holds_a_result, weakref.ref(cached))
                        self._filled(source, roots, before, code.co_names, is_in_use)
            for source, guard in itertools.product(mine, guards(code) if event == "line" else ()):
                if guard[:2] == (source.name, frame.f_lineno) and source in self._pending:
                    paths = [each for each in source.paths if _is_unset(_holder(scope, each))]
                    if paths and (source, guard) not in entered:
                        entered[source, guard] = paths, _global_states()
            return on_event

        return on_event

    def _filled(self, source: Source, roots: Any, before: Any, words: Collection[str], *in_use: Any) -> None:
        roots = [each for each in roots if not _is_unset(each)]
        if roots and source in self._pending:
            _adopt(source, _seeded_since(before, words) + _resets(roots, source.split), *in_use)
            self._pending.remove(source)
            if not self._pending:
                self.stop()


def _holds_a_result(cache: Callable[[], Any]) -> bool:
    alive = cache()
    return alive is not None and bool(alive.cache_info().currsize)


def _holder(scope: dict[str, Any], path: Path) -> tuple[Any, places.Step]:
    holder = scope.get(path[0]) if path[1:] else scope
    return holder, ("item", path[-1]) if isinstance(holder, dict) else path[-1]


def _is_unset(where: tuple[Any, places.Step]) -> bool:
    return places.is_empty(places.read(*where))


def _is_pending(source: Source) -> bool:
    if source.kind == "fill":
        return not any(place[1:2] == (source.name,) for place in (*own.fills, *own.edits))
    made = _made.sources.get(_key(source))
    return source.kind == "cache" and not (made and made[1]())


@functools.lru_cache(256)
def _load(data: bytes) -> Source:
    return Source._make(pickle.loads(data))


def before_call(numbers: dict[bytes, int], seed_again: Callable[[], object]) -> None:
    """`seed_again` gives the global generators the streams that came with the call."""
    if isinstance(tracer := sys.gettrace(), _Tracer):
        tracer.stop()
    _call.numbers, _call.seed_again = {_load(data): n for data, n in numbers.items()}, seed_again
    _call.activity = activities.thread.activity
    pending = list(filter(_is_pending, _call.numbers))
    for source in _call.numbers:
        made = _made.sources.get(_key(source))
        if made and source not in pending:
            _adopt(source, *made)
        elif source.kind == "import" and source.name in sys.modules:  # An initializer has imported it.
            _adopt(source, _in_module(sys.modules[source.name], source))
    if pending:
        sys.settrace(_Tracer(pending))
