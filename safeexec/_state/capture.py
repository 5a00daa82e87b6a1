"""Reading the driver's state for a task."""

import contextlib
import contextvars
import copy
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from safeexec._compat import jax_presence
from safeexec._compat.pool_initializers import of_pool
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import live, objects
from safeexec._state import (
    context_variables,
    environment,
    hooks,
    jax_on_threads,
    jax_settings,
    mapped_files,
    random_numbers,
    registered_reducers,
    surroundings,
    variables,
)
from safeexec._state.random_numbers import split_keys
from safeexec._state.random_numbers.numbering import Calls
from safeexec._state.traces import twins
from safeexec._state.variables import initializers, script_classes, shared_memory
from safeexec._state.variables.invocation import Contents
from safeexec._state.variables.plans import planner
from safeexec._system.forks import PerProcess
from safeexec._telemetry.recording import Snapshot


class Header(NamedTuple):
    """The state of one task. It travels as a plain tuple, and the first six fields are keys of blobs."""

    jax: bytes | None
    surroundings: bytes
    hooks: bytes | None
    manifest: bytes | None
    reducers: bytes | None
    initializer: bytes | None  # that of a wrapped pool
    versions: Any  # see `variables.Captured`
    holds_variables: bool  # whether its function or arguments hold an object of a module's variable
    writes_memory: bool  # whether that is an array or a view of one, and may be written to
    classes: Any  # see `script_classes.Needs`
    numbers: Any  # see `setups.Numbers`
    # These are by the key of a live object, and their values are plain tuples.
    streams: Mapping[bytes, Any]
    context: Mapping[bytes, Any]
    files: Mapping[bytes, Any]


class TaskState(NamedTuple):
    header: tuple[Any, ...]
    blobs: tuple[Blob, ...]
    files: list[tuple[mapped_files.Described, Any]]


class PoolInitializer:
    """What the initializer of an executor's workers may set.

    Args:
        pool: One that is being wrapped has run its initializer, or will, unseen by safeexec.
        sent: The initializer and its arguments, if safeexec sends them itself.
    """

    def __init__(self, pool: object, sent: tuple[Callable[..., object], Any] | None) -> None:
        environment.recorder.changes()  # Its workers may have started with values that are gone by a task.
        self.blob: Blob | None = None
        self.generators = random_numbers.Initialized()
        functions = [sent[0]] if sent else of_pool(pool)
        if found := functions and initializers.read(functions):
            self.blob = None if sent else initializers.describe(*found)
            self.generators.read(functions, *found)


