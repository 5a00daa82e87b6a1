"""Timeouts, retries, `interrupt`, `restart` and initializers."""

import concurrent.futures
import os
import time
from concurrent.futures import BrokenExecutor, CancelledError, Future

import probes
import psutil
import pytest
from checks import hide_files, occupy, until
from engines import opened

import safeexec


@pytest.fixture(scope="module", params=["pool", "dask", "multiprocessing"])
def mortal(request):
    """Two workers that a test may kill."""
    with opened(request.param) as ex:
        yield ex


def bystander(ex, folder):
    """A running task, which fails if it is run twice."""
    folder.mkdir()
    future = ex.submit(lambda: probes.hold(folder, "b") and probes.count_runs(folder, "ended"))
    until(lambda: probes.holders(folder))
    return future, probes.holders(folder)


def assert_unharmed(future, holders, folder):
    probes.release(folder)
    assert (future.result(60), probes.holders(folder)) == (1, holders)


def test_a_timeout_ends_its_task_alone_and_is_not_retried(mortal, tmp_path):
    other = bystander(mortal, tmp_path / "other")
    stuck = mortal.options(timeout=0.3, retries=2).submit(
        lambda: probes.count_runs(tmp_path) and probes.spin(tmp_path)
    )
    queued = mortal.submit(abs, -1)
    error = stuck.exception(100)
    assert isinstance(error, TimeoutError)
    assert isinstance(error, safeexec.SafeExecError)
    assert "in spin" in error.__notes__[0]
    assert (queued.result(100), probes.count_runs(tmp_path)) == (1, 2)
    assert_unharmed(*other, tmp_path / "other")


def test_a_timeout_counts_from_the_start_of_the_call(pool, tmp_path):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.2,)

    occupy(pool, tmp_path)
    future = pool.options(timeout=1).submit(str, SlowToLoad())
    probes.release(tmp_path)
    assert future.result() == "None"


def test_a_crash_under_a_timeout_is_a_crash(mortal):
    assert isinstance(
        mortal.options(timeout=100, retries=0).submit(probes.die).exception(100), safeexec.WorkerDiedError
    )


def test_retries(mortal, tmp_path):
    assert mortal.options(retries=1).submit(probes.die_once, tmp_path).result(100) == "survived"


def test_interrupt_ends_a_running_task_alone(mortal, tmp_path):
    other = bystander(mortal, tmp_path / "other")
    stuck = mortal.submit(probes.spin, tmp_path)
    (worker,) = until(lambda: probes.holders(tmp_path))
    waiting, queued = mortal.submit(int), mortal.submit(abs, -1)
    assert mortal.interrupt(waiting)
    assert mortal.interrupt(stuck)
    assert waiting.done()
    with pytest.raises(CancelledError, match="interrupt"):
        stuck.result(0)
    assert queued.result(100) == 1
    assert not mortal.interrupt(queued)
    until(lambda: not psutil.pid_exists(worker))
    assert_unharmed(*other, tmp_path / "other")


def test_interrupting_a_task_queued_at_a_worker_spares_the_one_before_it(tmp_path):
    def task(number):
        return (
            probes.hold(tmp_path, "a", number) if number == 100 else probes.count_runs(tmp_path, str(number))
        )

    with safeexec.pool(1) as ex:
        futures = [ex.submit(task, number) for number in range(300)]
        until(lambda: probes.holders(tmp_path))
        assert ex.interrupt(futures.pop(101))
        probes.release(tmp_path)
        assert [future.result() for future in futures] == [1] * 100 + [100] + [1] * 198
    assert not (tmp_path / "101").exists()


def test_interrupt_inside_xla(tmp_path):
    def endless():
        import jax

        compiled = (
            jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * x, x)).lower(1.0).compile()
        )
        probes.announce(tmp_path, "a")
        return compiled(1.0)

    with safeexec.pool(1) as ex:
        future = ex.submit(endless)
        until(lambda: probes.holders(tmp_path))
        assert ex.interrupt(future)
        assert ex.submit(os.getpid).result(100) not in probes.holders(tmp_path)


@pytest.mark.parametrize("mortal", ["pool", "dask"], indirect=True)
def test_restart_ends_running_tasks_and_keeps_waiting_ones(mortal, tmp_path):
    running = occupy(mortal, tmp_path)
    waiting = [mortal.submit(os.getpid) for _ in range(4)]
    mortal.restart()
    assert all(isinstance(future.exception(60), CancelledError) for future in running)
    assert {future.result(100) for future in waiting}.isdisjoint(probes.holders(tmp_path))


