"""Losses made of random operations, and a check of TNOptimizer against plain JAX.

To check many: `python tests/support/random_losses.py FIRST_SEED COUNT`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from seeds import check_many, pick

from safeexec.quimb import TNOptimizer

SHAPES = [(), (3,), (3, 1), (2, 3), (3, 3), (2, 3, 3)]
DTYPES = ["float32", "float64", "complex64", "complex128"]
#: Added before a decomposition, so that the matrix is far from singular or degenerate.
SPREAD = np.diag([9.0, 6.0, 3.0]).astype("float32") + np.float32(0.3)
UNEQUAL = np.sqrt(np.arange(2, 11, dtype="float32")).reshape(3, 3) / 7


def shaped(x, *shape):
    return jnp.resize(x, shape)


def square(x):
    return shaped(x, 3, 3)


def bounded(x):
    return x / (1 + abs(x) ** 2) ** 0.5


def positive(x):
    return 1.5 + bounded(x)


def regular(x, rows=3, columns=3):
    return bounded(shaped(x, rows, columns)) / 2 + np.pad(SPREAD, (0, 1))[:rows, :columns]


def broadcasting(function):
    def operation(a, b):
        fits = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))
        return function(a, b if fits else shaped(b, *a.shape))

    return operation


@jax.custom_vjp
def with_own_backward(x):
    return jnp.sin(x)


with_own_backward.defvjp(lambda x: (2 * jnp.sin(x), x), lambda x, cotangent: (cotangent * x,))


@jax.custom_jvp
def with_own_tangent(x):
    return x * x


with_own_tangent.defjvp(lambda xs, dxs: (xs[0] * xs[0] + 1, 3 * dxs[0] * jnp.cos(xs[0])))


@jax.custom_vjp
def with_clipped_gradient(x):
    return x


with_clipped_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(4 * cotangent) / 4,))
#: Under `jit` all its uses have one trace, and so look alike.
clip_gradient = jax.jit(with_clipped_gradient)


@jax.custom_jvp
def with_root(x):
    return x, jnp.sqrt(x)


with_root.defjvp(lambda xs, dxs: jax.jvp(with_root.fun, xs, dxs))


def clipping(carry, x):
    return clip_gradient(carry * x), None


def crowded(x):
    """A Hermitian matrix whose eigenvalues agree to nine digits."""
    x = regular(x.astype(jnp.promote_types(x.dtype, "float64")))
    return (x + x.conj().T) / 6 + 1e9 * np.eye(3)


def lowest_projector(vectors):
    return jnp.outer(vectors[:, 0], vectors[:, 0].conj())


def gram(x):
    return regular(x) @ regular(x).conj().T / 9


def triangular_solves(a, b):
    matrix, x = jnp.stack([regular(a) / 4, square(b)])
    for left, lower, transpose in [(1, 1, 0), (1, 0, 1), (0, 1, 1), (0, 0, 0)]:
        options = {"left_side": left, "lower": lower, "transpose_a": transpose}
        options |= {"conjugate_a": left != lower, "unit_diagonal": lower}
        x = lax.linalg.triangular_solve(matrix, x, **{name: bool(value) for name, value in options.items()})
    return x


def moving_window(a, b):
    start = jnp.argmax(regular(b).real[2])
    window = lax.dynamic_slice_in_dim(square(a), start, 2)
    return lax.dynamic_update_slice_in_dim(square(a), 2 * window, start - 2, 0).at[start, 0].add(a.sum())


def truncated(a, rows, columns):
    u, s, vh = jnp.linalg.svd(regular(a, rows, columns), full_matrices=False)
    return (u[:, :2] * s[:2] ** 0.5) @ vh[:2]


def wide_qr(a, b):
    """The last row's sign depends on whether an imaginary part is exactly 0, and so on rounding."""
    r = jnp.linalg.qr(regular(a, 3, 4))[1]
    return r[:, 1:] * jnp.sign(r.diagonal().real)[:, None] / 9


def eigenprojector(a, b):
    values, vectors = jnp.linalg.eigh(regular(a), UPLO="U", symmetrize_input=b.ndim % 2 == 0)
    return (vectors[:, :2] * values[1:]) @ vectors[:, :2].conj().T


def scanned(carry, x):
    return bounded(carry * x + 1), carry


def first(a, b):
    return a


def product(a, b):
    return a * b


def added(index, x):
    return x + jnp.cos(x.real) * index / 3


