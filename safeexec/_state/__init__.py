"""The driver's state that goes with a task. `_worker/host.py` puts it in force.

The rule: what the driver changed travels, what only the worker set stays, and where neither can be done a
warning says so.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._compat import registries
from safeexec._serialize import advice
from safeexec._serialize.initialized import InitializedGlobals
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.reducers import shipped_reducers
from safeexec._state import jax_settings, modules, registrations, surroundings, threads
from safeexec._telemetry.recording import Snapshot

PoolInitializer = InitializedGlobals
report_lost_updates = advice.review


class Header(NamedTuple):
    """The keys of the blobs that hold the state. It travels as a plain tuple."""

    jax: bytes | None
    surroundings: bytes
    registrations: bytes | None
    modules: bytes | None
    reducers: bytes | None


class DriverState:
    """What was in force on the submitting thread at one moment."""

    def __init__(self) -> None:
        self._settings = jax_settings.recorder.current()
        self._numpy_errors = surroundings.numpy_errors()
        self._surroundings = surroundings.recorder.blob(self._numpy_errors)
        self._defaults = registries.defaults()

    @property
    def jax_snapshot(self) -> Snapshot | None:
        return self._settings.snapshot if self._settings else None

    def for_call(self, mentions: Mapping[Mention, bool]) -> tuple[Any, tuple[Blob, ...]]:
        """The header and the blobs that put this state in force on a worker, for one call."""
        registered = registrations.recorder.current(self._defaults)
        parts = (
            self._settings.blob if self._settings else None,
            self._surroundings,
            registered.blob,
            modules.planner.manifest(mentions, registered.with_code),
            shipped_reducers.blob(),
        )
        return tuple([part and part.key for part in parts]), tuple(filter(None, parts))

    def for_result(self) -> contextlib.AbstractContextManager[None]:
        """In force while the driver loads a task's result."""
        return self._settings.applied() if self._settings else contextlib.nullcontext()

    @contextlib.contextmanager
    def for_thread(self, fn: Callable[..., Any], *arguments: Any) -> Iterator[None]:
        """In force while `fn` runs on a thread of the driver's process, which shares the rest."""
        with contextlib.ExitStack() as stack:
            if self._settings:
                stack.enter_context(threads.jax_settings(self._settings, [fn, *arguments]))
            if self._numpy_errors:
                stack.enter_context(surroundings.errstate(self._numpy_errors))
            if self._defaults:
                stack.enter_context(registries.on_this_thread(self._defaults))
            yield


def current() -> DriverState:
    return DriverState()
