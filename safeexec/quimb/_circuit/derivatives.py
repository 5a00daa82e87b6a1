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
from safeexec.quimb._precision import forget_rounded_copies


@contextlib.contextmanager
def _in_64_bits() -> Iterator[None]:
    """A jit of the user's must not keep 64-bit constants: see `_precision`."""
    with jax.enable_x64(True), jax.disable_jit(), np.errstate(all="ignore"):
        yield


class Slopes(NamedTuple):
    """The entries of a Jacobian that may differ from zero. Those at one place add up."""

    outputs: Array
    inputs: Array
    values: Array


class Differentiable:
    """A function from a vector of reals to a list of arrays, whose entries count as one vector.

    It is computed in 64 bits, also where it uses JAX.
    """

    def __init__(self, function: Callable[[Any], list[Any]], example: Array) -> None:
        self._function, self._example = function, example
        forget_rounded_copies([function])
        with _in_64_bits():
            self.size = sum(np.size(one) for one in function(example.copy()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self._function, self._example)

    def __call__(self, point: Array) -> Array:
        """The complex values, which are NaN where the function does not exist."""
        with _in_64_bits():
            try:
                return np.concatenate(self._function(point.copy()), axis=None).astype(complex)
            except (ArithmeticError, ValueError):
                return np.full(self.size, np.nan, complex)

    @property
    def has_slopes(self) -> bool:
        return bool(self._ways)

    def slopes(self, point: Array) -> Slopes:
        """All NaN at a point where the function has none."""
        for way in self._ways:
            if found := self._tried(way, point):
                return found
        return _listed(np.full((self.size, len(point)), np.nan))

    @cached_property
    def _ways(self) -> list[Callable[[Array], Slopes]]:
        """From the quickest that works on. Without `jit`, JAX also follows a branch on a value."""

        def flat(point: Any) -> Any:
            return jax.numpy.concatenate([jax.numpy.ravel(one) + 0j for one in self._function(point)])

        eager = jax.jacfwd(flat)

        @cache
        def compiled() -> Any:
            traced = jax.make_jaxpr(lambda point: eager(point))(self._example)
            own = jax.extend.core.ClosedJaxpr(traced.jaxpr, list(map(np.array, traced.consts)))
            with jax.disable_jit(False):
                return jax.jit(jax.extend.core.jaxpr_as_fun(own)).lower(self._example).compile()

        ways: list[Callable[[Array], Slopes]] = [
            *(partial(self._by_duals, blanks=blanks) for blanks in (False, True)),
            lambda x: _listed(*compiled()(x)),
            lambda x: _listed(eager(jax.numpy.asarray(x))),
        ]
        while ways and not self._tried(ways[0], self._example):
            del ways[0]
        return ways

    @staticmethod
    def _tried(way: Callable[[Array], Slopes], point: Array) -> Slopes | None:
        """A function may fail in any way on numbers that are not plain."""
        with contextlib.suppress(Exception), _in_64_bits():
            return way(point)
        return None

    def _by_duals(self, point: Array, *, blanks: bool) -> Slopes:
        duals = as_duals([Dual(value, {at: 1.0}) for at, value in enumerate(point)])
        results = Lenient(blanks=blanks)(self._function)(duals)
        found = [entry for one in results for entry in as_duals(one).flat]
        expected = self(point)
        if np.abs(np.array([one.value for one in found]) - expected).max() > 1e-13 * np.abs(expected).max():
            raise TypeError("The function treats an array of objects differently from one of numbers.")
        return Slopes(
            np.repeat(np.arange(len(found)), [len(one.slopes) for one in found]),
            np.array([key for one in found for key in one.slopes], int),
            np.array([slope for one in found for slope in one.slopes.values()], complex),
        )


def _listed(jacobian: Any) -> Slopes:
    matrix = np.asarray(jacobian, complex)
    outputs, inputs = matrix.nonzero()
    return Slopes(outputs, inputs, matrix[outputs, inputs])
