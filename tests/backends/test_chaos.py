"""Control calls and deaths from several threads at once, and a long run."""

import collections
import contextlib
import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import probes
import psutil
import pytest
from checks import on_every_worker
from engines import opened

import safeexec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The dask cluster has no workers")]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["pool", "dask"])
def test_every_future_ends_with_its_own_outcome_and_every_worker_is_back(backend, tmp_path):
    stop, tokens, stuck, seen = threading.Event(), {}, [], collections.Counter()
    control_errors = safeexec.WorkerDiedError, CancelledError

    def pauses(rng, least, most):
        """Each ends once a task has come through too, so that a slow machine is not only starting workers."""
        while not stop.wait(rng.uniform(least, most)):
            with contextlib.suppress(*control_errors):
                ex.submit(int).result(200)
            yield

    def submit(ex, rng, name):
        for number in range(10**6):
            burst = [(name, number, each) for each in range(rng.choice([1, 3, 40]))]
            futures = {ex.submit(probes.echo, token, rng.choice([0, 0, 0.01])): token for token in burst}
            tokens.update(futures)
            wait(futures, 200)
            if stop.wait(rng.random() / 10):
                return

    def run_maps(ex, rng, name):
        while not stop.wait(rng.random() / 4):
            wanted = [(name, 7 * each + 1) for each in range(rng.choice([2, 200]))]
            with contextlib.suppress(*control_errors):
                assert list(ex.map(probes.echo, wanted, [0] * len(wanted), timeout=200)) == wanted
                seen["maps"] += 1

    def restart(ex, rng, name):
        for _ in pauses(rng, 5, 15):
            ex.restart()

    def interrupt(ex, rng, name):
        for _ in pauses(rng, 2, 6):
            stuck.append(future := ex.submit(time.sleep, 1000))
            time.sleep(2 * rng.random())
            ex.interrupt(future)

    def time_out(ex, rng, name):
        for _ in pauses(rng, 2, 6):
            stuck.append(future := ex.options(timeout=0.1).submit(time.sleep, 1000))
            wait([future], 200)

    def kill(ex, rng, name):
        for _ in pauses(rng, 3, 9):
            with contextlib.suppress(*control_errors, ProcessLookupError):
                os.kill(ex.submit(os.getpid).result(200), signal.SIGKILL)

    roles = [submit, submit, submit, run_maps, restart, interrupt, time_out, kill]
    with opened(backend) as ex, ThreadPoolExecutor(len(roles)) as threads:
        running = [threads.submit(role, ex, random.Random(seed), seed) for seed, role in enumerate(roles)]
        wait(running, 60, "FIRST_EXCEPTION")
        stop.set()
        for thread in running:
            thread.result(200)
        assert not wait([*tokens, *stuck], 120).not_done
        assert len(set(on_every_worker(ex, os.getpid, tmp_path))) == 2
    for future, token in tokens.items():
        error = future.exception()
        if not isinstance(error, control_errors):
            assert (error.args[0] if token[-1] % 7 == 0 else future.result()) == token
            seen["tasks"] += 1
    assert all(f.cancelled() or isinstance(f.exception(), (TimeoutError, *control_errors)) for f in stuck)
    assert seen["tasks"] > len(tokens) / 2
    assert seen["maps"]


@pytest.mark.timeout(900)
def test_fifty_thousand_tasks_on_dask_level_off_in_memory_and_descriptors():
    def usage():
        gc.collect()
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(each.memory_info().rss for each in family) >> 20, sum(each.num_fds() for each in family)

    with opened("dask") as ex:
        readings = []
        for _ in range(10):
            for size in (1, 9, 90, 400, 4500):
                futures = [ex.submit(probes.identity, number) for number in range(size)]
                assert [future.result() for future in futures] == list(range(size))
            del futures
            readings.append(usage())
    (megabytes, descriptors), (final_megabytes, final_descriptors) = readings[4], readings[-1]
    assert final_megabytes - megabytes < 15
    assert final_descriptors - descriptors < 10
