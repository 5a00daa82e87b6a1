"""From a circuit's gates and a Hamiltonian's strings to the passes that simulate them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._hamiltonian.paulis import String
from safeexec.quimb._statevector.cliffords import Frame, Gate
from safeexec.quimb._statevector.fusion import Operation, fused
from safeexec.quimb._statevector.passes import (
    GatePass,
    GateTables,
    Layout,
    Numbering,
    WeightedString,
    string_passes,
)
from safeexec.quimb._statevector.subspace import Subspace

#: What the strings with one flip add to a gradient, in real multiplications for each amplitude.
STRING_MULTIPLICATIONS = 4


class WideGate(NamedTuple):
    """A gate that is too wide for the kernels, and that NumPy applies. It counts as an operation."""

    gate: Gate
    first: int


class _Draft(NamedTuple):
    """`flips` spans the basis states that the gates can reach from the first."""

    stretches: list[list[Operation] | Gate]
    strings: list[list[WeightedString]]
    flips: Subspace
    cost: float


class Program:
    """Gates on the bits of an index of `width` bits, and for each observable its strings.

    With `is_dense`, the state is also read or written as a NumPy vector, and so must be the circuit's own.
    Otherwise it starts as the first basis state, and only strings look at it. Then the Clifford gates are
    never applied, and it holds only the basis states that the other gates reach: half of them for each parity
    that the circuit conserves.
    """

    def __init__(
        self,
        width: int,
        gates: Sequence[Gate],
        observables: Sequence[dict[String, float]],
        dtype: np.dtype[Any],
        *,
        is_dense: bool,
    ) -> None:
        # Putting off H and its like turns ladders into rotations, but also diagonal gates into others.
        draft = _draft(width, gates, observables, math.inf, is_dense=is_dense, folds_all=True)
        if any(gate.form.images and not gate.form.permutes for gate in gates):
            other = _draft(width, gates, observables, draft.cost, is_dense=is_dense, folds_all=False)
            draft = other if other.cost <= draft.cost else draft
        self.has_wide_gates = any(isinstance(stretch, Gate) for stretch in draft.stretches)
        self.is_dense = is_dense or self.has_wide_gates
        numbering = Numbering(Subspace(1 << bit for bit in range(width)) if self.is_dense else draft.flips)
        self.width, self.layout = width, Layout(len(numbering.flips.basis), dtype)
        tables = GateTables(self.layout, numbering, grows=not self.is_dense)
        self.steps: list[GatePass | WideGate] = []
        for one in draft.stretches:
            self.steps += (
                [WideGate(one, tables.skip(one.start))] if isinstance(one, Gate) else tables.passes(one)
            )
        self.measurements = [string_passes(self.layout, numbering, strings) for strings in draft.strings]
        self.arrays, self.positions, self.count = tables.arrays(), tables.positions, tables.count
        self.table_bytes = tables.table_bytes
        self.constants = np.frombuffer(b"".join(reversed(tables.constants)), complex)
        self.entry_count = sum(4 ** len(gate.bits) for gate in gates if gate.matrix is None)
        self.first_movable = min(
            (at for start, at in self.positions.items() if start >= 0), default=self.count
        )


def _draft(
    width: int,
    gates: Sequence[Gate],
    observables: Sequence[dict[String, float]],
    budget: float,
    *,
    is_dense: bool,
    folds_all: bool,
) -> _Draft:
    """It is left unfinished once its cost passes `budget`."""
    frame, flips, cost = Frame(width, folds_all=folds_all), Subspace(), 0.0
    parts = (frame.rewritten(gates) if part == 0 else frame.caught_up() for part in range(1 + is_dense))
    stretches = []
    for stretch in fused(itertools.chain.from_iterable(parts), width):
        stretches.append(stretch)
        if isinstance(stretch, Gate):
            cost += 200 * 2.0**width
            continue
        for operation in stretch:
            for flip in operation.flips.basis:
                flips.add(flip)
            cost += operation.multiplications * 2.0 ** (width if is_dense else len(flips.basis))
        if cost > budget:
            return _Draft([], [], flips, cost)

    bit_of, strings = range(width - 1, -1, -1), []
    for observable in observables:
        paulis = ((*frame.string(string, bit_of), value) for string, value in observable.items())
        strings.append([(flip, mask, turns & 1, -v if turns & 2 else v) for flip, mask, turns, v in paulis])
        size = 2.0 ** (width if is_dense else len(flips.basis))
        cost += STRING_MULTIPLICATIONS * size * len({string[0] for string in strings[-1]})
    return _Draft(stretches, strings, flips, cost)
