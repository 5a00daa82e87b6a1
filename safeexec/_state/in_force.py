"""Putting the driver's state in force on a worker, for one request."""

import contextlib
import contextvars
import functools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from safeexec._compat import jax_presence
from safeexec._protocol import messages
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.reducers import live
from safeexec._state import (
    context_variables,
    environment,
    hooks,
    jax_settings,
    mapped_files,
    pickled_values,
    random_numbers,
    registered_reducers,
    task_settings,
)
from safeexec._state.capture import Header
from safeexec._state.imports import when_imported
from safeexec._state.random_numbers import Stream
from safeexec._state.random_numbers.worker_generators import OwnGenerators
from safeexec._state.surroundings import Surroundings, WorkerSurroundings, errstate
from safeexec._state.traces.guard import TraceGuard
from safeexec._state.variables import initializers, script_classes
from safeexec._state.variables.own import own
from safeexec._state.variables.task import FILE_CONTENTS, JAX_SETTINGS, ProcessVariables, TaskVariables
from safeexec._state.variables.usage import VariableUse
from safeexec._system.forks import PerProcess
from safeexec._telemetry.recording import Snapshot


class _Process(PerProcess):
    """The state of this worker's process, which the tasks on its threads share."""

    def __init__(self) -> None:
        self._forked = False
        super().__init__()
        self._forked = True  # for the next `renew`

    def renew(self) -> None:
        self.jax = jax_settings.JaxSettings()
        self.surroundings = WorkerSurroundings(forked=self._forked)
        self.variables = ProcessVariables(lambda: len(self.running) <= 1, forked=self._forked)
        self.hooks = hooks.WorkerHooks()
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.running: list[StateInForce] = []
        self.waiting = 0
        self.initializer: bytes | None = None

    def prepare(self) -> None:
        when_imported("jax", self.jax.on_import)
        for module in (random_numbers.NUMPY, random_numbers.TORCH):
            when_imported(module, functools.partial(self._seed, module))

    def _seed(self, module: str) -> None:
        for task in self.running[-1:]:
            random_numbers.seed_globals(
                (each for each in task.globals if each.module == module), task.position
            )


process = _Process()
_MOST_PAST_EPOCHS = 32
_is_split_key = operator.methodcaller("startswith", live.SPLIT_KEY)


def _has_old_traces() -> bool:
    """Whether so many are out of use that it is worth waiting for the worker to be idle, to free them."""
    lookups = sys.modules.get("safeexec._jax.compat.lookups")
    return hasattr(lookups, "past_epochs") and lookups.past_epochs() > _MOST_PAST_EPOCHS  # type: ignore[union-attr]


def wanted_blobs(request: messages.Request) -> list[bytes]:
    """The keys of the blobs that this worker needs besides `request.keys`. `Call.spare_blob` makes them."""
    if not request.state[-1]:
        return []
    files = map(mapped_files.Described._make, request.state[-1].values())
    return [each.spare for each in files if mapped_files.needs_spare(each)]


