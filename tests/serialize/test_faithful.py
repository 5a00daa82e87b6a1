"""Objects that plain pickling refuses or changes arrive as they were."""

import multiprocessing
import socket
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, run_script
from samples import SAMPLES, X

import safeexec

pytestmark = pytest.mark.slow_on("spawn", "loky", "dask")


def test_a_jaxtyped_function_still_checks_its_arguments(remote):
    total, vector = SAMPLES["function_checked_by_jaxtyping"]()
    with pytest.raises(TypeError, match="Type-check error"):
        remote.submit(total, vector[None]).result()


def test_a_flax_error_keeps_its_class(remote):
    import flax

    def apply():
        return flax.linen.Dense(2).apply({}, X)

    with pytest.raises(flax.errors.FlaxError) as local:
        apply()
    error = remote.submit(apply).exception()
    assert (type(error), str(error)) == (local.type, str(local.value))
    assert local.type is not flax.errors.FlaxError


def test_a_jaxpr_keeps_its_custom_derivatives(remote):
    @jax.custom_vjp
    def doubled(x):
        return x

    doubled.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def value_and_grad(closed):
        return jax.value_and_grad(lambda x: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x)[0])(1.0)

    closed = jax.make_jaxpr(
        lambda x: doubled(jax.nn.relu(jnp.sin(x))) + jax.lax.scan(lambda c, y: (c * y, y), x, X)[0]
    )(1.0)
    before = remote.submit(value_and_grad, closed).result()
    assert_same([before, remote.submit(value_and_grad, closed).result()], [value_and_grad(closed)] * 2)
    assert_same(remote.submit(value_and_grad, closed).result(), before)


def test_an_object_that_kept_a_tracer_from_its_last_call(remote):
    class Circuit:
        def __call__(self, x):
            self.last = x
            return jnp.sin(x)

    circuit = Circuit()
    expected = jax.jit(circuit)(X)
    assert_same(remote.submit(jax.jit(circuit), X).result(), expected)
    error = remote.submit(lambda: circuit.last + 1).exception()
    assert isinstance(error, jax.errors.UnexpectedTracerError)


def test_a_live_tracer_is_refused():
    for transform in (jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x * X)):
        with pytest.raises(safeexec.SendError, match="it is a tracer"):
            transform(safeexec.dumps)(1.0)


def test_proxies_of_a_manager(remote):
    with multiprocessing.get_context("spawn").Manager() as manager:
        table, queue = manager.dict(), manager.Queue()
        list(remote.map(lambda n: table.update({n: n * n}), range(5)))
        remote.submit(lambda given: given.put(len(table)), queue).result()
        assert (dict(table), queue.get()) == ({n: n * n for n in range(5)}, 5)
        assert bytes(multiprocessing.current_process().authkey) not in safeexec.dumps(table)


def test_pipes_and_sockets_stay_connected(remote):
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        list(remote.map(lambda n: writer.send(n), range(20)))
        assert sorted(reader.recv() for _ in range(20)) == list(range(20))
    near, far = socket.socketpair()
    with near, far:
        future = remote.submit(lambda end: (end.sendall(b"hello"), end)[1], far)
        far.close()
        with future.result() as returned:
            returned.sendall(b"!")
        assert near.recv(6, socket.MSG_WAITALL) == b"hello!"


def test_a_reducer_that_cannot_be_hashed(remote):
    class Guarded:
        def __init__(self, value):
            self.value, self.lock = value, threading.Lock()

    class Reducer:
        __hash__ = None

        def __call__(self, guarded):
            return Guarded, (guarded.value,)

    safeexec.register_reducer(Guarded, Reducer())
    assert remote.submit(lambda guarded: Guarded(guarded.value + 1), Guarded(1)).result().value == 2


@pytest.mark.parametrize("clear", [lambda jitted: jax.clear_caches(), lambda jitted: jitted.clear_cache()])
def test_captures_are_read_again_after_a_cache_is_cleared(pool, clear):
    settings = {"scale": np.float32([2])}
    scaled = jax.jit(lambda x: settings["scale"][0] * x)
    assert pool.submit(scaled, 1.0).result() == 2
    for scale in (5, 7):
        settings["scale"][0] = scale
        clear(scaled)
        assert pool.submit(scaled, 1.0).result() == scale


@pytest.mark.parametrize("backend", ["pool", "spawn", "loky", "dask"])
def test_a_task_finds_the_scripts_definitions_by_name(backend, tmp_path):
    script = """
        from __future__ import annotations
        import dataclasses, fractions, pickle, sys, threading, typing
        from engines import opened

        Metres = typing.NewType("Metres", float)

        class Unsendable:
            lock = threading.Lock()

        class Lattice:
            @dataclasses.dataclass
            class Site:
                weight: fractions.Fraction
                position: Metres

        def volume(lattice: Lattice, sites: list["Lattice.Site"]) -> fractions.Fraction: ...

        def annotated(value: Unsendable):
            return value

        def task(site):
            hints = typing.get_type_hints(volume), typing.get_type_hints(type(site))
            return str(hints), pickle.dumps(site), pickle.loads(pickle.dumps(volume)) is volume

        if __name__ == "__main__":
            site = Lattice.Site(1, 2)
            with opened(sys.argv[1], 1) as ex:
                hints, data, is_same = ex.submit(task, site).result()
                print(hints == task(site)[0], pickle.loads(data) == site, is_same)
                print(ex.submit(annotated, 1).result())
    """
    assert run_script(script, tmp_path, backend).split() == ["True", "True", "True", "1"]
