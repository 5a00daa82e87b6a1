"""The engine's kernels for a state vector, which they change in place.

A state is a row of *packets*: the real parts of eight amplitudes, then their imaginary parts. The lowest
three bits of an amplitude's number are thus its lane. Gates are fused into *blocks* on two qubits, and a
block works on four packets at a time. A qubit of it that is a lane is first exchanged with a bit that is not.

Each kernel's arguments are those of `Argument`. Complex numbers outside a state are stored as in NumPy.
"""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register, joined, scalar_type

LANE_BITS = 3
LANES = 1 << LANE_BITS
#: A state has at least four packets.
FEWEST_BITS = LANE_BITS + 2
_PACKET_BYTES = 16 * LANES
_DOUBLE = scalar_type(np.dtype(float))


class Argument(enum.IntEnum):
    STATE = 0
    #: The Hamiltonian times the state, or the target.
    COSTATE = 1
    #: The entries of all gates, and the derivatives by them.
    ENTRIES = 2
    SLOPES = 3
    #: Sixteen complex numbers for each block.
    FUSED = 4
    BLOCKS = 5
    #: For each gate of each block, where the sixteen entries of its matrix on the block's qubits are.
    MEMBERS = 6
    RUNS = 7
    STRINGS = 8
    #: For each mask of the lowest five bits, the sign that it gives to 32 amplitudes; then their negatives.
    SIGNS = 9
    PACKETS = 10
    RUN_COUNT = 11
    FIRST_BLOCK = 12
    BLOCK_COUNT = 13


class Block(NamedTuple):
    """A row of the table of blocks. A lane of 0 means that the qubit is the stride's bit itself."""

    high_stride: int
    low_stride: int
    high_lane: int
    low_lane: int
    first_member: int
    member_count: int
    is_diagonal: int
    is_movable: int


#: Strings that flip the same lanes, and are all real or all imaginary: first, stop, lanes, is imaginary.
RUN_WORDS = 4
#: The packet bits that a string flips, those that give its sign, its row of signs, and its coefficient.
STRING_WORDS = 4


class _Complex(NamedTuple):
    real: Expression
    imag: Expression

    def each(self, change: Callable[[Expression], Expression]) -> "_Complex":
        return _Complex(change(self.real), change(self.imag))

    def conj(self) -> "_Complex":
        return _Complex(self.real, -self.imag)


def _multiply_add(a: _Complex, b: _Complex, total: _Complex | None) -> _Complex:
    a = a.each(lambda part: part.repeated(b.real.lanes) if part.lanes == 1 else part)
    real = a.real * b.real if total is None else a.real.intrinsic("fmuladd", b.real, total.real)
    imag = a.real * b.imag if total is None else a.real.intrinsic("fmuladd", b.imag, total.imag)
    return _Complex((-a.imag).intrinsic("fmuladd", b.imag, real), a.imag.intrinsic("fmuladd", b.real, imag))


def _times(
    matrix: Callable[[int, int], _Complex], rows: Sequence[_Complex], diagonal: bool = False
) -> list[_Complex]:
    """A four-by-four matrix of scalars times four vectors."""
    product = []
    for i in range(4):
        total = None
        for k in [i] if diagonal else range(4):
            total = _multiply_add(matrix(i, k), rows[k], total)
        assert total is not None
        product.append(total)
    return product


def _load(place: Pointer, lanes: int = 1) -> _Complex:
    return _Complex(place.load(_DOUBLE, lanes), (place + 8 * lanes).load(_DOUBLE, lanes))


def _store(place: Pointer, value: _Complex) -> None:
    place.store(value.real)
    (place + 8 * value.real.lanes).store(value.imag)


def _sum_of_lanes(vector: Expression) -> Expression:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector


def _xor(a: Expression, b: Expression) -> Expression:
    return a.emitted(a.builder.xor(a.raw, b.raw))


class _Registers:
    """Complex vectors that change in a loop or a branch."""

    def __init__(self, kernel: Kernel, initial: Sequence[_Complex]) -> None:
        self._parts = [[Register(kernel, part) for part in value] for value in initial]

    @classmethod
    def zeros(cls, kernel: Kernel, count: int) -> "_Registers":
        zero = kernel.constant(_DOUBLE, *[0.0] * LANES)
        return cls(kernel, [_Complex(zero, zero)] * count)

    def get(self) -> list[_Complex]:
        return [_Complex(real.get(), imag.get()) for real, imag in self._parts]

    def set(self, values: Sequence[_Complex]) -> None:
        for parts, value in zip(self._parts, values, strict=True):
            for variable, part in zip(parts, value, strict=True):
                variable.set(part)


