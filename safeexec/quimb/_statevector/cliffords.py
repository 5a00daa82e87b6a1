"""Gates as sums of Pauli strings, and moving the fixed Clifford gates past them to the end of the circuit.

A Clifford gate turns each Pauli string into another. So it need not be applied: the gates after it, and the
Hamiltonian, are rewritten instead. A ladder of CNOTs around an RZ then is one rotation about a long string.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from safeexec.quimb._arrays import Array
from safeexec.quimb._hamiltonian.paulis import String, X, Y, Z
from safeexec.quimb._statevector.kernels.instructions import MOST_MASKS, Kind
from safeexec.quimb._statevector.subspace import Subspace, set_bits

#: `(flip, mask, turns)` stands for `i**turns * Z**mask * X**flip`, with a bit of each for each qubit.
Pauli = tuple[int, int, int]

# A few units of rounding, in a matrix whose rows have the norm 1.
_ROUNDING = 1e-15
_REAL_PART, _IMAGINARY_PART = 1, 2
_REAL, _IMAGINARY = int(Kind.REAL), int(Kind.IMAGINARY)
_MOST_FLIP_BITS = 2
_MOST_CLIFFORD_SIDE = 8
#: A gate on more qubits has too many strings to list.
MOST_LISTED_QUBITS = 8


class Form(NamedTuple):
    """What holds for a gate at every angle. The bits of its matrix's index are its own qubits."""

    #: The `(flip, mask)` of each string that it holds, and the parts that the string's weight can have.
    terms: tuple[tuple[int, int], ...]
    parts: tuple[int, ...]
    #: The numbers of some terms of which all are products.
    generators: tuple[int, ...]
    flip_bits: int
    #: For a Clifford gate `K`, `K† P K` for `P` the X of each bit and then the Z of each bit.
    images: tuple[Pauli, ...] | None
    #: Whether it is a Clifford gate that permutes basis states, with phases, as CNOT and S do and H does not.
    permutes: bool
    is_unitary: bool = True


#: Of a gate whose strings are not listed. It counts as too wide for the kernels.
UNLISTED = Form((), (), (), MOST_LISTED_QUBITS + 1, None, False)
NOT_UNITARY = UNLISTED._replace(is_unitary=False)


class Gate(NamedTuple):
    """`bits` are those of the state's index, for each bit of the matrix's from the lowest.

    A fixed gate has a `matrix`. A movable one has None, and its entries are found from `start` on.
    If a matrix has fewer bits than `bits`, the last of those are controls.
    """

    bits: tuple[int, ...]
    form: Form
    matrix: Array | None
    start: int = -1


class PauliGate(NamedTuple):
    """A gate with what each of its terms has become, and bases of their flips and masks."""

    gate: Gate
    paulis: list[Pauli]
    flips: list[int]
    masks: list[int]

    @property
    def kinds(self) -> int:
        """Which of `Kind.REAL` and `Kind.IMAGINARY` it is, as bits."""
        kinds = _REAL | _IMAGINARY
        for (flip, _, turns), parts in zip(self.paulis, self.gate.form.parts, strict=True):
            is_real = parts == (_IMAGINARY_PART if turns & 1 else _REAL_PART)
            if parts == _REAL_PART | _IMAGINARY_PART or not (flip or is_real):
                return 0
            if flip:
                kinds &= _REAL if is_real else _IMAGINARY
        return kinds


def form_of(matrices: Array, *, is_fixed: bool) -> Form:
    """Of a fixed matrix, or of any real combination of a stack of matrices."""
    analyse = _cached_form if matrices.size <= 1024 else _form
    return analyse(matrices.astype(complex, copy=False).tobytes(), matrices.shape[-1], is_fixed)


@functools.cache
def general_form(side: int) -> Form:
    terms = tuple(divmod(number, side) for number in range(side**2))
    generators = tuple(1 << bit for bit in range(2 * side.bit_length() - 2))
    parts = (_REAL_PART | _IMAGINARY_PART,) * len(terms)
    return Form(terms, parts, generators, side.bit_length() - 1, None, False)


@functools.cache
def _signs(side: int) -> Array:
    signs: Array = scipy.linalg.hadamard(side, float)
    return signs


def _weights(matrices: Array) -> Array:
    """The weight of each string in each matrix, by flip and mask."""
    rows = np.arange(matrices.shape[-1])
    weights: Array = matrices[..., rows, rows[:, None] ^ rows] @ _signs(len(rows)) / len(rows)
    return weights