#: What the engine runs by itself, and then what it leaves to XLA.
NATIVE = {
    "add": broadcasting(jnp.add),
    "sub": broadcasting(jnp.subtract),
    "mul": broadcasting(jnp.multiply),
    "div": broadcasting(lambda a, b: a / positive(b)),
    "pow": broadcasting(lambda a, b: positive(a) ** bounded(b)),
    "max": broadcasting(lambda a, b: jnp.maximum(a.real, b.real)),
    "min tied": lambda a, b: jnp.minimum(a.real, a.real),
    "atan2": broadcasting(lambda a, b: jnp.arctan2(a.real, positive(b.real))),
    "where": broadcasting(lambda a, b: jnp.where((a.real > 0.1) & ~(b.real >= 0.7) | (a == 5), a, b)),
    "complex": broadcasting(lambda a, b: a.real + 1j * b.imag),
    "clip": lambda a, b: jnp.clip(a.real, -0.3, 0.4),
    "mask": lambda a, b: a * (a.real < 0.2) * jnp.isfinite(a.real),
    "sign": lambda a, b: jnp.sign(a.real - 0.05) * a,
    "neg": lambda a, b: -a,
    "conj": lambda a, b: a.conj(),
    "abs": lambda a, b: abs(a + 0.01),
    "abs at zero": lambda a, b: abs(a - lax.stop_gradient(a)),
    "exp": lambda a, b: jnp.exp(bounded(a)),
    "log": lambda a, b: jnp.log(positive(a)),
    "roots": lambda a, b: jnp.sqrt(positive(a)) + lax.rsqrt(positive(a)) + positive(a) ** 0.5,
    "trigonometry": lambda a, b: jnp.sin(bounded(a)) * jnp.cos(bounded(a)),
    "near one": lambda a, b: jnp.log1p(positive(a.real)) * jnp.expm1(jnp.tanh(a.real)),
    "powers": lambda a, b: bounded(a) ** 3 + positive(a) ** -2 + a**0 + jnp.square(bounded(a)),
    "narrow": lambda a, b: a.astype("complex64" if jnp.iscomplexobj(a) else "float32"),
    "widen": lambda a, b: a.astype("complex128"),
    "stop": broadcasting(lambda a, b: lax.stop_gradient(a) * b),
    "transpose": lambda a, b: a.T,
    "flatten": lambda a, b: shaped(a, 2, 3).T.reshape(2, 3),
    "reshape in order": lambda a, b: lax.reshape(square(a), (9,), (1, 0))[2:5],
    "slice": lambda a, b: square(a).T.reshape(9)[1:8:3],
    "reverse": lambda a, b: square(a)[::-1, ::-2].T,
    "empty": lambda a, b: a + square(b)[:0].sum() + (square(b)[:, :0] @ square(a)[:0]).sum(),
    "index": lambda a, b: square(a)[np.array([2, 0, 2]), np.array([1, 1, 1])],
    "rows": lambda a, b: shaped(a, 2, 3, 3)[:, np.array([[1, 0], [2, 1]]), 1:].sum(1)[0, 0, 0],
    "window": lambda a, b: lax.dynamic_slice(square(a), (5, 0), (2, 3)),
    "diagonal": lambda a, b: jnp.diagonal(square(a)) + jnp.trace(square(b)),
    "diagonal matrix": lambda a, b: jnp.diag(shaped(a, 3)) + jnp.tril(square(b)),
    "pad": lambda a, b: lax.pad(shaped(a, 2), np.zeros((), a.dtype), [(0, 0, 1)]),
    "concatenate": lambda a, b: jnp.concatenate([square(a)[:1], square(b).T[1:]]),
    "stack": lambda a, b: jnp.stack([shaped(a, 3), shaped(b, 3), np.ones(3, "float32")], 1),
    "split": lambda a, b: jnp.split(square(a), [1], 1)[0] * jnp.unstack(square(b))[2],
    "roll": lambda a, b: jnp.roll(square(a), 1, 0),
    "sum": lambda a, b: shaped(a, 2, 3, 3).sum((0, 2)) + b.mean(),
    # Values that are equal only up to rounding make a kink, where either slope is right.
    "largest": lambda a, b: (square(a).real + UNEQUAL).max(0) + (square(b).real + UNEQUAL).min(),
    "largest tied": lambda a, b: jnp.stack([a.real, a.real - 1, a.real]).max(0),
    "norm": lambda a, b: a / jnp.linalg.norm(positive(b)),
    "matmul": lambda a, b: square(a) @ square(b).T,
    "mixed matmul": lambda a, b: square(a).real @ shaped(b, 3),
    "outer": lambda a, b: jnp.outer(shaped(a, 2), shaped(b, 3)),
    "batched": lambda a, b: jnp.einsum("bij,jbk->bki", shaped(a, 2, 3, 3), shaped(b, 3, 2, 3)),
    "vdot": lambda a, b: jnp.vdot(square(a), square(b)),
    "singular values": lambda a, b: jnp.linalg.svd(jnp.stack([regular(a), regular(b)]), compute_uv=False),
    "truncation": lambda a, b: truncated(a, 3, 3),
    "tall truncation": lambda a, b: truncated(a, 4, 3)[1:],
    "wide truncation": lambda a, b: truncated(a, 3, 4)[:, 1:],
    "singular vectors": lambda a, b: jnp.linalg.svd(regular(a))[0] + jnp.linalg.svd(regular(a))[2],
    "qr": lambda a, b: (lambda q, r: q[1:] + r / 9)(*jnp.linalg.qr(regular(a, 4, 3))),
    "eigh": eigenprojector,
    "inner jit": jax.jit(lambda a, b: a * b.sum()),
    "inner grad": lambda a, b: jax.grad(lambda x: (jnp.sin(x) * b.real.sum()).sum())(a.real),
    "inner vmap": lambda a, b: jax.vmap(jnp.vdot)(square(a), square(b)),
    "constant cond": lambda a, b: lax.cond(
        np.float32(1) > jnp.zeros(()), product, first, square(a) + 0 * b.sum(), square(b) + 0 * a.sum()
    ),
    "custom vjp": lambda a, b: with_own_backward(bounded(a)),
    "custom jvp": lambda a, b: with_own_tangent(bounded(a)),
    "relu": lambda a, b: jax.nn.relu(a.real - 0.05) + jax.nn.softplus(a.real),
    "cumsum": lambda a, b: jnp.cumsum(square(a), 1),
    "product": lambda a, b: jnp.prod(square(bounded(a)), 0),
    "sort": lambda a, b: jnp.sort(regular(a).real.diagonal()),
    "argmax": lambda a, b: square(a)[jnp.argmax(regular(b).real[1])],
    "scatter": lambda a, b: square(a).at[np.array([0, 0, 2])].add(square(b).real.astype(a.dtype)),
    "out of range": lambda a, b: square(a).at[np.array([1, 7])].get(mode="fill", fill_value=2),
    "integers": lambda a, b: a * ((bounded(a.real) * 2.9 + 0.123).astype("int32") % 2),
    "solve": lambda a, b: jnp.linalg.solve(regular(a), square(b)),
    "clipped gradient": lambda a, b: 3 * clip_gradient(a.real) + clip_gradient(a.real) ** 2,
    "gradient clipped once": lambda a, b: (lambda x: x * b.real.sum() + 2 * x)(clip_gradient(a.real)),
    "unused result": lambda a, b: with_root(a.real - lax.stop_gradient(a.real))[0],
    "steps": lambda a, b: a + jnp.ceil(jnp.sqrt(abs(a - lax.stop_gradient(a)))),
    "close eigenvalues": lambda a, b: lowest_projector(jnp.linalg.eigh(crowded(a))[1]),
    "close singular values": lambda a, b: lowest_projector(jnp.linalg.svd(crowded(a))[0]),
    "wide qr": wide_qr,
    "inverse": lambda a, b: jnp.linalg.inv(jnp.stack([regular(a), regular(b)[::-1]])),
    "determinant": lambda a, b: jnp.linalg.det(regular(a, 4, 4)[::-1] / 3 + np.eye(4, dtype="float32")),
    "cholesky": lambda a, b: jnp.linalg.cholesky(regular(a)),
    "positive solve": lambda a, b: jax.scipy.linalg.solve(gram(a), square(b), assume_a="pos"),
    "triangular solves": triangular_solves,
    "exponential": lambda a, b: jax.scipy.linalg.expm(bounded(shaped(a, 2, 3, 3))),
    "large exponential": lambda a, b: jax.scipy.linalg.expm(2 * (lambda x: x - x.conj().T)(regular(a))),
    "exponential of zero": lambda a, b: jax.scipy.linalg.expm(square(a - lax.stop_gradient(a))),
    "set": lambda a, b: square(a).at[1:, np.array([2, 0])].set(shaped(b, 2, 2).real.astype(a.dtype)),
    "moving window": moving_window,
    "along an axis": lambda a, b: jnp.take_along_axis(square(a), jnp.argsort(regular(b).real, 1)[:, 2:], 1),
    "pad and cut": lambda a, b: lax.pad(square(a), a.sum(), [(-1, 1, 0), (1, -3, 1)]),
    "more trigonometry": lambda a, b: jnp.tan(jnp.arctan(a.real) / 2) + jnp.arcsin(bounded(a.real) / 2),
}
FOREIGN = {
    "clipped in a scan": lambda a, b: lax.scan(clipping, shaped(a, 3).real, square(a).real)[0],
    "exponentials along an axis": lambda a, b: jax.vmap(jax.scipy.linalg.expm, 1)(
        bounded(shaped(a, 3, 3, 3))
    ),
    "cond": lambda a, b: lax.cond(b.real.sum() > 0.1, product, first, square(a), square(a).T),
    "scan": lambda a, b: lax.scan(scanned, shaped(a, 3), square(a))[1],
    "fori": lambda a, b: lax.fori_loop(0, 3, added, a),
    "while": lambda a, b: (
        a / lax.while_loop(lambda x: x < 4, lambda x: 2 * x, lax.stop_gradient(positive(b.real.sum())))
    ),
    "checkpoint": lambda a, b: jax.checkpoint(product)(square(a), square(b)),
    "special": lambda a, b: jax.scipy.special.erf(a.real) + jnp.tan(bounded(a)),
    "random": lambda a, b: a + jax.random.normal(jax.random.key(3, impl="rbg"), a.shape, "float32"),
    "unsorted broadcast": lambda a, b: lax.broadcast_in_dim(square(a), (2, 3, 3), (2, 1)),
}
OPERATIONS = NATIVE | FOREIGN


