"""Constants never cause a compile, and compiled code outlives the process."""

import json
import os
import subprocess
import sys
from functools import partial

import counting
import ising
import jax.numpy as jnp
import numpy as np
import pytest
import quimb.tensor as qtn

import safeexec
from safeexec._errors import SafeExecWarning
from safeexec._system.disk_cache import DiskCache
from safeexec.quimb import TNOptimizer

FIELDS = np.linspace(0, 1.9, 20).tolist()
X = np.array([[0, 1], [1, 0]], "float32")
STATE = qtn.MPS_rand_state(3, 2, dtype="float32", seed=1)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFEEXEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def energy(state, operator, scale=1.0):
    return scale * (state.H @ state.gate(operator, 1))


def by_reset_of_the_target():
    def with_field(field):
        return STATE | qtn.Tensor(np.float32(field) * np.ones(1, "float32"), ["field"], "FIELD")

    def loss(network):
        return network["FIELD"].data[0] * energy(network.select("FIELD", "!any").view_like(STATE), X)

    optimizer = TNOptimizer(with_field(5), loss, constant_tags="FIELD", progbar=False)
    return lambda field: optimizer.reset(with_field(field)) or optimizer


def by_reset_of_the_constants():
    optimizer = TNOptimizer(STATE, energy, loss_constants={"operator": X}, progbar=False)
    return lambda field: optimizer.loss_constants.update(operator=field * X) or optimizer.reset() or optimizer


new = partial(TNOptimizer, STATE, progbar=False)
SCANS = {
    "loss_constants": lambda: lambda field: new(energy, loss_constants={"operator": field * X}),
    "partial": lambda: lambda field: new([partial(energy, operator=field * X)]),
    "closure": lambda: lambda field: new(lambda state: energy(state, field * X)),
    "number": lambda: lambda field: new(energy, loss_kwargs={"operator": X, "scale": field}),
    "reset(tn)": by_reset_of_the_target,
    "reset()": by_reset_of_the_constants,
}


@pytest.mark.parametrize("scan", SCANS)
def test_a_scan_over_fields_compiles_once(scan):
    at = SCANS[scan]()
    losses = [ising.step(at(FIELDS[0]))[0]]
    with counting.compiles() as compiled:
        losses += [ising.step(at(field))[0] for field in FIELDS[1:]]
    assert compiled == []
    np.testing.assert_allclose(losses, np.multiply(FIELDS, energy(STATE, X)), atol=1e-5)


SCRIPT = """
import json, os, sys, counting, ising, jax.numpy as jnp, numpy as np
from safeexec.quimb import TNOptimizer

losses = []
with counting.compiles() as compiled:
    for os.environ["SAFEEXEC_CACHE_DIR"] in sys.argv[1:]:
        lapack = TNOptimizer([np.diag([1.0, 2.0])], lambda a: jnp.linalg.eigvals(a[0]).real.sum())
        losses = [ising.step(o)[0] for o in (lapack, ising.optimizer(TNOptimizer, qubits=2, depth=1))]
print(json.dumps([losses, compiled.count("jit(emit)")]))
"""


def start(*directories):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT, *directories]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """The losses, the number of XLA's compiles, and whether kernels were compiled."""
    output, log = process.communicate()
    assert process.returncode == 0, log
    return *json.loads(output), "Compiling kernels" in log


@pytest.mark.slow
def test_later_runs_compile_nothing(directory):
    together = [finish(process) for process in [start(directory), start(directory)]]
    (losses, again), compiles, kernels = zip(*together, strict=True)
    assert (losses, max(compiles) > 0, any(kernels)) == (again, True, True)
    assert {path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())} == {0}

    # What was loaded must be saved whole, and not as JAX would serialise it again.
    other = directory.with_name("other")
    assert finish(start(directory, other)) == (losses, 0, False)
    assert {path.read_bytes() for path in other.iterdir()} == {
        path.read_bytes() for path in directory.iterdir()
    }


def test_new_workers_compile_nothing(pool):
    def loss(state):
        return jnp.arcsinh(energy(state, X))

    expected = ising.step(new(loss, executor=pool))[0]
    with safeexec.pool(1) as fresh:
        assert ising.step(new(loss, executor=fresh))[0] == expected
        assert fresh.stats().compiles == 0


def test_cache_false_writes_nothing(directory):
    ising.step(new(partial(energy, operator=X), cache=False))
    assert not directory.exists()
    ising.step(new(partial(energy, operator=X)))
    assert list(directory.iterdir())


def test_the_least_recently_used_programs_go_first(directory):
    cache = DiskCache(directory, limit=2500)
    for age, key in enumerate("ab"):
        cache.write(key, bytes(1000))
        os.utime(directory / f"{key}.program", (age, age))
    cache.read("a")
    cache.write("c", bytes(1000))
    cache.write("too large", bytes(3000))
    assert [key for key in ("a", "b", "c", "too large") if cache.read(key)] == ["a", "c"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.chmod(0o666),
        lambda path: path.parent.chmod(0o777),
    ],
    ids=["truncated", "file open to others", "directory open to others"],
)
def test_doubtful_entries_are_not_read(directory, spoil):
    cache = DiskCache.from_environment()
    cache.write("key", b"program")
    assert cache.read("key") == b"program"
    spoil(*directory.iterdir())
    assert cache.read("key") is None


@pytest.mark.parametrize("spoil", [lambda path: path.mkdir() or path.chmod(0o777), lambda path: path.touch()])
def test_an_unusable_directory_costs_only_a_warning(directory, spoil):
    spoil(directory)
    with pytest.warns(SafeExecWarning, match="not cached in"):
        loss, _ = ising.step(new(partial(energy, operator=X)))
    assert loss == pytest.approx(energy(STATE, X), abs=1e-5)


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("SAFEEXEC_CACHE_DIR_BYTES", "1GB")
    with pytest.raises(safeexec.SafeExecError, match="SAFEEXEC_CACHE_DIR_BYTES is '1GB'"):
        new(energy)
