"""The engine never changes a loss or its derivatives. The oracle is JAX on the loss as written."""

import counting
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_losses
from random_losses import FOREIGN, NATIVE, OPERATIONS, assert_same_as_jax, check_recipe, random_array

from safeexec._errors import SafeExecError, SafeExecWarning
from safeexec.quimb import TNOptimizer

pytestmark = pytest.mark.filterwarnings("error::safeexec._errors.SafeExecWarning")


@pytest.fixture(autouse=True)
def _double_precision():
    with jax.enable_x64(True):
        yield


def random_arrays(count, shape, dtype="float64"):
    return [random_array(shape, dtype, seed) for seed in range(count)]


def on_the_variables(names):
    """Steps that each apply one operation to the first two values."""
    return [(name, 2 + at, 1 + at) for at, name in enumerate(names)]


@pytest.mark.slow_on("foreign")
@pytest.mark.parametrize("dtype", random_losses.DTYPES)
@pytest.mark.parametrize("names", [NATIVE, FOREIGN], ids=["native", "foreign"])
@pytest.mark.slow_on("float32", "complex64", "float64")
def test_every_operation(names, dtype):
    check_recipe([((3, 3), dtype), ((2, 3), dtype)], on_the_variables(names))


@pytest.mark.slow
# That one has no second derivative, and versions of JAX differ in what they give for it.
@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "abs at zero"])
def test_the_hessian_product_of_every_operation(name):
    check_recipe([((3, 3), "complex128"), ((2, 3), "complex128")], on_the_variables([name]), hessp=True)


def test_hessian_products():
    names = ["batched", "stop", "div", "index", "pad", "tall truncation", "qr", "custom vjp", "cumsum"]
    check_recipe([((3, 3), "complex128"), ((2, 3), "complex128")], on_the_variables(names), hessp=True)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_engines_own_operations_compile_nothing(dtype):
    arrays = [random_array(shape, dtype) for shape in ((3, 3), (2, 3))]
    optimizer = TNOptimizer(
        arrays, random_losses.loss_of(on_the_variables(NATIVE)), progbar=False, cache=False
    )
    with counting.compiles() as compiled:
        assert np.isfinite(ising.step(optimizer)[1]).all()
    assert compiled == []


@pytest.mark.parametrize("seed", range(16))
def test_random_losses(seed):
    random_losses.check(seed)


def test_a_value_without_a_gradient_poisons_nothing():
    def loss(arrays):
        live, still = (jnp.sqrt(array.sum()) for array in arrays)
        return live * (1 + jax.lax.stop_gradient(still))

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
        lambda a: (a[0].astype("bfloat16") * 2 + a[0].astype("float16")).astype(float).sum(),
    ],
    ids=[
        "linalg",
        "scan",
        "custom rules",
        "checkpoint",
        "random",
        "while",
        "repeated term",
        "constant",
        "16 bits",
    ],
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


def test_a_gradient_is_clipped_once_however_many_parts_a_sum_could_have():
    def loss(arrays):
        clipped = random_losses.clip_gradient(arrays[0])
        return sum(jnp.sin(matrix @ clipped).sum() for matrix in matrices)

    matrices = random_arrays(4, (2000, 100))
    assert_same_as_jax(loss, random_arrays(1, (100, 100)))


def test_each_loss_clips_its_own_gradient_in_norm_fn():
    def norm_fn(arrays):
        return random_losses.clip_gradient(arrays[0])

    losses = [lambda x: 0.1 * x.sum(), lambda x: 0.3 * x.sum()]
    gradient = ising.step(TNOptimizer([np.ones(1)], losses, norm_fn, progbar=False, cache=False))[1]
    assert gradient == pytest.approx((np.tanh(0.4) + np.tanh(1.2)) / 4, rel=1e-12)


@pytest.mark.parametrize("branches", [False, True])
def test_a_loss_that_cannot_fit_is_refused_with_its_size(branches):
    def loss(arrays):
        x = arrays[0]
        total = jnp.sin(x[:, None, None, None] * x[:, None, None] * x[:, None] * x).sum()
        return abs(total) if not branches else total if total > 0 else -total

    with pytest.raises(SafeExecError, match=r"needs [\d.e+]+ GiB of memory"):
        ising.step(TNOptimizer([np.ones(4096)], loss, progbar=False, cache=False))


def test_a_quotient_that_overflows_and_is_cut_off_has_no_slope():
    """JAX 0.10 agrees, and 0.12 gives NaN."""
    optimizer = TNOptimizer([np.array([1e-10])], lambda a: jnp.minimum(1e300 / a[0], 5).sum(), progbar=False)
    assert optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy()) == (5, [0])


def test_the_exponential_of_a_triangle_with_a_nearly_constant_diagonal():
    def loss(arrays):
        first, second = 20 * arrays[0]
        return jax.scipy.linalg.expm(jnp.array([[-first, 0], [first, -second]]))[1, 0]

    value, gradient = ising.step(TNOptimizer([np.array([0.3, 0.1 + 0.2])], loss, progbar=False, cache=False))
    np.testing.assert_allclose([value, *gradient], np.exp(-6) * np.array([6, -40, -60]), rtol=1e-12)
