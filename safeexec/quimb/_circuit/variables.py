"""The numbers that are optimised: gates' own angles, then those that tags share, then named parameters."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.gates import STEP, consecutive


class Variables:
    """Maps a point to the angles of the gates in `movable`. Both begin with those of the gates in `own`.

    The gates of each set in `shared` all take the angles of its first. Other gates are tied to names
    (`Circuit.register_named_params`), and a name is free if every gate that it reaches is `chosen`.
    No group can move a shared or tied gate alone.
    """

    def __init__(
        self, ansatz: Ansatz, chosen: Collection[int], shared: Sequence[Collection[int]] = ()
    ) -> None:
        self._ansatz = ansatz
        circuit = ansatz.circuit
        tied = circuit.param_expressions
        self.shared = list(dict.fromkeys(tuple(sorted(numbers)) for numbers in shared))
        sharing = _checked_sharing(ansatz, self.shared, tied)
        self.own = sorted(set(chosen).difference(tied, sharing))
        self._scratch = circuit.copy() if tied else None
        self._values: dict[Any, Array] = {number: ansatz.angles(number) for number in self.own}
        self._values |= {numbers: ansatz.angles(numbers[0]) for numbers in self.shared}
        windows = consecutive([value.size for value in self._values.values()])
        self._split = windows[-1].stop if windows else 0
        copies = [1] * len(self.own) + list(map(len, self.shared))
        self._sources = np.array(
            [
                at
                for own, count in zip(windows, copies, strict=True)
                for at in [*range(own.start, own.stop)] * count
            ],
            int,
        )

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
        self.movable = self.own + sharing + self._tied
        if not self.movable:
            raise InputError(
                "The circuit has no free parameter to optimise: no gate is chosen, or those that are share "
                "their named parameters with gates that stay fixed. Widen tags or groups."
            )
        self.start: Array = np.concatenate(list(self._values.values()), axis=None)
        #: How many of the variables, at the end, are named parameters.
        self.named = len(self.start) - self._split

        # Expressions are slow to evaluate and nearly always linear, and then their slopes are known.
        self._slopes: Array | None = None
        if self.names:
            named = self.start[self._split :]
            here = self._jacobian(named)
            others = (named + far * np.cos(np.arange(len(named))) for far in (1 / 3, 9.1, -11.3))
            self._slopes = (
                here if all(np.allclose(here, self._jacobian(x), rtol=0, atol=1e-8) for x in others) else None
            )

    def angles(self, point: Array) -> Array:
        direct: Array = point[self._sources]
        if not self.names:
            return direct
        return np.concatenate([direct, self._tied_angles(point[self._split :])])

    def gradient(self, point: Array, by_angles: Array) -> Array:
        direct = np.bincount(self._sources, by_angles[: len(self._sources)], self._split)
        if not self.names:
            return direct
        slopes = self._jacobian(point[self._split :]) if self._slopes is None else self._slopes
        return np.concatenate([direct, slopes @ by_angles[len(self._sources) :]])

    def tensors(self) -> tuple[Any, list[Any]]:
        """The circuit's network, and the tensors of the gates in `movable`."""
        return self._ansatz.network, [self._ansatz.tensors[number] for number in self.movable]

    def circuit(self, point: Any) -> Any:
        """A new circuit at this point, which may be a traced array."""
        values = self._unpack(point, list(self._values))
        return self._ansatz.rebuilt(
            {
                one: value
                for key, value in values.items()
                for one in (key if isinstance(key, tuple) else [key])
            }
        )

    def _unpack(self, flat: Any, keys: list[Any]) -> dict[Any, Array]:
        flat = flat.copy() if isinstance(flat, np.ndarray) else flat
        windows = consecutive([self._values[key].size for key in keys])
        return {
            key: flat[own].reshape(self._values[key].shape) for key, own in zip(keys, windows, strict=True)
        }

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


def _checked_sharing(ansatz: Ansatz, shared: Sequence[Sequence[int]], tied: Collection[int]) -> list[int]:
    """The gates that share angles, in order."""
    seen: dict[int, None] = {}
    for numbers in shared:
        for number in numbers:
            if number in seen or number in tied:
                raise InputError(
                    f"{ansatz.describe(number)} cannot take its angles from two places. Give it one tag of "
                    "shared_tags, or else a named parameter."
                )
            if ansatz.angles(number).shape != ansatz.angles(numbers[0]).shape:
                raise InputError(
                    f"{ansatz.describe(number)} and gate {numbers[0]} have a tag of shared_tags in common, "
                    "but not the same number of angles. Give them different tags."
                )
            seen[number] = None
    return list(seen)
