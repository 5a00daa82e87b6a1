"""On a worker: having a task's jits see what it changes, and keeping that from all other tasks.

A change that the bytecode shows is foreseen. The call then starts without traces, as in a new process. Any
other is noticed when JAX next looks for a trace, and from then on the call has traces of its own.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecError
from safeexec._serialize import names
from safeexec._serialize.inspecting import walk
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading import blob_cache, context
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.reducers import jits
from safeexec._state.traces import given_code
from safeexec._state.traces.given_code import Root, given
from safeexec._state.traces.watches import Watches, checkpoints
from safeexec._state.variables.task import TaskVariables
from safeexec._state.variables.usage import ENVIRONMENT
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

if TYPE_CHECKING:
    from safeexec._jax.compat.lookups import Lookups


class JitsInUseError(Exception):
    """The task must be loaded again with copies of its jits, since it changes them and others use them."""


class _Process(PerProcess):
    def renew(self) -> None:
        self.lock = Lock()
        self.loaded: dict[TraceGuard, Mapping[bytes, Entry]] = {}
        self.taken: dict[TraceGuard, list[Entry]] = {}  # the jits that one task has to itself
        self.writers: LRU[bytes | None, bool] = LRU(1024)  # by manifest, the tasks that were found out late
        self.environment: dict[str, str] | None = None  # as the traces that read it have found it
        self.loads = 0


_process = _Process()


def _with_needs(entries: Iterable[Entry]) -> set[Entry]:
    return set(walk.reachable(entries, lambda each: each.needs.values()))


class TraceGuard:
    """Serves one request.

    `entries`, `loaded` and `unloaded` go with each load. `prepare`, `open`, `stop` and `close` go around each
    call, or around several while `is_untouched`.
    """

    _load: context.Load | None = None
    _watches: Watches | None = None
    _lookups: "Lookups | None" = None
    _undo: contextlib.ExitStack | None = None  # set once the jits read the task's objects
    _views: contextlib.ExitStack | None = None  # set once they read new views of arrays
    # These are set while it is open, unless they would be empty.
    _on_classes: Watch | None = None
    _slow: Watch | None = None
    _is_prepared = _is_foreseen = _has_copies = _was_late = False
    _loads = _checked = 0

    def __init__(self, variables: TaskVariables, entries: Mapping[bytes, Entry]) -> None:
        self._variables, self._entries = variables, entries
        self._traced: dict[
            int, tuple[Any, bool]
        ] = {}  # the code that its traces ran, and if it is the user's
        self._newly_given: dict[int, tuple[Root, Hashable]] = {}  # what the present call has shown of that

    def entries(self) -> Mapping[bytes, Entry]:
        """The blobs to load the task from."""
        with _process.lock:
            _process.loads += 1
            taken = [each for entries in _process.taken.values() for each in entries]
            needs_copies = self._has_copies or (taken and _with_needs(self._entries.values()) & {*taken})
            found = blob_cache.unloaded_copies(self._entries) if needs_copies else self._entries
            _process.loaded[self] = found
        return found

    def has_copies(self) -> bool:
        return _process.loaded.get(self) is not self._entries

    def loaded(self, load: context.Load) -> None:
        self._load = load

    def unloaded(self) -> None:
        self._load = None
        with _process.lock:
            _process.loaded.pop(self, None)

    def prepare(self, call: Any) -> None:
        """Find what to watch, and whether the call is foreseen to change it."""
        load, variables = self._load, self._variables
        if not variables.usage.traced.isdisjoint(ENVIRONMENT):
            earlier, _process.environment = _process.environment, dict(os.environ)
            if earlier not in (None, _process.environment):
                variables.forget_traces()
        roots = self._check_given_code() if given.changes else []
        may_trace = roots or variables.usage.may_trace or (load and (load.twins or checkpoints(load)))
        self._is_prepared = self._is_foreseen = False
        if not may_trace or not jax_presence.imported() or jits.kind_of(call[0]) in jits.TRACING:
            return
        brings_objects = load or not ATOMS.issuperset(map(type, (*call[1], *call[2].values())))
        notes = {} if brings_objects else variables.notes().setdefault((Watches, given.changes), {})
        if id(call[0]) not in notes:
            watches = Watches(load, variables)
            with contextlib.suppress(Exception):  # An object may raise whatever it is asked.
                watches.find(call, load, variables, roots, self._watches)
            notes[id(call[0])] = watches
        self._watches = watches = notes[id(call[0])]
        if watches:
            from safeexec._jax.compat import lookups

            lookups.shows_traced_code.works()
            is_watchable = lookups.are_asked.works() and not _process.writers.get(variables.manifest_key)
            self._is_prepared, self._is_foreseen = True, watches.is_foreseen or not is_watchable

    def _by_value(self) -> list[Any]:
        """The classes and functions that came with the task, and that keep their identity here."""
        if (load := self._load) is None:
            return []
        states = itertools.chain(load.class_states, *(e.class_states for e in _process.loaded[self].values()))
        return [*(cls for cls, _ in states), *load.keyed.values(), *load.constants.values()]

    def _fingerprints(self, definitions: Iterable[Any]) -> list[tuple[Root, Hashable]]:
        sent = self._load.arrays if self._load else {}
        return [(root, given_code.fingerprint(root, sent)) for root in given.among(definitions)]

    def _check_given_code(self) -> list[Root]:
        """Gives what of it is in reach, and drops the traces if that reads other values than it did."""
        notes, by_value = self._variables.notes(), self._by_value()
        key = given, given.changes, self._variables.usage.reads_environment and tuple(os.environ.items())
        if key not in notes:
            notes[key] = self._fingerprints(self._variables.definitions())
        found = notes[key]
        if self._checked != given.changes:  # Each load of a request has the same values.
            self._checked, self._watches = given.changes, None
            found = [*found, *self._fingerprints(by_value)]
        if [each for each in found if given.update(*each)]:
            self._variables.forget_traces()
        return [*(root for root, _ in notes[key]), *given.among(by_value)]

    def note_traced(self, frames: list[Any]) -> bool:
        has_users = False
        for frame in frames:
            if (known := self._traced.get(id(frame.f_code))) is None:
                is_users = not names.is_library(frame.f_globals.get("__name__"))
                known = self._traced[id(frame.f_code)] = frame.f_code, is_users
                with contextlib.suppress(Exception):  # It must not fail the user's trace.
                    followed = self._variables.usage.traced_code
                    self._note_given_code(given.note(frame, followed) if is_users else [])
            has_users |= known[1]
        return has_users

    def _note_given_code(self, new: list[Any]) -> None:
        """The call may have changed what that reads, so the fingerprint is of this moment."""
        if new:
            ids = set(map(id, new))
            in_reach = *self._variables.definitions(), *self._by_value()
            for root in given.among(e for e in in_reach if {id(e), id(getattr(e, "__code__", None))} & ids):
                given.update(root, now := given_code.fingerprint(root, None))
                self._newly_given[id(root[0])] = root, now

    def open(self) -> None:
        """Comes last before the call."""
        watches, is_expected = self._watches, self._is_foreseen or self._variables.is_contested
        if is_expected and not self._has_copies and (self._may_rebind_for_others() or not self._take_jits()):
            self._has_copies = True
            raise JitsInUseError
        if watches is None or not self._is_prepared or self._lookups is not None:
            return
        from safeexec._jax.compat import lookups

        self._loads, self._was_late = _process.loads, False
        self._on_classes = watches.on_classes.start() or None
        self._slow = None if is_expected else watches.slow.start() or None
        watches.quick.start()
        if self._is_foreseen:
            self._variables.forget_traces()
        if is_expected:
            self._graft()
        self._lookups = lookups.Lookups(self._has_changed, self._graft)

    def _may_rebind_for_others(self) -> bool:
        """A jit shares its functions that hold nothing changeable with the tasks on other threads."""
        # A worker that runs several tasks at once runs none on its main thread.
        usage, is_alone = self._variables.usage, threading.current_thread() is threading.main_thread()
        may_rebind = usage.is_dynamic or not usage.assigned.isdisjoint(usage.traced)
        return bool(may_rebind and not is_alone and self._load and self._load.wrappers)

    def _take_jits(self) -> bool:
        """False if another task is using one of them."""
        if self._load is None or not self._load.wrappers or self in _process.taken:
            return True
        with _process.lock:
            mine = [each for each in _with_needs(_process.loaded[self].values()) if each.holds_jits]
            others = (each.values() for guard, each in _process.loaded.items() if guard is not self)
            if any(not _with_needs(each).isdisjoint(mine) for each in others):
                return False
            _process.taken[self] = mine
        return True

    def _has_changed(self) -> bool:
        assert self._watches is not None
        quick, on_classes, slow = self._watches.quick, self._on_classes, self._slow
        holds = quick.holds_in_value()
        if on_classes is not None and not on_classes.holds():
            holds &= self._loads != _process.loads
            self._loads = _process.loads
            on_classes.start()
        if slow is not None and self._lookups is not None and not self._lookups.was_asked:
            holds = holds and slow.holds_in_value()
        if not holds:
            quick.start()
        return not holds

    def _graft(self) -> None:
        assert self._watches is not None
        if not self._take_jits():
            self._was_late = True
            return
        self._undo = self._undo or contextlib.ExitStack()
        for twin in self._watches.twins:
            twin.graft(self._undo)
        self._variables.lend()
        self._views = self._views or contextlib.ExitStack()
        for view in self._watches.new_views():
            view.graft(self._views, is_tasks=True)
        self._watches.quick.start()

    def is_untouched(self) -> bool:
        """Whether the next call can go on as the last one has ended. If so, it is made ready for that."""
        if self._newly_given:
            return False
        if self._lookups is None:
            return self not in _process.taken
        if self._lookups.is_apart or self._undo or self._watches is None or not self._watches.quick.holds():
            return False
        if not all(each is None or each.holds() for each in (self._on_classes, self._slow)):
            return False
        self._lookups.next_call()
        return True

    def stop(self) -> SafeExecError | None:
        """Ends the watch. Gives an error if the call's result cannot be trusted."""
        lookups, self._lookups = self._lookups, None
        while self._newly_given:  # No watch was on what it reads, so traces may hold other values too.
            root, was = self._newly_given.popitem()[1]
            self._variables.has_own_traces |= given_code.fingerprint(root, None) != was
        if lookups is None:
            return None
        lookups.close()
        views, self._views = self._views, None
        if views is not None:
            views.close()
        is_missed = lookups.was_asked and not self._undo and self._slow and not self._slow.holds_in_value()
        has_failed = bool(is_missed or self._was_late)
        self._variables.has_own_traces |= lookups.is_apart or self._is_foreseen or has_failed
        if not has_failed:
            return None
        _process.writers.put(self._variables.manifest_key, True)
        cause = "and that is too large to watch" if is_missed else "while another task was using that jit"
        return SafeExecError(
            "In a way that its code does not show, the task changed an object that a jit has captured, "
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
