"""JAX's settings and the choice of devices: read on the driver, and put in force on a worker or a thread."""

import contextlib
import functools
import importlib
import os
import pickle
import re
import sys
import threading
import warnings
from typing import Any, NamedTuple

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecWarning, VersionError
from safeexec._protocol import messages
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._state import pickled_values
from safeexec._system import this_process
from safeexec._telemetry.recording import Snapshot

PLATFORMS_VARIABLE = "JAX_PLATFORMS"
AS_THEY_ARE = contextlib.nullcontext()


class Devices(NamedTuple):
    """Each is None where the driver has made no choice."""

    platforms: str | None
    cpu_count: int | None
    platforms_variable: str | None  # as the driver's environment has it


#: What travels: JAX's version, the devices, and the snapshot, pickled apart since loading it may need them.
Wanted = tuple[str, Devices, bytes]


# On the driver


class Settings:
    """JAX's settings at one moment. Equal settings are usually one object."""

    def __init__(self) -> None:
        from safeexec._jax import config

        self._config = config
        self._values: list[Any] = config.raw_values()
        self._chosen_devices, self._flags = config.chosen_devices(), os.environ.get("XLA_FLAGS", "")
        self.snapshot = config.snapshot()

    @functools.cached_property
    def blob(self) -> Blob:
        """Holds a `Wanted`."""
        platforms, count = self._chosen_devices
        forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", self._flags)
        count = count or (int(forced[-1]) if forced else None)
        devices = Devices(platforms, count, os.environ.get(PLATFORMS_VARIABLE))
        _, snapshot = Serializer(Purpose.RESULT).pickle(self.snapshot)
        data = pickle.dumps((sys.modules["jax"].__version__, devices, snapshot), 5)
        return Blob(blobs.digest(data), data)

    def is_current(self) -> bool:
        config = self._config
        return bool(config.raw_values() == self._values and config.chosen_devices() == self._chosen_devices)

    def applied(self, *, pinned: bool = False) -> contextlib.AbstractContextManager[None]:
        if not pinned and self._config.raw_values() == self._values:
            return AS_THEY_ARE
        return self._config.applied(self.snapshot, pinned=pinned)

    def renewed(self) -> "Settings":
        """These, unless something has changed."""
        return self if self.is_current() and os.environ.get("XLA_FLAGS", "") == self._flags else Settings()


# On a worker


@functools.lru_cache(64)
def snapshot(data: bytes) -> Snapshot:
    """The same object each time."""
    return pickled_values.load(data)  # type: ignore[no-any-return]


