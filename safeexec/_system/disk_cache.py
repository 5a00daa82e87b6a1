"""Compiled code on disk: bounded, checked, and trusted only if nobody else could have written it.

JAX's persistent cache does not serve by itself. It has no checksums, and does not look at who owns its
files, although loading an executable runs whatever is in it.
"""

import contextlib
import hashlib
import os
import stat
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safeexec._errors import InputError, SafeExecWarning
from safeexec._system.files import write_atomically

_DEFAULT_LIMIT = 512 << 20
_MAX_FILES = 16_384
_SUFFIX = ".program"
_CHECKSUM_BYTES = 32
# Listing the folder at every write would cost time quadratic in its size.
_BYTES_BETWEEN_TRIMS = 2 << 20


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to the file or folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def trim(paths: Iterable[Path], limit: int, max_files: int = _MAX_FILES) -> int:
    """Delete the least recently used of `paths` until the rest fit in `limit` bytes. Returns their size."""
    entries = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    seen = kept = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        seen += size
        if seen > limit or count >= max_files:
            path.unlink(missing_ok=True)
        else:
            kept = seen
    return kept


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@dataclass(unsafe_hash=True)
class DiskCache:
    """A directory of at most `limit` bytes. A failure to use it costs a compile, never the run."""

    directory: Path
    limit: int
    _room = 0  # what may be written before the next trim

    @classmethod
    def from_environment(cls) -> "DiskCache":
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
            if not is_private(self.directory.stat()):
                return None
            with open(self._path(key), "rb") as file:
                if not is_private(os.fstat(file.fileno())):
                    return None
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # Eviction goes by last use.
        return payload if checksum == _checksum(key, payload) else None

    def write(self, key: str, payload: bytes, *, quiet: bool = False) -> None:
        """A failure draws a warning, unless `quiet`."""
        size = _CHECKSUM_BYTES + len(payload)
        if size > self.limit:
            return
        try:
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            if not is_private(self.directory.stat()):
                raise PermissionError("other users can write to it; `chmod 700` it")
            write_atomically(self._path(key), _checksum(key, payload), payload, mode=0o600, durable=False)
            self._room -= size
            if self._room < 0:
                # The pattern also matches the drafts of writers that were killed.
                kept = trim(self.directory.glob(f"*{_SUFFIX}*"), self.limit - self._margin())
                self._room = min(self.limit - kept, self._margin())
        except OSError as error:
            if not quiet:
                warnings.warn(
                    f"Compiled code is not cached in {self.directory}: {error.strerror or error}. "
                    "Set SAFEEXEC_CACHE_DIR to use another directory, or pass cache=False.",
                    SafeExecWarning,
                    stacklevel=2,
                )

    def _margin(self) -> int:
        """A small cache is quick to list, so it is trimmed at every write."""
        return _BYTES_BETWEEN_TRIMS if self.limit >= 32 * _BYTES_BETWEEN_TRIMS else 0

    def _path(self, key: str) -> Path:
        return self.directory / f"{key}{_SUFFIX}"
