"""`multiprocessing.Pool`, loky's reducers, and a third party's back end that addresses its workers."""

import os
import threading
from concurrent.futures import BrokenExecutor, Future
from multiprocessing.pool import ThreadPool

import jax
import probes
import pytest
from checks import occupy, run_script
from engines import opened, raw
from probes import TraceLog

import safeexec


def test_a_multiprocessing_pool_compiles_once_and_is_closed():
    with raw("multiprocessing") as inner:
        with safeexec.wrap(inner) as ex:
            assert list(ex.map(jax.jit(lambda x: -x), range(6))) == [0, -1, -2, -3, -4, -5]
            assert (ex.size, ex.stats().compiles) == (2, 1)
        with pytest.raises(ValueError, match="not running"):
            inner.apply(int)


def test_terminating_a_multiprocessing_pool_ends_every_future(tmp_path):
    with raw("multiprocessing", 1) as inner:
        ex = safeexec.wrap(inner)
        futures = [*occupy(ex, tmp_path, 1), ex.submit(int)]
    assert all(isinstance(future.exception(60), safeexec.SafeExecError) for future in futures)


def test_a_multiprocessing_pool_that_forked_a_running_jax_is_replaced(tmp_path):
    script = """
        import multiprocessing, safeexec, jax.numpy as jnp

        matrix = jnp.ones((300, 300)) @ jnp.ones((300, 300))
        with safeexec.wrap(multiprocessing.get_context("fork").Pool(1)) as ex:
            print(ex.submit(lambda: float((matrix @ matrix)[0, 0])).result(timeout=60))
    """
    assert float(run_script(script, tmp_path)) == 300**3


def test_a_multiprocessing_thread_pool():
    with safeexec.wrap(ThreadPool(2)) as ex, jax.enable_x64(True):
        assert ex.submit(lambda: (os.getpid(), jax.config.jax_enable_x64)).result() == (os.getpid(), True)


class Addressing(safeexec.Backend):
    """One executor for each worker. It reports a death, and leaves that worker's futures open."""

    retries = 1

    @property
    def workers(self):
        return len(self.executor)

    def connect(self, roster):
        self.roster = roster
        for worker in self.executor:
            roster.joined(worker)

    def submit_to(self, worker, fn, /, *payloads, **hints):
        def relay(inner):
            if isinstance(inner.exception(), BrokenExecutor):
                self.roster.left(worker, "its pool broke")
            else:
                future.set_result(inner.result())

        future = Future()
        worker.submit(fn, *payloads).add_done_callback(relay)
        return future

    def shutdown(self, wait=True):
        for worker in self.executor:
            worker.shutdown(wait)


def test_a_third_party_back_end_addresses_workers_and_reports_a_death(tmp_path):
    log = TraceLog(tmp_path)
    double = jax.jit(lambda x: log() or 2 * x)
    with raw("loky", 1) as first, raw("loky", 1) as second, safeexec.wrap(Addressing([first, second])) as ex:
        assert [ex.submit(double, x).result() for x in range(6)] == [0, 2, 4, 6, 8, 10]
        assert log.counts().total() == 1
        assert ex.submit(probes.die_once, tmp_path).result(100) == "survived"
        with pytest.raises(safeexec.SafeExecError, match="not supported"):
            ex.options(timeout=1)


class Guarded:
    def __init__(self, trips):
        self.trips, self.lock = trips, threading.Lock()


class Registered(Guarded):
    pass


@pytest.mark.slow
def test_the_reducers_of_a_loky_pool_serve_its_tasks_alone(monkeypatch):
    from loky.backend import reduction

    monkeypatch.setitem(reduction._dispatch_table, Registered, lambda obj: (Registered, ("registered",)))
    reducers = {
        "job_reducers": {Guarded: lambda obj: (Guarded, (obj.trips + " there",))},
        "result_reducers": {Guarded: lambda obj: (Guarded, (obj.trips + " and back",))},
    }
    captured = Guarded("captured")
    with opened("loky", 1, **reducers) as ex, opened("loky", 1) as other:
        assert ex.submit(lambda objs: objs[0], [Guarded("sent")]).result().trips == "sent there and back"
        assert ex.submit(lambda: captured.trips).result() == "captured there"
        assert other.submit(getattr, Registered(""), "trips").result() == "registered"
        with pytest.raises(safeexec.SendError, match="lock"):
            other.submit(id, captured).result()
