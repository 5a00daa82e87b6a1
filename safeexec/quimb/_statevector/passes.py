"""Dealing operations and Pauli strings to passes over the state, as the records that the kernels read."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._llvm.linker import vector_bytes
from safeexec.quimb._statevector.fusion import Operation
from safeexec.quimb._statevector.kernels.records import (
    CYCLE,
    MOST_BUNDLED,
    MOST_MASKS,
    OPERATION,
    STRINGS,
    TERM,
    TILE_BITS,
)
from safeexec.quimb._statevector.subspace import Subspace, set_bits

#: A block of the state and one of the costate should together fill about half of a core's own cache.
BLOCK_BYTES = 128 << 10
# A piece of each should together fill half of the nearest cache, with no more rows than half of its ways.
_PIECE_BYTES, _PIECE_ROW_BITS = 8 << 10, 2
# Memory is quick only if this much is read in a row.
_RUN_BYTES = 512
_MOST_CHUNKS = 32
# Memory is asked for a little more after each streak, and could not take a longer one's share at once.
_MOST_STREAK_BITS = 5
# What one pass holds must stay in the cache beside its blocks.
_MOST_TABLE_BYTES = 96 << 10
_MOST_STRING_GROUPS = 128
# Only so many of the latest passes or groups are tried, which keeps the planning linear.
_TRIED = 32

_ROW_FIELDS = "flip_bits", "kind", "mask_count", "first_gate", "stop_gate", "is_movable"

#: A flip, a mask, whether the coefficient is to be multiplied by i, and the coefficient.
WeightedString = tuple[int, int, int, float]


class Layout:
    """How a state of `width` qubits lies in packets and blocks. A very small one is padded with zeros."""

    def __init__(self, width: int, dtype: np.dtype[Any]) -> None:
        self.real = np.finfo(dtype).dtype
        self.lanes = vector_bytes() // self.real.itemsize
        self.lane_bits, self.packet_bytes = self.lanes.bit_length() - 1, 2 * vector_bytes()
        #: These count the bits of a packet's number.
        self.bits = max(width - self.lane_bits, TILE_BITS)
        most = max((BLOCK_BYTES // self.packet_bytes).bit_length() - 1, TILE_BITS + 2)
        # A state of two blocks is quicker in one piece.
        self.block_bits = self.bits if self.bits <= most + 1 else most
        self.run_bits = min(
            (_RUN_BYTES // self.packet_bytes).bit_length() - 1, max(self.block_bits - 4, TILE_BITS)
        )
        piece_bits = (_PIECE_BYTES // self.packet_bytes).bit_length() - 1
        self.piece_bits = (
            piece_bits if BLOCK_BYTES > _PIECE_BYTES else max(self.block_bits - 2, _PIECE_ROW_BITS)
        )
        self.state_bytes = self.packet_bytes << self.bits
        self.is_one_block = self.block_bits == self.bits

    def offsets(self, indices: Array) -> Array:
        """In bytes, of the packets that hold these amplitudes."""
        return (indices >> self.lane_bits) * self.packet_bytes

    def scattered(self, index: int) -> int:
        """Where an amplitude is put. Its high bits are hashed into those that choose a set of each cache.

        The runs of a block would otherwise lie a power of two apart, and push each other out of the cache.
        """
        if self.is_one_block:
            return index
        cuts, place = (self.run_bits, min(self.run_bits + 3, self.block_bits - 1), self.block_bits), index
        for low, high in itertools.pairwise(self.lane_bits + cut for cut in cuts):
            # The remainder of the high bits, as a polynomial, by x**(high - low) + x + 1.
            rest = index >> high << high
            while rest >> high:
                rest ^= (1 << high - low | 3) << rest.bit_length() - 1 - high + low
            place ^= rest
        return place

    def cycle_steps(self) -> Array:
        """For each bit that an offset carries into: how it changes when scattered 0, 1, 2 and 3 times."""
        rows = [[(2 << bit) - 1 << self.lane_bits for bit in range(self.bits)]]
        while len(rows) < CYCLE:
            rows.append(list(map(self.scattered, rows[-1])))
        return np.pad(
            self.offsets(np.array(rows).T), ((self.packet_bytes.bit_length() - 1, 1), (0, 0))
        ).ravel()

    def lane_signs(self) -> Array:
        lanes = np.arange(self.lanes)
        signs: Array = 1 - 2 * _parities(lanes, lanes).astype(self.real)
        return signs


class Blocks:
    """The blocks of one pass. Each holds all packets that the pass's flips lead to from any one of them.

    Only the packets numbered below `2**covered` are visited, since the others are known to be zero.
    """

    def __init__(self, layout: Layout, flips: Subspace, covered: int) -> None:
        flips.fill((1 << bit for bit in range(layout.bits)), layout.block_bits)
        basis = flips.reduced_basis()
        self._layout, self._highest = layout, np.array([vector.bit_length() - 1 for vector in basis])
        #: For each bit of a packet's number in the block, how it changes the index of its amplitudes.
        self.directions = np.array(basis) << layout.lane_bits
        self.covered = max(covered, basis[-1].bit_length())
        count = 1 << self.covered - layout.block_bits
        self.chunks = min(count, _MOST_CHUNKS)
        in_a_row = sum(vector == 1 << bit for bit, vector in enumerate(basis))
        runs = [0]
        for vector in basis[in_a_row:]:
            runs += [run ^ vector * layout.packet_bytes for run in runs]
        self.runs = np.array(runs)
        outer = (1 << self.covered) - 1 - sum(1 << vector.bit_length() - 1 for vector in basis)
        self.arguments = {
            "run_bytes": layout.packet_bytes << in_a_row,
            "block_bytes": layout.packet_bytes << layout.block_bits,
            "outer": outer * layout.packet_bytes,
            "chunks": self.chunks,
            "blocks_per_chunk": count // self.chunks,
        }

    def within(self, flips: Array) -> Array:
        """What flips of an amplitude's index do to a packet's number in the block."""
        return _as_number(flips[..., None] >> self._highest + self._layout.lane_bits & 1)

    def bits_below(self, bits: Array) -> Array:
        """How many of the block's bits reach packets numbered below `2**bits`."""
        return np.asarray(np.searchsorted(self._highest, bits))


