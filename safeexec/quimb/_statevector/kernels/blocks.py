"""The loop of a pass over its blocks."""

import itertools
from collections.abc import Iterator, Sequence

from safeexec.quimb._llvm.language import Expression, Pointer, Register
from safeexec.quimb._statevector.kernels.instructions import ALL, Record
from safeexec.quimb._statevector.kernels.writer import Writer, parity

_CACHE_LINE, _LINES_AT_ONCE = 64, 4


class Block:
    """The block at the offset `start` of some vectors. `sums` are its chunk's, `spare` its thread's."""

    def __init__(
        self, writer: Writer, names: Sequence[str], number: Expression, sums: Pointer, spare: Pointer
    ) -> None:
        self._writer, self.sums, self.spare, arguments = writer, sums, spare, writer.arguments
        self.vectors = list(map(arguments.pointer, names))
        self.start, self._following = (_deposited(writer, number + at, arguments["outer"]) for at in range(2))
        #: The index of its first amplitude.
        self.first = self.start >> (2 * writer.number_bytes).bit_length() - 1
        self._wanted, self._asked = (Register(writer.kernel, writer.word(0)) for _ in range(2))

    def offset(self, inner: Expression) -> Expression:
        """Where in a vector the block's byte number `inner` is, apart from the block's own offset."""
        arguments = self._writer.arguments
        run = arguments.pointer("runs")[inner >> arguments["run_bytes"].trailing_zeros()]
        return run ^ inner & arguments["run_bytes"] - 1

    def clear_unfilled(self, vector: Pointer) -> None:
        writer, filled = self._writer, self._writer.arguments["filled"]
        size, run_bytes = writer.arguments["block_bytes"], writer.arguments["run_bytes"]
        with writer.kernel.when(filled.compare("<", ALL)):
            for inner in writer.kernel.loop(size, step=run_bytes):
                run = self.start ^ self.offset(inner)
                writer.clear(vector + run, run_bytes, filled - run.at_most(filled))

    def read_ahead(self, groups: Expression, *, writes_state: bool = True) -> None:
        """Ask memory for a share of the next block, which arrives while these groups are worked on."""
        arguments, step = self._writer.arguments, _LINES_AT_ONCE * _CACHE_LINE
        with self._writer.kernel.when(arguments["read_ahead"].compare("!=", 0)):
            self._wanted.set(self._wanted.get() + groups * arguments["read_ahead"])
            stop = self._wanted.get().at_most(arguments["block_bytes"])
            for inner in self._writer.kernel.loop(stop, start=self._asked.get(), step=step):
                offset = self._following ^ self.offset(inner)
                for vector, line in itertools.product(self.vectors, range(_LINES_AT_ONCE)):
                    is_written = writes_state or vector is not self.vectors[0]
                    (vector + offset + line * _CACHE_LINE).prefetch(to_write=is_written)
                self._asked.set(inner + step)


def blocks(writer: Writer, *names: str) -> Iterator[Block]:
    """Loops over the blocks that this thread takes."""
    kernel, arguments = writer.kernel, writer.arguments
    thread = arguments.at("next_thread").take_ticket()
    spare = arguments.pointer("scratch") + thread * arguments["scratch_bytes"]
    for ticket in kernel.tickets(arguments.at("next_chunk"), arguments["chunks"]):
        # Neighbouring chunks share pages, within which one core's prefetcher would take lines from another.
        # So the chunks are taken in the order of their reversed bits.
        at_the_top = ticket << 1 << writer.word(63) - arguments["chunks"].trailing_zeros()
        chunk = at_the_top.intrinsic("bitreverse")
        sums = arguments.pointer("sums") + chunk * arguments["sums_bytes"]
        writer.clear(sums, arguments["sums_bytes"])
        for number in kernel.loop(arguments["blocks_per_chunk"]):
            yield Block(writer, names, chunk * arguments["blocks_per_chunk"] + number, sums, spare)


def sector(writer: Writer, record: Record, index: Expression) -> Expression:
    sector = Register(writer.kernel, writer.word(0))
    with writer.kernel.when(index.compare("!=", 0)):
        for bit in writer.kernel.loop(record["mask_count"]):
            sector.set(sector.get() | parity(index & record.at("masks")[bit]) << bit)
    return sector.get()


def _deposited(writer: Writer, number: Expression, places: Expression) -> Expression:
    """The bits of `number` moved up to the bits that are set in `places`."""
    remaining, result = Register(writer.kernel, places), Register(writer.kernel, writer.word(0))
    for bit in writer.kernel.loop(places.intrinsic("ctpop")):
        left = remaining.get()
        remaining.set(left & left - 1)
        result.set(result.get() | (number >> bit & 1) << left.trailing_zeros())
    return result.get()
