"""Operations on each element by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table.jax_rules import numpy_rows
from safeexec.quimb._autodiff.table.row import Operation, Reading, Value, by_input, result_of

_of = ops.elementwise


def _read(op: str, equation: Any, *inputs: Node) -> Node | None:
    is_uniform = all(x.dtype == inputs[0].dtype for x in inputs)
    result = _of(op, *inputs) if is_uniform else None
    return result if result and result.dtype == result_of(equation).dtype else None


def _row(
    name: str,
    kinds: str,
    value: str | Value,
    rule: Callable[[Node, Node, int], Node] | None = None,
    *,
    in_libm: bool = False,
    **readings: Reading,
) -> tuple[str, Operation]:
    """It reads the primitive `name`, and those of `readings`. `value` may be a function's name in NumPy."""

    def named(xp: Any, node: Node, *operands: Any) -> Any:
        return getattr(xp, str(value))(*operands)

    return name, Operation(
        reads={name: partial(_read, name)} | readings,
        kinds=kinds,
        value=named if isinstance(value, str) else value,
        derivative=rule and by_input(rule),
        libm=name if in_libm else None,
    )


def _function(
    name: str, kinds: str, value: str, slope: Callable[[Node, Node], Node] | None
) -> tuple[str, Operation]:
    """A function that C has under this name too. `slope` takes its argument and its result."""

    def rule(node: Node, g: Node, at: int) -> Node:
        assert slope is not None
        return g * slope(node.inputs[0], node)

    return _row(name, kinds, value, rule if slope else None, in_libm=True)


def _read_integer_pow(equation: Any, x: Node) -> Node | None:
    power, result = equation.params["y"], None
    if power < 0:
        if x.dtype.kind not in "fc":
            return None
        x = 1 / x  # inverting last would square the power in the derivative, which may overflow
    for bit in f"{abs(power):b}".lstrip("0"):
        result = result and result * result
        if bit == "1":
            result = result * x if result else x
    return result or ops.full_like(x, 1, x.shape)


def _read_pow(equation: Any, x: Node, y: Node) -> Node | None:
    if y.dtype.kind in "iu":  # JAX gives an integer power of 0 no slope, even at 0
        x, y = ops.where(ops.arithmetic("ne", y, 0), x, 1), ops.convert(y, x.dtype)
    return _read("pow", equation, x, y)


def _read_convert(equation: Any, x: Node) -> Node:
    dtype = result_of(equation).dtype
    return ops.arithmetic("ne", x, 0) if dtype.kind == "b" and x.dtype != dtype else ops.convert(x, dtype)


def _convert(xp: Any, node: Node, x: Any) -> Any:
    x = x if node.dtype.kind in "cb" or x.dtype.kind != "c" else x.real
    if xp is not np or x.dtype.kind != "f" or node.dtype.kind not in "iu":
        return x.astype(node.dtype)
    limits = np.iinfo(node.dtype)  # XLA saturates, and takes NaN as 0
    inside = np.where(np.isnan(x), 0, x).astype(node.dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))


def _read_select(equation: Any, which: Node, result: Node, *others: Node) -> Node:
    for number, case in enumerate(others, 1):
        is_chosen = which if which.dtype.kind == "b" else ops.arithmetic("ge", which, number)
        result = ops.where(is_chosen, case, result)
    return result


def _select_rule(node: Node, g: Node, at: int) -> Node:
    zero = ops.full_like(g, 0)
    return ops.where(node.inputs[0], *((g, zero) if at == 1 else (zero, g)))


def _complex(xp: Any, node: Node, real: Any, imag: Any) -> Any:
    if xp is not np:
        return jax.lax.complex(*xp.broadcast_arrays(real, imag))
    result = np.empty(node.shape, node.dtype)
    result.real, result.imag = real, imag
    return result


def _sqrt(xp: Any, node: Node, x: Any) -> Any:
    """On the branch cut XLA ignores the sign of a zero imaginary part. Adding zero clears it."""
    return xp.sqrt(x + 0 if x.dtype.kind == "c" else x)


def _read_rsqrt(equation: Any, x: Node) -> Node:
    """Unlike `sqrt`, this heeds the sign of zero on the branch cut, as a power does."""
    return ops.arithmetic("pow", x, -0.5) if x.dtype.kind == "c" else 1 / _of("sqrt", x)


def _nonzero(x: Node) -> Node:
    return ops.where(ops.arithmetic("ne", x, 0), x, 1)


def _abs_rule(node: Node, g: Node, at: int) -> Node:
    (x,) = node.inputs
    if x.dtype.kind == "c":
        return g * (ops.conj(x) / _nonzero(node))
    return ops.where(ops.arithmetic("ge", x, 0), g, -g)


def _pow_rule(node: Node, g: Node, at: int) -> Node:
    x, y = node.inputs
    return g * (_of("log", _nonzero(x)) * node if at else y * _of("pow", x, y - 1))


def _extreme_rule(node: Node, g: Node, at: int) -> Node:
    """Half for a tie. It does not compare with the result, which XLA may compute twice with two roundings."""
    larger = at if node.op == "max" else 1 - at
    x, y = node.inputs[larger], node.inputs[1 - larger]
    return g * ((ops.convert(_of("gt", x, y), g.dtype) + ops.convert(_of("ge", x, y), g.dtype)) / 2)


