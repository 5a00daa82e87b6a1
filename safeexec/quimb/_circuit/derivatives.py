"""Exact derivatives of the user's small functions: gates, and expressions in named parameters.

Dual numbers follow what is written with operators, NumPy or autoray, and need no compile. JAX follows what is
written with `jax.numpy`. Neither can see through `math` or SciPy, and such a function has no slopes.
"""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import autoray
import jax
import numpy as np

from safeexec.quimb._arrays import Array

# The partial derivatives of NumPy's functions, by each argument in turn.
_PARTIALS: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (lambda x, y: 1, lambda x, y: 1),
    "subtract": (lambda x, y: 1, lambda x, y: -1),
    "multiply": (lambda x, y: y, lambda x, y: x),
    "divide": (lambda x, y: 1 / y, lambda x, y: -x / y / y),
    "floor_divide": (lambda x, y: 0, lambda x, y: 0),
    "remainder": (lambda x, y: 1, lambda x, y: -(x // y)),
    "power": (
        lambda x, y: y * np.power(x, y - 1.0 * (y != 0)),
        lambda x, y: np.log(x + (x == 0)) * np.power(x, y),
    ),
    "hypot": (lambda x, y: x / np.hypot(x, y), lambda x, y: y / np.hypot(x, y)),
    "arctan2": (lambda x, y: y / (x * x + y * y), lambda x, y: -x / (x * x + y * y)),
    "negative": (lambda x: -1,),
    "positive": (lambda x: 1,),
    "sqrt": (lambda x: 0.5 / np.sqrt(x),),
    "exp": (np.exp,),
    "expm1": (np.exp,),
    "log": (lambda x: 1 / x,),
    "log1p": (lambda x: 1 / (1 + x),),
    "sin": (np.cos,),
    "cos": (lambda x: -np.sin(x),),
    "tan": (lambda x: np.cos(x) ** -2,),
    "sinh": (np.cosh,),
    "cosh": (np.sinh,),
    "tanh": (lambda x: np.cosh(x) ** -2,),
    "arcsin": (lambda x: 1 / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda x: -1 / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda x: 1 / (1 + x * x),),
}
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder", "neg": "negative", "pos": "positive"}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}


class Dual:
    """A number and its slopes by real inputs, which are numbered. It may also be many such numbers at once.

    On an array of objects, NumPy's `sin` calls each object's method `sin`, and so on.
    """

    __slots__ = ("slopes", "value")
    shape, ndim = (), 0

    def __init__(self, value: Any, slopes: dict[int, Any]) -> None:
        self.value, self.slopes = value, slopes

    def _mapped(self, linear: Callable[[Any], Any]) -> "Dual":
        return Dual(linear(self.value), {key: linear(slope) for key, slope in self.slopes.items()})

    def conjugate(self) -> "Dual":
        return self._mapped(np.conj)

    conj = conjugate

    @property
    def real(self) -> "Dual":
        return self._mapped(np.real)

    @property
    def imag(self) -> "Dual":
        return self._mapped(np.imag)

    def __abs__(self) -> "Dual":
        # At zero the slope is that from the right, as in JAX.
        turn = np.conj(np.sign(self.value + (self.value == 0)))
        return Dual(abs(self.value), {key: np.real(turn * slope) for key, slope in self.slopes.items()})

    def __bool__(self) -> bool:
        return bool(self.value)


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function, partials = getattr(np, name), _PARTIALS[name]

    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if not all(isinstance(one, Dual | int | float | complex | np.generic) for one in operands):
            return NotImplemented  # An array takes over, and calls this for each of its entries.
        values = [np.asarray(one.value if isinstance(one, Dual) else one) for one in operands]
        slopes: dict[int, Any] = {}
        for operand, partial in zip(operands, partials, strict=True):
            if isinstance(operand, Dual) and operand.slopes:
                factor = partial(*values)
                for key, slope in operand.slopes.items():
                    slopes[key] = slopes.get(key, 0) + factor * slope
        return Dual(function(*values), slopes)

    return method


def _comparison(compare: Any) -> Callable[[Dual, Any], Any]:
    return lambda left, right: compare(left.value, right.value if isinstance(right, Dual) else right)


for _name in _PARTIALS:
    setattr(Dual, _name, _method(_name))
for _short, _name in _OPERATORS.items():
    setattr(Dual, f"__{_short}__", _method(_name))
    if len(_PARTIALS[_name]) == 2:
        setattr(Dual, f"__r{_short}__", _method(_name, reflected=True))
for _short, _compare in _COMPARISONS.items():
    setattr(Dual, f"__{_short}__", _comparison(_compare))


class _Duals(np.ndarray[Any, Any]):
    """NumPy takes any array of objects to be real."""

    real = property(np.frompyfunc(lambda one: one.real, 1, 1))  # type: ignore[assignment]
    imag = property(np.frompyfunc(lambda one: one.imag, 1, 1))  # type: ignore[assignment]


for _class in (Dual, _Duals):
    autoray.register_backend(_class, "numpy")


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
        with jax.enable_x64(True), np.errstate(all="ignore"):
            self.size = sum(np.size(one) for one in function(example.copy()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Differentiable, (self._function, self._example)

    def __call__(self, point: Array) -> Array:
        """The complex values, which are NaN where the function does not exist."""
        with jax.enable_x64(True), np.errstate(all="ignore"):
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
        compiled = jax.jit(eager)
        ways = [
            self._by_duals,
            lambda x: _listed(compiled(x)),
            lambda x: _listed(eager(jax.numpy.asarray(x))),
        ]
        while ways and not self._tried(ways[0], self._example):
            del ways[0]
        return ways

    @staticmethod
    def _tried(way: Callable[[Array], Slopes], point: Array) -> Slopes | None:
        """A function may fail in any way on numbers that are not plain."""
        with contextlib.suppress(Exception), jax.enable_x64(True), np.errstate(all="ignore"):
            return way(point)
        return None

    def _by_duals(self, point: Array) -> Slopes:
        duals = np.array([Dual(value, {at: 1.0}) for at, value in enumerate(point)], object).view(_Duals)
        found = [entry for one in self._function(duals) for entry in np.asarray(one, object).ravel()]
        found = [one if isinstance(one, Dual) else Dual(one, {}) for one in found]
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
