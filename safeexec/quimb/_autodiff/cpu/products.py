"""Plans contractions: which kernel computes one, in what tiles, and how its result is laid out."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._autodiff.cpu import contraction_kernel, fortran, layout
from safeexec.quimb._autodiff.cpu.assembler import NUMBER, Address, Assembler, View
from safeexec.quimb._autodiff.cpu.contraction_kernel import BLOCK
from safeexec.quimb._autodiff.cpu.layout import Axis, Layout
from safeexec.quimb._autodiff.cpu.loops import Loops
from safeexec.quimb._llvm import linker

#: Below this many multiplications, the choice of kernel hardly matters, so few variants are used.
_TINY = 512
#: BLAS repays the copies that it needs once every side of the product is this long, for real and for
#: complex numbers. The kernel's complex tiles load a factor for each multiply-add, so they lose sooner.
_BLAS_SIDE = {"f": 256, "c": 96}
#: The real multiplications that repay handing work to another thread.
_PER_PIECE = 1 << 18
#: A piece with this many rows keeps them in the cache, and repays gathering its columns.
_ROWS_PER_PIECE = 96
_MOST_PIECES = 64
_MOST_COLUMNS = 1024


class _Stride(NamedTuple):
    """One stride of a free axis: of the axis `label`, at `position` among its strides."""

    size: int
    stride: int
    label: int
    position: int


class _Matrices(NamedTuple):
    batch: Axis
    summed: Axis
    #: From the longest stride to the shortest.
    free: list[_Stride]

    @property
    def size(self) -> int:
        return math.prod(factor.size for factor in self.free)


class _Tiling(NamedTuple):
    cycles: float
    height: int
    width: int
    run: int
    packs: bool
    #: How many of the right operand's free factors are looped over with the batch.
    outer: int


class _ProductForm(NamedTuple):
    """What all contractions of operands with the same layouts have in common."""

    kernel: Address
    tables: Address
    is_swapped: bool
    pieces: list[tuple[Address, ...]]
    result: Layout
    multiplications: int


def _axis(factors: Sequence[_Stride]) -> Axis:
    return layout.merged([tuple([factor[:2] for factor in factors])])


def _split(labels: Any, layouts: Sequence[Layout]) -> tuple[list[_Stride], list[_Matrices]]:
    """The factors of the batch, and each operand's axes by their role."""
    sides = [dict(zip(*pair, strict=True)) for pair in zip(labels, layouts, strict=False)]
    larger = max(sides, key=lambda side: math.prod(map(layout.size_of, side.values())))
    shared = [label for label in sides[0] if label in sides[1] and larger[label]]
    shared.sort(key=lambda label: -abs(larger[label][-1][1]))
    batch, summed = ([label for label in shared if (label in labels[2]) == kept] for kept in (True, False))
    operands = []
    for side in sides:
        free = [
            _Stride(*each, label, at)
            for label, axis in side.items()
            if label not in shared
            for at, each in enumerate(axis)
        ]
        free.sort(key=lambda factor: -abs(factor.stride))
        batch_axis, summed_axis = (layout.merged(side[label] for label in group) for group in (batch, summed))
        operands.append(_Matrices(batch_axis, summed_axis, free))
    return [_Stride(layout.size_of(larger[label]), 0, label, 0) for label in batch], operands


def _result_layout(labels: Sequence[int], factors: Sequence[_Stride], itemsize: int) -> Layout:
    """The layout of an array that has `factors` in C order."""
    axes = defaultdict(list)
    for factor in reversed(factors):
        axes[factor.label].append((factor.position, ((factor.size, itemsize),)))
        itemsize *= factor.size
    return tuple(layout.merged(axis for _, axis in sorted(axes[label])) for label in labels)


def _power_of_two_within(number: int) -> int:
    return 1 << number.bit_length() - 1


