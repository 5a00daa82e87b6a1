"""What is minimised, as plain arrays that a worker can hold."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._sweep.arrays import Array, Leaf
from safeexec.quimb._sweep.gates import Gates
from safeexec.quimb._sweep.networks import contract, stack_up
from safeexec.quimb._sweep.tape import bundle
from safeexec.quimb._sweep.terms import Terms
from safeexec.quimb._sweep.wiring import Wiring

# A network, as its stack's number and its row there.
Cone = tuple[int, int]

_NORM_TOLERANCE = 1e-5


class Problem:
    """The objective is the sum of the networks or, in a fit, -log of the fidelity.

    The logarithm keeps the slope of a large fit, whose first fidelity is lost in `1 - fidelity`.
    `offset` is an energy's mean over all states, and `scale` bounds its size.
    """

    def __init__(
        self, gates: Gates, networks: dict[str, list[Leaf]], *, is_fit: bool, offset: float, scale: float
    ) -> None:
        self.gates, self.is_fit, self.offset, self.scale = gates, is_fit, offset, scale
        self.stacks = stack_up(networks, [slots.start for slots in gates.slots])
        self.jobs = bundle(self.stacks, gates.size)
        self._cones: list[list[Cone]] = [[] for _ in gates.slots]
        for number, stack in enumerate(self.stacks):
            for row, places in enumerate(stack.places):
                for gate in places:
                    self._cones[gate].append((number, row))

    @classmethod
    def energy(cls, gates: Gates, wiring: Wiring, terms: Terms) -> Self:
        _require_normalised(gates, wiring)
        networks = {f"the light cone of the term at {q}": wiring.sandwich(q, op) for q, op in terms.items()}
        offset = sum(float(op.diagonal().real.mean()) for op in terms.values())
        scale = sum(float(np.abs(op).sum(axis=0).max()) for op in terms.values())
        return cls(gates, networks, is_fit=False, offset=offset, scale=scale)

    @classmethod
    def fit(cls, gates: Gates, wiring: Wiring, bra: list[Leaf]) -> Self:
        _require_normalised(gates, wiring)
        return cls(gates, {"the overlap with target": wiring.ket() + bra}, is_fit=True, offset=0.0, scale=1.0)

    def cones(self, gates: Iterable[int]) -> dict[Cone, list[int]]:
        """The networks that hold any of `gates`, each with those that it holds."""
        held: dict[Cone, list[int]] = {}
        for gate in gates:
            for cone in self._cones[gate]:
                held.setdefault(cone, []).append(gate)
        return held

    def differentiate(self, jobs: Iterable[int], entries: Array) -> list[tuple[Array, Array]]:
        return [self.jobs[number].differentiate(entries) for number in jobs]

    def total(self, parts: Sequence[tuple[Array, Array]]) -> tuple[float, Array]:
        """From every job's part, the objective and an `e` with d objective = Re(e . d entries)."""
        environment = np.zeros(self.gates.size, complex)
        for job, (_, slopes) in zip(self.jobs, parts, strict=True):
            np.add.at(environment, job.ket_slots, slopes)
        value = complex(sum(values.sum() for values, _ in parts))
        if not self.is_fit:
            return value.real, 2 * environment
        return fit_objective(abs(value)), environment * (-2 / value if abs(value) > 1e-300 else 0)

    def loss(self, objective: float) -> float:
        return max(0.0, -math.expm1(-objective)) if self.is_fit else objective


def fit_objective(overlap: float) -> float:
    return -2 * math.log(max(overlap, 1e-300))


def _require_normalised(gates: Gates, wiring: Wiring) -> None:
    def sample(leaf: Leaf) -> Array:
        entries: Array = gates.families[leaf.gate].sample.reshape(leaf.shape)
        return entries.conj() if leaf.conjugated else entries

    network = [
        leaf._replace(data=sample(leaf)) if leaf.data is None else leaf
        for leaf in wiring.sandwich((), np.ones(()))
    ]
    norm = abs(contract(network, "the initial state")) ** 0.5
    if not abs(norm - 1) <= _NORM_TOLERANCE:
        raise InputError(
            f"The circuit's state has the norm {norm:.6g}, not 1. "
            "Normalise psi0, and do not truncate gates with max_bond or cutoff."
        )
