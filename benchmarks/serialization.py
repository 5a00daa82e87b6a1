"""What it costs to send objects of awkward shapes, beside cloudpickle.

    python benchmarks/serialization.py [SHAPE ...]

A trip is all that serialisation adds to a task: pickling on the driver, and on the worker loading and taking
note of what was loaded. Both halves run in this process. Each trip is on a newly made object, so nothing is
found in a cache. Time is the least CPU time of three trips, and memory the peak that tracemalloc sees.
"""

import gc
import itertools
import pickle
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import cloudpickle
import jax
import numpy as np

from safeexec._serialize.loading import blob_cache
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._worker.loaded_task import LoadedTask

SHAPES = {}
fresh = itertools.count().__next__


def shape(size):
    """Registers a shape, which is measured at `size` and at ten times that."""
    return lambda make: SHAPES.setdefault(make.__name__, (make, size))


class Node:
    def __init__(self, value=None):
        self.value = value


@shape(100)
def deep_objects(n):
    node = None
    for _ in range(n):
        node = Node(node)
    return node


@shape(100)
def deep_closures(n):
    f, state = abs, [fresh()]
    for _ in range(n):
        f = (lambda inner: lambda x: inner(x) + state[0])(f)
    return f


@shape(50)
def deep_jits(n):
    f, step = abs, fresh()
    for _ in range(n):
        f = (lambda inner: jax.jit(lambda x: inner(x) + step))(f)
    return f


@shape(10_000)
def wide_numbers(n):
    return [(i, float(i)) for i in range(n)]


@shape(10_000)
def wide_captured_numbers(n):
    rows = [(i, float(i)) for i in range(n)]
    return lambda: rows


@shape(1000)
def wide_objects(n):
    return [Node(i) for i in range(n)]


@shape(1000)
def wide_captured_objects(n):
    nodes = [Node(i) for i in range(n)]
    return lambda: nodes


@shape(1000)
def wide_numpy_arrays(n):
    return {str(i): np.full(3, i) for i in range(n)}


@shape(500)
def wide_jax_arrays(n):
    return jax.device_put({str(i): np.full(3, i, np.int32) for i in range(n)})


@shape(200)
def wide_closures(n):
    return [lambda x, i=i + fresh(): x + i for i in range(n)]  # noqa: B008


@shape(100)
def wide_jits(n):
    return [jax.jit(lambda x, i=i + fresh(): x + i) for i in range(n)]  # noqa: B008


@shape(200)
def cyclic_closures(n):
    model = Node()
    model.value = [lambda x, i=i: x * len(model.value) + i for i in range(n)]
    return model


@shape(100)
def cyclic_jits(n):
    model = Node()
    model.tag = fresh()
    model.value = [jax.jit(lambda x, i=i: x * len(model.value) + i) for i in range(n)]
    return model


@shape(200)
def cyclic_parents(n):
    parent = {"children": []}
    parent["children"] += [{"parent": parent, "node": Node(i)} for i in range(n)]
    return [lambda child=child: child for child in parent["children"]]


@shape(200)
def shared_list(n):
    table = [float(i) for i in range(50 * n)]
    return [lambda own=[table, i]: own for i in range(n)]


@shape(50)
def shared_diamonds(n):
    f, state = abs, [fresh()]
    for _ in range(n):
        f = (lambda left, right: lambda x: left(x) + right(x) + state[0])(f, f)
    return f


@shape(100)
def shared_array_under_jits(n):
    table = np.full(2000 * n, fresh())
    return [jax.jit(lambda x, i=i: x + table[i]) for i in range(n)]


@shape(100)
def shared_list_under_jits(n):
    table = [float(i + fresh()) for i in range(50 * n)]
    return [jax.jit(lambda x, i=i: x + table[i]) for i in range(n)]


def with_safeexec(obj):
    pickler, stream = Serializer(Purpose.TASK).pickle((id, (obj,), {}), out_of_band=True)
    cache, sent = blob_cache.BlobCache(), blobs.closure(pickler.blobs.values())
    with tempfile.TemporaryDirectory() as folder:
        held = [through_a_file(blob, cache, folder) for blob in sent if len(blob.data) > 1 << 19]
        held += cache.receive(blobs.to_frames(sent)).values()
        received = {key: cache.find(key) for key in pickler.blobs}
        return load(stream, pickler.buffers, received)


def through_a_file(blob, cache, folder):
    """As on one host, where a worker maps large data from the driver's files."""
    Path(folder, blob.key.hex()).write_bytes(b"".join(blobs.pack([blob])))
    return cache.find(blob.key, folder)


def load(stream, buffers, received):
    task = LoadedTask(received, b"")
    loaded = task.load(stream, buffers)
    task.finish()
    task.close()
    return loaded


def with_cloudpickle(obj):
    return pickle.loads(cloudpickle.dumps(obj))


def seconds(trip, make, size):
    times = []
    for _ in range(3):
        obj = make(size)
        gc.collect()
        start = time.process_time()
        loaded = trip(obj)
        times.append(time.process_time() - start)
        del loaded
    return min(times)


def peak_bytes(trip, make, size):
    obj = make(size)
    tracemalloc.start()
    trip(obj)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def peer_seconds(make, size):
    """cloudpickle gives up on the deep shapes unless it has a higher recursion limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(13_000)
    try:
        return seconds(with_cloudpickle, make, size)
    finally:
        sys.setrecursionlimit(limit)


def main():
    gc.freeze()  # Or a full collection, of all that importing JAX made, would fall on some trips only.
    print("| Shape | Size | ms | Times cloudpickle | Time, 10x input | Memory, 10x input |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or SHAPES:
        make, size = SHAPES[name]
        small, large = (seconds(with_safeexec, make, n) for n in (size, 10 * size))
        ratio = large / peer_seconds(make, 10 * size)
        memory = peak_bytes(with_safeexec, make, 10 * size) / peak_bytes(with_safeexec, make, size)
        row = name.replace("_", " "), 10 * size, f"{1e3 * large:.0f}"
        print("|", " | ".join([*map(str, row), *(f"{x:.1f}" for x in (ratio, large / small, memory))]), "|")


if __name__ == "__main__":
    main()
