"""Dealing operations to passes over the state, as the records that the kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector.fusion import Operation
from safeexec.quimb._statevector.kernels.instructions import (
    MOST_BUNDLED,
    MOST_MASKS,
    OPERATION,
    TERM,
)
from safeexec.quimb._statevector.memory_layout import (
    PASSES_TRIED,
    PIECE_ROW_BITS,
    Blocks,
    Layout,
    Numbering,
    OpenPass,
)
from safeexec.quimb._statevector.subspace import Subspace, as_number, padded, parities

# The next block is prefetched between streaks. After a longer one, too many lines would be asked for at once.
_MOST_STREAK_BITS = 5
# What one pass holds must stay in the cache beside its blocks.
_MOST_TABLE_BYTES = 96 << 10

_ROW_FIELDS = "flip_bits", "kind", "mask_count", "first_gate", "stop_gate", "is_movable"


class GatePass(NamedTuple):
    """The operations from `first` up to `stop`, which meet `groups` groups of packets in each block.

    Before them, the state counts as zero from the offset `filled` on.
    """

    blocks: Blocks
    first: int
    stop: int
    sums_bytes: int
    groups: int
    filled: int


class GateTables:
    """The records of all operations, in the order in which they are applied.

    With `grows`, the state starts as the first basis state, and only the part that gates have reached counts.
    """

    def __init__(self, layout: Layout, numbering: Numbering, *, grows: bool) -> None:
        self._layout, self._numbering = layout, numbering
        self._covered = layout.run_bits if grows else layout.bits
        self._reached = 0 if grows else layout.bits
        self._records: list[Array] = []
        self._gates: list[tuple[int, ...]] = []
        self._terms: list[tuple[int, ...]] = []
        #: For each movable gate, by the start of its entries, the number of its operation.
        self.positions: dict[int, int] = {}
        #: The matrices of the fixed gates. They lie before the movable gates' entries, at negative places.
        self.constants: dict[bytes, int] = {}
        self.count = self.table_bytes = self.multiplications = self._constant_count = 0

    def skip(self, start: int) -> int:
        """Give a number to a wide gate, whose entries begin at `start`. The kernels do not apply it."""
        self.positions[start] = self.count
        self._records.append(np.zeros(1, OPERATION))
        self.count += 1
        return self.count - 1

    def passes(self, operations: Sequence[Operation]) -> list[GatePass]:
        """Each operation goes to the first pass that has room, after all that it does not commute with."""
        layout, bins = self._layout, list[OpenPass]()
        for operation in operations:
            flips = [self._numbering.flips.coordinates(flip) for flip in operation.flips.basis]
            packet_flips = [flip >> layout.lane_bits for flip in flips]
            size, chosen = layout.packet_bytes << len(flips) + len(operation.masks.basis), None
            for one in reversed(bins[-PASSES_TRIED:]):
                chosen = one if one.takes(packet_flips, size, _MOST_TABLE_BYTES) else chosen
                if one.strings & operation.blockers:
                    break
            if chosen is None:
                bins.append(chosen := OpenPass(layout))
            chosen.add((operation, flips), packet_flips, size)
            chosen.strings |= operation.strings
        return list(map(self._pass, bins))

    def _pass(self, held: OpenPass) -> GatePass:
        layout, first, filled = self._layout, self.count, self._layout.packet_bytes << self._covered
        blocks = Blocks(layout, held.flips, self._covered)
        self._covered, records = blocks.covered, np.zeros(len(held.members), OPERATION)
        *columns, reached, low, high = np.array([self._row(*member) for member in held.members]).T
        for name, column in zip(_ROW_FIELDS, columns, strict=True):
            records[name] = column
        masks = padded([operation.masks.basis for operation, _ in held.members], MOST_MASKS)
        records["masks"] = masks = self._numbering.masks(masks)
        row_bytes = layout.packet_bytes << records["flip_bits"][:, None]
        sizes = row_bytes[:, 0] << records["mask_count"]
        records["sums"] = np.cumsum(sizes) - sizes
        records["table"] = self.table_bytes + records["sums"]
        self.table_bytes += held.size

        flips = np.stack([0 * low, low, high, low ^ high], axis=1)
        within, used_bits = blocks.within(flips), blocks.bits_below(reached)
        records["packet_flips"], records["lane_flips"] = layout.offsets(flips), flips % layout.lanes
        records["row_flips"] = as_number(parities(flips, masks)) * row_bytes
        bundles, directions, is_outer = _bundled(layout, within[:, 1:3].tolist(), used_bits.tolist())
        records["bundle_first"], records["bundle_stop"] = bundles.T + first
        # The loop leaves out the highest bit of each flip, and so meets each group of packets once.
        bits = np.arange(layout.block_bits)
        is_left_out = (within[:, :, None] >> bits == 1).any(axis=1)
        left_out, piece_bits = is_left_out.sum(axis=1), is_outer.sum(axis=1)
        records["pieces"], records["count"] = 1 << piece_bits, 1 << used_bits - left_out - piece_bits
        records["in_packet"] = (records["flip_bits"] == 1) & (left_out == 0)
        records["repeats"] = 1 << records["flip_bits"] - left_out - records["in_packet"]
        order = np.argsort(is_outer + 2 * is_left_out, axis=1, kind="stable")
        directions = np.take_along_axis(directions, order, axis=1)
        in_state = np.bitwise_xor.reduce((directions[:, :, None] >> bits & 1) * blocks.directions, axis=2)
        count_bits = used_bits - left_out - piece_bits
        in_state, rows, streak_bits = _in_streaks(in_state, as_number(parities(in_state, masks)), count_bits)
        records["streak"] = 1 << np.minimum(streak_bits, _MOST_STREAK_BITS)
        records["steps"][:, : len(bits)] = np.bitwise_xor.accumulate(layout.offsets(in_state), axis=1)
        records["row_steps"][:, : len(bits)] = np.bitwise_xor.accumulate(rows * row_bytes, axis=1)
        self._records.append(records)
        amplitudes = layout.lanes << used_bits + blocks.covered - layout.block_bits
        self.multiplications += int(amplitudes @ [operation.multiplications for operation, _ in held.members])
        return GatePass(
            blocks, first, self.count, held.size, int(records["count"] @ records["pieces"]), filled
        )

    def _row(self, operation: Operation, flips: list[int]) -> tuple[int, ...]:
        """Record its gates and their terms. Returns `_ROW_FIELDS`, the bits reached so far, and two flips."""
        first_gate, is_movable = len(self._gates), False
        column, sectors = operation.flips.coordinates, operation.masks.coordinates
        for (bits, form, matrix, start), paulis, _, _ in operation.gates:
            first_term = len(self._terms)
            self._terms += [
                (*own, turns, column(flip), sectors(mask), mask)
                for own, (flip, mask, turns) in zip(form.terms, paulis, strict=True)
            ]
            if matrix is None:
                self.positions[start], is_movable = self.count, True
            elif not (start := self.constants.get(content := matrix.tobytes(), 0)):
                self._constant_count += matrix.size
                start = self.constants[content] = -self._constant_count
            self._gates.append((first_term, len(self._terms), start, 1 << len(bits), matrix is None))
        self.count += 1
        self._reached = max(self._reached, max(flips, default=0).bit_length() - self._layout.lane_bits)
        kind = operation.kinds & -operation.kinds
        head = len(flips), kind, len(operation.masks.basis), first_gate, len(self._gates), is_movable
        return *head, self._reached, *[*flips, 0, 0][:2]

    def arrays(self) -> dict[str, Array]:
        terms = np.array(self._terms, np.int64).reshape(-1, TERM.itemsize // 8)
        terms[:, -1] = self._numbering.masks(terms[:, -1]) % self._layout.lanes
        operations = np.concatenate([np.empty(0, np.int64), *(one.view(np.int64) for one in self._records)])
        signs = self._layout.lane_signs()
        gates = np.array(self._gates, np.int64)
        return {"operations": operations, "gates": gates, "terms": terms, "signs": np.array([signs, -signs])}


def _in_streaks(directions: Array, sectors: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Other directions that span the first `counts` of each row, of which the first keep the sector.

    `sectors` is what each direction does to the sector. Returns both anew, and how many keep it.
    """
    each, is_open = np.arange(len(counts)), np.arange(directions.shape[1]) < counts[:, None]
    for bit in range(int(sectors.max()).bit_length()):
        # Gaussian elimination: one direction that changes this bit is added to all others that do.
        changes = is_open & (sectors >> bit & 1 == 1)
        pivots = each, changes.shape[1] - 1 - changes[:, ::-1].argmax(axis=1)
        is_open[pivots] &= ~changes[pivots]
        changes[pivots] = False
        directions, sectors = (one ^ changes * one[pivots][:, None] for one in (directions, sectors))
    order = each[:, None], np.argsort(~is_open, axis=1, kind="stable")
    return directions[order], sectors[order], is_open.sum(axis=1)


