"""The best angles of one gate, whose entries `v` give the loss `v . form . conj(v)`."""

import cmath
import math

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.gates import Family
from safeexec.quimb._sweep.descent import units_of

# Up to a phase, which no loss sees, a U3 gate is this matrix times a real unit vector.
_QUATERNION = np.array([[1, -1j, 0, 0], [0, 0, -1, 1j], [0, 0, 1, 1j], [1, 1j, 0, 0]])

# In any one angle of any quimb gate, the loss is a sum of exp(ik angle/2) with |k| <= 4.
_ORDERS = np.arange(-4, 5)
_SAMPLES = 4 * np.pi * np.arange(9) / 9
_TO_COEFFICIENTS = np.exp(-0.5j * np.outer(_ORDERS, _SAMPLES)) / 9


def best_angles(family: Family, form: Array, angles: Array) -> Array:
    """The minimum over a U3 gate, or over each angle of another gate in turn."""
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
