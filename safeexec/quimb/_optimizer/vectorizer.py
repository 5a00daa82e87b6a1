"""The variables as one real vector, in which a complex number takes two entries."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeexec.quimb._autodiff import Node, ops

Vector = NDArray[np.float64]


def to_vector(arrays: Iterable[Any]) -> Vector:
    parts = [np.asarray(array).ravel() for array in arrays]
    reals = [part.view(part.real.dtype) if part.dtype.kind == "c" else part for part in parts]
    return np.concatenate(reals, dtype=np.float64)


def to_arrays(vector: Vector, infos: Sequence[Any]) -> list[NDArray[Any]]:
    arrays, start = [], 0
    for info in infos:
        entries, start = vector[start : start + info.real_size], start + info.real_size
        numbers = entries.view(np.complex128) if info.iscomplex else entries
        arrays.append(numbers.reshape(info.shape).astype(info.dtype, copy=False))
    return arrays


def to_nodes(vector: Node, infos: Sequence[Any]) -> list[Node]:
    """As `to_arrays`, within a graph."""
    nodes, start = [], 0
    for info in infos:
        stop = start + int(info.real_size)
        reals = ops.convert(vector, ops.real_dtype(np.dtype(info.dtype)))
        numbers = (
            ops.make_complex(reals[start:stop:2], reals[start + 1 : stop : 2])
            if info.iscomplex
            else reals[start:stop]
        )
        nodes.append(ops.reshape(numbers, info.shape))
        start = stop
    return nodes