def _tiling(left: _Matrices, right: _Matrices, dtype: np.dtype[Any]) -> _Tiling:
    """The tiles for vectors along the right operand's free axes, with a rough cost."""
    m, n, depth, parts = left.size, right.size, layout.size_of(left.summed), 1 + (dtype.kind == "c")
    per_vector = linker.vector_bytes() // dtype.itemsize
    is_tiny = m * n * depth < _TINY
    widest = 4 if is_tiny else per_vector * (3 - parts)
    innermost = _axis(right.free)[-1:]
    contiguous = innermost[0][0] if innermost and innermost[0][1] == dtype.itemsize and not is_tiny else 1
    enough = contiguous if contiguous >= per_vector else _MOST_COLUMNS
    outer, columns = len(right.free), 1
    while outer and columns < min(enough, _MOST_COLUMNS):
        outer -= 1
        columns *= right.free[outer].size
    width = min(widest, _power_of_two_within(columns))
    if width > per_vector and -columns % width >= per_vector and columns < 4 * width:
        width = per_vector
    vectors = -(-width // per_vector)
    height = min(4 if is_tiny else 8 // (vectors * parts), _power_of_two_within(m))
    if height == 4 and parts == 1 and m >= _ROWS_PER_PIECE // 2 and depth >= 32:
        height = 6  # twelve sums hide the latency of a multiply-add, and still fit in the registers
    run = width if columns <= contiguous else math.gcd(contiguous, width)
    packs = (run < width or height == 6) and 2 * height <= m and depth <= BLOCK and not is_tiny
    row_tiles = -(-m // height)
    per_tile = max(4, height * parts * vectors * 0.7) * depth + 2 * height + 10
    gathering = width // run * depth * (1 if packs else row_tiles)
    return _Tiling(
        n // columns * -(-columns // width) * (row_tiles * per_tile + gathering),
        height,
        width,
        run,
        packs,
        outer,
    )


def _pieces(count: int, work: int, shortest: int = 1, tile: int = 1) -> list[tuple[int, int]]:
    """Ranges that cover `count`, for threads. They depend on the work alone, so results do too."""
    pieces = _power_of_two_within(max(1, min(count // shortest, work // _PER_PIECE, _MOST_PIECES)))
    return list(itertools.pairwise([*(count // tile * at // pieces * tile for at in range(pieces)), count]))


def _blocks(count: int, m: int, n: int, work: int, tiling: _Tiling) -> list[tuple[Address, ...]]:
    """The arguments of each piece of `count` products of `m` rows and `n` columns. One piece needs none."""
    work = min(work, _MOST_PIECES * _PER_PIECE)
    rows = _pieces(m, work, _ROWS_PER_PIECE, tiling.height)
    matrices = _pieces(count, work // len(rows))
    columns = _pieces(n, work // (len(rows) * len(matrices)), tiling.width, tiling.width)
    blocks = [(*b, *i, *j) for i in rows for b in matrices for j in columns]
    return [tuple((NUMBER, bound) for bound in block) for block in blocks] if len(blocks) > 1 else [()]


def _real_work(multiplications: int, dtype: np.dtype[Any]) -> int:
    return multiplications * (4 if dtype.kind == "c" else 1)


class Products:
    def __init__(self, assembler: Assembler, loops: Loops) -> None:
        self._assembler, self._loops = assembler, loops
        self._forms: dict[Any, _ProductForm | None] = {}

    def contract(self, labels: Any, size: int, dtype: np.dtype[Any], left: View, right: View) -> View:
        """`labels` has those of the operands and of the result, which has `size` elements."""
        key = labels, dtype, left.layout, right.layout
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(*key))
        result = self._assembler.temporary(size * dtype.itemsize)
        if form is None:
            return View(result, 0, self._by_blas(labels, dtype, result, left, right))
        operands = (right[:2], left[:2]) if form.is_swapped else (left[:2], right[:2])
        calls = [(form.tables, (result, 0), *operands, *piece) for piece in form.pieces]
        self._assembler.emit_independent(form.kernel, calls, _real_work(form.multiplications, dtype))
        self._assembler.multiplications += form.multiplications
        return View(result, 0, form.result)

    def _form(self, labels: Any, dtype: np.dtype[Any], *layouts: Layout) -> _ProductForm | None:
        """None if BLAS is better."""
        batch, (left, right) = _split(labels, layouts)
        m, n, depth = left.size, right.size, layout.size_of(left.summed)
        if min(m, n, depth) >= _BLAS_SIDE[dtype.kind] or (depth > BLOCK and min(m, n) > 16):
            return None
        work = layout.size_of(left.batch) * m * n * depth
        if work == depth >= 64 and (form := self._dot(left.summed, right.summed, dtype, len(labels[2]))):
            return form
        choices = [m > n] if m * n * depth < _TINY else [False, True]
        tiling, is_swapped = min(
            (_tiling(right, left, dtype) if swap else _tiling(left, right, dtype), swap) for swap in choices
        )
        left, right = (right, left) if is_swapped else (left, right)
        outer, columns = right.free[: tiling.outer], right.free[tiling.outer :]
        repeats = tuple((factor.size, 0) for factor in outer)
        batches = layout.offsets(left.batch + repeats), layout.offsets(right.batch + _axis(outer))
        inner = layout.offsets(left.summed), layout.offsets(right.summed)
        tables = contraction_kernel.tables(
            layout.offsets(_axis(left.free)), layout.offsets(_axis(columns)), inner, batches
        )
        pieces = _blocks(
            len(batches[0]), left.size, layout.size_of(_axis(columns)), _real_work(work, dtype), tiling
        )
        variant = *tiling[1:5], depth > BLOCK, len(pieces) > 1
        return _ProductForm(
            self._assembler.kernel(contraction_kernel.contraction, dtype, *variant),
            self._assembler.constant(tables),
            is_swapped,
            pieces,
            _result_layout(labels[2], [*batch, *outer, *left.free, *columns], dtype.itemsize),
            work,
        )

    def _dot(self, left: Axis, right: Axis, dtype: np.dtype[Any], ndim: int) -> _ProductForm | None:
        length = layout.size_of(left)
        if left != ((length, dtype.itemsize),) or right not in (left, ((length, 0),)):
            return None
        kernel = self._assembler.kernel(
            contraction_kernel.dot, dtype, 128 // dtype.itemsize, int(right == left)
        )
        return _ProductForm(
            kernel, self._assembler.constant(np.array([length])), False, [()], ((),) * ndim, length
        )

    def _matrices(self, view: View, operand: _Matrices, dtype: np.dtype[Any]) -> View:
        """The operand as (batch, free, summed), in a layout that BLAS takes."""
        free, summed = _axis(operand.free), operand.summed
        if len(free) == len(summed) == 1:
            near, far = sorted([*free, *summed], key=lambda pair: pair[1])
            if near[1] == dtype.itemsize and far[1] >= near[0] * near[1] and far[1] % near[1] == 0:
                return view._replace(layout=(operand.batch, free, summed))
        if abs(summed[-1][1]) < abs(free[-1][1]):
            return self._loops.copy(view._replace(layout=(operand.batch, free, summed)), dtype)
        copy = self._loops.copy(view._replace(layout=(operand.batch, summed, free)), dtype)
        return copy._replace(layout=(copy.layout[0], copy.layout[2], copy.layout[1]))

    def _by_blas(self, labels: Any, dtype: np.dtype[Any], result: int, *views: View) -> Layout:
        batch, operands = _split(labels, [view.layout for view in views])
        # Threads share out the rows, so the operand with more of them goes on the left.
        pairs = sorted(zip(views, operands, strict=True), key=lambda pair: -pair[1].size)
        left, right = (self._matrices(*pair, dtype) for pair in pairs)
        ((m, row_stride),), ((depth, _),), ((n, _),) = left.layout[1], left.layout[2], right.layout[1]
        work = _real_work(m * n * depth, dtype)
        calls = []
        for at, starts in enumerate(
            zip(*(layout.offsets(v.layout[0]).tolist() for v in (left, right)), strict=True)
        ):
            for first, last in _pieces(m, work, shortest=max(128, m // 16)):
                rows = View(left.buffer, left.offset + starts[0] + first * row_stride, left.layout[1:])
                columns = View(right.buffer, right.offset + starts[1], right.layout[1:])
                out = result, (at * m + first) * n * dtype.itemsize
                calls.append(fortran.gemm_arguments(self._assembler, dtype, last - first, rows, columns, out))
        kernel = fortran.routine(self._assembler, "blas", "gemm", dtype, len(calls[0]))
        self._assembler.emit_independent(kernel, calls, work * layout.size_of(left.layout[0]))
        self._assembler.multiplications += layout.size_of(left.layout[0]) * m * n * depth
        return _result_layout(labels[2], [*batch, *pairs[0][1].free, *pairs[1][1].free], dtype.itemsize)
