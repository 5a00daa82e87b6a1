"""On a worker: what must stay the same during a call for the traces of earlier tasks to hold."""

import types
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import aliases
from safeexec._serialize.reducers import jits
from safeexec._state.traces import paths, reads
from safeexec._state.traces.object_uses import Uses
from safeexec._state.traces.twins import Twin
from safeexec._state.variables import TaskVariables
from safeexec._state.variables.own import own
from safeexec._state.variables.places import Step

# The most that is compared each time that JAX looks for a trace.
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 15
# A larger array is hashed only if the task hands it to code that cannot be followed.
_LARGE_BYTES = 1 << 20


def checkpoints(load: context.Load | None) -> list[Any]:
    return list(filter(jits.is_checkpoint, load.keyed.values())) if load else []


class Watches:
    """Those for one loaded call.

    Args:
        earlier: Those for another load of the same request.
    """

    def __init__(
        self, call: Any, load: context.Load | None, variables: TaskVariables, earlier: "Watches | None"
    ) -> None:
        self.quick = Watch()
        self.slow = Watch()  # on what is too large for that
        self.on_classes = Watch()  # Loading another task sets the attributes of a script's classes again.
        self.twins: list[Twin] = []
        self.is_foreseen = False  # whether the call's bytecode shows a change to any of it
        self._is_general = False  # whether that is all that following the call gives, in any load of it
        self._cells, self._known = reads.Cells(), set[int]()
        if load:
            self._add_sent(load)
        self._add((*variables.jits(), *checkpoints(load)))
        for each in variables.static_arguments(load):
            reads.add(self._cells, each, attributes=variables.usage.traced_attributes)
        uses = self._follow(call, variables, earlier)
        self._watch(uses, variables, load.constants.values() if load else ())
        variables.watch_traced(self.quick)
        del self._cells

    def __bool__(self) -> bool:
        return bool(self.quick or self.slow or self.on_classes or self.is_foreseen)

    def _add_sent(self, load: context.Load) -> None:
        lasting = {id(each): each for each in own.values()}  # The jits have these already.
        found = filter(None, (Twin.of(*each) for each in load.twins))
        self.twins = [each for each in found if id(each.way[-1]) not in lasting]
        by_id = lasting | {id(each.way[-1]): each.obj for each in self.twins if not each.layouts}
        for each in load.wrappers.values():
            self._known.add(id(each))
            if jits.kind_of(each) in jits.TRACING:
                reads.add(self._cells, each, by_id)
        self._cells.whole.update((id(each.obj), each.obj) for each in self.twins if each.layouts)

    def _add(self, functions: Iterable[Any]) -> None:
        for each in functions:
            if id(each) not in self._known:
                self._known.add(id(each))
                reads.add(self._cells, each)

    def _follow(self, call: Any, variables: TaskVariables, earlier: "Watches | None") -> Uses:
        """Follow the call's bytecode, to the functions that it gives to JAX and to its writes."""
        cells, usage = self._cells, variables.usage
        uses = Uses(enters_jits=False, wanted=cells.ids())
        is_large = any(aliases.is_array(each) and each.nbytes > _LARGE_BYTES for each in cells.whole.values())
        if earlier is not None and earlier._is_general:
            self.is_foreseen, self._is_general = earlier.is_foreseen, True
            return uses
        if usage.finds_functions or is_large or (usage.shows_writes and cells):
            uses.run_task(*call)
        self._is_general = not is_large and uses.traced.keys() <= self._known
        self._add(uses.traced.values())
        self.is_foreseen = bool(uses.writes) and cells.sees_any(uses.writes)
        return uses

    def _watch(self, uses: Uses, variables: TaskVariables, constant: Iterable[Any]) -> None:
        cells = self._cells
        ignored = {*map(id, constant), *(id(slot.value) for slot in variables.known_slots())}
        for (address, step), holder in cells.entries.items():
            if address not in ignored and not reads.is_lazy(holder, step, variables.usage.lazy_parts):
                _watch_entry(self.on_classes if isinstance(holder, type) else self.quick, holder, step)
        # A jit gets these by a copy, which must be made again after each change.
        copied = {id(each.obj) for each in self.twins if each.layouts and self.is_foreseen}
        items = size = 0
        for address, obj in cells.whole.items():
            if aliases.is_array(obj):
                if size + obj.nbytes <= _MOST_BYTES or address in copied:
                    size += obj.nbytes + 256
                    self.quick.probe(aliases.plain(obj).tobytes)
                elif obj.nbytes <= _LARGE_BYTES or uses.may_hand_on(cells.around.get(address, {address})):
                    self.slow.array(obj)
            elif address not in ignored:
                is_small = items + len(obj) <= _MOST_ITEMS
                items += len(obj) * is_small
                (self.quick if is_small else self.slow).contents(obj)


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
