"""Small NumPy arrays between driver and worker, in a third of the time of NumPy's own reduction."""

import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import live

#: A shape, the name of a dtype, whether the array is writable, and whether it is in Fortran's order.
Layout = tuple[tuple[int, ...], str, bool, bool]

_traits, _dtype, _base = (
    operator.attrgetter(*each) for each in (("shape", "flags.num"), ["dtype"], ["base"])
)


def _dtype_name(value: Any) -> str | None:
    """None for a dtype that a name does not describe fully, such as a big-endian or structured one."""
    dtype = value.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return dtype.char  # type: ignore[no-any-return]
    return dtype.name if dtype.isbuiltin == 2 and dtype.type.__module__ == "ml_dtypes" else None


def reduce_small(array: Any) -> tuple[Any, ...] | None:
    """With a copy of its data. None if it is large, has an unusual dtype, or is a view of a mapped file."""
    if array.nbytes >= blobs.LARGE_ARRAY_BYTES or (name := _dtype_name(array)) is None:
        return None
    if array.base is not None and live.mapped_root(array) is not None:
        return None
    data, flags = array.tobytes("A"), array.flags
    return small_array, (array.shape, name, bytearray(data) if flags.writeable else data, flags.fnc)


def small_array(shape: tuple[int, ...], name: str, data: bytes | bytearray, is_fortran: bool) -> Any:
    ndarray, dtype = _numpy_types(name)
    return ndarray(shape, dtype, data, 0, None, "F" if is_fortran else "C")


def common_layout(arrays: Sequence[Any]) -> Layout | None:
    """None unless they all have one layout, and `reduce_small` takes each."""
    first = arrays[0]
    if first.nbytes >= blobs.LARGE_ARRAY_BYTES or (name := _dtype_name(first)) is None:
        return None
    if len(set(map(_traits, arrays))) > 1 or len(set(map(id, map(_dtype, arrays)))) > 1:
        return None
    for array in dict(zip(map(id, map(_base, arrays)), arrays, strict=True)).values():  # One for each base.
        if live.mapped_root(array) is not None:
            return None
    return first.shape, name, first.flags.writeable, first.flags.fnc


def from_layout(layout: Layout, contents: Sequence[bytes]) -> Iterator[Any]:
    shape, name, is_writable, is_fortran = layout
    ndarray, dtype = _numpy_types(name)
    buffers = map(bytearray, contents) if is_writable else contents
    order = "F" if is_fortran else "C"
    return map(ndarray, repeat(shape), repeat(dtype), buffers, repeat(0), repeat(None), repeat(order))


def reduce_scalar(value: Any) -> tuple[Any, ...] | None:
    return None if (name := _dtype_name(value)) is None else (scalar, (name, value.tobytes()))


def scalar(name: str, data: bytes) -> Any:
    return small_array((), name, data, False)[()]


@functools.cache
def _numpy_types(name: str) -> tuple[Any, Any]:
    import numpy

    if len(name) > 1:
        import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".
    return numpy.ndarray, numpy.dtype(name)
