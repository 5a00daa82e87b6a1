"""`np.memmap` and its views. A worker maps the same file, so nothing is copied and writes reach the file."""

import contextlib
import mmap
import os
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from safeexec._errors import LoadError
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.reducers import live
from safeexec._system import this_process
from safeexec._system.framing import Chunk
from safeexec._system.tables import LRU

_CLOCK_TICK_NS = 10_000_000  # Two writes within this time may leave a file with the same time stamp.


class Described(NamedTuple):
    path: str | None  # None if the file has been deleted, and the system has no other way to it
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
    stamp: tuple[int, int] | None  # the file's time and size, unless tasks are meant to write to it
    copy: bytes | None  # the span, if the file is small
    contents: bytes | None  # a digest of the span, if something may be made from it and the stamp is no guide


def _host() -> str:
    return this_process.name().rpartition(":")[0]


# On the driver

_files: weakref.WeakKeyDictionary[Any, tuple[str | None, int]] = weakref.WeakKeyDictionary()
_written: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the inodes sent as writable
_saved: LRU[tuple[str | None, int], tuple[int, int]] = LRU(4096)  # each file's stamp when it was last saved


def describe(key: bytes, array: Any, *, may_last: bool = False) -> Described:
    """`may_last` says that the task may keep what it makes from the array, in a fill, a cache or a trace."""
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
    mapped_from = root.offset - root.offset % mmap.ALLOCATIONGRANULARITY
    span = slice(start + low - mapped_from, start + high - mapped_from)
    stamp = copy = contents = None
    if not is_writable:
        _have_writes_stamped(path, inode)
    if is_writable:
        _written[root.base] = inode
    elif root.mode == "r" and inode not in _written.values() and (stamp := _stamp(path, inode)):
        if 0 <= (age := time.time_ns() - stamp[0]) < _CLOCK_TICK_NS:
            time.sleep((_CLOCK_TICK_NS - age) / 1e9)
            stamp = _stamp(path, inode)
        if stamp and start + high <= stamp[1] <= live.SMALL_FILE_BYTES:
            copy, stamp = root.base[span], None
    if may_last and path and not is_writable and copy is None and _is_in_memory(path, start + high):
        contents = blobs.data_key(memoryview(root.base)[span])
    is_memmap = hasattr(array, "filename")
    return Described(path, inode, _host(), *layout, is_memmap, is_writable, spare, stamp, copy, contents)


def _is_in_memory(path: str, size: int) -> bool:
    """Whether a file of at least `size` lies where a write through a map leaves no stamp, as in /dev/shm."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        device = b"%d:%d" % (os.major(status.st_dev), os.minor(status.st_dev))
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        is_tmpfs = any(line.split()[2] == device and b" - tmpfs " in line for line in mounts)
        return status.st_size >= size and (is_tmpfs or not os.statvfs(path).f_blocks)  # A memfd has no mount.
    return False


def _have_writes_stamped(path: str | None, inode: int) -> None:
    """A write through a map changes the file's time only if its page is saved already, so save them all."""
    stamp = _stamp(path, inode)
    if stamp and stamp[1] > live.SMALL_FILE_BYTES and _saved.get((path, inode)) != stamp:
        with contextlib.suppress(OSError), open(path or "", "rb") as file:
            os.fsync(file)
        _saved.put((path, inode), stamp)


def _stamp(path: str | None, inode: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path or "")
        return (status.st_mtime_ns, status.st_size) if status.st_ino == inode else None
    return None


def _inode(path: str | None) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path or "").st_ino
    return None


def _path_of(root: Any) -> str | None:
    """Asked of the system where it says, since another file may have taken the name that was opened."""
    address = blobs.address(root)[0]
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            span, _, _, _, inode, *path = line.split(maxsplit=5)
            low, high = (int(each, 16) for each in span.split("-"))
            if low <= address < high:
                return _nameless(root.base, int(inode)) if path[0].endswith(" (deleted)") else path[0]
    return root.filename and str(root.filename)


def _nameless(mapping: mmap.mmap, inode: int) -> str | None:
    """A path by which this host's workers can open a deleted file, for as long as `mapping` lives."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.stat().st_ino == inode and os.readlink(link).endswith(" (deleted)"):
                descriptor = os.dup(int(link.name))
                weakref.finalize(mapping, os.close, descriptor)
                return f"/proc/{os.getpid()}/fd/{descriptor}"
    return None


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
    return described.copy is None and not _is_visible(described) and not _is_rewritten(described)


def _is_rewritten(described: Described) -> bool:
    now = described.stamp and _stamp(described.path, described.inode)
    return now is not None and now != described.stamp


def check(described: Described) -> None:
    """Comes before and after a call."""
    if _is_rewritten(described):
        raise LoadError(
            f"{described.path} has been written to since a read-only np.memmap of it was submitted, so the "
            "task may have read other data. Use a new file each time, wait for the task, or pass "
            "np.array(...) of it. To share a file that is being written, open it with mode='r+'."
        )


def open_array(described: Described, spare: Chunk | None) -> Any:
    import numpy

    path, _, _, (low, high), first, shape, strides, dtype, is_memmap, is_writable, *_, copy, _ = described
    check(described)
    if spare is not None and not is_writable:
        return blobs.from_buffer(memoryview(spare).toreadonly(), dtype, shape, "C")
    if copy is None and not _is_visible(described):
        raise LoadError(
            f"Worker {this_process.name()} cannot see {path or 'the deleted file'} behind a writable "
            "np.memmap, so what the task wrote would be lost. Put the file where workers see it, open it "
            "with mode='r' to send a copy, or pass np.array(...) of it."
        )
    span: Any = copy or numpy.memmap(str(path), numpy.uint8, "r+" if is_writable else "r", low, (high - low,))
    array = numpy.ndarray.__new__(
        numpy.memmap if is_memmap else numpy.ndarray, shape, dtype, span, first, strides
    )
    array.__array_finalize__(span)  # This gives it `filename` and `flush`.
    if copy and is_memmap:
        vars(array).update(filename=path, offset=low, mode="r")
    return array


def close(described: Described, array: Any) -> None:
    """Processes of one host share the pages already."""
    if described.is_writable and described.host != _host():
        live.mapped_root(array).flush()


def _reduce_by_name(array: Any) -> Any:
    root = live.mapped_root(array) if array.size and array.flags.writeable else None
    if root is None:
        return NotImplemented
    root.flush()
    return open_array, (describe(b"", array), None)


#: Reducers for a checkpoint that a task goes on from, so that its later writes still reach the files.
BY_NAME = dict.fromkeys([("numpy", "memmap"), ("numpy", "ndarray")], lambda: _reduce_by_name)
