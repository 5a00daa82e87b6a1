"""Reading a state's tensor network as an initial state and a sequence of unitary gates.

Gates are peeled off the open indices for as long as what is found there is unitary, to rounding and but for
a constant factor. Tags play no part, so
this finds split and controlled gates, swaps, and the gates of an earlier circuit in `psi0`. What quimb has
merged beyond recognition stays in the initial state, which costs time but changes no result.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._arrays import ROUNDING, SINGLE_ROUNDING, Array, Operand, is_monomial, isometry_defect
from safeexec.quimb._circuit.gates import Family
from safeexec.quimb._contracting.constant_states import normalised
from safeexec.quimb._hamiltonian.paulis import ALL_AXES, Z, axes_of
from safeexec.quimb._hamiltonian.terms import Overlap
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, fits

# The pieces of a split gate are joined into one matrix up to here. Controls need no joining.
_MOST_JOINED_QUBITS = 8
# Checking that a dense matrix is unitary takes one product, which at this size takes seconds.
_MOST_DENSE_QUBITS = 12
# quimb's tensor for a control, by output, input and bond. Its target has the identity and the gate less that.
_CONTROL = np.stack([np.eye(2), np.diag([0, 1])], axis=-1)
_NEARLY = 1e-4


@dataclass(frozen=True, slots=True)
class UnitaryGate:
    """`matrix` and `movable` are as an `Operand`'s `array` and `gate`. `axes` are as in `paulis`.

    At every angle, a movable gate of quimb's is a real combination of the matrices in `span`.
    A fixed `matrix` may be for the last of `qubits` only. The others are then controls.
    Only `with_start_as_gates` gives gates that are not unitary.
    """

    qubits: tuple[int, ...]
    matrix: Array
    movable: int
    axes: tuple[int, ...]
    span: Array | None = None
    is_unitary: bool = True

    @property
    def controls(self) -> int:
        return len(self.qubits) - (len(self.matrix).bit_length() - 1)


class Factor(NamedTuple):
    """A part of the initial state that is entangled with no other. Its open indices are its qubits."""

    qubits: tuple[int, ...]
    operands: list[Operand]

    @property
    def varies(self) -> bool:
        return any(operand.gate >= 0 for operand in self.operands)


class GateSequence(NamedTuple):
    """A wire is numbered by the qubit on which it ends. `factors[q]` is the factor in which wire `q` starts.

    Constant factors are normalised, and `norm` is what the state's norm was. If the initial state holds a
    movable tensor, it is one factor, left as it is, and `norm` is None. `dtype` is the precision to work in.
    """

    factors: list[Factor]
    gates: list[UnitaryGate]
    norm: float | None
    dtype: Any = np.complex128
    #: The qubits of a gate that is left in the initial state although it is nearly unitary, if there is one.
    near_miss: tuple[int, ...] = ()

    @property
    def initial_operands(self) -> list[Operand]:
        """The network of the whole initial state."""
        factors = {id(factor): factor for factor in self.factors}.values()
        return [operand for factor in factors for operand in factor.operands]


def read_sequence(
    operands: Sequence[Operand],
    outputs: Sequence[Hashable],
    families: Sequence[Family | None],
    dtype: Any,
    *,
    name: str = "the initial state",
    only_unitary: bool = True,
) -> GateSequence:
    """`families[g]` is the family of movable tensor `g`, or None if it can take any values."""
    rounding = SINGLE_ROUNDING if dtype == np.complex64 else ROUNDING
    peeler = _Peeler(operands, outputs, families, rounding, only_unitary=only_unitary)
    gates = peeler.peel()
    ends = peeler.frontier
    rest = [one.renamed(ends.get(i, ("start", i)) for i in one.indices) for one in peeler.remaining.values()]
    if any(operand.gate >= 0 for operand in rest):
        return GateSequence(
            [Factor(tuple(range(len(outputs))), rest)] * len(outputs), gates, None, dtype, peeler.near_miss
        )

    factors, total = {}, peeler.scale
    for members in _connected(rest):
        qubits = tuple(sorted({index for one in members for index in one.indices if isinstance(index, int)}))
        members, norm = normalised(members, qubits, name)
        factors.update(dict.fromkeys(qubits, Factor(qubits, members)))
        total *= norm
    return GateSequence([factors[qubit] for qubit in range(len(outputs))], gates, total, dtype)


def with_start_as_gates(sequence: GateSequence, families: Sequence[Family]) -> GateSequence | None:
    """For a state vector: the same state, with gates of any matrix in place of its varying initial state.

    It is not normalised, and has 64 bits, since such gates can leave a state tiny. None if there are no such
    gates, or if no state vector would fit.
    """
    wires = range(len(sequence.factors))
    if sequence.norm is not None or not fits(2 * BYTES_PER_ENTRY << len(wires)):
        return None
    start = read_sequence(sequence.initial_operands, wires, families, sequence.dtype, only_unitary=False)
    if not start.norm or start.norm == math.inf:
        return None
    scale = [] if start.norm == 1 else [UnitaryGate((0,), start.norm * np.eye(2), -1, (0,), is_unitary=False)]
    return GateSequence(start.factors, [*scale, *start.gates, *sequence.gates], 1.0)


def overlap_with_state(operands: Sequence[Operand], width: int, name: str) -> Overlap:
    """The overlap with a constant state, normalised. A circuit's norm is known without contracting it."""
    qubits = tuple(range(width))
    norm = read_sequence(operands, qubits, [], np.complex128, name=name).norm
    return Overlap(qubits, normalised(operands, qubits, name, norm)[0])


