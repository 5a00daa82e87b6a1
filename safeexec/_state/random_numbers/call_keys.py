"""The keys under which a call will look in a cache or a dict, as in `loader(seed)` or `ENVS[seed]`.

The driver knows them only where bytecode shows that they are the task's arguments or variables, unchanged.
"""

import sys
import types
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import Any

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.bytecode import Way
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._state.variables import places
from safeexec._state.variables.invocation import Invocation
from safeexec._state.variables.plans import Plan

_LONGEST_CHAIN = 6  # of aliases and calls that is followed

#: For each part of a key, by position or keyword: the task's parameter or the variable that it comes from.
Origins = dict[int | str, Way]


class _UnknownError(Exception):
    pass


def origins(plan: Plan, task: types.CodeType | None, keepers: Set[str]) -> Origins:
    """The parts of the key that are the same wherever the code uses the cache or dict with these names."""
    try:
        uses = [each for name in keepers for each in _uses(plan, name)]
    except _UnknownError:
        return {}
    found = {
        label: _common(plan, task, [(code, given.get(label)) for code, given in uses])
        for label in {label for _, given in uses for label in given}
    }
    return {label: found[label] for label in sorted(found, key=str) if found[label]}  # type: ignore[misc]


def _uses(plan: Plan, name: str) -> Iterator[tuple[types.CodeType, dict[int | str, Way]]]:
    """Each call of `name` or look-up in it, with its arguments. Raises if it is used in any other way."""
    for code in plan.code.called:
        flow = bytecode.facts(code).flow
        found = [given for (_, path), given in flow.applied if path[-1] == name]
        if len(found) != sum(each.action == "read" and name in each.path for each in flow.accesses):
            raise _UnknownError
        yield from ((code, given) for given in found)


def _common(
    plan: Plan, task: Any, ways: list[tuple[types.CodeType, Way | None]], depth: int = _LONGEST_CHAIN
) -> Way | None:
    """The origin of all these, if they have the same."""
    found = {_origin(plan, task, code, way, depth) if way and depth else None for code, way in ways}
    return found.pop() if len(found) == 1 else None


def _origin(plan: Plan, task: Any, code: types.CodeType, way: Way, depth: int) -> Way | None:
    (scope, path), flow = way, bytecode.facts(code).flow
    writes = [each for each in flow.accesses if each.action != "read" and path[: len(each.path)] == each.path]
    inner = {name for each in list(bytecode.nested(code))[1:] for name in each.co_varnames}
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if type(way) is bytecode.Inexact or path[0] in inner:
        return None
    if scope != "local":
        return None if writes or path[0] in plan.usage.assigned | plan.usage.changed else way
    if path[0] not in parameters:
        aliases = flow.aliases.get(path[0], ()) if len(writes) == 1 else ()
        start = _common(plan, task, [(code, each) for each in aliases], depth - 1)
        return start and (start[0], (*start[1], *path[1:]))
    is_method = "." in code.co_qualname.rpartition("<locals>.")[2]
    try:
        uses = list(_uses(plan, code.co_qualname.split(".")[-1 - (code.co_name == "__init__")]))
    except _UnknownError:
        return None
    if writes or code is task:
        return None if writes or uses else way
    position = parameters.index(path[0]) - is_method
    passed = [(caller, given.get(path[0]) or given.get(position)) for caller, given in uses]
    start = _common(plan, task, passed, depth - 1)
    return start and (start[0], (*start[1], *path[1:]))


def key(found: Origins, call: Invocation, more: tuple[Any, ...], variables: Mapping[str, Any]) -> Hashable:
    """Those parts of one call's key that are plain values, each with its label. Empty if none is."""
    parts = []
    for label, (scope, (root, *rest)) in found.items():
        value = call.argument(root, more) if scope == "local" else variables.get(root, ABSENT)
        for name in rest:
            value = places.part_named(value, name)
        parts += [(label, value)] * is_plain(value)
    return tuple(parts)


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    is_number = "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].number)
    return is_number or type(value) in (int, float, bool, str, bytes, type(None))
