"""Gradients through decompositions are right where JAX's are NaN. The oracle is finite differences."""

import counting
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb.tensor as qtn
from random_losses import random_array

from safeexec.quimb import TNOptimizer

pytestmark = pytest.mark.filterwarnings("error::safeexec._errors.SafeExecWarning")


def weighted(array):
    return jnp.sin((array * random_array(array.shape, "complex64", 5)).real).sum()


def truncation(keep, **options):
    def loss(arrays):
        left, right = qtn.Tensor(arrays[0], "ab").split(
            "a", max_bond=keep, cutoff=0.0, get="arrays", **options
        )
        return weighted(left @ right)

    return loss


def polar(arrays):
    u, _, vh = jnp.linalg.svd(arrays[0], full_matrices=False)
    return weighted(u @ vh)


def exponential(arrays):
    values, vectors = jnp.linalg.eigh(arrays[0])
    return weighted((vectors * jnp.exp(values)) @ vectors.conj().T)


def entropy(arrays):
    weights = jnp.linalg.svd(arrays[0], compute_uv=False) ** 2
    return -(weights * jnp.log(jnp.where(weights > 0, weights, 1))).sum()


def with_values(values, shape, dtype, rotated):
    matrix = np.zeros(shape, dtype)
    matrix[range(len(values)), range(len(values))] = values
    left, right = (np.linalg.qr(random_array((n, n), dtype, n))[0] for n in shape)
    return left @ matrix @ right.conj().T if rotated else matrix


def assert_matches_differences(target, loss, narrow=None):
    with jax.enable_x64(True):
        optimizer = TNOptimizer(target, loss, progbar=False, cache=False)
        point = optimizer.vectorizer.vector.copy()
        value, gradient = ising.step(optimizer)
        assert value == pytest.approx(optimizer.vectorized_value(point), rel=1e-13)
        for direction in np.random.default_rng(0).normal(size=(3, point.size)):
            ahead, behind = (optimizer.vectorized_value(point + step * direction) for step in (1e-6, -1e-6))
            assert gradient @ direction == pytest.approx(
                (ahead - behind) / 2e-6, abs=2e-5 * np.linalg.norm(gradient)
            )
    if narrow is not None:
        _, rough = ising.step(TNOptimizer(narrow, loss, progbar=False, cache=False))
        np.testing.assert_allclose(rough, gradient, atol=5e-3 * abs(gradient).max())


CASES = {
    "kept pair": (truncation(2), [2, 2, 1, 0.5], (4, 4)),
    "dropped pair": (truncation(2), [3, 2, 1, 1], (5, 4)),
    "dropped zeros": (truncation(2), [2, 2, 0, 0], (4, 6)),
    "kept zeros": (truncation(4), [1, 1, 0, 0], (6, 4)),
    "kept zeros on one side": (truncation(4, absorb="left"), [1, 0, 0, 0], (4, 5)),
    "zero matrix": (truncation(3), [0, 0, 0], (3, 3)),
    "polar": (polar, [1, 1, 1], (4, 3)),
    "entropy": (entropy, [0.7, 0.7, 0], (3, 3)),
    "qr": (truncation(None, method="qr", absorb="right"), [1, 0, 2], (5, 3)),
    "eigh": (exponential, [1, 1, 0, 0], (4, 4)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "rotated"), [("float64", False), ("complex128", True)])
def test_degenerate_and_zero_values(case, dtype, rotated):
    loss, values, shape = CASES[case]
    matrix = with_values(values, shape, dtype, rotated)
    assert_matches_differences([matrix], loss, [matrix.astype("complex64" if rotated else "float32")])


def test_compressing_a_padded_ghz_state():
    def loss(state):
        state = state.copy()
        state.compress(max_bond=2, cutoff=0.0)
        return weighted(state.to_dense())

    assert_matches_differences(qtn.MPS_ghz_state(4).expand_bond_dimension(3, inplace=False), loss)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("loss", [polar, exponential])
def test_a_matrix_that_is_not_finite_gives_nan(loss, bad):
    matrix = random_array((4, 4), "float32")
    matrix[0, 0] = bad
    value, gradient = ising.step(TNOptimizer([matrix], loss, progbar=False, cache=False))
    assert np.isnan([value, *gradient]).all()


@pytest.mark.parametrize(
    "decompose", [lambda x: jnp.linalg.eigh(x)[1], lambda x: jnp.linalg.svd(x)[0][:, ::-1]]
)
@pytest.mark.parametrize(
    "values",
    [
        np.float32([1000, 1000.0625, 1001]),
        np.float32([1000, 1000.001, 1001]),
        1e9 + np.array([0, 1, 3.0]),
        np.array([1e-20, 3e-20, 1]),
    ],
    ids=["32 bits", "a few roundings apart", "large offset", "graded"],
)
def test_close_values_get_the_exact_gradient(decompose, values):
    def loss(arrays):
        lowest = decompose((arrays[0] + arrays[0].T) / 2)[:, 0]
        return lowest[0] * (lowest[1] + lowest[2])

    gradient = ising.step(TNOptimizer([np.diag(values)], loss, progbar=False, cache=False))[1]
    np.testing.assert_allclose(gradient[1:3], 0.5 / (values[0] - values[1:]), rtol=1e-4)


def test_equal_values_are_moved_too_little_to_disturb_close_ones():
    def loss(arrays):
        lowest = jnp.linalg.eigh(arrays[0])[1][:, 0]
        return lowest[0] * lowest[1:].sum()

    matrix = np.diag(1e9 + np.array([0, 1, 3, 3.0]))
    gradient = ising.step(TNOptimizer([matrix], loss, progbar=False, cache=False))[1]
    np.testing.assert_allclose(gradient[1:4], [-1 / 2, -1 / 6, -1 / 6], rtol=1e-3)


@pytest.mark.parametrize("method", ["qr", "svd", "mgs", "exp", "cayley", "householder"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.slow_on("float64")
def test_every_way_to_isometrize_compiles_nothing(method, dtype):
    def loss(arrays):
        return weighted(qtn.decomp.isometrize(arrays[0], method=method))

    matrix = random_array((3, 2), dtype)
    with counting.compiles() as compiled:
        value, _ = ising.step(TNOptimizer([matrix], loss, progbar=False, cache=False))
    assert not compiled
    with jax.enable_x64(True):
        assert value == pytest.approx(float(jax.jit(loss)([matrix])), rel=1e-12)
    assert_matches_differences([matrix], loss)
