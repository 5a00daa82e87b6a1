"""The movable gates: their entries, and the derivatives of those, from one vector of angles."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from autoray import do
from quimb.tensor.circuit import (
    PARAM_GATES,
    ry_gate_param_gen,
    rz_gate_param_gen,
    su4_gate_param_gen,
    u3_gate_param_gen,
)

from safeexec.quimb._arrays import Array
from safeexec.quimb._hamiltonian.terms import constant_like

# Central differences with this step are good to about 1e-11, and need nothing compiled.
STEP = 2.0**-17

_QUIMBS = {id(function) for function in PARAM_GATES.values() if function.__module__.startswith("quimb.")}


class Family:
    """The gates that one function builds, evaluated at many points in one call.

    `samples` holds their entries at a few arbitrary angles, which show what all of them have in common.
    `noise` is the rounding error in those.
    """

    def __init__(self, function: Callable[[Any], Any], example: Array) -> None:
        self.function = function
        self.is_u3 = function is u3_gate_param_gen and example.shape == (3,)
        self.is_quimbs = function is su4_gate_param_gen or isinstance(self, FourierFamily)
        self.angles = example.size
        self._shape = example.shape
        steps = STEP * np.eye(self.angles)
        self._stencil = np.concatenate([np.zeros((1, self.angles)), steps, -steps])
        self._stacked = _stacked_su4 if function is su4_gate_param_gen else function
        self._broadcasts = self.is_quimbs

        near = example.ravel() + np.linspace(0.1, 0.9, 7 * self.angles).reshape(7, -1)
        self.samples = self.entries(near)
        self.size = self.samples.shape[1]
        self.noise = 1e-14
        if not self.is_quimbs:
            self._inspect(near)
        #: The entries that are not always zero.
        self.support = np.flatnonzero(np.abs(self.samples).max(axis=0) > self.noise)

    def _inspect(self, near: Array) -> None:
        """Learn a user's function, which may fail in any way on a stack of points or far from its angles."""
        if np.asarray(self.function(near[0].reshape(self._shape))).dtype.char in "fF":
            self.noise = 1e-6
        try:
            self._broadcasts = True
            self._broadcasts = np.allclose(self.entries(near), self.samples, rtol=0, atol=1e-13)
        except Exception:
            self._broadcasts = False
        for point in near[:4] + np.array([[-1.7], [2.9], [-4.3], [7.1]]):
            try:
                with np.errstate(all="ignore"):
                    far = self.entries(point[None])
            except Exception:
                continue
            if np.isfinite(far).all():
                self.samples = np.concatenate([self.samples, far])

    def entries(self, points: Array) -> Array:
        """A row of entries for each row of angles."""
        if self._broadcasts:
            stacked = self._stacked(points.T.reshape(*self._shape, -1))
            return np.asarray(stacked, complex).reshape(-1, len(points)).T
        return np.array([np.ravel(self.function(point.reshape(self._shape))) for point in points], complex)

    def linearise(self, points: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The entries, and a map from rows `e` to the gradient of each `Re(e . entries)` by its angles."""
        nearby = (points[:, None] + self._stencil).reshape(-1, self.angles)
        values = self.entries(nearby).reshape(len(points), -1, self.size)
        slopes = (values[:, 1 : 1 + self.angles] - values[:, 1 + self.angles :]) / (2 * STEP)
        return values[:, 0], lambda rows: (slopes @ rows[:, :, None])[..., 0].real


class FourierFamily(Family):
    """One of quimb's gates. Its entries are sums of a few waves, so they are quick and have exact slopes."""

    def __init__(self, function: Callable[[Any], Any], angles: int) -> None:
        # In half turns, no frequency lies outside -2 to 2, but for -4 in FSIMG.
        count = 9 if angles > 3 else 5
        grid = np.indices((count,) * angles).reshape(angles, -1)
        values = np.asarray(function(grid * (4 * np.pi / count))).reshape(-1, *(count,) * angles)
        spectrum = np.fft.fftn(values, axes=range(1, angles + 1), norm="forward").reshape(len(values), -1).T
        parts = np.stack([spectrum.real, spectrum.imag])
        tidy = np.where(np.abs(parts - parts.round(3)) < 1e-14, parts.round(3), parts)
        waves = np.flatnonzero(tidy.any(axis=(0, 2)))
        self._amplitudes = tidy[0, waves] + 1j * tidy[1, waves]
        self._frequencies = ((grid[:, waves] + count // 2) % count - count // 2) / 2
        super().__init__(function, np.zeros(angles))

    def entries(self, points: Array) -> Array:
        entries: Array = np.exp(1j * (points @ self._frequencies)) @ self._amplitudes
        return entries

    def linearise(self, points: Array) -> tuple[Array, Callable[[Array], Array]]:
        waves = np.exp(1j * (points @ self._frequencies))
        return (
            waves @ self._amplitudes,
            lambda rows: (rows @ self._amplitudes.T * waves).imag @ -self._frequencies.T,
        )

    def traced_entries(self, points: Any) -> Any:
        """`entries` for angles of any back end."""
        phases = points @ constant_like(self._frequencies, points)
        waves = do("complex", do("cos", phases), do("sin", phases))
        return waves @ constant_like(self._amplitudes, waves)


@functools.cache
def _quimbs_family(function: Callable[[Any], Any], angles: int) -> Family:
    if function is su4_gate_param_gen:
        return Family(function, np.zeros(angles))
    return FourierFamily(function, angles)


def is_quimbs(function: Any, angles: Any) -> bool:
    """Whether this is one of quimb's gates with real angles, and not many more than it takes."""
    most = 15 if function is su4_gate_param_gen else 5
    return id(function) in _QUIMBS and angles.ndim == 1 and angles.size <= most and np.isrealobj(angles)


def family_of(function: Callable[[Any], Any], example: Array) -> Family:
    """`example` is a point at which the function is defined."""
    return (
        _quimbs_family(function, example.size) if is_quimbs(function, example) else Family(function, example)
    )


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


class MovableGates:
    """Gates in a row: gate `g` has the angles `angles[g]` and the entries `slots[g]` of flat vectors."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.families = list(families)
        self.angles = consecutive([family.angles for family in families])
        self.slots = consecutive([family.size for family in families])
        self.size = sum(family.size for family in families)
        members: dict[Family, list[int]] = {}
        for gate, family in enumerate(families):
            members.setdefault(family, []).append(gate)
        self._members = [
            (
                family,
                np.add.outer([self.angles[gate].start for gate in gates], np.arange(family.angles)),
                np.add.outer([self.slots[gate].start for gate in gates], np.arange(family.size)),
            )
            for family, gates in members.items()
        ]

    def linearise(self, angles: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The entries, and a map from `e` to the gradient of `Re(e . entries)` by the angles."""
        entries, maps = np.empty(self.size, complex), []
        for family, own, slots in self._members:
            entries[slots], by_angles = family.linearise(angles[own])
            maps.append(by_angles)

        def pull_back(environment: Array) -> Array:
            gradient = np.empty(len(angles))
            for (_, own, slots), by_angles in zip(self._members, maps, strict=True):
                gradient[own] = by_angles(environment[slots])
            return gradient

        return entries, pull_back


def consecutive(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
