"""Exact derivatives of the user's small functions: gates, and expressions in named parameters.

Dual numbers follow what is written with NumPy, autoray or `math`, and need no compile. JAX follows what is
written with `jax.numpy`. Neither can see through SciPy or LAPACK, and such a function has no slopes.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.duals import Dual, Lenient, as_duals
from safeexec.quimb._precision import in_64_bits


@contextlib.contextmanager
def _eagerly_in_64_bits() -> Iterator[None]:
    """With jit off, no trace is kept that holds a 64-bit copy of the user's arrays. See `_precision`."""
    with jax.enable_x64(True), jax.disable_jit(), np.errstate(all="ignore"):
        yield


class Slopes(NamedTuple):
    """The entries of a Jacobian that may differ from zero. Those at one place add up."""

    outputs: Array
    inputs: Array
    values: Array


#: Finds the slopes from a point and the function's values there.
_Way = Callable[[Array, Array], Slopes]


class Differentiable:
    """A function from a vector of reals to a list of arrays, whose entries count as one vector.

    It is computed in 64 bits, also where it uses JAX.
    """

    def __init__(self, function: Callable[[Any], list[Any]], example: Array) -> None:
        self._function, self._example = function, example
        with in_64_bits([function]), _eagerly_in_64_bits():
            self.size = sum(np.size(one) for one in function(example.copy()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self._function, self._example)

    def __call__(self, point: Array) -> Array:
        """The complex values, which are NaN where the function does not exist."""
        with _eagerly_in_64_bits():
            try:
                return np.concatenate(self._function(point.copy()), axis=None).astype(complex)
            except (ArithmeticError, ValueError):
                return np.full(self.size, np.nan, complex)

    @property
    def has_slopes(self) -> bool:
        return bool(self._ways)

    def slopes(self, point: Array, values: Array) -> Slopes:
        """Given the function's `values` at `point`. All NaN where it has no slopes."""
        for way in self._ways:
            if found := _tried(way, point, values):
                return found
        return _listed(np.full((self.size, len(point)), np.nan))

    @cached_property
    def _ways(self) -> list[_Way]:
        """The ways to differentiate, quickest first, less those in front that fail at the example.

        The last is eager JAX, which can follow a branch on a value.
        """

        def flat(point: Any) -> Any:
            return jax.numpy.concatenate([jax.numpy.ravel(one) + 0j for one in self._function(point)])

        eager = jax.jacfwd(flat)

        @cache
        def compiled() -> Any:
            traced = jax.make_jaxpr(lambda point: eager(point))(self._example)
            own = jax.extend.core.ClosedJaxpr(traced.jaxpr, list(map(np.array, traced.consts)))
            with jax.disable_jit(False):
                return jax.jit(jax.extend.core.jaxpr_as_fun(own)).lower(self._example).compile()

        ways: list[_Way] = [
            *(partial(self._by_duals, blanks=blanks) for blanks in (False, True)),
            lambda x, _: _listed(*compiled()(x)),
            lambda x, _: _listed(eager(jax.numpy.asarray(x))),
        ]
        values = self(self._example)
        while ways and not _tried(ways[0], self._example, values):
            del ways[0]
        return ways

    def _by_duals(self, point: Array, expected: Array, *, blanks: bool) -> Slopes:
        duals = as_duals([Dual(value, {at: 1.0}) for at, value in enumerate(point)])
        results = Lenient(blanks=blanks)(self._function)(duals)
        found = [entry for one in results for entry in as_duals(one).flat]
        if np.abs(np.array([one.value for one in found]) - expected).max() > 1e-13 * np.abs(expected).max():
            raise TypeError("The function treats an array of objects differently from one of numbers.")
        return Slopes(
            np.repeat(np.arange(len(found)), [len(one.slopes) for one in found]),
            np.array([key for one in found for key in one.slopes], int),
            np.array([slope for one in found for slope in one.slopes.values()], complex),
        )


def _tried(way: _Way, point: Array, values: Array) -> Slopes | None:
    """None if it fails, which a function may do in any way on numbers that are not plain."""
    with contextlib.suppress(Exception), _eagerly_in_64_bits():
        return way(point, values)
    return None


def _listed(jacobian: Any) -> Slopes:
    matrix = np.asarray(jacobian, complex)
    outputs, inputs = matrix.nonzero()
    return Slopes(outputs, inputs, matrix[outputs, inputs])
