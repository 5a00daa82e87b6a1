"""Collects instructions and the buffers that they use, and then gives every buffer its place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeexec.quimb._autodiff.cpu.arena import Allocator
from safeexec.quimb._autodiff.cpu.control_kernels import HEADER_WORDS, fork
from safeexec.quimb._autodiff.cpu.kernel_plan import Exposed, KernelStage, Plan, PythonStage
from safeexec.quimb._autodiff.cpu.layout import Layout
from safeexec.quimb._autodiff.ops import ArrayType
from safeexec.quimb._llvm.linker import KernelName

#: An argument of an instruction: a buffer's number, and an offset into it in bytes.
Address = tuple[int, int]
#: The buffer whose address is zero, so that an offset into it is a plain number.
NUMBER = 0
_POOL, _BOARD = 1, 2
#: The real multiplications in a stage that repay waking a helper.
_PER_HELPER = 2 << 20
#: Smaller constants are copied into one pool.
_LARGE_CONSTANT = 1 << 14


class View(NamedTuple):
    buffer: int
    offset: int
    layout: Layout


def instruction(kernel: Address, arguments: Sequence[Address]) -> tuple[Address, ...]:
    """The words of an instruction that is an argument of another."""
    return (NUMBER, HEADER_WORDS + len(arguments)), kernel, *arguments


class Assembler:
    def __init__(self) -> None:
        self.multiplications = 0
        self._buffers = 3
        self._sizes: dict[int, int] = {}
        self._pool = bytearray(8)
        self._constants: dict[int, NDArray[Any]] = {}
        self._inputs: dict[int, ArrayType] = {}
        self._kernels: dict[KernelName, int] = {}
        self._words: list[Address] = []
        self._lengths: list[int] = []
        self._stages: list[KernelStage | PythonStage] = []
        #: The first word and the first instruction that are in no stage yet.
        self._unstaged = 0, 0
        #: Since then: the most instructions that could run side by side, and all the work in such.
        self._widest = self._forked = 0

    def _new_buffer(self) -> int:
        self._buffers += 1
        return self._buffers - 1

    def temporary(self, size: int) -> int:
        """A buffer that lives from the first instruction that names it to the last."""
        self._sizes[buffer := self._new_buffer()] = size
        return buffer

    def input(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
        self._inputs[buffer := self._new_buffer()] = ArrayType(shape, dtype)
        return buffer

    def constant(self, array: NDArray[Any]) -> Address:
        """The address of `array`'s elements in C order."""
        if array.nbytes >= _LARGE_CONSTANT:
            self._constants[buffer := self._new_buffer()] = np.ascontiguousarray(array)
            return buffer, 0
        start = len(self._pool)
        self._pool += array.tobytes() + bytes(-array.nbytes % 16)
        return _POOL, start

    def kernel(self, *name: Any) -> Address:
        if name not in self._kernels:
            self._kernels[name] = self._new_buffer()
        return self._kernels[name], 0

    def emit(self, kernel: Address, *arguments: Address) -> None:
        length = HEADER_WORDS + len(arguments)
        self._words += ((NUMBER, length), kernel, *arguments)
        self._lengths.append(length)

    def emit_independent(self, kernel: Address, calls: Sequence[Sequence[Address]], work: int) -> None:
        """Instructions that may run at the same time, with `work` real multiplications between them."""
        if len(calls) == 1:
            return self.emit(kernel, *calls[0])
        pieces = [word for arguments in calls for word in instruction(kernel, arguments)]
        self.emit(self.kernel(fork), (_BOARD, 0), (NUMBER, len(calls)), (NUMBER, 0), (NUMBER, 0), *pieces)
        self._widest, self._forked = max(self._widest, len(calls)), self._forked + work

    def expose(self, arrays: Sequence[tuple[Address, tuple[int, ...], np.dtype[Any]]]) -> list[Exposed]:
        """Have `arrays` alive at this point, for Python to use between stages."""
        self._end_stage()
        first = len(self._words) + HEADER_WORDS
        self.emit((NUMBER, 0), *(address for address, _, _ in arrays))
        self._unstaged = len(self._words), len(self._lengths)
        return [Exposed(first + at, shape, dtype) for at, (_, shape, dtype) in enumerate(arrays)]

    def add_stage(self, stage: KernelStage | PythonStage) -> None:
        self._stages.append(stage)
        self._unstaged = len(self._words), len(self._lengths)

    def _end_stage(self) -> None:
        word, first = self._unstaged
        if first < len(self._lengths):
            threads = max(1, min(self._widest, 1 + self._forked // _PER_HELPER))
            self.add_stage(KernelStage(word, len(self._lengths) - first, threads))
            self._widest = self._forked = 0

    def _places(self, buffers: NDArray[np.int64]) -> tuple[NDArray[np.int64], int]:
        """The offset of each buffer in the arena, and the size of that."""
        times = np.repeat(np.arange(len(self._lengths)), self._lengths)
        births, deaths = np.full(self._buffers, len(times)), np.full(self._buffers, -1)
        np.minimum.at(births, buffers, times)
        np.maximum.at(deaths, buffers, times)
        temporaries = np.array(list(self._sizes), np.int64)
        temporaries = temporaries[deaths[temporaries] >= 0]
        # An instruction's results get their places before its operands give theirs up, so none overlap.
        events = np.argsort(
            np.concatenate([2 * births[temporaries], 2 * deaths[temporaries] + 1]), kind="stable"
        )
        allocator, places = Allocator(), [0] * self._buffers
        for buffer in np.concatenate([temporaries, -temporaries])[events].tolist():
            if buffer > 0:
                places[buffer] = allocator.take(self._sizes[buffer])
            else:
                allocator.release(places[-buffer], self._sizes[-buffer])
        return np.array(places, np.int64), allocator.size

    def finish(self, outputs: list[Exposed]) -> Plan:
        buffers, offsets = (np.array(column, np.int64) for column in zip(*self._words, strict=True))
        places, arena_bytes = self._places(buffers)
        bases = np.ones(self._buffers, np.int32)
        named = [_BOARD, _POOL, *self._constants, *self._inputs, *self._kernels.values()]
        bases[NUMBER], bases[named] = 0, np.arange(2, 2 + len(named))
        return Plan(
            words=offsets + places[buffers],
            bases=bases[buffers],
            arena_bytes=arena_bytes,
            constants=[np.frombuffer(self._pool, np.uint8), *self._constants.values()],
            inputs=list(self._inputs.values()),
            kernels=list(self._kernels),
            stages=self._stages,
            outputs=outputs,
            multiplications=self.multiplications,
        )
