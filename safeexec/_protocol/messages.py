"""The messages between driver and worker.

Both start with 63 bytes that name the Python and safeexec versions. Those, and `_worker.run`, never
change form, so that any two releases can at least tell that they differ.
"""

import functools
import math
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from safeexec._system import framing, version
from safeexec._system.framing import Chunk

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_PREFIX_BYTES = 64
_INLINE, _FRAMED, _BATCH = b"i", b"f", b"b"
_MAX_INLINE = 4096

#: A batch that runs longer than this hands the rest back, since its calls are slower than was thought.
HAND_BACK_SECONDS = 0.1

# How one call ended: with a number or string, the pickle of plain data, a `Parcel`, or a `Failure`.
ATOM: Final = 0
PLAIN: Final = 1
PARCEL: Final = 2
FAILURE: Final = 3


def versions() -> str:
    return f"{_PYTHON} with safeexec {version.__version__}"


@functools.cache
def _prefix() -> bytes:
    return versions().encode().ljust(_PREFIX_BYTES - 1)


class Request(NamedTuple):
    """Three frames follow: the two ends of the stream of `(fn, args, kwargs)`, and the calls of a map."""

    number: int
    position: int  # of its first call in a `map`
    calls: int  # how many
    timeout: tuple[float, str] | None  # the seconds, and the file for the stack of a call that takes longer
    driver: bytes  # the token of the driver's process
    owner: bytes  # the token of the executor
    scratch: str | None  # the executor's folder, which only workers on the driver's host can see
    disk_cache: tuple[str, int] | None  # its folder and its limit
    jax_cache: str | None  # the user's own `jax_compilation_cache_dir`
    initializer: bool
    state: Any  # the header of the driver's state
    log_levels: bytes  # the key of a blob
    keys: list[bytes]  # all the blobs that the task needs, the last three fields' included
    bulk: bytes | None  # the key of the middle of a long stream
    buffers: list[tuple[bytes, bool]]  # the key of each of the stream's buffers, and whether it is writable
    is_chunk: bool  # whether `args` is a list with the arguments of several calls
    mutable: bool  # whether a call could change the function
    plain: bool  # whether the stream holds only an importable function and plain data
    may_hand_back: bool  # whether the worker may leave the later calls of a map to another task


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
    """A log record or a warning. It is a message of its own."""

    is_warning: bool
    fields: dict[str, Any]  # plain data, enough to show it
    parcel: tuple[Any, ...] | None  # the warning itself, or the record's extra attributes


class Reply(NamedTuple):
    number: int  # the request's
    worker: str
    outcomes: list[tuple[int, Any]] | None  # None if blobs were missing, so that nothing ran
    missing: Sequence[bytes] = ()  # those of them that the request did not name
    started: float = 0.0  # by the worker's wall clock
    seconds: float = 0.0
    load_seconds: float = 0.0
    jax_work: tuple[Any, ...] | None = None  # `Activity.report()`
    has_sent_notices: bool = False  # whether any went ahead through the pipe
    notices: Sequence[bytes] = ()  # those that could not go ahead
    changes: Sequence[Any] = ()  # what it changed in its copies of the driver's objects


def notice_pipe(scratch: str) -> str:
    """Where workers on the driver's host write notices while a task runs."""
    return f"{scratch}/notices"


def pack(header: tuple[Any, ...], frames: Sequence[Chunk]) -> list[Chunk]:
    """`header` is the plain tuple of a `Request`, `Reply` or `Notice`. Only large buffers may be views."""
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


def join_batch(members: Sequence[Chunk], seconds: float = math.inf) -> list[Chunk]:
    """Several requests or replies as one message. A worker starts no more of them after `seconds`."""
    return [_prefix() + _BATCH, *framing.pack([struct.pack("<d", seconds), *members])]


def split_batch(message: Chunk) -> tuple[Sequence[Chunk], float | None]:
    """The arguments of `join_batch`. Any other message is its own only member, with None for the seconds."""
    if message[_PREFIX_BYTES - 1 : _PREFIX_BYTES] != _BATCH or message[: _PREFIX_BYTES - 1] != _prefix():
        return (message,), None
    seconds, *members = framing.unpack(memoryview(message)[_PREFIX_BYTES:])
    return members, struct.unpack("<d", seconds)[0]


def sender(message: Chunk) -> str:
    return bytes(message[: _PREFIX_BYTES - 1]).decode(errors="replace").strip()


def failures_in(reply: Chunk) -> list[Failure]:
    outcomes = Reply(*unpack(reply)[0]).outcomes or ()
    return [Failure(*content) for kind, content in outcomes if kind == FAILURE]
