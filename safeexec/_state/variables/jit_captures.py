"""On the driver: tasks that may write to an object which one of their jits has captured and reads.

A jit normally stays on the worker with its own copy of what it captures, and with its traces. For such a task
it travels in the task's own stream, so that there is one copy, and the worker traces it again.

A variable that the task and the jit both use by name needs none of this: see `script` and `modules`.
"""

import collections
import functools
import gc
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling.classification import ATOMS, CONTAINERS
from safeexec._serialize.reducers import jits
from safeexec._state.variables import jit_reads, places
from safeexec._state.variables.invocation import Contents, Invocation
from safeexec._state.variables.jit_reads import Reads, identity
from safeexec._state.variables.plans import Plan
from safeexec._state.variables.usage import CONSTRUCTORS, PARAMETER, Path
from safeexec._system.tables import IdentityTable

_BY_COMPUTED_NAME = frozenset({"setattr", "delattr", "vars", "__dict__"})

_reads: IdentityTable[tuple[bytes, Reads]] = IdentityTable(4096)  # for each jit, with the key of its blob


class _Write(NamedTuple):
    """One write in the task's code."""

    code: int  # the id of that
    attribute: str | None  # the name that it sets. `ANY` if that is computed.
    holders: frozenset[Path]  # the ways to what it changes, as `Code.origins` gives them
    parts: frozenset[str]  # the attributes and entries on those ways
    is_by_alias: bool  # as in `w = WEIGHTS; w += 1`, where only the value shows that it is a write


class _Planned(NamedTuple):
    """What is the same for every task of one plan."""

    writes: list[_Write]
    transformed: frozenset[str]  # the names that may stand for a function which the task jits
    reads: list[Reads]  # of the jits in modules' variables


class Exposed(NamedTuple):
    """The writes that a trace would miss."""

    reads: Reads
    attributes: frozenset[str]  # setting one of these
    parts: frozenset[str]  # changing what an attribute or entry of such a name holds
    is_whole: bool = False  # changing the object of a handle, if that is a container


def may_be_written(plan: Plan, found: Contents, mapped: Sequence[Iterable[Any]]) -> bool:
    """Whether the task may write to what one of its jits reads. `mapped` are a `map`'s further arguments."""
    serializer = found.serializer
    if not (plan.usage.traced or serializer) or not (planned := _planned(plan)).writes:
        return False
    fn, args, kwargs = found.call
    if type(args) is list:  # A chunk of a `map` has the arguments of each of its calls.
        args, mapped = (), list(zip(*args, strict=True))
    task, handles = Invocation.of(fn, args, kwargs), serializer.handles if serializer else []
    reads = [*planned.reads, *(_reads_of(*each) for each in (serializer.wrappers() if serializer else ()))]
    if planned.transformed:
        variables = _variables(plan, found)
        named = [obj for name in planned.transformed for obj in variables.get(name, ())]
        named += (task.argument(name) for name in planned.transformed if task.code)
        reads.append(jit_reads.of(filter(_is_users, named)))
    reads = [each for each in reads if each.ids]
    exposed = [each.exposed for each in handles if each.exposed]
    if reads:
        held = [obj for _, obj in found.memo.copy().values()] if found.memo else []
        held += (each.obj for each in plan.aliases.values())
        ids = set(map(identity, held))
        exposed += (_exposed(each, held) for each in reads if mapped or not ids.isdisjoint(each.ids))
    variables = _variables(plan, found) if exposed else {}
    return any(
        _is_missed(write, each, task, variables, mapped) for each in exposed for write in planned.writes
    )


def examine_handle(obj: object, wrappers: list[tuple[Any, bytes]], memo: Any) -> Exposed | None:
    """None if the jits in `obj` read nothing that a task could write to through its handle."""
    reads = jit_reads.of(wrapper for wrapper, _ in wrappers)
    found = _exposed(reads, [each for _, each in memo.copy().values()])._replace(
        is_whole=_is_read(obj, reads)
    )
    return found if found.attributes or found.parts or found.is_whole else None


def _is_missed(
    write: _Write,
    exposed: Exposed,
    task: Invocation,
    variables: Mapping[str, list[Any]],
    mapped: Sequence[Iterable[Any]],
) -> bool:
    by_name = [path for path in write.holders if path[0] != PARAMETER]
    given = {path: _arguments(task, path, mapped) for path in write.holders if path[0] == PARAMETER}
    is_named_by_both = by_name and all(path[0] in exposed.reads.words for path in by_name)
    if write.code in exposed.reads.code or (
        is_named_by_both and not (write.is_by_alias or any(given.values()))
    ):
        return False
    is_set = exposed.attributes if write.attribute == bytecode.ANY else write.attribute in exposed.attributes
    if is_set or not exposed.parts.isdisjoint(write.parts):
        return True
    whole = [each for path in by_name if not path[1:] for each in variables.get(path[0], ())]
    for path, values in given.items():
        whole += (each for each in values if not path[3:] or type(each) in CONTAINERS)
    is_in_handle = exposed.is_whole and any(getattr(each, "exposed", None) is exposed for each in whole)
    return is_in_handle or _is_read(whole, exposed.reads)