class GatePass(NamedTuple):
    """The operations from `first` up to `stop`. The state is zero from the offset `filled` on before them."""

    blocks: Blocks
    first: int
    stop: int
    sums_bytes: int
    groups: int
    filled: int


class StringPass(NamedTuple):
    blocks: Blocks
    strings: Array
    families: Array
    tables: Array


def _parities(vectors: Array, masks: Array) -> Array:
    """The parity of each vector under each mask. Any leading axes are shared."""
    parities: Array = np.bitwise_count(vectors[..., :, None] & masks[..., None, :]) & 1
    return parities


def _as_number(bits: Array) -> Array:
    number: Array = bits @ (1 << np.arange(bits.shape[-1]))
    return number


def _padded(rows: Sequence[list[int]], length: int) -> Array:
    return np.array([row + [0] * (length - len(row)) for row in rows], np.int64)


def aligned(size: int, dtype: Any = np.uint8) -> Array:
    """Empty memory that starts a cache line. Packets that straddle two take twice as long."""
    memory = np.empty(size * np.dtype(dtype).itemsize + 64, np.uint8)
    start: int = -memory.ctypes.data % 64
    array: Array = memory[start : start + len(memory) - 64].view(dtype)
    return array


class Numbering:
    """The state's index in terms of `basis`: its bit `i` stands for the flip `basis[i]` of the qubits."""

    def __init__(self, basis: Sequence[int], layout: Layout) -> None:
        places = Subspace(layout.scattered(1 << bit) for bit in range(len(basis)))
        sources = (set_bits(places.coordinates(1 << bit)) for bit in range(len(basis)))
        self.flips = Subspace(functools.reduce(operator.xor, (basis[at] for at in own)) for own in sources)
        self._basis = np.array(self.flips.basis, np.int64)

    def masks(self, masks: Array) -> Array:
        return _as_number(_parities(masks, self._basis))


