"""Named parameters: which gates each one moves, and the gates' angles and their exact slopes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.derivatives import Differentiable, Slopes
from safeexec.quimb._circuit.duals import Dual, as_duals
from safeexec.quimb._circuit.gates import consecutive
from safeexec.quimb._compat import evaluate_expression

_ARITHMETIC = re.compile(r"[\w\s.+\-*/(),]+", re.ASCII)
# A whole name that is not called, or a whole number.
_OPERAND = re.compile(
    r"(?<![\w.])(?:(?P<name>(?!pi\b)[A-Za-z_]\w*\b(?!\s*\())|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.]))"
)


class _Values(Mapping[str, Any]):
    """The names' values as quimb hands them to an expression. It notes which are read."""

    def __init__(self, names: "Names", vector: Any) -> None:
        self._names, self._vector = names, vector
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        value = self._names.value(name, self._vector)
        self.read.add(name)
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._names.windows

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.windows)

    def __len__(self) -> int:
        return len(self._names.windows)


class Names:
    """A circuit's named parameters as one vector."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        arrays = {name: np.asarray(value) for name, value in given.items()}
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf":
                raise InputError(f"The named parameter {name!r} is {array}. Give it a real value.")
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.windows = dict(zip(arrays, consecutive([one.size for one in arrays.values()]), strict=True))
        self.start: Array = np.concatenate([np.empty(0), *arrays.values()], axis=None)

    def value(self, name: str, vector: Any) -> Any:
        """From a vector of any back end. quimb's expressions can index a list, but not an array."""
        window, shape = self.windows[name], self.shapes[name]
        if not shape:
            return vector[window.start]
        array = vector[window].reshape(shape)
        return _listed(array) if isinstance(self.given[name], list | tuple) else array


def _listed(array: Any) -> Any:
    return [_listed(row) for row in array] if np.ndim(array) else array


def _template(expression: Any, names: Names) -> tuple[str, list[str | float]] | None:
    """Plain arithmetic with its operands taken out: "0.5 * t3" gives "c0 * n1" and [0.5, "t3"]."""
    if not isinstance(expression, str) or not _ARITHMETIC.fullmatch(expression):
        return None
    operands: list[str | float] = []

    def taken(match: re.Match[str]) -> str:
        operands.append(match["name"] or float(match[0]))
        return f"{'n' if match['name'] else 'c'}{len(operands) - 1}"

    text = _OPERAND.sub(taken, expression)
    is_scalar = all(names.shapes.get(one) == () for one in operands if isinstance(one, str))
    return (text, operands) if is_scalar else None


def names_read(expressions: Mapping[int, Sequence[Any]], names: Names) -> dict[int, set[str]]:
    """For each gate, the names that its expressions read.

    These are the names read at the start. A function may read others on another branch, but it can reach
    that branch only if one of these changes.
    """
    known: dict[Any, set[str]] = {}

    def read(expression: Any) -> set[str]:
        key = expression if isinstance(expression, str) else id(expression)
        if key not in known:
            if template := _template(expression, names):
                known[key] = {one for one in template[1] if isinstance(one, str)}
            else:
                values = _Values(names, names.start)
                with jax.enable_x64(True):
                    if np.iscomplexobj(evaluate_expression(expression, values)):
                        raise InputError(f"The expression {expression!r} is complex. Give a real angle.")
                known[key] = values.read
        return known[key]

    return {number: set().union(*map(read, own)) for number, own in expressions.items()}


class Expressions:
    """The values of some expressions, as a function of the vector of all names.

    Those of one form, such as a number times a name, are computed together. Each is evaluated by quimb.
    """

    def __init__(self, expressions: Sequence[Any], names: Names) -> None:
        self._size = len(expressions)
        forms: dict[str, list[tuple[int, list[Any]]]] = {}
        others: dict[int, Any] = {}
        for at, expression in enumerate(expressions):
            if template := _template(expression, names):
                row = [names.windows[one].start if isinstance(one, str) else one for one in template[1]]
                forms.setdefault(template[0], []).append((at, row))
            else:
                others[at] = expression
        #: Each form's text, the places of its results, and for each operand its constants or its sources.
        self._forms = [
            (
                text,
                np.array([at for at, _ in own]),
                list(map(np.array, zip(*(row for _, row in own), strict=True))),
            )
            for text, own in forms.items()
        ]
        self._places = np.array(list(others), int)
        function = partial(_evaluated, list(others.values()), names)
        self._others = Differentiable(function, names.start) if others else None

    def without_slopes(self) -> Array:
        """The places of the expressions that cannot be differentiated."""
        return self._places[: 0 if self._others is None or self._others.has_slopes else None]

    def linearise(self, vector: Array) -> tuple[Array, Slopes]:
        """The values, which are NaN outside an expression's domain, and the slopes of those that have any."""
        values, found = np.empty(self._size), [Slopes(np.empty(0, int), np.empty(0, int), np.empty(0))]
        with np.errstate(all="ignore"):
            for text, places, columns in self._forms:
                operands = {f"c{at}": Dual(column, {}) for at, column in enumerate(columns)}
                operands |= {
                    f"n{at}": Dual(vector[column], {at: 1.0})
                    for at, column in enumerate(columns)
                    if _is_name(column)
                }
                result = as_duals(evaluate_expression(text, operands)).item()
                values[places] = result.value
                for at, slope in result.slopes.items():
                    found.append(Slopes(places, columns[at], np.broadcast_to(slope, places.shape)))
        if self._others:
            own = self._others(vector)
            values[self._places] = np.where(own.imag, np.nan, own.real)
            if self._others.has_slopes:
                outputs, inputs, slopes = self._others.slopes(vector, own)
                found.append(Slopes(self._places[outputs], inputs, slopes.real))
        return values, Slopes(*map(np.concatenate, zip(*found, strict=True)))


def _is_name(column: Array) -> bool:
    return column.dtype.kind == "i"


def _evaluated(expressions: Sequence[Any], names: Names, vector: Any) -> list[Any]:
    values = _Values(names, vector)
    return [evaluate_expression(expression, values) for expression in expressions]