def _connected(operands: Sequence[Operand]) -> list[list[Operand]]:
    holders = _holders(operands)
    unseen, components = set(range(len(operands))), []
    for first in range(len(operands)):
        found = [first] if first in unseen else []
        unseen.discard(first)
        for number in found:
            new = unseen.intersection(other for index in operands[number].indices for other in holders[index])
            unseen -= new
            found += new
        if found:
            components.append([operands[number] for number in sorted(found)])
    return components


def _holders(operands: Sequence[Operand]) -> dict[Hashable, list[int]]:
    holders = defaultdict(list)
    for number, operand in enumerate(operands):
        for index in operand.indices:
            holders[index].append(number)
    return holders


class _Form(NamedTuple):
    """A block as a gate. Its wire `w` leads from its input number `order[w]` to its output number `w`."""

    matrix: Array
    order: Sequence[int]
    axes: tuple[int, ...]
    span: Array | None
    #: The block is this multiple of `matrix`.
    scale: float
    is_unitary: bool = True


class _Peeler:
    def __init__(
        self,
        operands: Sequence[Operand],
        outputs: Sequence[Hashable],
        families: Sequence[Family | None],
        rounding: float,
        *,
        only_unitary: bool,
    ) -> None:
        self.scale, self._rounding, self._only_unitary = 1.0, rounding, only_unitary
        self.near_miss: tuple[int, ...] = ()
        self.remaining = dict(enumerate(operands))
        #: The open indices of the remaining tensors, with their wires.
        self.frontier: dict[Hashable, Any] = {index: qubit for qubit, index in enumerate(outputs)}
        self._holders = _holders(operands)
        self._families = families
        self._forms: dict[Hashable, _Form | None] = {}

    def peel(self) -> list[UnitaryGate]:
        gates = []
        latest_first = sorted(-number for index in self.frontier for number in self._holders[index])
        while latest_first:
            number = -heapq.heappop(latest_first)
            if number not in self.remaining:
                continue
            for block in self._blocks(number):
                if found := self._take(block):
                    gates.append(found[0])
                    for earlier in (other for index in found[1] for other in self._holders[index]):
                        heapq.heappush(latest_first, -earlier)
                    break
        return gates[::-1]

    def _blocks(self, number: int) -> Iterator[list[int]]:
        """The tensor alone, then with the other pieces of a gate that quimb may have split."""
        yield [number]
        for index in self.remaining[number].indices:
            pieces = [self.remaining[other] for other in self._holders[index]]
            if len(pieces) > 1 and all(
                piece.gate < 0 and any(own in self.frontier for own in piece.indices) for piece in pieces
            ):
                yield list(self._holders[index])

    def _take(self, block: list[int]) -> tuple[UnitaryGate, list[Hashable]] | None:
        """If the block is a gate at the frontier, remove it, and return it with its input indices."""
        pieces = [self.remaining[number] for number in block]
        outputs: list[Hashable] = []
        inputs: list[Hashable] = []
        inner: list[Hashable] = []
        for index in dict.fromkeys(index for piece in pieces for index in piece.indices):
            is_inside = all(holder in block for holder in self._holders[index])
            if index not in self.frontier:
                (inner if is_inside else inputs).append(index)
            elif is_inside:
                outputs.append(index)
            else:
                return None
        if not 0 < len(outputs) == len(inputs) or len(inner) > _MOST_JOINED_QUBITS:
            return None

        labels = {index: label for label, index in enumerate(outputs + inputs + inner)}
        pattern = tuple(tuple(map(labels.__getitem__, piece.indices)) for piece in pieces)
        movable = pieces[0].gate
        content = self._families[movable] if movable >= 0 else tuple(one.array.tobytes() for one in pieces)
        key = content, pattern, tuple(piece.array.shape for piece in pieces), len(outputs)
        if key not in self._forms:
            self._forms[key] = self._form(pieces, pattern, len(outputs), self._rounding)
            if not self._forms[key] and movable < 0 and self._form(pieces, pattern, len(outputs), _NEARLY):
                self.near_miss = tuple(self.frontier[index] for index in outputs)
        if (form := self._forms[key]) is None:
            return None

        qubits = tuple(map(self.frontier.pop, outputs))
        for qubit, at in zip(qubits, form.order, strict=True):
            self.frontier[inputs[at]] = qubit
        for index in inputs:
            self._holders[index] = [holder for holder in self._holders[index] if holder not in block]
        for number in block:
            del self.remaining[number]
        matrix = form.matrix + pieces[0].array.item(0) if movable >= 0 else form.matrix
        self.scale *= form.scale
        return UnitaryGate(qubits, matrix, movable, form.axes, form.span, form.is_unitary), inputs

    def _form(
        self, pieces: Sequence[Operand], pattern: Sequence[Sequence[int]], count: int, rounding: float
    ) -> _Form | None:
        if len(pieces) > 1 and count > _MOST_JOINED_QUBITS:
            return _controlled_form(pieces, pattern, count, rounding)
        arguments: list[Any] = [x for one, own in zip(pieces, pattern, strict=True) for x in (one.array, own)]
        tensor, side = np.einsum(*arguments, range(2 * count)), 2**count
        if tensor.shape != (2,) * 2 * count:
            return None
        family, scale = None, 1.0
        if pieces[0].gate >= 0:
            family, tensor = self._families[pieces[0].gate], tensor - pieces[0].array.item(0)
            if not (family and family.is_unitary and _is_upright_or_transposed(tensor.reshape(side, side))):
                return self._as_any_matrix(tensor) if family else None
        elif found := _unitary_part(tensor.reshape(side, side), rounding):
            tensor, scale = found[0].reshape(tensor.shape), found[1]
        else:
            return self._as_any_matrix(tensor)

        def form(order: Sequence[int]) -> _Form:
            matrix = tensor.transpose(*range(count), *(count + at for at in order)).reshape(side, side)
            if family is None:
                return _Form(matrix, order, axes_of(matrix, rounding / 4), None, scale)
            if family.span is None:
                return _Form(matrix, order, (ALL_AXES,) * count, None, scale)
            return _Form(matrix, order, axes_of(family.span[:, matrix], 0), family.span[:, matrix], scale)

        # Any pairing of inputs with outputs is right, and the one that shows what commutes is best.
        orders = itertools.permutations(range(count)) if count <= 3 else [tuple(range(count))]
        return min(map(form, orders), key=lambda one: sum(axes.bit_count() > 1 for axes in one.axes))

    def _as_any_matrix(self, tensor: Array) -> _Form | None:
        if self._only_unitary:
            return None
        count = tensor.ndim // 2
        return _Form(
            tensor.reshape(2**count, -1), range(count), (ALL_AXES,) * count, None, 1.0, is_unitary=False
        )


