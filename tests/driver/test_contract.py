"""The `concurrent.futures.Executor` contract, the same on every back end."""

import gc
import itertools
import os
import threading
import time
from concurrent import futures as cf

import numpy as np
import probes
import psutil
import pytest
from checks import occupy, run_script, until
from engines import BACKENDS, opened, raw

import safeexec


def test_cancel_wakes_waiters_at_once_and_the_task_never_runs(ex, tmp_path):
    held = occupy(ex, tmp_path)
    try:
        queued = [ex.submit((tmp_path / f"ran-{index}").touch) for index in range(12)]
        assert type(queued[-1]).__mro__[1] is cf.Future
        assert held[0].running()
        assert not held[0].cancel()
        assert not queued[-1].running()
        threading.Timer(0.05, queued[-1].cancel).start()
        assert cf.wait(queued[-1:], timeout=30).done == {queued[-1]}
        assert queued[-2].cancel()
        assert queued[-2].cancel()
        assert list(cf.as_completed(queued[-2:-1], timeout=0)) == [queued[-2]]
    finally:
        probes.release(tmp_path)
    assert not cf.wait(held + queued, timeout=60).not_done
    assert {path.name for path in tmp_path.glob("ran-*")} == {f"ran-{index}" for index in range(10)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_shutdown_without_waiting_lets_work_finish_until_it_is_cancelled(backend, tmp_path):
    with opened(backend, workers=1) as ex:
        held = occupy(ex, tmp_path, workers=1)
        queued = [ex.submit(abs, -index) for index in range(12)]
        ex.shutdown(wait=False)
        with pytest.raises(RuntimeError, match="after shutdown"):
            ex.submit(int)
        assert not any(future.done() for future in held + queued)
        ex.shutdown(wait=False, cancel_futures=True)
        assert queued[-1].cancelled()
        probes.release(tmp_path)
        ex.shutdown()
        assert held[0].result(timeout=0) == 0
        assert all(f.cancelled() or f.result(timeout=0) == index for index, f in enumerate(queued))


@pytest.mark.parametrize("backend", BACKENDS)
def test_work_submitted_before_shutdown_is_all_done(backend):
    with opened(backend, workers=1) as ex:
        futures, mapped = [ex.submit(abs, -index) for index in range(20)], ex.map(abs, range(0, -500, -1))
        ex.shutdown(wait=False)
        assert [future.result(timeout=100) for future in futures] == list(range(20))
    assert list(mapped) == list(range(500))


@pytest.mark.parametrize("backend", ["loky", "spawn"])
@pytest.mark.parametrize("cancel_futures", [False, True])
@pytest.mark.slow_on("spawn")
def test_quick_tasks_that_share_a_round_trip_are_cancelled_and_finished_one_by_one(
    backend, cancel_futures, tmp_path
):
    with raw(backend, 1) as inner:
        ex = safeexec.wrap(inner, owns=False)
        for _ in range(10):  # It learns that they are quick.
            ex.submit(probes.count_runs, tmp_path).result()
        occupy(ex, tmp_path, 1)
        futures = [ex.submit(probes.count_runs, tmp_path, f"ran-{number}") for number in range(200)]
        assert len(inner._pending_work_items) < 100
        assert all(future.cancel() for future in futures[100::3])
        if cancel_futures:
            ex.shutdown(wait=False, cancel_futures=True)
            assert all(future.cancelled() for future in futures[20:])
        probes.release(tmp_path)
    assert not cf.wait(futures, timeout=60).not_done
    ran = {f"ran-{n}" for n, future in enumerate(futures) if not future.cancelled() and future.result() == 1}
    assert {path.name for path in tmp_path.glob("ran-*")} == ran
    assert cancel_futures or len(ran) == 166


def test_keywords_reach_the_function(ex):
    names = dict.fromkeys(["fn", "self", "key", "workers", "retries", "pure", "priority", "resources"], 1)
    assert ex.submit(lambda **given: given, **names).result() == names


def test_equal_calls_both_run(ex):
    assert len({future.result() for future in [ex.submit(os.urandom, 16) for _ in range(4)]}) == 4


@pytest.mark.parametrize("chunksize", [1, 3, 1000])
@pytest.mark.parametrize("count", [0, 7, 300])
def test_map(ex, chunksize, count):
    assert list(ex.map(pow, range(count), [2] * 400, chunksize=chunksize)) == [n * n for n in range(count)]


@pytest.mark.parametrize("chunksize", [1, 7])
def test_map_yields_what_came_before_an_error(ex, chunksize):
    results, seen = ex.map(lambda n: [1 // (n - 150)], range(200), chunksize=chunksize), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(results)
    assert len(seen) == 150


@pytest.mark.parametrize("count", [4, 200])
def test_map_times_out(ex, count, tmp_path):
    folder = str(tmp_path)
    results = ex.map(lambda n: n and probes.hold(folder, n), range(count), timeout=0.3)
    try:
        with pytest.raises(TimeoutError):
            list(results)
    finally:
        probes.release(tmp_path)


def test_map_hands_back_a_batch_that_turns_out_slow(pool):
    delays = [0.0] * 2000 + [0.03] * 40 + [0.0] * 2000
    workers = list(pool.map(lambda delay: time.sleep(delay) or os.getpid(), delays))
    assert len(set(workers[2000:2040])) == 2


def test_map_reads_a_reused_buffer_as_it_goes(remote):
    def refilled():
        buffer = [0]
        for buffer[0] in range(80):
            yield buffer

    assert list(remote.map(sum, refilled())) == list(range(80))


@pytest.mark.parametrize("count", [5, 300])
def test_map_shows_progress_only_if_asked(pool, count, capsys):
    assert sum(pool.map(abs, range(count))) == sum(range(count))
    assert capsys.readouterr().err == ""
    assert sum(pool.map(abs, range(count), progbar=True)) == sum(range(count))
    assert f"{count}/{count}" in capsys.readouterr().err


def test_map_with_a_buffersize_takes_items_as_results_are_taken(ex):
    numbers = itertools.count()
    results = ex.map(abs, numbers, buffersize=3)
    assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    assert next(numbers) == 8
    for wrong, kind in ((0, ValueError), (2.0, TypeError)):
        with pytest.raises(kind, match="buffersize"):
            ex.map(abs, [1], buffersize=wrong)


def test_map_reads_the_rows_of_an_array_when_it_is_called(remote):
    rows = np.arange(600.0).reshape(200, 3)
    expected = list(rows.sum(1) + 3)

    def spoil(row):
        row += 1
        return row.sum()

    for _ in range(2):  # The second starts with the batches that the first has found to fit.
        copy = rows.copy()
        results = remote.map(spoil, copy)
        copy[:] = 0
        assert list(results) == expected


def test_each_call_of_a_map_gets_a_fresh_copy_of_the_function(pool):
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return self.calls

    assert {count for _ in range(3) for count in pool.map(Counter(), range(50))} == {1}


def test_map_checks_chunksize(pool):
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_a_callback_may_submit(ex):
    second = cf.Future()
    ex.submit(abs, -1).add_done_callback(lambda first: second.set_result(ex.submit(abs, -2 * first.result())))
    assert second.result(timeout=60).result(timeout=60) == 2


@pytest.mark.parametrize("backend", ["thread", "loky"])
def test_who_shuts_down_the_inner_executor(backend):
    with raw(backend, workers=1) as inner:
        with safeexec.wrap(inner, owns=False) as ex:
            assert ex.submit(abs, -1).result() == 1
        with safeexec.wrap(inner) as ex:
            assert safeexec.wrap(ex) is ex
            with safeexec.wrap(ex, owns=False) as borrowed:
                assert borrowed.submit(abs, -1).result() == 1
            assert ex.submit(abs, -1).result() == 1
            assert ex.stats().tasks == 2
        with pytest.raises(RuntimeError, match="shutdown"):
            inner.submit(int)


def test_a_dask_client_stays_open_and_its_workers_are_freed():
    import jax

    def cached():
        from safeexec._serialize.loading import blob_cache

        return len(blob_cache.shared())

    with raw("dask", workers=1) as client:
        with safeexec.wrap(client) as ex:
            assert ex.submit(jax.jit(lambda x: -x), 1).result() == -1
            assert client.submit(cached, pure=False).result() > 0
            assert not hasattr(ex, "scatter")
        assert client.submit(cached, pure=False).result() == 0


def test_a_dropped_pool_finishes_its_work_and_stops():
    ex = safeexec.pool(1)
    future = ex.submit(lambda: time.sleep(0.2) or os.getpid())
    del ex
    gc.collect()
    until(lambda: not psutil.pid_exists(future.result()))


def test_dropping_a_wrapped_pool_ends_its_workers_without_a_collection(tmp_path):
    script = """
        import gc, os, loky, psutil, safeexec
        gc.disable()
        ex = safeexec.wrap(loky.ProcessPoolExecutor(1))
        worker = psutil.Process(ex.submit(os.getpid).result())
        del ex
        worker.wait(60)
        print(worker.is_running())
    """
    assert run_script(script, tmp_path).split() == ["False"]


def test_work_is_finished_at_exit(tmp_path):
    script = """
        import pathlib, time, safeexec
        ex = safeexec.pool(1)
        ex.map(lambda n: time.sleep(0.001) or pathlib.Path(f"done-{n}").touch(), range(100))
    """
    run_script(script, tmp_path)
    assert len(list(tmp_path.glob("done-*"))) == 100


@pytest.mark.slow
def test_max_tasks_per_child_counts_each_call_of_a_map():
    with opened("spawn", 1, max_tasks_per_child=1) as ex:  # With more, Python 3.11 itself can hang.
        pids = [pid for size in (2, 16) for pid in ex.map(lambda _: os.getpid(), range(size))]
    assert len(set(pids)) == 18
