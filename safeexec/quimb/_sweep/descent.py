"""Descent: limited-memory BFGS, and Powell's method for what has no slopes.

L-BFGS is a generator, so that its caller sees every step and decides when to stop.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy.optimize
from scipy.linalg.lapack import dtrtrs

from safeexec.quimb._arrays import Array

Objective = Callable[[Array], tuple[float, Array]]

_TRIALS = 12
_POWELL_ROUNDS = 5


class Curvature:
    """The inverse Hessian that the latest steps imply, in the compact form of Byrd, Nocedal and Schnabel."""

    def __init__(self, size: int, memory: int) -> None:
        self._steps, self._changes = np.zeros((2, memory, size))
        self._products = np.zeros((memory, memory))
        self._rows: list[int] = []  # Oldest first.
        self._gain = 0.0

    def learn(self, step: Array, change: Array) -> None:
        overlap = step @ change
        if overlap <= 1e-10 * np.linalg.norm(step) * np.linalg.norm(change):
            return
        row = len(self._rows) if len(self._rows) < len(self._steps) else self._rows.pop(0)
        self._rows.append(row)
        self._steps[row], self._changes[row] = step, change
        self._products[:, row] = self._steps @ change
        self._gain = overlap / (change @ change)

    def forget(self) -> bool:
        """Start afresh. Returns whether anything was known."""
        known, self._rows = bool(self._rows), []
        return known

    def direction(self, gradient: Array) -> Array:
        if not self._rows:
            return gradient / float(np.abs(gradient).max()) * -0.1
        rows = np.array(self._rows)
        steps, changes = self._steps[: len(rows)], self._changes[: len(rows)]
        products = self._products[np.ix_(rows, rows)]
        first, second = np.empty((2, len(rows)))
        first[rows] = dtrtrs(products, (steps @ gradient)[rows])[0]
        middle = self._gain * (gradient - first @ changes)
        second[rows] = dtrtrs(
            products, products.diagonal() * first[rows] - (changes @ middle)[rows], trans=1
        )[0]
        direction: Array = -middle - second @ steps
        return direction


def units_of(point: Array, speeds: Array) -> Array:
    """For each variable, the step that turns a gate by about a radian, rounded to a power of two.

    That puts variables in nanoseconds and in gigahertz on one scale.
    """
    size = np.abs(point)
    with np.errstate(all="ignore"):
        # A slope can be small by chance, as for cos(a) near pi, so the value itself caps the unit.
        units = np.where(size > 0, np.minimum(1 / speeds, np.maximum(size, 1)), 1 / speeds)
        is_unknown = ~np.isfinite(speeds) | (speeds == 0)
        units[is_unknown] = np.where((size > 1e3) | (size < 1e-3), size, 1)[is_unknown]
        powers = np.log2(units).round()
    scaled: Array = 2.0 ** np.where(np.isfinite(powers) & (np.abs(powers) > 4), powers, 0)
    return scaled


def descend(objective: Objective, point: Array, units: Array, memory: int) -> Iterator[tuple[Array, float]]:
    """Yield points and their values, each lower than the last, until no lower one is found."""

    def in_units(scaled: Array) -> tuple[float, Array]:
        value, gradient = objective(scaled * units)
        return value, np.where(np.isfinite(gradient), gradient * units, 0)

    point, curvature = point / units, Curvature(len(point), memory)
    value, gradient = in_units(point)
    while gradient.any():
        found = _line_search(in_units, point, value, gradient, curvature.direction(gradient))
        if found is not None:
            step, value, new_gradient = found
            curvature.learn(step, new_gradient - gradient)
            point, gradient = point + step, new_gradient
            yield point * units, value
        elif not curvature.forget():
            return


def search_without_slopes(
    value_at: Callable[[Array], float], point: Array, units: Array
) -> tuple[Array, float]:
    """A point that is no higher, and its value. Only the variables with a unit above zero move."""
    moving, first = np.flatnonzero(units), value_at(point)

    def moved(shift: Array) -> Array:
        new = point.copy()
        new[moving] += 0.1 * shift * units[moving]
        return new

    def finite(shift: Array) -> float:
        value = value_at(moved(shift))
        return value if math.isfinite(value) else first + abs(first)

    options = {"xtol": 1e-7, "ftol": 1e-14, "maxiter": _POWELL_ROUNDS}
    with np.errstate(all="ignore"):
        found = scipy.optimize.minimize(finite, np.zeros(len(moving)), method="Powell", options=options)
    return (moved(found.x), float(found.fun)) if found.fun < first else (point, first)


def _line_search(
    objective: Objective, point: Array, value: float, gradient: Array, step: Array
) -> tuple[Array, float, Array] | None:
    """A multiple of `step` that lowers the value, with the value and gradient there."""
    best = None
    for _ in range(_TRIALS):
        slope = float(gradient @ step)
        if not slope < -4 * math.ulp(value):
            break
        new_value, new_gradient = objective(point + step)
        if new_value <= (value + 1e-4 * slope if best is None else best[1]):
            best = step, new_value, new_gradient
            if new_gradient @ step > 0.9 * slope:
                break
            step = 4 * step  # Still as steep as it was, as when leaving a saddle.
        elif best is None:
            # To the minimum of the parabola through what is known, within limits.
            step = step * min(0.5, max(0.1, slope / (2 * (slope + value - new_value))))
        else:
            break
    return best