def draw(seed):
    """The shape and dtype of each variable, and each operation with how far back its two operands lie."""
    rng = np.random.default_rng(seed)
    variables = [(pick(rng, SHAPES), pick(rng, DTYPES)) for _ in range(rng.integers(1, 4))]
    names = sorted(pick(rng, [NATIVE, NATIVE, NATIVE, OPERATIONS]))
    steps = [(pick(rng, names), pick(rng, [1, 2]), pick(rng, range(1, 6))) for _ in range(rng.integers(2, 7))]
    return variables, steps


def random_array(shape, dtype, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape)) / 2
    return np.asarray(real + 1j * imag if "complex" in dtype else real, dtype)


def loss_of(steps):
    def loss(arrays):
        values = [jnp.asarray(array) for array in arrays]
        for name, i, j in steps:
            values.append(OPERATIONS[name](values[-i % len(values)], values[-j % len(values)]))
        # Each element has a weight of its own, so one that ends up in the wrong place shows.
        weights = (random_array(value.shape, "complex64", 9) for value in values)
        return sum((value * weight).real.sum() for value, weight in zip(values, weights, strict=True))

    return loss


def check_recipe(variables, steps, **options):
    arrays = [random_array(*variable, seed) for seed, variable in enumerate(variables)]
    dtypes = {dtype for _, dtype in variables}
    is_double = dtypes <= {"float64", "complex128"} and all(name != "narrow" for name, _, _ in steps)
    # Close values magnify rounding, in JAX too.
    tolerance = 1e-3 if not is_double else 1e-5 if any("close" in name for name, _, _ in steps) else 1e-9
    with jax.enable_x64(True):
        assert_same_as_jax(loss_of(steps), arrays, tolerance=tolerance, **options)


