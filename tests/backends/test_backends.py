"""Forking pools, unknown executors, third-party back ends and the environment of `pool()`."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Executor, Future

import jax
import numpy as np
import probes
import pytest
from checks import hide_files, run_script, start_script, until
from engines import LOOPBACK, raw
from probes import TraceLog

import safeexec
from safeexec._backends.pool import cores_and_devices

FORKING = """
    import multiprocessing, os, sys
    from concurrent.futures import ProcessPoolExecutor
    import safeexec
    import jax.numpy as jnp

    def total():
        return float((jnp.ones((300, 300)) @ jnp.ones((300, 300)))[0, 0]), os.environ["MARK"], os.getpid()

    def mark(value):
        os.environ["MARK"] = value

    inner = ProcessPoolExecutor(2, multiprocessing.get_context("fork"), mark, ("marked",))
    for event in sys.argv[1:]:
        inner.submit(int).result() if event == "fork" else jnp.ones(3).sum()
    with safeexec.wrap(inner) as ex:
        value, marked, pid = ex.submit(total).result(timeout=100)
        print(value, marked, "own" if pid in inner._processes else "sibling", ex.size)
"""


@pytest.mark.parametrize(
    ("history", "workers"), [("", "own"), ("jax", "sibling"), ("fork jax", "own"), ("jax fork", "sibling")]
)
def test_a_forking_pool_never_runs_on_a_copy_of_a_live_jax(history, workers, tmp_path):
    assert run_script(FORKING, tmp_path, *history.split()).split() == ["300.0", "marked", workers, "2"]


FORKSERVER = """
    import multiprocessing, os
    from concurrent.futures import ProcessPoolExecutor
    import jax.numpy as jnp
    import safeexec

    matrix = jnp.ones((300, 300)) @ jnp.ones((300, 300))

    if __name__ == "__main__":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["script"])  # as Python 3.14 does by itself
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        with safeexec.wrap(ProcessPoolExecutor(1, context)) as ex:
            print(ex.submit(lambda: float((matrix @ matrix)[0, 0])).result(timeout=60))
