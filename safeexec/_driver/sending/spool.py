"""Blobs as files in the scratch folder, from which the workers on this host read or map them."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Sequence

from safeexec._errors import SendError
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._system import framing, mapping, this_process
from safeexec._system.files import write_atomically
from safeexec._system.framing import Chunk
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

# How much of each kind is kept beyond the tasks that need it, in case it is sent again.
_MAX_FILES, _MAX_BYTES = 4096, 2**30


class Spooled:
    """A file that lasts as long as this object, and keeps the files that it needs."""

    def __init__(self, key: bytes, path: str, size: int, needs: Sequence["Spooled"]) -> None:
        self.key, self.path, self.size, self.needs = key, path, size, needs
        self.is_finished = False  # False if Ctrl-C interrupted the write
        self.is_written = False  # whether it, and every file that it needs, is on disk
        self.data: bytes | None = None  # a buffer that could not be written, as on a full disk

    def as_blob(self) -> Blob:
        """A buffer, for a worker that cannot see the file."""
        try:
            return Blob(self.key, self.data or framing.unpack(mapping.read_file(self.path))[1])
        except FileNotFoundError:
            raise SendError(
                f"An argument waited in {self.path}, which something has deleted. Set TMPDIR to a folder "
                "that is not cleaned while the job runs."
            ) from None


class Spool:
    """Writes each distinct blob or buffer once. Thread safe."""

    def __init__(self, folder: str) -> None:
        self._folder, self._process = folder, this_process.token()
        self._files: weakref.WeakValueDictionary[bytes, Spooled] = weakref.WeakValueDictionary()
        # The driver holds a blob for as long as its jit or handle lives.
        self._of_blobs: weakref.WeakKeyDictionary[Blob, Spooled] = weakref.WeakKeyDictionary()
        self._recent_blobs: LRU[bytes, Spooled] = LRU(_MAX_FILES, _MAX_BYTES)
        self._recent_buffers: LRU[bytes, Spooled] = LRU(_MAX_FILES, _MAX_BYTES)
        self._lock = Lock()  # The collector may call `_delete` at any point.

    def add_blobs(self, wanted: Sequence[Blob]) -> tuple[list[Spooled], int]:
        """The files of `wanted`, and how many bytes had to be written for them."""
        found = [self._of_blobs.get(blob) or self._recent_blobs.get(blob.key) for blob in wanted]
        if all(found):
            return found, 0  # type: ignore[return-value]
        files: dict[bytes, Spooled] = {}
        written: dict[bytes, int] = {}
        for blob in blobs.closure(wanted):
            file, written[blob.key] = self._add(blob, [files[needed.key] for needed in blob.needs])
            files[blob.key] = self._of_blobs[blob] = file
            if not self._recent_blobs.get(blob.key):
                self._recent_blobs.put(
                    blob.key, file, file.size + sum(written[each.key] for each in blob.needs)
                )
        return [files[blob.key] for blob in wanted], sum(written.values())

    def add_buffer(self, buffer: Chunk) -> tuple[Spooled, int]:
        """A snapshot of `buffer`, shared with every task that was given the same bytes."""
        file, written = self._add(Blob(blobs.data_key(buffer), buffer), ())
        if not file.is_written and file.data is None:
            file.data = bytes(buffer)
        self._recent_buffers.put(file.key, file, file.size)
        return file, written

    def _add(self, blob: Blob, needs: Sequence[Spooled]) -> tuple[Spooled, int]:
        with self._lock:
            file = self._files.get(blob.key)
            if file is not None and file.is_finished:
                return file, 0
            if file is None:
                file = Spooled(blob.key, os.path.join(self._folder, blob.key.hex()), len(blob.data), needs)
                weakref.finalize(file, self._delete, file.key, file.path).atexit = False
                self._files[blob.key] = file
            with contextlib.suppress(OSError):  # Workers then ask for it instead.
                write_atomically(file.path, *blobs.pack([blob]), durable=False)
                file.is_written = all(needed.is_written for needed in needs)
            file.is_finished = True
            return file, file.size * file.is_written

    def _delete(self, key: bytes, path: str) -> None:
        if this_process.token() is self._process:
            with self._lock, contextlib.suppress(OSError):
                if key not in self._files:
                    os.unlink(path)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Delete these files as soon as no task needs them."""
        for key in keys:
            self._recent_blobs.discard(key)

    def clear(self) -> None:
        self._recent_blobs.clear()
        self._recent_buffers.clear()
