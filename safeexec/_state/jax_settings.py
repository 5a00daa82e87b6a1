"""The driver's JAX settings, and its choice of devices."""

import contextlib
import functools
import os
import pickle
import re
import sys
from typing import Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer

PLATFORMS_VARIABLE = "JAX_PLATFORMS"


class Devices(NamedTuple):
    """Each is None where the driver has made no choice."""

    platforms: str | None
    cpu_count: int | None
    platforms_variable: str | None  # as the driver's environment has it


class Settings:
    """JAX's settings at one moment. Equal settings are usually one object."""

    def __init__(self) -> None:
        from safeexec._jax import config

        self._config = config
        self._values = config.raw_values()
        self.chosen_devices = self._read_devices()
        self.snapshot = config.snapshot()

    def _read_devices(self) -> tuple[Any, ...]:
        return *self._config.chosen_devices(), os.environ.get("XLA_FLAGS", "")

    @functools.cached_property
    def blob(self) -> Blob:
        """Holds JAX's version, the `Devices`, and the snapshot pickled apart, since that may need devices."""
        platforms, count, flags = self.chosen_devices
        forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
        count = count or (int(forced[-1]) if forced else None)
        devices = Devices(platforms, count, os.environ.get(PLATFORMS_VARIABLE))
        _, snapshot = Serializer(Purpose.RESULT).pickle(self.snapshot)
        data = pickle.dumps((sys.modules["jax"].__version__, devices, snapshot), 5)
        return Blob(blobs.digest(data), data)

    def in_force(self) -> bool:
        return self._config.raw_values() == self._values

    def is_current(self) -> bool:
        return self.in_force() and self._read_devices() == self.chosen_devices

    def applied(self, *, pinned: bool = False) -> contextlib.AbstractContextManager[None]:
        if not pinned and self.in_force():
            return contextlib.nullcontext()
        return self._config.applied(self.snapshot, pinned=pinned)


class Recorder:
    def __init__(self) -> None:
        self._latest: Settings | None = None

    def current(self) -> Settings | None:
        """The settings in force on this thread, or None if JAX is not in use."""
        settings = self._latest
        if settings is None or not settings.is_current():
            settings = self._latest = Settings() if jax_presence.imported() else None
        return settings


recorder = Recorder()