class JaxSettings:
    """The settings of a worker's process.

    A task that runs alone sets them for the whole process. Then the threads that it starts see them, and JAX
    need not be imported before the task does so. Tasks that overlap with it get theirs on their own threads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_ready = False  # whether JAX is imported
        #: Whether others may run code here too, and so must get the settings back after each task.
        self.is_shared = True
        #: The driver's version and devices, once there is nothing more to check about them.
        self.accepted: object = None
        self._chosen: tuple[Devices, bool] | None = None
        self._tasks = 0
        self._request: messages.Request | None = None
        self._devices: tuple[Devices, bool] | None = None
        self._checked: set[Devices] = set()
        self._adopted: Snapshot | None = None
        self._original: tuple[list[Any], Snapshot] | None = None
        self._matching: tuple[Snapshot, list[Any]] | None = None

    def on_import(self) -> None:
        from safeexec._jax import compat, config, monitor
        from safeexec._jax.shared_cache import shared_cache

        # Each of these changes the cache key of every trace, so doing it later would cause retracing.
        importlib.import_module("jax.extend")
        compat.lookups.context()
        monitor.install()
        with self._lock:
            self._config, self._shared_cache = config, shared_cache
            self._is_ready = True
            if self._request is not None:
                self._configure(self._request)
                self._adopt()

    def enter(self, request: messages.Request, devices: Devices | None, *, is_child: bool) -> None:
        """`is_child` says that the driver started this worker."""
        with self._lock:
            self._tasks += 1
            self._request, self._devices = request, devices and (devices, is_child)
            if self._is_ready and self._tasks == 1:
                self._configure(request)

    def leave(self) -> None:
        with self._lock:
            self._tasks -= 1
            if self._tasks == 0:
                self._request = self._adopted = None
                original, self._original = self._original, None
                if original is not None and self._config.raw_values() != original[0]:
                    self._config.adopt(original[1])

    def _configure(self, request: messages.Request) -> None:
        self._shared_cache.point_at(request.scratch, request.disk_cache, request.jax_cache)
        if self._devices and self._devices != self._chosen and not jax_presence.started():
            devices, is_child = self._chosen = self._devices
            # A cluster's workers are often meant to have the accelerators that its driver lacks.
            platforms = devices.platforms if is_child and not _has_own_platforms(devices) else None
            self._config.choose_devices(platforms, devices.cpu_count)

    def check(self, wanted: Wanted) -> None:
        """Raise if JAX has another version here, and warn once if it has started with other devices."""
        if not self._is_ready:
            return
        version, devices, _ = wanted
        check_version(version)
        if not (devices.platforms or devices.cpu_count) or devices in self._checked:
            self.accepted = wanted
        elif jax_presence.started():
            self._checked.add(devices)
            self._warn_of_other(devices)

    def _warn_of_other(self, devices: Devices) -> None:
        jax, problems = sys.modules["jax"], []
        if devices.platforms and not _has_own_platforms(devices):
            wanted, found = devices.platforms.split(",")[0], jax.default_backend()
            if _GPU.get(wanted, wanted) != _GPU.get(found, found):
                problems.append((f"the platform {wanted!r}", repr(found), PLATFORMS_VARIABLE))
        with contextlib.suppress(RuntimeError):  # It has no CPU platform.
            if devices.cpu_count and devices.cpu_count != (count := jax.local_device_count("cpu")):
                problems.append((f"{devices.cpu_count} CPU devices", str(count), "JAX_NUM_CPU_DEVICES"))
        for wanted, found, variable in problems:
            warnings.warn(
                f"The driver chose {wanted} for JAX, but a worker has {found}, which cannot change once "
                f"JAX has started. Choose before the first task, or set {variable} for the workers.",
                SafeExecWarning,
                stacklevel=1,
            )

    def _adopt(self) -> None:
        if self._adopted is None:
            return  # A driver without JAX has no settings, so those that a task's modules make must last.
        config = self._config
        raw = config.raw_values()
        if self._original is None and self.is_shared:
            last = self._matching
            self._original = raw, last[0] if last and last[1] == raw else config.snapshot()
        if self._matching is None or self._matching[0] is not self._adopted or self._matching[1] != raw:
            config.adopt(self._adopted)
            if config.snapshot() == self._adopted:
                self._matching = self._adopted, config.raw_values()

    def applied(self, wanted: Snapshot | None) -> contextlib.AbstractContextManager[None]:
        with self._lock:
            alone = self._tasks == 1
            if alone:
                self._adopted = wanted
                if self._is_ready:
                    self._adopt()
            if wanted is None or (wanted is self._adopted and not self._is_ready):
                return AS_THEY_ARE
            if alone and self._is_ready and self._matching is not None and self._matching[0] is wanted:
                return AS_THEY_ARE
        return on_this_thread(wanted, pinned=not alone)


_GPU = {"cuda": "gpu", "rocm": "gpu"}


def _has_own_platforms(devices: Devices) -> bool:
    return os.environ.get(PLATFORMS_VARIABLE) not in (None, devices.platforms_variable, devices.platforms)


def on_this_thread(wanted: Snapshot | None, *, pinned: bool) -> contextlib.AbstractContextManager[None]:
    if wanted is None:
        return AS_THEY_ARE
    from safeexec._jax import config

    return config.applied(wanted, pinned=pinned)


def check_version(driver: str) -> None:
    worker = sys.modules["jax"].__version__
    if driver != worker and driver.split(".")[:2] != worker.split(".")[:2]:
        raise VersionError(
            f"The driver has JAX {driver} but worker {this_process.name()} has JAX {worker}, and "
            f"their defaults and formats differ. Install jax=={driver} on the workers."
        )
