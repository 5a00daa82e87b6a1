"""Large counts and sizes, with memory measured where it would grow."""

import gc
import tracemalloc
import warnings

import jax
import numpy as np
import psutil
import pytest

import safeexec
from safeexec._driver.futures import TaskFuture
from safeexec._driver.sending.task import Task

pytestmark = pytest.mark.slow_on("spawn", "dask", "loky")

MEGABYTE = 1 << 20


def resident():
    return psutil.Process().memory_info().rss


def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_ten_thousand_tasks_leave_nothing_behind(ex):
    tasks = ex.stats().tasks
    futures = [ex.submit(abs, -index) for index in range(10_000)]
    assert [future.result() for future in futures] == list(range(10_000))
    assert ex.stats().tasks - tasks == 10_000
    del futures
    gc.collect()
    assert sum(type(obj) in (Task, TaskFuture) for obj in gc.get_objects()) < 100


@pytest.mark.slow
def test_a_thousand_jits_in_bounded_memory(monkeypatch):
    monkeypatch.setenv("SAFEEXEC_CACHE_PROGRAMS", "100")
    sizes = []
    with safeexec.pool(1) as ex, warnings.catch_warnings(action="ignore"):
        for start in range(0, 1000, 100):
            futures = [ex.submit(jax.jit(lambda n=n: n)) for n in range(start, start + 100)]
            assert [future.result() for future in futures] == list(range(start, start + 100))
            sizes.append(ex.submit(lambda: gc.collect() * 0 + resident()).result())
        executables = ex.submit(lambda: len(jax.devices()[0].client.live_executables())).result()
        assert ex.stats().compiles == 1000
    assert executables <= 110
    assert sizes[-1] - sizes[2] < 100 * MEGABYTE


@pytest.mark.filterwarnings("ignore:.*keeps recompiling")
def test_a_worker_evicts_by_what_its_executables_hold(monkeypatch):
    def jit(n):  # It is sent as a few bytes, and its executable holds a constant of 4 MB.
        return jax.jit(lambda i: jax.numpy.asarray(np.random.default_rng(n).random(MEGABYTE, np.float32))[i])

    monkeypatch.setenv("SAFEEXEC_CACHE_BYTES", str(30 * MEGABYTE))
    with safeexec.pool(1, cache=False) as ex:
        for n in range(16):
            ex.submit(jit(n), 0).result()
        alive = ex.submit(lambda: gc.collect() * 0 + len(jax.devices()[0].client.live_executables())).result()
        traces = ex.stats().traces
        ex.submit(jit(15), 0).result()
        assert ex.stats().traces == traces
    assert 1 <= alive <= 8


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_a_gigabyte_crosses_the_pool_without_a_private_copy():
    array = np.ones(1 << 30, np.uint8)
    array[-1] = 7
    with safeexec.pool(1) as ex:
        tracemalloc.start()
        try:
            result = ex.submit(lambda x: x, array).result()
            _, allocated = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert ex.submit(peak).result() < array.nbytes + 300 * MEGABYTE
    assert allocated < 20 * MEGABYTE
    assert (result.shape, result[-1], int(result.sum())) == (array.shape, 7, array.size + 6)


@pytest.mark.slow
def test_many_large_results_do_not_use_up_file_descriptors(pool):
    pool.submit(int).result()
    before = psutil.Process().num_fds()
    futures = [pool.submit(np.negative, np.full(MEGABYTE, n % 100, np.int8)) for n in range(1200)]
    assert [future.result()[-1] for future in futures] == [-(n % 100) for n in range(1200)]
    assert psutil.Process().num_fds() - before < 5
