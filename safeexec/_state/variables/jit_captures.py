"""On the driver: tasks that may write to an object which one of their jits has captured and reads.

A jit normally stays on the worker with its own copy of what it captures, and with its traces. For such a task
it travels in the task's own stream, so that there is one copy, and the worker traces it again.

A variable that the task and the jit both use by name needs none of this: see `script` and `modules`.
"""

import gc
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS
from safeexec._serialize.pickling.identity import is_pytree
from safeexec._serialize.reducers import jits
from safeexec._state.variables import shared_memory
from safeexec._state.variables.invocation import Contents
from safeexec._state.variables.object_uses import (
    WRITING_CALLS,
    Found,
    Uses,
    Write,
    is_array,
    is_code,
    is_fixed,
    is_users_object,
)
from safeexec._state.variables.plans import Plan
from safeexec._system.tables import IdentityTable


class _Reads(NamedTuple):
    """What tracing a function may read. It holds ids only, so that the function can be freed."""

    parts: Mapping[tuple[int, str], int]  # the id of each, by its holder's id and its name
    whole: set[int]  # by `_identity`
    by_name: set[int]  # the user's objects that it hands around, so that any of `names` may be read there
    names: set[str]
    variables: set[str]
    ids: set[int]  # of the holders, and of all in `whole` and `by_name`

    def sees(self, write: Write) -> bool:
        holder, name, variable = _identity(write.holder), write.name, write.variable
        if variable in self.variables or isinstance(write.holder, tuple | type | types.ModuleType):
            return False
        if holder in self.whole or (holder in self.by_name and (name is None or name in self.names)):
            return True
        return (holder, name) in self.parts if name else holder in self.ids

    def is_outdated_for(self, task: Uses) -> bool:
        """Whether the driver has put another object in a place that both read."""
        now = ((key, task.parts[key]) for key in task.parts.keys() & self.parts.keys())
        return any(id(part) != self.parts[key] and not is_fixed(part) for key, part in now)


def _identity(obj: Any) -> int:
    """The same for an array and its views."""
    return id(aliases.owner_of(obj) if is_array(obj) else obj)


def _read_by(function: Any) -> _Reads:
    uses, whole, by_name = Uses(enters_jits=True), set[int](), dict[int, Any]()
    uses.call(Found(function), {})

    def inside(obj: Any) -> Iterable[Any]:
        if is_fixed(obj) or is_code(obj):
            return ()
        if is_users_object(obj):
            by_name[id(obj)] = obj
            if not (id(obj) in uses.opaque or is_pytree(obj)):
                return ()
        whole.add(_identity(obj))
        return () if is_array(obj) else (each for each in gc.get_referents(obj) if type(each) not in ATOMS)

    # What is read by name may lead to more code, and so to more names.
    count = -1
    while count != (count := len(uses.ends) + len(uses.names)):
        for obj in list(walk.reachable(list(uses.ends.values()), inside)):
            uses.call(Found(obj), {})
        for obj in list(by_name.values()):
            uses.look_up_by_name(obj)
    parts = {key: id(part) for key, part in uses.parts.items()}
    ids = whole.union(by_name, (holder for holder, _ in parts))
    return _Reads(parts, whole, set(by_name), uses.names, uses.variables, ids)


_known: IdentityTable[tuple[object, _Reads]] = IdentityTable(4096)


def _reads(function: Any, version: object, task: Uses | None = None) -> _Reads:
    """`version` is equal for as long as the function's variables are the same, or None if that is unknown."""
    known = _known.get(function)
    if known is None or version is None or known[0] != version or (task and known[1].is_outdated_for(task)):
        _known.put(function, known := (version, _read_by(function)))
    return known[1]


class _Planned(NamedTuple):
    """What is the same for every task of one plan."""

    writes: bool  # whether it shows any write to an object
    hides_traces: bool  # whether it may use traces besides those of the jits that travel with it
    version: object
    in_modules: set[int]  # the ids of the variables' values, which are the same while the plan holds
    jits: list[Any]  # those of the values
    by_function: dict[int, bool]  # the answer for an importable function with arguments of its own


