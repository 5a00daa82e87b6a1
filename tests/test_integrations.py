"""Libraries that take an executor, each with a jitted task that must compile once."""

import asyncio
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import probes
import psutil
import pytest
from checks import until
from probes import TraceLog

import safeexec
import safeexec.joblib


@pytest.fixture
def bowl(pool, tmp_path, request):
    """A jit with its minimum at (1, 1). After the test, checks that it ran on the pool, compiled once."""
    log, tag = TraceLog(tmp_path), float(sum(request.node.name.encode()))
    before = pool.stats()
    yield jax.jit(lambda x: log() or jnp.minimum(jnp.sum((x - 1) ** 2), tag))
    log.assert_once_per_process()
    assert f"{os.getpid()} f" not in log.counts()
    assert pool.stats().tasks - before.tasks > 1
    assert pool.stats().compiles - before.compiles == 1


POINTS = [np.float32([n, 1]) for n in range(6)]
DEPTHS = [1, 0, 1, 4, 9, 16]


def test_joblib_on_a_given_executor(pool, bowl):
    import joblib

    with joblib.parallel_config(backend="safeexec", executor=pool):
        assert joblib.Parallel()(joblib.delayed(bowl)(x) for x in POINTS) == DEPTHS
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(divmod)(1, n) for n in range(4))
        assert list(joblib.Parallel(return_as="generator")(joblib.delayed(bowl)(x) for x in POINTS)) == DEPTHS


@pytest.mark.slow
def test_scikit_learn_keeps_its_workers_between_calls(tmp_path):
    import joblib
    from sklearn.base import BaseEstimator
    from sklearn.model_selection import cross_val_score

    log = TraceLog(tmp_path)
    mean = jax.jit(lambda y: log() or y.mean())

    class Mean(BaseEstimator):
        def fit(self, x, y):
            self.mean_ = float(mean(y))
            return self

        def score(self, x, y):
            return self.mean_

    x, y = np.zeros((8, 1)), np.arange(8.0)
    with joblib.parallel_config(backend="safeexec"):
        scores = [cross_val_score(Mean(), x, y, cv=4, n_jobs=2) for _ in range(3)]
    safeexec.joblib._reusable.latest.shutdown()
    safeexec.joblib._reusable.latest = None
    assert f"{os.getpid()} f" not in log.counts()
    log.assert_once_per_process()
    np.testing.assert_allclose(scores, [cross_val_score(Mean(), x, y, cv=4)] * 3)


def test_joblib_ends_what_is_running_after_an_error(tmp_path):
    import joblib

    def task(number):
        if number:
            probes.spin(tmp_path)
        while not probes.holders(tmp_path):
            time.sleep(0.01)
        return 1 / 0

    with safeexec.pool(2) as ex, joblib.parallel_config(backend="safeexec", executor=ex):
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel(batch_size=1)(joblib.delayed(task)(n) for n in range(2))
        until(lambda: not psutil.pid_exists(probes.holders(tmp_path)[0]))
        assert joblib.Parallel()(joblib.delayed(abs)(-n) for n in range(4)) == [0, 1, 2, 3]


def test_joblibs_initializer_runs_on_each_worker(pool):
    import joblib

    def read(**options):
        return set(joblib.Parallel(2, **options)(joblib.delayed(os.getenv)("MARK") for _ in range(6)))

    def mark(value):
        os.environ["MARK"] = value

    with joblib.parallel_config(backend="safeexec", initializer=mark, initargs=("block",)):
        assert read() == {"block"}
        assert read(initializer=mark, initargs=("call",)) == {"call"}
    safeexec.joblib._reusable.latest.shutdown()
    safeexec.joblib._reusable.latest = None
    with (
        joblib.parallel_config(backend="safeexec", executor=pool),
        pytest.raises(ValueError, match="initializer"),
    ):
        read(initializer=mark, initargs=("call",))


def test_joblibs_later_batches_keep_the_callers_settings(pool):
    import joblib

    with joblib.parallel_config(backend="safeexec", executor=pool), jax.enable_x64(True):
        wide = joblib.Parallel(batch_size=1)(
            joblib.delayed(lambda: jax.config.jax_enable_x64)() for _ in range(20)
        )
    assert wide == [True] * 20


def test_dask_compute(pool, bowl):
    import dask

    assert list(dask.compute(*(dask.delayed(bowl, name="bowl")(x) for x in POINTS), scheduler=pool)) == DEPTHS


def test_scipy_workers(pool, bowl):
    from scipy.optimize import differential_evolution

    options = {"maxiter": 12, "updating": "deferred", "polish": False, "rng": 0}
    result = differential_evolution(bowl, [(-3, 3)] * 2, workers=pool.map, **options)
    np.testing.assert_allclose(result.x, 1, atol=0.1)


def test_asyncio(pool, bowl):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, bowl, x) for x in POINTS))

    assert asyncio.run(main()) == DEPTHS


def test_cotengra(pool, bowl):
    import cotengra

    class Objective(cotengra.scoring.FlopsObjective):
        def __call__(self, trial):
            return super().__call__(trial) + float(bowl(POINTS[1]))

    inputs, output, _, sizes = cotengra.utils.lattice_equation([3, 3], seed=0)
    options = {"methods": ["greedy"], "max_repeats": 8, "optlib": "random", "minimize": Objective()}
    optimizer = cotengra.HyperOptimizer(parallel=pool, **options)
    assert optimizer.search(inputs, output, sizes).is_complete()
    assert len(optimizer.scores) == 8


def test_emcee(pool, bowl):
    import emcee

    start = np.random.default_rng(0).normal(size=(8, 2))
    sampler = emcee.EnsembleSampler(8, 2, lambda x: -float(bowl(x)), pool=pool)
    sampler.run_mcmc(start, 10)
    expected = -((sampler.get_chain() - 1) ** 2).sum(-1)
    np.testing.assert_allclose(sampler.get_log_prob(), expected, rtol=1e-4, atol=1e-5)
