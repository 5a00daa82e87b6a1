"""The numbers that are optimised: gates' own angles, then named parameters that gates share."""

from collections.abc import Collection
from typing import Any

import numpy as np

from safeexec.quimb._sweep.ansatz import Ansatz
from safeexec.quimb._sweep.arrays import Array
from safeexec.quimb._sweep.gates import STEP


class Variables:
    """Maps a point to the angles of the gates in `movable`. Both begin with those of the gates in `own`.

    The other gates are tied to names (`Circuit.register_named_params`), so no group can move them alone.
    A name is free if every gate that it reaches is `chosen`.
    """

    def __init__(self, ansatz: Ansatz, chosen: Collection[int]) -> None:
        self._ansatz = ansatz
        circuit = ansatz.circuit
        tied = circuit.param_expressions
        self.own = sorted(number for number in chosen if number not in tied)
        self._scratch = circuit.copy() if tied else None
        self._values: dict[Any, Array] = {number: ansatz.angles(number) for number in self.own}
        self._split = sum(value.size for value in self._values.values())

        self.names: list[str] = []
        reached: set[int] = set()
        for name, given in circuit.named_params.items() if tied else ():
            value = np.array(given, dtype=float)
            moved = self._evaluate({name: value + 0.0123}, tied)
            resting = self._evaluate({name: value}, tied)
            gates = {n for n, new, old in zip(tied, moved, resting, strict=True) if (new != old).any()}
            if gates and gates <= set(chosen):
                self.names.append(name)
                self._values[name] = value
                reached |= gates
        self._tied = sorted(reached)
        self.movable = self.own + self._tied
        self.start: Array = np.concatenate([np.empty(0), *self._values.values()], axis=None)

        # Expressions are slow to evaluate and nearly always linear, and then their slopes are known.
        self._slopes: Array | None = None
        if self.names:
            named = self.start[self._split :]
            here, there = self._jacobian(named), self._jacobian(named + np.cos(np.arange(len(named))) / 3)
            self._slopes = here if np.allclose(here, there, rtol=0, atol=1e-8) else None

    def angles(self, point: Array) -> Array:
        if not self.names:
            return point
        return np.concatenate([point[: self._split], self._tied_angles(point[self._split :])])

    def gradient(self, point: Array, by_angles: Array) -> Array:
        if not self.names:
            return by_angles
        slopes = self._jacobian(point[self._split :]) if self._slopes is None else self._slopes
        return np.concatenate([by_angles[: self._split], slopes @ by_angles[self._split :]])

    def circuit(self, point: Array) -> Any:
        return self._ansatz.rebuilt(self._unpack(point, list(self._values)))

    def _unpack(self, flat: Array, keys: list[Any]) -> dict[Any, Array]:
        ends = np.cumsum([self._values[key].size for key in keys])
        parts = np.split(flat.copy(), ends[:-1])
        return {key: part.reshape(self._values[key].shape) for key, part in zip(keys, parts, strict=True)}

    def _evaluate(self, named: dict[str, Array], numbers: Collection[int]) -> list[Array]:
        assert self._scratch is not None
        with np.errstate(all="ignore"):  # A step out of an expression's domain is rejected for its NaN.
            self._scratch.set_params(named)
        gates = self._scratch.gates
        return [np.array(gates[number].params, dtype=float) for number in numbers]

    def _tied_angles(self, named: Array) -> Array:
        return np.hstack(self._evaluate(self._unpack(named, self.names), self._tied))

    def _jacobian(self, named: Array) -> Array:
        steps = STEP * np.eye(len(named))
        rises = [self._tied_angles(named + step) - self._tied_angles(named - step) for step in steps]
        return np.array([rise / (2 * STEP) for rise in rises])
