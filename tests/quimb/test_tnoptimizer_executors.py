"""TNOptimizer on worker processes and threads."""

import concurrent.futures
import os
import signal
import warnings
from functools import partial

import ising
import jax
import numpy as np
import pytest
import threadpoolctl
from checks import on_every_worker
from random_losses import random_array

import safeexec
from safeexec._errors import SafeExecWarning
from safeexec._serialize.loading import blob_cache
from safeexec.quimb import TNOptimizer

pytestmark = [
    pytest.mark.filterwarnings("ignore:A step takes", "error:.*term by term"),
    pytest.mark.slow_on("spawn"),
]
small = partial(ising.optimizer, TNOptimizer, qubits=3, depth=1, cache=False)


def term(arrays, matrix):
    return (abs(matrix @ arrays[0] - 1) ** 2).mean() + abs(arrays[0].T @ matrix[:, :7]).mean()


def divisible(**options):
    """Long enough to be cut into several parts, and wide enough for BLAS."""
    start, *matrices = (random_array((200, 200), "complex64", seed) / 14 for seed in range(6))
    terms = [partial(term, matrix=matrix) for matrix in matrices]
    return TNOptimizer([start[:, :100].copy()], terms, progbar=False, cache=False, **options)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Both workers are ready, and no other file's tasks have decided which of them holds what."""
    with safeexec.pool(2) as own:
        on_every_worker(own, jax.device_count, tmp_path_factory.mktemp("ready"))
        yield own


@pytest.mark.slow_on("dask")
def test_every_executor_gives_the_same_bits_as_this_process(ex):
    here, there = divisible(), divisible(executor=ex)
    for optimizer in (here, there):
        optimizer.optimize(2)
    assert here.losses == there.losses
    assert np.array_equal(here.vectorizer.vector, there.vectorizer.vector)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    results = []
    for count in (1, 2):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        with threadpoolctl.threadpool_limits(count):
            results.append(np.append(*ising.step(divisible())))
    assert np.array_equal(*results)


def test_a_raw_executor_is_wrapped_and_left_open():
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert ising.step(small(executor=threads))[0] == pytest.approx(ising.step(small())[0], abs=1e-5)
        assert threads.submit(abs, -1).result() == 1


def test_a_warm_step_sends_each_worker_one_vector(pool, tmp_path):
    optimizer = divisible(executor=pool)
    ising.step(optimizer)
    on_every_worker(pool, os.getpid, tmp_path)  # The first step does not wait for the tasks that wake them.
    before = pool.stats()
    for _ in range(10):
        ising.step(optimizer)
    after = pool.stats()
    assert after.tasks - before.tasks == 20
    assert (after.traces, after.compiles) == (before.traces, before.compiles)
    assert (after.bytes_sent - before.bytes_sent) / 20 < optimizer.vectorizer.vector.nbytes + 2000


def test_workers_do_not_keep_the_vectors_of_past_steps():
    with safeexec.pool(1) as pool:
        target = {"x": np.ones(20_000, np.float32)}
        options = {"autodiff_backend": "jax", "progbar": False, "cache": False}
        optimizer = TNOptimizer(target, lambda t: (t["x"] ** 2).sum(), executor=pool, **options)
        held = []
        for scale in (1, 2, 3):
            assert optimizer.vectorized_value_and_grad(np.full(20_000, scale))[0] == 20_000 * scale**2
            held.append(pool.submit(lambda: len(blob_cache.shared())).result())
    assert len(set(held)) == 1


def test_a_scan_compiles_once_on_workers(pool):
    losses = [ising.step(small(executor=pool, field=0.0))[0]]
    before = pool.stats().compiles
    losses += [ising.step(small(executor=pool, field=field))[0] for field in (1.0, 2.0, 3.0)]
    assert pool.stats().compiles == before
    assert abs(losses[1] - losses[0]) > 0.01
    np.testing.assert_allclose(np.diff(losses), losses[1] - losses[0], atol=1e-5)


@pytest.mark.slow
def test_a_killed_worker_does_not_change_the_run():
    with safeexec.pool(2) as pool:
        undisturbed = divisible(executor=pool)
        undisturbed.optimize(4)
        victim = pool.submit(os.getpid).result()

        def kill(optimizer):
            if optimizer.nevals == 2:
                os.kill(victim, signal.SIGKILL)

        disturbed = divisible(executor=pool, callback=kill)
        disturbed.optimize(4)
    assert len(disturbed.losses) > 2
    assert disturbed.losses == undisturbed.losses


def test_an_executor_that_cannot_pay_is_reported_once(pool):
    optimizer = small(executor=pool)
    with pytest.warns(SafeExecWarning, match=r"[\d.]+ ms in-process") as caught:
        optimizer.optimize(3), optimizer.reset(), optimizer.optimize(3, jac=False)
    assert sum("A step takes" in str(warning.message) for warning in caught) == 1


def test_an_executor_that_pays_is_not_reported(pool):
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(ising.step(divisible(executor=pool))[0])
