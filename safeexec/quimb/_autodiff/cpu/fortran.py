"""Plans calls to BLAS and LAPACK. These are SciPy's, as in JAX, so signs and phases are the same."""

import math
from typing import Any

import numpy as np

from safeexec.quimb._autodiff.cpu import control_kernels, layout
from safeexec.quimb._autodiff.cpu.assembler import Address, Assembler, View
from safeexec.quimb._autodiff.cpu.loops import Loops

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
#: Workspace for each row or column, so that LAPACK can work in blocks.
_BLOCKING = 64


def routine(assembler: Assembler, library: str, name: str, dtype: np.dtype[Any], count: int) -> Address:
    return assembler.kernel(control_kernels.fortran_call, f"{library}.{_PREFIXES[dtype.char]}{name}", count)


def _by_reference(assembler: Assembler, *arguments: Address | int | str) -> list[Address]:
    """A 64-bit word serves for a character and for an integer of either width."""
    plain = [
        ord(each) if isinstance(each, str) else each for each in arguments if not isinstance(each, tuple)
    ]
    buffer, start = assembler.constant(np.array(plain, "<i8"))
    places = iter(range(start, start + 8 * len(plain), 8))
    return [each[:2] if isinstance(each, tuple) else (buffer, next(places)) for each in arguments]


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
    """The results of one "lapack" node, from a copy of its input that LAPACK may overwrite."""

    def __init__(self, assembler: Assembler, loops: Loops, x: View, dtype: np.dtype[Any]) -> None:
        self._assembler, self._loops, self._dtype = assembler, loops, dtype
        self._real = np.empty(0, dtype).real.dtype
        *batch, self._m, self._n = map(layout.size_of, x.layout)
        self._batch = tuple(batch)
        self._matrices = _swapped(loops.copy(_swapped(x), dtype))
        self._status = loops.empty(self._batch, np.dtype(np.int64))

    def results(self, name: str) -> list[View]:
        if name.startswith("eigh"):
            return self._eigh("L" if name == "eigh_lower" else "U")
        return {"svd": self._svd, "qr": self._qr, "upper_inverse": self._upper_inverse}[name]()

    def _work(self, count: int, itemsize: int) -> Address:
        return self._assembler.temporary(count * itemsize), 0

    def _call(self, name: str, *arguments: View | Address | int | str) -> None:
        """Once for each matrix. Views move on from one to the next, and workspaces stay."""
        arguments = (*arguments, self._status)
        kernel = routine(self._assembler, "lapack", name, self._dtype, len(arguments))
        first = _by_reference(
            self._assembler, *(each[:2] if isinstance(each, View) else each for each in arguments)
        )
        steps = [
            layout.merged(each.layout[: len(self._batch)]) if isinstance(each, View) else ()
            for each in arguments
        ]
        for at in range(math.prod(self._batch)):
            moved = zip(first, steps, strict=True)
            self._assembler.emit(
                kernel,
                *((buffer, offset + at * step[0][1] if step else offset) for (buffer, offset), step in moved),
            )

    def _svd(self) -> list[View]:
        m, n, k, size = self._m, self._n, min(self._m, self._n), self._dtype.itemsize
        u, vh = (
            _swapped(self._loops.empty((*self._batch, *shape), self._dtype)) for shape in ((k, m), (n, k))
        )
        s = self._loops.empty((*self._batch, k), self._real)
        length = 4 * k * k + 7 * k + _BLOCKING * (m + n)
        reals = [self._work(5 * k * k + 7 * k + 2 * m * n, size // 2)] if self._dtype.kind == "c" else []
        work: Any = self._work(length, size), length, *reals, self._work(8 * k, 8)
        self._call("gesdd", "S", m, n, self._matrices, m, s, u, m, vh, k, *work)
        return [u, s, vh, self._status]

    def _eigh(self, triangle: str) -> list[View]:
        n, is_complex = self._n, self._dtype.kind == "c"
        values = self._loops.empty((*self._batch, n), self._real)
        length = 2 * n * n + (6 + _BLOCKING) * n + 1
        reals = (self._work(length, self._real.itemsize), length) if is_complex else ()
        work: Any = (
            self._work(length, self._dtype.itemsize),
            length,
            *reals,
            self._work(3 + 5 * n, 8),
            3 + 5 * n,
        )
        self._call("heevd" if is_complex else "syevd", "V", triangle, n, self._matrices, n, values, *work)
        return [self._matrices, values, self._status]

    def _qr(self) -> list[View]:
        m, n, q = self._m, self._n, self._matrices
        scales = self._loops.empty((*self._batch, n), self._dtype)
        work = self._work(_BLOCKING * n, self._dtype.itemsize), _BLOCKING * n
        self._call("geqrf", m, n, q, m, scales, *work)
        top = ((n, self._dtype.itemsize),) if n > 1 else ()
        r = self._loops.copy(q._replace(layout=(*q.layout[:-2], top, q.layout[-1])), self._dtype)
        self._call("ungqr" if self._dtype.kind == "c" else "orgqr", m, n, n, q, m, scales, *work)
        return [q, r]

    def _upper_inverse(self) -> list[View]:
        self._call("trtri", "U", "N", self._n, self._matrices, self._n)
        return [self._matrices]
