"""Plans calls to BLAS and LAPACK. These are SciPy's, as in JAX, so signs and phases are the same."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from safeexec.quimb._autodiff.cpu import control_kernels, layout
from safeexec.quimb._autodiff.cpu.assembler import NUMBER, Address, Assembler, View, instruction
from safeexec.quimb._autodiff.cpu.loops import Loops

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
#: Workspace for each row or column, so that LAPACK can work in blocks.
_BLOCKING = 64


def routine(assembler: Assembler, library: str, name: str, dtype: np.dtype[Any], count: int) -> Address:
    return assembler.kernel(control_kernels.fortran_call, f"{library}.{_PREFIXES[dtype.char]}{name}", count)


def _by_reference(assembler: Assembler, *arguments: Any) -> list[Any]:
    """A 64-bit word serves for a character and for an integer of either width."""
    plain = [
        ord(each) if isinstance(each, str) else each for each in arguments if not isinstance(each, tuple)
    ]
    buffer, start = assembler.constant(np.array(plain, "<i8"))
    places = iter(range(start, start + 8 * len(plain), 8))
    return [each if isinstance(each, tuple) else (buffer, next(places)) for each in arguments]


def gemm_arguments(
    assembler: Assembler, dtype: np.dtype[Any], m: int, left: View, right: View, out: Address
) -> list[Address]:
    """For `m` rows of a product in C order. Both operands have the axes (free, summed)."""
    ((_, row_step),), ((depth, left_step),) = left.layout
    ((n, column_step),), ((_, right_step),) = right.layout
    one, zero = (assembler.constant(np.array(value, dtype)) for value in (1, 0))
    # Fortran sees every matrix transposed, so the operands change places.
    flags = ("N" if step == dtype.itemsize else "T" for step in (column_step, left_step))
    leading = [max(steps) // dtype.itemsize for steps in ((column_step, right_step), (row_step, left_step))]
    return _by_reference(
        assembler, *flags, n, m, depth, one, right[:2], leading[0], left[:2], leading[1], zero, out, n
    )


def _swapped(view: View) -> View:
    return view._replace(layout=(*view.layout[:-2], view.layout[-1], view.layout[-2]))


class Lapack:
    """Plans one decomposition or solve, of a copy of the matrices `x` that LAPACK may overwrite."""

    def __init__(self, assembler: Assembler, loops: Loops, x: View, dtype: np.dtype[Any]) -> None:
        self._assembler, self._loops, self._dtype = assembler, loops, dtype
        self._real = np.empty(0, dtype).real.dtype
        *batch, self._m, self._n = map(layout.size_of, x.layout)
        self._batch = tuple(batch)
        self._matrices = self._by_columns(x)

    def _by_columns(self, x: View) -> View:
        return _swapped(self._loops.copy(_swapped(x), self._dtype))

    def _work(self, count: int, itemsize: int) -> Address:
        return self._assembler.temporary(count * itemsize), 0

    def _words(self) -> View:
        """One for each matrix."""
        return self._loops.empty(self._batch, np.dtype(np.int64))

    def _each(self, kernel: Address, *arguments: View | Address) -> None:
        """An instruction for each matrix. Views move on from one to the next, and addresses stay."""
        axes = len(self._batch)
        steps = [layout.merged(x.layout[:axes]) if axes and isinstance(x, View) else () for x in arguments]
        for at in range(math.prod(self._batch)):
            moved = zip(arguments, steps, strict=True)
            self._assembler.emit(
                kernel, *((x[0], x[1] + at * step[0][1] if step else x[1]) for x, step in moved)
            )

    def _call(self, library: str, name: str, *arguments: View | Address | int | str) -> None:
        kernel = routine(self._assembler, library, name, self._dtype, len(arguments))
        self._each(kernel, *_by_reference(self._assembler, *arguments))

    def _iterate(self, name: str, arguments: Sequence[Any], results: Sequence[tuple[View, int]]) -> None:
        """Call a routine that may fail. As in JAX its results, each with its size in bytes, are then NaN."""
        real, flag, status = self._real, self._words(), self._words()
        length = NUMBER, self._m * self._n * self._dtype.itemsize // real.itemsize
        self._each(
            self._assembler.kernel(control_kernels.clear_unless_finite, real), flag, self._matrices, length
        )
        self._call("lapack", name, *arguments, status)
        spoil = self._assembler.kernel(control_kernels.nan_if_failed, real)
        for result, size in results:
            self._each(spoil, flag, status, result, (NUMBER, size // real.itemsize))

    def svd(self) -> list[View]:
        m, n, k, size = self._m, self._n, min(self._m, self._n), self._dtype.itemsize
        u, vh = (
            _swapped(self._loops.empty((*self._batch, *shape), self._dtype)) for shape in ((k, m), (n, k))
        )
        s = self._loops.empty((*self._batch, k), self._real)
        length = 4 * k * k + 7 * k + _BLOCKING * (m + n)
        reals = [self._work(5 * k * k + 7 * k + 2 * m * n, size // 2)] if self._dtype.kind == "c" else []
        work: Any = self._work(length, size), length, *reals, self._work(8 * k, 8)
        results = [(u, m * k * size), (s, k * self._real.itemsize), (vh, k * n * size)]
        self._iterate("gesdd", ["S", m, n, self._matrices, m, s, u, m, vh, k, *work], results)
        return [u, s, vh]

    def eigh(self, lower: bool) -> list[View]:
        n, size, is_complex = self._n, self._dtype.itemsize, self._dtype.kind == "c"
        values = self._loops.empty((*self._batch, n), self._real)
        length = 2 * n * n + (6 + _BLOCKING) * n + 1
        reals = (self._work(length, self._real.itemsize), length) if is_complex else ()
        work: Any = self._work(length, size), length, *reals, self._work(3 + 5 * n, 8), 3 + 5 * n
        arguments = ["V", "L" if lower else "U", n, self._matrices, n, values, *work]
        results = [(self._matrices, n * n * size), (values, n * self._real.itemsize)]
        self._iterate("heevd" if is_complex else "syevd", arguments, results)
        return [self._matrices, values]

    def qr(self) -> list[View]:
        m, n, q, dtype = self._m, self._n, self._matrices, self._dtype
        scales = self._loops.empty((*self._batch, n), dtype)
        work = self._work(_BLOCKING * n, dtype.itemsize), _BLOCKING * n, self._words()
        self._call("lapack", "geqrf", m, n, q, m, scales, *work)
        r = _swapped(self._loops.empty((*self._batch, n, n), dtype))
        zero = self._assembler.constant(np.zeros((), dtype))
        self._call("lapack", "laset", "L", n, n, zero, zero, r, n)
        self._call("lapack", "lacpy", "U", n, n, q, m, r, n)
        self._call("lapack", "ungqr" if dtype.kind == "c" else "orgqr", m, n, n, q, m, scales, *work)
        return [q, r]

    def solved(self, a: View, lower: bool, unit_diagonal: bool) -> View:
        """The matrices, divided from the left by the triangular `a`."""
        m, n, one = self._m, self._n, self._assembler.constant(np.ones((), self._dtype))
        flags = "L", "L" if lower else "U", "N", "U" if unit_diagonal else "N"
        self._call("blas", "trsm", *flags, m, n, one, self._by_columns(a), m, self._matrices, m)
        return self._matrices

    def squared(self, count: View) -> View:
        """The one matrix, squared as often as `count` says."""
        n, x, square = self._n, self._matrices[:2], self._work(self._n**2, self._dtype.itemsize)
        one, zero = (self._assembler.constant(np.array(value, self._dtype)) for value in (1, 0))
        words: list[Address] = []
        calls: list[Any] = [
            ("blas", "gemm", "N", "N", n, n, n, one, x, n, x, n, zero, square, n),
            ("lapack", "lacpy", "A", n, n, square, n, x, n),
        ]
        for library, name, *arguments in calls:
            kernel = routine(self._assembler, library, name, self._dtype, len(arguments))
            words += instruction(kernel, _by_reference(self._assembler, *arguments))
        self._assembler.emit(self._assembler.kernel(control_kernels.repeat, self._real), count[:2], *words)
        return self._matrices
