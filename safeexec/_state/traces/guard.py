"""On a worker: having a task's jits see what it changes, and keeping that from all other tasks.

A change that the bytecode shows is foreseen. The call then starts without traces, as in a new process. Any
other is noticed when JAX next looks for a trace, and from then on the call has traces of its own.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecError
from safeexec._serialize.inspecting import walk
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading import blob_cache, context
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.reducers import jits
from safeexec._state.traces import paths, reads
from safeexec._state.traces.object_uses import Uses
from safeexec._state.traces.twins import Twin
from safeexec._state.variables import TaskVariables
from safeexec._state.variables.own import own
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

if TYPE_CHECKING:
    from safeexec._jax.compat.lookups import Lookups

# What is looked at each time that JAX looks for a trace. The rest is, the first time and after the call.
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 15
# A larger array is hashed only if the task hands it to code that cannot be followed.
_LARGE_BYTES = 1 << 20


class JitsInUseError(Exception):
    """The task must be loaded again with copies of its jits, since it changes them and others use them."""


class _Process(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        self.loaded: dict[TraceGuard, Mapping[bytes, Entry]] = {}
        self.taken: dict[TraceGuard, list[Entry]] = {}  # the jits that one task has to itself
        self.writers: LRU[bytes | None, bool] = LRU(1024)  # by manifest, the tasks that were found out late
        self.loads = 0


_process = _Process()


def _with_needs(entries: Iterable[Entry]) -> set[Entry]:
    return set(walk.reachable(entries, lambda each: each.needs.values()))


class _Watches(NamedTuple):
    quick: Watch
    slow: Watch
    on_classes: Watch  # Loading another task sets the attributes of a script's classes again.
    is_foreseen: bool


class TraceGuard:
    """Serves one request: `entries` and `loaded` for each load, then `open` and `close` around its calls."""

    _load: context.Load | None = None
    _lookups: "Lookups | None" = None
    _watches: _Watches | None = None
    _undo: contextlib.ExitStack | None = None
    _twins: list[Twin]
    _needs_copies = _is_foreseen = _was_late = False
    _loads = 0

    def __init__(self, variables: TaskVariables, entries: Mapping[bytes, Entry]) -> None:
        self._variables, self._entries = variables, entries

    def entries(self) -> Mapping[bytes, Entry]:
        """The blobs to load the task from."""
        with _process.lock:
            _process.loads += 1
            taken = [each for entries in _process.taken.values() for each in entries]
            needs_copies = self._needs_copies or (taken and _with_needs(self._entries.values()) & {*taken})
            found = blob_cache.unloaded_copies(self._entries) if needs_copies else self._entries
            _process.loaded[self] = found
        return found

    def loaded(self, load: context.Load) -> None:
        self._load = load

    def unloaded(self) -> None:
        self._load = None
        with _process.lock:
            _process.loaded.pop(self, None)

    def _take_jits(self) -> bool:
        """False if another task is using one of them."""
        if self._load is None or not self._load.wrappers:
            return True
        with _process.lock:
            mine = [each for each in _with_needs(_process.loaded[self].values()) if each.holds_jits]
            others = (each.values() for guard, each in _process.loaded.items() if guard is not self)
            if any(not _with_needs(each).isdisjoint(mine) for each in others):
                return False
            _process.taken[self] = mine
        return True

    def prepare(self, call: Any) -> None:
        """Find what to watch, and whether the call is foreseen to change it."""
        load, variables = self._load, self._variables
        self._watches, self._twins, self._is_foreseen = None, [], False
        may_trace = variables.usage.may_trace or (load and (load.twins or _keeping_traces(load)))
        if not may_trace or not jax_presence.imported() or jits.kind_of(call[0]) in jits.TRACING:
            return
        notes = variables.notes() if load is None and _are_atoms(call) else {}
        if id(call[0]) not in notes:
            notes[id(call[0])] = self._plan(call)
        if watches := notes[id(call[0])]:
            from safeexec._jax.compat import lookups

            self._watches = watches
            is_known = lookups.are_asked.works() and not _process.writers.get(variables.manifest_key)
            self._is_foreseen = watches.is_foreseen or not is_known

    def _plan(self, call: Any) -> _Watches | None:
        load, variables, cells = self._load, self._variables, reads.Cells()
        usage, done = variables.usage, set[int]()
        if load:
            lasting = {id(each): each for each in own.values()}
            found = filter(None, (Twin.of(*each) for each in load.twins))
            self._twins = [each for each in found if id(each.way[-1]) not in lasting]
            twins = lasting | {id(each.way[-1]): each.obj for each in self._twins if not each.layouts}
            for each in load.wrappers.values():
                done.add(id(each))
                if jits.kind_of(each) in jits.TRACING:
                    reads.add(cells, each, twins)
            cells.whole.update((id(each.obj), each.obj) for each in self._twins if each.layouts)
        called = cells.ids()

        def add(functions: Iterable[Any]) -> None:
            for each in functions:
                if id(each) not in done:
                    done.add(id(each))
                    reads.add(cells, each)

        add((*variables.jits(), *(_keeping_traces(load) if load else ())))
        for each in variables.static_arguments(load):
            reads.add(cells, each, attributes=usage.traced_attributes)
        uses = Uses(enters_jits=False, wanted=cells.ids())
        is_large = any(aliases.is_array(each) and each.nbytes > _LARGE_BYTES for each in cells.whole.values())
        if usage.finds_functions or is_large or (usage.shows_writes and (called or cells)):
            uses.run_task(*call)
            add(uses.traced.values())
        watches = _Watches(Watch(), Watch(), Watch(), bool(uses.writes) and cells.sees_any(uses.writes))
        self._watch(watches, cells, uses)
        variables.watch_traced(watches.quick)
        return watches if any(watches) else None

    def _watch(self, watches: _Watches, cells: reads.Cells, uses: Uses) -> None:
        variables, constant = self._variables, self._load.constants.values() if self._load else ()
        ignored = {*map(id, constant), *(id(slot.value) for slot in variables.known_slots())}
        for (address, step), holder in cells.entries.items():
            if address not in ignored and not reads.is_lazy(holder, step, variables.usage.lazy_parts):
                is_class = isinstance(holder, type)
                _watch_entry(watches.on_classes if is_class else watches.quick, holder, step)
        items = size = 0
        for address, obj in cells.whole.items():
            if aliases.is_array(obj):
                size += obj.nbytes + 256
                if size <= _MOST_BYTES:
                    watches.quick.array(obj)
                elif obj.nbytes <= _LARGE_BYTES or uses.may_hand_on(cells.around.get(address, {address})):
                    watches.slow.array(obj)
            elif address not in ignored:
                items += len(obj)
                (watches.quick if items <= _MOST_ITEMS else watches.slow).contents(obj)

    def open(self) -> None:
        """Comes last before the call."""
        variables = self._variables
        if self._is_foreseen or variables.is_contested:
            # Functions that hold nothing changeable are shared with other threads' tasks, even without a jit.
            may_rebind = variables.usage.is_dynamic or variables.usage.assigned & variables.usage.traced
            needs_copies = may_rebind and threading.current_thread() is not threading.main_thread()
            if (
                needs_copies and self._load and self._load.wrappers and not self._needs_copies
            ) or not self._take_jits():
                self._needs_copies = True
                raise JitsInUseError
        if self._watches is None or self._lookups is not None:
            return
        from safeexec._jax.compat import lookups

        for watch in self._watches[:3]:
            watch.start()
        self._loads, self._was_late = _process.loads, False
        if self._is_foreseen:
            self._variables.forget_traces()
        if self._is_foreseen or self._variables.is_contested:
            self._graft()
        self._lookups = lookups.Lookups(self._has_changed, self._graft)

    def _has_changed(self) -> bool:
        assert self._watches is not None
        quick, slow, on_classes, _ = self._watches
        is_first = slow and not (self._lookups and self._lookups.was_asked)
        if on_classes and self._loads != _process.loads:
            self._loads = _process.loads
            on_classes.start()
        if quick.holds() and (not on_classes or on_classes.holds()) and (not is_first or slow.holds()):
            return False
        for watch in (quick, on_classes, slow):
            watch.start()
        return True

    def _graft(self) -> None:
        if not self._take_jits():
            self._was_late = True
            return
        self._undo = self._undo or contextlib.ExitStack()
        for twin in self._twins:
            twin.graft(self._undo)
        self._variables.lend()

    def is_untouched(self) -> bool:
        """Whether the next call can go on as the last one has ended."""
        if self._lookups is None or self._watches is None:
            return self not in _process.taken
        is_plain = not (self._lookups.is_apart or self._undo)
        return is_plain and all(watch.holds() for watch in self._watches[:3] if watch)

    def stop(self) -> SafeExecError | None:
        """Ends the watch. Gives an error if the call's result cannot be trusted."""
        lookups, self._lookups = self._lookups, None
        if lookups is None or self._watches is None:
            return None
        lookups.close()
        self._variables.has_own_traces = lookups.is_apart or self._is_foreseen
        may_be_missed = lookups.was_asked and not self._undo and self._watches.slow
        if not (self._was_late or (may_be_missed and not self._watches.slow.holds())):
            return None
        self._variables.has_own_traces = True
        _process.writers.put(self._variables.manifest_key, True)
        cause = (
            "while another task was using that jit" if self._was_late else "and that is too large to watch"
        )
        return SafeExecError(
            f"In a way that its code does not show, the task changed an object that a jit has captured, "
            f"{cause}. So the result cannot be trusted. Write to the object by name, as in "
            "`WEIGHTS[...] = new` or `model.rate = new`, or pass it to the jit as an argument."
        )

    def close(self) -> None:
        """Follows `stop`, once the variables are as they were."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()
        if self._variables.has_own_traces:
            self._variables.has_own_traces = False
            self._variables.forget_traces()
        if self in _process.taken:
            with _process.lock:
                del _process.taken[self]


def _are_atoms(call: Any) -> bool:
    return ATOMS.issuperset(map(type, (*call[1], *call[2].values())))


def _keeping_traces(load: context.Load) -> list[Any]:
    return [each for each in load.keyed.values() if jits.is_checkpoint(each)]


def _watch_entry(watch: Watch, holder: Any, step: Any) -> None:
    """Through functions written in C where it can, since this is on the way of each call of a jit."""
    read: Callable[[Any, Any], Any]
    if isinstance(step, str):
        read, key = getattr(holder, "__dict__", {}).get, step
    elif step[0] == "global" and type(holder) is types.FunctionType:
        read, key = holder.__globals__.get, step[1]
    elif step[0] == "item" and isinstance(holder, dict):
        read, key = dict.get.__get__(holder), step[1]
    else:
        read, key = lambda each, _: paths.read(holder, each), step
    watch.entry(read, key)
