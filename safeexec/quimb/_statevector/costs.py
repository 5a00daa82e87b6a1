"""What a state vector will take in time and memory, estimated before anything is planned."""

from typing import NamedTuple

import numpy as np

from safeexec.quimb._circuit.cones import Cone
from safeexec.quimb._circuit.sequence import GateSequence, UnitaryGate
from safeexec.quimb._hamiltonian.paulis import Z
from safeexec.quimb._hamiltonian.terms import Overlap, PauliTerm, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY
from safeexec.quimb._statevector.cliffords import (
    MOST_LISTED_QUBITS,
    NOT_UNITARY,
    UNLISTED,
    Form,
    form_of,
    general_form,
)
from safeexec.quimb._statevector.fusion import multiplications
from safeexec.quimb._statevector.schedule import NUMPY_MULTIPLICATIONS, STRING_MULTIPLICATIONS
from safeexec.quimb._statevector.wide_operators import is_applied_sparsely

# Several diagonal gates share an operation.
_DIAGONAL_MULTIPLICATIONS = 3
# On one core, as measured on the processor that `paths` was, so that the two compare.
_CALL_NANOSECONDS, _GATE_NANOSECONDS, _MULTIPLICATION_NANOSECONDS = 40_000, 300, 0.06


class Cost(NamedTuple):
    """Of one gradient."""

    nanoseconds: float
    multiplications: float
    bytes: int


def gate_form(gate: UnitaryGate) -> Form:
    if not gate.is_unitary:
        return NOT_UNITARY
    if len(gate.qubits) > MOST_LISTED_QUBITS:
        return UNLISTED
    if gate.movable < 0:
        return form_of(gate.matrix, is_fixed=True)
    return general_form(len(gate.matrix)) if gate.span is None else form_of(gate.span, is_fixed=False)


def _gate_multiplications(gate: UnitaryGate) -> int:
    """About how many real multiplications a gate adds to a gradient, for each amplitude."""
    form = gate_form(gate)
    if form.images is not None:
        return 0
    if form.flip_bits > 2:
        is_sparse = gate.movable < 0 and is_applied_sparsely(gate.matrix)
        return NUMPY_MULTIPLICATIONS + 16 * (1 if is_sparse else len(gate.matrix))
    if form.flip_bits == 0:
        return _DIAGONAL_MULTIPLICATIONS
    return multiplications(form.flip_bits, is_rotation=len(form.terms) == 2)


def _term_multiplications(term: Term) -> float:
    if not isinstance(term, PauliTerm):
        return 8 if isinstance(term, Overlap) else 4 * term.passes + NUMPY_MULTIPLICATIONS / 4
    is_diagonal = len(term.strings) == 1 and all(letter == Z for _, letter in next(iter(term.strings)))
    return 1 if is_diagonal else STRING_MULTIPLICATIONS * len(term.strings)


class Load(NamedTuple):
    """What some terms add for each amplitude, and whether NumPy applies any of them."""

    multiplications: float
    uses_numpy: bool

    @classmethod
    def of(cls, term: Term) -> "Load":
        return cls(_term_multiplications(term), not isinstance(term, PauliTerm))

    def plus(self, other: "Load") -> "Load":
        return Load(self.multiplications + other.multiplications, self.uses_numpy or other.uses_numpy)


class CostModel:
    """Prices the cones of one circuit. A `traced` state vector applies and keeps every gate."""

    def __init__(self, sequence: GateSequence, *, traced: bool) -> None:
        self._traced, self._itemsize = traced, np.dtype(sequence.dtype).itemsize
        self._entangled = {qubit for qubit, factor in enumerate(sequence.factors) if len(factor.qubits) > 1}
        # The state before each of these is kept. They are in every cone.
        self._copies = sum(not gate.is_unitary for gate in sequence.gates)
        prices = np.array(
            [12 * len(gate.matrix) if traced else _gate_multiplications(gate) for gate in sequence.gates], int
        )
        # For each price but zero, the bits of the gates that have it.
        self._priced = {
            price: int.from_bytes(np.packbits(prices == price, bitorder="little").tobytes(), "little")
            for price in set(prices.tolist()) - {0}
        }

    def __call__(self, cone: Cone, load: Load) -> Cost:
        width, gates = len(cone.qubits), 0
        total, uses_numpy = load
        for price, bits in self._priced.items():
            if count := (bits & cone.gate_bits).bit_count():
                gates, total = gates + count, total + price * count
                uses_numpy |= price > NUMPY_MULTIPLICATIONS
        uses_numpy |= not self._entangled.isdisjoint(cone.qubits)
        # The state and the costate, and at most half a vector for NumPy's temporary arrays.
        size = (2 + self._copies) * self._itemsize + uses_numpy * self._itemsize // 2
        size += self._traced * BYTES_PER_ENTRY * (gates + int(load.multiplications) // STRING_MULTIPLICATIONS)
        total *= 2.0 ** min(width, 900)
        time = _CALL_NANOSECONDS + _GATE_NANOSECONDS * gates + _MULTIPLICATION_NANOSECONDS * total
        return Cost(time, total, size << width)
