"""The kernels that apply operations to a state, and take them back for the gradient."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register
from safeexec.quimb._statevector.kernels.blocks import Block, blocks, sector
from safeexec.quimb._statevector.kernels.records import MOST_BUNDLED, OPERATION, Kind, Record
from safeexec.quimb._statevector.kernels.writer import Complex, Writer, multiply_add

# For each piece that an operation visits.
_READ_AHEAD_BYTES = 1024


class _Visit(NamedTuple):
    """An operation on one piece of a block. `position` keeps where its loop goes on in the next."""

    operation: Record
    piece: Expression
    position: Pointer


def _visits(writer: Writer, block: Block, *, backwards: bool = False) -> Iterator[_Visit]:
    """Loops over the bundles, the pieces of the block, and the operations of the bundle."""
    kernel, first, stop = writer.kernel, writer.arguments["first"], writer.arguments["stop"]
    positions = kernel.allocate(WORD, MOST_BUNDLED)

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
                    position = positions.after_words(number - low)
                    with kernel.when(piece.compare("==", 0)):
                        row = (
                            sector(writer, operation, block.first) * writer.packet_bytes
                            << operation["flip_bits"]
                        )
                        position.store(row << 32)
                    block.read_ahead(_READ_AHEAD_BYTES)
                    yield _Visit(operation, piece, position)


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

    def groups(self, visit: _Visit) -> Iterator[tuple[list[Expression], list[Expression]]]:
        """Loops over the packets that the operation mixes, and gives their offsets and their rows'."""
        writer, operation = self._writer, self._operation
        position, steps = Register(writer.kernel, visit.position[0]), operation.at("steps")
        first = visit.piece * operation["count"] + 1
        for number in writer.kernel.loop(first + operation["count"], start=first):
            both = position.get()
            position.set(both ^ steps[number.trailing_zeros()])
            packet, row = both & 0xFFFFFFFF, both >> 32
            yield [packet ^ flip for flip in self._packet_flips], [row ^ flip for flip in self._row_flips]
        visit.position.store(position.get())

    def load(self, state: Pointer, offsets: Sequence[Expression]) -> list[Complex]:
        writer = self._writer
        return [
            writer.flipped([writer.load(state + offsets[g])], self._lane_flips[g])[0] for g in self._flips
        ]

    def _entry(self, row: Expression, column: int) -> Complex:
        real, imag = self._writer.load(self._table + row + column * self._writer.packet_bytes)
        if self._kind is Kind.GENERAL:
            return Complex(real, imag)
        return Complex(None, imag) if column and self._kind is Kind.IMAGINARY else Complex(real, None)

    def apply(
        self, states: Sequence[Pointer], offsets: Sequence[Expression], rows: Sequence[Expression],
        olds: Sequence[Sequence[Complex]], *, inverse: bool = False,
    ) -> None:  # fmt: skip
        for g in self._rows:
            news = [Complex()] * len(states)
            for h in self._flips:
                entry = self._entry(rows[h], g ^ h).conj() if inverse else self._entry(rows[g], g ^ h)
                news = [multiply_add(entry, old[h], new) for old, new in zip(olds, news, strict=True)]
            for state, new in zip(states, self._writer.flipped(news, self._lane_flips[g]), strict=True):
                self._writer.store(state + offsets[g], new)

    def add_overlaps(
        self, sums: Pointer, rows: Sequence[Expression], kets: Sequence[Complex], bras: Sequence[Complex]
    ) -> None:
        """Add up `conj(bra[g]) * ket[h]`, laid out as the table is.

        A unitary matrix changes by an anti-Hermitian factor, so only that part of these sums is needed.
        """
        writer, kind = self._writer, self._kind
        for g, h in itertools.product(self._rows, self._flips):
            if g > h or (g == h and kind is not Kind.GENERAL):
                continue
            place = sums + rows[g] + (g ^ h) * writer.packet_bytes
            total = multiply_add(bras[g].conj(), kets[h])
            if g != h and h in self._rows:
                total = multiply_add(bras[h].each(lambda part: -part), kets[g].conj(), total)
            real, imag = writer.load(place).plus(total)
            has_real = g != h and kind is not Kind.IMAGINARY
            writer.store(place, Complex(real if has_real else None, None if kind is Kind.REAL else imag))


def forward(kernel: Kernel, real: str, lanes: int) -> None:
    """Apply the operations to the state."""
    writer = Writer(kernel, real, lanes)
    for block in blocks(writer, ["state"], ["state"]):
        for visit in _visits(writer, block):
            for applier in _Applier.variants(writer, visit.operation):
                for offsets, rows in applier.groups(visit):
                    applier.apply(block.states, offsets, rows, [applier.load(block.states[0], offsets)])


def adjoint(kernel: Kernel, real: str, lanes: int) -> None:
    """Take the operations back from the state and the costate, and sum the overlaps of the two at each."""
    writer = Writer(kernel, real, lanes)
    for block in blocks(writer, ["state", "costate"], ["state", "costate"]):
        # Each block is summed alone first, which keeps the rounding of long sums small.
        writer.clear(block.spare, writer.arguments["sums_bytes"])
        for visit in _visits(writer, block, backwards=True):
            sums = block.spare + visit.operation["sums"]
            for applier in _Applier.variants(writer, visit.operation):
                for offsets, rows in applier.groups(visit):
                    kets, bras = (applier.load(state, offsets) for state in block.states)
                    applier.add_overlaps(sums, rows, kets, bras)
                    applier.apply(block.states, offsets, rows, [kets, bras], inverse=True)
        writer.add(block.sums, block.spare, writer.arguments["sums_bytes"])