def _planned(plan: Plan) -> _Planned:
    if "captures" not in plan.notes:
        facts = list(map(bytecode.facts, plan.code.called))
        accesses = (each for fact in facts for each in fact.flow.accesses)
        has_jits = any(each.value and each.value.has_jit for each in plan.variables.values())
        plan.notes["captures"] = _Planned(
            any(each.flow.augmented or each.flow.indirect or each.names & WRITING_CALLS for each in facts)
            or any(e.action in ("fill", "change") or (e.action == "assign" and e.path[1:]) for e in accesses),
            has_jits or any(each.traces for each in facts) or "equinox" in plan.libraries,
            object(),
            {id(each.obj) for each in plan.variables.values()},
            [each.obj for each in plan.variables.values() if jits.kind_of(each.obj) in jits.TRACING],
            {},
        )
    return plan.notes["captures"]  # type: ignore[no-any-return]


def may_be_written(plan: Plan, found: Contents, mapped: Sequence[Iterable[Any]]) -> bool:
    """Whether the task may write to what one of its jits reads. `mapped` are a `map`'s further arguments."""
    try:
        return _may_be_written(plan, found, mapped)
    except Exception:  # An object has raised while it was looked at, so nothing is known.
        return True


def _may_be_written(plan: Plan, found: Contents, mapped: Sequence[Iterable[Any]]) -> bool:
    serializer, (fn, args, kwargs) = found.serializer, found.call
    if not (plan.blob or serializer) or not (planned := _planned(plan)).writes:
        return False
    sent = serializer.wrappers() if serializer else []
    sent += (each for handle in (serializer.handles if serializer else ()) for each in handle.jits)
    if not (planned.hides_traces or any(_reads(*each).ids for each in sent)):
        return False
    if type(args) is list:  # A chunk of a `map` has the arguments of each of its calls.
        args, mapped = (), list(zip(*args, strict=True))
    is_apart = not (serializer or mapped or (found.memo and shared_memory.held_too(plan, found.memo)))
    if is_apart and id(fn) in planned.by_function:
        return planned.by_function[id(fn)]
    columns = [*([each] for each in args), *(each if type(each) in CONTAINERS else [each] for each in mapped)]
    labelled: list[tuple[int | str, Any]] = [*enumerate(columns), *((k, [v]) for k, v in kwargs.items())]
    versions: dict[int, tuple[Any, object]] = {id(each): (each, key) for each, key in sent}
    known = [_reads(*each).ids for each in (*sent, *((jit, planned.version) for jit in planned.jits))]
    task = Uses(enters_jits=False, wanted=known[0] if len(known) == 1 else set().union(*known))
    task.call(Found(fn), {label: list(map(Found, task.few_of(each))) for label, each in labelled})
    for holder in list(filter(is_users_object, task.opaque.values())):
        task.names.update(each for _, column in labelled for each in column if type(each) is str)
        task.look_up_by_name(holder)  # as by `getattr(model, name)(...)`
    for address, each in task.traced.items():
        is_planned = serializer is None or address in planned.in_modules
        versions.setdefault(address, (each, planned.version if is_planned else None))
    reads = (_reads(*each, task) for each in versions.values()) if task.writes else ()
    is_written = any(any(map(each.sees, task.writes)) for each in reads)
    if is_apart:
        planned.by_function[id(fn)] = is_written
    return is_written


def reads_what_is_pickled(wrappers: list[tuple[Any, bytes]], memo: Any) -> bool:
    """For a handle: whether these jits read an object that a task could also reach through it."""
    try:
        ids = set().union(*(_reads(*each).ids for each in wrappers))
    except Exception:  # as in `may_be_written`
        return True
    return bool(ids) and not ids.isdisjoint(memo.copy())