def _form(content: bytes, side: int, is_fixed: bool) -> Form:
    matrices = np.frombuffer(content, complex).reshape(-1, side, side)
    weights = _weights(matrices)
    real, imag = ((np.abs(part) > _ROUNDING).any(axis=0) for part in (weights.real, weights.imag))
    parts = _REAL_PART * real + _IMAGINARY_PART * imag
    terms = tuple((flip, mask) for flip, mask in np.argwhere(parts).tolist())
    products, flips = Subspace(), Subspace(flip for flip, _ in terms)
    generators = tuple(n for n, (flip, mask) in enumerate(terms) if products.add(flip * side + mask))
    # The strings of a Clifford gate all have weights of one size.
    may_be_clifford = (
        is_fixed and side <= _MOST_CLIFFORD_SIDE and np.ptp(np.abs(weights[0][parts > 0])) < 1e-9
    )
    images = _images(matrices[0]) if may_be_clifford else None
    permutes = images is not None and not any(flip for flip, _, _ in images[len(images) // 2 :])
    return Form(terms, tuple(parts[parts > 0].tolist()), generators, len(flips.basis), images, permutes)


_cached_form = functools.lru_cache(4096)(_form)


def _images(matrix: Array) -> tuple[Pauli, ...] | None:
    rows = np.arange(len(matrix))
    units = [1 << bit for bit in range(len(matrix).bit_length() - 1)]
    products = [matrix[rows ^ unit] for unit in units] + [
        matrix * _signs(len(rows))[unit, :, None] for unit in units
    ]
    images = []
    for weights in _weights(matrix.conj().T @ np.array(products)):
        found = np.argwhere(np.abs(weights) > 2 * _ROUNDING).tolist()
        if len(found) != 1:
            return None
        ((flip, mask),) = found
        images.append((flip, mask, round(2 * np.angle(weights[flip, mask]) / np.pi) % 4))
    return tuple(images)


def fixed_gate(bits: tuple[int, ...], matrix: Array) -> Gate:
    return Gate(bits, UNLISTED if len(bits) > MOST_LISTED_QUBITS else form_of(matrix, is_fixed=True), matrix)


def inverse_of(gates: Sequence[Gate]) -> list[Gate]:
    """The fixed gates that undo these."""
    return [fixed_gate(gate.bits, np.asarray(gate.matrix).conj().T) for gate in reversed(gates)]


def index_bits(qubits: Sequence[int], width: int) -> tuple[int, ...]:
    """The `bits` of a gate on these qubits, and the other way round. Qubit 0 is the highest bit."""
    return tuple([width - 1 - qubit for qubit in qubits[::-1]])


class Frame:
    """The Clifford gates that have been put off, as a tableau: what X and Z on each bit have become."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._reset()

    def _reset(self) -> None:
        self._x: list[Pauli] = [(1 << bit, 0, 0) for bit in range(self._width)]
        self._z: list[Pauli] = [(0, 1 << bit, 0) for bit in range(self._width)]
        self._put_off: list[Gate] = []

    def rewritten(self, gates: Sequence[Gate], applied: Container[int]) -> Iterator[PauliGate | Gate]:
        """The gates to apply, with the Clifford gates whose numbers are in `applied`.

        One that is too wide for the kernels comes as it is.
        """
        for number, gate in enumerate(gates):
            bits, form = gate.bits, gate.form
            if form.images is not None and number not in applied:
                images = [self._image(bits, *image) for image in form.images]
                for at, bit in enumerate(bits):
                    self._x[bit], self._z[bit] = images[at], images[at + len(bits)]
                self._put_off.append(gate)
            elif found := self._narrow(gate):
                yield found
            else:
                yield from self.caught_up()
                yield self._narrow(gate) or gate

    def owed(self) -> list[Gate]:
        """The gates that were put off. Of the pairs that undo each other, only the phase is left."""
        numbers, phase = unpaired(self._put_off)
        gates = [self._put_off[number] for number in numbers]
        return gates if phase == 1 else [*gates, fixed_gate((0,), phase * np.eye(2))]

    def caught_up(self) -> Iterator[PauliGate | Gate]:
        """The gates that are owed, after which the frame is the identity."""
        gates = self.owed()
        self._reset()
        for gate in gates:
            yield self._narrow(gate) or gate

    def string(self, string: String, bit_of: Sequence[int]) -> Pauli:
        flip = sum(1 << at for at, (_, letter) in enumerate(string) if letter != Z)
        mask = sum(1 << at for at, (_, letter) in enumerate(string) if letter != X)
        turns = -sum(letter == Y for _, letter in string)
        return self._image([bit_of[qubit] for qubit, _ in string], flip, mask, turns)

    def _image(self, bits: Sequence[int], own_flip: int, own_mask: int, turns: int = 0) -> Pauli:
        flip = mask = 0
        for own, images in ((own_mask, self._z), (own_flip, self._x)):
            for at in set_bits(own):
                other_flip, other_mask, other_turns = images[bits[at]]
                turns += other_turns + 2 * (flip & other_mask).bit_count()
                flip ^= other_flip
                mask ^= other_mask
        return flip, mask, turns & 3

    def _narrow(self, gate: Gate) -> PauliGate | None:
        if gate.form.flip_bits > _MOST_FLIP_BITS:
            return None
        paulis = [self._image(gate.bits, flip, mask) for flip, mask in gate.form.terms]
        generators = [paulis[number] for number in gate.form.generators]
        flips, masks = (Subspace([pauli[part] for pauli in generators]).basis for part in range(2))
        is_narrow = len(flips) <= _MOST_FLIP_BITS and len(masks) <= MOST_MASKS
        return PauliGate(gate, paulis, flips, masks) if is_narrow else None


def unpaired(gates: Sequence[Gate]) -> tuple[list[int], complex]:
    """The numbers of the Clifford gates that no other undoes, and the phase that the other Cliffords leave.

    It goes backwards, so that a first layer of H is not taken to be undone by the start of a ladder.
    """
    kept: dict[int, Any] = {}
    nearest: dict[int, list[int]] = defaultdict(lambda: [-1])
    phases: dict[tuple[bytes, bytes], complex] = {}
    phase = 1 + 0j
    for number in reversed(range(len(gates))):
        bits, form, matrix, _ = gates[number]
        if matrix is None or form.images is None:
            continue
        after = nearest[bits[0]][-1]
        if after >= 0 and gates[after].bits == bits and all(nearest[bit][-1] == after for bit in bits):
            if (key := (kept[after].tobytes(), matrix.tobytes())) not in phases:
                phases[key] = complex((kept[after] @ matrix).trace()) / len(matrix)
            # This mean of the diagonal has size 1 if the product is a phase, and otherwise at most 0.71.
            if abs(phases[key]) > 0.9:
                phase *= phases[key]
                del kept[after]
                for bit in bits:
                    nearest[bit].pop()
                continue
        kept[number] = matrix
        for bit in bits:
            nearest[bit].append(number)
    return sorted(kept), phase / abs(phase)
