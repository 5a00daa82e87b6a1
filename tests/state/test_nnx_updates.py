"""A warning where a task's copy misleads, and none where it does not."""

import jax.numpy as jnp
import pytest
from own_modules import advice
from samples import import_nnx

pytestmark = pytest.mark.slow_on("spawn", "loky", "dask")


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
