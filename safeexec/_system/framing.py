"""Several buffers as one message, each aligned so that arrays can be views of it."""

import struct
from collections.abc import Sequence

Chunk = bytes | memoryview

_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)


def pack(frames: Sequence[Chunk]) -> list[Chunk]:
    """The chunks of the message, not yet copied. Frames must be flat runs of bytes."""
    sizes = [len(frame) for frame in frames]
    chunks: list[Chunk] = [struct.pack(f"<I{len(sizes)}Q", len(sizes), *sizes)]
    offset = len(chunks[0])
    for frame, size in zip(frames, sizes, strict=True):
        if gap := _gap(offset, size):
            chunks.append(_PADDING[:gap])
        chunks.append(frame)
        offset += gap + size
    return chunks


def unpack(message: Chunk) -> list[memoryview]:
    view = memoryview(message)
    (count,) = struct.unpack_from("<I", view)
    offset = 4 + 8 * count
    frames = []
    for size in struct.unpack_from(f"<{count}Q", view, 4):
        offset += _gap(offset, size)
        frames.append(view[offset : offset + size])
        offset += size
    return frames


def size(chunks: Sequence[Chunk]) -> int:
    return sum(map(len, chunks))


def _gap(offset: int, size: int) -> int:
    return -offset % _ALIGNMENT if size >= 4096 else 0
