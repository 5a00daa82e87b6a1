"""Blobs: programs and large constants that travel beside a stream, named by their content."""

import dataclasses
import hashlib
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from safeexec._serialize import context
from safeexec._system import framing
from safeexec._system.framing import Chunk

KEY_BYTES = 16
LARGE_ARRAY_BYTES = 1 << 16


def digest(*chunks: Chunk) -> bytes:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()[:KEY_BYTES]


@dataclasses.dataclass(frozen=True, eq=False)
class Blob:
    key: bytes
    data: Chunk
    needs: tuple["Blob", ...] = ()
    name: str = ""


def closure(roots: Iterable[Blob]) -> list[Blob]:
    """`roots` and all that they need, each once, with what is needed first."""
    found: dict[bytes, Blob] = {}

    def visit(blob: Blob) -> None:
        if blob.key not in found:
            for needed in blob.needs:
                visit(needed)
            found[blob.key] = blob

    for root in roots:
        visit(root)
    return list(found.values())


def to_frames(blobs: Iterable[Blob]) -> list[Chunk]:
    return [part for b in blobs for part in (b.key + b"".join(needed.key for needed in b.needs), b.data)]


def pack(blobs: Iterable[Blob]) -> list[Chunk]:
    return framing.pack(to_frames(blobs))


def is_array(obj: object) -> bool:
    return type(obj) is getattr(sys.modules.get("numpy"), "ndarray", None)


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
    array = from_buffer(context.current().sources[key].data, dtype, shape, order)
    return array.copy(order=order) if writable else array


def reduce_array(array: Any) -> tuple[Any, ...]:
    """NumPy's own reduction copies strided arrays, and dtypes such as bfloat16, into the stream."""
    data = array_bytes(array)
    if not array.flags.writeable:
        data = data.toreadonly()
    return from_buffer, (pickle.PickleBuffer(data), array.dtype, array.shape, _order(array))


def from_buffer(buffer: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    import numpy

    return numpy.frombuffer(buffer, dtype).reshape(shape, order=order)
