"""The kernels that apply operations to a state, and take them back for the gradient."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register
from safeexec.quimb._statevector.kernels.blocks import Block, blocks, sector
from safeexec.quimb._statevector.kernels.instructions import MOST_BUNDLED, OPERATION, Kind, Record
from safeexec.quimb._statevector.kernels.writer import Complex, Registers, Writer, multiply_add


class _Visit(NamedTuple):
    """An operation on one piece of a block. `position` keeps its offset and row for the next."""

    block: Block
    operation: Record
    piece: Expression
    position: Pointer


def _visits(writer: Writer, block: Block, *, backwards: bool = False) -> Iterator[_Visit]:
    """Loops over the bundles, the pieces of the block, and the operations of the bundle."""
    kernel, first, stop = writer.kernel, writer.arguments["first"], writer.arguments["stop"]
    positions = kernel.allocate(WORD, 2 * MOST_BUNDLED)

    def numbers(low: Expression, high: Expression) -> Iterator[Expression]:
        for number in kernel.loop(high, start=low):
            yield low + high - 1 - number if backwards else number

    for leader in numbers(first, stop):
        bundle = writer.record(OPERATION, "operations", leader)
        low = bundle["bundle_first"].compare(">", first).choose(bundle["bundle_first"], first)
        high = bundle["bundle_stop"].at_most(stop)
        with kernel.when(leader.compare("==", low)):
            for piece in kernel.loop(bundle["pieces"]):
                for number in numbers(low, high):
                    operation = writer.record(OPERATION, "operations", number)
                    position = positions.after_words((number - low) * 2)
                    with kernel.when(piece.compare("==", 0)):
                        row = (
                            sector(writer, operation, block.first) * writer.packet_bytes
                            << operation["flip_bits"]
                        )
                        position.store(block.start)
                        position.after_words(1).store(row)
                    yield _Visit(block, operation, piece, position)


class _Cell(NamedTuple):
    """A packet of a table, and whether its real and its imaginary part are in use."""

    place: Pointer
    parts: tuple[bool, bool]

    def used(self, packet: Complex) -> Complex:
        return Complex(*(part if is_used else None for part, is_used in zip(packet, self.parts, strict=True)))


#: Flips `(g, h)` of a group of packets.
_Pair = tuple[int, int]


class _Applier:
    """Writes one variant of the loop that applies an operation to a block.

    With `in_packet`, the one flip stays within a packet, which is then its own partner.
    """

    def __init__(
        self, writer: Writer, operation: Record, flips: int, kind: Kind, *, has_lanes: bool, in_packet: bool
    ) -> None:
        self._writer, self._operation, self._kind = writer, operation, kind
        self._flips, self._rows = range(flips), range(1 if in_packet else flips)

        def by_flip(name: str, is_used: bool = True) -> list[Any]:
            return [operation.at(name)[g] if g and is_used else 0 for g in self._flips]

        self._packet_flips, self._row_flips = by_flip("packet_flips", not in_packet), by_flip("row_flips")
        self._lane_flips = by_flip("lane_flips", has_lanes)
        self._table = writer.arguments.pointer("tables") + operation["table"]

    @classmethod
    def variants(cls, writer: Writer, operation: Record) -> Iterator["_Applier"]:
        """Emits its body once for each variant, under the condition that the operation is of it."""
        kernel, flip_bits = writer.kernel, operation["flip_bits"]
        for bits in (0, 2):
            with kernel.when(flip_bits.compare("==", bits)):
                yield cls(writer, operation, 1 << bits, Kind.GENERAL, has_lanes=True, in_packet=False)
        for kind in Kind:
            with kernel.when(flip_bits.compare("==", 1) & operation["kind"].compare("==", int(kind))):
                for has_lanes in kernel.branches(operation.at("lane_flips")[1].compare("!=", 0)):
                    is_inside = operation["in_packet"].compare("!=", 0)
                    for in_packet in kernel.branches(is_inside) if has_lanes else [False]:
                        yield cls(writer, operation, 2, kind, has_lanes=has_lanes, in_packet=in_packet)

    def run(self, visit: _Visit, sums: Pointer | None) -> None:
        """Apply the operation to a piece. With `sums`, take it back and add the overlaps to those."""
        kernel, operation = self._writer.kernel, self._operation
        offset, row = (Register(kernel, visit.position[at]) for at in range(2))
        first, streak = visit.piece * operation["count"] + 1, operation["streak"]
        for start in kernel.loop(first + operation["count"], start=first, step=streak):
            visit.block.read_ahead(streak)
            rows = [row.get() ^ flip for flip in self._row_flips]
            with self._streak(rows, sums) as mix:
                for number in kernel.loop(start + streak, start=start):
                    offsets = [offset.get() ^ flip for flip in self._packet_flips]
                    offset.set(offsets[0] ^ operation.at("steps")[number.trailing_zeros()])
                    mix(visit.block.vectors, offsets)
            row.set(rows[0] ^ operation.at("row_steps")[(start + streak - 1).trailing_zeros()])
        visit.position.store(offset.get())
        visit.position.after_words(1).store(row.get())

    def _cells(
        self, rows: Sequence[Expression], sums: Pointer | None
    ) -> tuple[dict[_Pair, _Cell], dict[_Pair, _Cell]]:
        """The factor of `old[h]` in `new[g]`, and the sum of `conj(bra[g]) * ket[h]`.

        With `sums` the matrix is transposed, so that its conjugate is the inverse. A unitary matrix changes
        by an anti-Hermitian factor, so only that part of the sums is needed.
        """
        kind, matrix, overlaps = self._kind, {}, {}
        for g, h in itertools.product(self._rows, self._flips):
            column = (g ^ h) * self._writer.packet_bytes
            real = g == h or kind is not Kind.IMAGINARY
            imag = kind is Kind.GENERAL or not real
            matrix[g, h] = _Cell(self._table + rows[h if sums else g] + column, (real, imag))
            if sums and (g < h or (g == h and imag)):
                overlaps[g, h] = _Cell(sums + rows[g] + column, (real and g != h, imag))
        return matrix, overlaps

    @contextlib.contextmanager
    def _streak(self, rows: Sequence[Expression], sums: Pointer | None) -> Iterator[Callable[..., None]]:
        """Gives the work on one group of packets. The matrix and the sums stay in registers if they fit."""
        writer, (matrix, overlaps) = self._writer, self._cells(rows, sums)

        def load(pair: _Pair) -> Complex:
            return matrix[pair].used(writer.load(matrix[pair].place))

        def add_in_memory(values: Iterable[Complex]) -> None:
            # One after the other, since two cells can be the same.
            for cell, value in zip(overlaps.values(), values, strict=True):
                writer.store(cell.place, cell.used(value).plus(writer.load(cell.place)))

        if len(self._flips) == 4:
            yield functools.partial(self._mix, load, list(overlaps), add_in_memory)
            return
        entries = {pair: load(pair) for pair in matrix}
        totals = Registers(writer.kernel, [cell.used(writer.zero) for cell in overlaps.values()])
        yield functools.partial(self._mix, entries.__getitem__, list(overlaps), totals.add)
        add_in_memory(totals.get())

    def _mix(
        self,
        entry_at: Callable[[_Pair], Complex],
        summed: Sequence[_Pair],
        add_overlaps: Callable[[Iterable[Complex]], None],
        vectors: Sequence[Pointer],
        offsets: Sequence[Expression],
    ) -> None:
        writer = self._writer
        olds = [
            writer.flipped([writer.load(vector + offsets[g]) for vector in vectors], self._lane_flips[g])
            for g in self._flips
        ]

        def overlap(g: int, h: int) -> Complex:
            kets, bras = zip(*olds, strict=True)
            total = multiply_add(bras[g].conj(), kets[h])
            if g != h and h in self._rows:
                total = multiply_add(bras[h].each(lambda part: -part), kets[g].conj(), total)
            return total

        add_overlaps(itertools.starmap(overlap, summed))
        for g in self._rows:
            news = [Complex()] * len(vectors)
            for h in self._flips:
                entry = entry_at((g, h)).conj() if summed else entry_at((g, h))
                news = [multiply_add(entry, old, new) for old, new in zip(olds[h], news, strict=True)]
            for vector, new in zip(vectors, writer.flipped(news, self._lane_flips[g]), strict=True):
                writer.store(vector + offsets[g], new)


def forward(kernel: Kernel, real: str, lanes: int) -> None:
    """Apply the operations to the state."""
    writer = Writer(kernel, real, lanes)
    for block in blocks(writer, "state"):
        block.clear_unfilled(block.vectors[0])
        for visit in _visits(writer, block):
            for applier in _Applier.variants(writer, visit.operation):
                applier.run(visit, None)


def adjoint(kernel: Kernel, real: str, lanes: int) -> None:
    """Take the operations back from the state and the costate, and sum the overlaps of the two at each."""
    writer = Writer(kernel, real, lanes)
    for block in blocks(writer, "state", "costate"):
        # Each block is summed alone first, which keeps the rounding of long sums small.
        writer.clear(block.spare, writer.arguments["sums_bytes"])
        for visit in _visits(writer, block, backwards=True):
            for applier in _Applier.variants(writer, visit.operation):
                applier.run(visit, block.spare + visit.operation["sums"])
        writer.add(block.sums, block.spare, writer.arguments["sums_bytes"])