def assert_same_as_jax(loss, arrays, *, tolerance=1e-9, hessp=False, transform=jax.jit):
    optimizer = TNOptimizer(arrays, loss, progbar=False, cache=False)
    vectorizer = optimizer.vectorizer
    point = vectorizer.vector.copy()

    def assert_close(actual, cotangents):
        expected = vectorizer.pack([np.conj(array) for array in cotangents], "expected")
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, abs(expected).max()))

    value, gradient = optimizer.vectorized_value_and_grad(point)
    expected, cotangents = transform(jax.value_and_grad(loss))(arrays)
    np.testing.assert_allclose(value, expected, rtol=10 * tolerance, atol=10 * tolerance)
    assert_close(gradient, cotangents)
    if hessp:
        direction = np.random.default_rng(1).normal(size=point.size)
        product = transform(lambda x, dx: jax.jvp(jax.grad(loss), (x,), (dx,))[1])(
            arrays, vectorizer.unpack(direction)
        )
        assert_close(optimizer.vectorized_hessp(point, direction), product)


def check(seed):
    # JAX is quicker without a jit here, since the operations recur and the losses do not.
    check_recipe(*draw(seed), transform=lambda function: function)


if __name__ == "__main__":
    # XLA's time on the oracle is most of the cost.
    jax.config.update("jax_disable_most_optimizations", True)
    check_many(check)
