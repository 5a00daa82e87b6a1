"""submitit, with its local executor, and with SLURM where `sbatch` is on the path."""

import logging
import os
import random
import shutil
import signal
import time
from concurrent.futures import CancelledError

import jax
import numpy as np
import probes
import psutil
import pytest
from checks import hide_files, occupy, until

import safeexec

submitit = pytest.importorskip("submitit")
CLUSTERS = ["local", *(["slurm"] if shutil.which("sbatch") else [])]
pytestmark = pytest.mark.slow_on("slurm")


@pytest.fixture(params=CLUSTERS)
def jobs(request, tmp_path):
    inner = submitit.AutoExecutor(tmp_path / "jobs", cluster=request.param)
    inner.update_parameters(timeout_min=60)
    with safeexec.wrap(inner) as ex:
        yield ex


def test_jobs_share_no_memory_yet_compile_once(jobs):
    hide_files(jobs)
    step = jax.jit(lambda x: x + 1e-12)
    with jax.enable_x64(True):
        assert [float(jobs.submit(step, x).result()) for x in (1.0, 2.0)] == [1 + 1e-12, 2 + 1e-12]
    assert (jobs.stats().compiles, jobs.stats().cache_hits) == (1, 1)


@pytest.mark.slow
def test_resources_errors_and_interrupts(jobs, tmp_path):
    setup = dict.fromkeys(["local_setup", "slurm_setup"], ["export MARK=set"])  # noqa: RUF024
    marked = jobs.options(resources=setup).submit(os.getenv, "MARK")
    failed, (held,) = jobs.submit(divmod, 1, 0), occupy(jobs, tmp_path, 1)
    assert jobs.interrupt(held)
    assert isinstance(held.exception(0), CancelledError)
    until(lambda: not psutil.pid_exists(probes.holders(tmp_path)[0]))
    assert (marked.result(), type(failed.exception())) == ("set", ZeroDivisionError)


@pytest.mark.slow
def test_deaths_and_timeouts_are_told_apart_however_long_a_job_waited(jobs, tmp_path):
    late = dict.fromkeys(["local_setup", "slurm_setup"], ["sleep 3"])  # noqa: RUF024
    timed = jobs.options(timeout=2, resources=late)
    killed, stuck, fine = timed.submit(probes.die), timed.submit(probes.spin, tmp_path), timed.submit(abs, -1)
    assert isinstance(killed.exception(100), safeexec.WorkerDiedError)
    assert isinstance(stuck.exception(100), TimeoutError)
    assert "in spin" in stuck.exception().__notes__[0]
    assert fine.result(100) == 1


@pytest.mark.slow
@pytest.mark.timeout(600)  # SLURM holds a requeued job for two minutes.
def test_preemption_calls_checkpoint_and_the_job_goes_on_from_there(jobs):
    class Training(submitit.helpers.Checkpointable):
        steps = 0

        def __call__(self, goal):
            while self.steps < goal:
                self.steps += 1
                if self.steps in (2, 4):
                    os.kill(os.getpid(), signal.SIGUSR2)
                    time.sleep(100)
            return self, jax.config.jax_enable_x64

    with jax.enable_x64(True):
        trained, is_wide = jobs.submit(Training(), 5).result()
    assert (type(trained), trained.steps, is_wide) == (Training, 5, True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_preemption_starts_a_plain_function_again_and_ends_one_that_declines(jobs, tmp_path):
    def task():
        if (runs := probes.count_runs(tmp_path)) == 1:
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(100)
        return runs

    class Declining:
        def __call__(self):
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(100)

        def checkpoint(self):
            return None

    again, declined = jobs.submit(task), jobs.submit(Declining())
    assert again.result() == 2
    assert "checkpoint function returned None" in str(declined.exception())


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_resumed_call_draws_new_numbers_and_still_writes_to_its_files(jobs, tmp_path):
    class Chain(submitit.helpers.Checkpointable):
        steps = 0

        def __call__(self, first, second):
            while self.steps < len(first):
                first[self.steps], second[self.steps] = np.random.random(), random.random()
                self.steps += 1
                if self.steps in (2, 4):
                    os.kill(os.getpid(), signal.SIGUSR2)
                    time.sleep(100)

    draws = np.memmap(tmp_path / "draws", float, "w+", shape=(2, 6))
    jobs.submit(Chain(), draws[0], np.asarray(draws[1])).result()
    assert len({0.0, *draws.flat}) == 13


@pytest.mark.slow
def test_a_task_that_catches_the_time_limit_keeps_its_result(tmp_path):
    def task():
        try:
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(100)
        except submitit.core.utils.UncompletedJobError:
            return "partial"

    inner = submitit.LocalExecutor(tmp_path)
    inner.update_parameters(timeout_min=1)  # So short that submitit takes any signal for the limit.
    with safeexec.wrap(inner) as ex:
        assert ex.submit(task).result() == inner.submit(task).result() == "partial"


@pytest.mark.slow
def test_records_arrive_through_the_jobs_folder(jobs, tmp_path, caplog):
    hide_files(jobs)
    future = jobs.submit(lambda: logging.warning("step 1") or probes.hold(tmp_path, "a"))
    until(lambda: "step 1" in caplog.messages)
    probes.release(tmp_path)
    assert future.result() == "a"
    assert not list((tmp_path / "jobs").glob(".safeexec*"))


class Recording(submitit.DebugExecutor):
    """Runs each job in this process, and notes the size of each array."""

    arrays = ()

    def submit_array(self, fns):
        self.arrays += (len(fns),)
        return super().submit_array(fns)


def test_a_map_is_one_job_array(tmp_path):
    inner = Recording(tmp_path)
    with safeexec.wrap(inner) as ex:
        assert list(ex.map(abs, range(300))) == list(range(300))
        assert list(ex.map(str, iter([tmp_path] * 3))) == [str(tmp_path)] * 3
        assert list(ex.map(abs, range(10), chunksize=4)) == list(range(10))
        assert ex.submit(abs, -1).result() == 1
    assert inner.arrays == (300, 3, 3, 1)


@pytest.mark.slow
def test_on_slurm_the_jobs_of_a_map_share_an_array(jobs):
    found = list(jobs.map(os.getenv, ["SLURM_ARRAY_JOB_ID"] * 3))
    assert len(set(found)) == 1
    assert (found[0] is None) == (jobs._dispatcher.engine.cluster == "local")


@pytest.mark.parametrize("name", ["tasks_per_node", "nodes"])
def test_several_tasks_for_each_job_are_refused_by_name(name, tmp_path):
    inner = submitit.AutoExecutor(tmp_path, cluster="debug")
    with safeexec.wrap(inner) as ex:
        with pytest.raises(safeexec.UnsupportedError, match=f"{name}=2"):
            ex.options(resources={name: 2})
        inner.update_parameters(**{name: 2})
        with pytest.raises(safeexec.UnsupportedError, match=f"{name}=2"):
            ex.submit(int)
