"""The messages between driver and worker.

Both start with a frame that names the Python and safeexec versions. That frame, and `_worker.run`, never
change form, so that any two releases can at least tell that they differ.
"""

import enum
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeexec import _frames, _version
from safeexec._frames import Chunk

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


def versions() -> bytes:
    return f"{_PYTHON} with safeexec {_version.__version__}".encode()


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
    mutable: bool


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


def pack(header: Request | Reply, frames: Sequence[Chunk]) -> list[Chunk]:
    return _frames.pack([versions(), pickle.dumps(tuple(header), 5), *frames])


def unpack(message: Chunk) -> tuple[bytes, Any, list[memoryview]]:
    """The sender's versions, the fields of the header if those are ours, and the other frames."""
    sender, *frames = _frames.unpack(message)
    if sender != versions():
        return bytes(sender), None, []
    return versions(), pickle.loads(frames[0]), frames[1:]


def buffers(frames: Sequence[memoryview], writable: Sequence[bool], *, copy: bool = False) -> list[Any]:
    """Arrays that were writable must arrive so, which costs a copy if the message is `bytes`."""
    pairs = zip(frames, writable, strict=True)
    return [bytearray(frame) if wanted and (copy or frame.readonly) else frame for frame, wanted in pairs]
