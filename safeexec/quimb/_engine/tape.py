"""Runs thousands of tiny contractions in one loop, whose instructions are data.

XLA spends tens of milliseconds compiling a contraction however small it is. Here every number has a slot in
one buffer, and the contractions become a table of `buffer[out] += buffer[left] * buffer[right]`, ordered so
that each row of the table reads only what earlier rows finished. Reading the table backwards gives the
gradient. The loop compiles in the same time whatever the table holds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from safeexec.quimb._engine.nodes import FLOATING, Node, Value

Slots = NDArray[np.int32]

#: Above this many multiplications, a kernel of XLA's own repays its compile time within a typical run.
_MOST_WORK = 1024
_ROW_WIDTH = 64
#: The buffer starts with these numbers. Padding multiplies the first by itself and adds it to itself.
_PREAMBLE = (0, 1, -1)
_ONE, _MINUS_ONE = np.int32(1), np.int32(2)


def _broadcast(slots: Slots, shape: Any, broadcast_dimensions: Any, **_: Any) -> Slots:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(slots, tuple(added)), shape)


def _slice(slots: Slots, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Slots:
    return slots[tuple(map(slice, start_indices, limit_indices, strides or [1] * slots.ndim))]


#: Operations that only move numbers cost nothing: they are applied to the slots.
_VIEWS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "convert_element_type": lambda slots, **_: slots,
    "reshape": lambda slots, dimensions, **_: slots if dimensions is None else slots.transpose(dimensions),
    "slice": _slice,
    "squeeze": lambda slots, **_: slots,
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "transpose": lambda slots, permutation, **_: slots.transpose(permutation),
}


def _contraction(out: Slots, left: Slots, right: Slots, dimension_numbers: Any, **_: Any) -> list[Any]:
    def matrices(slots: Slots, summed: Sequence[int], batch: Sequence[int]) -> Slots:
        free = [axis for axis in range(slots.ndim) if axis not in summed and axis not in batch]
        moved = slots.transpose(*summed, *batch, *free)
        sizes = moved.shape[: len(summed)], moved.shape[len(summed) : len(summed) + len(batch)]
        return moved.reshape(*(int(np.prod(part)) for part in sizes), -1)

    summed, batch = dimension_numbers
    left, right = matrices(left, summed[0], batch[0]), matrices(right, summed[1], batch[1])
    return [(out.reshape(*left.shape[1:], -1), left[..., None], right[..., None, :])]


#: Each gives triples of slots (out, left, right) that broadcast together.
_PRODUCTS: dict[str, Callable[..., list[Any]]] = {
    "add": lambda out, left, right, **_: [(out, left, _ONE), (out, right, _ONE)],
    "conj": lambda out, slots, **_: [(out, slots, _ONE)],
    "dot_general": _contraction,
    "mul": lambda out, left, right, **_: [(out, left, right)],
    "neg": lambda out, slots, **_: [(out, slots, _MINUS_ONE)],
    "reduce_sum": lambda out, slots, axes, **_: [(np.expand_dims(out, tuple(axes)), slots, _ONE)],
    "sub": lambda out, left, right, **_: [(out, left, _ONE), (out, right, _MINUS_ONE)],
}


def fits(node: Node) -> bool:
    """Whether a tape can, and should, hold `node`."""
    if node.name not in _PRODUCTS and node.name not in _VIEWS:
        return False
    dtype = node.outputs[0].dtype
    alike = all(v.dtype == dtype and v.size and not v.inlined for v in (*node.inputs, *node.outputs))
    return alike and dtype in FLOATING and node.work <= _MOST_WORK


def _round_up(count: int) -> int:
    """Round to a power of two, so that tapes of about one length share a program."""
    return 1 << max(count - 1, 0).bit_length()


class Tape:
    """The table for `nodes`, which are in dependency order and read only each other and `inputs`."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Value]) -> None:
        self.slots: dict[Value, Slots] = {}
        self._used = len(_PREAMBLE)
        for value in inputs:
            self._allocate(value)
        depth = dict.fromkeys(inputs, 0)
        layers: dict[int, list[Slots]] = defaultdict(list)
        conjugates = any(node.name == "conj" for node in nodes)
        for node in nodes:
            (out,) = node.outputs
            operands = [self.slots[value] for value in node.inputs]
            depth[out] = max(depth[value] for value in node.inputs)
            if node.name in _VIEWS:
                self.slots[out] = np.reshape(_VIEWS[node.name](*operands, **node.params), out.shape)
                continue
            depth[out] += 1
            for triple in _PRODUCTS[node.name](self._allocate(out), *operands, **node.params):
                columns = (*triple, node.name == "conj") if conjugates else triple
                entries = np.empty((len(columns), *np.broadcast(*triple).shape), np.int32)
                for index, column in enumerate(columns):
                    entries[index] = column
                layers[depth[out]].append(entries.reshape(len(columns), -1))

        rows = np.concatenate([_rows(np.concatenate(layers[level], 1)) for level in sorted(layers)])
        self.length = np.array(len(rows), np.int32)
        self.table = np.pad(rows, [(0, _round_up(len(rows)) - len(rows)), (0, 0), (0, 0)])
        self.buffer_size = _round_up(self._used)

    def _allocate(self, value: Value) -> Slots:
        start, self._used = self._used, self._used + value.size
        self.slots[value] = np.arange(start, self._used, dtype=np.int32).reshape(value.shape)
        return self.slots[value]


