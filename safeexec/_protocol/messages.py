"""The messages between driver and worker.

Both start with 63 bytes that name the Python and safeexec versions. Those, and `_worker.run`, never
change form, so that any two releases can at least tell that they differ.
"""

import enum
import functools
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeexec._system import framing, version
from safeexec._system.framing import Chunk

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


_PREFIX_BYTES = 64
_INLINE, _FRAMED = b"i", b"f"
_MAX_INLINE = 4096


def versions() -> str:
    return f"{_PYTHON} with safeexec {version.__version__}"


@functools.cache
def _prefix() -> bytes:
    return versions().encode().ljust(_PREFIX_BYTES - 1)


class Mode(enum.IntEnum):
    CALL = 0
    CHUNK = 1  # each argument is the argument tuple of one call
    BATCH = 2  # a separate frame holds the argument tuples, and the worker may stop early


class Request(NamedTuple):
    """Followed by frames: the stream of `(fn, args, kwargs)`, a batch, and the stream's buffers."""

    driver: bytes
    owner: bytes
    scratch: str | None
    jax: tuple[str, int, bytes] | None  # the driver's version, CPU device count and key of its settings
    reducers: bytes | None
    keys: list[bytes]
    writable: list[bool]
    mode: int
    mutable: bool  # whether a call could change the function
    plain: bool  # whether the stream holds only an importable function, numbers and strings


class Parcel(NamedTuple):
    """Where one pickled object lies in the frames of a reply: its stream, its blobs, then its buffers."""

    start: int
    blob_frames: int
    writable: list[bool]


class Failure(NamedTuple):
    chain: list[tuple[Any, ...]]  # a `Parcel` for the exception, then one for each of its causes
    summary: str
    traceback: str


class Outcome(enum.IntEnum):
    ATOM = 0
    VALUE = 1
    FAILURE = 2


class Reply(NamedTuple):
    worker: str
    outcomes: list[tuple[int, Any]] | None  # None if blobs were missing, so that nothing ran
    seconds: float
    traces: int
    build_seconds: float
    builds: list[tuple[Any, ...]]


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


def buffers(frames: Sequence[memoryview], writable: Sequence[bool], *, copy: bool = False) -> list[Any]:
    """Arrays that were writable must arrive so, which costs a copy if the message is `bytes`."""
    pairs = zip(frames, writable, strict=True)
    return [bytearray(frame) if wanted and (copy or frame.readonly) else frame for frame, wanted in pairs]
