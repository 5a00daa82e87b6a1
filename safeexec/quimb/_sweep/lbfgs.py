"""Limited-memory BFGS as a generator, so that its caller sees every step and decides when to stop."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg.lapack import dtrtrs

from safeexec.quimb._arrays import Array

Objective = Callable[[Array], tuple[float, Array]]

_TRIALS = 12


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


def descend(objective: Objective, point: Array, curvature: Curvature) -> Iterator[tuple[Array, float]]:
    """Yield points and their values, each lower than the last, until no lower one is found."""
    value, gradient = objective(point)
    while gradient.any():
        found = _line_search(objective, point, value, gradient, curvature.direction(gradient))
        if found is not None:
            step, value, new_gradient = found
            curvature.learn(step, new_gradient - gradient)
            point, gradient = point + step, new_gradient
            yield point, value
        elif not curvature.forget():
            return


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