class _BlockWriter:
    """Writes what applying a block and taking it back have in common."""

    def __init__(self, kernel: Kernel, number: Expression) -> None:
        self._kernel, arguments = kernel, kernel.arguments
        row = arguments.pointer(Argument.BLOCKS).after_words(number * len(Block._fields))
        self.row = {field: row[at] for at, field in enumerate(Block._fields)}
        self._has_lanes = False
        self.fused = arguments.pointer(Argument.FUSED) + number * 256

    def fused_entry(self, i: int, k: int) -> _Complex:
        return _Complex(*((self.fused + 64 * i + 32 * part + 8 * k).load(_DOUBLE) for part in range(2)))

    def member(self, number: Expression, table: Argument) -> list[list[Pointer]]:
        arguments = self._kernel.arguments
        places = arguments.pointer(Argument.MEMBERS).after_words((self.row["first_member"] + number) * 16)
        return [[arguments.pointer(table) + places[4 * i + k] * 16 for k in range(4)] for i in range(4)]

    def kinds(self) -> Iterator[bool]:
        """Emits its body once for each kind of block, and yields whether that kind is diagonal."""
        has_lanes = self.row["high_lane"] | self.row["low_lane"]
        for diagonal, self._has_lanes in itertools.product((False, True), repeat=2):
            is_kind = self.row["is_diagonal"].compare("==", int(diagonal))
            with self._kernel.when(is_kind & has_lanes.compare("!=" if self._has_lanes else "==", 0)):
                yield diagonal

    def quartets(self, *states: Pointer) -> Iterator[list[Pointer]]:
        """Loops over the four packets, of each state, that differ in the block's two bits."""
        kernel, high, low = self._kernel, self.row["high_stride"], self.row["low_stride"]
        following = Register(kernel, kernel.constant(WORD, 0))
        for _ in kernel.loop(kernel.arguments[Argument.PACKETS], step=4):
            first = following.get()
            following.set(((first | high | low) + 1) & (first.like(-1) - (high | low)))
            numbers = first, first | low, first | high, first | high | low
            yield [state + number * _PACKET_BYTES for state in states for number in numbers]

    def exchanged(self, packets: Sequence[_Complex]) -> list[_Complex]:
        """Bring the block's qubits out of the lanes. Doing it again puts them back."""
        if not self._has_lanes:
            return list(packets)
        registers = _Registers(self._kernel, packets)
        for (field, stride), bit in itertools.product((("high_lane", 2), ("low_lane", 1)), (1, 2, 4)):
            with self._kernel.when(self.row[field].compare("==", bit)):
                old, new = registers.get(), []
                for at in range(4):
                    side = bit if at & stride else 0
                    picks = [(lane & ~bit | side) + LANES * bool(lane & bit) for lane in range(LANES)]
                    pairs = zip(old[at & ~stride], old[at | stride], strict=True)
                    new.append(_Complex(*(low.shuffle(picks, high) for low, high in pairs)))
                registers.set(new)
        return registers.get()

    def load(self, places: Sequence[Pointer]) -> list[_Complex]:
        return self.exchanged([_load(place, LANES) for place in places])

    def store(self, places: Sequence[Pointer], packets: Sequence[_Complex]) -> None:
        for place, packet in zip(places, self.exchanged(packets), strict=True):
            _store(place, packet)


def _rows(entry: Callable[[int, int], _Complex]) -> list[_Complex]:
    return [_Complex(*(joined([entry(i, k)[part] for k in range(4)]) for part in range(2))) for i in range(4)]


def _entries_at(places: Sequence[Sequence[Pointer]]) -> Callable[[int, int], _Complex]:
    values = [list(map(_load, row)) for row in places]
    return lambda i, k: values[i][k]


def advance(kernel: Kernel) -> None:
    """Fuse the gates of each block, and apply it to the state."""
    arguments = kernel.arguments
    for step in kernel.loop(arguments[Argument.BLOCK_COUNT]):
        block = _BlockWriter(kernel, arguments[Argument.FIRST_BLOCK] + step)
        zero = kernel.constant(_DOUBLE, *[0.0] * 4)
        fused = _Registers(
            kernel, [_Complex(kernel.constant(_DOUBLE, *row), zero) for row in np.eye(4).tolist()]
        )
        for member in kernel.loop(block.row["member_count"]):
            fused.set(_times(_entries_at(block.member(member, Argument.ENTRIES)), fused.get()))
        for i, row in enumerate(fused.get()):
            _store(block.fused + 64 * i, row)
        for diagonal in block.kinds():
            for places in block.quartets(arguments.pointer(Argument.STATE)):
                block.store(places, _times(block.fused_entry, block.load(places), diagonal))


def retreat(kernel: Kernel) -> None:
    """Take the blocks back from both states, last first, and add up the derivatives by each gate."""
    arguments = kernel.arguments
    states = arguments.pointer(Argument.STATE), arguments.pointer(Argument.COSTATE)
    # The overlap with the block's two wires cut just after it: the costate's row, and the state's column.
    cut = kernel.allocate(_DOUBLE, 32)
    for step in kernel.loop(arguments[Argument.BLOCK_COUNT]):
        last = arguments[Argument.FIRST_BLOCK] + arguments[Argument.BLOCK_COUNT] - 1
        block = _BlockWriter(kernel, last - step)
        for diagonal in block.kinds():
            _take_back(kernel, block, states, cut, diagonal)
        with kernel.when(block.row["is_movable"].compare("!=", 0)):
            for member in kernel.loop(block.row["member_count"]):
                _move_cut(block, block.row["member_count"] - 1 - member, cut)


