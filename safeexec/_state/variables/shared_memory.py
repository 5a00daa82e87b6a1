"""On the driver: objects that are one or share memory, but would travel apart and so arrive as copies.

A module's variables travel apart from the task, and the arguments of a `map` from its function.
"""

import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.pickling import aliases, views
from safeexec._serialize.pickling.classification import CONTAINERS
from safeexec._serialize.reducers import live
from safeexec._state.traces import twins
from safeexec._state.variables.invocation import Contents
from safeexec._state.variables.plans import Plan

#: The keyword under which the function of a `map` travels with its `Sources`.
SOURCES = ""
#: By its position, what an argument is cut from: an array of rows, or an array and a layout in it.
Sources = Mapping[int, tuple[Any, aliases.Layout | None]]

_offset = operator.itemgetter(0)


class SharedMemoryError(Exception):
    """Each call of this `map` must be pickled together with its function."""


class ViewsError(SharedMemoryError):
    """Or else the function travels with `sources`, and the calls take `iterables`, which say where to cut."""

    def __init__(self, sources: Sources, iterables: Sequence[Iterable[Any]]) -> None:
        self.sources, self.iterables = sources, iterables


def held_too(plan: Plan, memo: Any) -> set[int]:
    """The ids of the objects in the modules' variables that a pickler has met, whole or as a view."""
    met = memo.copy()
    found: set[int] = plan.aliases.keys() & met
    pickled = _pickled(met)
    found.update(map(id, aliases.overlapped(_in_variables(plan).near(pickled), by=pickled)))
    return found


def rooms(plan: Plan, held: Collection[int], memo: Any) -> list[tuple[Any, aliases.Span]]:
    """Those of the variables' arrays among `held` that need memory around them, for the task's views."""
    members = {id(each): each for each in aliases.with_memory(plan.aliases[each].obj for each in held)}
    members |= {id(each): each for each in _pickled(memo.copy())} if members else {}
    runs = (run for run in aliases.runs(members.values()) if id(run.whole(held)) not in held)
    needs = [(each, views.memory_for(run)[0]) for run in runs if run.is_shared() for each in run.members]
    return [(each, span) for each, span in needs if id(each) in held]


def may_write_in_place(plan: Plan, held: Collection[int]) -> bool:
    """Whether it may change an array among `held` through a local name, as by `row += 1`."""
    has_memory = aliases.with_memory(plan.aliases[each].obj for each in held)
    return bool(has_memory) and any(map(_augments_what_it_is_given, plan.code.called))


def _augments_what_it_is_given(code: types.CodeType) -> bool:
    """Unlike `total = 0; total += x`."""
    flow, parameters = (
        bytecode.facts(code).flow,
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
    )
    ways = (each.path for each in flow.augmented)
    return any(
        rest or root in parameters or root not in flow.stores or any(each.value for each in flow.stores[root])
        for root, *rest in ways
    )


def check_map(plan: Plan, found: Contents, mapped: Sequence[Iterable[Any]]) -> None:
    """Raises if `mapped`, which is plain data, holds what the function or its jits do, or a view of that."""
    if SOURCES in found.call[2] or all(type(each) is range for each in mapped):
        return
    met, parts = found.memo.copy() if found.memo else {}, list(map(_parts, mapped))
    ids, in_jits = twins.captured(found.jits())
    same = (each[n] for each, _ in parts for held in (ids, met, plan.aliases) for n in _in_both(each, held))
    if any(type(each) not in (tuple, frozenset) for each in same):
        raise SharedMemoryError
    if "numpy" not in sys.modules:
        return
    memory = [each for _, inside in parts for each in inside]
    buffers = [each for each in memory if type(each) is bytearray]
    if buffers and list(aliases.overlapped(buffers, by=list(filter(aliases.is_array, memory)))):
        raise SharedMemoryError
    held, sources, iterables = (
        [*_in_variables(plan).near(_bases(memory)), *_pickled(met), *in_jits],
        {},
        list(mapped),
    )
    for position, (column, (_, inside)) in enumerate(zip(mapped, parts, strict=True)):
        if held and (viewed := _viewed(inside, held)):
            sources[position], iterables[position] = _cut_from(viewed, column)
    if sources:
        raise ViewsError(sources, iterables)


def arguments(keywords: Mapping[str, Sources], given: Sequence[Any]) -> list[Any]:
    """On a worker: those of one call of a `map` that has sources."""
    found = list(given)
    for position, (array, layout) in keywords[SOURCES].items():
        key = given[position]
        found[position] = views.view(array, (key, *layout[1:])) if layout else array[key]
    return found


def _parts(column: Any) -> tuple[dict[int, Any], list[Any]]:
    """The containers and memory in the arguments that it gives, by id, and the memory alone."""
    if type(column) not in CONTAINERS:  # An array stands for its rows.
        return {}, [column] if aliases.is_array(column) and column.ndim > 1 else []
    kinds = {bytearray, *live.loaded_types(("numpy", "ndarray"))}
    found, memory, level = dict[int, Any](), list[Any](), column
    while level:  # A whole level at a time costs nothing in Python for each call.
        classes = list(map(type, level))
        memory += itertools.compress(level, map(kinds.__contains__, classes))
        level = list(itertools.compress(level, map(CONTAINERS.__contains__, classes)))
        new = dict(zip(map(id, level), level, strict=True))
        for known in new.keys() & found.keys():
            del new[known]
        found |= new
        level = gc.get_referents(*new.values())
    found.update(zip(map(id, memory), memory, strict=True))
    return found, memory


def _in_both(one: Collection[int], other: Collection[int]) -> Iterable[int]:
    fewer, more = sorted((one, other), key=len)
    return filter(more.__contains__, fewer)


def _bases(parts: list[Any]) -> Collection[Any]:
    """Many rows of one array have one base, which is looked at first."""
    ndarray = sys.modules["numpy"].ndarray
    bases = (each.base if type(each) is ndarray and type(each.base) is ndarray else each for each in parts)
    return {id(each): each for each in bases}.values()


def _viewed(parts: list[Any], held: list[Any]) -> list[Any]:
    """Those of `held` that one of `parts` overlaps."""
    near = list(aliases.overlapped(held, by=_bases(parts)))
    return list(aliases.overlapped(near, by=parts))


def _cut_from(viewed: list[Any], items: Any) -> tuple[tuple[Any, aliases.Layout | None], Sequence[int]]:
    """The source of an array's rows, or of views that are alike and in one of `viewed`, and their keys."""
    if aliases.is_array(items):
        return (items, None), range(len(items))
    if set(map(type, items)) == {sys.modules["numpy"].ndarray}:
        layouts = [aliases.layout_of(each, 0) for each in items]
        first, last = (items[layouts.index(pick(layouts, key=_offset))] for pick in (min, max))
        run = aliases.Run(
            viewed, functools.reduce(aliases.Span.joined, map(aliases.span_of, (first, last, *viewed)))
        )
        if (whole := run.whole()) is not None and len({each[1:] for each in layouts}) == 1:
            return (whole, layouts[0]), [each[0] - run.span.start for each in layouts]
    raise SharedMemoryError


def _in_variables(plan: Plan) -> aliases.Index:
    if "arrays" not in plan.notes:
        plan.notes["arrays"] = aliases.Index(aliases.with_memory(each.obj for each in plan.aliases.values()))
    return plan.notes["arrays"]  # type: ignore[no-any-return]


def _pickled(met: Mapping[int, tuple[int, Any]]) -> list[Any]:
    return aliases.with_memory(obj for _, obj in met.values())
