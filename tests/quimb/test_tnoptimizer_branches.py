"""A loss that branches on its values takes the branch of an eager run at every step."""

import math

import counting
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb.tensor as qtn
from random_losses import clip_gradient, random_array

import safeexec
from safeexec.quimb import TNOptimizer

pytestmark = pytest.mark.filterwarnings("error::safeexec.SafeExecWarning", "ignore:A step takes")


def optimizer_of(target, loss, **options):
    return TNOptimizer(target, loss, progbar=False, cache=False, **options)


def halved_until_small(x):
    while abs(x).max() > 1:
        x = x / 2
    return (x**3).sum()


LOSSES = {
    "if": lambda x: (x**2).sum() if x[0] > 0 else jnp.sin(x).sum(),
    "variance": lambda x: x.var() if x[0] > 0 else x.mean(),
    "while": halved_until_small,
    "int": lambda x: (x ** int(x[1] + 4)).sum(),
    "range": lambda x: sum(x[at] ** 2 for at in range((x > 0).sum())) + x.sum(),
    "mask": lambda x: (x[x > 0] ** 2).sum() + x.sum(),
    "slice": lambda x: (x[: x.argmax() + 1] ** 2).sum(),
    "item": lambda x: [x[0], x[1] ** 2, x[2] ** 3][x.argmin().item()],
    "item of a float": lambda x: x[1] ** 2 if x[0].item() > 0 else x[2],
    "NumPy on indices": lambda x: x[np.asarray(jnp.argsort(x))[1]] ** 2,
    "float without a derivative": lambda x: math.exp(jax.lax.stop_gradient(x[0])) * (x @ x),
    "custom derivatives": lambda x: (
        3 * clip_gradient(x[0]) if jax.nn.softplus(x[1]) > 1 else jax.nn.relu(x[2])
    ),
    "inner grad": lambda x: jax.grad(lambda y: y**3 if y > 0 else y**4)(x[0]),
}
POINTS = np.array([[0.5, -1.5, 2.5], [0.6, -1.4, 2.4], [-0.5, 0.3, 0.2], [3.0, 1.2, -9.0], [0.5, -1.5, 2.5]])


@pytest.mark.parametrize("name", LOSSES)
def test_the_branch_is_that_of_an_eager_run(name):
    loss = LOSSES[name]
    optimizer = optimizer_of([POINTS[0]], lambda arrays: loss(arrays[0]))
    for point in POINTS:
        with jax.enable_x64(True):
            expected = np.append(*jax.value_and_grad(loss)(jnp.asarray(point)))
        np.testing.assert_allclose(np.append(*optimizer.vectorized_value_and_grad(point)), expected, 1e-12)
    assert optimizer.vectorized_value(POINTS[2]) == pytest.approx(optimizer.losses[2], rel=1e-12)


@pytest.mark.parametrize("where", ["in-process", "pool"])
@pytest.mark.slow_on("pool")
def test_a_branch_is_traced_once_and_serves_hessian_products(where, request):
    calls = []

    def loss(arrays):
        calls.append(None)
        return LOSSES["if"](arrays[0])

    optimizer = optimizer_of(
        [POINTS[0]], loss, executor=request.getfixturevalue("pool") if where == "pool" else None
    )
    gradients = [optimizer.vectorized_value_and_grad(point)[1].copy() for point in POINTS]
    np.testing.assert_allclose(gradients, np.where(POINTS[:, :1] > 0, 2 * POINTS, np.cos(POINTS)))
    np.testing.assert_allclose(optimizer.vectorized_hessp(POINTS[1], np.ones(3)), 2)
    assert len(calls) == 3  # one that JAX refuses, and one for each branch
    np.testing.assert_allclose(optimizer.vectorized_hessp(POINTS[2], np.ones(3)), -np.sin(POINTS[2]))


