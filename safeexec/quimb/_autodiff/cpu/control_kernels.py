"""The kernels that run a plan's instructions, share them with other threads, and call BLAS and LAPACK.

Waking a Python thread takes as long as a middling product. So helper threads are woken once for a whole
stage, and wait here for pieces of work.
"""

import contextlib
import math
import platform
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from safeexec.quimb._llvm.language import (
    ADDRESS,
    IMPORTED,
    WORD,
    Expression,
    Kernel,
    Pointer,
    Register,
    declare,
    scalar_type,
)

#: An instruction is its length in words and its kernel's address, and then the kernel's arguments.
HEADER_WORDS = 2
_FLUSH_DENORMALS = 0x8040
# The board is a word that helpers watch. It holds 0, one of these, or the address of the latest fork.
_BEGUN, _ENDED = 1, 2
_BUSY_TURNS, _NAP_MICROSECONDS, _NAPS_BEFORE_BEGINNING = 200_000, 30, 500


@contextlib.contextmanager
def _flushing_denormals(kernel: Kernel) -> Iterator[None]:
    """As XLA does: arithmetic on denormal numbers is a hundred times slower."""
    if platform.machine() != "x86_64":
        yield
        return
    before, flushing = kernel.allocate(ir.IntType(32)), kernel.allocate(ir.IntType(32))
    kernel.call("llvm.x86.sse.stmxcsr", [before])
    flushing.store(before.load(ir.IntType(32)) | _FLUSH_DENORMALS)
    kernel.call("llvm.x86.sse.ldmxcsr", [flushing])
    yield
    kernel.call("llvm.x86.sse.ldmxcsr", [before])


def _execute(kernel: Kernel, instruction: Pointer) -> None:
    function = kernel.builder.inttoptr(instruction[1].raw, Kernel.SIGNATURE.as_pointer())
    kernel.builder.call(function, [instruction.after_words(HEADER_WORDS).raw])


def _read(kernel: Kernel, word: Pointer) -> Expression:
    """A word that other threads write."""
    return Expression(kernel.builder, kernel.builder.load_atomic(word.raw, "acquire", 8, typ=WORD))


def _exchange(kernel: Kernel, operation: str, word: Pointer, value: Expression | int) -> Expression:
    """Change such a word, by "add" or "xchg". Gives what it held."""
    operand = value.raw if isinstance(value, Expression) else WORD(value)
    return Expression(kernel.builder, kernel.builder.atomic_rmw(operation, word.raw, operand, "seq_cst"))


@contextlib.contextmanager
def _while(kernel: Kernel, condition: Callable[[], Expression]) -> Iterator[None]:
    builder = kernel.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def _wait(kernel: Kernel, turns: Register) -> None:
    """One turn of waiting. A long wait gives the core to other work."""
    turns.set(turns.get() + 1)
    with kernel.when(turns.get().compare(">", _BUSY_TURNS)):
        usleep = declare(kernel.builder, f"{IMPORTED}c.usleep", ir.IntType(32), [ir.IntType(32)])
        kernel.builder.call(usleep, [ir.IntType(32)(_NAP_MICROSECONDS)])


def interpreter(kernel: Kernel) -> None:
    """Arguments: the address of the first instruction, how many to run, and the board."""
    builder, board = kernel.builder, kernel.arguments.pointer(2)
    current = kernel.allocate(ADDRESS)
    current.store(Expression(builder, kernel.arguments.pointer(0).raw))
    _exchange(kernel, "xchg", board, _BEGUN)
    with _flushing_denormals(kernel):
        for _ in kernel.loop(kernel.arguments[1]):
            instruction = current.pointer(0)
            current.store(Expression(builder, instruction.after_words(instruction[0]).raw))
            _execute(kernel, instruction)
    _exchange(kernel, "xchg", board, _ENDED)


def _take_pieces(kernel: Kernel, job: Pointer) -> None:
    """`job` is the arguments of a `fork`."""
    taken, done, first = (job.after_words(index) for index in (2, 3, 4))
    with _while(kernel, lambda: _read(kernel, taken).compare("<", job[1])):
        number = _exchange(kernel, "add", taken, 1)
        with kernel.when(number.compare("<", job[1])):
            _execute(kernel, first.after_words(number * first[0]))
            _exchange(kernel, "add", done, 1)


def fork(kernel: Kernel) -> None:
    """Runs independent instructions of one length, and lets helpers take some of them.

    Arguments: the board, their number, counters of those taken and of those done, and the instructions.
    """
    job, turns = kernel.arguments, Register(kernel, kernel.constant(WORD, 0))
    for counter in (2, 3):
        job.after_words(counter).store(kernel.constant(WORD, 0))
    _exchange(
        kernel, "xchg", job.pointer(0), Expression(kernel.builder, kernel.builder.ptrtoint(job.raw, WORD))
    )
    _take_pieces(kernel, job)
    with _while(kernel, lambda: _read(kernel, job.after_words(3)).compare("<", job[1])):
        _wait(kernel, turns)


def repeat(kernel: Kernel, dtype: np.dtype[Any]) -> None:
    """Arguments: the address of a count, as a real number, and two instructions to run that often."""
    count, first = kernel.arguments.pointer(0).load(scalar_type(dtype)), kernel.arguments.after_words(1)
    for _ in kernel.loop(count.compare("<", math.inf).choose(count, 0.0).cast("fptosi", WORD)):
        _execute(kernel, first)
        _execute(kernel, first.after_words(first[0]))


def helper(kernel: Kernel) -> None:
    """Takes pieces of each `fork` until the interpreter ends, or fails to begin. Argument: the board."""
    board, zero = kernel.arguments.pointer(0), kernel.constant(WORD, 0)
    turns, latest, place = Register(kernel, zero), Register(kernel, zero), kernel.allocate(WORD)

    def goes_on() -> Expression:
        place.store(notice := _read(kernel, board))
        is_patient = turns.get().compare("<", _BUSY_TURNS + _NAPS_BEFORE_BEGINNING)
        return notice.compare("!=", _ENDED) & (notice.compare("!=", 0) | is_patient)

    with _flushing_denormals(kernel), _while(kernel, goes_on):
        with kernel.when(place[0].compare(">", _ENDED) & place[0].compare("!=", latest.get())):
            _take_pieces(kernel, place.pointer(0))
            latest.set(place[0])
            turns.set(zero)
        _wait(kernel, turns)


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
