"""Forks, callbacks, Ctrl-C and tight limits: every future ends, with its own task's outcome."""

import os
import sys
import threading
from concurrent.futures import BrokenExecutor

import engines
import probes
import pytest
from checks import ctrl_c_at, occupy, run_script
from engines import opened

import safeexec

pytestmark = pytest.mark.slow_on("spawn")


@pytest.mark.parametrize("ending", ["return", "exit", "raise"])
def test_a_fork_inside_a_task_never_replies(remote, ending):
    def fork():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return {"return": str, "exit": lambda: sys.exit(7), "raise": lambda: 1 / 0}[ending]()

    futures = [remote.submit(fork), *(remote.submit(abs, -n) for n in range(12))]
    assert [future.result() for future in futures] == [
        {"return": 0, "exit": 7, "raise": 1}[ending],
        *range(12),
    ]


@pytest.mark.parametrize("backend", ["pool", "loky", "dask", "thread"])
@pytest.mark.slow_on("dask")
def test_a_fork_of_the_driver_is_told_so_and_harms_nothing(backend, tmp_path):
    script = """
        import os, sys, engines, numpy, probes, safeexec

        if __name__ == "__main__":
            with engines.opened(sys.argv[1], 1) as ex:
                futures = [ex.submit(probes.hold, ".", "a"), ex.submit(numpy.sum, numpy.ones(10**5))]
                if os.fork() == 0:
                    for use in (futures[1].result, lambda: ex.submit(int), lambda: ex.map(abs, [1])):
                        try:
                            use()
                        except safeexec.SafeExecError as error:
                            print("forked from" in str(error))
                    ex.shutdown()
                    with safeexec.pool(1) as own:
                        print(own.submit(abs, -1).result(), flush=True)
                    os._exit(0)
                os.wait()
                probes.release(".")
                print(*[future.result() for future in futures])
    """
    assert run_script(script, tmp_path, backend).split() == ["True"] * 3 + ["1", "a", "100000.0"]


def test_a_pool_that_has_not_started_serves_a_fork_too(tmp_path):
    script = """
        import os, safeexec

        with safeexec.pool(1) as ex:
            if os.fork():
                os.wait()
            print(ex.submit(os.getppid).result() == os.getpid())
    """
    assert run_script(script, tmp_path).split() == ["True", "True"]


def test_a_callback_may_shut_the_executor_down(ex, tmp_path):
    view, returned = safeexec.wrap(ex, owns=False), threading.Event()
    futures = occupy(view, tmp_path) + [view.submit(abs, n) for n in range(5)]
    futures[0].add_done_callback(lambda _: (view.shutdown(), returned.set()))
    probes.release(tmp_path)
    assert returned.wait(60)
    assert [future.result(60) for future in futures] == [0, 1, *range(5)]


def test_a_callback_that_exits_costs_no_other_task(ex, tmp_path):
    held = occupy(ex, tmp_path)
    held[0].add_done_callback(sys.exit)
    later = [ex.submit(abs, n) for n in range(5)]
    probes.release(tmp_path)
    assert [future.result(60) for future in (*held, *later)] == [0, 1, *range(5)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It may strike a finaliser.
@pytest.mark.parametrize("use", ["submit", "map"])
@pytest.mark.parametrize("backend", ["pool", "loky", "dask", "thread"])
@pytest.mark.slow_on("dask", unless="submit")
def test_ctrl_c_at_any_point_of_a_submit_leaves_the_executor_whole(backend, use):
    with opened(backend, 1) as ex:
        for step in range(10_000):
            with ctrl_c_at(step) as struck:
                ex.submit(abs, 1) if use == "submit" else ex.map(abs, range(3))
            if not struck:
                break
        assert step > 15
        assert ex.submit(abs, -1).result(60) == 1


def test_shutdown_waits_after_a_caught_ctrl_c(tmp_path):
    ex = safeexec.pool(1)
    (held,) = occupy(ex, tmp_path, 1)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        threading.Timer(0.1, probes.release, [tmp_path]).start()
        ex.shutdown()
    assert held.result(0) == 0


LIMITED = """
    import errno, os, resource, socket, sys, time, numpy, engines, safeexec

    def round_trip(ex):
        array = numpy.arange(2_000_000)
        assert (ex.submit(numpy.negative, array).result(60) == -array).all()
        assert ex.submit(numpy.sum, ex.put(array)).result(60) == array.sum()
"""


@pytest.mark.parametrize("backend", ["pool", "loky"])
def test_a_default_socket_timeout_and_a_small_limit_on_files(backend, tmp_path):
    script = """
    socket.setdefaulttimeout(0.05)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with engines.opened(sys.argv[1], 1) as ex:
        ex.submit(time.sleep, 0.3).result(60)
        time.sleep(0.3)
        round_trip(ex)
        print(len(ex.stats().workers))
    """
    options = {"env": {"PYTHONDONTWRITEBYTECODE": "1"}}
    assert run_script(LIMITED + script, tmp_path, backend, **options).split() == ["1"]


def test_running_out_of_file_descriptors_is_named_and_passes(tmp_path):
    script = """
    def starved(use):
        hoard = []
        try:
            while True:
                hoard.append(os.dup(0))
        except OSError:
            try:
                use()
            except safeexec.SafeExecError as error:
                print("file descriptors" in str(error))
        for descriptor in hoard:
            os.close(descriptor)

    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with safeexec.pool(1) as ex:
        starved(lambda: ex.submit(int).result(60))
        round_trip(ex)
        starved(lambda: ex.submit(bytes, 10**7).result(60))
        starved(lambda: ex.restart() or ex.submit(bytes, 10**7).result(60))
        round_trip(ex)
    """
    assert run_script(LIMITED + script, tmp_path).split() == ["True"] * 3


@pytest.mark.slow
def test_workers_killed_while_they_start_do_not_end_the_pool(tmp_path):
    def start(deaths):
        if probes.count_runs(tmp_path) <= deaths:
            probes.die()

    with safeexec.pool(1, initializer=start, initargs=[14]) as ex:
        assert isinstance(ex.submit(abs, -1).exception(100), BrokenExecutor)
        assert ex.submit(abs, -1).result(100) == 1


def test_a_reply_to_another_request_is_refused():
    class Stuck(safeexec.Backend):
        def submit(self, fn, /, *payloads):
            return vars(self).setdefault("first", super().submit(fn, *payloads))

    with engines.raw("thread") as inner, safeexec.wrap(Stuck(inner)) as ex:
        assert ex.submit(abs, -1).result() == 1
        assert "another task's reply" in str(ex.submit(abs, -2).exception())
