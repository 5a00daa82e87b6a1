"""A graph as instructions for the kernels: plain data, until it is loaded into memory and linked."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeexec._system.disk_cache import DiskCache
from safeexec._system.locks import Lock
from safeexec.quimb import _threads
from safeexec.quimb._autodiff.cpu import control_kernels
from safeexec.quimb._autodiff.cpu.arena import ALIGNMENT
from safeexec.quimb._autodiff.ops import ArrayType
from safeexec.quimb._autodiff.table.jax_rules import as_list
from safeexec.quimb._autodiff.xla import XlaFunction
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._llvm import linker


class Exposed(NamedTuple):
    """An array that Python reads or writes: the number of the word that holds its address, and its type."""

    word: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class KernelStage(NamedTuple):
    """`length` instructions from the word `start` on, which can keep `threads` threads busy."""

    start: int
    length: int
    threads: int


class PythonStage(NamedTuple):
    """Work that no kernel does. `function` gives an array, or a list of them."""

    function: XlaFunction | Callable[..., Any]
    inputs: list[Exposed]
    outputs: list[Exposed]


class Arena:
    """Memory for intermediate arrays. Plans that share it take turns."""

    def __init__(self, size: int) -> None:
        block = np.empty(size + ALIGNMENT, np.uint8)
        self.memory = block[-block.ctypes.data % ALIGNMENT :]
        self.lock = Lock()


@dataclass(eq=False)
class Plan:
    #: The instructions. Loading adds to each word the address of its entry in `bases`.
    words: NDArray[np.int64]
    #: For each word, an index into [0, arena, helper threads' board, *constants, *inputs, *kernels].
    bases: NDArray[np.int32]
    arena_bytes: int
    constants: list[NDArray[Any]]
    inputs: list[ArrayType]
    kernels: list[linker.KernelName]
    stages: list[KernelStage | PythonStage]
    outputs: list[Exposed]
    multiplications: int

    @property
    def bytes(self) -> int:
        """The memory that it takes once loaded."""
        inputs = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.inputs)
        return int(self.arena_bytes + inputs + sum(a.nbytes for a in (self.words, *self.constants)))

    @property
    def python_functions(self) -> list[Any]:
        return [stage.function for stage in self.stages if isinstance(stage, PythonStage)]

    def load(
        self,
        cache: DiskCache | bool | None = True,
        *,
        progress: bool = False,
        arena: Arena | None = None,
        thread_count: int | None = None,
    ) -> "LoadedPlan":
        folder = DiskCache.from_environment() if cache is True else cache or None
        return LoadedPlan(self, folder, progress, arena or Arena(self.arena_bytes), thread_count)


class LoadedPlan:
    """Call it with an array for each input, or None to keep that input's last value."""

    def __init__(
        self, plan: Plan, cache: DiskCache | None, progress: bool, arena: Arena, thread_count: int | None
    ) -> None:
        self._inputs = [np.zeros(*each) for each in plan.inputs]
        constants = [np.require(constant, requirements=["C", "ALIGNED"]) for constant in plan.constants]
        self._board = np.zeros(1, np.int64)
        self._memory: list[NDArray[Any]] = [arena.memory, self._board, *constants, *self._inputs]
        names = [*plan.kernels, (control_kernels.interpreter,), (control_kernels.helper,)]
        *kernels, interpreter, helper = linker.kernel_addresses(names, cache, progress=progress)
        self._interpret, self._help = map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), (interpreter, helper))
        addresses = np.array([0, *(array.ctypes.data for array in self._memory), *kernels], np.int64)
        self._words = plan.words + addresses[plan.bases]
        self._stages = [
            self._python_stage(stage, cache)
            if isinstance(stage, PythonStage)
            else self._kernel_stage(stage, thread_count)
            for stage in plan.stages
        ]
        self._outputs = [self._array(output) for output in plan.outputs]
        calls_fortran = any(name[0] is control_kernels.fortran_call for name in plan.kernels)
        self._settings = (
            _as_kernels
            if plan.python_functions
            else one_blas_thread
            if calls_fortran
            else contextlib.nullcontext
        )
        self._lock = arena.lock

    def _array(self, exposed: Exposed) -> NDArray[Any]:
        size = math.prod(exposed.shape) * exposed.dtype.itemsize
        memory = (ctypes.c_char * size).from_address(int(self._words[exposed.word]))
        return np.ndarray(exposed.shape, exposed.dtype, memoryview(memory))

    def _kernel_stage(self, stage: KernelStage, thread_count: int | None) -> Callable[[], object]:
        board, first = self._board.ctypes.data, self._words.ctypes.data + 8 * stage.start
        run = partial(self._interpret, (ctypes.c_int64 * 3)(first, stage.length, board))
        threads = min(stage.threads, thread_count or _threads.available()) if stage.threads > 1 else 1
        if threads == 1:
            return run
        tasks = [run, *[partial(self._help, (ctypes.c_int64 * 1)(board))] * (threads - 1)]

        def with_helpers() -> None:
            self._board[0] = 0
            _threads.run_all(tasks, threads)

        return with_helpers

    def _python_stage(self, stage: PythonStage, cache: DiskCache | None) -> Callable[[], object]:
        function = stage.function.load(cache) if isinstance(stage.function, XlaFunction) else stage.function
        inputs, outputs = ([self._array(each) for each in side] for side in (stage.inputs, stage.outputs))
        return lambda: _fill(outputs, as_list(function(*inputs)))

    def __call__(self, *inputs: Any) -> list[NDArray[Any]]:
        with self._lock, self._settings():
            _fill(self._inputs, inputs)
            for stage in self._stages:
                stage()
            return [output.copy() for output in self._outputs]


@contextlib.contextmanager
def _as_kernels() -> Iterator[None]:
    """NumPy runs as the kernels do: on one thread, and silent about infinities."""
    with one_blas_thread(), np.errstate(all="ignore"):
        yield


def _fill(places: Sequence[NDArray[Any]], arrays: Sequence[Any]) -> None:
    for place, array in zip(places, arrays, strict=True):
        if array is not None:
            place[...] = array