def _take_back(
    kernel: Kernel, block: _BlockWriter, states: Sequence[Pointer], cut: Pointer, diagonal: bool
) -> None:
    def inverse(i: int, k: int) -> _Complex:
        return block.fused_entry(k, i).each(lambda part: part.repeated(LANES)).conj()

    pairs = [(i, k) for i in range(4) for k in range(4) if i == k or not diagonal]
    sums = _Registers.zeros(kernel, len(pairs))
    for places in block.quartets(*states):
        kets, bras = block.load(places[:4]), block.load(places[4:])
        sums.set(
            [
                _multiply_add(bras[i].conj(), kets[k], old)
                for (i, k), old in zip(pairs, sums.get(), strict=True)
            ]
        )
        block.store(places[:4], _times(inverse, kets, diagonal))
        block.store(places[4:], _times(inverse, bras, diagonal))
    totals, zero = dict(zip(pairs, sums.get(), strict=True)), kernel.constant(_DOUBLE, 0.0)
    for i, k in itertools.product(range(4), repeat=2):
        _store(
            cut + 64 * i + 16 * k,
            totals[i, k].each(_sum_of_lanes) if (i, k) in totals else _Complex(zero, zero),
        )


def _move_cut(block: _BlockWriter, member: Expression, cut: Pointer) -> None:
    """Taking a gate back from the state alone leaves its derivative, and from both the next cut."""
    places = [[cut + 64 * i + 16 * k for k in range(4)] for i in range(4)]
    gate = _entries_at(block.member(member, Argument.ENTRIES))
    slopes = _times(_entries_at(places), _rows(lambda i, k: gate(i, k).conj()))
    earlier = _times(lambda i, k: gate(k, i), slopes)
    targets = block.member(member, Argument.SLOPES)
    for i, k in itertools.product(range(4), repeat=2):
        old = _load(targets[i][k])
        _store(targets[i][k], _Complex(*(a + b.shuffle([k]) for a, b in zip(old, slopes[i], strict=True))))
        _store(places[i][k], _Complex(*(part.shuffle([k]) for part in earlier[i])))


def apply_strings(kernel: Kernel) -> None:
    """Set the costate to a sum of Pauli strings times the state."""
    arguments = kernel.arguments
    state, signs = arguments.pointer(Argument.STATE), arguments.pointer(Argument.SIGNS)
    for first in kernel.loop(arguments[Argument.PACKETS], step=4):
        totals = _Registers.zeros(kernel, 4)
        for number in kernel.loop(arguments[Argument.RUN_COUNT]):
            run, sums = (
                arguments.pointer(Argument.RUNS).after_words(number * RUN_WORDS),
                _Registers.zeros(kernel, 4),
            )
            for at in kernel.loop(run[1], start=run[0]):
                string = arguments.pointer(Argument.STRINGS).after_words(at * STRING_WORDS)
                is_odd = (first & string[1]).intrinsic("ctpop") & 1
                row = signs + (string[2] + is_odd * (4 * LANES)) * (4 * 8 * LANES)
                coefficient = string.after_words(3).load(_DOUBLE).repeated(LANES)
                added = []
                for packet, old in enumerate(sums.get()):
                    weights = (row + 8 * LANES * packet).load(_DOUBLE, LANES) * coefficient
                    source = _load(state + _xor(first + packet, string[0]) * _PACKET_BYTES, LANES)
                    added.append(
                        _Complex(
                            *(weights.intrinsic("fmuladd", *two) for two in zip(source, old, strict=True))
                        )
                    )
                sums.set(added)
            for bit in (1, 2, 4):
                with kernel.when((run[2] & bit).compare("!=", 0)):
                    flipped = [lane ^ bit for lane in range(LANES)]
                    sums.set([_Complex(*(part.shuffle(flipped) for part in one)) for one in sums.get()])
            with kernel.when(run[3].compare("!=", 0)):
                sums.set([_Complex(-one.imag, one.real) for one in sums.get()])
            totals.set(
                [
                    _Complex(a.real + b.real, a.imag + b.imag)
                    for a, b in zip(totals.get(), sums.get(), strict=True)
                ]
            )
        for packet, total in enumerate(totals.get()):
            _store(arguments.pointer(Argument.COSTATE) + (first + packet) * _PACKET_BYTES, total)


def overlap(kernel: Kernel) -> None:
    """The conjugate of the costate times the state. It is stored after the arguments."""
    arguments, total = kernel.arguments, _Registers.zeros(kernel, 1)
    for packet in kernel.loop(arguments[Argument.PACKETS]):
        ket, bra = (
            _load(arguments.pointer(one) + packet * _PACKET_BYTES, LANES)
            for one in (Argument.STATE, Argument.COSTATE)
        )
        total.set([_multiply_add(bra.conj(), ket, total.get()[0])])
    _store(arguments.after_words(len(Argument)), total.get()[0].each(_sum_of_lanes))
