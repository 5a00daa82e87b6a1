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
from checks import on_every_worker

import safeexec
from safeexec._errors import SafeExecWarning
from safeexec._serialize import blob_cache
from safeexec.quimb import TNOptimizer
from safeexec.quimb._engine.running import Result
from safeexec.quimb._optimizer.overhead import OverheadCheck

pytestmark = [
    pytest.mark.filterwarnings("ignore:A step takes", "error:.*term by term"),
    pytest.mark.slow_on("spawn"),
]
small = partial(ising.optimizer, TNOptimizer, qubits=3, depth=1, cache=False)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Both workers are ready, and no other file's tasks have decided which of them holds what."""
    with safeexec.pool(2) as own:
        on_every_worker(own, jax.device_count, tmp_path_factory.mktemp("ready"))
        yield own


def test_every_executor_repeats_itself_and_agrees_with_this_process(ex):
    here, first, second = small(), small(executor=ex), small(executor=ex)
    for optimizer in (here, first, second):
        optimizer.optimize(3)
    assert first.losses == second.losses
    np.testing.assert_allclose(first.losses, here.losses, atol=1e-4)


def test_a_raw_executor_is_wrapped_and_left_open():
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert ising.step(small(executor=threads))[0] == pytest.approx(ising.step(small())[0], abs=1e-5)
        assert threads.submit(abs, -1).result() == 1


def test_a_warm_step_sends_each_worker_one_vector(pool):
    optimizer = small(executor=pool)
    ising.step(optimizer)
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


def test_a_killed_worker_does_not_change_the_run():
    with safeexec.pool(2) as pool:
        undisturbed = small(executor=pool)
        undisturbed.optimize(4)
        victim = pool.submit(os.getpid).result()

        def kill(optimizer):
            if optimizer.nevals == 2:
                os.kill(victim, signal.SIGKILL)

        disturbed = small(executor=pool, callback=kill)
        disturbed.optimize(4)
    assert len(disturbed.losses) > 2
    assert disturbed.losses == undisturbed.losses


def test_a_slower_executor_is_reported_once_with_both_figures(pool):
    optimizer = small(executor=pool)
    with pytest.warns(SafeExecWarning, match=r"[\d.]+ ms on this executor .* [\d.]+ ms in-process") as caught:
        optimizer.optimize(10)
    assert [warning.category for warning in caught].count(SafeExecWarning) == 1


def test_a_faster_executor_is_not_reported():
    check = OverheadCheck()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(10):
            check.note(0.6, [Result(0.0, np.zeros(1), 0.5)] * 2)
    assert not caught
