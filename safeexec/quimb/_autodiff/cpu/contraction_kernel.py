"""A batch of matrix products whose operands are read through tables of offsets, so nothing is transposed.

    out[b, i, j] = sum over k of left[batch[b] + row[i] + inner[k]] * right[batch[b] + inner[k] + column[j]]

A tile of the result is kept in vector registers. The last tile in each direction moves back to overlap the
one before it, so no tile is partial. Each sum runs over k in order, so the tile's size does not affect
rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safeexec.quimb._llvm.language import (
    Expression,
    Kernel,
    Pointer,
    Register,
    joined,
    scalar_type,
    vector_type,
)

Offsets = NDArray[np.int64]

#: Longer sums are added up in blocks of this length, which keeps their rounding error small.
BLOCK = 512


def tables(
    rows: Offsets, columns: Offsets, inner: tuple[Offsets, Offsets], batch: tuple[Offsets, Offsets]
) -> Offsets:
    """What `contraction` reads. `inner` and `batch` have offsets into the left operand and into the right."""
    sizes = len(rows), len(columns), len(inner[0]), len(batch[0])
    return np.concatenate([sizes, rows, columns, *inner, *batch])


def contraction(
    kernel: Kernel,
    dtype: np.dtype[Any],
    height: int,
    width: int,
    run: int,
    packs: bool,
    is_long: bool,
    is_piece: bool,
) -> None:
    """Arguments: the tables, out, left, right, and for a piece its ranges of the batch, rows and columns.

    A tile is `height` by `width`. Columns of the right operand lie side by side in groups of `run`. With
    `packs`, a tile's columns are first copied together, for all rows to use. `is_long` admits sums over
    `BLOCK`.
    """
    element, parts = scalar_type(dtype), 1 + (dtype.kind == "c")
    lanes, tile_bytes = width * parts, width * dtype.itemsize
    sizes, out, left, right = (kernel.arguments.pointer(index) for index in range(4))
    m, n, depth, count = (sizes[index] for index in range(4))
    rows = sizes.after_words(4)
    columns = rows.after_words(m)
    left_inner = columns.after_words(n)
    right_inner = left_inner.after_words(depth)
    left_batch = right_inner.after_words(depth)
    right_batch = left_batch.after_words(count)
    zero = kernel.constant(element, *[0.0] * lanes)
    panel = kernel.allocate(vector_type(element, lanes), BLOCK) if packs else None

    def block_of_sums(
        starts: list[Pointer],
        right_row: Callable[[Expression], Expression],
        first: Expression | int,
        last: Expression,
    ) -> list[Expression]:
        # A complex row has two sums: the right operand times the left's real part, and times its imaginary.
        sums = [[Register(kernel, zero) for _ in range(parts)] for _ in starts]
        for k in kernel.loop(last, start=first):
            vector, offset = right_row(k), left_inner[k]
            for start, row in zip(starts, sums, strict=True):
                for part, total in enumerate(row):
                    factor = (start + offset + part * dtype.itemsize // 2).load(element)
                    total.set(factor.repeated(lanes).intrinsic("fmuladd", vector, total.get()))
        if parts == 1:
            return [total.get() for (total,) in sums]
        signs, swap = kernel.constant(element, *[-1.0, 1.0] * width), [lane ^ 1 for lane in range(lanes)]
        return [imag.get().shuffle(swap).intrinsic("fmuladd", signs, real.get()) for real, imag in sums]

    def tile(starts: list[Pointer], right_row: Callable[[Expression], Expression]) -> list[Expression]:
        if not is_long:
            return block_of_sums(starts, right_row, 0, depth)
        totals = [Register(kernel, zero) for _ in starts]
        for first in kernel.loop(depth, step=BLOCK):
            block = block_of_sums(starts, right_row, first, (first + BLOCK).at_most(depth))
            for total, addend in zip(totals, block, strict=True):
                total.set(total.get() + addend)
        return [total.get() for total in totals]

    def reader(matrix: Pointer, column: Expression) -> Callable[[Expression], Expression]:
        """How to read one row of a tile's columns."""
        groups = [matrix + columns[column + step] for step in range(0, width, run)]

        def gathered(k: Expression) -> Expression:
            offset = right_inner[k]
            return joined([(group + offset).load(element, run * parts) for group in groups])

        if panel is None:
            return gathered
        for k in kernel.loop(depth):
            (panel + k * tile_bytes).store(gathered(k))
        return lambda k: (panel + k * tile_bytes).load(element, lanes)

    bounds: list[Any] = [kernel.arguments[at] for at in range(4, 10)] if is_piece else [0, count, 0, m, 0, n]
    first_matrix, last_matrix, top, bottom, first_column, last_column = bounds
    for b in kernel.loop(last_matrix, start=first_matrix):
        left_matrix, right_matrix = left + left_batch[b], right + right_batch[b]
        for j in kernel.loop(last_column, start=first_column, step=width):
            column = j.at_most(last_column - width)
            right_row = reader(right_matrix, column)
            for i in kernel.loop(bottom, start=top, step=height):
                row = i.at_most(bottom - height)
                starts = [left_matrix + rows[row + step] for step in range(height)]
                corner = out + ((b * m + row) * n + column) * dtype.itemsize
                for step, result in enumerate(tile(starts, right_row)):
                    (corner + n * (step * dtype.itemsize)).store(result)


def dot(kernel: Kernel, dtype: np.dtype[Any], width: int, right_step: int) -> None:
    """A long inner product. Arguments: the length, out, left, right.

    The left operand is contiguous. So is the right, unless `right_step` is 0 and it is one number.
    """
    element, parts = scalar_type(dtype), 1 + (dtype.kind == "c")
    length = kernel.arguments.pointer(0)[0]
    out, left, right = (kernel.arguments.pointer(index) for index in range(1, 4))

    def sum_of_products(first: Expression, last: Expression, step: int) -> Expression:
        lanes = step * parts
        sums = [Register(kernel, kernel.constant(element, *[0.0] * lanes)) for _ in range(parts)]
        for k in kernel.loop(last, start=first, step=step):
            x = (left + k * dtype.itemsize).load(element, lanes)
            y = (right + k * dtype.itemsize).load(element, lanes) if right_step else None
            y = y or joined([right.load(element, parts)] * step)
            for part, total in enumerate(sums):
                factor = y.shuffle([lane ^ 1 for lane in range(lanes)]) if part else y
                total.set(x.intrinsic("fmuladd", factor, total.get()))
        halves = [total.get() for total in sums]
        while halves[0].lanes > parts:
            lanes //= 2
            halves = [half.shuffle(range(lanes)) + half.shuffle(range(lanes, 2 * lanes)) for half in halves]
        if parts == 1:
            return halves[0]
        real, imag = halves
        return joined([real.shuffle([0]) - real.shuffle([1]), imag.shuffle([0]) + imag.shuffle([1])])

    whole = length & -width
    total = Register(kernel, sum_of_products(whole, length, 1))
    for first in kernel.loop(whole, step=BLOCK * width):
        total.set(total.get() + sum_of_products(first, (first + BLOCK * width).at_most(whole), width))
    out.store(total.get())
