"""From a circuit's gates and a Hamiltonian's strings to the passes that simulate them."""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._hamiltonian.paulis import String
from safeexec.quimb._statevector.cliffords import Frame, Gate, unpaired
from safeexec.quimb._statevector.fusion import Operation, fused
from safeexec.quimb._statevector.gate_passes import GatePass, GateTables
from safeexec.quimb._statevector.memory_layout import Layout, Numbering
from safeexec.quimb._statevector.string_passes import WeightedString, string_passes
from safeexec.quimb._statevector.subspace import Subspace
from safeexec.quimb._statevector.wide_operators import prepared

#: What the strings with one flip add to a gradient, in real multiplications for each amplitude.
STRING_MULTIPLICATIONS = 3
#: NumPy transposes the state before and after each product, which takes as long as this many.
NUMPY_MULTIPLICATIONS = 400
# With fewer multiplications for each gate, 200 gradients take less time than another draft does.
_WORTH_A_DRAFT = 2000


class WideGate(NamedTuple):
    """A gate that is too wide for the kernels, and that NumPy applies. It counts as an operation."""

    gate: Gate
    first: int
    #: As `wide_operators.prepared` gives it, or None for a movable gate.
    matrix: Any


class _Draft(NamedTuple):
    """One way to rewrite and fuse the gates. `flips` spans the basis states that they can reach."""

    stretches: list[list[Operation] | Gate]
    strings: list[list[WeightedString]]
    flips: Subspace
    frame: Frame
    cost: float


class Schedule:
    """Gates on the bits of an index of `width` bits, and for each observable its strings.

    Unless it `applies_cliffords`, the Clifford gates are left in `frame`, and the strings are rewritten.

    If it `is_dense`, the state is also read or written as a NumPy vector. Otherwise it starts as the first
    basis state, and holds only those that the gates reach: half of them for each parity that is conserved.
    """

    def __init__(
        self,
        width: int,
        gates: Sequence[Gate],
        observables: Sequence[dict[String, float]],
        dtype: np.dtype[Any],
        *,
        is_dense: bool,
        applies_cliffords: bool,
    ) -> None:
        self.width, self.is_dense, self._applies_cliffords = width, is_dense, applies_cliffords
        draft = self._best_draft(gates, observables)
        self.frame = draft.frame
        self.has_wide_gates = any(isinstance(stretch, Gate) for stretch in draft.stretches)
        self.is_dense |= self.has_wide_gates
        basis = [1 << bit for bit in range(width)] if self.is_dense else draft.flips.basis
        self.layout = Layout(len(basis), dtype)
        numbering = Numbering(basis, self.layout)
        tables = GateTables(self.layout, numbering, grows=not self.is_dense)
        self.steps: list[GatePass | WideGate] = []
        for one in draft.stretches:
            if isinstance(one, Gate):
                matrix = None if one.matrix is None else prepared(one.matrix)
                self.steps.append(WideGate(one, tables.skip(one.start), matrix))
            else:
                self.steps += tables.passes(one)
        self.measurements = [string_passes(self.layout, numbering, strings) for strings in draft.strings]
        self.arrays, self.positions, self.count = tables.arrays(), tables.positions, tables.count
        self.table_bytes = tables.table_bytes
        groups = sum(len(one.strings) for own in self.measurements for one in own)
        #: The real multiplications of a gradient, of which a group of strings takes two for each amplitude.
        self.multiplications = tables.multiplications + (2 * groups * self.layout.lanes << self.layout.bits)
        self.constants = np.frombuffer(b"".join(reversed(tables.constants)), complex)
        self.entry_count = sum(4 ** len(gate.bits) for gate in gates if gate.matrix is None)
        self.first_movable = min((n for start, n in self.positions.items() if start >= 0), default=self.count)

    def _best_draft(self, gates: Sequence[Gate], observables: Sequence[dict[String, float]]) -> _Draft:
        """Putting off an H can cost more than it saves: an RZ after it becomes an RX, which is not diagonal.

        So it also tries applying each H that no later gate undoes, and then applying every H.
        """
        best = self._draft(gates, observables, (), math.inf)
        mixing = {at for at, gate in enumerate(gates) if gate.form.images and not gate.form.permutes}
        if mixing and best.cost > _WORTH_A_DRAFT * len(gates):
            lone = mixing.intersection(unpaired(gates)[0])
            for applied in (lone, mixing) if 0 < len(lone) < len(mixing) else (mixing,):
                other = self._draft(gates, observables, applied, best.cost)
                best = other if other.cost <= best.cost else best
        return best

    def _draft(
        self,
        gates: Sequence[Gate],
        observables: Sequence[dict[String, float]],
        applied: Container[int],
        budget: float,
    ) -> _Draft:
        """It is left unfinished once its cost passes `budget`."""
        frame, flips, cost, stretches = Frame(self.width), Subspace(), 0.0, []
        rewritten = itertools.chain(
            frame.rewritten(gates, applied), frame.caught_up() if self._applies_cliffords else ()
        )

        def size() -> float:
            return 2.0 ** (self.width if self.is_dense else len(flips.basis))

        for stretch in fused(rewritten, self.width):
            stretches.append(stretch)
            if isinstance(stretch, Gate):
                cost += NUMPY_MULTIPLICATIONS * 2.0**self.width
                continue
            for operation in stretch:
                for flip in operation.flips.basis:
                    flips.add(flip)
                cost += operation.multiplications * size()
            if cost > budget:
                return _Draft([], [], flips, frame, cost)

        bit_of, strings = range(self.width - 1, -1, -1), []
        for observable in observables:
            paulis = ((*frame.string(string, bit_of), value) for string, value in observable.items())
            strings.append(
                [(flip, mask, turns & 1, -v if turns & 2 else v) for flip, mask, turns, v in paulis]
            )
            cost += STRING_MULTIPLICATIONS * size() * len({string[0] for string in strings[-1]})
        return _Draft(stretches, strings, flips, frame, cost)