class StateInForce:
    """`enter` and `leave` go around the request, `put_in_force` starts it, and `before_call` each call.

    In the driver's own process most of the state is in force already.
    """

    position = 0  # of the present call in its `map`
    has_split_keys = False
    #: Whether each call needs `before_call`.
    prepares_calls = False
    globals: Sequence[Stream] = ()  # the streams of global generators
    _streams: Mapping[bytes, Stream] = {}
    _jax: jax_settings.Wanted | None = None
    _snapshot: Snapshot | None = None
    _hooks: hooks.Entries = ()
    _has_users_hooks = _resets_hooks = _is_exposed = False
    _stack: contextlib.ExitStack | None = None  # what must be undone
    _own_generators: OwnGenerators | None = None
    _supplying: contextvars.Token[Any] | None = None

    def __init__(self, request: messages.Request, entries: Mapping[bytes, Entry], *, is_worker: bool) -> None:
        self._request, self._entries, self._is_worker = request, entries, is_worker
        self._header = header = tuple.__new__(Header, request.state)
        self._surroundings: Surroundings = entries[header.surroundings].value()
        self._objects: dict[bytes, Any] = {}  # the live ones that have been supplied
        self.variables = TaskVariables(
            process.variables,
            (header.manifest, entries[header.manifest]) if header.manifest else None,
            header.versions,
            functools.partial(_versions, request.driver, header, entries),
            has_modules=is_worker,
            is_initializer=request.initializer,
        )
        self.traces = TraceGuard(self.variables, entries)
        usage = self.variables.usage
        if header.jax:
            self._jax = entries[header.jax].value()
        if header.hooks:
            self._hooks = entries[header.hooks].value()
            self._has_users_hooks = None in map(operator.itemgetter(0), self._hooks)
            self._resets_hooks = is_worker and bool(usage.assigned or usage.changed or usage.is_dynamic)
        if header.streams:
            self._streams = {key: tuple.__new__(Stream, each) for key, each in header.streams.items()}
            self.globals = [each for each in self._streams.values() if each.module and is_worker]
            self.has_split_keys = any(map(_is_split_key, self._streams))
        if header.numbers and is_worker:
            self._own_generators = OwnGenerators(header.numbers, self.variables, self._objects, self._seed)
        #: Whether a call may leave something behind that only leaving and entering again undoes.
        self.serves_one_call = self._has_users_hooks or usage.configures

    def reducers(self) -> dict[Any, Any]:
        """Those that the driver registered."""
        key = self._header.reducers
        return registered_reducers.unpack(self._entries[key].data) if key else {}

    def enter(self) -> None:
        if self._is_worker:
            with process.lock:
                while process.running and any(map(self._conflicts_with, process.running)):
                    process.waiting += 1
                    process.changed.wait()
                process.running.append(self)
                if len(process.running) == 1 and _has_old_traces():
                    self.variables.forget_traces()
            is_child = environment.is_child_of(self._surroundings.driver)
            process.jax.enter(self._request, self._jax and self._jax[1], is_child=is_child)
        elif jax_presence.imported():
            from safeexec._jax import monitor

            monitor.install()

    def _conflicts_with(self, other: "StateInForce") -> bool:
        """Whether the two need different values of something that the whole process shares."""
        mine, theirs = self._surroundings, other._surroundings
        if (mine.directory, mine.environment, self._header.hooks) != (
            theirs.directory,
            theirs.environment,
            other._header.hooks,
        ):
            return True
        if self.variables.usage.clears_traces or other.variables.usage.clears_traces or _has_old_traces():
            return True  # JAX's caches cannot be cleared while another thread looks into them.
        if self._header.classes and other._header.classes:
            needs = [script_classes.Needs._make(each._header.classes) for each in (self, other)]
            if needs[0].conflicts_with(needs[1]) or needs[1].conflicts_with(needs[0]):
                return True
        if self.globals and other.globals and any(each.data for each in (*self.globals, *other.globals)):
            return True  # One draws from a global generator by name, and the other may.
        if any(each._own_generators and not each._own_generators.is_idle() for each in (self, other)):
            return True
        if self._header.jax != other._header.jax and (
            self.variables.shares_fills_from_jax(other.variables)
            or other.variables.shares_fills_from_jax(self.variables)
        ):
            return True  # A fill holds for one set of JAX's settings.
        may_write_any = any(
            each._header.writes_memory or (each._header.holds_variables and each.variables.may_write())
            for each in (self, other)
        )
        return self._has_users_hooks or self.variables.conflicts_with(other.variables, may_write_any)

    def leave(self) -> None:
        try:
            self.put_aside()
            for key, described in self._header.files.items():
                if key in self._objects:
                    mapped_files.close(mapped_files.Described._make(described), self._objects[key])
            if self._request.initializer:
                task_settings.keep()
                random_numbers.keep_as_initialized()
                process.surroundings.keep_as_initialized()
        finally:
            if self._is_worker:
                with process.lock:
                    process.running.remove(self)
                    if process.waiting:
                        process.waiting = 0
                        process.changed.notify_all()
                process.jax.leave()

    def _undoing(self) -> contextlib.ExitStack:
        """Made only when needed, since most tasks have nothing to undo."""
        if self._stack is None:
            self._stack = contextlib.ExitStack()
        return self._stack

    def put_in_force(self) -> bool:
        """True if functions or classes of the user's were replaced."""
        header = self._header
        self.check()
        if self._jax:
            self._snapshot = jax_settings.snapshot(self._jax[2])
        if header.streams or header.context or header.files:
            self._supplying = live.supplier.set(self._supply)
        with process.lock:
            if self._is_worker:
                if task_settings.changed:
                    task_settings.undo()
                process.surroundings.adopt(self._surroundings)
                if header.initializer and header.initializer != process.initializer:
                    process.initializer = header.initializer
                    random_numbers.keep_as_initialized()
                    initializers.adopt(*self._entries[header.initializer].value())
            replaced = bool(header.manifest or own.fills) and self._enter_variables()
        if self._hooks:
            wanted = self._hooks if self._is_worker else [each for each in self._hooks if each[0] is None]
            process.hooks.apply(wanted, self._undoing, is_alone=len(process.running) == 1)
        if errors := self._surroundings.numpy_errors:
            handler = self._surroundings.numpy_handler
            self._undoing().enter_context(
                errstate(errors | {"call": handler and pickled_values.load(handler)})
            )
        self.apply_jax_settings()
        self._is_exposed = bool(header.manifest or header.files) and bool(
            header.files or self.has_split_keys or self.variables.is_exposed()
        )
        self.prepares_calls = bool(self._is_exposed or header.streams or header.context or header.numbers)
        return replaced

    def put_aside(self) -> None:
        """Undo `put_in_force`."""
        stack, supplying, self._stack, self._supplying = self._stack, self._supplying, None, None
        try:
            if self._own_generators:
                self._own_generators.close()
            if stack is not None:
                stack.close()
        finally:
            if supplying is not None:
                live.supplier.reset(supplying)

    def _enter_variables(self) -> bool:
        if self.has_split_keys:
            self.variables.reload_split_keys()
        replaced = self.variables.enter(is_alone=len(process.running) == 1, settings=self._jax_settings)
        if replaced:
            process.hooks.forget()
        if self._supplying:
            self._objects.update(self.variables.held())
        return replaced

    def is_untouched(self) -> bool:
        """Whether the next call of a `map` can start from what the last one has left."""
        needs_more = self.serves_one_call or self.has_split_keys or self._resets_hooks
        is_kept = not (needs_more or task_settings.changed) and self.variables.is_untouched()
        return is_kept and self.traces.is_untouched()

    def move_to(self, position: int) -> None:
        """Comes before anything is loaded for the call at `position`."""
        self.position = position
        if self.has_split_keys:
            for key in list(filter(_is_split_key, self._objects)):
                del self._objects[key]

    def between_calls(self) -> None:
        """Undo what `after_call` of the variables has not."""
        task_settings.undo()
        if self._own_generators:
            self._own_generators.close()
        if self._resets_hooks:
            process.hooks.apply_again()
        if self.has_split_keys or self.variables.needs_entering():
            with process.lock:
                self._enter_variables()
        self._is_exposed = self._is_exposed or self.variables.is_exposed()
        self.prepares_calls = self.prepares_calls or self._is_exposed

    def _seed(self) -> None:
        random_numbers.seed_globals(self.globals, self.position)

    def before_call(self, call: Any, identity: Callable[[], Hashable] | None) -> Any:
        """Seed the generators and drop what the call would make stale. Gives the function to call.

        This runs after the call is loaded, since an import during the load may seed a generator.

        Args:
            call: The function, its arguments and its keyword arguments.
            identity: Gives what is equal for equal calls.
        """
        own_generators = self._own_generators
        if self._streams:
            for key, obj in self._objects.items():
                if key.startswith(live.GENERATOR) and key in self._streams and not self._streams[key].module:
                    random_numbers.position_at(obj, self._streams[key], self.position)
            # Other threads share the global generators, and reseeding would disturb a task that seeded one.
            if (
                len(process.running) == 1
                or self.variables.has_imported
                or any(each.data for each in self.globals)
            ):
                self._seed()
        if self._is_exposed and not self.variables.is_idle:
            with process.lock:
                # What a call does with random numbers or a context is not known from an equal one.
                is_repeatable = not (self._header.context or any(e.data for e in self._streams.values()))
                is_repeatable = is_repeatable and (own_generators is None or own_generators.draws_nothing())
                keys = [obj for key, obj in self._objects.items() if _is_split_key(key)]
                self.variables.before_call(identity if is_repeatable else None, keys)
        self.traces.open()
        if own_generators:
            with process.lock:
                own_generators.before_call(self.position, call)
        if not self._header.context:
            return call[0]
        described = {
            key: context_variables.Described._make(each) for key, each in self._header.context.items()
        }
        return functools.partial(context_variables.runner(described), call[0])

    def _supply(self, key: bytes) -> Any:
        if key not in self._objects:
            if key.startswith(live.VARIABLE):
                made = context_variables.counterpart(
                    key, context_variables.Described._make(self._header.context[key])
                )
            elif key.startswith(live.FILE):
                described = mapped_files.Described._make(self._header.files[key])
                spare = self._entries.get(described.spare)
                made = mapped_files.open_array(described, spare.data if spare else None)
            else:
                made = random_numbers.make(key, self._streams[key], self.position)
            self._objects[key] = made
        return self._objects[key]

    def _jax_settings(self) -> contextlib.AbstractContextManager[None]:
        if self._is_worker:
            return process.jax.applied(self._snapshot)
        return jax_settings.on_this_thread(self._snapshot, pinned=True)

    def apply_jax_settings(self) -> None:
        """Needed again after an import, which may have been JAX's or may have changed them."""
        if (block := self._jax_settings()) is not jax_settings.AS_THEY_ARE:
            self._undoing().enter_context(block)

    def check(self) -> None:
        """Raise or warn if a mapped file was rewritten, or if this worker's JAX is not the driver's."""
        for described in self._header.files.values():
            mapped_files.check(mapped_files.Described._make(described))
        if self._jax and self._is_worker and self._jax is not process.jax.accepted:
            process.jax.check(self._jax)


def _versions(
    driver: bytes, header: Header, entries: Mapping[bytes, Entry], usage: VariableUse
) -> dict[Any, Any]:
    """Of the state besides variables that a task can read, and so may fill a variable from."""
    around, hooked = (
        entries[header.surroundings].value(),
        entries[header.hooks].value() if header.hooks else (),
    )
    found: dict[Any, Any] = {("driver", ""): driver, ("directory", ""): around.directory}
    found[JAX_SETTINGS] = header.jax
    found |= {("context", key): described for key, described in header.context.items()}
    files = ((key, mapped_files.Described._make(each).contents) for key, each in header.files.items())
    found |= {(FILE_CONTENTS, key): contents for key, contents in files if contents}
    found["hooks", ""] = tuple(data for library, data in hooked if library is None)
    found |= {("hooks", library): data for library, data in hooked if library == "absl.flags"}
    if usage.reads_environment:
        found["environment", ""] = around.environment
    return found
