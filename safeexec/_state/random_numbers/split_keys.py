"""On the driver: the JAX keys that a task replaces by splitting them, as in `KEY, sub = split(KEY)`.

Each task gets another value for those. A key is one of them only if it lies on a path that the code writes.
If the code rebuilds what holds it, as in `CONFIG = replace(CONFIG, rate=rate)`, it must also put a new key in
that very field.
"""

import collections
import copy
import dataclasses
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.inspecting.bytecode import Access, Placed
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.names import is_library
from safeexec._serialize.pickling.contents import KEY
from safeexec._serialize.reducers import live
from safeexec._state.random_numbers import generators, setups
from safeexec._state.variables import places
from safeexec._state.variables.invocation import Invocation
from safeexec._state.variables.own import CLOSURE
from safeexec._state.variables.places import Step
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.script import Sent
from safeexec._state.variables.usage import PARAMETER, Path
from safeexec._system import this_process

ONE_OF_MANY = live.SPLIT_KEY + b"of many "  # a key that the task may split, or may only read

Holders = list[tuple[Any, Step]]
_numbers = itertools.count()
_SPLITTERS = frozenset({"split", "fold_in"})
_REBUILDERS = "replace", "_replace", "evolve", "apply_gradients"  # These copy a record, with new fields.
_OWN_CLASS = "cls", "type", "__class__"


class _Reading(NamedTuple):
    """What the code in a task's reach may replace after reading it."""

    of_variables: set[Path]  # each starts with a variable's name
    of_parameters: set[Path]  # each starts with a function's qualified name and its parameter's
    of_self: set[Path]  # each starts with a method's qualified name
    filled: set[str]  # the names of the containers that it stores into by a computed key

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path[0] != PARAMETER:
                self.of_variables.add(path)
            elif path[2] == "self":
                self.of_self.add((path[1], *path[3:]))
            else:
                self.of_parameters.add(path[1:])


def _read(plan: Plan) -> _Reading:
    if "split" not in plan.notes:
        words = setups.words_of(plan)
        is_named = not words.isdisjoint(_SPLITTERS)
        has_key = KEY in plan.named or "PRNGKey" in words or {"random", "key"} <= words
        called = plan.code.called if is_named or has_key else ()
        flows = [bytecode.facts(code).flow for code in called]
        filled = {each.path[-1] for flow in flows for each in flow.accesses if each.action == "fill"}
        found = plan.notes["split"] = _Reading(set(), set(), set(), filled)
        for whole, code in ((each, part) for each in called for part in bytecode.nested(each)):
            flow = bytecode.facts(code).flow
            ways = [*_rebuilt(flow.accesses), *_handed_on(flow, plan.usage.restored)]
            if is_named:
                ways += (*flow.advanced, *_behind_a_computed_key(flow.accesses), *_updated(flow))
            for way in ways:
                if code is whole or way[0] == "local":  # The others are among those of the whole.
                    found.add(plan.code.origins(code, way, filled))
    return plan.notes["split"]  # type: ignore[no-any-return]


def _handed_on(flow: bytecode.Flow, restored: frozenset[str]) -> Iterator[bytecode.Way]:
    """The paths that are set after a function was given their value, as in `KEY = following(KEY)`."""
    for action, scope, path, index, _ in flow.accesses:
        if action in ("assign", "fill") and (scope != "local" or path[1:] or action == "fill"):
            aliases = (("local", (name,)) for name, ways in flow.aliases.items() if (scope, path) in ways)
            first = (flow.passed.get(each, index) for each in ((scope, path), *aliases))  # type: ignore[arg-type]
            if path[0] not in restored and min(first) < index:
                yield scope, path


def _rebuilt(accesses: list[Access]) -> Iterator[tuple[bytecode.Scope, tuple[str, ...]]]:
    """The paths that are set after a part of them was read, as in `STATE = STATE._replace(key=key)`."""
    read: set[tuple[str, ...]] = set()
    for each in accesses:
        if each.action == "read":
            read.update(each.path[:end] for end in range(1, len(each.path)))
        elif each.action == "assign" and each.path in read and (each.scope != "local" or each.path[1:]):
            yield each.scope, each.path


