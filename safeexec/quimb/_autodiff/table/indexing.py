"""Reading and writing elements by their indices. With constant indices these run in kernels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table.jax_rules import numpy_rows
from safeexec.quimb._autodiff.table.row import Operation, result_of

_Mode = jax.lax.GatherScatterMode


def _windows(shape: Sequence[int], indices: Any, sizes: Sequence[int], numbers: Any) -> tuple[Any, Any]:
    """The flat position of each element that a gather reads, and whether its window lies in the array.

    A window that does not is moved inside, as in XLA.
    """
    indexed, strides = list(numbers.start_index_map), np.cumprod([1, *shape[:0:-1]])[::-1]
    starts = indices.astype(np.int64)
    moved = np.clip(starts, 0, np.subtract(shape, sizes, dtype=np.int64)[indexed])
    table, is_inside = moved @ strides[indexed], (moved == starts).all(-1)
    for axis, along in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        table = table + (np.arange(shape[axis]) * strides[axis]).reshape(-1, *[1] * (table.ndim - along - 1))
    for axis, size in enumerate(sizes):
        if axis not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims):
            table, is_inside = np.add.outer(table, np.arange(size) * strides[axis]), is_inside[..., None]
    move = partial(
        np.moveaxis, source=range(starts.ndim - 1, np.ndim(table)), destination=numbers.offset_dims
    )
    return move(np.asarray(table)), move(np.broadcast_to(is_inside, np.shape(table)))


def _read_gather(equation: Any, x: Node, indices: Node) -> Node | None:
    params = equation.params
    if indices.data is None or not x.size:
        return None
    table, is_inside = _windows(x.shape, indices.data, params["slice_sizes"], params["dimension_numbers"])
    if is_inside.all():
        return ops.take(x, table)
    # Other modes clamp an index that is out of range, but JAX's derivative may ignore it. Leave that to JAX.
    if params["mode"] != _Mode.FILL_OR_DROP:
        return None
    fill = x.graph.constant(params["fill_value"], x.dtype)
    return ops.where(x.graph.constant(is_inside), ops.take(x, table), fill)


def _gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any
) -> Any:
    table, is_inside = _windows(x.shape, indices, slice_sizes, dimension_numbers)
    taken = x.reshape(-1)[table]
    return np.where(is_inside, taken, x.dtype.type(fill_value)) if mode == _Mode.FILL_OR_DROP else taken


def _scattered(shape: Sequence[int], indices: Any, updates: Any, numbers: Any, mode: Any) -> tuple[Any, Any]:
    """The flat positions that a scatter writes to, and the flat positions of the updates that go there."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    lengths = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(lengths) for axis in range(len(shape))]
    table, is_inside = _windows(shape, indices, sizes, jax.lax.GatherDimensionNumbers(*numbers))
    kept = np.flatnonzero(is_inside | (mode == _Mode.CLIP))
    return table.reshape(-1)[kept], kept


def _read_scatter(equation: Any, x: Node, indices: Node, updates: Node) -> Node | None:
    params = equation.params
    if indices.data is None or not x.size or updates.dtype != x.dtype:
        return None
    places, kept = _scattered(x.shape, indices.data, updates, params["dimension_numbers"], params["mode"])
    if not kept.size:
        return x
    if equation.primitive.name == "scatter-add":
        return x + ops.put(ops.take(updates, kept), x.graph.constant(places), x.shape)
    sources = np.arange(x.size)
    sources[places] = x.size + kept
    both = ops.concatenate([ops.reshape(each, [each.size]) for each in (x, updates)])
    return ops.take(both, sources.reshape(x.shape))


def _scatter(adds: bool, x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any) -> Any:
    places, kept = _scattered(x.shape, indices, updates, dimension_numbers, mode)
    result = x.flatten()
    (np.add.at if adds else np.put)(result, places, updates.reshape(-1)[kept])
    return result.reshape(x.shape)


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> tuple[slice, ...]:
    bounds = zip(starts, sizes, shape, strict=True)
    clamped = [(min(max(int(start), 0), whole - size), size) for start, size, whole in bounds]
    return tuple(slice(start, start + size) for start, size in clamped)


def _read_dynamic_slice(equation: Any, x: Node, *starts: Node) -> Node | None:
    if any(start.data is None for start in starts):
        return None
    return x[_window(x.shape, [start.data for start in starts], result_of(equation).shape)]


def _dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    result = x.copy()
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _put(xp: Any, node: Node, values: Any, indices: Any) -> Any:
    total = xp.zeros(math.prod(node.shape), node.dtype)
    if xp is not np:
        return total.at[indices].add(values).reshape(node.shape)
    np.add.at(total, indices, values)
    return total.reshape(node.shape)


ROWS = {
    "take": Operation(
        reads={"gather": _read_gather, "dynamic_slice": _read_dynamic_slice, "scatter": _read_scatter},
        value=lambda xp, node, x, indices: x.reshape(-1)[indices],
        derivative=lambda node, g, chosen: [ops.put(g, node.inputs[1], node.inputs[0].shape)],
    ),
    "put": Operation(
        reads={"scatter-add": _read_scatter},
        kinds="iufc",
        value=_put,
        derivative=lambda node, g, chosen: [ops.take(g, node.inputs[1].data)],
    ),
    **numpy_rows(
        "biufc",
        gather=_gather,
        dynamic_slice=lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)],
        dynamic_update_slice=_dynamic_update_slice,
        **{"scatter": partial(_scatter, False), "scatter-add": partial(_scatter, True)},
    ),
}
