"""Dual numbers, which carry their exact slopes through code that was written for plain ones."""

import builtins
import cmath
import functools
import math
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import autoray
import numpy as np

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode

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
    "log2": (lambda x: 1 / (x * math.log(2)),),
    "log10": (lambda x: 1 / (x * math.log(10)),),
    "square": (lambda x: 2 * x,),
    **dict.fromkeys(["deg2rad", "radians"], (lambda x: math.pi / 180,)),
    **dict.fromkeys(["rad2deg", "degrees"], (lambda x: 180 / math.pi,)),
    **dict.fromkeys(["floor", "ceil", "rint"], (lambda x: 0,)),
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
_OPERATORS |= {"floor": "floor", "ceil": "ceil"}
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

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if function.__name__ in _PARTIALS and all(isinstance(one, _SCALARS) for one in operands):
            return getattr(Dual, function.__name__)(*operands)
        return _marked(function(*(np.array(one, object) for one in operands)))

    def __bool__(self) -> bool:
        return bool(self.value)


_SCALARS = Dual, int, float, complex, np.generic


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    function, partials = getattr(np, name), _PARTIALS[name]

    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if not all(isinstance(one, _SCALARS) for one in operands):
            return function(*operands)  # NumPy calls this method again for each entry of the array.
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


class Duals(np.ndarray[Any, Any]):
    """An array of dual numbers. NumPy's own `.imag` of an array of objects is always zero."""

    real = property(lambda self: as_duals([one.real for one in self.flat]).reshape(self.shape))
    imag = property(lambda self: as_duals([one.imag for one in self.flat]).reshape(self.shape))

    def __array_function__(self, *call: Any) -> Any:
        return _marked(super().__array_function__(*call))

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return as_duals(self, dtype)


for _class in (Dual, Duals):
    autoray.register_backend(_class, "numpy")


def as_duals(value: Any, dtype: Any = None) -> Any:
    """Numbers, dual or not, and arrays or nested lists of them."""
    given = np.array(value, object)
    entries = [one if isinstance(one, Dual) else Dual(one, {}) for one in map(_unboxed, given.flat)]
    duals = np.array(entries, object).reshape(given.shape).view(Duals)
    return duals.real if dtype is not None and np.dtype(dtype).kind == "f" else duals


def _unboxed(entry: Any) -> Any:
    return entry.item() if isinstance(entry, np.ndarray) else entry


def _marked(result: Any) -> Any:
    return as_duals(result) if isinstance(result, np.ndarray) and result.dtype == object else result


def _holds_duals(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_duals, value))
    return isinstance(value, Dual) or (isinstance(value, np.ndarray) and value.dtype == object)


_MATHS_NAMES = {"pow": "power", "fabs": "abs"} | {
    f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2")
}
_BLANKS = np.zeros, np.ones, np.eye, np.identity, np.empty


class Lenient:
    """Makes a copy of a function that dual numbers can pass through.

    `math.sin(x)`, `float(x)` and `np.array(x, complex)` would drop the slopes, so the copy's globals hold
    stand-ins for these.

    With `blanks`, a new array such as `np.zeros(2)` can also be filled with dual numbers.
    """

    def __init__(self, *, blanks: bool) -> None:
        self._blanks = blanks
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *map(self, value.args), **value.keywords)
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), value.__self__)
        if type(value) is list and any(map(callable, value)):
            return list(map(self, value))
        if type(value).__name__ == "Compose":  # How quimb chains a gate's function with another.
            return type(value)(*map(self, reversed(value.funcs)), self(value.first))
        if isinstance(value, ModuleType):
            return _Module(value, self) if value in (np, math, cmath, autoray) else value
        if not callable(value):
            return value
        home = getattr(value, "__module__", None)
        if value is float or value is complex:
            return _Converter(value)
        if home in ("math", "cmath"):
            return functools.partial(_from_maths, value)
        if home in ("numpy", "autoray.autoray") and not isinstance(value, type | np.ufunc):
            return functools.partial(self._from_numpy, value)
        if isinstance(value, FunctionType) and not names.is_library(home):
            return self._copied(value)
        return value

    def _copied(self, function: FunctionType) -> FunctionType:
        scope: dict[str, Any] = {"__builtins__": builtins}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._copies[id(function)] = function, copy
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(original.cell_contents)
        known, read = function.__globals__, bytecode.facts(function.__code__).globals
        scope |= {name: self(known[name]) for name in read if name in known}
        scope |= {kind.__name__: self(kind) for kind in (float, complex) if kind.__name__ not in known}
        return copy

    def _from_numpy(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if function in (np.array, np.asarray) and _holds_duals(arguments[0]):
            return as_duals(arguments[0], arguments[1] if len(arguments) > 1 else options.get("dtype"))
        result = function(*arguments, **options)
        if self._blanks and function in _BLANKS and result.dtype.char in "dD":
            return as_duals(result)
        return _marked(result)


class _Module:
    def __init__(self, module: ModuleType, lenient: Lenient) -> None:
        self._module, self._lenient = module, lenient

    def __getattr__(self, name: str) -> Any:
        return self._lenient(getattr(self._module, name))


class _Converter:
    """`float` or `complex`, as a function and as a dtype."""

    def __init__(self, kind: type) -> None:
        self._kind, self.dtype = kind, np.dtype(kind)

    def __call__(self, *parts: Any) -> Any:
        if not _holds_duals(parts):
            return self._kind(*parts)
        first, *rest = (as_duals(part).item() for part in parts)
        return first.real if self._kind is float else first + 1j * sum(rest)


def _from_maths(function: Any, *arguments: Any) -> Any:
    if not _holds_duals(arguments):
        return function(*arguments)
    twin = getattr(np, _MATHS_NAMES.get(function.__name__, function.__name__))
    if twin.nin != len(arguments):  # `math.log` with a base, which NumPy would take for an output.
        raise TypeError(function.__name__)
    return twin(*(one + 0j if function.__module__ == "cmath" else one for one in arguments))
