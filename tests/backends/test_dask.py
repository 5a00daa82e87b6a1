"""dask's own options, futures and comings and goings."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import dask
import probes
import pytest
from checks import occupy, on_every_worker, until
from distributed import Client, get_worker, secede
from engines import LOOPBACK, raw

import safeexec


@pytest.fixture(scope="module")
def client():
    """Two workers, of which the first has a GPU."""
    with raw("dask") as client:
        first = min(client.nthreads())
        client.run(give_gpu, workers=[first])
        yield client


async def give_gpu(dask_worker):
    await dask_worker.set_resources(GPU=1)


def address():
    return get_worker().address


def addresses(ex):
    return {future.result() for future in [ex.submit(address) for _ in range(8)]}


def test_annotations_and_options_choose_the_worker(client):
    first, second = sorted(client.nthreads())
    with safeexec.wrap(client) as ex:
        assert addresses(ex.options(resources={"GPU": 1})) == {first}
        with dask.annotate(resources={"GPU": 1}):
            assert set(ex.map(lambda _: address(), range(8))) == {first}
        with dask.annotate(workers=second):
            assert addresses(ex) == {second}
        with dask.annotate(workers="absent", allow_other_workers=True):
            assert addresses(ex) <= {first, second}
        assert "No dask worker fits" in str(ex.options(resources={"TPU": 1}).submit(int).exception(60))
    with safeexec.wrap(client.get_executor(workers=[second])) as ex:
        assert addresses(ex) == {second}


def test_retries_and_priorities_mean_what_they_do_in_dask(client, tmp_path):
    with safeexec.wrap(client.get_executor(retries=2, workers=[min(client.nthreads())])) as ex:
        assert ex.submit(lambda: 1 / (probes.count_runs(tmp_path) // 3)).result() == 1
        occupy(ex, tmp_path, 1)
        futures = []
        for priority in (0, 5, -1, 9):
            with dask.annotate(priority=priority):
                futures.append(ex.submit(probes.count_runs, tmp_path, "order"))
        probes.release(tmp_path)
        assert [future.result() for future in futures] == [3, 2, 4, 1]


def test_the_scheduler_sees_each_task_under_its_name_and_those_that_wait_too(client, tmp_path):
    def tasks(dask_scheduler):
        return sorted((task.prefix.name, task.state) for task in dask_scheduler.tasks.values())

    with safeexec.wrap(client) as ex:
        occupy(ex, tmp_path)
        ex.map(abs, range(30))
        expected = [("abs", "no-worker")] * 30 + [("hold", "processing")] * 2
        try:
            until(lambda: client.run_on_scheduler(tasks) == expected)
        finally:
            probes.release(tmp_path)
    until(lambda: client.run_on_scheduler(tasks) == [])


def test_a_dask_future_is_resolved_on_the_cluster(client, pool, tmp_path):
    def hold():
        secede()  # Or a task that is sent to the same worker would wait for it.
        return probes.hold(tmp_path, "a", 5)

    pending, failed = client.submit(hold), client.submit(open, tmp_path / "absent")
    with safeexec.wrap(client) as ex:
        total = ex.submit(
            lambda given, other: given["at"][0] + other + pending, {"at": [pending]}, client.scatter(2)
        )
        assert ex.submit(abs, -1).result() == 1
        probes.release(tmp_path)
        assert total.result() == 12
        assert isinstance(ex.submit(print, failed).exception(60), FileNotFoundError)
    assert "dask future" in str(pool.submit(print, pending).exception())


def set_status(status, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = False
    dask_worker.status = type(dask_worker.status)[status]


def test_tasks_do_not_wait_on_a_paused_worker(client, tmp_path):
    first, second = sorted(client.nthreads())
    with safeexec.wrap(client) as ex:
        held = occupy(ex, tmp_path)
        client.run(set_status, "paused", workers=[first])
        try:
            probes.release(tmp_path)
            assert [future.result() for future in held] == [0, 1]
            assert addresses(ex) == {second}
        finally:
            client.run(set_status, "running", workers=[first])


@pytest.mark.slow
def test_a_retired_workers_task_moves_at_no_cost_to_its_retries(tmp_path):
    with raw("dask") as client, safeexec.wrap(client) as ex:
        (held,) = occupy(ex.options(retries=0), tmp_path, 1)
        (before,) = probes.holders(tmp_path)
        client.retire_workers([name for name, pid in client.run(os.getpid).items() if pid == before])
        until(lambda: probes.holders(tmp_path) != [before])
        probes.release(tmp_path)
        assert held.result() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The dask cluster has no workers")
def test_an_adaptive_cluster_grows_from_no_workers_to_the_demand(tmp_path):
    with raw("dask", workers=0) as client, safeexec.wrap(client) as ex:
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=100)
        futures = [ex.submit(probes.hold, tmp_path, name) for name in range(40)]
        try:
            until(lambda: len(set(probes.holders(tmp_path))) == 2, seconds=100)
        finally:
            probes.release(tmp_path)
        assert [future.result() for future in futures] == list(range(40))


def test_an_asynchronous_client_is_refused():
    async def main():
        async with Client(n_workers=0, asynchronous=True, set_as_default=False, **LOOPBACK) as client:
            with pytest.raises(safeexec.SafeExecError, match="asynchronous"):
                safeexec.wrap(client)

    asyncio.run(main())


def test_a_task_that_may_run_anywhere_passes_any_number_of_pinned_ones(client, tmp_path):
    first, second = sorted(client.nthreads())
    with safeexec.wrap(client) as ex:
        with dask.annotate(workers=[first]):
            pinned = [ex.submit(probes.hold, tmp_path, name) for name in range(600)]
        try:
            assert ex.submit(address).result(60) == second
        finally:
            for future in pinned:
                future.cancel()
            probes.release(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("offered", [1, 4])
def test_tasks_with_resources_use_every_worker_that_has_them(offered, tmp_path):
    with raw("dask", threads=4, resources={"GPU": offered}) as client, safeexec.wrap(client) as ex:
        on_gpu = ex.options(resources={"GPU": 1})
        held = [on_gpu.submit(probes.hold, tmp_path, name) for name in range(4)]
        until(lambda: len(set(probes.holders(tmp_path))) == 2)
        until(lambda: len(probes.holders(tmp_path)) == min(4, 2 * offered))
        holders = probes.holders(tmp_path)
        assert holders.count(holders[0]) == len(holders) // 2 == sum(each.running() for each in held) // 2
        probes.release(tmp_path)


@pytest.mark.slow
def test_a_loop_of_timeouts_loses_no_worker_but_one_that_stays_away_is_closed(tmp_path):
    setting = "distributed.deploy.lost-worker-timeout"
    with dask.config.set({setting: "1s"}), raw("dask") as client:
        nannies = dict(client.cluster.workers)
        with safeexec.wrap(client) as ex:
            for _ in range(4):
                futures = [ex.options(timeout=0.1).submit(time.sleep, 1000) for _ in range(2)]
                assert all(isinstance(future.exception(60), TimeoutError) for future in futures)
            assert len(set(on_every_worker(ex, os.getpid, tmp_path))) == 2
        assert client.cluster.workers == nannies
        with safeexec.wrap(client) as ex:
            on_every_worker(ex, int, tmp_path)
            client.sync(nannies[0].close)
            until(lambda: list(client.cluster.workers) == [1])


@pytest.mark.slow
def test_closing_just_after_an_interrupt_loses_no_worker(tmp_path):
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "10ms"}), raw("dask", 1) as client:
        nannies = dict(client.cluster.workers)
        with safeexec.wrap(client) as ex:
            ex.interrupt(*occupy(ex, tmp_path, 1))
        time.sleep(1)
        client.wait_for_workers(1, 60)
        assert client.cluster.workers == nannies


@pytest.mark.slow
def test_a_timeout_says_so_although_it_cost_the_task_its_scattered_argument():
    with raw("dask", 1) as client, safeexec.wrap(client) as ex:
        future = ex.options(timeout=0.2).submit(time.sleep, client.scatter(1000))
        assert isinstance(future.exception(60), safeexec.TaskTimeoutError)


@pytest.mark.slow
def test_small_requests_for_a_resource_do_not_starve_an_earlier_large_one(tmp_path):
    with raw("dask", 1, threads=4, resources={"GPU": 1}) as client, safeexec.wrap(client) as ex:
        half, whole = (ex.options(resources={"GPU": amount}) for amount in (0.5, 1))
        occupy(half, tmp_path, 1)
        large, small = whole.submit(time.monotonic), [half.submit(time.monotonic) for _ in range(3)]
        assert ex.submit(abs, -1).result(60) == 1
        probes.release(tmp_path)
        assert large.result(60) < min(each.result(60) for each in small)
        for amount in (float("nan"), "1", -1):
            with pytest.raises(safeexec.InputError, match="must be 0 or more"):
                ex.options(resources={"GPU": amount})


@pytest.mark.slow
def test_giving_up_on_a_result_that_is_being_fetched_leaves_the_client_whole():
    with raw("dask") as client, safeexec.wrap(client) as ex:
        assert ex.submit(abs, -1).result(60) == 1
        # The client fetches a few at a time, and the results that wait their turn share one request.
        busy = client._gather_semaphore = asyncio.Semaphore(0)
        waiting = ex.submit(abs, -2)
        until(lambda: client._gather_future)
        ex.restart()
        client.loop.add_callback(busy.release)
        assert isinstance(waiting.exception(60), safeexec.TaskInterruptedError)
        assert ex.submit(abs, -3).result(60) == 3
        assert client.submit(abs, -4).result(60) == 4


def test_restart_while_a_worker_dies(tmp_path):
    with raw("dask") as client, safeexec.wrap(client) as ex:
        pids = on_every_worker(ex, os.getpid, tmp_path)
        handlers = client.cluster.scheduler.handlers
        broadcast = handlers["broadcast"]

        async def after_a_death(**message):
            handlers["broadcast"] = broadcast
            victim = next(
                each for each in client.cluster.workers.values() if each.worker_address in message["workers"]
            )
            os.kill(victim.pid, 9)
            while set(message["workers"]) <= set(client.cluster.scheduler.workers):
                await asyncio.sleep(0.01)
            return await broadcast(**message)

        handlers["broadcast"] = after_a_death
        ex.restart()
        assert len(set(on_every_worker(ex, os.getpid, tmp_path)) - set(pids)) == 2


@pytest.mark.slow
def test_a_wait_with_no_workers_is_reported_and_then_timed_out():
    from distributed.scheduler import NoWorkerError

    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "7s"}),
        raw("dask", workers=0) as client,
    ):
        with safeexec.wrap(client) as ex, pytest.warns(safeexec.SafeExecWarning, match="no workers, and abs"):
            error = ex.submit(abs, -1).exception(60)
        assert isinstance(error, NoWorkerError)
        assert "no-workers-timeout" in str(error)


def test_shutdown_waits_for_a_tasks_threads_but_not_for_its_idle_pools(client, tmp_path):
    def task():
        os.idle_pool = ThreadPoolExecutor(1)
        os.idle_pool.submit(int)
        threading.Thread(target=lambda: time.sleep(0.5) or (tmp_path / "saved").touch(), daemon=False).start()

    with safeexec.wrap(client) as ex:
        wait([ex.submit(task)])
    assert (tmp_path / "saved").exists()