def _controlled_form(
    pieces: Sequence[Operand], pattern: Sequence[Sequence[int]], count: int, rounding: float
) -> _Form | None:
    """Of a gate as quimb lays it out with `controls=`: a piece for each control, and then the target."""
    controls = len(pieces) - 1
    wires = [*([wire] for wire in range(controls)), range(controls, count)]
    if any(
        sorted(labels) != [*own, *(count + wire for wire in own), 2 * count]
        for labels, own in zip(pattern, wires, strict=True)
    ):
        return None
    *others, target = (one.array.transpose(np.argsort(own)) for one, own in zip(pieces, pattern, strict=True))
    if set(target.shape) != {2} or not all(np.array_equal(other, _CONTROL) for other in others):
        return None
    side = 2 ** (count - controls)
    idle, change = np.moveaxis(target.reshape(side, side, 2), -1, 0)
    found = _unitary_part(idle + change, rounding) if np.array_equal(idle, np.eye(side)) else None
    # Under controls, a factor is not one of the whole gate.
    if found is None or abs(found[1] - 1) > rounding:
        return None
    return _Form(found[0], range(count), (Z,) * controls + axes_of(found[0], rounding / 4), None, 1.0)


def _is_upright_or_transposed(positions: Array) -> bool:
    """Whether the rows of a matrix of positions are all the rows of the gate's own, or all its columns."""
    side, column = len(positions), np.sort(positions[:, 0])
    is_whole = positions.max() == positions.size - 1
    return bool(is_whole and any((column == stride * np.arange(side)).all() for stride in (1, side)))


def _unitary_part(matrix: Array, rounding: float) -> tuple[Array, float] | None:
    """A unitary and a factor whose product is `matrix`, if there are any."""
    with np.errstate(all="ignore"):
        scale = float((np.abs(matrix) ** 2).sum() / len(matrix)) ** 0.5
        scale = 1.0 if abs(scale - 1) <= ROUNDING / 8 else scale
        unitary = matrix / scale
        if len(matrix) > 2**_MOST_JOINED_QUBITS and is_monomial(matrix):
            sizes = np.abs(unitary).sum(axis=1, keepdims=True)
            return (unitary / sizes, scale) if np.abs(sizes**2 - 1).max() <= rounding else None
        if len(matrix) > 2**_MOST_DENSE_QUBITS or not (defect := isometry_defect(unitary)) <= rounding:
            return None
    while defect > ROUNDING:  # Newton's step, from single precision to double.
        unitary = unitary @ (3 * np.eye(len(matrix)) - unitary.conj().T @ unitary) / 2
        defect = isometry_defect(unitary)
    return unitary, scale