"""


@pytest.mark.slow
def test_a_fork_server_that_has_started_jax_is_not_used(tmp_path):
    assert float(run_script(FORKSERVER, tmp_path)) == 300**3


class Inline(Executor):
    """Runs each call at once, in this process."""

    def __init__(self):
        self.calls = []

    def submit(self, fn, /, *args, **kwargs):
        self.calls.append((fn, args, kwargs))
        future = Future()
        future.set_result(fn(*args, **kwargs))
        return future


def test_any_executor_sees_one_importable_function_and_bytes(tmp_path):
    class Settings:
        level = 1

    log, inner, method = TraceLog(tmp_path), Inline(), Settings.__init__
    with safeexec.wrap(inner) as ex:
        for x in range(3):
            assert ex.submit(jax.jit(lambda x: log() or x + Settings.level), x=x).result() == x + 1
        assert ex.stats().traces == 1
    log.assert_once_per_process()
    assert Settings.__init__ is method
    assert jax.config.jax_compilation_cache_dir is None
    assert {(fn.__module__, *map(type, args), *kwargs) for fn, args, kwargs in inner.calls} == {
        ("safeexec._worker", bytes)
    }


def test_dask_workers_inside_the_drivers_process():
    from distributed import Client

    client = Client(n_workers=1, processes=False, set_as_default=False, **LOOPBACK)
    with client, safeexec.wrap(client) as ex, jax.enable_x64(True):
        assert ex.submit(jax.jit(lambda x: x + 1e-12), 1.0).result() == 1 + 1e-12
    assert not jax.config.jax_enable_x64


def test_workers_without_the_drivers_files_ask_for_the_program(tmp_path):
    with raw("loky", workers=1) as inner, safeexec.wrap(inner) as ex:
        hide_files(ex)
        double = jax.jit(lambda x: 2 * x)
        assert [ex.submit(double, x).result() for x in range(3)] == [0, 2, 4]
        assert ex.stats().traces == 1
        held = ex.submit(probes.hold, tmp_path, "a")
        until(lambda: probes.holders(tmp_path))
        orphan = ex.submit(jax.jit(lambda x: 3 * x), 1)
        inner.shutdown(wait=False)
        probes.release(tmp_path)
        assert held.result() == "a"
        assert "closed before" in str(orphan.exception(timeout=60))


def test_a_third_party_adds_a_back_end_by_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "pool_backend.py").write_text(
        textwrap.dedent("""
        import concurrent.futures, multiprocessing.pool, safeexec

        class PoolBackend(safeexec.Backend):
            @classmethod
            def accepts(cls, executor):
                return isinstance(executor, multiprocessing.pool.Pool)

            def submit(self, fn, /, *payloads):
                future = concurrent.futures.Future()
                future.set_running_or_notify_cancel()
                self.executor.apply_async(fn, payloads, {}, future.set_result, future.set_exception)
                return future

            def shutdown(self, wait=True):
                self.executor.close()
                self.executor.join()
        """)
    )
    info = tmp_path / "pool_backend-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pool-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[safeexec.backends]\nbad = absent:X\nmp = pool_backend:PoolBackend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import multiprocessing

    with multiprocessing.get_context("spawn").Pool(1) as inner:
        with pytest.warns(UserWarning, match="'bad' is skipped"):
            ex = safeexec.wrap(inner)
        with ex:
            assert list(ex.map(jax.jit(lambda x: -x), range(3))) == [0, -1, -2]
            assert ex.stats().compiles == 1
        with pytest.raises(ValueError, match="not running"):
            inner.apply(int)


def test_pool_divides_the_cores(monkeypatch):
    def blas_threads():
        import threadpoolctl

        np.ones((2, 2)) @ np.ones((2, 2))
        return {info["num_threads"] for info in threadpoolctl.threadpool_info()}, os.environ["PJRT_NPROC"]

    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"):
        monkeypatch.delenv(variable, raising=False)
    with safeexec.pool() as ex:
        assert ex.size == cores_and_devices.cores()
        assert ex.submit(blas_threads).result() == ({1}, "1")
    assert cores_and_devices.for_workers(1, None, [])[0]["PJRT_NPROC"] == str(cores_and_devices.cores())
    with safeexec.pool(1, initializer=os.putenv, initargs=("OMP_NUM_THREADS", "1")) as ex:
        assert ex.submit(blas_threads).result()[0] == {1}
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert cores_and_devices.for_workers(2, None, [])[1]["OMP_NUM_THREADS"] == "7"


def test_pool_ends_without_a_warning(tmp_path):
    script = """
        import logging, safeexec

        with safeexec.pool(1) as ex:
            ex.submit(logging.getLogger("quiet").info, "").result()
    """
    with start_script(script, tmp_path, flags=["-X", "dev", "-W", "error"]) as process:
        assert process.communicate(timeout=100) == ("", "")


@pytest.mark.slow
def test_shutdown_waits_for_the_threads_that_a_task_left_running(tmp_path):
    with safeexec.pool(1) as ex:
        ex.submit(lambda: threading.Timer(5, (tmp_path / "saved").touch).start()).result()
    assert (tmp_path / "saved").exists()


def test_pool_frees_a_dropped_handle_that_it_had_to_send_itself():
    def cached():
        from safeexec._serialize.loading import blob_cache

        return max(len(entry.data) for entry in blob_cache.shared()._recent.values())

    with safeexec.pool(1) as ex:
        hide_files(ex)
        handle = ex.put(np.ones(10**6))
        assert ex.submit(np.max, handle).result() == 1
        assert ex.submit(cached).result() == 8 * 10**6
        del handle
        until(lambda: ex.submit(cached).result() < 10**6)


@pytest.mark.slow
def test_workers_on_another_cpu_share_no_executable(tmp_path):
    """Each of two workers reports a different CPU, as two kinds of node on one file system would."""
    script = """
        import os, jax, probes, safeexec, checks, engines
        from safeexec._system import this_process

        def disguise():
            this_process.cpu_signature = lambda: f"cpu-{os.getpid()}"

        with engines.opened("loky", initializer=disguise) as ex:
            double = jax.jit(lambda x: 2 * x)
            print(*checks.on_every_worker(ex, lambda: double(1), "."), ex.stats().compiles)
            print(ex.submit(double.lower(1).compile(), 1).exception())
    """
    counts, error = run_script(script, tmp_path).splitlines()
    assert counts == "2 2 2"
    assert "cannot run on" in error
    assert "Send the jit" in error


def test_import_starts_and_loads_nothing_heavy():
    check = "import sys, safeexec; print(*{'jax', 'dask', 'distributed', 'quimb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == ""
