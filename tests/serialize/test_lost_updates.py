"""A warning where a task's copy misleads, and none where it does not."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from own_modules import advice
from samples import import_nnx

pytestmark = pytest.mark.slow_on("spawn", "loky", "dask")


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("tasks", [2, 30])
def test_tasks_that_draw_from_one_generator(remote, make, tasks):
    noise = make(0)
    with advice() as texts:
        draws = list(remote.map(lambda _: noise.random(), range(tasks)))
    assert len(set(draws)) == 1
    assert len(texts) == 1
    assert "random generator fn.__closure__['noise']. Pass one" in texts[0]


def test_generators_used_on_purpose(remote):
    parent = np.random.default_rng(0)
    own, state = parent.spawn(4), np.random.default_rng(1)
    with advice() as texts:
        assert len(set(remote.map(lambda rng: rng.random(), parent.spawn(4)))) == 4
        assert len(set(remote.map(lambda index: own[index].random(), range(4)))) == 4
        list(remote.map(lambda _: type(parent), range(4)))
        for _ in range(4):
            remote.submit(lambda rng: rng.random(), np.random.default_rng(0)).result()
            _, state = remote.submit(lambda rng: (rng.random(), rng), state).result()
    assert texts == []


def test_an_nnx_module_updated_in_place(remote):
    nnx = import_nnx()

    class Counter(nnx.Module):
        def __init__(self):
            self.count, self.weight = nnx.Variable(jnp.zeros(())), nnx.Param(jnp.ones(2))

    @nnx.jit
    def advance(counter):
        counter.count[...] += 1

    counter = Counter()
    with advice() as texts:
        assert remote.submit(nnx.jit(lambda c: c.weight[...].sum()), counter).result() == 2
        assert remote.submit(lambda c: (advance(c), c)[1], counter).result().count[...] == 1
        nnx.update(counter, remote.submit(lambda c: (advance(c), nnx.state(c))[1], counter).result())
    assert texts == []
    with advice() as texts:
        for _ in range(2):
            remote.submit(advance, counter).result()
    assert counter.count[...] == 1
    assert len(texts) == 1
    assert "advance updated its copy of the nnx variable args[0].count" in texts[0]