def _rows(entries: Slots) -> Slots:
    padded = np.pad(entries, [(0, 0), (0, -entries.shape[1] % _ROW_WIDTH)])
    return padded.reshape(len(entries), -1, _ROW_WIDTH).swapaxes(0, 1)


def play(inputs: Sequence[Any], buffer_size: int, table: Any, length: Any) -> Any:
    """Return the filled buffer. `inputs` hold the tape's input values, in order."""
    parts = [np.array(_PREAMBLE, inputs[0].dtype), *(array.ravel() for array in inputs)]
    start = jnp.concatenate(parts)
    return _run(jnp.pad(start, (0, buffer_size - start.size)), table, length)


def take(array: Any, indices: Any) -> Any:
    """`array[indices]`, without the checks that indices made here do not need."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _accumulate(array: Any, indices: Any, values: Any) -> Any:
    return array.at[indices.ravel()].add(
        values.ravel(), mode="promise_in_bounds", wrap_negative_indices=False
    )


def _conjugate_marked(row: Any, values: Any) -> Any:
    return jnp.where(row[3] != 0, values.conj(), values) if len(row) > 3 else values


def _forward_row(table: Any, index: Any, buffer: Any) -> Any:
    row = take(table, index)
    return _accumulate(buffer, row[0], _conjugate_marked(row, take(buffer, row[1]) * take(buffer, row[2])))


def _backward_row(table: Any, last: Any, buffer: Any, index: Any, cotangents: Any) -> Any:
    row = take(table, last - index)
    incoming = _conjugate_marked(row, take(cotangents, row[0]))
    return _accumulate(cotangents, row[1:3], incoming[None] * take(buffer, row[2:0:-1]))


def _forward(buffer: Any, table: Any, length: Any) -> Any:
    return jax.lax.fori_loop(np.int32(0), length, partial(_forward_row, table), buffer)


def _forward_and_keep(buffer: Any, table: Any, length: Any) -> Any:
    filled = _forward(buffer, table, length)
    return filled, (filled, table, length)


def _backward(kept: Any, cotangents: Any) -> Any:
    buffer, table, length = kept
    step = partial(_backward_row, table, length - 1, buffer)
    return jax.lax.fori_loop(np.int32(0), length, step, cotangents), None, None


_run = jax.custom_vjp(_forward)
_run.defvjp(_forward_and_keep, _backward)
