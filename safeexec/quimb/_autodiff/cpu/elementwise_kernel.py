"""Elementwise operations on arrays in any layout: two loops over tables of offsets, around a strided one."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from safeexec.quimb._autodiff.table import TABLE
from safeexec.quimb._llvm.language import BYTE, Expression, Kernel, Pointer, scalar_type


class ComplexValue(NamedTuple):
    real: Expression
    imag: Expression


def _is_zero(z: ComplexValue) -> Expression:
    return z.real.compare("==", 0) & z.imag.compare("==", 0)


def _choose(condition: Expression, z: ComplexValue, w: ComplexValue) -> ComplexValue:
    return ComplexValue(condition.choose(z.real, w.real), condition.choose(z.imag, w.imag))


def _multiply(z: ComplexValue, w: ComplexValue) -> ComplexValue:
    return ComplexValue(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _divide(z: ComplexValue, w: ComplexValue) -> ComplexValue:
    """Smith's method, which never squares the divisor."""
    is_wide = w.real.intrinsic("fabs").compare(">=", w.imag.intrinsic("fabs"))
    z, w = (_choose(is_wide, v, ComplexValue(v.imag, -v.real)) for v in (z, w))
    ratio = w.imag / w.real
    scale = w.real + w.imag * ratio
    return ComplexValue((z.real + z.imag * ratio) / scale, (z.imag - z.real * ratio) / scale)


def _modulus(z: ComplexValue) -> Expression:
    return z.real.libm("hypot", z.imag)


def _exp(z: ComplexValue) -> ComplexValue:
    scale = z.real.libm("exp")
    imag = z.imag.compare("==", 0).choose(z.imag, scale * z.imag.libm("sin"))
    return ComplexValue(scale * z.imag.libm("cos"), imag)


def _log(z: ComplexValue) -> ComplexValue:
    return ComplexValue(_modulus(z).libm("log"), z.imag.libm("atan2", z.real))


def _power(z: ComplexValue, w: ComplexValue) -> ComplexValue:
    zero = z.real.like(0)
    vanishes = _is_zero(z) & w.real.compare(">", 0) & w.imag.compare("==", 0)
    result = _choose(vanishes, ComplexValue(zero, zero), _exp(_multiply(w, _log(z))))
    return _choose(_is_zero(w), ComplexValue(zero.like(1), zero), result)


def _sqrt(z: ComplexValue) -> ComplexValue:
    larger = (z.real.intrinsic("fabs") * 0.5 + _modulus(z) * 0.5).intrinsic("sqrt")
    smaller = _is_zero(z).choose(larger, z.imag.intrinsic("fabs") / (larger * 2))
    real, imag = _choose(
        z.real.compare(">=", 0), ComplexValue(larger, smaller), ComplexValue(smaller, larger)
    )
    return ComplexValue(real, z.imag.compare("<", 0).choose(-imag, imag))


def _sin(z: ComplexValue) -> ComplexValue:
    return ComplexValue(z.real.libm("sin") * z.imag.libm("cosh"), z.real.libm("cos") * z.imag.libm("sinh"))


def _cos(z: ComplexValue) -> ComplexValue:
    return ComplexValue(z.real.libm("cos") * z.imag.libm("cosh"), -z.real.libm("sin") * z.imag.libm("sinh"))


def _extreme(relation: str, x: Expression, y: Expression) -> Expression:
    return (x.compare(relation, y) | x.compare("!=", x)).choose(x, y)


def _sign(x: Expression) -> Expression:
    return x.compare(">", 0).choose(x.like(1), x.compare("<", 0).choose(x.like(-1), x))


def _compare(relation: str, x: Expression, y: Expression | float) -> Expression:
    return x.compare(relation, y).cast("zext", BYTE)


def _libm(name: str, x: Expression, *others: Expression) -> Expression:
    return x.libm(name, *others)


def _convert(target: np.dtype[Any], x: Expression | ComplexValue) -> Expression | ComplexValue:
    def to_float(part: Expression) -> Expression:
        widening = "fpext" if target.char in "dD" else "fptrunc"
        return part.cast(widening if part.is_float else "sitofp", scalar_type(target))

    real = to_float(x.real if isinstance(x, ComplexValue) else x)
    if target.kind != "c":
        return real
    return ComplexValue(real, to_float(x.imag) if isinstance(x, ComplexValue) else real.like(0))


