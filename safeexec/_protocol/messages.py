"""The messages between driver and worker.

Both start with 63 bytes that name the Python and safeexec versions. Those, and `_worker.run`, never
change form, so that any two releases can at least tell that they differ.
"""

import functools
import pickle
import sys
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from safeexec._system import framing, version
from safeexec._system.framing import Chunk

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_PREFIX_BYTES = 64
_INLINE, _FRAMED = b"i", b"f"
_MAX_INLINE = 4096

# How one call ended: with plain data in the header, with a `Parcel`, or with a `Failure`.
PLAIN: Final = 0
VALUE: Final = 1
FAILURE: Final = 2


def versions() -> str:
    return f"{_PYTHON} with safeexec {version.__version__}"


@functools.cache
def _prefix() -> bytes:
    return versions().encode().ljust(_PREFIX_BYTES - 1)


class Request(NamedTuple):
    """Followed by three frames: the two ends of the stream of `(fn, args, kwargs)`, and a list of calls."""

    number: int
    driver: bytes  # the token of the driver's process
    owner: bytes  # the token of the executor
    scratch: str | None  # the executor's folder, which only workers on the driver's host can see
    disk_cache: tuple[str, int] | None  # its folder and its limit
    jax_cache: str | None  # the user's own `jax_compilation_cache_dir`
    timeout: float | None
    initializer: bool
    state: Any  # the header of the driver's state
    log_levels: bytes  # the key of a blob
    keys: list[bytes]  # all the blobs that the task needs, the last three fields' included
    bulk: bytes | None  # the key of the middle of a long stream
    buffers: list[tuple[bytes, bool]]  # the key of each of the stream's buffers, and whether it is writable
    # Whether the task is several calls. Their argument tuples are `args`, or else in the third frame, and
    # then the worker may leave the later ones to another task.
    several: bool
    mutable: bool  # whether a call could change the function
    plain: bool  # whether the stream holds only an importable function and plain data


class Parcel(NamedTuple):
    """Where one pickled object lies in the frames of a reply: its stream, its blobs, then its buffers."""

    start: int
    blob_frames: int
    writable: list[bool]


class Failure(NamedTuple):
    chain: list[tuple[Any, ...]]  # a `Parcel` for the exception, then one for each of its causes
    summary: str
    traceback: str


class Notice(NamedTuple):
    """A log record or a warning."""

    is_warning: bool
    fields: dict[str, Any]  # plain data, enough to show it
    parcel: tuple[Any, ...] | None  # the warning itself, or the record's extra attributes


class Reply(NamedTuple):
    number: int  # the request's
    worker: str
    outcomes: list[tuple[int, Any]] | None  # None if blobs were missing, so that nothing ran
    started: float  # by the worker's wall clock
    seconds: float
    load_seconds: float
    jax_work: tuple[Any, ...] | None  # `Activity.report()`
    notices: list[tuple[Any, ...]]
    changes: Sequence[tuple[bytes, bytes | None]] = ()  # to its copies of generators and nnx variables


def timeout_file(scratch: str, number: int) -> str:
    """Where a worker that runs out of time leaves its stack, as it ends."""
    return f"{scratch}/timeout-{number}"


def pack(header: tuple[Any, ...], frames: Sequence[Chunk]) -> list[Chunk]:
    """`header` is the plain tuple of a `Request` or `Reply`. Only large buffers may be views."""
    if sum(map(len, frames)) <= _MAX_INLINE:
        return [_prefix() + _INLINE + pickle.dumps((header, frames), 5)]
    return [_prefix() + _FRAMED, *framing.pack([pickle.dumps(header, 5), *frames])]


def unpack(message: Chunk) -> tuple[Any, list[Any]]:
    """The header's fields and the frames. The header is None if other versions wrote the message."""
    view = memoryview(message)
    prefix = bytes(view[:_PREFIX_BYTES])
    if prefix[:-1] != _prefix():
        return None, []
    if prefix[-1:] == _INLINE:
        return pickle.loads(view[_PREFIX_BYTES:])  # type: ignore[no-any-return]
    header, *frames = framing.unpack(view[_PREFIX_BYTES:])
    return pickle.loads(header), frames


def sender(message: Chunk) -> str:
    return bytes(message[: _PREFIX_BYTES - 1]).decode(errors="replace").strip()
