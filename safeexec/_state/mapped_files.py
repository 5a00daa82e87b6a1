"""`np.memmap` and its views. A worker maps the same file, so nothing is copied and writes reach the file."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from safeexec._errors import LoadError
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.reducers import live
from safeexec._system import this_process
from safeexec._system.framing import Chunk


class Described(NamedTuple):
    path: str | None  # None if the file has been deleted
    inode: int
    host: str
    span: tuple[int, int]  # the bytes of the file that the array lies in
    first: int  # where its first item is in that span
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    is_memmap: bool
    is_writable: bool
    spare: bytes  # the key of the blob that a worker may ask for


def _host() -> str:
    return this_process.name().rpartition(":")[0]


# On the driver

_files: weakref.WeakKeyDictionary[Any, tuple[str | None, int]] = weakref.WeakKeyDictionary()


def describe(key: bytes, array: Any) -> Described:
    from numpy.lib.array_utils import byte_bounds

    root = live.mapped_root(array)
    address, (low, high) = blobs.address(array)[0], byte_bounds(array)
    start = root.offset - blobs.address(root)[0]
    path, inode = _files.get(root.base, (None, 0))
    if path is None or _inode(path) != inode:
        path = _path_of(root)
        inode = _inode(path) or 0
        _files[root.base] = path, inode
    is_writable = bool(array.flags.writeable)
    spare = os.urandom(blobs.KEY_BYTES) if is_writable else blobs.digest(this_process.token(), key)
    layout = (start + low, start + high), address - low, array.shape, array.strides, array.dtype
    return Described(path, inode, _host(), *layout, hasattr(array, "filename"), is_writable, spare)


def _inode(path: str | None) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path or "").st_ino
    return None


def _path_of(root: Any) -> str | None:
    """Asked of the system where it says, since another file may have taken the name that was opened."""
    address = blobs.address(root)[0]
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, *_, path = line.split(maxsplit=5)
            low, high = (int(each, 16) for each in span.split("-"))
            if low <= address < high:
                return None if path.endswith(" (deleted)") else path
    return root.filename and str(root.filename)


def spare_blob(described: Described, array: Any) -> Blob:
    """The contents of a read-only array. For a writable one, a sign that the driver has flushed it."""
    if not described.is_writable:
        return Blob(described.spare, bytes(blobs.array_bytes(array.copy("C"))))
    live.mapped_root(array).flush()
    return Blob(described.spare, b"")


# On a worker


def _is_visible(described: Described) -> bool:
    with contextlib.suppress(OSError):
        status = os.stat(described.path or "")
        return status.st_ino == described.inode and status.st_size >= described.span[1]
    return False


def needs_spare(described: Described) -> bool:
    if described.is_writable:
        return described.host != _host() and _is_visible(described)
    return not _is_visible(described)


def open_array(described: Described, spare: Chunk | None) -> Any:
    import numpy

    path, _, _, (low, high), first, shape, strides, dtype, is_memmap, is_writable, _ = described
    if spare is not None and not is_writable:
        return blobs.from_buffer(memoryview(spare).toreadonly(), dtype, shape, "C")
    if not _is_visible(described):
        raise LoadError(
            f"Worker {this_process.name()} cannot see {path or 'the deleted file'} behind a writable "
            "np.memmap, so what the task wrote would be lost. Put the file where workers see it, open it "
            "with mode='r' to send a copy, or pass np.array(...) of it."
        )
    span = numpy.memmap(str(path), numpy.uint8, "r+" if is_writable else "r", low, (high - low,))
    array = numpy.ndarray.__new__(
        numpy.memmap if is_memmap else numpy.ndarray, shape, dtype, span, first, strides
    )
    array.__array_finalize__(span)  # This gives it `filename` and `flush`.
    return array


def close(described: Described, array: Any) -> None:
    """Processes of one host share the pages already."""
    if described.is_writable and described.host != _host():
        live.mapped_root(array).flush()
