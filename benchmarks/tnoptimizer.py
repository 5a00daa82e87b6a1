"""Time whole jobs, which is building the optimiser and taking 200 gradients, beside TNOptimizer's peers.

    pip install autograd qulacs symmray torch
    python benchmarks/tnoptimizer.py --results results.json --plot docs/tnoptimizer.png

Each job runs in a fresh process, and is timed from after its imports and its network are made. All but the
largest run on one core, since threads only slow the peers there. Name problems to run only those; with
--results, the others are kept.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

STEPS = 200
#: A job whose steps have taken this many seconds is stopped, and the rest counted at their median.
PATIENCE = 4
PEERS = {
    "ising-16x2": ["qulacs", "jax"],
    "ising-64x2": ["qulacs"],
    "ising-256x2": [],
    "ising-10x3": ["qulacs"],
    "trimmed-16x2": [],
    "trimmed-256x2": [],
    "qaoa": [],
    "peps": ["autograd", "torch"],
    "mps": ["autograd", "torch", "jax"],
    "boundary": ["jax"],
    "fermionic": ["jax"],
    "heavy": [],
    "mps-96": ["torch"],
    "peps-5x5": ["torch"],
    "mera-32": ["torch"],
}
#: These run on every core. A peer does so or takes one thread, whichever is faster.
LARGE = ("mps-96", "peps-5x5", "mera-32")
NAMES = {"jax": "quimb with JAX", "torch": "quimb with torch", "autograd": "quimb with autograd"}
NAMES |= {"cold": "safeexec, first use", "baseline": "earlier safeexec"}
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def builder(problem, contender):
    """The starting point, and a function that builds the function from a point to the loss and gradient."""
    import quimb.tensor as qtn
    from tnoptimizer_problems import PROBLEMS

    arguments, options = PROBLEMS[problem](lambda *arguments, **options: (arguments, options))
    if contender == "qulacs":
        import circuit_problems
        from circuit_simulators import SIMULATORS

        circuit = circuit_problems.ising(*map(int, problem.removeprefix("ising-").split("x")))
        build = SIMULATORS["qulacs/cones" if circuit["qubits"] > 12 else "qulacs"]()
        return lambda: (np.concatenate([gate.params for gate in arguments[0].select("U3")]), build(circuit))
    if contender in ("jax", "torch", "autograd"):
        __import__(contender)
        cls, options = qtn.TNOptimizer, options | {"autodiff_backend": contender}
    else:
        from safeexec.quimb import TNOptimizer as cls

    def build():
        optimizer = cls(*arguments, **options)
        return optimizer.vectorizer.vector.copy(), optimizer.vectorized_value_and_grad

    return build


def job(problem, contender, clock):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores if problem in LARGE else {cores[os.getpid() % len(cores)]})
    warnings.simplefilter("ignore")
    build = builder(problem, contender)
    times = [clock()]
    start, step = build()
    loss, gradient = step(start)
    times.append(clock())
    figures = {"loss": float(loss), "gradient_norm": float(np.linalg.norm(gradient))}
    while len(times) <= STEPS and (len(times) < 12 or times[-1] - times[1] < PATIENCE):
        step(start * (1 + 1e-4 * len(times)))
        times.append(clock())
    median = statistics.median(np.diff(times[1:]))
    return figures | {
        "first": times[1] - times[0],
        "step": median,
        "whole": times[-1] - times[0] + (STEPS + 1 - len(times)) * median,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }


def in_fresh_process(problem, contender, options, cache, threads=1):
    command = [sys.executable, __file__, problem, "--job", contender, "--clock", options.clock]
    variables = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "QULACS_NUM_THREADS"], str(threads))
    variables |= {"SAFEEXEC_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "0"}
    variables |= {"PYTHONPATH": options.baseline} if contender == "baseline" else {}
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    print(problem, contender, done.stdout.strip(), file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def best_run(problem, contender, options, cache):
    """A short job is run three times, since other work on the machine can only slow it."""
    counts = [1] if problem not in LARGE else [os.cpu_count(), *[1] * (contender in PEERS[problem])]
    runs = [in_fresh_process(problem, contender, options, cache, threads) for threads in counts]
    if problem not in LARGE and runs[0]["whole"] < 15 and contender not in ("cold", "baseline"):
        runs += [in_fresh_process(problem, contender, options, cache) for _ in range(2)]
    return min(runs, key=lambda run: run["whole"])


def compare(problem, options):
    """The first job finds the disk cache empty, as after installing. The others find the kernels there."""
    contenders = ["cold", "safeexec", *PEERS[problem], *["baseline"] * bool(options.baseline)]
    with tempfile.TemporaryDirectory() as cache:
        runs = {contender: best_run(problem, contender, options, cache) for contender in contenders}
    for contender, run in runs.items():
        for name in ("loss", "gradient_norm"):
            np.testing.assert_allclose(
                run[name], runs["safeexec"][name], rtol=2e-3, atol=1e-4, err_msg=contender
            )
    return runs


def table(results):
    lines = [
        "| Problem | Contender | Whole job, s | First gradient, s | Step, ms | Peak MB |",
        "|---|---" + "|--:" * 4 + "|",
    ]
    for problem, runs in results.items():
        for contender in sorted(runs, key=lambda contender: contender != "safeexec"):
            run, is_ours = runs[contender], contender in ("safeexec", "cold")
            cells = [problem * (contender == "safeexec"), NAMES.get(contender, contender)]
            for name, scale in (("whole", 1), ("first", 1), ("step", 1e3)):
                lead = "" if is_ours else f" ({run[name] / runs['safeexec'][name]:.1f}x)"
                cells.append(f"{run[name] * scale:.3g}{lead}")
            lines.append(f"| {' | '.join(cells)} | {run['megabytes']:.0f} |")
    return "\n".join(lines)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for contender, marker in zip(["safeexec", "jax", "torch", "autograd", "qulacs"], "os^vD", strict=True):
        points = [
            (runs[contender]["whole"], row) for row, runs in enumerate(results.values()) if contender in runs
        ]
        axes.scatter(*np.reshape(points, (-1, 2)).T, marker=marker, label=NAMES.get(contender, contender))
    axes.set(xscale="log", xlabel=f"Building the optimiser and taking {STEPS} gradients, s")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def compare_workers():
    """The warm step of `heavy` on one one-core worker and on two, timed in turns."""
    import ising
    from tnoptimizer_problems import heavy

    import safeexec
    from safeexec.quimb import TNOptimizer

    def seconds(optimizer):
        started = time.perf_counter()
        ising.step(optimizer)
        return time.perf_counter() - started

    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")
    with safeexec.pool(1) as one, safeexec.pool(2) as two:
        optimizers = [heavy(TNOptimizer, executor=executor) for executor in (one, two)]
        slow, fast = np.median([list(map(seconds, optimizers)) for _ in range(41)], 0)
    print(
        f"A step takes {slow * 1e3:.1f} ms on one worker and {fast * 1e3:.1f} ms on two: {slow / fast:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(PEERS)}; by default all")
    parser.add_argument("--baseline", help="a checkout of an earlier safeexec, to time as well")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a machine with other load")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the figures in")
    parser.add_argument("--report", action="store_true", help="only print and plot what --results holds")
    parser.add_argument("--workers", action="store_true", help="only compare one worker with two")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PEERS):
        parser.error(f"no such problem: {', '.join(sorted(unknown))}")
    if options.workers:
        return compare_workers()
    if options.job:
        return print(json.dumps(job(*options.problems, options.job, CLOCKS[options.clock])))

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for problem in () if options.report else options.problems or PEERS:
        results[problem] = compare(problem, options)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    results = {problem: results[problem] for problem in PEERS if problem in results}
    print(table(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
