"""The kernels that apply operations to a state, and take them back for the gradient."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register
from safeexec.quimb._statevector.kernels.blocks import Block, blocks, sector
from safeexec.quimb._statevector.kernels.records import MOST_BUNDLED, OPERATION, Kind, Record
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


class _Applier:
    """Writes one variant of the loop that applies an operation to a block.

    With `in_packet`, the one flip stays within a packet, which is then its own partner.
    """

    def __init__(
        self, writer: Writer, operation: Record, flips: int, kind: Kind, *, has_lanes: bool, in_packet: bool
    ) -> None:
        self._writer, self._operation, self._kind = writer, operation, kind
        self._flips, self._rows = range(flips), range(1 if in_packet else flips)
        self._pairs = list(itertools.product(self._rows, self._flips))
        self._summed = [(g, h) for g, h in self._pairs if g < h or (g == h and kind is Kind.GENERAL)]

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
        writer, kernel, operation = self._writer, self._writer.kernel, self._operation
        offset, row = (Register(kernel, visit.position[at]) for at in range(2))
        first, streak = visit.piece * operation["count"] + 1, operation["streak"]
        for start in kernel.loop(first + operation["count"], start=first, step=streak):
            visit.block.read_ahead(streak)
            rows = [row.get() ^ flip for flip in self._row_flips]
            matrix = {pair: self._entry(rows, *pair, inverse=sums is not None) for pair in self._pairs}
            overlaps = Registers(kernel, [self._wanted(writer.zero, *pair) for pair in self._summed if sums])
            for number in kernel.loop(start + streak, start=start):
                offsets = [offset.get() ^ flip for flip in self._packet_flips]
                offset.set(offsets[0] ^ operation.at("steps")[number.trailing_zeros()])
                self._mix(visit.block.vectors, offsets, matrix, overlaps if sums else None)
            for (g, h), overlap in zip(self._summed, overlaps.get(), strict=True) if sums else ():
                place = sums + rows[g] + (g ^ h) * writer.packet_bytes
                writer.store(place, overlap.plus(writer.load(place)))
            row.set(rows[0] ^ operation.at("row_steps")[(start + streak - 1).trailing_zeros()])
        visit.position.store(offset.get())
        visit.position.after_words(1).store(row.get())

    def _entry(self, rows: Sequence[Expression], g: int, h: int, *, inverse: bool) -> Complex:
        """The factor of `old[h]` in `new[g]`. That of the `inverse` has yet to be conjugated."""
        place = self._table + rows[h if inverse else g] + (g ^ h) * self._writer.packet_bytes
        real, imag = self._writer.load(place)
        if self._kind is Kind.GENERAL:
            return Complex(real, imag)
        return Complex(None, imag) if g != h and self._kind is Kind.IMAGINARY else Complex(real, None)

    def _wanted(self, overlap: Complex, g: int, h: int) -> Complex:
        """A unitary matrix changes by an anti-Hermitian factor, so only that part of an overlap is needed."""
        has_real = g != h and self._kind is not Kind.IMAGINARY
        return Complex(overlap.real if has_real else None, None if self._kind is Kind.REAL else overlap.imag)

    def _mix(
        self,
        vectors: Sequence[Pointer],
        offsets: Sequence[Expression],
        matrix: Mapping[tuple[int, int], Complex],
        overlaps: Registers | None,
    ) -> None:
        """The work on one group of packets. The overlaps are `conj(bra[g]) * ket[h]`."""
        writer = self._writer
        olds = [
            writer.flipped([writer.load(vector + offsets[g]) for vector in vectors], self._lane_flips[g])
            for g in self._flips
        ]
        if overlaps:
            (kets, bras), totals = zip(*olds, strict=True), []
            for (g, h), total in zip(self._summed, overlaps.get(), strict=True):
                overlap = multiply_add(bras[g].conj(), kets[h])
                if g != h and h in self._rows:
                    overlap = multiply_add(bras[h].each(lambda part: -part), kets[g].conj(), overlap)
                totals.append(total.plus(overlap))
            overlaps.set(totals)
        for g in self._rows:
            news = [Complex()] * len(vectors)
            for h in self._flips:
                entry = matrix[g, h].conj() if overlaps else matrix[g, h]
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