def _is_read(obj: Any, reads: Reads) -> bool:
    """Whether a change in `obj`, if that is not an object of the user's, may be one that the jit reads."""
    inside = walk.reachable([obj], _items)
    return any(identity(each) in reads.ids and jit_reads.is_plain_data(each) for each in inside)


def _items(obj: Any) -> Iterator[Any]:
    parts = gc.get_referents(obj) if type(obj) in CONTAINERS else ()
    return (each for each in parts if type(each) not in ATOMS)


def _exposed(reads: Reads, held: list[Any]) -> Exposed:
    """`held` are the objects that the task has."""
    attributes, parts = set[str](), set[str]()
    for holder in (each for each in held if isinstance(each, dict) or places.is_record(each)):
        for name, part in jit_reads.entries(holder):
            # The driver may have replaced the part since `reads` was made.
            is_named = reads.has_attribute(holder, name) and jit_reads.is_plain_data(part)
            if is_named or (type(part) not in ATOMS and _is_read(part, reads)):
                parts.add(name)
        if id(holder) in reads.ids and not isinstance(holder, dict):
            attributes.update(name for name in object.__dir__(holder) if reads.has_attribute(holder, name))
    return Exposed(reads, frozenset(attributes), frozenset(parts))


def _reads_of(wrapper: Any, key: bytes) -> Reads:
    known = _reads.get(wrapper)
    if known is None or known[0] != key:
        _reads.put(wrapper, known := (key, jit_reads.of([wrapper])))
    return known[1]


def _planned(plan: Plan) -> _Planned:
    if "captures" not in plan.notes:
        called = plan.code.called
        holders = [each.obj for each in plan.variables.values() if each.value and each.value.has_jit]
        inside = [*holders, *(part for holder in holders for _, _, part in places.parts(holder, ()))]
        plan.notes["captures"] = _Planned(
            [write for code in called for write in _writes(plan, code)],
            frozenset().union(*(bytecode.facts(code).flow.transformed for code in called)),
            [jit_reads.of([each]) for each in inside if jits.kind_of(each) in jits.TRACING],
        )
    return plan.notes["captures"]  # type: ignore[no-any-return]


def _writes(plan: Plan, code: types.CodeType) -> Iterator[_Write]:
    facts = bytecode.facts(code)
    for access in facts.flow.accesses:
        action, scope, path, *_ = access
        is_set = action == "assign" and bool(path[1:])
        is_in_place = action in ("fill", "change") or access in facts.flow.augmented
        is_new = code.co_name in CONSTRUCTORS and (scope, path[:-1]) == ("local", code.co_varnames[:1])
        if is_new or not (is_set or is_in_place):
            continue
        is_computed = action != "assign" and not facts.names.isdisjoint(_BY_COMPUTED_NAME)
        attribute = bytecode.ANY if is_computed else path[-1] if is_set else None
        ends = [path[:-1]] * is_set + [path] * is_in_place
        holders = frozenset(each for end in ends for each in plan.code.origins(code, (scope, end), end))
        parts = frozenset().union(*(e[3:] if e[0] == PARAMETER else e[1:] for e in (*ends, *holders)))
        if attribute or holders or parts:
            yield _Write(
                id(code), attribute, holders, parts, (action, scope) == ("assign", "local") and not is_set
            )


def _variables(plan: Plan, found: Contents) -> Mapping[str, list[Any]]:
    """The values of the variables in the task's reach, by name."""
    values = collections.defaultdict(list)
    for binding in found.sent.bindings if found.sent else ():
        values[binding.place[-1]].append(binding.sent)
    for place, each in plan.variables.items():
        values[places.name_of(place[-1])].append(each.obj)
    return values


def _arguments(task: Invocation, path: Path, mapped: Sequence[Iterable[Any]]) -> list[Any]:
    """What the task's caller may have given for the parameter at which `path` starts."""
    _, function, name, *_ = path
    code, columns = (
        task.code,
        [each if type(each) in CONTAINERS or jit_reads.is_array(each) else () for each in mapped],
    )
    if code is None or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return [*task.args, *task.kwargs.values(), *columns]  # It may hand them on, as a decorator does.
    if code.co_qualname != function:
        return []
    return [task.argument(code.co_varnames[0] if name == "self" else name, tuple(columns))]


def _is_users(obj: Any) -> bool:
    """Whether `obj` is something of the user's that JAX may know by its identity, and keep a trace for."""
    if type(obj) is types.FunctionType:
        return not names.is_library(obj.__globals__.get("__name__"))
    return type(obj) is functools.partial or (callable(obj) and places.is_record(obj))
