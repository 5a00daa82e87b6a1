"""Compiled programs on disk: bounded, checked, and trusted only if nobody else could have written them.

JAX's persistent cache does not serve here. It is switched on for a whole process or not at all, and it does
not look at who owns its files, although loading an executable runs whatever is in it.
"""

import contextlib
import hashlib
import os
import stat
import warnings
from dataclasses import dataclass
from pathlib import Path

from safeexec._errors import InputError, SafeExecWarning
from safeexec._system.files import write_atomically

_DEFAULT_LIMIT = 512 << 20
_SUFFIX = ".program"
_CHECKSUM_BYTES = 32


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@dataclass(frozen=True)
class Store:
    """A directory of at most `limit` bytes. A failure to use it costs a compile, never the run."""

    directory: Path
    limit: int

    @classmethod
    def from_environment(cls) -> "Store":
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directory = os.environ.get("SAFEEXEC_CACHE_DIR") or Path(caches, "safeexec")
        limit = os.environ.get("SAFEEXEC_CACHE_DIR_BYTES") or str(_DEFAULT_LIMIT)
        if not limit.isdecimal():
            raise InputError(f"SAFEEXEC_CACHE_DIR_BYTES is {limit!r}. Set it to a whole number of bytes.")
        return cls(Path(directory).absolute(), int(limit))

    def holds(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: str) -> bytes | None:
        try:
            if not _is_private(self.directory.stat()):
                return None
            with open(self._path(key), "rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # eviction goes by last use
        return payload if checksum == _checksum(key, payload) else None

    def write(self, key: str, payload: bytes) -> None:
        if _CHECKSUM_BYTES + len(payload) > self.limit:
            return
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            if not _is_private(self.directory.stat()):
                raise PermissionError("other users can write to it; `chmod 700` it")
            write_atomically(self._path(key), _checksum(key, payload) + payload, mode=0o600)
            self._evict()
        except OSError as error:
            warnings.warn(
                f"Compiled programs are not cached in {self.directory}: {error.strerror or error}. "
                "Set SAFEEXEC_CACHE_DIR to use another directory, or pass cache=False.",
                SafeExecWarning,
                stacklevel=2,
            )

    def _path(self, key: str) -> Path:
        return self.directory / f"{key}{_SUFFIX}"

    def _evict(self) -> None:
        entries = []
        for path in self.directory.glob(f"*{_SUFFIX}*"):  # also the drafts of writers that were killed
            with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.limit:
                path.unlink(missing_ok=True)
