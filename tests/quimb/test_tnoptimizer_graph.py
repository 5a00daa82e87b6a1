"""Regrouping a graph never changes its value or derivatives. The oracle is JAX on the loss as written."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safeexec._errors import SafeExecWarning
from safeexec.quimb import TNOptimizer
from safeexec.quimb._engine import partition
from safeexec.quimb._engine.nodes import read_terms
from safeexec.quimb._engine.schedule import schedule

pytestmark = pytest.mark.filterwarnings("error::safeexec._errors.SafeExecWarning")


@pytest.fixture(autouse=True)
def _double_precision():
    with jax.enable_x64(True):
        yield


def random_arrays(count, shape, dtype="float64", seed=0):
    parts = np.random.default_rng(seed).normal(size=(2, count, *shape)) / 2
    return list((parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype))


def assert_same_as_jax(loss, arrays, *, hessp=False):
    optimizer = TNOptimizer(arrays, loss, progbar=False, cache=False)
    vectorizer = optimizer.vectorizer
    point = vectorizer.vector.copy()

    def as_vector(cotangents):
        return vectorizer.pack([np.conj(array) for array in cotangents], "expected").copy()

    value, gradient = optimizer.vectorized_value_and_grad(point)
    expected, cotangents = jax.jit(jax.value_and_grad(loss))(arrays)
    assert np.isfinite(gradient).all()
    assert value == pytest.approx(float(expected), rel=1e-9, abs=1e-12)
    np.testing.assert_allclose(gradient, as_vector(cotangents), rtol=1e-8, atol=1e-10)
    if hessp:
        direction = np.random.default_rng(1).normal(size=point.size)
        _, product = jax.jit(partial(jax.jvp, jax.grad(loss)))((arrays,), (vectorizer.unpack(direction),))
        actual = optimizer.vectorized_hessp(point, direction)
        np.testing.assert_allclose(actual, as_vector(product), rtol=1e-8, atol=1e-10)


def steps_of(loss, arrays):
    return schedule(read_terms(jax.make_jaxpr(loss)(arrays)))


LINEAR = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: -a * b,
    lambda a, b: a * a,
    lambda a, b: a.conj(),
    lambda a, b: a.T * b[0, 0],
    lambda a, b: jnp.broadcast_to(a.sum(1), (3, 3)),
    lambda a, b: a[:, :1] * b + b.sum(),
    lambda a, b: jnp.concatenate([a[::2], b[1:2]]),
    lambda a, b: jnp.stack([a[0], b[2], a[1]], 1),
    lambda a, b: jax.lax.reshape(a, (9,), (1, 0)).reshape(3, 3),
    lambda a, b: jnp.einsum("ij,ik->ijk", a, b).sum(1),
    lambda a, b: jnp.einsum("ijk,kil->ijl", a[:, :, None] * b, b[:, None] * a)[:, :, 0],
    lambda a, b: a @ np.arange(9.0).reshape(3, 3) / 9,
]
OTHERS = [
    lambda a, b: jnp.sin(a),
    lambda a, b: a / jnp.linalg.norm(b + 1),
    lambda a, b: a.real @ b,
    lambda a, b: jax.lax.stop_gradient(a) + b,
    lambda a, b: jnp.where(a.real > 0, a, b),
    lambda a, b: a[::-1] ** 2.0,
    lambda a, b: jax.lax.cond(a[0, 0].real > 0, lambda: a, lambda: b * a),
]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_every_operation_of_a_tape(dtype):
    def loss(arrays):
        a, b = arrays
        for operation in LINEAR:
            a, b = b, operation(a @ b, b @ a) + a
        return (a @ b).sum().real

    arrays = [array / 3 for array in random_arrays(2, (3, 3), dtype)]
    taped = {node.name for step in steps_of(loss, arrays) if step.taped for node in step.nodes}
    assert {"dot_general", "add", "sub", "neg", "mul", "reduce_sum", "slice", "concatenate"} <= taped
    assert_same_as_jax(loss, arrays, hessp=True)


@settings(max_examples=4)
@given(st.randoms(use_true_random=False), st.sampled_from(["float64", "complex128"]))
def test_random_graphs(random, dtype):
    recipe = [
        (random.choice(LINEAR if random.random() < 0.85 else OTHERS), *random.choices(range(1, 5), k=3))
        for _ in range(10)
    ]

    def loss(arrays):
        total = 0.0
        for shift in range(3):  # like terms, so that there is something to batch and to merge
            values = [arrays[(index + shift) % 5] for index in range(4)]
            for operation, i, j, k in recipe:
                values.append(operation(values[-i] @ values[-j], values[-k]).astype(dtype))
            total += jnp.tanh(jnp.vdot(values[-1], values[-2]).real / 100)
        return total

    assert_same_as_jax(loss, random_arrays(5, (3, 3), dtype))


@settings(max_examples=4)
@given(st.permutations("abcde"), st.permutations("bcdfg"), st.sampled_from(["aefg", "gbafe", "cdagef"]))
def test_large_contractions(left, right, result):
    sizes = dict(zip("abcdefg", (5, 3, 4, 1, 6, 7, 2), strict=True))
    arrays = [random_arrays(1, [sizes[axis] for axis in axes], "complex128")[0] for axes in (left, right)]
    equation = f"{''.join(left)},{''.join(right)}->{result}"
    assert_same_as_jax(lambda arrays: jnp.sin(jnp.einsum(equation, *arrays).imag).sum(), arrays)


def test_a_row_without_a_gradient_does_not_poison_its_batch():
    def loss(arrays):
        live, frozen = (jnp.sqrt(array.sum()) for array in arrays)
        return live * (1 + jax.lax.stop_gradient(frozen))

    assert_same_as_jax(loss, [np.ones(2), np.zeros(2)])


@jax.custom_vjp
def with_doubled_gradient(x):
    return x


with_doubled_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda a: sum(jnp.linalg.svd(x)[1][0] + jnp.linalg.qr(x)[0][0, 1] for x in a),
        lambda a: jax.lax.scan(lambda carry, x: (carry @ x @ a[0], None), a[1], jnp.stack(a))[0].sum(),
        lambda a: sum(jax.nn.relu(with_doubled_gradient(x)).sum() for x in a),
        lambda a: jax.checkpoint(lambda x: jnp.sin(x @ a[1]))(a[0]).sum(),
        lambda a: (jax.random.normal(KEY, (3, 3)) * a[0]).sum(),
        lambda a: jax.lax.while_loop(lambda x: x < 9, lambda x: 2 * x, 1.0) * a[2][0, 0],
        lambda a: (lambda term: term + term + 1.5)(a[0].sum()),
        lambda a: 2.0,
    ],
    ids=["linalg", "scan", "custom rules", "checkpoint", "random", "while", "repeated term", "constant"],
)
def test_other_operations(loss):
    assert_same_as_jax(loss, random_arrays(3, (3, 3)))


@pytest.mark.parametrize("factor", [2.0, 3.0])
def test_callbacks_take_the_plain_path_and_are_not_mistaken_for_each_other(factor):
    def loss(arrays):
        return (
            jax.pure_callback(lambda: np.float64(factor), jax.ShapeDtypeStruct((), float)) * arrays[0].sum()
        )

    with pytest.warns(SafeExecWarning, match="calls back into Python"):
        assert_same_as_jax(loss, random_arrays(1, (2,)))


def test_side_effects_happen():
    seen = []

    def loss(arrays):
        jax.debug.callback(seen.append, arrays[0].sum())
        return arrays[0].sum()

    optimizer = TNOptimizer([np.ones(3)], loss, progbar=False, cache=False)
    with pytest.warns(SafeExecWarning, match="side effects"):
        optimizer.vectorized_value_and_grad(np.ones(3))
    jax.effects_barrier()
    assert seen == [3.0]


def test_workers_get_equal_work():
    def losses(arrays):
        return [(array @ array).sum() for array in arrays]

    sizes = [200, 100, 100, 100, 100, 100, 100]
    terms = read_terms(jax.make_jaxpr(losses)([np.ones((size, size)) for size in sizes]))
    assert partition.among_workers(terms, 2) == [terms[:1], terms[1:]]
    assert partition.repetition([terms[:1], terms[1:]]) == pytest.approx(1)
    assert partition.repetition([terms, terms]) == pytest.approx(2)


def test_large_terms_get_programs_of_their_own_unless_they_share_their_work():
    def apart(arrays):
        return [jnp.outer(array, array).sum() for array in arrays]

    def together(arrays):
        return [jnp.vdot(jnp.outer(arrays[0], arrays[0]).sum(0), array) for array in arrays]

    arrays = [np.ones(2000)] * 3
    assert len(partition.among_programs(read_terms(jax.make_jaxpr(apart)(arrays)))) == 3
    assert len(partition.among_programs(read_terms(jax.make_jaxpr(together)(arrays)))) == 1
    assert_same_as_jax(lambda arrays: sum(apart(arrays)), random_arrays(3, (2000,)))
