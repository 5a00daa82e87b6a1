"""Opens each kind of executor, with real workers."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import safeexec

PROCESS_BACKENDS = ["pool", "loky", "spawn", "dask"]
BACKENDS = [*PROCESS_BACKENDS, "thread"]
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


@contextlib.contextmanager
def raw(backend, workers=2, threads=1, **options):
    if backend == "dask":
        from distributed import Client, LocalCluster

        cluster = LocalCluster(n_workers=workers, threads_per_worker=threads, **LOOPBACK, **options)
        with cluster, Client(cluster, set_as_default=False) as client:
            yield client
        return
    if backend == "thread":
        executor = ThreadPoolExecutor(workers, **options)
    elif backend == "multiprocessing":
        executor = multiprocessing.get_context("spawn").Pool(workers, **options)
    elif backend == "loky":
        import loky

        executor = loky.ProcessPoolExecutor(workers, **options)
    else:
        executor = ProcessPoolExecutor(workers, multiprocessing.get_context(backend), **options)
    with executor:
        yield executor


@contextlib.contextmanager
def opened(backend, workers=2, cache=True, **options):
    if backend == "pool":
        with safeexec.pool(workers, cache=cache, **options) as ex:
            yield ex
    else:
        with raw(backend, workers, **options) as inner, safeexec.wrap(inner, cache=cache) as ex:
            yield ex
