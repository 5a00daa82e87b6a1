"""SVD, QR and Hermitian eigendecomposition of matrices or stacks of them, and their cotangents.

The usual formulas divide by singular values, by their differences, and by the diagonal of R. Where one of
these vanishes, the true gradient is a limit 0/0 that the cotangents no longer determine, so dropping or
damping the term gives a finite but wrong gradient. Instead, such a point gives NaN, and the caller evaluates
again with `separate` set to 1. The decomposition then moves those values apart by about the square root of
the rounding error. That is the exact decomposition of a nearby matrix, at which the formulas hold.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.graph import Node

#: Numbers within this many rounding errors of zero are noise.
_NOISE = 8


def _epsilon(x: Node) -> float:
    return float(np.finfo(x.dtype).eps)


def _swapped(x: Node) -> Node:
    return ops.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _adjoint(x: Node) -> Node:
    return _swapped(ops.conj(x))


def _as_row(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _as_column(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


def _abs(x: Node) -> Node:
    return ops.elementwise("abs", x)


def _largest(x: Node, axis: int = -1) -> Node:
    return ops.reduce("reduce_max", x, [x.ndim + axis])


def _where(mask: Any, x: Node, otherwise: Node | float = 0) -> Node:
    return ops.where(x.graph.constant(mask, bool), x, otherwise)


def _diagonal_matrix(x: Node) -> Node:
    return _where(np.eye(x.shape[-1]), _as_row(x))


def _diagonal(x: Node) -> Node:
    return ops.sum(_where(np.eye(x.shape[-1]), x), [x.ndim - 2])


def _scale(magnitudes: Node) -> Node:
    """The largest along the last axis, which is kept, or 1 if all are zero."""
    largest = _as_column(_largest(magnitudes))
    return ops.where(ops.arithmetic("ne", largest, 0), largest, 1)


def _factorised(routine: str, x: Node, results: Sequence[Any]) -> list[Node]:
    """LAPACK's results for the iterative `routine`. As in JAX they are NaN if it fails."""
    x, batch = ops.stop_gradient(x), x.shape[:-2]
    is_finite = ops.arithmetic("eq", ops.sum(x - x, [x.ndim - 2, x.ndim - 1]), 0)
    harmless = ops.where(ops.reshape(is_finite, (*batch, 1, 1)), x, 0)  # LAPACK may never return otherwise
    *factors, status = ops.several("lapack", routine, [harmless], [*results, (batch, np.int32)])
    is_good = ops.elementwise("and", is_finite, ops.arithmetic("eq", status, 0))
    return [
        ops.where(ops.reshape(is_good, (*batch, *[1] * (f.ndim - len(batch)))), f, np.nan) for f in factors
    ]


def _differentiable(op: str, x: Node, results: Sequence[Node]) -> list[Node]:
    """`results`, marked as the decomposition of `x`."""
    inputs = [x, *map(ops.stop_gradient, results)]
    return ops.several(op, None, inputs, [(result.shape, result.dtype) for result in results])


def _separated(values: Node, separate: Node, direction: int, *, positive: bool) -> Node:
    """Sorted `values`, ascending if `direction` is 1, with each raised until it clears those below it."""
    epsilon, separate = _epsilon(values), ops.convert(separate, values.dtype)
    scale = _scale(_abs(values))
    if positive:  # A singular vector's cotangent scales with its value, so small values need less room.
        noise = scale * (separate * (_NOISE * epsilon))
        values = ops.elementwise("max", values, noise)
        spacing = ops.elementwise("max", values * (separate * epsilon**0.5), noise)
    else:
        spacing = scale * (separate * epsilon**0.5)
    ranks = direction * np.arange(values.shape[-1])
    steps = np.subtract.outer(ranks, ranks)
    needed = _as_row(values) + _as_row(spacing) * values.graph.constant(steps, values.dtype)
    return _largest(_where(steps >= 0, needed, -np.inf))


def _inverse_gaps(values: Node) -> Node:
    """1 / (values[j] - values[i]) off the diagonal, or NaN where rounding leaves too little of that gap."""
    gaps = _as_row(values) - _as_column(values)
    is_clear = ops.elementwise("gt", _abs(gaps), _as_row(_abs(values) * (_epsilon(values) ** 0.5 / 4)))
    return _where(1 - np.eye(values.shape[-1]), 1 / ops.where(is_clear, gaps, np.nan))


def svd(x: Node, separate: Node) -> list[Node]:
    """U, s and the adjoint of V, as narrow as they can be."""
    *batch, m, n = x.shape
    k = min(m, n)
    results = ((*batch, m, k), x.dtype), ((*batch, k), ops.real_dtype(x.dtype)), ((*batch, k, n), x.dtype)
    u, s, vh = _factorised("svd", x, results)
    return _differentiable("svd", x, [u, _separated(s, separate, -1, positive=True), vh])


