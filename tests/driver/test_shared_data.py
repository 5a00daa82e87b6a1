"""Large arguments and handles reach each worker once."""

import gc
import os
import tracemalloc
from pathlib import Path

import numpy as np
import probes
import psutil
import pytest
from checks import hide_files, occupy, until
from engines import opened

import safeexec

pytestmark = pytest.mark.slow_on("spawn")

MEGABYTE = 1 << 20


def fresh(size=4 * MEGABYTE):
    return np.frombuffer(os.urandom(size), np.uint8).copy()


def large_files(ex):
    return [path for path in Path(ex._dispatcher.folder).iterdir() if path.stat().st_size > MEGABYTE]


@pytest.mark.parametrize("form", ["array", "bytes", "small arrays"])
def test_a_large_argument_that_repeats_is_sent_once(remote, form):
    array = fresh(16 * MEGABYTE)
    data = {"array": array, "bytes": array.tobytes(), "small arrays": np.split(array, 1024)}[form]
    before = remote.stats().bytes_sent
    futures = [remote.submit(lambda n, data, m: np.sum(data[n]) + m, n, data, 10**n) for n in range(8)]
    assert [future.result() for future in futures] == [np.sum(data[n]) + 10**n for n in range(8)]
    assert array.nbytes < remote.stats().bytes_sent - before < 1.2 * array.nbytes


def test_each_task_has_the_value_at_its_submit_and_its_own_to_change(remote, tmp_path):
    def spoil(first, second):
        first[-1] += 100
        return int(first[-1]), int(second[-1])

    array, futures = fresh(), []
    occupy(remote, tmp_path)
    for array[-1] in (1, 1, 2, 1, 1, 2):
        futures.append(remote.submit(spoil, array, array.copy()))
    probes.release(tmp_path)
    assert [future.result() for future in futures] == [(100 + n, n) for n in (1, 1, 2, 1, 1, 2)]


@pytest.mark.parametrize("backend", ["pool", "loky"])
def test_queued_tasks_share_one_copy_outside_the_drivers_memory(shared_executors, backend, tmp_path):
    ex, array = shared_executors(backend), fresh(16 * MEGABYTE)
    occupy(ex, tmp_path)
    files = set(large_files(ex))
    tracemalloc.start()
    try:
        futures = [ex.submit(len, array) for _ in range(30)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        probes.release(tmp_path)
    assert peak < array.nbytes / 4
    assert len(set(large_files(ex)) - files) == 1
    assert {future.result() for future in futures} == {array.size}


def test_a_handle_gives_the_object_at_any_depth(ex):
    array = fresh()
    handle, expected = ex.put({"array": array}), int(array[5])
    array[5] += 1

    def spoil(given):
        given["nested"][0]["array"][5] += 1
        return int(given["nested"][0]["array"][5] - 1)

    before = ex.stats().bytes_sent
    assert [ex.submit(spoil, {"nested": [handle]}).result() for _ in range(4)] == [expected] * 4
    assert ex.submit(lambda: handle["array"][5]).result() == expected
    assert ex.stats().bytes_sent - before < 1.1 * array.nbytes


@pytest.mark.skipif(not psutil.LINUX, reason="reads the memory maps")
def test_workers_share_a_handles_memory_until_it_is_dropped():
    def mapped():
        maps = psutil.Process().memory_maps(grouped=False)
        return [(each.rss, each.anonymous) for each in maps if "safeexec-" in each.path]

    with safeexec.pool(1) as ex:
        handle = ex.put(fresh())
        ex.submit(probes.die).exception()
        shared, private = map(
            sum, zip(*ex.submit(lambda array: array.sum() and mapped(), handle).result(), strict=True)
        )
        assert shared >= 4 * MEGABYTE > 100 * private
        assert large_files(ex)
        del handle
        gc.collect()
        until(lambda: not large_files(ex))
        assert ex.submit(mapped).result() == []


def test_workers_on_another_host_get_data_once_and_free_a_dropped_handle():
    def held():
        from safeexec._serialize.loading import blob_cache

        return blob_cache.shared()._bytes // MEGABYTE

    with opened("dask", workers=1, threads=2) as ex:
        hide_files(ex)
        array, handle = fresh(), ex.put(fresh(8 * MEGABYTE))
        futures = [ex.submit(lambda *data: sum(map(len, data)), array, handle) for _ in range(10)]
        assert {future.result() for future in futures} == {12 * MEGABYTE}
        assert ex.stats().bytes_sent < 13 * MEGABYTE
        assert ex.submit(held).result() == 12
        del handle
        gc.collect()
        until(lambda: ex.submit(held).result() == 4)
