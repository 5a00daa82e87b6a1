"""A task once it is loaded, and which of its objects the worker keeps for later tasks."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from safeexec._serialize.inspecting.digests import Digests, InThisProcess
from safeexec._serialize.loading import blob_cache, context
from safeexec._serialize.reducers import classes, objects
from safeexec._state import nnx_updates
from safeexec._state.variables import script
from safeexec._state.variables.task import TaskVariables
from safeexec._system import this_process
from safeexec._system.forks import PerProcess
from safeexec._system.framing import Chunk


class _BetweenTasks(PerProcess):
    """What this worker keeps from one task for the next."""

    def renew(self) -> None:
        # For each table, so that the two together stay within a quarter of the cache.
        self._most_bytes = blob_cache._limit("SAFEEXEC_CACHE_BYTES", 2**30) // 8
        self.idle: list[context.KeptObjects] = []
        self.constant_functions = context.TracedObjects(self._most_bytes)

    def lease(self) -> context.KeptObjects:
        try:
            return self.idle.pop()
        except IndexError:
            return context.KeptObjects(self._most_bytes)


_worker = _BetweenTasks()


def forget() -> None:
    """Drop what was kept for its traces or its cached results, since the code behind it may have changed."""
    _worker.renew()


class LoadedTask:
    """Keeps what JAX may have traced, unless the task had changed it by the time of the trace.

    `load` comes first, then the calls, and `close` last whatever happened.
    """

    def __init__(self, entries: Mapping[bytes, blob_cache.Entry], driver: bytes) -> None:
        self._entries, self._driver = entries, driver
        self._idle, self._kept = _worker.idle, _worker.lease()
        self.contents = self._load = context.Load(entries, self._kept)
        self.classes: set[type] = set()  # those that the driver has too
        self._size = 0
        self._pristine: dict[bytes, bytes] = {}
        self._at_return: dict[bytes, bytes] | None = None
        self._traced: set[str] = set()
        self._own_values: list[Any] = []
        self._watch: nnx_updates.LoadedVariables | None = None
        self._in_script: contextlib.AbstractContextManager[None] | None = None

    def load(self, stream: Chunk, buffers: Iterable[Any], variables: TaskVariables | None = None) -> Any:
        """The function, its arguments and its keyword arguments."""
        load, entries = self._load, self._entries.values()
        load.overrides = script.overrides()
        call = load.run(stream, buffers)
        self.classes = self._settle_classes()
        self._size = len(stream) + sum(len(entry.data) for entry in entries)
        if variables is not None:
            variables.loaded(load, functools.partial(blob_cache.loaded_with_needs, entries))
            self._own_values = variables.own_values()
        if load.nnx_variables:
            self._watch = nnx_updates.LoadedVariables(load.nnx_variables)
        if load.keyed:
            # Arrays that came as blobs are not read now, since their keys say what they hold.
            self._pristine = self._digests(load.arrays)
        if self._driver != this_process.token():
            self._enter_script()
        return call

    def _settle_classes(self) -> set[type]:
        """A process has one copy of each. It is as the task brought it, or else as its jits were sent."""
        load = self._load
        in_jits = {cls: values for entry in self._entries.values() for cls, values in entry.class_states}
        newer = dict(load.class_states)
        for cls, values in in_jits.items():
            fills = load.overrides.get((cls.__module__, cls.__qualname__), {})
            classes.restore(cls, {**newer[cls], **fills} if cls in newer else values)
        return {*in_jits, *newer}

    def _enter_script(self) -> None:
        named = (each for each, _ in self._load.functions if each.__module__ == "__main__")
        definitions = {each.__qualname__: each for each in named if each.__qualname__.isidentifier()}
        if definitions or self._load.script_names:
            self._in_script = script.standing_in(definitions | self._load.script_names)
            self._in_script.__enter__()

    def _digests(self, untouched_arrays: Mapping[int, tuple[Any, bytes]]) -> dict[bytes, bytes]:
        digests = Digests(InThisProcess(untouched_arrays))
        for value in (*self._own_values, *self._load.wrappers.values()):
            digests.assume(value, b"%x" % id(value))
        try:
            found = {key: digests.of(obj).value for key, obj in self._load.keyed.items()}
        except RecursionError:
            return {}
        if not self._pristine:
            self._as_loaded = digests  # It holds the objects whose addresses it has noted.
        return {key: value for key, value in found.items() if value is not None}

    def before_trace(self, name: str) -> None:
        if name not in self._traced and self._pristine:
            now = self._digests({})
            self._pristine = {key: seen for key, seen in self._pristine.items() if now.get(key) == seen}
        self._traced.add(name)

    def begin_result(self) -> None:
        self._at_return = None

    def note_returned(self, obj: object) -> bytes | None:
        if self._watch:
            self._watch.note_returned(obj)
        return self.key_of(obj)

    def key_of(self, obj: object) -> bytes | None:
        return self._keys.get(id(obj))

    def is_unchanged(self, key: bytes) -> bool:
        if key not in self._load.keyed:
            return True  # a wrapper, or a function with nothing mutable in reach
        if self._at_return is None:
            self._at_return = self._digests({})
        return key in self._pristine and self._at_return.get(key) == self._pristine[key]

    @functools.cached_property
    def _keys(self) -> dict[int, bytes]:
        load = self._load
        tables = (
            *(entry.constants for entry in blob_cache.loaded_with_needs(self._entries.values())),
            load.wrappers,
            load.constants,
            load.keyed,
        )
        return {id(obj): key for table in tables for key, obj in table.items()}

    def finish(self, retained_bytes: int = 0) -> Iterable[bytes]:
        """Keep what is worth keeping, and say which updates of nnx variables are lost.

        Args:
            retained_bytes: What the task's new traces and executables hold.
        """
        load, kept = self._load, self._kept.objects
        count = max(1, len(load.keyed) + len(load.constants))
        sizes = self._size // count, retained_bytes // (count + len(load.wrappers))
        for key, obj in load.keyed.items():
            if type(obj) is objects.MEMOISED_TYPE or (self._traced and key in self._pristine):
                kept.keep(key, obj, *sizes)
            elif self._traced:
                kept.discard(key)
        for key, function in load.constants.items():
            if self._traced:
                _worker.constant_functions.keep(key, function, *sizes)
            else:
                _worker.constant_functions.get(key)
        return self._watch.lost() if self._watch else ()

    def close(self) -> None:
        if self._in_script:
            self._in_script.__exit__(None, None, None)
        if not len(self._kept.objects):
            self._kept.namespaces.clear()  # They would only pin the globals of its last task.
        self._idle.append(self._kept)