def _svd_gradient(results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    u, s, vh = results
    if incoming.keys() == {1}:
        return (u * _as_row(incoming[1])) @ vh
    inner = [_diagonal_matrix(incoming[1])] if 1 in incoming else []
    weights = _inverse_gaps(s) / (_as_row(s) + _as_column(s))
    weights = _where(1 - np.eye(s.shape[-1]), weights)
    outer = []
    if 0 in incoming:
        overlap = _adjoint(u) @ incoming[0]
        inner.append(weights * (overlap - _adjoint(overlap)) * _as_row(s))
        if u.dtype.kind == "c":  # JAX gives the phase that U and V could share to U
            phases = ops.imag(_diagonal(overlap)) / s
            inner.append(_diagonal_matrix(ops.make_complex(ops.full_like(s, 0), phases)))
        if u.shape[-2] > u.shape[-1]:
            outer.append(((incoming[0] - u @ overlap) / _as_row(s)) @ vh)
    if 2 in incoming:
        overlap = incoming[2] @ _adjoint(vh)
        inner.append(weights * (_adjoint(overlap) - overlap) * _as_column(s))
        if vh.shape[-1] > vh.shape[-2]:
            outer.append(u @ ((incoming[2] - overlap @ vh) / _as_column(s)))
    return sum(outer, u @ sum(inner[1:], inner[0]) @ vh)


def eigh(x: Node, separate: Node, *, lower: bool = True) -> list[Node]:
    """The eigenvectors and the ascending eigenvalues, from one triangle of `x`."""
    results = (x.shape, x.dtype), (x.shape[:-1], ops.real_dtype(x.dtype))
    vectors, values = _factorised("eigh_lower" if lower else "eigh_upper", x, results)
    return _differentiable("eigh", x, [vectors, _separated(values, separate, 1, positive=False)])


def hermitian_part(x: Node) -> Node:
    """The value of (x + adjoint) / 2, with the derivative of `x`, as JAX's rule for `eigh` has it."""
    return x + ops.stop_gradient((_adjoint(x) - x) * 0.5)


def _eigh_gradient(results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    vectors, values = results
    inner = [_diagonal_matrix(incoming[1])] if 1 in incoming else []
    if 0 in incoming:
        inner.append(_inverse_gaps(values) * (_adjoint(vectors) @ incoming[0]))
    return vectors @ sum(inner[1:], inner[0]) @ _adjoint(vectors)


def _is_dependent(r: Node) -> tuple[Node, Node]:
    """Whether each column is a combination of those before it, to rounding; and the columns' sizes."""
    magnitudes = _abs(r)
    sizes = _largest(magnitudes, -2)
    return ops.elementwise("le", _diagonal(magnitudes), sizes * (_NOISE * _epsilon(sizes))), sizes


def qr(x: Node, separate: Node) -> list[Node]:
    """Q and a square R, for matrices that are no wider than tall."""
    *batch, _, n = x.shape
    results = (x.shape, x.dtype), ((*batch, n, n), x.dtype)
    q, r = ops.several("lapack", "qr", [ops.stop_gradient(x)], results)
    r = _where(np.tri(n).T, r)
    is_dependent, sizes = _is_dependent(r)
    sizes = ops.where(ops.arithmetic("ne", sizes, 0), sizes, _scale(sizes))
    lift = ops.where(is_dependent, sizes * (ops.convert(separate, sizes.dtype) * _epsilon(sizes) ** 0.5), 0)
    return _differentiable("qr", x, [q, r + _diagonal_matrix(lift)])


def _qr_gradient(results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    q, r = results
    overlaps = [_adjoint(q) @ incoming[0]] if 0 in incoming else []
    overlaps += [-(incoming[1] @ _adjoint(r))] if 1 in incoming else []
    n = r.shape[-1]
    upper = sum(overlaps[1:], overlaps[0]) * r.graph.constant(np.eye(n) / 2 - np.tri(n).T, r.dtype)
    gradient = q @ (upper + _adjoint(upper))
    gradient = gradient + incoming[0] if 0 in incoming else gradient
    (inverse,) = ops.several("lapack", "upper_inverse", [ops.stop_gradient(r)], [(r.shape, r.dtype)])
    is_clear = ops.elementwise("not", _is_dependent(ops.stop_gradient(r))[0])
    (inverse,) = _differentiable("upper_inverse", r, [ops.where(_as_row(is_clear), inverse, np.nan)])
    return gradient @ _adjoint(inverse)


def _upper_inverse_gradient(results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    adjoint = _adjoint(results[0])
    return _where(np.tri(adjoint.shape[-1]).T, -(adjoint @ incoming[0] @ adjoint))


#: These take and give gradients, which are the conjugates of JAX's cotangents.
GRADIENTS: dict[str, Callable[[Sequence[Node], Mapping[int, Node]], Node]] = {
    "eigh": _eigh_gradient,
    "qr": _qr_gradient,
    "svd": _svd_gradient,
    "upper_inverse": _upper_inverse_gradient,
}


def pull_back(node: Node, incoming: Mapping[int, Node]) -> Node:
    """The cotangent of the matrix that `node` decomposes."""
    results = ops.several(node.op, None, node.inputs, [(each.shape, each.dtype) for each in node.inputs[1:]])
    gradients = {at: ops.conj(cotangent) for at, cotangent in incoming.items()}
    return ops.conj(GRADIENTS[node.op](results, gradients))
