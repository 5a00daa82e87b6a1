"""What goes with every task besides the call: the driver's JAX settings and its registered reducers."""

import contextlib
import functools
import pickle
import sys
from typing import Any

from safeexec._compat import jax_presence
from safeexec._errors import SendError
from safeexec._serialize import blobs, reducers, stored
from safeexec._serialize.blobs import Blob
from safeexec._serialize.pickler import Purpose
from safeexec._serialize.serializer import Serializer


class Settings:
    """JAX's settings at one moment. Equal settings are usually one object."""

    def __init__(self) -> None:
        from safeexec._jax import config

        self._values = config.raw_values()
        self._config = config
        self.snapshot = config.snapshot()

    @functools.cached_property
    def blobs(self) -> tuple[Blob]:
        _, data = Serializer(Purpose.RESULT).pickle(self.snapshot)
        return (Blob(blobs.digest(data), data),)

    @functools.cached_property
    def header(self) -> tuple[str, int, bytes]:
        return sys.modules["jax"].__version__, self._config.device_count(self.snapshot), self.blobs[0].key

    def in_force(self) -> bool:
        return self._config.raw_values() == self._values

    def applied(self, *, pinned: bool = False) -> contextlib.AbstractContextManager[None]:
        if not pinned and self.in_force():
            return contextlib.nullcontext()
        return self._config.applied(self.snapshot, pinned=pinned)


_latest: Settings | None = None


def current() -> Settings | None:
    """The settings in force on this thread, or None if JAX is not in use."""
    global _latest
    settings = _latest
    if settings is None or not settings.in_force():
        settings = _latest = Settings() if jax_presence.imported() else None
    return settings


def shipped_reducers() -> Blob | None:
    """The registered reducers, for workers to use on results."""
    return _pack_reducers(tuple(reducers.registered.items())) if reducers.registered else None


@functools.lru_cache(1)
def _pack_reducers(registered: tuple[tuple[type, Any], ...]) -> Blob:
    packed = {}
    for cls, reducer in registered:
        with contextlib.suppress(SendError):  # It still serves on the way out.
            packed[cls.__module__, cls.__qualname__] = stored.dumps(reducer)
    data = pickle.dumps(packed)
    return Blob(blobs.digest(data), data)
