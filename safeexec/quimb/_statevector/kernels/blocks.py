"""The loop of a pass over its blocks."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from safeexec.quimb._llvm.language import WORD, Expression, Pointer, Register
from safeexec.quimb._statevector.kernels.records import LOOKAHEAD, Record
from safeexec.quimb._statevector.kernels.writer import Writer, parity

_CACHE_LINE = 64


class Block(NamedTuple):
    """A block in the cache: the index of its first amplitude, its copies, and its chunk's sums."""

    first: Expression
    states: list[Pointer]
    spare: Pointer
    sums: Pointer
    #: Asks memory for so many more bytes of the next block, which then arrive while this one is worked on.
    read_ahead: Callable[[int], None]


def sector(writer: Writer, record: Record, index: Expression) -> Expression:
    sector = Register(writer.kernel, writer.word(0))
    with writer.kernel.when(index.compare("!=", 0)):
        for bit in writer.kernel.loop(record["mask_count"]):
            sector.set(sector.get() | parity(index & record.at("masks")[bit]) << bit)
    return sector.get()


def blocks(writer: Writer, read: Sequence[str], written: Sequence[str]) -> Iterator[Block]:
    """Loops over this thread's blocks of the states that are `read`, and copies back the `written`."""
    kernel, arguments = writer.kernel, writer.arguments
    size, is_copied = arguments["block_bytes"], arguments["run_count"].compare("!=", 0)
    scratch = (
        arguments.pointer("scratch") + arguments.at("next_thread").take_ticket() * arguments["scratch_bytes"]
    )
    # Two copies that were a power of two apart would compete for the same sets of the cache.
    *copies, spare = (scratch + (size + 17 * 2 * _CACHE_LINE) * at for at in range(3))
    for chunk in kernel.tickets(arguments.at("next_chunk"), arguments["chunks"]):
        sums = arguments.pointer("sums") + chunk * arguments["sums_bytes"]
        writer.clear(sums, arguments["sums_bytes"])
        for number in kernel.loop(arguments["blocks_per_chunk"]):
            start = _deposited(writer, chunk * arguments["blocks_per_chunk"] + number, arguments["outer"])
            places = [kernel.allocate(WORD) for _ in read]
            for name, copy, place in zip(read, copies, places, strict=False):
                filled = arguments["filled"] if name in written else writer.word(2**62)
                for copied in kernel.branches(is_copied):
                    if copied:
                        _gather(writer, copy, arguments.pointer(name), start, filled)
                    else:
                        writer.clear(arguments.pointer(name), size, filled)
                    place.store(Expression(kernel.builder, (copy if copied else arguments.pointer(name)).raw))
            first = start >> (2 * writer.number_bytes).bit_length() - 1
            following = _deposited(
                writer, chunk * arguments["blocks_per_chunk"] + number + 1, arguments["outer"]
            )
            asked = Register(kernel, is_copied.choose(writer.word(0), size))
            read_ahead = functools.partial(_read_ahead, writer, read, following, asked)
            yield Block(first, [place.pointer(0) for place in places], spare, sums, read_ahead)
            for name in written:
                _scatter(writer, arguments.pointer(name), copies[read.index(name)], start)


def _read_ahead(writer: Writer, names: Sequence[str], start: Expression, asked: Register, size: int) -> None:
    arguments, first = writer.arguments, asked.get()
    stop = (first + size).at_most(arguments["block_bytes"])
    asked.set(stop)
    for inner in writer.kernel.loop(stop, start=first, step=4 * _CACHE_LINE):
        run = arguments.pointer("runs")[inner >> arguments["run_bytes"].trailing_zeros()]
        outer = (run ^ start) + (inner & arguments["run_bytes"] - 1)
        for name, line in itertools.product(names, range(4)):
            (arguments.pointer(name) + outer + line * _CACHE_LINE).prefetch()


def _deposited(writer: Writer, number: Expression, places: Expression) -> Expression:
    """The bits of `number` moved up to the bits that are set in `places`."""
    remaining, result = Register(writer.kernel, places), Register(writer.kernel, writer.word(0))
    for bit in writer.kernel.loop(places.intrinsic("ctpop")):
        left = remaining.get()
        remaining.set(left & left - 1)
        result.set(result.get() | (number >> bit & 1) << left.trailing_zeros())
    return result.get()


def _runs(writer: Writer, state: Pointer, start: Expression) -> Iterator[tuple[Expression, Expression]]:
    """Each run's offset in the block's copy and in the state."""
    runs, size = writer.arguments.pointer("runs"), writer.arguments["run_bytes"]
    for run in writer.kernel.loop(writer.arguments["run_count"]):
        ahead = state + (runs[run + LOOKAHEAD] ^ start)
        for line in writer.kernel.loop(size.at_most(writer.word(8 * _CACHE_LINE)), step=_CACHE_LINE):
            (ahead + line).prefetch()
        yield run * size, runs[run] ^ start


def _gather(writer: Writer, copy: Pointer, state: Pointer, start: Expression, filled: Expression) -> None:
    size = writer.arguments["run_bytes"]
    for inner, outer in _runs(writer, state, start):
        known = (filled - outer.at_most(filled)).at_most(size)
        writer.copy(copy + inner, state + outer, known)
        writer.clear(copy + inner, size, known)


def _scatter(writer: Writer, state: Pointer, copy: Pointer, start: Expression) -> None:
    size = writer.arguments["run_bytes"]
    for inner, outer in _runs(writer, state, start):
        writer.copy(state + outer, copy + inner, size)
