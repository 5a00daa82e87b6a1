"""Following, stopping and resuming a run, and running it on executors."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import engines
import ising
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import threadpoolctl
from checks import ctrl_c_at

import safeexec
from safeexec._errors import FormatError, InputError
from safeexec.quimb import sweep

pytestmark = pytest.mark.slow_on("spawn")

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint_v1.json"


def small(field=1.0, seed=1, **options):
    return sweep(ising.ansatz(4, 1, seed), ising.hamiltonian(4, field), **options)


def quimbs_energy(circuit, terms):
    options = {"optimize": "greedy", "simplify_sequence": ""}
    return sum(circuit.local_expectation(op, where, **options) for where, op in terms.items()).real


def test_the_callback_sees_every_update_as_it_stood():
    seen = []
    result = small(callback=seen.append, max_sweeps=2)
    assert [run.loss for run in seen] == result.losses[1:]
    assert seen[3].losses == result.losses[:5]
    assert (result.sweeps, result.interrupted) == (2, False)


def test_the_callback_can_end_the_run_and_its_errors_come_out():
    result = small(callback=lambda run: run.loss < np.float64(-4))
    assert result.interrupted
    assert result.losses[-1] < -4 <= result.losses[-2]
    with pytest.raises(ZeroDivisionError):
        small(callback=lambda run: 1 / 0)


def test_tolerance_and_max_sweeps():
    loose, tight, none = small(tol=0.1), small(tol=1e-12), small(max_sweeps=0)
    assert loose.converged
    assert tight.converged
    assert len(loose.losses) < len(tight.losses)
    assert tight.loss < loose.loss
    assert (none.losses, none.converged) == (tight.losses[:1], False)


def test_progress_and_plot(capsys):
    from matplotlib.figure import Figure

    small(max_sweeps=1)
    assert capsys.readouterr() == ("", "")
    result = small(max_sweeps=2, progbar=True)
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert f"{result.loss:.9g}" in shown
    for figure, ax in (result.plot(), result.plot(Figure().subplots())):
        assert figure.axes == [ax]
        assert list(ax.lines[0].get_ydata()) == result.losses


@pytest.mark.parametrize("step", [0, 5, 50, 333, 1000, 4000, 10_000])
def test_ctrl_c_at_any_moment_returns_the_best_so_far(step, tmp_path):
    def arm(run):
        if len(run.losses) == 2:
            stack.enter_context(ctrl_c_at(step))

    with contextlib.ExitStack() as stack:
        result = small(callback=arm, tol=0, checkpoint=tmp_path / "run")
    assert result.interrupted
    assert result.loss == result.losses[-1] == pytest.approx(min(result.losses), abs=1e-12)
    assert result.loss == pytest.approx(quimbs_energy(result.circuit, ising.hamiltonian(4, 1.0)), abs=1e-10)
    assert small(max_sweeps=0, checkpoint=tmp_path / "run").losses == result.losses


def test_a_killed_run_resumes_to_the_same_end(tmp_path):
    path = tmp_path / "run.json"
    script = f"""
