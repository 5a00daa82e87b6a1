"""The movable gates: their entries, and the derivatives of those, from one vector of angles."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from quimb.tensor.circuit import ry_gate_param_gen, rz_gate_param_gen, su4_gate_param_gen, u3_gate_param_gen

from safeexec.quimb._sweep.arrays import Array

# Central differences with this step are good to about 1e-11, and need nothing compiled.
STEP = 2.0**-17


class Family:
    """The gates that one function builds, evaluated at many points in one call."""

    def __init__(self, function: Callable[[Any], Any], example: Array) -> None:
        self.function = function
        self.is_u3 = function is u3_gate_param_gen and example.shape == (3,)
        self.angles = example.size
        self._shape = example.shape
        steps = STEP * np.eye(self.angles)
        self._stencil = np.concatenate([np.zeros((1, self.angles)), steps, -steps])

        self._stacked = _stacked_su4 if function is su4_gate_param_gen else function
        points = example.ravel() + np.linspace(0.1, 0.9, 7 * self.angles).reshape(7, -1)
        self._broadcasts = False
        expected = self.entries(points)
        self.size = expected.shape[1]
        self.sample = expected[0]
        try:
            self._broadcasts = True
            self._broadcasts = np.allclose(self.entries(points), expected, rtol=0, atol=1e-13)
        except Exception:  # A user's function may fail in any way on a stack of points.
            self._broadcasts = False

    def entries(self, points: Array) -> Array:
        """A row of entries for each row of angles."""
        if self._broadcasts:
            stacked = self._stacked(points.T.reshape(*self._shape, -1))
            return np.asarray(stacked, complex).reshape(-1, len(points)).T
        return np.array([np.ravel(self.function(point.reshape(self._shape))) for point in points], complex)

    def with_slopes(self, points: Array) -> tuple[Array, Array]:
        """The entries, and their derivatives by point, angle and entry."""
        nearby = (points[:, None] + self._stencil).reshape(-1, self.angles)
        values = self.entries(nearby).reshape(len(points), -1, self.size)
        return values[:, 0], (values[:, 1 : 1 + self.angles] - values[:, 1 + self.angles :]) / (2 * STEP)


def _stacked_su4(angles: Array) -> Array:
    """quimb's SU4 gate, whose own function takes one point at a time and a millisecond for it."""

    def pair(first: Array, second: Array) -> Array:
        product: Array = np.einsum("ijn,kln->nikjl", first, second).reshape(-1, 4, 4)
        return product

    a, b, c, d = (u3_gate_param_gen(angles[at : at + 3]) for at in (0, 3, 6, 9))
    cnot, reversed_cnot = [0, 1, 3, 2], [0, 3, 2, 1]
    gate = pair(a, b)[:, reversed_cnot]
    gate = (pair(rz_gate_param_gen(angles[12:13]), ry_gate_param_gen(angles[13:14])) @ gate)[:, cnot]
    gate = (pair(np.eye(2)[:, :, None], ry_gate_param_gen(angles[14:15])) @ gate)[:, reversed_cnot]
    return np.moveaxis(pair(c, d) @ gate, 0, -1)


class Gates:
    """Gates in a row: gate `g` has the angles `angles[g]` and the entries `slots[g]` of flat vectors."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.families = list(families)
        self.angles = _consecutive([family.angles for family in families])
        self.slots = _consecutive([family.size for family in families])
        self.size = sum(family.size for family in families)
        self._members = []
        for family in dict.fromkeys(families):
            gates = [gate for gate, own in enumerate(families) if own is family]
            angles = np.add.outer([self.angles[gate].start for gate in gates], np.arange(family.angles))
            slots = np.add.outer([self.slots[gate].start for gate in gates], np.arange(family.size))
            self._members.append((family, angles, slots))

    def linearise(self, angles: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The entries, and a map from `e` to the gradient of `Re(e . entries)` by the angles."""
        entries, slopes = np.empty(self.size, complex), []
        for family, own, slots in self._members:
            entries[slots], slope = family.with_slopes(angles[own])
            slopes.append(slope)

        def pull_back(environment: Array) -> Array:
            gradient = np.empty(len(angles))
            for (_, own, slots), slope in zip(self._members, slopes, strict=True):
                gradient[own] = np.einsum("gae,ge->ga", slope, environment[slots]).real
            return gradient

        return entries, pull_back


def _consecutive(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
