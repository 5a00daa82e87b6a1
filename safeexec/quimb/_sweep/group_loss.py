"""Minimising over one group of gates, against environments that were contracted beforehand."""

import cmath
import itertools
import math
from collections.abc import Sequence

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.gates import Family
from safeexec.quimb._energy.evaluation import fit_objective
from safeexec.quimb._sweep.descent import descend, search_without_slopes, units_of

_POLISHING_STEPS = 12
# Up to a phase, which no loss sees, a U3 gate is this matrix times a real unit vector.
_QUATERNION = np.array([[1, -1j, 0, 0], [0, 0, -1, 1j], [0, 0, 1, 1j], [1, 1j, 0, 0]])

# In any one angle of any quimb gate, the loss is a sum of exp(ik angle/2) with |k| <= 4.
_ORDERS = np.arange(-4, 5)
_SAMPLES = 4 * np.pi * np.arange(9) / 9
_TO_COEFFICIENTS = np.exp(-0.5j * np.outer(_ORDERS, _SAMPLES)) / 9


class GroupLoss:
    """The loss as a function of one group's gates.

    A key of `environments` has positions in the group. Its value is the summed environment of the parts
    that contain exactly those gates.
    """

    def __init__(
        self, families: Sequence[Family], environments: dict[tuple[int, ...], Array], *, is_fit: bool
    ) -> None:
        self._families, self._is_fit = families, is_fit
        self._unit = max(float(np.abs(tensor).max()) for tensor in environments.values()) or 1.0
        self._environments = {held: tensor / self._unit for held, tensor in environments.items()}

    def solve(self, start: Sequence[Array], entries: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Each gate's new angles and entries: the old ones, unless the loss falls by more than rounding."""
        angles, vectors = list(start), list(entries)
        for position, family in enumerate(self._families):
            angles[position] = best_angles(family, self._form(position, vectors), angles[position])
            vectors[position] = family.entries(angles[position][None])[0]
        first = self._families[0]
        if len(angles) > 1 or first.span is None or not (first.is_u3 or first.angles == 1):
            angles = self._polish(angles)
            vectors = [
                family.entries(own[None])[0] for family, own in zip(self._families, angles, strict=True)
            ]
        if self._value(vectors) < self._value(entries) - 1e-14:
            return angles, vectors
        return list(start), list(entries)

    def objective(self, vectors: Sequence[Array]) -> float:
        """The objective of a fit, or the part of the energy that the group's parts hold."""
        value = self._value(vectors)
        return fit_objective(self._unit * abs(value) ** 0.5) if self._is_fit else self._unit * value

    def _value(self, vectors: Sequence[Array]) -> float:
        values = [self._close(held, vectors, None).item() for held in self._environments]
        return float(-(abs(values[0]) ** 2) if self._is_fit else sum(values).real)

    def _form(self, position: int, vectors: Sequence[Array]) -> Array:
        """The matrix `m` in loss = v . m . conj(v) + constant, where `v` is this gate's entries."""
        size = len(vectors[position])
        parts = [self._close(held, vectors, position) for held in self._environments if position in held]
        if self._is_fit:
            return -np.outer(parts[0], parts[0].conj())
        form: Array = sum(parts, np.zeros((size, size)))
        return form

    def _close(self, held: tuple[int, ...], vectors: Sequence[Array], left_open: int | None) -> Array:
        axes = [None if position == left_open else vectors[position] for position in held]
        if not self._is_fit:
            axes += [None if vector is None else vector.conj() for vector in axes]
        tensor, open_sizes = self._environments[held], []
        for size, vector in zip(tensor.shape, axes, strict=True):
            if vector is None:
                open_sizes.append(size)
            else:
                tensor = vector @ tensor.reshape(*open_sizes, size, -1)
        return tensor.reshape(open_sizes)

    def _polish(self, angles: list[Array]) -> list[Array]:
        cuts = np.cumsum([len(own) for own in angles])[:-1]

        def objective(point: Array) -> tuple[float, Array]:
            owns = zip(self._families, np.split(point, cuts), strict=True)
            built = [family.linearise(own[None]) for family, own in owns]
            vectors = [entries[0] for entries, _ in built]
            gradient = [
                2 * pull_back((self._form(position, vectors) @ vectors[position].conj())[None])[0]
                for position, (_, pull_back) in enumerate(built)
            ]
            return self._value(vectors), np.concatenate(gradient)

        def value_at(point: Array) -> float:
            owns = zip(self._families, np.split(point, cuts), strict=True)
            return self._value([family.entries(own[None])[0] for family, own in owns])

        point = np.concatenate(angles)
        speeds = [family.speeds(own[None])[0] for family, own in zip(self._families, angles, strict=True)]
        units = units_of(point, np.concatenate(speeds))
        if not all(family.has_slopes for family in self._families):
            return np.split(search_without_slopes(value_at, point, units)[0], cuts)
        steps = descend(objective, point, units, _POLISHING_STEPS)
        for reached, _ in itertools.islice(steps, _POLISHING_STEPS):
            point = reached
        return np.split(point, cuts)


def best_angles(family: Family, form: Array, angles: Array) -> Array:
    """The best angles of one gate, whose entries `v` give the loss `v . form . conj(v)`.

    A U3 gate is solved as a whole, and any other for each angle in turn.
    """
    if family.is_u3:
        return _best_u3(form, angles)
    is_quimbs = family.span is not None
    units = np.ones(family.angles) if is_quimbs else units_of(angles, family.speeds(angles[None])[0])
    for direction in np.diag(units):
        angles = _best_along(family, form, angles, direction)
    return angles


def _best_u3(form: Array, angles: Array) -> Array:
    theta, phi, lamda = angles
    upper = cmath.rect(math.cos(theta / 2), (phi + lamda) / 2)
    lower = cmath.rect(math.sin(theta / 2), (phi - lamda) / 2)
    values, vectors = np.linalg.eigh((_QUATERNION.T @ form @ _QUATERNION.conj()).real)
    # Among equally good gates, take the nearest: a gate next to |0> always has a circle of them.
    lowest = vectors[:, values - values[0] <= 1e-12 * (values[-1] - values[0])]
    nearest = lowest @ (np.array([upper.real, upper.imag, lower.real, lower.imag]) @ lowest)
    a, b, c, d = nearest if np.abs(nearest).max() > 1e-6 else lowest[:, 0]
    total, difference = math.atan2(b, a), math.atan2(d, c)
    theta = 2 * math.atan2(math.hypot(c, d), math.hypot(a, b))
    move = np.array([theta, total + difference, total - difference]) - angles
    best: Array = angles + (move + np.pi) % (2 * np.pi) - np.pi
    return best


def _best_along(family: Family, form: Array, angles: Array, direction: Array) -> Array:
    def losses(shifts: Array) -> Array:
        entries = family.entries(angles + np.outer(shifts, direction))
        values: Array = ((entries @ form) * entries.conj()).sum(axis=1).real
        return values

    samples = losses(_SAMPLES)
    if not np.isfinite(samples).all():  # A user's gate need not exist at every angle.
        return angles
    noise = 1e-13 * np.abs(form).max()
    slope = _ORDERS * (_TO_COEFFICIENTS @ samples)
    slope[np.abs(slope) <= 10 * noise] = 0
    # The candidates are evaluated, so a user's gate with other frequencies cannot raise the loss.
    shifts = np.array([0, *sorted(2 * np.angle(np.roots(slope[::-1])), key=abs)])
    values = losses(shifts)
    best: Array = angles + shifts[np.argmax(values <= np.nanmin(values) + noise)] * direction
    return best
