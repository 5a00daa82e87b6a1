"""The numbers that are optimised: gates' own angles, then those that tags share, then named parameters."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array, are_single
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.derivatives import Slopes
from safeexec.quimb._circuit.expressions import Expressions, Names, names_read
from safeexec.quimb._circuit.gates import consecutive


class Variables:
    """Maps the optimised vector, a *point*, to the angles of the gates in `movable`.

    The gates in `own` have angles of their own, which come first in the point and among the angles.
    The gates of each set in `shared` all take the angles of its first. Other gates are tied to names
    (`Circuit.register_named_params`), and a name is free if every gate that reads it is `chosen`.
    A shared or tied gate cannot move alone, so `sweep` leaves it out of its groups.
    """

    def __init__(
        self, ansatz: Ansatz, chosen: Collection[int], shared: Sequence[Collection[int]] = ()
    ) -> None:
        self.ansatz = ansatz
        expressions = ansatz.circuit.param_expressions
        self.shared = list(dict.fromkeys(tuple(sorted(numbers)) for numbers in shared))
        sharing = _checked_sharing(ansatz, self.shared, expressions)
        self.own = sorted(set(chosen).difference(expressions, sharing))
        self._sets = [*((number,) for number in self.own), *self.shared]
        values = [ansatz.angles(numbers[0]) for numbers in self._sets]
        self._windows = consecutive(list(map(len, values)))
        self._split = sum(map(len, values))
        self._sources = _positions(
            [window for window, numbers in zip(self._windows, self._sets, strict=True) for _ in numbers]
        )

        self._all_names = Names(ansatz.circuit.named_params if expressions else {})
        self._reads = names_read(expressions, self._all_names)
        held = set().union(*(read for number, read in self._reads.items() if number not in chosen))
        free = set().union(*self._reads.values()) - held
        self.names = [name for name in self._all_names.windows if name in free]
        self.tied = {n: expressions[n] for n in sorted(expressions) if not free.isdisjoint(self._reads[n])}
        self._expressions = Expressions([one for own in self.tied.values() for one in own], self._all_names)
        #: Where the free names are in the vector of all names.
        self._free = _positions([self._all_names.windows[name] for name in self.names])

        self.movable = [*self.own, *sharing, *self.tied]
        if not self.movable:
            raise InputError(
                "The circuit has no free parameter to optimise: no gate is chosen, or those that are share "
                "their named parameters with gates that stay fixed. Widen tags or groups."
            )
        self.start: Array = np.concatenate([*values, self._all_names.start[self._free]])
        #: How many of the variables, at the end, are named parameters.
        self.named = len(self._free)
        given = [ansatz.tensors[numbers[0]].params for numbers in self._sets]
        given += [np.asarray(self._all_names.given[name]) for name in self.names]
        self.dtype = np.dtype(np.float32 if are_single(given) else np.float64)

    def linearise(self, point: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The angles, and a map from a gradient by those to the gradient by the point."""
        direct = point[self._sources]
        if not self.names:
            return direct, lambda by_angles: np.bincount(self._sources, by_angles, self._split)
        tied, (angles, names, slopes) = self._tied(point)

        def pull_back(by_angles: Array) -> Array:
            by_own = np.bincount(self._sources, by_angles[: len(self._sources)], self._split)
            with np.errstate(all="ignore"):
                by_names = np.bincount(names, slopes * by_angles[angles], len(self._all_names.start))
            return np.concatenate([by_own, by_names[self._free]], dtype=float)

        return np.concatenate([direct, tied]), pull_back

    def angles(self, point: Array) -> Array:
        return self.linearise(point)[0]

    def speeds(self, point: Array, of_angles: Array) -> Array:
        """For each variable, the greatest speed at which it turns a gate, given those of the angles."""
        direct, by_names = np.zeros(self._split), np.zeros(len(self._all_names.start))
        np.maximum.at(direct, self._sources, of_angles[: len(self._sources)])
        _, (angles, names, slopes) = self._tied(point)
        with np.errstate(all="ignore"):
            np.fmax.at(by_names, names, np.abs(slopes) * of_angles[angles])
        return np.concatenate([direct, by_names[self._free]])

    def without_slopes(self, gates: Collection[int] = ()) -> Array:
        """Marks the variables that reach one of `gates`, or an expression that cannot be differentiated."""
        numbers = [number for number, own in self.tied.items() for _ in own]
        gates = {*gates, *(numbers[at] for at in self._expressions.without_slopes())}
        marked = np.zeros(len(self.start), bool)
        for window, members in zip(self._windows, self._sets, strict=True):
            marked[window] = not gates.isdisjoint(members)
        for name in set().union(*(self._reads.get(number, ()) for number in gates)):
            marked[self._split :] |= np.isin(self._free, _positions([self._all_names.windows[name]]))
        return marked

    def by_name(self) -> Array:
        """The variables' positions, in an order that does not depend on how the names were registered."""
        own = _positions([self._all_names.windows[name] for name in sorted(self.names)])
        return np.concatenate([np.arange(self._split), self._split + np.searchsorted(self._free, own)])

    def tensors(self) -> tuple[Any, list[Any]]:
        """The circuit's network, and the tensors of the gates in `movable`."""
        return self.ansatz.network, [self.ansatz.tensors[number] for number in self.movable]

    def circuit(self, point: Any) -> Any:
        """A new circuit at this point, which may be a traced array."""
        is_plain = isinstance(point, np.ndarray)
        point = point.copy() if is_plain else point
        values: dict[Any, Any] = {
            number: point[window]
            for window, numbers in zip(self._windows, self._sets, strict=True)
            for number in numbers
        }
        if self.names:
            # Spread the free names into a vector of all names. The fixed ones get a filler, never read.
            sources = np.zeros(len(self._all_names.start), int)
            sources[self._free] = self._split + np.arange(self.named)
            vector = point[sources]
            values |= {name: self._all_names.value(name, vector) for name in self.names}
        return self.ansatz.rebuilt(values)

    def _tied(self, point: Array) -> tuple[Array, Slopes]:
        """The tied gates' angles, and the slopes of all angles by the vector of all names."""
        vector = self._all_names.start.copy()
        vector[self._free] = point[self._split :]
        angles, slopes = self._expressions.linearise(vector)
        return angles, slopes._replace(outputs=slopes.outputs + len(self._sources))


def _positions(windows: Sequence[slice]) -> Array:
    return np.array([at for window in windows for at in range(window.start, window.stop)], int)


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
