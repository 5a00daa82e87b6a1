"""A state that goes to a worker and back, step after step, keeps its structure and is traced once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same
from samples import X
from tracing import traced_once_per_worker

pytestmark = pytest.mark.slow_on("spawn", "loky", "dask", unless="function")

LOOPS = {}


def loop(maker):
    LOOPS[maker.__name__] = maker
    return maker


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["static"])
@dataclasses.dataclass
class Layer:
    weights: jax.Array
    static: object


def apply(layer):
    return Layer(layer.static(layer.weights), layer.static)


@loop
def function():
    return jax.jit(apply), Layer(X, lambda x: x + 1)


@loop
def function_that_only_the_jit_holds():
    def shift(x):
        return x + 1

    inner = jax.jit(lambda weights: Layer(shift(weights), shift))
    return jax.jit(lambda layer: inner(layer.weights)), Layer(X, shift)


@loop
def jit():
    return jax.jit(apply), Layer(X, jax.jit(lambda x: x + 1))


@loop
def partial():
    return jax.jit(apply), Layer(X, functools.partial(jnp.add, 1))


@loop
def method_of_an_object_that_compares_by_value():
    @dataclasses.dataclass(frozen=True)
    class Shift:
        by: int

        def add(self, x):
            return x + self.by

    return jax.jit(apply), Layer(X, Shift(1).add)


@loop
def plain_object():
    class Settings:
        by = 1

    step = jax.jit(lambda layer: Layer(layer.weights + layer.static[0].by, layer.static))
    return step, Layer(X, (Settings(),))


@loop
def flax_train_state():
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x).sum()

    model, optimiser = Network(), optax.adam(optax.linear_schedule(0.1, 0.01, 10))
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), X), tx=optimiser)
    return jax.jit(lambda s: s.apply_gradients(grads=jax.grad(s.apply_fn)(s.params, X))), state


def run(ex, step, state):
    """The state after five steps, of which no worker traced more than one."""
    with traced_once_per_worker(ex, at_least=1) as submit:
        for _ in range(5):
            state = submit(step, state)
    return state


@pytest.mark.parametrize("name", LOOPS)
def test_a_training_loop(remote, name):
    step, expected = LOOPS[name]()
    state = run(remote, step, expected)
    for _ in range(5):
        expected = step(expected)
    assert_same(state, expected)


def test_a_function_that_is_a_leaf(pool):
    import equinox as eqx

    slope = [2.0]
    model = eqx.nn.MLP(3, 1, 2, 1, activation=lambda x: slope[0] * x, key=jax.random.key(0))
    step = eqx.filter_jit(lambda m: eqx.apply_updates(m, eqx.filter_grad(lambda m: m(X).sum())(m)))
    trained = run(pool, step, model)
    assert trained.activation is model.activation


def test_results_of_a_map_have_one_structure(pool):
    def activation(x):
        return x

    make = jax.jit(lambda n: Layer(n * X, activation))
    total = jax.tree.map(lambda *parts: sum(parts), *pool.map(make, range(100)))
    assert_same(total, make(4950))


def test_what_the_task_changed_comes_back_as_a_copy(pool):
    class Counts:
        def __init__(self):
            self.table = np.zeros(100_000)

    def count(layer):
        layer.static.table[54_321] += 1
        return layer

    layer = Layer(X, Counts())
    assert pool.submit(count, layer).result().static.table.sum() == 1
    assert layer.static.table.sum() == 0


def test_copies_in_plain_containers_are_traced_once(pool):
    import optax

    class Settings:
        rate = 0.5

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def update(optimiser, settings, x):
        return settings.rate * optimiser.update(x, optimiser.init(x))[0]

    state = optax.sgd(1.0), Settings(), X
    last = run(pool, lambda s: (*s[:2], update(*s)), state)
    assert last[1] is not state[1]
    np.testing.assert_array_equal(last[2], X * (-0.5) ** 5)


def test_a_copy_and_its_original_stay_apart(pool):
    def make():
        seen = []
        return lambda: seen.append(1) or len(seen)

    original = make()
    copies = list(pool.map(lambda f: f, [original, original]))
    assert pool.submit(lambda *fs: [f() for f in fs], original, *copies).result() == [1, 1, 1]
    assert [f() for f in (original, *copies)] == [1, 1, 1]


def test_an_object_that_holds_a_jit_of_its_own_method(pool):
    class Trainer:
        def __init__(self):
            self.weights, self.step = X, jax.jit(self.update)

        def update(self, weights):
            return weights + 1

        def advance(self):
            self.weights = self.step(self.weights)
            return self

    trainer = run(pool, Trainer.advance, Trainer())
    np.testing.assert_array_equal(trainer.weights, X + 5)