def _behind_a_computed_key(accesses: list[Access]) -> Iterator[bytecode.Way]:
    """As in `S[i].key, sub = split(S[i].key)`, where the path of each read ends at `S`."""
    reads = collections.Counter((each.path, each.line) for each in accesses if each.action == "read")
    for each in accesses:
        if each.action == "assign" and reads[each.path[:-1], each.line] > 1:
            yield each.scope, each.path


def _updated(flow: bytecode.Flow) -> Iterator[bytecode.Way]:
    """As in `S.update(key=new)`, after a read of `S["key"]`."""
    read = {each.path for each in flow.accesses if each.action == "read"}
    for (scope, (*holder, method)), given in flow.calls:
        paths = ((*holder, name) for name in given if method == "update" and isinstance(name, str))
        yield from ((scope, path) for path in paths if holder and path in read)


def names(plan: Plan) -> setups.Split:
    """For a worker, which looks for such keys in what it has made itself."""
    reading = _read(plan)
    of_self = {("" if path[2:] else path[0], path[-1]) for path in reading.of_self}
    return frozenset({*of_self, *(("", path[-1]) for path in reading.of_variables)})


class _Replaced:
    """Holds the parts of a value that is never changed in place, but replaced by a changed copy."""

    def __init__(self, holder: Any, step: Step) -> None:
        self._where = holder, step

    def __getitem__(self, step: Any) -> Any:
        return places.read(places.read(*self._where), step)

    def __setitem__(self, step: Any, part: Any) -> None:
        whole = places.read(*self._where)
        if isinstance(whole, tuple):
            whole = tuple.__new__(type(whole), (*whole[: step[1]], part, *whole[step[1] + 1 :]))
        else:
            whole = copy.copy(whole)
            places.write(whole, step, part)
        places.write(*self._where, whole)


def _is_librarys_state(obj: object) -> bool:
    """A library keeps a key in a class of its own in order to split it, as numpyro does in `SVIState`."""
    module = type(obj).__module__
    return is_library(module) and module.partition(".")[0] not in sys.stdlib_module_names


def _new_keys(plan: Plan, true_names: dict[str, str]) -> set[Placed]:
    """Where the code puts what `split` or `fold_in` gives, directly or through its own functions."""
    parts = [part for code in plan.code.called for part in bytecode.nested(code)]
    givers, count = set(_SPLITTERS), 0
    while count != (count := len(givers)):
        givers.update(name for name, true_name in true_names.items() if true_name in givers)
        givers.update(each.co_name for each in parts if givers & bytecode.facts(each).flow.returned_results)
    flows = (bytecode.facts(code).flow for code in plan.code.called)
    found = {each for flow in flows for name in givers & flow.placed.keys() for each in flow.placed[name]}
    return found | {Placed(true_names[into], label) for into, label in found if into in true_names}


def _fields(whole: Any) -> tuple[list[Any], list[Any]]:
    """The steps to the parts of a value, and their names."""
    if isinstance(whole, tuple) and hasattr(whole, "_fields"):
        return [("item", index) for index in range(len(whole))], list(whole._fields)
    steps: list[Any] = list(itertools.islice(places.steps_into(whole), places.MOST_PARTS))
    if not steps and dataclasses.is_dataclass(whole):  # a library's, such as flax's `TrainState`
        steps = list(getattr(whole, "__dict__", ()))
    return steps, list(map(places.name_of, steps))


def _gets_new_key(whole: Any, name: Any, fields: list[Any], index: int, new_keys: Set[Placed]) -> bool:
    """Whether one of `new_keys` is put in this field of `whole`, which goes by `name`."""
    ways: list[tuple[Any, Any]]
    if isinstance(whole, dict):
        ways = [(name, None), ("dict", fields[index]), ("update", fields[index])]
    elif type(whole) in (tuple, list):
        ways = [(name, None), (len(fields), index)]
    else:
        classes = type(whole).__name__, *_OWN_CLASS
        ways = [(into, fields[index]) for into in (*classes, *_REBUILDERS)]
        ways += [*((into, index) for into in classes), ("tree_at", 2)]
    return _is_librarys_state(whole) or not new_keys.isdisjoint(ways)


