"""Linear solves, the factorisations that JAX builds them from, and the matrix exponential."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.scipy.linalg
import numpy as np
import scipy.linalg

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import ArrayType, Node
from safeexec.quimb._autodiff.table.jax_rules import as_list, numpy_rows
from safeexec.quimb._autodiff.table.row import Operation, by_input
from safeexec.quimb._blas import one_blas_thread

#: Within this norm, 16 terms give the exponential to rounding in 64 bits.
_TAYLOR_RADIUS = 0.65


def each_matrix(function: Callable[..., Any], types: Sequence[ArrayType], *stacks: Any) -> list[Any]:
    """`function` of each matrix in turn. As in JAX, the results are NaN where LAPACK fails."""
    results = [np.full(each.shape, np.nan, each.dtype) for each in types]
    with one_blas_thread():
        for at in np.ndindex(stacks[0].shape[:-2]):
            with contextlib.suppress(ValueError):  # which is also what SciPy raises for a NaN
                for result, array in zip(results, as_list(function(*(x[at] for x in stacks))), strict=True):
                    result[at] = array
    return results


def triangular_solve(a: Node, b: Node, *, lower: bool, unit_diagonal: bool = False) -> Node:
    """The x for which `a @ x` is `b`, from one triangle of `a`."""
    return a.graph.add("triangular_solve", (lower, unit_diagonal), (a, b), b.shape, b.dtype)


def _read_triangular_solve(equation: Any, a: Node, b: Node) -> Node:
    params = equation.params
    lower, is_left = params["lower"], params["left_side"]
    a = ops.conj(a) if params["conjugate_a"] else a
    if params["transpose_a"] == is_left:
        a, lower = ops.swapped(a), not lower
    x = triangular_solve(
        a, b if is_left else ops.swapped(b), lower=lower, unit_diagonal=params["unit_diagonal"]
    )
    return x if is_left else ops.swapped(x)


def _triangular_solve(xp: Any, node: Node, a: Any, b: Any) -> Any:
    lower, unit = node.params
    if xp is not np:
        return jax.lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)
    trsm = scipy.linalg.get_blas_funcs("trsm", dtype=a.dtype)
    types = [ArrayType(b.shape, b.dtype)]
    return each_matrix(lambda a, b: trsm(1, a, b, lower=lower, diag=unit), types, a, b)[0]


def _triangular_solve_rule(node: Node, g: Node, at: int) -> Node:
    (a, _), (lower, unit) = node.inputs, node.params
    by_b = triangular_solve(ops.swapped(a), g, lower=not lower, unit_diagonal=unit)
    if at:
        return by_b
    triangle = np.tri(a.shape[-1], k=-int(unit), dtype=bool)
    return ops.where(a.graph.constant(triangle if lower else triangle.T), -(by_b @ ops.swapped(node)), 0)


def _permutation(pivots: Any, *, permutation_size: int) -> Any:
    """The order of the rows after LAPACK's swaps."""
    result = np.empty((*pivots.shape[:-1], permutation_size), np.int32)
    for at in np.ndindex(pivots.shape[:-1]):
        order = list(range(permutation_size))
        for row, other in enumerate(pivots[at].tolist()):
            order[row], order[other] = order[other], order[row]
        result[at] = order
    return result


def _lu(x: Any) -> list[Any]:
    getrf = scipy.linalg.get_lapack_funcs("getrf", dtype=x.dtype)
    factors, pivots = np.empty_like(x), np.empty((*x.shape[:-2], min(x.shape[-2:])), np.int32)
    with one_blas_thread():
        for at in np.ndindex(x.shape[:-2]):
            factors[at], pivots[at], _ = getrf(x[at])
    return [factors, pivots, _permutation(pivots, permutation_size=x.shape[-2])]


def _cholesky(x: Any) -> Any:
    types = [ArrayType(x.shape, x.dtype)]
    return each_matrix(lambda matrix: scipy.linalg.cholesky(matrix, lower=True), types, np.tril(x))[0]


def _read_householder_product(equation: Any, a: Node, scales: Node) -> Node | None:
    """The product of the reflections is 1 - V T adjoint(V), with a triangular T. JAX has no derivative."""
    (*batch, m, n), k, graph = a.shape, scales.shape[-1], a.graph
    if not k:
        return None
    below = a[(*[slice(None)] * (a.ndim - 1), slice(k))]
    v = ops.where(graph.constant(np.tri(m, k, -1), bool), below, graph.constant(np.eye(m, k), a.dtype))
    scaled = ops.adjoint(v) * ops.reshape(scales, (*batch, k, 1))
    leading = scaled[(*[slice(None)] * (a.ndim - 1), slice(n))]
    return graph.constant(np.eye(m, n), a.dtype) - v @ triangular_solve(
        scaled @ v, leading, lower=False, unit_diagonal=True
    )


