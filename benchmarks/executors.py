"""safeexec beside the raw executors and joblib:  python benchmarks/executors.py [NAME ...]

Contestants take turns, round after round, and each figure is the median over the rounds.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import ising
import jax
import jax.numpy as jnp
import joblib
import loky
import numpy as np
import psutil
import small_tasks
from distributed import Client, LocalCluster

import safeexec

WORKERS = 2


@contextlib.contextmanager
def raw(name):
    if name == "dask":
        loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(n_workers=WORKERS, threads_per_worker=1, **loopback) as cluster,
            Client(cluster) as c,
        ):
            yield c
    elif name == "loky":
        with loky.ProcessPoolExecutor(WORKERS) as executor:
            yield executor
    else:
        with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as executor:
            yield executor


def run_all(executor, function, calls):
    """Submit every call and collect the results, in the quickest way that the executor offers."""
    if isinstance(executor, Client):
        return executor.gather([executor.submit(function, *args, pure=False) for args in calls])
    return [future.result() for future in [executor.submit(function, *args) for args in calls]]


def medians(contestants, rounds, warm_up=2):
    seconds = {name: [] for name in contestants}
    for _ in range(warm_up + rounds):
        for name, contestant in contestants.items():
            started = time.perf_counter()
            contestant()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def duration(seconds):
    scale, unit = next(
        pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if seconds >= pair[0]
    )
    return f"{seconds / scale:.3g} {unit}"


def report(what, ours, peer, theirs, target):
    cells = what, duration(ours), peer, duration(theirs), f"{theirs / ours:,.2f}", target
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def vqe():
    """quimb's own TNOptimizer at 4 qubits, depth 2: eight terms, so eight tasks a step."""
    serial = functools.partial(ising.step, ising.optimizer())
    for name in ("loky", "dask"):
        with raw(name) as inner, safeexec.wrap(inner) as ex:
            step = functools.partial(ising.step, ising.optimizer(executor=ex))
            empty = functools.partial(run_all, inner, int, [()] * 8)
            times = medians({"wrapped": step, "serial": serial, "empty": empty}, rounds=60, warm_up=40)
            floor = times["serial"] + times["empty"]
            report(f"VQE step, {name}", times["wrapped"], "8 raw empty tasks + serial step", floor, 0.83)
            before = ex.stats().bytes_sent
            step()
            sent = (ex.stats().bytes_sent - before) // 8
            if name == "loky":
                with raw(name) as other:
                    unwrapped = functools.partial(ising.step, ising.optimizer(executor=other))
                    times = medians({"wrapped": step, "raw": unwrapped}, rounds=3, warm_up=1)
                report("VQE step, loky", times["wrapped"], "raw loky", times["raw"], 200)
    print(f"A warm VQE task sends {sent} bytes, of which {ising.optimizer().d * 8} are parameter values.")


def network():
    """One gradient step of a network with two hidden layers, one task at a time."""

    def loss(layers, x, y):
        for weights, bias in layers[:-1]:
            x = jnp.tanh(x @ weights + bias)
        return jnp.mean((x @ layers[-1][0] + layers[-1][1] - y) ** 2)

    @jax.jit
    def train(layers, x, y):
        return jax.tree.map(lambda p, g: p - 0.1 * g, layers, jax.grad(loss)(layers, x, y))

    random = functools.partial(np.random.default_rng(0).random, dtype=np.float32)
    layers = [(random(shape), random(shape[1])) for shape in ((16, 32), (32, 32), (32, 1))]
    calls = [(layers, random((64, 16)), random((64, 1)))]
    for name, target in (("loky", 20), ("dask", 5)):
        with raw(name) as other, raw(name) as inner, safeexec.wrap(inner) as ex:
            runs = {
                key: functools.partial(run_all, e, train, calls) for key, e in (("raw", other), ("ex", ex))
            }
            times = medians(runs, rounds=30, warm_up=6)
        report(f"Network step, {name}", times["ex"], f"raw {name}", times["raw"], target)


def empty():
    for name, count in (("loky", 2000), ("process pool", 2000), ("dask", 500)):
        with raw(name) as inner, safeexec.wrap(inner) as ex:
            calls = [(n,) for n in range(count)]
            runs = {key: functools.partial(run_all, e, abs, calls) for key, e in (("raw", inner), ("ex", ex))}
            times = medians(runs, rounds=9)
        report(f"Empty task, {name}", times["ex"] / count, f"raw {name}", times["raw"] / count, 0.9)
    with safeexec.pool(WORKERS) as ex, joblib.Parallel(WORKERS) as parallel:
        count = 10_000
        runs = {
            "ex": lambda: list(ex.map(abs, range(count))),
            "joblib": lambda: parallel(joblib.delayed(abs)(n) for n in range(count)),
        }
        times = medians(runs, rounds=9)
    report("Empty call, pool().map", times["ex"] / count, "joblib", times["joblib"] / count, 1)


def small():
    """The tasks are in a module, so the raw executors keep them compiled too."""
    walkers = list(np.random.default_rng(0).normal(size=(16, 5)))
    members, keys = small_tasks.population(64)
    context = multiprocessing.get_context("spawn")
    with safeexec.pool(WORKERS) as ex, raw("loky") as other, context.Pool(WORKERS) as pool:
        for what, job, peer, rounds, target in (
            ("One empty task there and back", lambda e: e.submit(abs, 1).result(), other, 300, 1),
            ("16 cheap likelihoods", lambda e: list(e.map(small_tasks.likelihood, walkers)), pool, 300, 1),
            ("64 jitted episodes", lambda e: list(e.map(small_tasks.episode, members, keys)), other, 15, 3),
        ):
            times = medians(
                {"ex": functools.partial(job, ex), "raw": functools.partial(job, peer)}, rounds, 3
            )
            name = "raw loky" if peer is other else "multiprocessing.Pool"
            report(f"{what}, pool()", times["ex"], name, times["raw"], target)
        typed = jax.random.split(jax.random.key(0), 2000)
        inputs = {"keys": typed, "data": np.asarray(jax.random.key_data(typed))}
        times = medians({k: lambda v=v: list(ex.map(np.ndim, v)) for k, v in inputs.items()}, rounds=9)
    report("map over 2,000 keys, pool()", times["keys"], "over their data", times["data"], "near 1")


