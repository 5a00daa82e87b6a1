"""One request on a worker: the driver's state in force, and a fresh function for each of its calls."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

from safeexec._compat import cotengra, loky
from safeexec._protocol import messages
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.pickling import blobs
from safeexec._state import in_force
from safeexec._state.imports import when_imported
from safeexec._state.in_force import wanted_blobs
from safeexec._state.traces.guard import JitsInUseError
from safeexec._state.variables import places
from safeexec._system.forks import PerProcess
from safeexec._system.framing import Chunk
from safeexec._system.locks import Lock
from safeexec._telemetry.recording import Activity
from safeexec._worker.loaded_task import LoadedTask, forget

__all__ = ["LoadedTask", "RunningTask", "forget", "wanted_blobs"]


class _Host(PerProcess):
    """Readies this process for its first task."""

    def renew(self) -> None:
        self.pool_reducers: loky.Reducers = {}
        self.is_prepared = False
        self._lock = Lock()

    def prepare(self) -> None:
        with self._lock:
            if not self.is_prepared:
                loky.keep_this_worker()
                self.pool_reducers = loky.result_reducers()
                # Otherwise a task could not start processes on dask, nor spawn them on loky.
                multiprocessing.current_process().daemon = False
                if (multiprocessing.get_start_method(allow_none=True) or "").startswith("loky"):
                    multiprocessing.set_start_method("spawn", force=True)
                when_imported(cotengra.PARALLEL_MODULE, cotengra.mark_as_worker)
                in_force.process.prepare()
                self.is_prepared = True


_host = _Host()


class RunningTask:
    """Used as a context manager, with `begin` before each call and `check` after the last."""

    loaded: LoadedTask | None = None
    fail_last_call: Callable[[BaseException], None]
    _call: Any = None
    _watch: Watch | None = None  # on the call, if it holds anything that can change
    _is_entered = _has_called = False
    _may_reuse = True  # until a load has turned out not to serve several calls
    _retained = 0

    def __init__(
        self,
        request: messages.Request,
        entries: Mapping[bytes, Entry],
        stream: Chunk,
        activity: Activity,
        *,
        is_worker: bool,
    ) -> None:
        if is_worker and not _host.is_prepared:
            _host.prepare()
        self.changes: list[bytes] = []  # the nnx variables whose updates are lost
        self._request, self._entries, self._stream, self._activity = request, entries, stream, activity
        self._state = in_force.StateInForce(request, entries, is_worker=is_worker)
        self.check = self._state.check
        self._process = os.getpid()

    def result_reducers(self) -> loky.Reducers:
        """Those that the driver registered, and those of the pool that this worker belongs to."""
        return self._state.reducers() | _host.pool_reducers

    def __enter__(self) -> Self:
        self._state.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process != os.getpid():  # This is a child that the task forked.
            return
        try:
            self._end_call(is_last=True)
        finally:
            self._state.leave()

    def repeats(self, position: int) -> bool:
        """Whether the call at `position` can take the function of the one before, and so needs no `begin`."""
        state = self._state
        if state.prepares_calls or self._request.mutable or not state.is_untouched():
            return False
        state.position = position
        return True

    def begin(self, position: int | None = None, following: int = 0) -> tuple[Any, Any, dict[str, Any]]:
        """The function and arguments for the call at `position` of a `map`, with `following` to come here.

        With no position it is a call of its own, whose arguments are in the stream.
        """
        try:
            return self._begin(position, following)
        except JitsInUseError:
            self._has_called = False
            self._state.traces.stop()
            self._unload()
            return self._begin(position, following)

    def _begin(self, position: int | None, following: int) -> tuple[Any, Any, dict[str, Any]]:
        state = self._state
        is_changed = self._request.mutable and not (self._watch is not None and self._watch.holds())
        if self._has_called and not is_changed and state.is_untouched():
            state.position = position or 0
        else:
            if self._has_called:
                self._end_call(is_last=False, is_changed=is_changed)
            if position:
                state.move_to(position)
            if self._is_entered:
                state.between_calls()
            elif state.put_in_force():
                forget()
            self._is_entered = True
            if self._call is None:
                self._load(following)
            self._has_called = True
            state.traces.prepare(self._call)
        if not state.prepares_calls:
            state.traces.open()
            return self._call  # type: ignore[no-any-return]
        _, args, kwargs = self._call
        return state.before_call(self._call, self._identity if position is None else None), args, kwargs

    def _identity(self) -> Hashable:
        """Equal for requests that make the same call."""
        request = self._request
        return blobs.data_key(self._stream), *request.keys, *request.buffers

    def _load(self, following: int) -> None:
        request, entries, state, modules = self._request, self._entries, self._state, len(sys.modules)
        self._activity.before_trace = self._before_trace
        self._activity.note_static = self._note_static
        self._activity.note_traced = state.traces.note_traced
        if request.plain:  # It has no state of its own to restore or keep.
            self._call = pickle.loads(self._stream)
        else:
            self._retained = self._activity.retained_bytes
            self.loaded = LoadedTask(state.traces.entries(), request.driver)
            self.loaded.contents.is_private = state.traces.has_copies()
            buffers = [
                entries[key].private_copy() if writable else entries[key].data
                for key, writable in request.buffers
            ]
            self._call = self.loaded.load(self._stream, buffers, state.variables)
            state.traces.loaded(self.loaded.contents)
        if len(sys.modules) != modules:  # One of them may be JAX, or may have changed its settings.
            self.check()
            state.apply_jax_settings()
        if request.mutable and self._may_reuse and following > 1:
            watch = Watch.of(self._call, set(map(id, state.variables.own_values())))
            self._watch = watch and watch.start()

    def _before_trace(self, name: str) -> None:
        self._state.variables.before_trace()
        if self.loaded:
            self.loaded.before_trace(name)

    def _note_static(self, arguments: Iterable[Any]) -> None:
        for each in arguments:
            hashing: object = type(each).__hash__
            if hashing is object.__hash__ and places.is_record(each):
                is_kept = bool(self.loaded and self.loaded.key_of(each))
                self._state.variables.note_static(each, is_kept=is_kept)

    def _end_call(self, *, is_last: bool, is_changed: bool = False) -> None:
        state, variables = self._state, self._state.variables
        is_spent = is_last or is_changed or state.has_split_keys or state.serves_one_call
        try:
            error = state.traces.stop()
            is_spent = is_spent or variables.has_own_traces
            if self._has_called and not variables.is_idle and not variables.is_untouched():
                with in_force.process.lock:
                    is_spent = variables.after_call(is_unloading=is_spent)
                    variables.report_races(e.variables for e in in_force.process.running if e is not state)
                error, variables.race = variables.error or variables.race or error, None
            if error:
                self.fail_last_call(error)
        finally:
            state.traces.close()
            self._has_called = False
            if is_spent:
                self._unload()
        if is_changed and not variables.has_just_filled:
            self._may_reuse = False
        if state.serves_one_call and not is_last:
            state.put_aside()
            self._is_entered = False

    def _unload(self) -> None:
        loaded = self.loaded
        self.loaded = self._call = self._watch = None
        self._activity.before_trace = self._activity.note_static = self._activity.note_traced = None
        if loaded is not None:
            self._state.traces.unloaded()
            try:
                self.changes += loaded.finish(self._activity.retained_bytes - self._retained)
            finally:
                loaded.close()