def expm(x: Node) -> Node:
    """By scaling and squaring. The node takes `x`, for its derivative, and then its own value."""
    graph, a, (*batch, n, _) = x.graph, ops.stop_gradient(x), x.shape
    norm = ops.reduce("reduce_max", ops.sum(ops.elementwise("abs", a), [x.ndim - 1]), [x.ndim - 2])
    halvings = ops.elementwise("log", norm / _TAYLOR_RADIUS) / math.log(2)
    halvings = ops.arithmetic("max", ops.elementwise("ceil", halvings), 0)
    a = a * ops.reshape(ops.elementwise("pow", ops.full_like(halvings, 0.5), halvings), (*batch, 1, 1))
    # Taylor's series, as a polynomial in the fourth power whose coefficients are made of the lower powers.
    square = a @ a
    powers = ops.stack([ops.broadcast(graph.constant(np.eye(n), x.dtype), x.shape), a, square, square @ a])
    weights = graph.constant([[1 / math.factorial(4 * i + j) for j in range(4)] for i in range(4)], x.dtype)
    blocks = ops.contract(weights, ["i", "j"], powers, ["j", *range(x.ndim)], ["i", *range(x.ndim)])
    fourth, series = square @ square, blocks[3]
    for at in (2, 1, 0):
        series = series @ fourth + blocks[at]
    value = graph.add("squarings", None, (series, halvings), x.shape, x.dtype)
    return graph.add("expm", None, (x, value), x.shape, x.dtype)


def _squarings(xp: Any, node: Node, x: Any, counts: Any) -> Any:
    """Each matrix, squared as often as its count says. A count that is not finite goes with a NaN matrix."""
    counts = xp.where(xp.isfinite(counts), counts, 0).astype("int32")[..., None, None]

    def step(at: Any, x: Any) -> Any:
        square = x @ x if xp is np else xp.matmul(x, x, precision="highest")
        return xp.where(at < counts, square, x)

    if xp is not np:
        return jax.lax.fori_loop(0, counts.max(), step, x)
    with one_blas_thread():
        return functools.reduce(lambda x, at: step(at, x), range(counts.max()), x)


def _read_jit(equation: Any, *inputs: Node) -> Node | None:
    """JAX has no primitive for `expm`. A call is recognised by the jaxpr that JAX caches for it."""
    if equation.params["name"] != "expm" or len(inputs) != 1:
        return None
    (x,), aval = inputs, equation.invars[0].aval
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return None
    own = jax.scipy.linalg.expm.trace(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=aval.weak_type))
    return expm(x) if own.jaxpr is equation.params["jaxpr"] else None


def _expm_rule(node: Node, g: Node, at: int) -> Node:
    """The exponential of [[A, E], [0, A]] has the derivative at A toward E in its upper right block."""
    a, n, batch = ops.swapped(node.inputs[0]), node.shape[-1], tuple(map(range, node.shape[:-2]))
    # E is scaled, so that its size does not change how often the result is squared.
    size = ops.reduce("reduce_max", ops.elementwise("abs", ops.stop_gradient(g)), [g.ndim - 2, g.ndim - 1])
    size = ops.reshape(ops.where(ops.arithmetic("ne", size, 0), size * n, 1), (*size.shape, 1, 1))
    first, second = range(n), range(n, 2 * n)
    blocks = [((*batch, first, first), a), ((*batch, second, second), a), ((*batch, first, second), g / size)]
    return ops.sliced(expm(ops.assemble((*node.shape[:-2], 2 * n, 2 * n), blocks)), blocks[2][0]) * size


ROWS = {
    "triangular_solve": Operation(
        reads={"triangular_solve": _read_triangular_solve, "householder_product": _read_householder_product},
        kinds="fc",
        value=_triangular_solve,
        derivative=by_input(_triangular_solve_rule),
    ),
    "expm": Operation(
        reads={"jit": _read_jit},
        kinds="fc",
        value=lambda xp, node, x, value: value,
        derivative=by_input(_expm_rule),
        is_view=True,
    ),
    "squarings": Operation(value=_squarings, derivative=None),
    **numpy_rows("fc", lu=_lu, cholesky=_cholesky),
    **numpy_rows("i", lu_pivots_to_permutation=_permutation),
}
