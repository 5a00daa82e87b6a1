"""Reading the driver's state for a task."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import live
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
from safeexec._state.variables import initializers, script
from safeexec._state.variables.plans import planner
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
    # These are by the key of a live object, and their values are plain tuples.
    streams: Mapping[bytes, Any]
    context: Mapping[bytes, Any]
    files: Mapping[bytes, Any]


class Contents(NamedTuple):
    """What was found in a task while it was pickled."""

    call: object  # the function and its arguments
    mentions: Mapping[Mention, bool]
    live: Mapping[bytes, Any] = {}
    sent: script.Sent | None = None
    serializer: Serializer | None = None


class TaskState(NamedTuple):
    header: tuple[Any, ...]
    blobs: tuple[Blob, ...]
    files: list[tuple[mapped_files.Described, Any]]


class PoolInitializer:
    """What the initializer of a pool that is being wrapped may set."""

    def __init__(self, pool: object) -> None:
        # Its workers may have started with values that are gone by the first task.
        environment.recorder.changes()
        self.blob = initializers.describe(pool)


class DriverState:
    """What was in force on the submitting thread at one moment."""

    def __init__(self) -> None:
        self._settings = jax_settings.recorder.current()
        self._surroundings = surroundings.recorder.blob(surroundings.numpy_errors())
        self._context = contextvars.copy_context()
        self._hooks = hooks.capture()
        self._pickled_hooks: hooks.Pickled | None = None

    @property
    def jax_snapshot(self) -> Snapshot | None:
        return self._settings.snapshot if self._settings else None

    def for_task(
        self, pickle: Callable[[], Contents], initializer: PoolInitializer | None, count: int
    ) -> TaskState:
        """For `count` calls of what `pickle` pickles, or with 0 for an initializer."""
        hooked = self._pickled_hooks = self._pickled_hooks or hooks.pickled(self._hooks)
        for _ in range(2):  # Only now is it known which keys the task splits, and those travel apart.
            found = pickle()
            plan = planner.plan(found.mentions, hooked.values)
            split_keys = random_numbers.split_keys(plan, found.sent, found.call)
            if not split_keys or not random_numbers.mark(split_keys):
                break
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
            files = {
                k: (mapped_files.describe(k, obj), obj) for k, obj in held.items() if k.startswith(live.FILE)
            }
            held = {key: obj for key, obj in held.items() if live.is_stream(key)}
        streams = random_numbers.describe(held, split_keys, plan, found.sent, count)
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
            {key: tuple(each) for key, each in streams.items()} if streams else {},
            context,
            {key: tuple(each) for key, (each, _) in files.items()} if files else {},
        )
        return TaskState(header, tuple(filter(None, parts)), list(files.values()))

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
        return self._settings.applied() if self._settings else contextlib.nullcontext()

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


def current() -> DriverState:
    return DriverState()
