"""Where a state's amplitudes lie in memory, and the blocks in which a pass visits them."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._llvm.linker import vector_bytes
from safeexec.quimb._statevector.kernels.instructions import (
    CYCLE,
    TILE_BITS,
)
from safeexec.quimb._statevector.subspace import Subspace, as_number, parities, set_bits

#: Two blocks of each vector, the one in use and the one being read, should fill half of a core's L2 cache.
BLOCK_BYTES = 64 << 10
#: A piece of each vector should together fill half of the L1 cache. In a state of one block, a piece consists
#: of at most `2**PIECE_ROW_BITS` separate ranges of memory, since these all compete for the same sets.
_PIECE_BYTES, PIECE_ROW_BITS = 8 << 10, 2
# Memory is quick only if this much is read in a row.
_RUN_BYTES = 512
_MOST_CHUNKS = 32
#: Only so many of the latest passes are tried, which keeps the planning linear.
PASSES_TRIED = 32


class Layout:
    """How a state of `width` qubits lies in packets and blocks. A very small one is padded with zeros."""

    def __init__(self, width: int, dtype: np.dtype[Any]) -> None:
        self.real = np.finfo(dtype).dtype
        self.lanes = vector_bytes() // self.real.itemsize
        self.lane_bits, self.packet_bytes = self.lanes.bit_length() - 1, 2 * vector_bytes()
        #: The state has `2**bits` packets, a block `2**block_bits`, and likewise a run and a piece.
        self.bits = max(width - self.lane_bits, TILE_BITS)
        most = max((BLOCK_BYTES // self.packet_bytes).bit_length() - 1, TILE_BITS + 2)
        # A state of up to four blocks stays in the cache whole, so it is taken as one.
        self.block_bits = (
            self.bits if self.packet_bytes << self.bits <= 4 * BLOCK_BYTES else min(most, self.bits)
        )
        self.run_bits = min(
            (_RUN_BYTES // self.packet_bytes).bit_length() - 1, max(self.block_bits - 4, TILE_BITS)
        )
        piece_bits = (_PIECE_BYTES // self.packet_bytes).bit_length() - 1
        self.piece_bits = (
            piece_bits if BLOCK_BYTES > _PIECE_BYTES else max(self.block_bits - 2, PIECE_ROW_BITS)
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
        """For each mask of the lanes, the sign that it gives each lane."""
        lanes = np.arange(self.lanes)
        signs: Array = 1 - 2 * parities(lanes, lanes).astype(self.real)
        return signs


class Numbering:
    """How basis states are numbered in memory. Bit `i` of an index flips the qubits in `flips.basis[i]`.

    Only sums of the given `basis` get a number, so a conserved parity halves the state.
    """

    def __init__(self, basis: Sequence[int], layout: Layout) -> None:
        places = Subspace(layout.scattered(1 << bit) for bit in range(len(basis)))
        sources = (set_bits(places.coordinates(1 << bit)) for bit in range(len(basis)))
        self.flips = Subspace(functools.reduce(operator.xor, (basis[at] for at in own)) for own in sources)
        self._basis = np.array(self.flips.basis, np.int64)

    def masks(self, masks: Array) -> Array:
        """Masks of the qubits as masks of the index, which give each basis state the same parity."""
        return as_number(parities(masks, self._basis))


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
        return as_number(flips[..., None] >> self._highest + self._layout.lane_bits & 1)

    def bits_below(self, bits: Array) -> Array:
        """How many of the block's bits reach packets numbered below `2**bits`."""
        return np.asarray(np.searchsorted(self._highest, bits))


class OpenPass:
    """A pass while it is being filled with operations, or with groups of strings."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.flips = Subspace(1 << bit for bit in range(layout.run_bits))
        self.members: list[Any] = []
        self.size = 0
        #: The `strings` of its operations together.
        self.strings = 0

    def takes(self, flips: Sequence[int], size: int, most: int) -> bool:
        """Whether its blocks have room for these flips, and its members' sizes stay within `most`."""
        room = self._layout.block_bits - len(self.flips.basis)
        return self.size + size <= most and (self._layout.is_one_block or self.flips.growth(flips) <= room)

    def add(self, member: Any, flips: Sequence[int], size: int) -> None:
        self.members.append(member)
        self.size += size
        for flip in () if self._layout.is_one_block else flips:
            self.flips.add(flip)


def aligned(size: int, dtype: Any = np.uint8) -> Array:
    """Empty memory that starts a cache line. Packets that straddle two take twice as long."""
    memory = np.empty(size * np.dtype(dtype).itemsize + 64, np.uint8)
    start: int = -memory.ctypes.data % 64
    array: Array = memory[start : start + len(memory) - 64].view(dtype)
    return array
