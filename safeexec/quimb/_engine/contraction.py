"""A contraction as a product of two matrices.

Left to itself, XLA transposes both operands anew for each of the three products in a gradient, and every
transpose of many small axes is a kernel that is slow to compile and to run. Here an operand is transposed at
most once, with as few axes as possible, and its cotangent is transposed back once.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def _merge_runs(shape: Sequence[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same transpose with fewer axes: neighbours that stay neighbours become one."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for axis in (axes.index(axis) for axis in order if shape[axis] != 1):
        if runs and runs[-1][-1] + 1 == axis:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    before = sorted(runs)
    return [math.prod(shape[axes[axis]] for axis in run) for run in before], list(map(before.index, runs))


def _as_matrix(array: Any, batch: Sequence[int], summed: Sequence[int]) -> tuple[Any, int]:
    """Return `array` as (a stack of) matrices, and which of their two axes is summed."""
    free = [axis for axis in range(array.ndim) if axis not in batch and axis not in summed]
    layouts = [(batch, summed, free), (batch, free, summed)]
    merged = [_merge_runs(array.shape, [*first, *second, *third]) for first, second, third in layouts]
    summed_axis = int(len(merged[1][0]) <= len(merged[0][0]))
    shape, order = merged[summed_axis]
    sizes = [math.prod(array.shape[axis] for axis in axes) for axes in layouts[summed_axis]]
    if len(shape) <= 1:
        return array.reshape(sizes[not batch :]), summed_axis
    moved = array.reshape(shape).transpose(order).reshape(sizes[not batch :])
    # Without the barrier XLA folds the transpose into each product again.
    return jax.lax.optimization_barrier(moved), summed_axis


def _multiply(left_axis: int, right_axis: int, precision: Any, left: Any, right: Any) -> Any:
    batch = tuple(range(left.ndim - 2))
    summed = (len(batch) + left_axis,), (len(batch) + right_axis,)
    return jax.lax.dot_general(left, right, (summed, (batch, batch)), precision)


def _multiply_and_keep(left_axis: int, right_axis: int, precision: Any, left: Any, right: Any) -> Any:
    return _multiply(left_axis, right_axis, precision, left, right), (left, right)


def _cotangents(left_axis: int, right_axis: int, precision: Any, operands: Any, incoming: Any) -> Any:
    """As JAX's own rule, but with the factors in the order that needs no transpose afterwards."""

    def cotangent(own_axis: int, other: Any, other_axis: int, incoming_axis: int) -> Any:
        if own_axis == 1:
            return _multiply(incoming_axis, 1 - other_axis, precision, incoming, other)
        return _multiply(1 - other_axis, incoming_axis, precision, other, incoming)

    left, right = operands
    return cotangent(left_axis, right, right_axis, 1), cotangent(right_axis, left, left_axis, 0)


_product = jax.custom_vjp(_multiply, nondiff_argnums=(0, 1, 2))
_product.defvjp(_multiply_and_keep, _cotangents)


def contract(
    dimension_numbers: Any, precision: Any, shape: Sequence[int], left: Any, right: Any
) -> list[Any]:
    """`dot_general` for operands of one type, whose result has `shape`."""
    summed, batch = dimension_numbers
    # The summed axes may come in any order, so take the one that suits the larger operand.
    order = np.argsort(summed[right.size > left.size])
    (left, left_axis), (right, right_axis) = (
        _as_matrix(array, batch[side], [summed[side][index] for index in order])
        for side, array in enumerate((left, right))
    )
    return [_product(left_axis, right_axis, precision, left, right).reshape(shape)]
