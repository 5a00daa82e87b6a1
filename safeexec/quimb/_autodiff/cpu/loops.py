"""Plans elementwise operations and copies: the order of their loops, and the layout of their results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._autodiff.cpu import elementwise_kernel, layout
from safeexec.quimb._autodiff.cpu.assembler import Address, Assembler, View
from safeexec.quimb._autodiff.cpu.layout import Layout, Loop
from safeexec.quimb._llvm import linker

_MIDDLE_TURNS = 256
_FEWEST_VECTORISED = 256
#: Copies move bits, so one kernel serves all dtypes of a size.
_BITS = {size: np.dtype(name) for size, name in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.items()}


class _LoopForm(NamedTuple):
    """What all instructions on operands of the same layouts have in common."""

    kernel: Address
    tables: Address
    result: Layout


def _joined(loops: Sequence[Loop]) -> list[Loop]:
    result: list[Loop] = []
    for size, strides in loops:
        if result and result[-1][1] == tuple([size * stride for stride in strides]):
            size *= result.pop()[0]
        result.append((size, strides))
    return result


def _table(loops: Sequence[Loop], arrays: int) -> Any:
    axes = (tuple((size, strides[at]) for size, strides in loops) for at in range(arrays))
    return np.array([layout.offsets(axis) for axis in axes]).T


class Loops:
    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._forms: dict[Any, _LoopForm | None] = {}

    def apply(
        self,
        name: str,
        shape: tuple[int, ...],
        dtypes: tuple[np.dtype[Any], ...],
        operands: Sequence[View],
        into: View | None = None,
    ) -> View:
        """`dtypes` has the result's first. A new result is laid out like an operand."""
        key: Any = name, shape, dtypes, into and into.layout, *[operand.layout for operand in operands]
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(*key))
        if form is None:
            pairs = zip(operands, dtypes[1:], strict=True)
            return self.apply(name, shape, dtypes, [self.in_c_order(*pair) for pair in pairs], into)
        result = into or View(
            self._assembler.temporary(math.prod(shape) * dtypes[0].itemsize), 0, form.result
        )
        self._assembler.emit(form.kernel, form.tables, result[:2], *[operand[:2] for operand in operands])
        return result

    def copy(self, source: View, dtype: np.dtype[Any], into: View | None = None) -> View:
        """Without `into`, a new array in C order. `source` may be broadcast."""
        shape = tuple(map(layout.size_of, (into or source).layout))
        into = into or self.empty(shape, dtype)
        return self.apply("copy", shape, (_BITS[dtype.itemsize],) * 2, [source], into)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
        buffer = self._assembler.temporary(math.prod(shape) * dtype.itemsize)
        return View(buffer, 0, layout.dense(shape, dtype.itemsize))

    def in_c_order(self, view: View, dtype: np.dtype[Any]) -> View:
        shape, run = tuple(map(layout.size_of, view.layout)), layout.merged(view.layout)
        if 0 in shape or not run or run == ((run[0][0], dtype.itemsize),):
            return view._replace(layout=layout.dense(shape, dtype.itemsize))
        return self.copy(view, dtype)

    def indexed(self, name: str, dtype: np.dtype[Any], arrays: Sequence[tuple[View, Any]]) -> None:
        """One turn for each of the positions that are given with the arrays, which are in C order."""
        dtypes = (_BITS[dtype.itemsize] if name == "copy" else dtype,) * len(arrays)
        middle = np.stack([positions.ravel() for _, positions in arrays], 1).astype(np.int64) * dtype.itemsize
        tables = elementwise_kernel.tables(0 * middle[:1], middle, 1, [0] * len(arrays))
        kernel = self._assembler.kernel(elementwise_kernel.elementwise, name, dtypes, 1, ())
        self._assembler.emit(kernel, self._assembler.constant(tables), *(view[:2] for view, _ in arrays))

    def _form(
        self, name: str, shape: tuple[int, ...], dtypes: Any, into: Layout | None, *operands: Layout
    ) -> _LoopForm | None:
        layouts = [layout.broadcast(each, shape) for each in (*([] if into is None else [into]), *operands)]
        by_axis = [layout.common_loops(axes) for axes in zip(*layouts, strict=True)]
        if None in by_axis:
            return None
        numbered = list(enumerate(loop for axis in by_axis for loop in axis or ()))
        leader = next((at for at in range(len(layouts)) if all(loop[1][at] for _, loop in numbered)), None)
        if leader is not None:
            numbered.sort(key=lambda pair: -abs(pair[1][1][leader]))
        loops = [loop for _, loop in numbered]
        if into is None:
            strides = layout.dense(tuple(size for size, _ in loops), dtypes[0].itemsize)
            loops = [(size, (own[0][1], *others)) for (size, others), own in zip(loops, strides, strict=True)]
            in_order = iter([own for _, own in sorted(zip(numbered, strides, strict=True))])
            into = tuple(layout.merged([next(in_order) for _ in axis or ()]) for axis in by_axis)
        *outer, (length, steps) = _joined(loops) or [(1, (0,) * len(dtypes))]
        middle: list[Loop] = []
        while outer and math.prod(size for size, _ in middle) < _MIDDLE_TURNS:
            middle.insert(0, outer.pop())
        tables = elementwise_kernel.tables(
            _table(outer, len(dtypes)), _table(middle, len(dtypes)), length, steps
        )
        lanes = linker.vector_bytes() // max(dtype.itemsize for dtype in dtypes)
        moves = tuple(
            step // dtype.itemsize if step in (0, dtype.itemsize) else -1
            for step, dtype in zip(steps, dtypes, strict=True)
        )
        is_straight = (
            moves[0] == 1 and min(moves) >= 0 and length >= lanes and math.prod(shape) >= _FEWEST_VECTORISED
        )
        variant = (
            (lanes, moves) if is_straight and elementwise_kernel.is_vectorised(name, dtypes[-1]) else (1, ())
        )
        kernel = self._assembler.kernel(elementwise_kernel.elementwise, name, dtypes, *variant)
        return _LoopForm(kernel, self._assembler.constant(tables), into)