def _bundled(layout: Layout, flips: Sequence[list[int]], used_bits: Sequence[int]) -> list[Array]:
    """For each operation: its bundle's range, a direction for each bit, and which lead to other pieces.

    A piece consists of a few rows of packets, so that it spreads evenly over the sets of the cache.
    """
    units, row_bits = [1 << bit for bit in range(layout.block_bits)], layout.piece_bits - PIECE_ROW_BITS
    row_bits = row_bits if layout.is_one_block else min(row_bits, layout.run_bits)
    has_pieces, rows = layout.block_bits > layout.piece_bits + 1, list[tuple[Any, ...]]()
    while (first := len(rows)) < len(flips):
        if not has_pieces or used_bits[first] < layout.block_bits:
            rows.append(((first, first + 1), units, [False] * len(units)))
            continue
        piece, stop = Subspace(units[:row_bits]), first
        for own in flips[first : first + MOST_BUNDLED]:
            if len(piece.basis) + piece.growth(own) > layout.piece_bits:
                break
            piece.fill(own, layout.piece_bits)
            stop += 1
        piece.fill(units, layout.piece_bits)
        inner = {1 << vector.bit_length() - 1: vector for vector in piece.reduced_basis()}
        row = (first, stop), [inner.get(unit, unit) for unit in units], [unit not in inner for unit in units]
        rows += [row] * (stop - first)
    return list(map(np.array, zip(*rows, strict=True)))