_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBM = {name: row.libm for name, row in TABLE.items() if row.libm}
_Formulas = dict[str, Callable[..., Any]]
_ANY_SCALAR: _Formulas = {
    "copy": lambda x: x,
    "select": lambda condition, x, y: condition.compare("!=", 0).choose(x, y),
}
_ORDERED: _Formulas = {
    **{name: partial(_compare, relation) for name, relation in _RELATIONS.items()},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": partial(_extreme, ">"),
    "min": partial(_extreme, "<"),
}
#: By the kind of the last operand's dtype.
_FORMULAS: dict[str, _Formulas] = {
    "b": _ANY_SCALAR | {"and": operator.and_, "or": operator.or_, "not": lambda x: _compare("==", x, 0)},
    "u": _ANY_SCALAR,
    "i": _ANY_SCALAR | _ORDERED,
    "f": {
        **_ANY_SCALAR,
        **_ORDERED,
        **{name: partial(_libm, function) for name, function in _LIBM.items()},
        "abs": lambda x: x.intrinsic("fabs"),
        "complex": ComplexValue,
        "div": operator.truediv,
        "is_finite": lambda x: _compare("<", x.intrinsic("fabs"), math.inf),
        "neg": operator.neg,
        "sign": _sign,
        "sqrt": lambda x: x.intrinsic("sqrt"),
    },
    "c": {
        "abs": _modulus,
        "add": lambda z, w: ComplexValue(z.real + w.real, z.imag + w.imag),
        "conj": lambda z: ComplexValue(z.real, -z.imag),
        "copy": lambda z: z,
        "cos": _cos,
        "div": _divide,
        "eq": lambda z, w: _compare("==", z.real, w.real) & _compare("==", z.imag, w.imag),
        "exp": _exp,
        "log": _log,
        "mul": _multiply,
        "ne": lambda z, w: _compare("!=", z.real, w.real) | _compare("!=", z.imag, w.imag),
        "neg": lambda z: ComplexValue(-z.real, -z.imag),
        "pow": _power,
        "select": lambda condition, z, w: _choose(condition.compare("!=", 0), z, w),
        "sin": _sin,
        "sqrt": _sqrt,
        "sub": lambda z, w: ComplexValue(z.real - w.real, z.imag - w.imag),
    },
}


def has_formula(name: str, result: np.dtype[Any], operand: np.dtype[Any]) -> bool:
    """Whether there is a kernel for `name`, given the dtypes of its result and of its last operand."""
    if name == "convert":
        return result.char in "fdFD" and (operand.char in "fdFD" or operand.kind in "bi")
    return name in _FORMULAS.get(operand.kind, ()) and operand.char != "e"


def is_vectorised(name: str, operand: np.dtype[Any]) -> bool:
    return name not in _LIBM and not (operand.kind == "c" and name in ("abs", "sqrt"))


def tables(outer: NDArray[np.int64], middle: NDArray[np.int64], length: int, strides: Sequence[int]) -> Any:
    """What `elementwise` reads. `outer` and `middle` have a row for each turn, with each array's offset."""
    return np.concatenate([[len(outer), len(middle), length, *strides], middle.ravel(), outer.ravel()])


def _load(place: Pointer, dtype: np.dtype[Any], lanes: int) -> Any:
    element = scalar_type(dtype)
    if dtype.kind != "c":
        return place.load(element, lanes)
    if lanes == 1:
        return ComplexValue(place.load(element), (place + dtype.itemsize // 2).load(element))
    pairs = place.load(element, 2 * lanes)
    return ComplexValue(pairs.shuffle(range(0, 2 * lanes, 2)), pairs.shuffle(range(1, 2 * lanes, 2)))


def _repeated(x: Expression | ComplexValue, lanes: int) -> Expression | ComplexValue:
    return (
        ComplexValue(x.real.repeated(lanes), x.imag.repeated(lanes))
        if isinstance(x, ComplexValue)
        else x.repeated(lanes)
    )


def _store(place: Pointer, x: Expression | ComplexValue) -> None:
    if isinstance(x, ComplexValue):
        lanes = x.real.lanes
        x = x.real.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], x.imag)
    place.store(x)


def elementwise(
    kernel: Kernel, name: str, dtypes: Sequence[np.dtype[Any]], lanes: int, steps: Sequence[int]
) -> None:
    """Arguments: the tables, the result, and the operands. The result may also be an operand.

    With several `lanes`, the innermost loop moves through each array by its entry in `steps`: 1 element or 0.
    """
    formula = partial(_convert, dtypes[0]) if name == "convert" else _FORMULAS[dtypes[-1].kind][name]
    sizes, arrays = kernel.arguments.pointer(0), range(len(dtypes))
    bases = [kernel.arguments.pointer(1 + index) for index in arrays]
    turns, length, strides = sizes[1] * len(dtypes), sizes[2], [sizes[3 + index] for index in arrays]
    middle = sizes.after_words(3 + len(dtypes))
    outer = middle.after_words(turns)
    whole = length & -lanes if lanes > 1 else 0

    for i in kernel.loop(sizes[0] * len(dtypes), step=len(dtypes)):
        blocks = [base + outer[i + index] for index, base in enumerate(bases)]
        for j in kernel.loop(turns, step=len(dtypes)):
            starts = [block + middle[j + index] for index, block in enumerate(blocks)]
            for k in kernel.loop(whole, step=lanes) if isinstance(whole, Expression) else ():
                operands = [
                    _load(start + k * dtype.itemsize, dtype, lanes)
                    if step
                    else _repeated(_load(start, dtype, 1), lanes)
                    for start, dtype, step in zip(starts[1:], dtypes[1:], steps[1:], strict=True)
                ]
                _store(starts[0] + k * dtypes[0].itemsize, formula(*operands))
            for k in kernel.loop(length, start=whole):
                result, *places = (start + k * stride for start, stride in zip(starts, strides, strict=True))
                _store(result, formula(*(_load(*each, 1) for each in zip(places, dtypes[1:], strict=True))))
