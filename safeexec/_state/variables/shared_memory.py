"""On the driver: arrays that share memory, but would travel apart and so arrive as copies.

A module's variables travel apart from the task, and the arguments of a `map` from its function and from each
other. That shows only when one is written to, so a `map` that only reads arrays keeps the quicker way.
"""

import collections
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import CONTAINERS
from safeexec._state.variables.plans import Plan


class SharedMemoryError(Exception):
    """Each call of this `map` must be pickled together with its function."""


def held_too(plan: Plan, memo: Any) -> set[int]:
    """The ids of the objects in the modules' variables that a pickler has met, whole or as a view."""
    found: set[int] = plan.aliases.keys() & memo.copy()
    if variables := _in_variables(plan):
        found.update(id(other) for each in _pickled(memo) for other in _overlapping(each, variables))
    return found


def check_map(plan: Plan, memo: Any, mapped: Sequence[Iterable[Any]]) -> None:
    """`memo` is that of the function's pickler, and `mapped` holds only plain data."""
    if not _may_write(plan):
        return
    in_each_call, kinds = _arrays(mapped), {*CONTAINERS, sys.modules["numpy"].ndarray}
    columns = [each for each in mapped if type(each) in CONTAINERS and not kinds.isdisjoint(map(type, each))]
    if not (in_each_call or columns):
        return
    held = _by_owner([*aliases.arrays_of(plan.aliases.values()), *_pickled(memo)])
    if all(CONTAINERS.isdisjoint(map(type, each)) for each in columns):  # The usual case needs no walk.
        owners = [*held, *_by_owner(in_each_call), *(n for each in columns for n in _owners(each))]
        columns = columns if len(set(owners)) < len(owners) else []
    for arguments in zip(*columns, strict=False) if columns else [()]:
        earlier: dict[int, list[Any]] = {}
        for array in in_each_call + _arrays(walk.reachable(arguments, _items)):
            if any(True for table in (held, earlier) for _ in _overlapping(array, table)):
                raise SharedMemoryError
            earlier.setdefault(id(aliases.owner_of(array)), []).append(array)


def _may_write(plan: Plan) -> bool:
    if "writes" not in plan.notes:
        plan.notes["writes"] = any(bytecode.facts(code).writes_in_place for code in plan.code.called)
    return plan.notes["writes"] and "numpy" in sys.modules


def _in_variables(plan: Plan) -> Mapping[int, list[Any]]:
    if "arrays" not in plan.notes:
        plan.notes["arrays"] = _by_owner(aliases.arrays_of(plan.aliases.values()))
    return plan.notes["arrays"]  # type: ignore[no-any-return]


def _arrays(objects: Iterable[Any]) -> list[Any]:
    ndarray = sys.modules["numpy"].ndarray
    return [each for each in objects if type(each) is ndarray]


def _pickled(memo: Any) -> list[Any]:
    return _arrays(obj for _, obj in memo.copy().values()) if memo else []


def _by_owner(arrays: Iterable[Any]) -> Mapping[int, list[Any]]:
    found = collections.defaultdict(list)
    for array in arrays:
        found[id(aliases.owner_of(array))].append(array)
    return found


def _owners(items: Iterable[Any]) -> Iterable[int]:
    """Many rows of one array have one base, which is looked at once."""
    bases = {id(each if each.base is None else each.base): each for each in _arrays(items)}
    return _by_owner(bases.values())


def _overlapping(array: Any, by_owner: Mapping[int, list[Any]]) -> Iterator[Any]:
    return (each for each in by_owner.get(id(aliases.owner_of(array)), ()) if aliases.overlap(array, each))


def _items(value: object) -> list[Any]:
    return gc.get_referents(value) if type(value) in CONTAINERS else []
