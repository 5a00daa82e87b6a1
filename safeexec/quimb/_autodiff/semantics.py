"""What each op computes, written once for NumPy, which folds constants, and for `jax.numpy`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safeexec.quimb._blas import one_blas_thread

#: Each elementwise op's name in NumPy. Operands broadcast, and have one dtype apart from a condition.
ELEMENTWISE = {
    **{name: name for name in ("abs", "add", "conj", "cos", "exp", "expm1", "log", "log1p", "sign", "sin")},
    "sqrt": "sqrt",
    "tanh": "tanh",
    "atan2": "arctan2",
    "pow": "power",
    "is_finite": "isfinite",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "max": "maximum",
    "min": "minimum",
    "select": "where",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "not": "invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_SMALL_PRODUCT = 4096


def slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop if each.stop >= 0 else None, each.step) for each in ranges)


def _contract(xp: Any, params: Any, shape: Any, dtype: Any, left: Any, right: Any) -> Any:
    left_labels, right_labels, out_labels, precision = params
    sizes = dict(zip((*left_labels, *right_labels), (*left.shape, *right.shape), strict=True))
    shared = [label for label in left_labels if label in right_labels]
    batch, summed = ([label for label in shared if (label in out_labels) == kept] for kept in (True, False))
    rows, columns = ([label for label in side if label not in shared] for side in (left_labels, right_labels))

    def matrices(array: Any, labels: Sequence[int], *groups: list[int]) -> Any:
        moved = array.transpose([labels.index(label) for group in groups for label in group])
        return moved.reshape([math.prod(sizes[label] for label in group) for group in groups])

    left, right = (
        matrices(left, left_labels, batch, rows, summed),
        matrices(right, right_labels, batch, summed, columns),
    )
    if xp is not np:
        product = xp.matmul(left, right, precision=precision)
    elif left.size * right.shape[2] <= _SMALL_PRODUCT:
        product = np.einsum("bik,bkj->bij", left, right)
    else:
        with one_blas_thread():
            product = left @ right
    made = [*batch, *rows, *columns]
    return product.reshape([sizes[label] for label in made]).transpose([made.index(x) for x in out_labels])


def _assemble(xp: Any, params: Any, shape: Any, dtype: Any, *pieces: Any) -> Any:
    total = xp.zeros(shape, dtype)
    for ranges, piece in zip(params[1], pieces, strict=True):
        if xp is np:
            total[slices(ranges)] += piece
        else:
            total = total.at[slices(ranges)].add(piece)
    return total


def _put(xp: Any, params: Any, shape: Any, dtype: Any, values: Any, indices: Any) -> Any:
    total = xp.zeros(math.prod(shape), dtype)
    if xp is not np:
        return total.at[indices].add(values).reshape(shape)
    np.add.at(total, indices, values)
    return total.reshape(shape)


def _complex(xp: Any, params: Any, shape: Any, dtype: Any, real: Any, imag: Any) -> Any:
    if xp is not np:
        import jax

        return jax.lax.complex(*xp.broadcast_arrays(real, imag))
    result = np.empty(shape, dtype)
    result.real, result.imag = real, imag
    return result


def _convert(xp: Any, params: Any, shape: Any, dtype: Any, x: Any) -> Any:
    return (x if dtype.kind in "cb" or x.dtype.kind != "c" else x.real).astype(dtype)


def _elementwise(name: str) -> Callable[..., Any]:
    return lambda xp, params, shape, dtype, *operands: getattr(xp, name)(*operands)


#: `(namespace, params, shape, dtype, *inputs) -> array`
MEANINGS: dict[str, Callable[..., Any]] = {
    **{op: _elementwise(name) for op, name in (ELEMENTWISE | {"real": "real", "imag": "imag"}).items()},
    "assemble": _assemble,
    "broadcast": lambda xp, params, shape, dtype, x: xp.broadcast_to(x, shape),
    "complex": _complex,
    "concatenate": lambda xp, axis, shape, dtype, *pieces: xp.concatenate(pieces, axis),
    "contract": _contract,
    "convert": _convert,
    "put": _put,
    "reduce_max": lambda xp, axes, shape, dtype, x: x.max(axes),
    "reduce_min": lambda xp, axes, shape, dtype, x: x.min(axes),
    "reshape": lambda xp, params, shape, dtype, x: x.reshape(shape),
    "slice": lambda xp, ranges, shape, dtype, x: x[slices(ranges)],
    "stop_gradient": lambda xp, params, shape, dtype, x: x,
    "sum": lambda xp, axes, shape, dtype, x: x.sum(axes, dtype),
    "take": lambda xp, params, shape, dtype, x, indices: x.reshape(-1)[indices],
    "transpose": lambda xp, order, shape, dtype, x: x.transpose(order),
}
FOLDED = frozenset(MEANINGS)


def fold(op: str, params: Any, inputs: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(MEANINGS[op](np, params, shape, dtype, *inputs), dtype)