import os, ising
from safeexec.quimb import sweep
kill = lambda run: run.sweeps == 1 and os.kill(os.getpid(), {signal.SIGKILL.value})
sweep(ising.ansatz(4, 1), ising.hamiltonian(4, 1.0), checkpoint={str(path)!r}, callback=kill)
"""
    child = subprocess.run([sys.executable, "-c", script], cwd=Path(ising.__file__).parent)
    assert child.returncode == -signal.SIGKILL
    seen = []
    resumed, whole = small(checkpoint=path, callback=seen.append), small()
    assert seen[0].sweeps == 1
    assert resumed.losses == whole.losses
    assert small(checkpoint=path, callback=pytest.fail).losses == whole.losses
    assert list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_is_replaced_and_never_rewritten_in_place(tmp_path):
    path = tmp_path / "run.json"
    path.touch()
    first = small(checkpoint=path, max_sweeps=1)
    with path.open() as reader:
        assert small(checkpoint=path, max_sweeps=2).sweeps == 2
        assert json.load(reader)["run"]["losses"] == first.losses


def test_the_golden_checkpoint_resumes_from_any_starting_angles(tmp_path):
    stored = json.loads(GOLDEN.read_text())["run"]
    path = shutil.copy(GOLDEN, tmp_path)
    loaded = small(seed=2, checkpoint=path, max_sweeps=0)
    assert loaded.losses == stored["losses"]
    assert loaded.loss == pytest.approx(quimbs_energy(loaded.circuit, ising.hamiltonian(4, 1.0)), abs=1e-10)
    assert small(checkpoint=path).loss < loaded.loss - 0.01


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "corrupt.*not JSON.*line 1"),
        (lambda data: data.replace(b'"sweeps": 0', b'"sweeps": 1'), "corrupt.*values have changed"),
        (lambda data: b"\x80\x04\x95\xff", "not a sweep checkpoint"),
        (lambda data: b"[1, 2]", "not a sweep checkpoint"),
        (lambda data: data.replace(b'"version": 1', b'"version": 3'), "version 3.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused_and_kept(damage, message, tmp_path):
    path, data = tmp_path / "run.json", damage(GOLDEN.read_bytes())
    path.write_bytes(data)
    with pytest.raises(FormatError, match=message):
        small(checkpoint=path)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    "other",
    [
        functools.partial(small, field=1.000001),
        functools.partial(small, tags="I0"),
        functools.partial(sweep, ising.ansatz(4, 2), ising.hamiltonian(4, 1.0)),
        functools.partial(sweep, qtn.circ_ansatz_1D_brickwork(4, 1, gate2="cx"), ising.hamiltonian(4, 1.0)),
        functools.partial(sweep, ising.ansatz(4, 1), target=quimb.ghz_state(4)),
    ],
)
def test_the_checkpoint_of_another_problem_is_refused_and_kept(other, tmp_path):
    path = Path(shutil.copy(GOLDEN, tmp_path))
    with pytest.raises(InputError, match="another problem"):
        other(checkpoint=path)
    assert path.read_bytes() == GOLDEN.read_bytes()


def wide(callback=lambda run: None, **options):
    """Several segments in a round and a gradient in several parts, stopped among the global steps."""
    terms = {site: quimb.pauli("X") for site in range(0, 40, 2)}
    terms[tuple(range(30, 37))] = terms[tuple(range(7))] = quimb.rand_herm(2**7, seed=1)
    terms[3, 26] = quimb.ham_heis(2)
    return sweep(
        ising.ansatz(40, 2), terms, callback=lambda run: callback(run) or len(run.losses) > 250, **options
    )


@pytest.fixture(scope="module")
def alone():
    return wide().losses


@pytest.mark.slow_on("dask", "loky", "spawn")
def test_an_executor_gives_the_same_losses(ex, alone):
    before = ex.stats()
    assert wide(executor=ex).losses == alone
    assert ex.stats().tasks > before.tasks + 10
    assert ex.stats().compiles == before.compiles


def blas_threads():
    return {info["num_threads"] for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"}


@pytest.mark.parametrize("threads", [1, 3])
def test_the_losses_do_not_depend_on_blas_threads(threads, alone):
    during = set()
    with threadpoolctl.threadpool_limits(threads, "blas"):
        assert (
            wide(callback=lambda run: len(run.losses) == 2 and during.update(blas_threads())).losses == alone
        )
        assert (during, blas_threads()) == ({1}, {threads})


def test_a_raw_executor_is_left_open():
    with engines.raw("thread") as threads:
        assert small(executor=threads, max_sweeps=1).losses == small(max_sweeps=1).losses
        assert threads.submit(abs, -1).result() == 1


def test_a_fit_on_an_executor(pool):
    fit = functools.partial(sweep, ising.ansatz(4, 1), target=quimb.ghz_state(4), max_sweeps=2)
    assert fit(executor=pool).losses == fit().losses


def test_workers_that_cannot_share_a_state_vector_run_the_restarts(pool):
    before = pool.stats().tasks
    assert small(executor=pool).losses == small().losses
    assert pool.stats().tasks == before + 6


@pytest.mark.slow
def test_a_killed_worker_does_not_change_the_run(alone):
    with safeexec.pool(1) as workers:
        victim = workers.submit(os.getpid).result()
        disturbed = wide(
            executor=workers, callback=lambda run: len(run.losses) == 2 and os.kill(victim, signal.SIGKILL)
        )
    assert disturbed.losses == alone
