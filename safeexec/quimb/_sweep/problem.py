"""What is minimised, as plain arrays that a worker can hold."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._sweep.arrays import Array, Leaf
from safeexec.quimb._sweep.gates import Gates
from safeexec.quimb._sweep.networks import contract, stack_up
from safeexec.quimb._sweep.terms import Terms
from safeexec.quimb._sweep.wiring import Wiring

# A network, as its stack's number and its row there.
Cone = tuple[int, int]

_NORM_TOLERANCE = 1e-5


class Problem:
    """The objective is the sum of the networks or, in a fit, -log of the fidelity.

    The logarithm keeps the slope of a large fit, whose first fidelity is lost in `1 - fidelity`.
    `scale` is the size of a large change in the objective.
    """

    def __init__(self, gates: Gates, networks: dict[str, list[Leaf]], *, is_fit: bool, scale: float) -> None:
        self.gates, self.is_fit, self.scale = gates, is_fit, scale
        self.stacks = stack_up(networks, [slots.start for slots in gates.slots])
        self._cones: list[list[Cone]] = [[] for _ in gates.slots]
        for number, stack in enumerate(self.stacks):
            for row, places in enumerate(stack.places):
                for gate in places:
                    self._cones[gate].append((number, row))

    @classmethod
    def energy(cls, gates: Gates, wiring: Wiring, terms: Terms) -> Self:
        _require_normalised(gates, wiring)
        networks = {f"the light cone of the term at {q}": wiring.sandwich(q, op) for q, op in terms.items()}
        spreads = [np.abs(op - np.trace(op) / len(op) * np.eye(len(op))).max() for op in terms.values()]
        return cls(gates, networks, is_fit=False, scale=float(max(spreads)) or 1.0)

    @classmethod
    def fit(cls, gates: Gates, wiring: Wiring, bra: list[Leaf]) -> Self:
        _require_normalised(gates, wiring)
        return cls(gates, {"the overlap with target": wiring.ket() + bra}, is_fit=True, scale=1.0)

    def cones(self, gates: Iterable[int]) -> dict[Cone, list[int]]:
        """The networks that hold any of `gates`, each with those that it holds."""
        held: dict[Cone, list[int]] = {}
        for gate in gates:
            for cone in self._cones[gate]:
                held.setdefault(cone, []).append(gate)
        return held

    def differentiate(self, stacks: Iterable[int], entries: Array) -> list[tuple[complex, Array]]:
        return [self.stacks[number].differentiate(entries) for number in stacks]

    def total(self, parts: Sequence[tuple[complex, Array]]) -> tuple[float, Array]:
        """From every stack's part, the objective and an `e` with d objective = Re(e . d entries)."""
        environment = np.zeros(self.gates.size, complex)
        for stack, (_, slopes) in zip(self.stacks, parts, strict=True):
            np.add.at(environment, stack.ket_slots, slopes)
        value = sum(value for value, _ in parts)
        if not self.is_fit:
            return value.real, 2 * environment
        return fit_objective(abs(value)), environment * (-2 / value if abs(value) > 1e-300 else 0)

    def loss(self, objective: float) -> float:
        return max(-math.expm1(-objective), 0.0) if self.is_fit else objective


def fit_objective(overlap: float) -> float:
    return -2 * math.log(max(overlap, 1e-300))


def _require_normalised(gates: Gates, wiring: Wiring) -> None:
    network = [
        leaf._replace(data=_sample(gates, leaf)) if leaf.data is None else leaf
        for leaf in wiring.sandwich((), np.ones(()))
    ]
    norm = abs(contract(network, "the initial state")) ** 0.5
    if not abs(norm - 1) <= _NORM_TOLERANCE:
        raise InputError(
            f"The circuit's state has the norm {norm:.6g}, not 1. "
            "Normalise psi0, and do not truncate gates with max_bond or cutoff."
        )


def _sample(gates: Gates, leaf: Leaf) -> Array:
    sample = gates.families[leaf.gate].sample.reshape(leaf.shape)
    return sample.conj() if leaf.conjugated else sample