def _div_rule(node: Node, g: Node, at: int) -> Node:
    """JAX squares the divisor, which overflows for the norm of a large network."""
    x, y = node.inputs
    return -(g * x) / y / y if at else g / y


def _converted_back(node: Node, g: Node, at: int) -> Node:
    return ops.convert(g, node.inputs[0].dtype)


def _round(x: Any, *, rounding_method: int) -> Any:
    is_tie = abs(x - np.trunc(x)) == 0.5
    goes_outward = is_tie & (rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO)
    return np.where(goes_outward, x + np.copysign(0.5, x), np.rint(x))


def _remainder(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _quotient(x: Any, y: Any) -> Any:
    """XLA rounds toward zero, and sets every bit where it divides by zero."""
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


_ROWS = [
    _row("add", "iufc", "add", lambda node, g, at: g, add_any=partial(_read, "add")),
    _row("sub", "iufc", "subtract", lambda node, g, at: -g if at else g),
    _row("neg", "iufc", "negative", lambda node, g, at: -g),
    _row(
        "mul",
        "iufc",
        "multiply",
        lambda node, g, at: g * node.inputs[1 - at],
        square=lambda equation, x: x * x,
        integer_pow=_read_integer_pow,
    ),
    _row("div", "fc", "divide", _div_rule),
    _row("pow", "fc", "power", _pow_rule, in_libm=True, pow=_read_pow),
    _row("sqrt", "fc", _sqrt, lambda node, g, at: g * (0.5 / node), rsqrt=_read_rsqrt),
    _row("abs", "ifc", "abs", _abs_rule),
    _row("sign", "iuf", "sign"),
    _row("max", "iuf", "maximum", _extreme_rule),
    _row("min", "iuf", "minimum", _extreme_rule),
    _row("log", "fc", "log", lambda node, g, at: g / node.inputs[0], in_libm=True),
    _row("log1p", "f", "log1p", lambda node, g, at: g / (node.inputs[0] + 1), in_libm=True),
    _function("exp", "fc", "exp", lambda x, y: y),
    _function("expm1", "f", "expm1", lambda x, y: y + 1),
    _function("sin", "fc", "sin", lambda x, y: _of("cos", x)),
    _function("cos", "fc", "cos", lambda x, y: -_of("sin", x)),
    _function("tan", "f", "tan", lambda x, y: y * y + 1),
    _function("sinh", "f", "sinh", lambda x, y: _of("cosh", x)),
    _function("cosh", "f", "cosh", lambda x, y: _of("sinh", x)),
    _function("tanh", "f", "tanh", lambda x, y: (1 + y) * (1 - y)),
    _function("asin", "f", "arcsin", lambda x, y: 1 / _of("sqrt", 1 - x * x)),
    _function("acos", "f", "arccos", lambda x, y: -1 / _of("sqrt", 1 - x * x)),
    _function("atan", "f", "arctan", lambda x, y: 1 / (1 + x * x)),
    _function("floor", "f", "floor", None),
    _function("ceil", "f", "ceil", None),
    _row("is_finite", "f", "isfinite"),
    _row("eq", "biufc", "equal"),
    _row("ne", "biufc", "not_equal"),
    _row("lt", "iuf", "less"),
    _row("le", "iuf", "less_equal"),
    _row("gt", "iuf", "greater"),
    _row("ge", "iuf", "greater_equal"),
    _row("and", "biu", "bitwise_and"),
    _row("or", "biu", "bitwise_or"),
    _row("xor", "biu", "bitwise_xor"),
    _row("not", "biu", "invert"),
    _row("select", "biu", "where", _select_rule, select_n=_read_select),
    _row("convert", "biufc", _convert, _converted_back, convert_element_type=_read_convert),
    _row("complex", "f", _complex, lambda node, g, at: -ops.imag(g) if at else ops.real(g)),
    _row("conj", "c", "conj", lambda node, g, at: ops.conj(g), conj=lambda _, x: ops.conj(x)),
]
#: These apply one formula to each element, and so share one kernel.
FORMULAS = frozenset(name for name, _ in _ROWS)

ROWS = {
    **dict(_ROWS),
    "real": Operation(
        reads={"real": lambda _, x: ops.real(x)},
        value=lambda xp, node, x: x.real,
        derivative=by_input(_converted_back),
        is_view=True,
    ),
    "imag": Operation(
        reads={"imag": lambda _, x: ops.imag(x)},
        value=lambda xp, node, x: x.imag,
        derivative=by_input(lambda node, g, at: ops.make_complex(ops.full_like(g, 0), -g)),
        is_view=True,
    ),
    **numpy_rows("f", round=_round, logistic=lambda x: 1 / (1 + np.exp(-x))),
    **numpy_rows("iuf", rem=_remainder, clamp=lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    **numpy_rows("iu", div=_quotient),
    **numpy_rows("f", atan2=lambda y, x: np.arctan2(y, x)),  # Releases of JAX differ in its slope.
}