class _Bin:
    """A pass while it is being filled."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.flips = Subspace(1 << bit for bit in range(layout.run_bits))
        self.members: list[Any] = []
        self.size = self.strings = 0

    def takes(self, flips: Sequence[int], size: int, most: int) -> bool:
        room = self._layout.block_bits - len(self.flips.basis)
        return self.size + size <= most and (self._layout.is_one_block or self.flips.growth(flips) <= room)

    def add(self, member: Any, flips: Sequence[int], size: int) -> None:
        self.members.append(member)
        self.size += size
        for flip in () if self._layout.is_one_block else flips:
            self.flips.add(flip)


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
        """Give a number to a gate that the kernels do not apply."""
        self.positions[start] = self.count
        self._records.append(np.zeros(1, OPERATION))
        self.count += 1
        return self.count - 1

    def passes(self, operations: Sequence[Operation]) -> list[GatePass]:
        """Each operation goes to the first pass that has room, after all that it does not commute with."""
        layout, bins = self._layout, list[_Bin]()
        for operation in operations:
            flips = [self._numbering.flips.coordinates(flip) for flip in operation.flips.basis]
            packet_flips = [flip >> layout.lane_bits for flip in flips]
            size, chosen = layout.packet_bytes << len(flips) + len(operation.masks.basis), None
            for one in reversed(bins[-_TRIED:]):
                chosen = one if one.takes(packet_flips, size, _MOST_TABLE_BYTES) else chosen
                if one.strings & operation.blockers:
                    break
            if chosen is None:
                bins.append(chosen := _Bin(layout))
            chosen.add((operation, flips), packet_flips, size)
            chosen.strings |= operation.strings
        return list(map(self._pass, bins))

    def _pass(self, held: _Bin) -> GatePass:
        layout, first, filled = self._layout, self.count, self._layout.packet_bytes << self._covered
        blocks = Blocks(layout, held.flips, self._covered)
        self._covered, records = blocks.covered, np.zeros(len(held.members), OPERATION)
        *columns, reached, low, high = np.array([self._row(*member) for member in held.members]).T
        for name, column in zip(_ROW_FIELDS, columns, strict=True):
            records[name] = column
        masks = _padded([operation.masks.basis for operation, _ in held.members], MOST_MASKS)
        records["masks"] = masks = self._numbering.masks(masks)
        row_bytes = layout.packet_bytes << records["flip_bits"][:, None]
        sizes = row_bytes[:, 0] << records["mask_count"]
        records["sums"] = np.cumsum(sizes) - sizes
        records["table"] = self.table_bytes + records["sums"]
        self.table_bytes += held.size

        flips = np.stack([0 * low, low, high, low ^ high], axis=1)
        within, used_bits = blocks.within(flips), blocks.bits_below(reached)
        records["packet_flips"], records["lane_flips"] = layout.offsets(flips), flips % layout.lanes
        records["row_flips"] = _as_number(_parities(flips, masks)) * row_bytes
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
        in_state, rows, streak_bits = _in_streaks(
            in_state, _as_number(_parities(in_state, masks)), count_bits
        )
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
    units, row_bits = [1 << bit for bit in range(layout.block_bits)], layout.piece_bits - _PIECE_ROW_BITS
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


class _Group(NamedTuple):
    """Strings with one flip. `masks` spans the parts of their masks that lie above the lanes."""

    lane_flip: int
    is_imaginary: int
    flip: int
    masks: Subspace
    strings: list[tuple[int, float]]


def string_passes(
    layout: Layout, numbering: Numbering, strings: Iterable[WeightedString]
) -> list[StringPass]:
    """A string is left out if it leads to where no gate does, since it then adds nothing."""
    kept = [string for string in strings if string[0] in numbering.flips]
    masks = numbering.masks(np.array([string[1] for string in kept], np.int64)).tolist()
    by_flip: dict[tuple[int, int], list[_Group]] = defaultdict(list)
    for (flip, _, is_imaginary, value), mask in zip(kept, masks, strict=True):
        alike, upper = by_flip[flip, is_imaginary], mask & -layout.lanes
        most = MOST_MASKS - 2 * bool(flip)
        group = next((one for one in alike[-_TRIED:] if upper in one.masks), None)
        if group is None:
            if not alike or len(alike[-1].masks.basis) == most:
                flip = numbering.flips.coordinates(flip)
                alike.append(_Group(flip % layout.lanes, is_imaginary, flip, Subspace(), []))
            group = alike[-1]
            group.masks.add(upper)
        group.strings.append((mask, value))

    bins: list[_Bin] = []
    for group in sorted((one for alike in by_flip.values() for one in alike), key=lambda one: one.flip):
        flips = [group.flip >> layout.lane_bits]
        chosen = next((one for one in bins[-_TRIED:] if one.takes(flips, 1, _MOST_STRING_GROUPS)), None)
        if chosen is None:
            bins.append(chosen := _Bin(layout))
        chosen.add(group, flips, 1)
    return [_string_pass(layout, held) for held in bins]


def _string_pass(layout: Layout, held: _Bin) -> StringPass:
    groups: list[_Group] = sorted(held.members, key=lambda group: group[:2])
    blocks, records = Blocks(layout, held.flips, layout.bits), np.zeros(len(groups), STRINGS)
    row_bytes = layout.packet_bytes // 2
    records["packet_flip"] = layout.offsets(np.array([group.flip for group in groups]))
    records["mask_count"] = counts = np.array([len(group.masks.basis) for group in groups])
    records["masks"] = masks = _padded([group.masks.basis for group in groups], MOST_MASKS)
    # A row is found by xor, which adds to a table's start only if that is a multiple of the table's size.
    by_size, starts = np.argsort(-counts, kind="stable"), np.empty_like(counts)
    starts[by_size] = np.cumsum(1 << counts[by_size]) - (1 << counts[by_size])
    records["table"] = starts * row_bytes
    steps = _as_number(_parities(blocks.directions, masks)) * row_bytes
    records["rows"][:, 1:3], records["rows"][:, 3] = steps[:, :TILE_BITS], steps[:, 0] ^ steps[:, 1]
    records["steps"][:, : layout.block_bits - TILE_BITS] = np.bitwise_xor.accumulate(
        steps[:, TILE_BITS:], axis=1
    )

    # The lanes are flipped after the sum, so each lane takes the sign of the one that it will end in.
    rows, lanes, values = zip(
        *(
            (start + group.masks.coordinates(mask & -layout.lanes), mask % layout.lanes,
             -value if (mask & group.lane_flip).bit_count() & 1 else value)
            for group, start in zip(groups, starts.tolist(), strict=True)
            for mask, value in group.strings
        ),
        strict=True,
    )  # fmt: skip
    weights = np.zeros((int((1 << counts).sum()), layout.lanes))
    np.add.at(weights, list(rows), np.array(values)[:, None] * layout.lane_signs()[list(lanes)])
    for bit in range(counts.max()):
        # One step of the Walsh-Hadamard transform, for all tables that have this bit.
        low, high = (
            weights[: (1 << counts[counts > bit]).sum()].reshape(-1, 2, layout.lanes << bit).swapaxes(0, 1)
        )
        low[:], high[:] = low + high, low - high
    tables = aligned(weights.size, layout.real)
    tables[:] = weights.ravel()

    families: list[list[int]] = []
    for number, group in enumerate(groups):
        if not number or groups[number - 1][:2] != group[:2]:
            families.append([number, number, *group[:2]])
        families[-1][1] += 1
    return StringPass(blocks, records, np.array(families, np.int64), tables)
