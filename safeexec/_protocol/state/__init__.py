"""The driver's state that goes with a task."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from safeexec._protocol import jax_settings
from safeexec._serialize.blobs import Blob
from safeexec._telemetry.recording import Snapshot


class DriverState:
    """What was in force on the submitting thread at one moment."""

    def __init__(self) -> None:
        self._settings = jax_settings.current()

    @property
    def jax_snapshot(self) -> Snapshot | None:
        return self._settings.snapshot if self._settings else None

    def for_call(self, mentions: Mapping[Any, Any]) -> tuple[Any, tuple[Blob, ...]]:
        """The header and the blobs that put this state in force on a worker."""
        settings, reducers = self._settings, jax_settings.shipped_reducers()
        header = settings.header if settings else None, reducers.key if reducers else None
        return header, (settings.blobs if settings else ()) + ((reducers,) if reducers else ())

    def for_result(self) -> contextlib.AbstractContextManager[None]:
        """In force while the driver loads a task's result."""
        return self._settings.applied() if self._settings else contextlib.nullcontext()

    def for_thread(self, fn: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """In force while `fn` runs on a thread of the driver's process."""
        settings = self._settings
        return settings.applied(pinned=not _configures_jax(fn)) if settings else contextlib.nullcontext()


def _configures_jax(fn: Callable[..., Any]) -> bool:
    """Pinned settings would silently override a `jax.config.update` that the task makes itself."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return code is not None and "update" in code.co_names and "config" in code.co_names


def current() -> DriverState:
    return DriverState()