class DriverState:
    """What was in force on the submitting thread at one moment."""

    def __init__(self, context: contextvars.Context, hooked: hooks.Captured, earlier: Self | None) -> None:
        self._stamp = list(map(copy.copy, surroundings.stamp()))
        self._context, self._hooks = context, hooked
        self._settings: jax_settings.Settings | None = earlier._settings if earlier else None
        if jax_presence.imported():
            self._settings = self._settings.renewed() if self._settings else jax_settings.Settings()
        self._in_context = [*context, *context.values()]
        self._surroundings = surroundings.recorder.blob()
        self._pickled_hooks: hooks.Pickled | None = None
        self._is_reusable = hooks.are_comparable(hooked)

    def _is_current(self, context: contextvars.Context, hooked: hooks.Captured) -> bool:
        in_context = [*context, *context.values()]
        return (
            self._is_reusable
            and hooks.are_equal(hooked, self._hooks)
            and len(in_context) == len(self._in_context)
            and all(map(operator.is_, in_context, self._in_context))
            and surroundings.stamp() == self._stamp
            and (self._settings.is_current() if self._settings else "jax" not in sys.modules)
        )

    @property
    def jax_snapshot(self) -> Snapshot | None:
        return self._settings.snapshot if self._settings else None

    def for_task(
        self,
        pickle: Callable[[Sequence[Alias]], Contents],
        initializer: PoolInitializer | None,
        count: int,
        mapped: Sequence[Iterable[Any]],
    ) -> TaskState:
        """For `count` calls of what `pickle` pickles, or with 0 for an initializer.

        Args:
            mapped: The further arguments of a `map`.
        """
        hooked = self._pickled_hooks = self._pickled_hooks or hooks.pickled(self._hooks)
        found = pickle(())
        plan = planner.plan(found.mentions, hooked.values)
        if mapped:
            shared_memory.check_map(plan, found, mapped)
        split = split_keys.find(plan, found.sent, found.call)
        if split and split_keys.mark(split):  # Those travel apart, which is known only now.
            found = pickle(())
            plan = planner.plan(found.mentions, hooked.values)
            split = split_keys.find(plan, found.sent, found.call)
        held_too = shared_memory.held_too(plan, found.memo) if plan.aliases and found.memo else ()
        writes_memory = False
        if held_too:
            rooms = shared_memory.rooms(plan, held_too, found.memo)  # Loading a view writes to its room.
            writes_memory = bool(rooms) or shared_memory.may_write_in_place(plan, held_too)
            if planner.make_room(rooms):
                plan = planner.plan(found.mentions, hooked.values)
            found = pickle([plan.aliases[each] for each in held_too])
        if found.end_with and (note := twins.note(found.jits(), found.memo, plan.aliases)):
            found.end_with(note)
        needs = script_classes.capture(plan, found)
        brings_nothing = count and not (found.sent or found.live or split or held_too or needs)
        given, known = (self, initializer, objects.registered.version), plan.notes.get("state")
        if brings_nothing and known and known[0] == given:
            return known[1]  # type: ignore[no-any-return]
        context: dict[bytes, Any] = {}
        files: dict[bytes, tuple[mapped_files.Described, Any]] = {}
        held = {**found.live, **plan.live}
        for value in hooked.values:
            held |= value.live
        if held:
            context, mentions = self._describe_context(held, found.mentions)
            if len(mentions) > len(found.mentions):
                plan = planner.plan(mentions, hooked.values)
                held |= plan.live
            may_fill = bool(plan.usage.made_from or plan.usage.cached)
            files = {
                key: (mapped_files.describe(key, obj, may_last=may_fill or key in plan.traced_files), obj)
                for key, obj in held.items()
                if key.startswith(live.FILE)
            }
            held = {key: obj for key, obj in held.items() if live.is_stream(key)}
        initialized = initializer.generators if initializer else None
        streams, numbers = random_numbers.describe(
            held, split, plan, found.sent, Calls(found.call, count, mapped), initialized
        )
        versions = None
        if found.sent or plan.empty:
            versions = variables.capture(
                plan, found.sent, (found.serializer or Serializer(Purpose.TASK)).digest
            )
        parts = (
            self._settings.blob if self._settings else None,
            self._surroundings,
            hooked.blob,
            plan.blob,
            registered_reducers.blob(),
            initializer.blob if initializer else None,
        )
        header = (
            *[part and part.key for part in parts],
            versions,
            bool(held_too),
            writes_memory,
            needs,
            numbers,
            {key: tuple(each) for key, each in streams.items()} if streams else {},
            context,
            {key: tuple(each) for key, (each, _) in files.items()} if files else {},
        )
        state = TaskState(header, tuple(filter(None, parts)), list(files.values()))
        if brings_nothing and not (plan.empty or streams or numbers or context or files):
            plan.notes["state"] = given, state
        return state

    def _describe_context(
        self, held: dict[bytes, Any], mentions: Mapping[Mention, bool]
    ) -> tuple[dict[bytes, Any], Mapping[Mention, bool]]:
        """The context variables among `held`. What their values hold joins that and the mentions."""
        context = {}
        for key in [key for key in held if key.startswith(live.VARIABLE)]:
            described, inside = context_variables.describe(held[key], self._context)
            context[key] = tuple(described)
            for value in inside:
                held |= value.live
                mentions = {**dict.fromkeys(value.mentions, False), **mentions}
        return context, mentions

    def for_result(self) -> contextlib.AbstractContextManager[None]:
        """In force while the driver loads a task's result."""
        return self._settings.applied() if self._settings else jax_settings.AS_THEY_ARE

    @contextlib.contextmanager
    def for_thread(self, fn: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        """In force while `fn` runs on a thread of the driver's process, which shares the rest."""
        with contextlib.ExitStack() as stack:
            if self._settings:
                stack.enter_context(jax_on_threads.jax_settings(self._settings, [fn, *arguments]))
            for variable, value in self._context.items():  # NumPy's `errstate` is one of them.
                stack.callback(variable.reset, variable.set(value))
            hooks.apply_on_this_thread(self._hooks, stack)
            yield


class _Latest(PerProcess):
    def renew(self) -> None:
        self.state: DriverState | None = None


_latest = _Latest()


def current() -> DriverState:
    """The same object for as long as nothing changes."""
    state, context, hooked = _latest.state, contextvars.copy_context(), hooks.capture()
    if state is None or not state._is_current(context, hooked):
        state = _latest.state = DriverState(context, hooked, state)
    return state
