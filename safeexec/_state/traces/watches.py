"""On a worker: what must stay the same during a call for the traces of earlier tasks to hold."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import aliases
from safeexec._serialize.reducers import jits
from safeexec._state import pickled_values
from safeexec._state.traces import paths, reads
from safeexec._state.traces.given_code import Root
from safeexec._state.traces.object_uses import SMALL_BYTES, Uses
from safeexec._state.traces.twins import Twin
from safeexec._state.variables.own import own
from safeexec._state.variables.places import Step
from safeexec._state.variables.task import TaskVariables

# The most entries that are compared before each use of a trace, and as many items of containers.
# The nearest to the jit come first.
_MOST_ITEMS = 512
# A larger array is hashed only if the task does more with it than give it to JAX.
_LARGE_BYTES = 1 << 20


def checkpoints(load: context.Load | None) -> list[Any]:
    return list(filter(jits.is_checkpoint, load.keyed.values())) if load else []


class _Part:
    """The watches on what some functions read."""

    def __init__(self) -> None:
        self.cells, self.functions = reads.Cells(), dict[int, Any]()
        self.quick, self.slow, self.on_classes = Watch(), Watch(), Watch()
        self.large: list[Any] = []

    def add(self, functions: Iterable[Any], twins: dict[int, Any] | None = None) -> None:
        for each in functions:
            if id(each) not in self.functions:
                self.functions[id(each)] = each
                reads.add(self.cells, each, twins)

    def finish(self, variables: TaskVariables, constant: Iterable[Any] = ()) -> None:
        cells, items, size = self.cells, 0, 0
        ignored = {*map(id, constant), *(id(slot.value) for slot in variables.known_slots())}
        for holder, step in cells.unwritten_entries():
            if not (id(holder) in ignored or reads.is_lazy(holder, step, variables.usage.lazy_parts)):
                items += 1
                watch = self.quick if items <= _MOST_ITEMS else self.slow
                _watch_entry(self.on_classes if isinstance(holder, type) else watch, holder, step)
        items = 0
        for address, obj in cells.whole.items():
            if not aliases.is_array(obj):
                if address not in ignored and not cells.is_written_whole(obj):
                    is_small = items + len(obj) <= _MOST_ITEMS
                    items += (1 + len(obj)) * is_small
                    (self.quick if is_small else self.slow).contents(obj)
            elif size + obj.nbytes <= SMALL_BYTES:
                size += obj.nbytes + 256
                _watch_array(self.quick, obj)
            elif obj.nbytes <= _LARGE_BYTES:
                _watch_array(self.slow, obj)
            else:
                self.large.append(obj)


class Watches:
    """Those for one loaded call. Until `find` has succeeded, it counts as changing everything."""

    def __init__(self, load: context.Load | None, variables: TaskVariables) -> None:
        self.quick = Watch()
        self.slow = Watch()  # on what is too large for that
        self.on_classes = Watch()  # Loading another task sets the attributes of a script's classes again.
        self._lasting = {id(each): each for each in own.values()} if load else {}  # The jits have these too.
        found = filter(None, (Twin.of(*each) for each in load.twins)) if load else ()
        lent = {id(slot.empty) for slot in variables.known_slots()} if load and load.twins else ()
        self.twins = [e for e in found if id(e.way[-1]) not in self._lasting and id(e.obj) not in lent]
        self._parts: tuple[_Part, ...] = ()
        self.is_foreseen = True  # whether the call's bytecode shows a change to any of it
        self._is_general = False  # whether that is all that following the call gives, in any load of it

    def find(
        self,
        call: Any,
        load: context.Load | None,
        variables: TaskVariables,
        given: Iterable[Root],
        earlier: "Watches | None",
    ) -> None:
        """`earlier` are those for another load of the same request."""
        notes, mine = variables.notes() if not (load and own.ever_filled) else {}, _Part()
        if _Part not in notes:
            kept = _Part()
            kept.add(variables.jits())
            kept.finish(variables)
            notes[_Part] = kept
        self._parts = parts = mine, notes[_Part]
        if load:
            self._add_sent(mine, load)
        static = ((each, variables.usage.traced_attributes) for each in variables.static_arguments(load))
        for each, attributes in (*static, *given):
            mine.functions[id(each)] = each
            reads.add(mine.cells, each, attributes=attributes)
        uses, is_foreseen = self._follow(call, parts, variables, earlier)
        mine.finish(variables, load.constants.values() if load else ())
        for part in parts:
            self.quick.include(part.quick)
            self.slow.include(part.slow)
            self.on_classes.include(part.on_classes)
            for each in part.large:
                if uses.may_hand_on(part.cells.around.get(id(each), {id(each)})):
                    _watch_array(self.slow, each)
        for twin in self.twins:
            if twin.layouts and is_foreseen:  # The jit gets a copy, which is made after each change.
                _watch_array(self.quick, twin.obj)
        variables.watch_traced(self.quick)
        self.is_foreseen = is_foreseen

    def __bool__(self) -> bool:
        return bool(self.quick or self.slow or self.on_classes or self.is_foreseen)

    def new_views(self) -> list[Twin]:
        """To take the place of the arrays that are read.

        JAX keeps its copy of an array, whatever is written to that, for as long as any trace holds the copy.
        """
        found, views = [], dict[int, Any]()
        for part in self._parts:
            views |= {n: each.view() for n, each in part.cells.whole.items() if aliases.is_array(each)}
        for part in self._parts if views else ():
            for function in part.functions.values():
                tree = paths.Tree(function, part.cells.names)
                for holder, step, obj in tree.grow():
                    if id(obj) in views:
                        found.append(Twin.of(function, (*tree.path(holder), step), views[id(obj)]))
        return list(filter(None, found))

    def _add_sent(self, part: _Part, load: context.Load) -> None:
        by_id = self._lasting | {id(each.way[-1]): each.obj for each in self.twins if not each.layouts}
        part.add((each for each in load.wrappers.values() if jits.kind_of(each) in jits.TRACING), by_id)
        part.add(checkpoints(load))
        part.cells.whole.update((id(each.obj), each.obj) for each in self.twins if each.layouts)

    def _follow(
        self, call: Any, parts: tuple[_Part, _Part], variables: TaskVariables, earlier: "Watches | None"
    ) -> tuple[Uses, bool]:
        """Follow the call's bytecode, to the functions that it gives to JAX and to its writes."""
        (mine, kept), usage = parts, variables.usage
        if earlier is not None and earlier._is_general:
            self._is_general = True
            return Uses(enters_jits=False), earlier.is_foreseen
        arrays = filter(aliases.is_array, mine.cells.whole.values())
        is_large = kept.large or any(each.nbytes > _LARGE_BYTES for each in arrays)
        is_needed = usage.finds_functions or is_large or (usage.shows_writes and (mine.cells or kept.cells))
        uses = Uses(enters_jits=False, wanted=mine.cells.ids | kept.cells.ids if is_needed else set())
        if is_needed:
            uses.run_task(*call)
        others = uses.traced.keys() - mine.functions.keys() - kept.functions.keys()
        mine.add(map(uses.traced.get, others))
        self._is_general = not (is_large or others)
        return uses, mine.cells.calls_back or any(part.cells.sees_any(uses.writes) for part in parts)


def _watch_array(watch: Watch, array: Any) -> None:
    if array.dtype.hasobject:
        watch.probe(functools.partial(pickled_values.key_of, array))
    elif array.nbytes <= SMALL_BYTES:
        watch.probe(aliases.plain(array).tobytes)
    else:
        watch.array(aliases.plain(array))


def _watch_entry(watch: Watch, holder: Any, step: Step) -> None:
    """Through functions written in C where it can, since this is on the way of each call of a jit."""
    read: Callable[[Any, Any], Any]
    key: Any
    if isinstance(step, str):
        read, key = getattr(holder, "__dict__", {}).get, step
    elif step[0] == "global" and type(holder) is types.FunctionType:
        read, key = holder.__globals__.get, step[1]
    elif step[0] == "item" and isinstance(holder, dict):
        read, key = dict.get.__get__(holder), step[1]
    else:
        read, key = lambda each, _: paths.read(holder, each), step
    watch.entry(read, key)
