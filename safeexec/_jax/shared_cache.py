"""Compiling each computation once among the workers of a host, and not again in a later run.

JAX's persistent cache is pointed at the scratch folder, where a lock for each entry lets one worker compile
while the others wait. Entries are copied between there and the disk cache, which checks and bounds them.
"""

import contextlib
import fcntl
import itertools
import os
import threading
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from safeexec._errors import InputError
from safeexec._jax import compat
from safeexec._system import disk_cache
from safeexec._system.disk_cache import DiskCache
from safeexec._system.files import write_atomically
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.scratch_folder import scratch
from safeexec._system.this_process import cpu_signature

_FOLDER = "jax_compilation_cache_dir"
_THRESHOLD, _DEFAULT_THRESHOLD = "jax_persistent_cache_min_compile_time_secs", 1.0
_XLA_CACHES = "jax_persistent_cache_enable_xla_caches"
_MAX_BYTES = 2**28
_LOOKUPS_BETWEEN_TRIMS = 256


class _Claim(NamedTuple):
    descriptor: int
    entry: Path | None  # JAX's file, unless it is in the user's own folder
    disk: DiskCache | None
    disk_key: str


class _Thread(threading.local):
    claim: _Claim | None = None


class _SharedCache(PerProcess):
    def __init__(self) -> None:
        self._wanted: tuple[Any, ...] = ()
        self._replaced: dict[str, Any] = {}  # the worker's own values of the options set here
        self._jax_folder: str | None = None  # what JAX's option was set to here
        self._folder: Path | None = None
        self._disk: DiskCache | None = None
        self._lookups = itertools.count(1)
        super().__init__()

    def renew(self) -> None:
        self._thread = _Thread()
        self._lock = Lock()
        self._own_scratch: str | None = None

    def point_at(self, folder: str | None, disk: tuple[str, int] | None, users_folder: str | None) -> None:
        """Use the driver's scratch `folder`, its `disk` cache, and the user's own JAX cache."""
        if (folder, disk, users_folder) == self._wanted:
            return
        with self._lock:
            self._wanted = folder, disk, users_folder
            if (chosen := getattr(jax.config, _FOLDER)) != self._jax_folder:
                self._replaced[_FOLDER] = chosen
            for option, value in self._replaced.items():
                jax.config.update(option, value)
            self._replaced = {}
            self._locate(folder, disk)
            if users_folder := getattr(jax.config, _FOLDER) or users_folder:
                self._set(_FOLDER, users_folder)
            elif self._folder is not None:
                self._set(_FOLDER, str(self._folder))
                self._set(_XLA_CACHES, "none")  # They would put the folder's name into every key.
            self._jax_folder = getattr(jax.config, _FOLDER)
            if self._jax_folder and (
                not users_folder or getattr(jax.config, _THRESHOLD) == _DEFAULT_THRESHOLD
            ):
                self._set(_THRESHOLD, 0.0)
            compilation_cache.reset_cache()

    def _set(self, option: str, value: object) -> None:
        self._replaced[option] = getattr(jax.config, option)
        jax.config.update(option, value)

    def _locate(self, folder: str | None, disk: tuple[str, int] | None) -> None:
        self._folder, self._disk = None, disk and DiskCache(Path(disk[0]), disk[1])
        with contextlib.suppress(OSError, InputError):
            if disk and not (folder and os.path.isdir(folder)):  # This is another host, with its own paths.
                self._disk = DiskCache.from_environment()
                folder = self._own_scratch = self._own_scratch or scratch.acquire()
            if folder:
                # JAX's keys cover the jaxlib version and the device kind, but not the CPU's features.
                Path(folder, cpu_signature()).mkdir(exist_ok=True)
                self._folder = Path(folder, cpu_signature())

    def claim(self, key: str | None) -> None:
        """Lock this computation's entry, waiting if another worker is compiling it. `release` unlocks it."""
        folder, disk = self._folder, self._disk
        if folder is None or key is None or self._thread.claim is not None:
            return
        # A full disk only costs a compile, so JAX's warning about it should not reach the user.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        entry = folder / f"{key}-cache" if getattr(jax.config, _FOLDER) == str(folder) else None
        disk_key = f"{key[-64:]}-{cpu_signature()}"
        with contextlib.suppress(OSError):
            descriptor = os.open(folder / f"{key[-64:]}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            self._thread.claim = _Claim(descriptor, entry, disk, disk_key)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if entry is not None:
                # The user may send what they compile ahead of time, which fails if it came from a cache.
                wants_machine_code = compat.compiling_ahead_of_time()
                # A worker that was killed while it held the claim may have left half an entry.
                if wants_machine_code or os.pread(descriptor, 1, 0) == b"1":
                    entry.unlink(missing_ok=True)
                if disk and not wants_machine_code and not entry.exists() and (data := disk.read(disk_key)):
                    write_atomically(entry, data, durable=False)
            os.pwrite(descriptor, b"1", 0)
            if next(self._lookups) % _LOOKUPS_BETWEEN_TRIMS == 0:
                disk_cache.trim(folder.iterdir(), _MAX_BYTES, max_files=1024)

    def release(self, *, compiled: bool) -> None:
        claim, self._thread.claim = self._thread.claim, None
        if claim is None:
            return
        with contextlib.suppress(OSError):
            if claim.entry and claim.disk and (compiled or not claim.disk.holds(claim.disk_key)):
                claim.disk.write(claim.disk_key, claim.entry.read_bytes(), quiet=True)
        with contextlib.suppress(OSError):
            os.pwrite(claim.descriptor, b"0", 0)
            fcntl.flock(claim.descriptor, fcntl.LOCK_UN)
        os.close(claim.descriptor)


shared_cache = _SharedCache()
