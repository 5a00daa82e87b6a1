"""Where an array's elements lie. An axis may be made of several strides, so most reshapes move nothing."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

#: (size, stride in bytes), outermost first. No size is 1.
Axis = tuple[tuple[int, int], ...]
Layout = tuple[Axis, ...]
#: A size, and a stride for each of several arrays.
Loop = tuple[int, tuple[int, ...]]


@functools.lru_cache(4096)
def dense(shape: tuple[int, ...], itemsize: int) -> Layout:
    """C order."""
    axes: list[Axis] = []
    for size in reversed(shape):
        axes.append(((size, itemsize),) if size != 1 else ())
        itemsize *= size
    return tuple(reversed(axes))


def size_of(axis: Axis) -> int:
    return axis[0][0] if len(axis) == 1 else math.prod([size for size, _ in axis])


def merged(axes: Iterable[Axis]) -> Axis:
    """One axis that runs through `axes`, with as few strides as possible."""
    result: list[tuple[int, int]] = []
    for axis in axes:
        for size, stride in axis:
            if result and result[-1][1] == size * stride:
                result[-1] = result[-1][0] * size, stride
            else:
                result.append((size, stride))
    return tuple(result)


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """None if the elements would have to move."""
    pending, axes = list(reversed(merged(layout))), []
    for needed in shape:
        axis = []
        while needed > 1:
            size, stride = pending.pop()
            if needed % size:
                if size % needed:
                    return None
                pending.append((size // needed, stride))
                size, stride = needed, stride * (size // needed)
            axis.append((size, stride))
            needed //= size
        axes.append(tuple(axis))
    return tuple(axes)


def broadcast(layout: Layout, shape: Sequence[int]) -> Layout:
    padded = ((),) * (len(shape) - len(layout)) + layout
    return tuple(axis or (((size, 0),) if size > 1 else ()) for axis, size in zip(padded, shape, strict=True))


def sliced(layout: Layout, ranges: Sequence[range]) -> tuple[int, Layout] | None:
    """The offset and layout of a slice, or None if it cuts an axis of several strides."""
    offset, axes = 0, []
    for axis, chosen in zip(layout, ranges, strict=True):
        if len(chosen) == 1:
            rest = chosen[0]
            for size, stride in reversed(axis):
                rest, position = divmod(rest, size)
                offset += position * stride
            axis = ()
        elif len(chosen) != size_of(axis) or chosen.step != 1:
            if len(axis) > 1:
                return None
            offset += chosen[0] * axis[0][1]
            axis = ((len(chosen), axis[0][1] * chosen.step),)
        axes.append(axis)
    return offset, tuple(axes)


def common_loops(axes: Sequence[Axis]) -> list[Loop] | None:
    """Loops that run through equally long axes in step, or None if their strides do not line up."""
    pending, loops = [list(axis) for axis in axes], []
    while pending[0]:
        innermost = [axis.pop() for axis in pending]
        shared = math.gcd(*(size for size, _ in innermost))
        if shared == 1:
            return None
        loops.append((shared, tuple(stride for _, stride in innermost)))
        for axis, (size, stride) in zip(pending, innermost, strict=True):
            if size > shared:
                axis.append((size // shared, stride * shared))
    return loops[::-1]


@functools.lru_cache(1024)
def _small_offsets(axis: Axis) -> NDArray[np.int64]:
    return _offsets(axis)


def _offsets(axis: Axis) -> NDArray[np.int64]:
    if not axis:
        return np.zeros(1, np.int64)
    (size, stride), inner = axis[0], offsets(axis[1:])
    return np.add.outer(np.arange(size, dtype=np.int64) * stride, inner).ravel()


def offsets(axis: Axis) -> NDArray[np.int64]:
    """The offset of each element along `axis`. The array may be shared, and must not be changed."""
    return _small_offsets(axis) if size_of(axis) <= 256 else _offsets(axis)