def negate(executor, data):
    data[0] += 1  # or safeexec would not send it again
    return executor.submit(np.negative, data).result().sum()


def array():
    """200 MB there and back. The task writes a new array, and the driver reads all of it."""
    data = np.ones(25_000_000)
    with raw("loky") as other, safeexec.pool(WORKERS) as ex:
        runs = {key: functools.partial(negate, e, data) for key, e in (("raw", other), ("ex", ex))}
        times = medians(runs, rounds=7)
    report("200 MB array, pool()", times["ex"], "raw loky", times["raw"], 1.5)


def repeated():
    """Twenty short tasks on one array of 40 MB, which is new in each round."""
    data = np.ones(5_000_000)

    def run(executor):
        data[0] += 1
        return run_all(executor, np.take, [(data, n) for n in range(20)])

    with (
        raw("loky") as other,
        raw("loky") as inner,
        safeexec.wrap(inner) as ex,
        safeexec.pool(WORKERS) as own,
    ):
        executors = {"raw": other, "loky": ex, "pool()": own}
        times = medians({name: functools.partial(run, e) for name, e in executors.items()}, 3, warm_up=1)
    for name in ("pool()", "loky"):
        report(f"20 tasks on 40 MB, {name}", times[name], "raw loky", times["raw"], 10)


def log_probability(x):
    return -0.5 * np.sum(x**2)


def sampler():
    """Fifty steps of emcee, with 32 walkers in 5 dimensions."""
    import emcee

    start = np.random.default_rng(0).normal(size=(32, 5))

    def run(pool):
        emcee.EnsembleSampler(*start.shape, log_probability, pool=pool).run_mcmc(start, 50)

    with multiprocessing.get_context("spawn").Pool(WORKERS) as other, safeexec.pool(WORKERS) as ex:
        times = medians({"raw": lambda: run(other), "ex": lambda: run(ex)}, rounds=9)
    report("emcee, pool()", times["ex"], "multiprocessing.Pool", times["raw"], 1)


COMPILING_SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, safeexec

def loss(x, width):
    for _ in range(2):
        x = jnp.tanh(jax.scipy.linalg.expm(x / width)) @ x
    return jnp.sum(x)

gradient = jax.jit(jax.grad(loss), static_argnums=1)
with safeexec.pool(2) as ex:
    for future in [ex.submit(gradient, np.ones((n, n), "float32"), n) for n in range(2, 10)]:
        future.result()
    print(ex.stats().compiles)
"""


def second_run():
    """A whole script that compiles eight gradients, from the start of Python to its end."""
    seconds, compiles = [], []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            started, variables = time.perf_counter(), os.environ | {"SAFEEXEC_CACHE_DIR": cache}
            compiles.append(
                int(subprocess.check_output([sys.executable, "-c", COMPILING_SCRIPT], env=variables))
            )
            seconds.append(time.perf_counter() - started)
    report(f"Second run, {compiles[1]} compiles", seconds[1], f"first, {compiles[0]}", seconds[0], 4)


def memory():
    """One worker's resident size over 5,000 distinct jits."""
    sizes = []
    with safeexec.pool(1, cache=False) as ex:
        worker = psutil.Process(ex.submit(os.getpid).result())
        for start in range(0, 5000, 500):
            for future in [ex.submit(jax.jit(lambda x, n=n: x * n), 1.0) for n in range(start, start + 500)]:
                future.result()
            sizes.append(f"{worker.memory_info().rss / 1e6:.0f}")
    print(f"A worker's MB after every 500 jits: {', '.join(sizes)}")


def scaling():
    """Linear time shows as the same cost for each task at a tenth of the size."""
    with safeexec.pool(WORKERS, cache=False) as ex:
        runs = {n: functools.partial(run_all, ex, abs, [(0,)] * n) for n in (1000, 10_000)}
        times = medians(runs, rounds=5)
        report("Each of 10,000 tasks", times[10_000] / 10_000, "each of 1,000", times[1000] / 1000, "near 1")
        numbers = itertools.count()

        def jits(count):
            futures = [ex.submit(jax.jit(lambda n=n: n)) for n in itertools.islice(numbers, count)]
            return [future.result() for future in futures]

        times = medians({n: functools.partial(jits, n) for n in (100, 1000)}, rounds=1, warm_up=1)
        report("Each of 1,000 jits", times[1000] / 1000, "each of 100", times[100] / 100, "near 1")
        runs = {n: functools.partial(negate, ex, np.ones(n << 17)) for n in (100, 1000)}
        times = medians(runs, rounds=3, warm_up=1)
        report("Each MB of a 1 GB array", times[1000] / 1000, "each of 100 MB", times[100] / 100, "near 1")


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (vqe, network, empty, small, array, repeated, sampler, second_run, memory, scaling)
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {loky.cpu_count()} cores\n")
    print("| | safeexec | peer | peer's time | peer / safeexec | target |\n|---|--:|---|--:|--:|--:|")
    for benchmark in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark]()
