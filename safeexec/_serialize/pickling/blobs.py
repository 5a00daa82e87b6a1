"""Blobs: wrappers and large constants that travel beside a stream, named by their content."""

import dataclasses
import hashlib
import pickle
from collections.abc import Iterable
from typing import Any

import xxhash

from safeexec._serialize.loading import context
from safeexec._system import framing
from safeexec._system.framing import Chunk

KEY_BYTES = 16
LARGE_ARRAY_BYTES = 1 << 16


def digest(*chunks: Chunk) -> bytes:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()[:KEY_BYTES]


def data_key(data: Chunk) -> bytes:
    """The key of a large buffer, by a hash that is as quick as memory."""
    return xxhash.xxh3_128_digest(data)


@dataclasses.dataclass(frozen=True, eq=False)
class Blob:
    key: bytes
    data: Chunk
    needs: tuple["Blob", ...] = ()
    name: str = ""


def closure(roots: Iterable[Blob]) -> list[Blob]:
    """`roots` and all that they need, each once, with what is needed first."""
    found: dict[bytes, Blob] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [needed for needed in pending[-1].needs if needed.key not in found]:
            pending += missing[::-1]
        else:
            blob = pending.pop()
            found.setdefault(blob.key, blob)
    return list(found.values())


def to_frames(blobs: Iterable[Blob]) -> list[Chunk]:
    return [part for b in blobs for part in (b.key + b"".join(needed.key for needed in b.needs), b.data)]


def pack(blobs: Iterable[Blob]) -> list[Chunk]:
    return framing.pack(to_frames(blobs))


def is_large(array: Any) -> bool:
    return bool(array.nbytes >= LARGE_ARRAY_BYTES and not array.dtype.hasobject)


def address(array: Any) -> tuple[Any, ...]:
    """Equal for two views of the same memory, such as those that a JAX array hands out."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _order(array: Any) -> str:
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


def array_bytes(array: Any) -> memoryview:
    return memoryview(array.ravel(order=_order(array)).view("uint8"))


def reduce_constant(array: Any, key: bytes) -> tuple[Any, ...]:
    return constant, (key, array.dtype, array.shape, _order(array), array.flags.writeable)


def constant(key: bytes, dtype: Any, shape: tuple[int, ...], order: Any, writable: bool) -> Any:
    load = context.current()
    source = load.sources[key]
    array = from_buffer(
        source.private_copy() if writable else memoryview(source.data).toreadonly(), dtype, shape, order
    )
    load.arrays[id(array)] = array, key
    return array


def reduce_array(array: Any) -> tuple[Any, ...]:
    """NumPy's own reduction copies strided arrays, and dtypes such as bfloat16, into the stream."""
    data = array_bytes(array)
    if not array.flags.writeable:
        data = data.toreadonly()
    return from_buffer, (pickle.PickleBuffer(data), array.dtype, array.shape, _order(array))


def from_buffer(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.frombuffer(buffer, dtype).reshape(shape, order=order)
