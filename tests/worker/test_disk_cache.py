"""Compiled code outlives its executor."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from checks import on_every_worker
from engines import opened

from safeexec._system.disk_cache import DiskCache

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

factorise = jax.jit(lambda x: jax.numpy.linalg.cholesky(x)[1, 1])


def run(backend="pool", **options):
    with opened(backend, 1, **options) as ex:
        assert ex.submit(factorise, 4 * np.eye(2)).result() == 2
    return ex.stats().compiles, ex.stats().cache_hits


def entries():
    return list(Path(os.environ["SAFEEXEC_CACHE_DIR"]).iterdir())


@pytest.mark.slow
def test_a_second_run_compiles_nothing_unless_the_cache_is_off_or_damaged():
    assert (run(), run("loky"), run(cache=False)) == ((1, 0), (0, 1), (1, 0))
    (entry,) = entries()
    assert entry.stat().st_mode & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    assert (run(), run()) == ((1, 0), (0, 1))


def test_a_cache_that_cannot_be_used_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SAFEEXEC_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert run() == (1, 0)


@pytest.mark.parametrize("backend", ["pool", "loky"])
@pytest.mark.slow_on("pool")
def test_the_users_own_jax_cache_is_used_and_still_compiles_once(backend, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
    try:
        with opened(backend) as ex:
            assert on_every_worker(ex, lambda: float(factorise(np.eye(2))), tmp_path) == [1, 1]
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
    assert (ex.stats().compiles, len(list((tmp_path / "own").iterdir())), entries()) == (1, 1, [])


def test_the_cache_keeps_the_latest_entries_within_its_limit_and_trusts_only_its_owner(tmp_path):
    cache = DiskCache(tmp_path / "cache", 3500)
    for number in range(5):
        cache.write(str(number), bytes(1000))
        os.utime(next(cache.directory.glob(f"{number}.*")), (number, number))
    assert [cache.holds(str(number)) for number in range(5)] == [False, False, True, True, True]
    cache.directory.chmod(0o777)
    assert cache.read("4") is None