@pytest.mark.slow
def test_on_a_dask_worker_with_threads_and_no_shared_files_a_timeout_runs_alone(tmp_path):
    with opened("dask", workers=1, threads=2) as ex:
        hide_files(ex)
        other = bystander(ex, tmp_path / "other")
        stuck = ex.options(timeout=0.3).submit(time.sleep, 100)
        assert ex.stats().tasks == 1
        assert_unharmed(*other, tmp_path / "other")
        assert isinstance(stuck.exception(100), TimeoutError)


@pytest.mark.parametrize("backend", ["loky", "thread"])
def test_engines_without_control_say_so(shared_executors, backend, tmp_path):
    ex = shared_executors(backend)
    (held,) = occupy(ex, tmp_path, 1)
    uses = [ex.restart, lambda: ex.interrupt(held)]
    uses += [ex.kill_workers, ex.terminate_workers] if backend == "thread" else []
    uses += [lambda o=o: ex.options(**o) for o in ({"timeout": 1}, {"retries": 1}, {"resources": {"GPU": 1}})]
    for use in uses:
        with pytest.raises(safeexec.SafeExecError, match=r"is not supported on a .*It works on"):
            use()
    probes.release(tmp_path)
    assert held.result() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": "1"},
        {"timeout": float("nan")},
        {"retries": -1},
        {"resources": "GPU"},
        {"resources": {"GPU": 1}},
    ],
)
def test_options_are_checked(pool, options):
    with pytest.raises(safeexec.SafeExecError, match=next(iter(options))):
        pool.options(**options)


def test_options_share_the_workers_and_outlive_nothing(pool):
    with pool.options(retries=1).options(timeout=100) as ex:
        assert list(ex.map(abs, [-1, -2])) == [1, 2]
        assert ex.stats().tasks == pool.stats().tasks
    assert pool.submit(abs, -1).result() == 1
    with pytest.raises(safeexec.SafeExecError, match="this executor"):
        pool.interrupt(Future())


def test_the_initializer_runs_once_on_each_worker_and_on_replacements(tmp_path):
    def start(value):
        os.environ["MARK"] = f"{value} {probes.count_runs(tmp_path)}"

    with safeexec.pool(1, initializer=start, initargs=("run",)) as ex:
        marks = [ex.submit(os.getenv, "MARK").result() for _ in range(2)]
        ex.submit(probes.die).exception()
        marks.append(ex.submit(os.getenv, "MARK").result())
        ex.restart()
        marks.append(ex.submit(os.getenv, "MARK").result())
    assert marks == ["run 1", "run 1", "run 2", "run 3"]


def test_a_failing_initializer_is_quoted_and_restart_tries_again(tmp_path):
    with safeexec.pool(1, initializer=(tmp_path / "table").read_text) as ex:
        error = ex.submit(abs, -1).exception(100)
        assert isinstance(error, BrokenExecutor)
        assert "FileNotFoundError" in str(error)
        (tmp_path / "table").touch()
        ex.restart()
        assert ex.submit(abs, -1).result(100) == 1


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
@pytest.mark.parametrize("backend", ["pool", "spawn"])
def test_ending_the_workers_ends_every_future_and_the_executor(backend, method, tmp_path):
    if backend == "spawn" and not hasattr(concurrent.futures.ProcessPoolExecutor, method):
        pytest.skip("new in Python 3.14")
    with opened(backend, 1) as ex:
        (running,) = occupy(ex, tmp_path, 1)
        waiting = [ex.submit(int) for _ in range(8)]
        getattr(ex, method)()
        assert isinstance(running.exception(60), BrokenExecutor)
        assert waiting[-1].cancelled()
        with pytest.raises(RuntimeError, match="shutdown"):
            ex.submit(int)
    until(lambda: not psutil.pid_exists(probes.holders(tmp_path)[0]))


@pytest.mark.skipif(not hasattr(concurrent.futures, "InterpreterPoolExecutor"), reason="new in Python 3.14")
def test_a_pool_of_interpreters_is_refused_by_name():
    with pytest.raises(safeexec.UnsupportedError, match="InterpreterPoolExecutor"):
        safeexec.wrap(concurrent.futures.InterpreterPoolExecutor(1))


@pytest.mark.slow
def test_a_timeout_covers_what_jax_is_still_computing_when_the_call_returns():
    def endless():
        import jax

        ones = jax.numpy.ones((500, 500))
        return jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ x / 500, x))(ones)

    with safeexec.pool(1) as ex:
        assert isinstance(ex.options(timeout=15).submit(endless).exception(100), TimeoutError)
