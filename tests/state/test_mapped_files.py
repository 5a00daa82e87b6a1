"""A worker maps the file behind an `np.memmap`."""

import os
import tempfile
import time

import numpy as np
import pytest
from probes import TraceLog

import safeexec
from safeexec._state import mapped_files

pytestmark = pytest.mark.slow_on("spawn", "loky", "dask")

VIEWS = [
    lambda m: m,
    lambda m: m[3],
    lambda m: np.ma.masked_array(m)[1],
    lambda m: m[::-2, 1:].T,
    lambda m: np.asarray(m)[2],
    lambda m: m.view("u1")[:, 8:16],
]


def add_one(array):
    array += 1
    return type(array)


@pytest.mark.parametrize("view", VIEWS)
def test_writes_reach_the_file(remote, view, tmp_path):
    mapped, local = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", int, (6, 5)), np.zeros((6, 5), int)
    assert list(remote.map(add_one, [view(mapped)])) == [type(view(mapped))]
    add_one(view(local))
    assert np.load(tmp_path / "a.npy").tolist() == local.tolist()


def test_in_a_variable_a_closure_or_a_handle(pool, define, tmp_path):
    code = define("OUT = None\ndef fill(i): OUT[i] += 1; OUT.flush()")
    out = code.OUT = np.memmap(tmp_path / "out", int, "w+", 24, (30,))
    handle = pool.put({"out": out})
    for fill in (code.fill, lambda i: add_one(out[i : i + 1]), lambda i: add_one(handle["out"][i : i + 1])):
        list(pool.map(fill, range(30)))
    assert out.tolist() == [3] * 30


def test_a_read_only_one_is_not_copied_and_copy_on_write_stays_private(pool, tmp_path):
    np.arange(1_000_000).tofile(tmp_path / "data")
    data, before = np.memmap(tmp_path / "data", int, "r"), pool.stats().bytes_sent
    assert pool.submit(lambda: (int(data[-1]), data.flags.writeable)).result() == (999_999, False)
    assert pool.stats().bytes_sent - before < 100_000
    private = np.memmap(tmp_path / "data", int, "c")[:3]
    private[0] = 5
    assert pool.submit(lambda: (add_one(private), private.tolist())[1]).result() == [6, 2, 3]
    assert data[:3].tolist() == [0, 1, 2]


def test_a_file_that_the_worker_cannot_see(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "_nameless", lambda *_: None)  # as for a worker on another host
    path = tmp_path / "data"
    np.arange(6).tofile(path)
    readable, writable = np.memmap(path, int, "r", shape=(2, 3)), np.memmap(path, int, "r+")
    path.unlink()
    np.zeros(6, int).tofile(path)
    assert remote.submit(np.ndarray.tolist, readable.T).result() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(safeexec.LoadError, match=r"writable np\.memmap"):
        remote.submit(add_one, writable).result()


def test_records_of_a_file_without_a_name(pool):
    with tempfile.TemporaryFile() as file:
        records = np.memmap(file, [("x", int)], "w+", shape=3)
    list(pool.map(lambda record, x: record.__setitem__("x", x), records, [1, 2, 3]))
    assert records["x"].tolist() == [1, 2, 3]


def test_a_read_only_one_whose_file_is_rewritten(pool, tmp_path):
    path, futures = tmp_path / "a.npy", []
    for value in range(4):
        np.save(path, np.full(10, value))
        futures.append(pool.submit(np.sum, np.load(path, mmap_mode="r")))
    assert [future.result() for future in futures] == [0, 10, 20, 30]

    def rewrite_then_read(array):
        np.save(path, np.ones(100_000))
        return array.sum()

    np.save(path, np.zeros(100_000))
    with pytest.raises(safeexec.LoadError, match="has been written to"):
        pool.submit(rewrite_then_read, np.load(path, mmap_mode="r")).result()
    readable, writable = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")
    pool.submit(add_one, writable).result()
    assert pool.submit(lambda: (add_one(writable), readable[0])[1]).result() == 3


def test_a_small_read_only_one_follows_writes_through_another_map(pool, define, tmp_path):
    code = define("DATA = None\ndef total(): return DATA.sum()")
    writer = np.memmap(tmp_path / "data", int, "w+", shape=10)
    code.DATA = np.memmap(tmp_path / "data", int, "r")
    for value in range(4):
        writer[:] = value
        assert pool.submit(code.total).result() == 10 * value


def test_a_large_read_only_one_follows_writes_through_a_map_that_is_not_flushed(one, define, tmp_path):
    code = define(
        """
        DATA = TOTAL = None
        def total():
            global TOTAL
            if TOTAL is None:
                TOTAL = int(DATA.sum())
            return TOTAL
        """
    )
    writer = np.memmap(tmp_path / "data", int, "w+", shape=50_000)
    code.DATA = np.memmap(tmp_path / "data", int, "r")
    writer[0] = 1
    writer.flush()
    time.sleep(0.02)
    stamp = (tmp_path / "data").stat().st_mtime_ns
    writer[0] = 2
    if (tmp_path / "data").stat().st_mtime_ns == stamp:
        pytest.skip("This file system does not stamp writes through a map.")
    for writer[0] in range(3):
        assert one.submit(code.total).result() == code.DATA.sum()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="There is no folder in memory.")
@pytest.mark.parametrize("name", ["filled", "cached"])
def test_a_large_read_only_one_in_memory_follows_writes_through_another_map(one, define, name):
    code = define(
        """
        import functools, os
        DATA = TOTAL = None
        def made(): return int(DATA.sum()), os.urandom(8)
        kept = functools.cache(made)
        def cached(): return kept()
        def filled():
            global TOTAL
            if TOTAL is None:
                TOTAL = made()
            return TOTAL
        """
    )
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        writer = np.memmap(file.name, int, "w+", shape=50_000)
        writer[1] = 1
        code.DATA = np.memmap(file.name, int, "r")[1:]
        for writer[1] in range(3):
            first, second = (one.submit(getattr(code, name)).result() for _ in range(2))
            assert first == second
            assert first[0] == writer[1]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="There is no folder in memory.")
@pytest.mark.parametrize("run", ["total", "jax.jit(plain)"])
def test_a_modules_jit_follows_writes_to_a_large_one_in_memory(one, own, run, tmp_path):
    code = own.define(
        "module",
        f"""
        import jax
        DATA = None
        def plain(x):
            log()
            return x + DATA[0]
        total = jax.jit(plain)
        def task(): return int({run}(0))
        """,
    )
    code.log = log = TraceLog(tmp_path)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        writer = np.memmap(file.name, "i4", "w+", shape=100_000)
        writer[0] = 1
        code.DATA = np.memmap(file.name, "i4", "r")
        assert [one.submit(code.task).result() for _ in range(2)] == [1, 1]
        log.assert_once_per_process()
        for writer[0] in range(3):
            assert one.submit(code.task).result() == writer[0]
