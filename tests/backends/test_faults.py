"""Workers and drivers that die, and caches that lose their entries."""

import os
import signal
import threading
from concurrent.futures import BrokenExecutor, wait

import jax
import numpy as np
import probes
import psutil
import pytest
from checks import start_script, until
from engines import opened

import safeexec


@pytest.mark.parametrize("backend", ["pool", "dask"])
@pytest.mark.parametrize("moment", ["task", "compile"])
def test_work_moves_when_its_worker_is_killed(backend, moment, tmp_path):
    def die_in_compile(event, **details):
        if event == "/jax/compilation_cache/compile_requests_use_cache":
            probes.die_once(tmp_path)

    double = jax.jit(lambda x: 2 * x)

    def task(x):
        if moment == "compile":
            jax.monitoring.register_event_listener(die_in_compile)
        else:
            probes.die_once(tmp_path)
        return double(x)

    with opened(backend, **({"retries": 1} if backend == "pool" else {})) as ex:
        assert list(ex.map(task, range(6))) == [0, 2, 4, 6, 8, 10]
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("killer", "cause"),
    [((probes.die,), "SIGKILL"), ((probes.die, signal.SIGSEGV), "SIGSEGV"), ((os._exit, 3), "status 3")],
)
def test_a_task_that_always_kills_its_worker_fails_alone(killer, cause, tmp_path):
    def task():
        with (tmp_path / "attempts").open("a") as file:
            file.write("x")
        killer[0](*killer[1:])

    with safeexec.pool(2, retries=2) as ex:
        futures = [ex.submit(task) if index == 50 else ex.submit(abs, index) for index in range(100)]
        error = futures.pop(50).exception()
        assert isinstance(error, safeexec.SafeExecError)
        assert cause in str(error)
        assert [future.result() for future in futures] == [*range(50), *range(51, 100)]
    assert (tmp_path / "attempts").read_text() == "xxx"


def test_by_default_nothing_is_rerun_and_tasks_queued_at_the_worker_survive(tmp_path):
    def task(index):
        return probes.die_once(tmp_path) if index == 200 else index

    with safeexec.pool(1) as ex:
        futures = [ex.submit(task, index) for index in range(400)]
        assert [index for index, future in enumerate(futures) if future.exception()] == [200]


def test_a_worker_killed_while_idle_costs_no_task():
    with safeexec.pool(1) as ex:
        workers = []
        for _ in range(3):
            workers.append(ex.submit(os.getpid).result())
            os.kill(workers[-1], signal.SIGKILL)
        assert ex.submit(abs, -1).result() == 1
        assert len(set(workers)) == 3


def test_a_worker_whose_fork_outlives_it_is_still_missed():
    def task():
        if os.fork() == 0:
            signal.pause()
        probes.die()

    with safeexec.pool(1) as ex:
        assert "SIGKILL" in str(ex.submit(task).exception(timeout=60))


def test_on_dask_a_task_that_always_kills_fails_alone():
    import dask.config

    with dask.config.set({"distributed.scheduler.allowed-failures": 1}), opened("dask") as ex:
        killer, others = ex.submit(probes.die), [ex.submit(abs, index) for index in range(10)]
        assert "2 attempts" in str(killer.exception())
        assert [future.result() for future in others] == list(range(10))


def test_workers_that_cannot_start_end_every_future(monkeypatch):
    with safeexec.pool(1) as ex:
        ex.submit(int).result()  # Started now, so that only the second pool's workers are misconfigured.
        monkeypatch.setenv("PYTHONHOME", "/nowhere")
        with safeexec.pool(1) as broken:
            assert "while starting" in str(broken.submit(int).exception(timeout=60))
            with pytest.raises(BrokenExecutor):
                broken.submit(int)


@pytest.mark.parametrize("backend", ["loky", "spawn", "fork"])
def test_a_users_broken_pool_fails_every_pending_future(backend, tmp_path):
    jax.devices()
    with opened(backend) as ex:
        futures = [ex.submit(probes.hold, tmp_path, name) for name in range(16)]
        until(lambda: len(probes.holders(tmp_path)) == 2)
        assert futures.pop(10).cancel()
        os.kill(probes.holders(tmp_path)[0], signal.SIGKILL)
        assert not wait(futures, timeout=30).not_done
        assert all(isinstance(future.exception(), BrokenExecutor) for future in futures)
        with pytest.raises(BrokenExecutor):
            ex.submit(int)


@pytest.mark.slow_on("dask")
@pytest.mark.parametrize("backend", ["pool", "loky", "dask"])
def test_many_threads_and_a_cache_too_small(backend, monkeypatch):
    monkeypatch.setenv("SAFEEXEC_CACHE_PROGRAMS", "2")
    table = np.arange(20_000.0, dtype=np.float32)
    inner = jax.jit(lambda x: x + table[1])
    programs = [jax.jit(lambda x, n=n: n * inner(x)) for n in range(4)]
    results = {}

    def client(ex, number):
        futures = [ex.submit(programs[(number + i) % 4], 1.0) for i in range(8)]
        ex.submit(probes.evict)
        results[number] = [float(future.result()) for future in futures]

    with opened(backend) as ex, pytest.warns(UserWarning, match="keeps recompiling"):  # noqa: PT031
        threads = [threading.Thread(target=client, args=(ex, number)) for number in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert ex.stats().traces > len(programs) * 2  # so the workers did lose programs
    assert results == {number: [2.0 * ((number + i) % 4) for i in range(8)] for number in range(8)}


DRIVER = """
    import concurrent.futures, re, signal, subprocess, sys, numpy, safeexec

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.

    def task(name, ballast):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        open(f"started-{name}", "w").write("0")
        re.match("(a+)+$", "a" * 60 + "b")  # never returns, nor lets another thread run

    def work(ex):
        for future in [ex.submit(task, name, numpy.ones(10**6)) for name in range(4)]:
            future.result()

    if sys.argv[1] == "sibling":
        import jax, multiprocessing
        jax.devices()
        work(safeexec.wrap(concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))))
    elif sys.argv[1] == "with":
        with safeexec.pool(2) as ex:
            work(ex)
    else:
        ex = safeexec.pool(2)
        work(ex)
"""


@pytest.mark.parametrize(
    ("style", "number"),
    [
        ("with", signal.SIGINT),
        ("bare", signal.SIGINT),
        ("with", signal.SIGTERM),
        ("bare", signal.SIGKILL),
        ("sibling", signal.SIGKILL),
    ],
)
def test_an_interrupted_or_killed_driver_leaves_nothing(style, number, tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    options = {"env": {"TMPDIR": str(temporary)}, "start_new_session": True}
    with start_script(DRIVER, tmp_path, style, **options) as driver:
        family = [psutil.Process(driver.pid)]
        try:
            until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
            family += family[0].children(recursive=True)
            assert len(family) >= 6
            assert list(temporary.iterdir())
            os.killpg(driver.pid, number)
            until(lambda: not any(map(is_alive, family)) and not list(temporary.iterdir()), seconds=5)
        finally:
            for process in filter(is_alive, family):
                process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
