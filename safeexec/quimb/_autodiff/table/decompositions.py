"""SVD, QR and Hermitian eigendecomposition of matrices or stacks of them.

Their derivatives divide by singular values, by differences between values, and by the diagonal of R. Where
one of these vanishes, the true gradient is a limit 0/0 that the cotangents no longer determine, so dropping
or damping the term gives a finite but wrong gradient. Instead, such a point gives NaN, and the caller
tries again with `Graph(separates=True)`, in which the decomposition moves those values a little apart.
That is the exact decomposition of a nearby matrix, at which the formulas hold.

Everywhere else the formulas are JAX's. A node's params start with whether it separates.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import scipy.linalg

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import ArrayType, Node, adjoint
from safeexec.quimb._autodiff.table.row import Derivative, Operation
from safeexec.quimb._autodiff.table.solvers import each_matrix, triangular_solve

#: Numbers within this many rounding errors of zero are noise.
_NOISE = 8
#: Values that should be equal differ by up to this many rounding errors of the spectrum's width.
_DRIFT = 256


def _epsilon(x: Any) -> float:
    return float(np.finfo(x.dtype).eps)


def _as_row(x: Node) -> Node:
    return ops.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _as_column(x: Node) -> Node:
    return ops.reshape(x, (*x.shape, 1))


def _abs(x: Node) -> Node:
    return ops.elementwise("abs", x)


def _column_sizes(x: Node) -> Node:
    return ops.reduce("reduce_max", _abs(x), [x.ndim - 2])


def _where(mask: Any, x: Node, otherwise: Node | float = 0) -> Node:
    return ops.where(x.graph.constant(mask, bool), x, otherwise)


def _off_diagonal(x: Node) -> Node:
    return _where(1 - np.eye(x.shape[-1]), x)


def _diagonal_matrix(x: Node) -> Node:
    return _where(np.eye(x.shape[-1]), _as_row(x))


def _diagonal(x: Node) -> Node:
    *batch, n, _ = x.shape
    return ops.reshape(x, (*batch, n * n))[(*[slice(None)] * len(batch), slice(None, None, n + 1))]


def _total(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], terms[0])


def _rounding(first: Any, last: Any, largest: Any) -> Any:
    """How far apart rounding may put equal values, in a sorted spectrum from `first` to `last`."""
    return (largest * (2 * _NOISE) + (last - first) * _DRIFT) * _epsilon(largest)


def _separated(xp: Any, values: Any, *, are_singular: bool) -> Any:
    """Ascending `values`, with those that are equal to rounding moved apart.

    They move by the geometric mean of the rounding error and the distance to the next value, which balances
    the error of dividing by a small gap against that of changing the matrix.
    """
    epsilon, largest = _epsilon(values), abs(values).max(-1, keepdims=True)
    largest = xp.where(largest != 0, largest, 1)
    near, room = _rounding(values[..., :1], values[..., -1:], largest), largest
    if are_singular:
        room = values = xp.maximum(values, largest * (_NOISE * epsilon))
        near = xp.minimum(near, values * epsilon**0.5)
    gaps = abs(values[..., :, None] - values[..., None, :])
    is_near = gaps <= near[..., None]
    room = xp.where(is_near, room[..., None], xp.minimum(gaps, room[..., None])).min(-1)
    ranks = xp.tril(is_near, -1).sum(-1).astype(values.dtype)
    return values + ranks * xp.sqrt(largest * epsilon) * xp.sqrt(room)


def _inverse_gaps(node: Node, values: Node, numerators: Node, sizes: Node) -> Node:
    """1 / (values[j] - values[i]), or NaN where both that gap and its numerator are lost in rounding.

    The numerators are differences of numbers as large as `sizes`, which has an entry for each column. The
    diagonal of the result is 1.
    """
    gaps = _as_row(values) - _as_column(values)
    if node.params[0]:
        return 1 / _off_diagonal_or_one(gaps)
    first, last = (values[(*[slice(None)] * (values.ndim - 1), end)] for end in (slice(1), slice(-1, None)))
    root = _epsilon(values) ** 0.5
    if node.op == "svd":  # small singular values have small cotangents, so their gaps count as they are
        near = ops.elementwise("min", _rounding(last, first, first), values * root)
    else:
        near = _rounding(first, last, ops.elementwise("max", -first, last))
    is_near = ops.elementwise("le", _abs(gaps), _as_row(near))
    cancels = ops.elementwise("lt", _abs(numerators), _as_row(sizes * root))
    is_lost = ops.elementwise("and", is_near, cancels)
    return 1 / _off_diagonal_or_one(ops.where(is_lost, ops.full_like(gaps, np.nan), gaps))


def _off_diagonal_or_one(x: Node) -> Node:
    return _where(1 - np.eye(x.shape[-1]), x, 1)


def _read_svd(equation: Any, x: Node) -> list[Node] | None:
    params, (*batch, m, n) = equation.params, x.shape
    k, is_full = min(m, n), params["compute_uv"] and params["full_matrices"] and m != n
    if is_full or params["subset_by_index"] not in (None, (0, k)) or params.get("algorithm") or not x.size:
        return None
    shapes, real = ((*batch, m, k), (*batch, k), (*batch, k, n)), ops.real_dtype(x.dtype)
    results = list(map(ArrayType, shapes, (x.dtype, real, x.dtype)))
    u, s, vh = x.graph.add_several("svd", (x.graph.separates,), [x], results)
    return [s, u, vh] if params["compute_uv"] else [s]


def _svd(xp: Any, node: Node, x: Any) -> Sequence[Any]:
    if xp is np:
        u, s, vh = each_matrix(partial(scipy.linalg.svd, full_matrices=False), node.results, x)
    else:
        u, s, vh = jax.lax.linalg.svd(x, full_matrices=False)
    return u, _separated(xp, s[..., ::-1], are_singular=True)[..., ::-1] if node.params[0] else s, vh


def _svd_gradient(node: Node, results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    u, s, vh = results
    if incoming.keys() == {1}:
        return (u * _as_row(incoming[1])) @ vh
    inner = [_diagonal_matrix(incoming[1])] if 1 in incoming else []
    numerators, sizes, outer = [], [], []
    if 0 in incoming:
        overlap = adjoint(u) @ incoming[0]
        numerators.append((overlap - adjoint(overlap)) * _as_row(s))
        sizes.append(_column_sizes(overlap))
        if u.dtype.kind == "c":  # JAX gives the phase that U and V could share to U
            phases = ops.imag(_diagonal(overlap)) / s
            inner.append(_diagonal_matrix(ops.make_complex(ops.full_like(s, 0), phases)))
        if u.shape[-2] > u.shape[-1]:
            outer.append(((incoming[0] - u @ overlap) / _as_row(s)) @ vh)
    if 2 in incoming:
        overlap = incoming[2] @ adjoint(vh)
        numerators.append((adjoint(overlap) - overlap) * _as_column(s))
        sizes.append(_column_sizes(ops.swapped(overlap)))
        if vh.shape[-1] > vh.shape[-2]:
            outer.append(u @ ((incoming[2] - overlap @ vh) / _as_column(s)))
    numerator, sums = _total(numerators), _off_diagonal_or_one(_as_row(s) + _as_column(s))
    inner.append(_off_diagonal(_inverse_gaps(node, s, numerator, _total(sizes) * s) / sums) * numerator)
    return sum(outer, u @ _total(inner) @ vh)


def _read_eigh(equation: Any, x: Node) -> list[Node] | None:
    params = equation.params
    if params["subset_by_index"] not in (None, (0, x.shape[-1])) or params.get("algorithm") or not x.size:
        return None
    if x.graph.is_moving(x):  # JAX's rule decomposes the Hermitian part, but differentiates by x itself
        x = x + ops.stop_gradient((adjoint(x) - x) * 0.5)
    results = x.type, ArrayType(x.shape[:-1], ops.real_dtype(x.dtype))
    return x.graph.add_several("eigh", (x.graph.separates, params["lower"]), [x], results)


def _eigh(xp: Any, node: Node, x: Any) -> Sequence[Any]:
    separates, lower = node.params
    if xp is np:
        x = np.tril(x) if lower else np.triu(x)
        solve = partial(scipy.linalg.eigh, lower=lower, driver="evd")
        values, vectors = each_matrix(solve, node.results[::-1], x)
    else:
        vectors, values = jax.lax.linalg.eigh(x, lower=lower, symmetrize_input=False)
    return vectors, _separated(xp, values, are_singular=False) if separates else values


def _eigh_gradient(node: Node, results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    vectors, values = results
    inner = [_diagonal_matrix(incoming[1])] if 1 in incoming else []
    if 0 in incoming:
        overlap = adjoint(vectors) @ incoming[0]
        weights = _inverse_gaps(node, values, overlap - adjoint(overlap), _column_sizes(overlap))
        inner.append(_off_diagonal(weights) * overlap)
    return vectors @ _total(inner) @ adjoint(vectors)


def _read_qr(equation: Any, x: Node) -> list[Node] | None:
    *batch, m, n = x.shape
    if equation.params["pivoting"] or (equation.params["full_matrices"] and m > n) or not x.size:
        return None
    k, rows = min(m, n), [slice(None)] * (x.ndim - 1)
    tall = x[(*rows, slice(k))]
    results = tall.type, ArrayType((*batch, k, k), x.dtype)
    q, r = x.graph.add_several("qr", (x.graph.separates,), [tall], results)
    return [q, r if k == n else ops.concatenate([r, adjoint(q) @ x[(*rows, slice(k, n))]], x.ndim - 1)]


def _qr(xp: Any, node: Node, x: Any) -> Sequence[Any]:
    """For matrices that are no wider than tall. Separating lifts the diagonal of R where it vanishes."""
    if xp is np:
        q, r = each_matrix(partial(scipy.linalg.qr, mode="economic"), node.results, x)
    else:
        q, r = jax.lax.linalg.qr(x, full_matrices=False)
    if not node.params[0]:
        return q, r
    sizes, epsilon = abs(r).max(-2), _epsilon(r)
    is_dependent = abs(r.diagonal(0, -2, -1)) <= sizes * (_NOISE * epsilon)
    largest = sizes.max(-1, keepdims=True)
    sizes = xp.where(sizes != 0, sizes, xp.where(largest != 0, largest, 1))
    lifts = xp.where(is_dependent, sizes * epsilon**0.5, 0)
    return q, r + xp.eye(r.shape[-1], dtype=r.dtype) * lifts[..., None, :]


def _qr_gradient(node: Node, results: Sequence[Node], incoming: Mapping[int, Node]) -> Node:
    q, r = results
    overlaps = [adjoint(q) @ incoming[0]] if 0 in incoming else []
    overlaps += [-(incoming[1] @ adjoint(r))] if 1 in incoming else []
    n = r.shape[-1]
    upper = _total(overlaps) * r.graph.constant(np.eye(n) / 2 - np.tri(n).T, r.dtype)
    gradient = q @ (upper + adjoint(upper))
    gradient = gradient + incoming[0] if 0 in incoming else gradient
    is_clear = ops.elementwise("gt", _abs(_diagonal(r)), _column_sizes(r) * (_NOISE * _epsilon(r)))
    return adjoint(triangular_solve(ops.where(_as_row(is_clear), r, np.nan), adjoint(gradient), lower=False))


def _from_gradient(gradient: Callable[[Node, Sequence[Node], Mapping[int, Node]], Node]) -> Derivative:
    """`gradient` takes and gives gradients, which are the conjugates of JAX's cotangents."""

    def derivative(node: Node, g: Mapping[int, Node], chosen: Sequence[int]) -> list[Node]:
        results = node.graph.add_several(node.op, node.params, node.inputs, node.results)
        return [ops.conj(gradient(node, results, {at: ops.conj(each) for at, each in g.items()}))]

    return derivative


ROWS = {
    name: Operation(reads={name: reading}, kinds="fc", value=value, derivative=_from_gradient(gradient))
    for name, reading, value, gradient in [
        ("svd", _read_svd, _svd, _svd_gradient),
        ("eigh", _read_eigh, _eigh, _eigh_gradient),
        ("qr", _read_qr, _qr, _qr_gradient),
    ]
}
