"""The loop that runs a plan's instructions, and the kernels that call BLAS and LAPACK."""

import math
import platform
from typing import Any

import numpy as np
from llvmlite import ir

from safeexec.quimb._llvm.language import ADDRESS, IMPORTED, WORD, Expression, Kernel, Pointer, scalar_type

#: An instruction is its length in words and its kernel's address, and then the kernel's arguments.
HEADER_WORDS = 2
_FLUSH_DENORMALS = 0x8040


def interpreter(kernel: Kernel) -> None:
    """Arguments: the address of the first instruction, and how many to run."""
    builder, is_x86 = kernel.builder, platform.machine() == "x86_64"
    if is_x86:  # As XLA does: arithmetic on denormal numbers is a hundred times slower.
        before, flushing = kernel.allocate(ir.IntType(32)), kernel.allocate(ir.IntType(32))
        kernel.call("llvm.x86.sse.stmxcsr", [before])
        flushing.store(before.load(ir.IntType(32)) | _FLUSH_DENORMALS)
        kernel.call("llvm.x86.sse.ldmxcsr", [flushing])
    current = kernel.allocate(ADDRESS)
    current.store(Expression(builder, kernel.arguments.pointer(0).raw))
    for _ in kernel.loop(kernel.arguments[1]):
        instruction = current.pointer(0)
        current.store(Expression(builder, instruction.after_words(instruction[0]).raw))
        function = builder.inttoptr(instruction[1].raw, Kernel.SIGNATURE.as_pointer())
        builder.call(function, [instruction.after_words(HEADER_WORDS).raw])
    if is_x86:
        kernel.call("llvm.x86.sse.ldmxcsr", [before])


def fortran_call(kernel: Kernel, routine: str, count: int) -> None:
    """Arguments: those of `routine`, such as "lapack.dgeqrf", which are `count` addresses."""
    kernel.call(IMPORTED + routine, [kernel.arguments.pointer(index) for index in range(count)])


def clear_unless_finite(kernel: Kernel, dtype: np.dtype[Any]) -> None:
    """Arguments: a flag to write, an array of reals, and its length.

    An array that is not finite becomes zeros, since LAPACK may never return from it, and sets the flag.
    """
    flag, array, length = kernel.arguments.pointer(0), kernel.arguments.pointer(1), kernel.arguments[2]
    flag.store(kernel.constant(WORD, 0))
    for at in kernel.loop(length):
        x = (array + at * dtype.itemsize).load(scalar_type(dtype))
        with kernel.when((x - x).compare("!=", 0)):
            flag.store(kernel.constant(WORD, 1))
    with kernel.when(flag[0].compare("!=", 0)):
        _fill(kernel, array, length, dtype, 0.0)


def nan_if_failed(kernel: Kernel, dtype: np.dtype[Any]) -> None:
    """Arguments: the flag of `clear_unless_finite`, LAPACK's status, an array of reals, and its length."""
    flag, status, array = (kernel.arguments.pointer(index) for index in range(3))
    with kernel.when(flag[0].compare("!=", 0) | status.load(ir.IntType(32)).compare("!=", 0)):
        _fill(kernel, array, kernel.arguments[3], dtype, math.nan)


def _fill(kernel: Kernel, array: Pointer, length: Expression, dtype: np.dtype[Any], value: float) -> None:
    for at in kernel.loop(length):
        (array + at * dtype.itemsize).store(kernel.constant(scalar_type(dtype), value))