def _keys_in(holder: Any, step: Step, new_keys: Set[Placed], *, in_place: bool) -> Iterator[tuple[Any, Step]]:
    """The keys that the task replaces in a value that it rebuilds, or fills `in_place`."""
    root = places.read(holder, step)
    found_at = {id(root): (holder, step, places.name_of(step))}
    inside: list[Any] = []  # the parts of the latest value
    for whole in itertools.islice(walk.reachable([root], lambda _: inside), 10 * places.MOST_PARTS):
        inside.clear()
        if callable(whole):
            continue
        (steps, fields), (holder, step, name) = _fields(whole), found_at[id(whole)]
        parts = [places.read(whole, each) for each in steps]
        are_all_new = (bytecode.ANY, None) in new_keys and isinstance(whole, dict | list | tuple)
        are_all_new = are_all_new and all(map(live.is_key, parts))
        is_filled = in_place and whole is root
        for index, (part, each) in enumerate(zip(parts, steps, strict=True)):
            where: tuple[Any, Step] = (
                (whole, each) if is_filled else (_Replaced(holder, step), ("item", each))
            )
            if not live.is_key(part):
                found_at.setdefault(id(part), (*where, fields[index]))
                inside.append(part)
            elif are_all_new or _gets_new_key(whole, name, fields, index, new_keys):
                yield where


def _identity(holder: Any, step: Step) -> tuple[Any, ...]:
    return (*_identity(*holder._where), step[1]) if type(holder) is _Replaced else (id(holder), step)


def _follow(obj: Any, path: Sequence[str], depth: int = 2) -> Iterator[tuple[Any, Step]]:
    """Where `path` ends. It leaves out computed keys, so in a container it may go on from any item."""
    holders = (obj, *(obj.__mro__[1:-1] if isinstance(obj, type) else type(obj).__mro__[:-1]))
    steps: list[Step] = [("item", path[0])] if isinstance(obj, dict) else [path[0], ("slot", path[0])]
    for holder, step in itertools.product(holders, steps):
        part = places.part_named(holder, path[0])
        if part is not ABSENT and not isinstance(part, types.MemberDescriptorType | property):
            if path[1:]:
                yield from _follow(part, path[1:])
                return
            if places.read(holder, step) is part and not isinstance(holder, tuple):
                yield holder, step
                return
    if depth and isinstance(obj, dict | list | tuple):
        for step in itertools.islice(places.steps_into(obj), places.MOST_PARTS):
            yield from _follow(places.read(obj, step), path, depth - 1)


def _parts(obj: Any) -> Iterator[Any]:
    if type(obj) in (types.MethodType, functools.partial):
        yield from gc.get_referents(obj)
    for step in itertools.islice(places.steps_into(obj), places.MOST_PARTS):
        yield places.read(obj, step)


def _written(plan: Plan, sent: Sent | None, call: Any, reading: _Reading) -> Iterator[tuple[Any, Step]]:
    """The places that the task replaces, whatever they hold."""
    variables = [(each.place, each.holder, each.step) for each in sent.bindings] if sent else []
    variables += ((place, places.at(place[:-1]), place[-1]) for place in plan.variables)
    roots = [(holder, step) for place, holder, step in variables if len(place) == 2 or CLOSURE in place]
    values = [places.read(holder, step) for _, holder, step in variables]
    for start in (values, [call]):
        for obj in itertools.islice(walk.reachable(start, _parts), 10 * places.MOST_PARTS):
            if type(obj) is types.FunctionType:
                roots += ((obj, ("cell", name)) for name in obj.__code__.co_freevars)
                for function, parameter, *rest in reading.of_parameters:
                    if rest and function == obj.__code__.co_qualname:
                        yield from _follow(places.read(obj, ("default", parameter)), rest)
            elif places.is_record(obj):
                for method, *rest in reading.of_self:
                    yield from _follow(obj, rest) if rest and setups.has_method(obj, method) else ()
    # The code may also name a module that it imports, or the class of a class method.
    scopes: dict[str, Any] = {
        place[0].rpartition(".")[2]: sys.modules.get(place[0]) for place in plan.variables
    }
    scopes |= {holder.__name__: holder for _, holder, _ in variables if isinstance(holder, type)}
    for root, *rest in reading.of_variables:
        named = [each for each in roots if places.name_of(each[1]) == root]
        if not rest:
            yield from named
        for obj in ([places.read(*each) for each in named] or [scopes.get(root)]) if rest else ():
            yield from _follow(obj, rest)
    # A key in an argument stays the same, unless it is an attribute that the task sets.
    task = Invocation.of(*call)
    for function, parameter, *rest in reading.of_parameters:
        if rest and task.code and task.code.co_qualname == function:
            yield from (each for each in _follow(task.argument(parameter), rest) if places.is_record(each[0]))


