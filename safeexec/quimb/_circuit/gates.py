"""The movable gates: their entries, and the exact derivatives of those, from one vector of angles."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import autoray
import numpy as np
from autoray import do
from quimb.tensor.circuit import PARAM_GATES

from safeexec.quimb._arrays import ROUNDING, Array, as_reals, from_reals, isometry_defect
from safeexec.quimb._circuit.derivatives import Differentiable
from safeexec.quimb._circuit.gate_table import GATES, Product, Rotation, controlled_product
from safeexec.quimb._hamiltonian.terms import constant_like

P = TypeVar("P")
R = TypeVar("R")

#: Maps rows `e` to the gradient of each `Re(e . entries)` by its gate's angles.
PullBack = Callable[[Array], Array]

_LABELS = {
    id(PARAM_GATES[label]): label
    for label in GATES
    if getattr(PARAM_GATES.get(label), "__module__", "").startswith("quimb.")
}
# A gate with more angles has too many terms in its Fourier series.
_MOST_FOURIER_ANGLES = 5


class NotUnitaryError(Exception):
    """A user's gate was taken to be unitary and is not. `AssumingUnitary` then plans again."""


class AssumingUnitary(Generic[P]):
    """A plan that takes the user's own gates to be unitary, until one turns out not to be.

    `make(assume_unitary)` makes the plan.
    """

    def __init__(self, make: Callable[[bool], P]) -> None:
        self._make, self.plan = make, make(True)

    def run(self, work: Callable[[P], R]) -> R:
        """`work(plan)`, which is called again with a new plan if the assumption fails."""
        try:
            return work(self.plan)
        except NotUnitaryError:
            self.plan = self._make(False)
        return work(self.plan)


class Family:
    """The gates that one function builds, with `angles` real parameters and `size` entries each."""

    angles: int
    size: int
    #: For one of quimb's gates: at any angles, its entries are a real combination of these rows.
    span: Array | None = None
    #: Whether a route may rely on the gate being unitary.
    is_unitary = True
    is_u3 = False

    @property
    def has_slopes(self) -> bool:
        return True

    @functools.cached_property
    def support(self) -> Array:
        """The entries that may differ from zero."""
        return np.arange(self.size) if self.span is None else np.flatnonzero(self.span.any(axis=0))

    def entries(self, points: Array) -> Array:
        """A row of entries for each row of angles."""
        return self.linearise(points)[0]

    def linearise(self, points: Array) -> tuple[Array, PullBack]:
        raise NotImplementedError

    def speeds(self, points: Array) -> Array:
        """About how many radians a gate turns for a unit of each of its parameters."""
        return np.ones(points.shape)


class FourierFamily(Family):
    """One of quimb's gates as a short Fourier series: a sum of `amplitude * exp(i frequency . angles)`."""

    def __init__(self, product: Product, angles: int) -> None:
        waves: dict[tuple[float, ...], Any] = {(0.0,) * angles: 1}
        for factor in product:
            angle, own = (
                (factor.angle, factor.waves()) if isinstance(factor, Rotation) else (0, [(0, factor)])
            )
            earlier, waves = waves, {}
            for (known, left), (frequency, right) in itertools.product(earlier.items(), own):
                key = *known[:angle], known[angle] + frequency, *known[angle + 1 :]
                waves[key] = waves.get(key, 0) + np.dot(left, right)
            waves = {key: matrix for key, matrix in waves.items() if matrix.any()}
        self._frequencies = np.array(list(waves)).T
        self._amplitudes = np.array([matrix.ravel() for matrix in waves.values()], complex)
        self.angles, self.size = angles, self._amplitudes.shape[1]
        self.span = self._amplitudes[:0]
        for key, matrix in waves.items():
            opposite = waves.get(tuple(-frequency for frequency in key), 0)
            of_cosine, of_sine = matrix + opposite, 1j * (matrix - opposite)
            for row in (of_cosine, of_sine):
                longer = np.vstack([self.span, row.ravel()])
                if np.linalg.matrix_rank(longer.view(float)) == len(longer):
                    self.span = longer

    def entries(self, points: Array) -> Array:
        entries: Array = np.exp(1j * (points @ self._frequencies)) @ self._amplitudes
        return entries

    def linearise(self, points: Array) -> tuple[Array, PullBack]:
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


class ProductFamily(Family):
    """One of quimb's gates with many angles, whose factors are multiplied at each point."""

    def __init__(self, product: Product, angles: int) -> None:
        side = len(next(one.generator for one in product if isinstance(one, Rotation)))
        # A fixed factor is one wave of frequency zero, padded to the three waves of a rotation.
        waves = [
            one.waves() if isinstance(one, Rotation) else [(0, one), (0, 0 * one), (0, 0 * one)]
            for one in product
        ]
        self._sources = np.array([one.angle if isinstance(one, Rotation) else 0 for one in product])
        self._frequencies = np.array([[[frequency for frequency, _ in own]] for own in waves])
        self._amplitudes = np.array([[matrix.ravel() for _, matrix in own] for own in waves], complex)
        self.angles, self.size, self._side = angles, side**2, side
        self.span = np.concatenate([np.eye(self.size), 1j * np.eye(self.size)])

    def linearise(self, points: Array) -> tuple[Array, PullBack]:
        shape = len(self._sources), len(points), self._side, self._side
        waves = np.exp(1j * points.T[self._sources, :, None] * self._frequencies)
        products = np.array(list(itertools.accumulate((waves @ self._amplitudes).reshape(shape), np.matmul)))

        def pull_back(rows: Array) -> Array:
            # With P the product up to factor F, the gate U changes by P (F^-1 dF) P^-1 U.
            generators = (1j * self._frequencies @ self._amplitudes).reshape(shape[0], 1, *shape[2:])
            turned = products.conj().mT @ (products[-1] @ rows.reshape(shape[1:]).mT) @ products
            by_factor = (generators * turned.mT).sum(axis=(2, 3)).real
            gradient: Array = by_factor.T @ np.eye(self.angles)[self._sources]
            return gradient

        return products[-1].reshape(len(points), -1), pull_back