def assert_as_in_numpy(optimizer, loss):
    """The oracles are quimb on NumPy's arrays, and its finite differences."""
    point = optimizer.vectorizer.vector.copy()
    direction = np.random.default_rng(0).normal(size=point.size)
    with counting.compiles() as compiled:
        value, gradient = ising.step(optimizer)
    assert not compiled
    values = []
    for step in (0, 1e-6, -1e-6):
        optimizer.vectorizer.vector[:] = point + step * direction
        values.append(loss(optimizer.get_tn_opt()))
    assert value == pytest.approx(values[0], rel=1e-9)
    assert gradient @ direction == pytest.approx((values[1] - values[2]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"cutoff": 0.05}, {"cutoff": 0.3, "cutoff_mode": "rel", "renorm": 2}]
)
def test_compressing_by_cutoff(options):
    def loss(state):
        state = state.copy()
        state.compress(**options)
        return abs(state.to_dense()[:, 0] @ random_array((32,), "complex128")) * state.max_bond()

    assert_as_in_numpy(optimizer_of(qtn.MPS_rand_state(5, 4, seed=1, dtype="complex128"), loss), loss)


@pytest.mark.slow
def test_boundary_contraction_with_the_default_cutoff():
    def loss(state):
        return state.compute_local_expectation(qtn.ham_2d_heis(3, 3).terms, max_bond=4, normalized=True)

    assert_as_in_numpy(optimizer_of(qtn.PEPS.rand(3, 3, 2, seed=1), loss), loss)


def test_equalised_norms():
    def loss(state):
        return (state.H | state).contract(all, optimize="greedy")

    state = 3 * qtn.MPS_rand_state(3, 2, seed=1)
    optimizer = optimizer_of(state, loss, norm_fn=lambda tn: tn.equalize_norms(1.0))
    value, gradient = ising.step(optimizer)
    assert (value, gradient @ optimizer.vectorizer.vector) == pytest.approx((9, 6 * 9), rel=1e-12)


def test_a_count_beyond_max_bond_is_no_new_branch():
    calls = []

    def loss(arrays):
        calls.append(None)
        return qtn.Tensor(arrays[0], "ab").split("a", max_bond=2, get="arrays", absorb=None)[1].sum()

    optimizer = optimizer_of([np.eye(4)], loss)
    for values, traces in [([4, 3, 2, 1], 2), ([4, 3, 2, 0], 2), ([5, 3, 0, 0], 2), ([4, 1e-12, 0, 0], 3)]:
        kept = sum(value for value in values[:2] if value > 1e-10)
        assert (optimizer.vectorized_value(np.diag(values).ravel()), len(calls)) == (kept, traces)


def test_a_branching_loss_with_side_effects_runs_eagerly():
    def loss(arrays):
        jax.debug.callback(lambda: None)
        return LOSSES["if"](arrays[0])

    with pytest.warns(safeexec.SafeExecWarning, match="run term by term"):
        np.testing.assert_allclose(ising.step(optimizer_of([POINTS[2]], loss))[1], np.cos(POINTS[2]))


@pytest.mark.parametrize("jit_fn", [True, False])
@pytest.mark.parametrize(
    "loss",
    [
        lambda a: math.sin(a[0][0]),
        lambda a: np.linalg.eigvalsh(jnp.diag(a[0]))[0],
        lambda a: jax.jit(lambda x: x if x > 0 else -x)(a[0][0]),
    ],
)
def test_other_tracer_errors_name_the_line(loss, jit_fn):
    line = loss.__code__.co_firstlineno
    with pytest.raises(
        safeexec.SafeExecError, match=rf"Line {line} of .*branches.py, `lambda a: .*jax.numpy"
    ):
        ising.step(optimizer_of([POINTS[0]], loss, jit_fn=jit_fn))


def test_a_fault_after_a_branch_is_raised_as_it_is():
    with pytest.raises(KeyError, match="missing"):
        ising.step(optimizer_of([POINTS[0]], lambda a: {}["missing"] if a[0][0] > 0 else 0.0))
