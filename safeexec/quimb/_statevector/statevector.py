"""Gates and Pauli strings as tables for the kernels, and a state vector that runs them."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.sequence import UnitaryGate
from safeexec.quimb._hamiltonian.paulis import String, X, Y, Z
from safeexec.quimb._statevector import kernels
from safeexec.quimb._statevector.kernels import FEWEST_BITS, LANE_BITS, LANES, Argument, Block
from safeexec.quimb._statevector.native import NativeCode

# A gate's entries, counted from 1, as a matrix on a block: alone on either qubit, or on both in either order.
_ONE, _TWO = np.arange(1, 5).reshape(2, 2), np.arange(1, 17).reshape(2, 2, 2, 2)
_EMBEDDINGS = np.array(
    [
        m.ravel()
        for m in (
            np.kron(_ONE, np.eye(2, dtype=int)),
            np.kron(np.eye(2, dtype=int), _ONE),
            _TWO,
            _TWO.transpose(1, 0, 3, 2),
        )
    ]
)
_LOW_BITS = np.arange(1 << FEWEST_BITS)
_SIGNS = np.concatenate(
    [side * (-1.0) ** np.bitwise_count(_LOW_BITS[:, None] & _LOW_BITS) for side in (1, -1)]
)


class _WideGate(NamedTuple):
    """A gate on more qubits than a block has, which NumPy applies before block number `before`."""

    before: int
    qubits: tuple[int, ...]
    entries: slice


class Tables:
    """Gates on the qubits 0 to `width - 1`, of which the first is the highest bit, and strings to measure.

    The kernels read a vector of entries of their own: those at `slots`, then the constants, then a zero.
    """

    def __init__(self, width: int, gates: Sequence[UnitaryGate], strings: dict[String, float]) -> None:
        self.width, self._bits = width, max(width, FEWEST_BITS)
        self.packets = 1 << self._bits - LANE_BITS
        order = sorted(range(len(gates)), key=lambda number: gates[number].movable < 0)
        movable = sum(gate.movable >= 0 for gate in gates)
        self.slots = np.concatenate(
            [np.empty(0, int), *(gates[n].matrix for n in order[:movable])], axis=None
        )
        self.constants = np.concatenate([*(gates[n].matrix for n in order[movable:]), [0j]], axis=None)
        starts = dict(
            zip(order, itertools.accumulate((gates[n].matrix.size for n in order), initial=0), strict=False)
        )
        #: For each movable gate, where its entries are, and the first block that must wait for it.
        self.places: dict[int, tuple[slice, int]] = {}
        self.wide: list[_WideGate] = []
        self._lay_out(gates, starts)
        self.runs, self.strings = self._string_tables(strings)

    def _lay_out(self, gates: Sequence[UnitaryGate], starts: dict[int, int]) -> None:
        def place(number: int, block: int) -> slice:
            entries = slice(starts[number], starts[number] + gates[number].matrix.size)
            if gates[number].movable >= 0:
                self.places[gates[number].movable] = entries, block
            return entries

        blocks: list[Block] = []
        members: list[tuple[int, int]] = []
        for qubits, numbers in _fused(gates):
            if len(qubits) > 2:
                self.wide.append(_WideGate(len(blocks), qubits, place(numbers[0], len(blocks))))
                continue
            bits = [self.width - 1 - qubit for qubit in qubits]
            spare = (bit for bit in range(LANE_BITS, self._bits) if bit not in bits)
            bits += (
                [next(bit for bit in reversed(range(self._bits)) if bit not in bits)]
                if len(bits) == 1
                else []
            )
            high, low = (1 << (bit if bit >= LANE_BITS else next(spare)) - LANE_BITS for bit in bits)
            high_lane, low_lane = (1 << bit if bit < LANE_BITS else 0 for bit in bits)
            own = [gates[number] for number in numbers]
            is_diagonal = not any(axes & ~Z for gate in own for axes in gate.axes)
            is_movable = any(gate.movable >= 0 for gate in own)
            for number, gate in zip(numbers, own, strict=True):
                embedding = 2 * (len(gate.qubits) - 1) + qubits.index(gate.qubits[0])
                members.append((place(number, len(blocks)).start, embedding))
            first = len(members) - len(own)
            blocks.append(Block(high, low, high_lane, low_lane, first, len(own), is_diagonal, is_movable))
        self.blocks = np.array(blocks, np.int64)
        offsets, embeddings = np.array(members, np.int64).reshape(-1, 2).T
        zero = len(self.slots) + len(self.constants) - 1
        self.members = np.where(_EMBEDDINGS[embeddings], _EMBEDDINGS[embeddings] + offsets[:, None] - 1, zero)

    def _string_tables(self, strings: dict[String, float]) -> tuple[Array, Array]:
        rows = []
        for string, value in strings.items():
            flips = sum(1 << self.width - 1 - qubit for qubit, letter in string if letter != Z)
            signs = sum(1 << self.width - 1 - qubit for qubit, letter in string if letter != X)
            # The kernel takes its signs from the packet that it writes, and not from the one that it reads.
            quarter_turns = (
                sum(letter == Y for _, letter in string) + 2 * ((flips & signs) >> LANE_BITS).bit_count()
            )
            value = -value if quarter_turns & 2 else value
            rows.append(
                (
                    flips % LANES,
                    quarter_turns & 1,
                    flips >> LANE_BITS,
                    signs >> LANE_BITS,
                    signs % len(_LOW_BITS),
                    value,
                )
            )
        rows.sort()
        runs, first = [], 0
        for kind, run in itertools.groupby(row[:2] for row in rows):
            runs.append((first, first := first + len(list(run)), *kind))
        table = np.array([(*row[2:5], 0) for row in rows], np.int64).reshape(-1, kernels.STRING_WORDS)
        table.view(float)[:, -1] = [row[-1] for row in rows]
        return np.array(runs, np.int64), table


def _fused(gates: Sequence[UnitaryGate]) -> list[tuple[tuple[int, ...], list[int]]]:
    """The qubits and the gates of each block, and of each gate that is too wide for one."""
    blocks: list[tuple[tuple[int, ...], list[int]]] = []
    latest: dict[int, list[int]] = {}
    waiting: dict[int, list[int]] = {}

    def start_block(qubits: tuple[int, ...]) -> list[int]:
        members = [number for qubit in qubits for number in waiting.pop(qubit, ())]
        blocks.append((qubits, members))
        latest.update(dict.fromkeys(qubits, members))
        return members

    def flush(qubits: Sequence[int]) -> None:
        for at in range(0, len(qubits), 2):
            start_block(tuple(qubits[at : at + 2]))

    for number, (qubits, *_) in enumerate(gates):
        if len(qubits) > 2:
            flush([qubit for qubit in qubits if qubit in waiting])
            blocks.append((qubits, [number]))
            for qubit in qubits:
                latest.pop(qubit, None)
        elif qubits[0] in latest and latest[qubits[0]] is latest.get(qubits[-1]):
            latest[qubits[0]].append(number)
        elif len(qubits) == 1:
            waiting.setdefault(qubits[0], []).append(number)
        else:
            start_block(qubits).append(number)
    flush(list(waiting))
    return blocks


class StateVector:
    """The working memory of one evaluation: a state, its costate, the gates' entries and their slopes."""

    def __init__(self, tables: Tables, states: Array, code: NativeCode) -> None:
        self._tables, self._kernels = tables, code.kernels
        self.state, self.costate = states
        self.entries, self.slopes = np.zeros((2, len(tables.slots) + len(tables.constants)), complex)
        self.entries[len(tables.slots) :] = tables.constants
        self._fused = np.empty((len(tables.blocks), 16), complex)
        arrays = self.state, self.costate, self.entries, self.slopes, self._fused
        addresses = (
            a.ctypes.data
            for a in (*arrays, tables.blocks, tables.members, tables.runs, tables.strings, _SIGNS)
        )
        self._arguments = (ctypes.c_int64 * (len(Argument) + 2))(*addresses, tables.packets, len(tables.runs))
        self._overlap = np.frombuffer(memoryview(self._arguments), complex, 1, 8 * len(Argument))
        self._address = ctypes.addressof(self._arguments)

    @classmethod
    def ready(cls, tables: Tables, entries: Array, code: NativeCode) -> "StateVector":
        """This thread's vector for the tables. Those of one width share their states, to stay in cache."""
        kept = code.workspace.kept
        if (vector := kept.get(tables)) is None:
            if tables.packets not in kept:
                kept[tables.packets] = _aligned((2, tables.packets, 2, LANES))
            vector = kept[tables] = cls(tables, kept[tables.packets], code)
        vector.entries[: len(tables.slots)] = entries[tables.slots]
        return vector

    def read(self, packets: Array) -> Array:
        """The amplitudes of `state` or `costate`."""
        amplitudes = np.empty((len(packets), LANES), complex)
        amplitudes.real, amplitudes.imag = packets[:, 0], packets[:, 1]
        return amplitudes.ravel()[: 1 << self._tables.width]

    def write(self, packets: Array, amplitudes: Array) -> None:
        rows = amplitudes.reshape(-1, min(LANES, len(amplitudes)))
        if rows.size < LANES * len(packets):
            packets.fill(0)
        packets[: len(rows), 0, : rows.shape[1]], packets[: len(rows), 1, : rows.shape[1]] = (
            rows.real,
            rows.imag,
        )

    def advance(self, first: int = 0, stop: int | None = None) -> None:
        """Apply the blocks from `first`, and the wide gates just before them, up to `stop` or to the end."""
        for gate in self._tables.wide:
            if first <= gate.before and (stop is None or gate.before < stop):
                self._run(kernels.advance, first, gate.before)
                self._apply(self.state, gate.qubits, self._matrix(gate))
                first = gate.before
        self._run(kernels.advance, first, len(self._tables.blocks) if stop is None else stop)

    def apply_strings(self) -> None:
        self._kernels[kernels.apply_strings](self._address)

    def overlap(self) -> complex:
        self._kernels[kernels.overlap](self._address)
        return complex(self._overlap[0])

    def retreat(self) -> Array:
        """Take all gates back. Returns the overlap's derivative by the entry in each of the tables' slots."""
        self.slopes.fill(0)
        stop = len(self._tables.blocks)
        for gate in reversed(self._tables.wide):
            self._run(kernels.retreat, gate.before, stop)
            inverse, stop = self._matrix(gate).conj().T, gate.before
            self._apply(self.state, gate.qubits, inverse)
            if gate.entries.start < len(self._tables.slots):
                ket, bra = (by_qubits(self.read(one), gate.qubits) for one in (self.state, self.costate))
                self.slopes[gate.entries] = (bra.conj() @ ket.T).ravel()
            self._apply(self.costate, gate.qubits, inverse)
        self._run(kernels.retreat, 0, stop)
        return self.slopes[: len(self._tables.slots)].copy()

    def _run(self, kernel: Callable[..., None], first: int, stop: int) -> None:
        self._arguments[Argument.FIRST_BLOCK], self._arguments[Argument.BLOCK_COUNT] = first, stop - first
        self._kernels[kernel](self._address)

    def _matrix(self, gate: _WideGate) -> Array:
        return self.entries[gate.entries].reshape(2 ** len(gate.qubits), -1)

    def _apply(self, packets: Array, qubits: Sequence[int], matrix: Array) -> None:
        self.write(packets, applied(functools.partial(np.matmul, matrix), self.read(packets), qubits))


def _aligned(shape: tuple[int, ...]) -> Array:
    """Packets that straddle cache lines take twice as long."""
    memory = np.empty(math.prod(shape) + LANES)
    skipped = -memory.ctypes.data % (8 * LANES) // 8
    return memory[skipped : skipped + math.prod(shape)].reshape(shape)


def by_qubits(amplitudes: Array, qubits: Sequence[int]) -> Array:
    """A state as a matrix whose rows run over these qubits."""
    tensor = amplitudes.reshape((2,) * (len(amplitudes).bit_length() - 1))
    return np.moveaxis(tensor, qubits, range(len(qubits))).reshape(2 ** len(qubits), -1)


def applied(operator: Callable[[Array], Array], amplitudes: Array, qubits: Sequence[int]) -> Array:
    tensor = operator(by_qubits(amplitudes, qubits)).reshape((2,) * (len(amplitudes).bit_length() - 1))
    return np.moveaxis(tensor, range(len(qubits)), qubits).ravel()