class UserFamily(Family):
    """Any other function. If it `is_unitary`, that is an assumption, and each evaluation checks it."""

    def __init__(self, function: Callable[[Any], Any], example: Array, *, is_unitary: bool) -> None:
        start = as_reals(example)
        self._function = Differentiable(functools.partial(_built, function, example), start)
        self.angles, self.size, self.is_unitary = len(start), self._function.size, is_unitary

    @property
    def has_slopes(self) -> bool:
        return self._function.has_slopes

    def entries(self, points: Array) -> Array:
        entries = np.array([self._function(point) for point in points])
        if self.is_unitary and any(isometry_defect(matrix) > ROUNDING for matrix in self._square(entries)):
            raise NotUnitaryError
        return entries

    def linearise(self, points: Array) -> tuple[Array, PullBack]:
        entries = self.entries(points)
        slopes = self._slopes(points, entries)
        if self.is_unitary:
            # Unitary to first order too, or a route's gradient would miss the change of the norm.
            turns = self._square(entries[:, None]).conj().mT @ self._square(slopes)
            stretch = np.abs(turns + turns.conj().mT).max(axis=(2, 3))
            if (stretch > 16 * ROUNDING * np.abs(turns).max(axis=(2, 3))).any():
                raise NotUnitaryError
        return entries, lambda rows: (slopes @ rows[:, :, None])[..., 0].real

    def speeds(self, points: Array) -> Array:
        speeds: Array = 2 * np.abs(self._slopes(points, map(self._function, points))).max(axis=2)
        return speeds

    def _slopes(self, points: Array, entries: Iterable[Array]) -> Array:
        """Zero for a function without slopes, whose parameters a gradient then leaves alone."""
        slopes = np.zeros((len(points), self.angles, self.size), complex)
        for own, point, row in zip(slopes, points, entries, strict=True) if self.has_slopes else ():
            outputs, inputs, values = self._function.slopes(point, row)
            own[inputs, outputs] = values
        return slopes

    def _square(self, entries: Array) -> Array:
        side = round(self.size**0.5)
        if side**2 != self.size:
            raise NotUnitaryError
        return entries.reshape(*entries.shape[:-1], side, side)


def _built(function: Callable[[Any], Any], example: Array, reals: Any) -> list[Any]:
    return [function(from_reals(reals, example))]


@dataclass(frozen=True)
class Controlled:
    """A gate's function after control qubits, which quimb itself cannot parametrise."""

    function: Callable[[Any], Any]
    controls: int

    def __call__(self, params: Any) -> Any:
        gate = self.function(params)
        side, blocks = 2 ** (gate.ndim // 2), 2**self.controls
        last = np.eye(side * blocks)[:, -side:]
        rest, last = (constant_like(one, gate) for one in (np.eye(len(last)) - last @ last.T, last))
        whole = rest + last @ do("reshape", gate, (side, side)) @ last.T
        return do("reshape", whole, (2,) * (gate.ndim + 2 * self.controls))


def table_row(function: Any) -> tuple[str, int, bool] | None:
    """For one of quimb's gates: its label, its number of controls, and whether it is conjugated."""
    if label := _LABELS.get(id(function)):
        return label, 0, False
    if isinstance(function, Controlled):
        row = table_row(function.function)
        return row and (row[0], row[1] + function.controls, row[2])
    # quimb applies a dagger by composing the function with `conj`.
    outer = getattr(function, "funcs", None) if type(function).__name__ == "Compose" else None
    if outer and all(one is autoray.conj for one in outer) and (row := table_row(function.first)):
        return row[0], row[1], row[2] ^ bool(len(outer) % 2)
    return None


@functools.cache
def _tabulated(label: str, controls: int, is_conjugated: bool, angles: int) -> Family:
    product = controlled_product(GATES[label], controls)
    if is_conjugated:
        product = [
            one._replace(generator=-one.generator.conj()) if isinstance(one, Rotation) else one.conj()
            for one in product
        ]
    family = (FourierFamily if angles <= _MOST_FOURIER_ANGLES else ProductFamily)(product, angles)
    family.is_u3 = (label, controls, is_conjugated, angles) == ("U3", 0, False, 3)
    return family


def known_family(function: Any, params: Any) -> Family | None:
    """The family of one of quimb's gates with real angles, which may be traced. None for any other gate."""
    row = table_row(function)
    if row is None or len(params.shape) != 1 or "complex" in str(params.dtype):
        return None
    return _tabulated(*row, params.shape[0])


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

    @classmethod
    def of(cls, tensors: Sequence[Any], *, assume_unitary: bool) -> "MovableGates":
        """From parametrised tensors whose parameters are numbers."""
        users: dict[Hashable, Family] = {}
        families = []
        for tensor in tensors:
            function, params = tensor.fn, tensor.params
            if (family := known_family(function, params)) is None:
                if (key := (id(function), params.shape, np.iscomplexobj(params))) not in users:
                    users[key] = UserFamily(function, np.asarray(params), is_unitary=assume_unitary)
                family = users[key]
            families.append(family)
        return cls(families)

    @property
    def has_slopes(self) -> bool:
        return all(family.has_slopes for family, _, _ in self._members)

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

    def speeds(self, angles: Array) -> Array:
        speeds = np.empty(len(angles))
        for family, own, _ in self._members:
            speeds[own] = family.speeds(angles[own])
        return speeds


def consecutive(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