def _split_by(plan: Plan) -> dict[Path, _Reading]:
    """For each function that is named like a splitter, the first arguments that the task then replaces."""
    if "split by" not in plan.notes:
        replaced, found = _read(plan), dict[Path, _Reading]()
        for code in (part for each in plan.code.called for part in bytecode.nested(each)):
            flow = bytecode.facts(code).flow
            for (_, (root, *rest)), given in flow.calls:
                callee = *flow.imported.get(root, root).split("."), *rest
                if callee[-1] in _SPLITTERS and (way := given.get(0) or given.get("key")):
                    reading = found.setdefault(callee, _Reading(set(), set(), set(), set()))
                    reading.add(plan.code.origins(code, way, {way[1][-1]}))
        both = {callee: _Reading(*map(operator.and_, each, replaced)) for callee, each in found.items()}
        plan.notes["split by"] = {callee: each for callee, each in both.items() if any(each)}
    return plan.notes["split by"]  # type: ignore[no-any-return]


def _in_numpy(plan: Plan, sent: Sent | None, call: Any, values: list[tuple[Any, Any]]) -> Holders:
    """The raw keys that are NumPy's arrays. Only being given to JAX's own splitter tells them from data."""
    found, jax = Holders(), sys.modules["jax"]
    for (root, *rest), reading in _split_by(plan).items():
        roots = [obj for place, obj in values if places.name_of(place[-1]) == root] or [sys.modules.get(root)]
        callees = (functools.reduce(places.read, rest, each) for each in roots)
        if all(each is jax.random.split or each is jax.random.fold_in for each in callees):
            for holder, step in _written(plan, sent, call, reading):
                key = places.read(holder, step)
                if type(key) is sys.modules["numpy"].ndarray and key.dtype == "uint32" and key.shape == (2,):
                    found.append((holder, step))
    return found


def find(plan: Plan, sent: Sent | None, call: Any) -> Holders:
    reading = _read(plan)
    if not (any(reading[:3]) and (KEY in plan.named or (jax_presence.imported() and _split_by(plan)))):
        return []
    values = [(each.place, each.sent) for each in sent.bindings] if sent else []
    values += ((place, each.obj) for place, each in plan.variables.items())
    defined = ((places.name_of(place[-1]), obj) for place, obj in values if not places.is_data(obj))
    defined = ((name, obj.func if type(obj) is functools.partial else obj) for name, obj in defined)
    true_names = {name: str(getattr(obj, "__name__", name)) for name, obj in defined}
    if plan.notes.get("new keys", [None])[0] != true_names:
        plan.notes["new keys"] = true_names, _new_keys(plan, true_names)
    keys = _in_numpy(plan, sent, call, values)
    new_keys = plan.notes["new keys"][1]
    for holder, step in _written(plan, sent, call, reading):
        value, name = places.read(holder, step), places.name_of(step)
        if live.is_key(value) or (live.may_be_keys(value) and ("", name) in new_keys):
            keys.append((holder, step))
        else:
            in_place = type(value) is list or (isinstance(value, dict) and name in reading.filled)
            keys += _keys_in(holder, step, new_keys, in_place=in_place)
    return list({_identity(*each): each for each in keys}.values())


def mark(holders: Holders) -> bool:
    """Have these keys sent as live objects from now on. True if the task must be pickled again."""
    unmarked = [each for each in holders if not live.split_keys.get(places.read(*each))]
    sharing = collections.Counter(id(holder) for holder, _ in holders)
    for holder, step in unmarked:
        key = places.read(holder, step)
        # Other variables may hold the same array, and only read it.
        twin = generators.key_like(key, generators.key_data(key))
        is_one_of_many = isinstance(holder, dict) and "__name__" not in holder and sharing[id(holder)] > 1
        kind = ONE_OF_MANY if is_one_of_many else live.SPLIT_KEY
        live.split_keys.put(twin, b"%b%b%d" % (kind, this_process.token(), next(_numbers)))
        places.write(holder, step, twin)
    return bool(unmarked)
