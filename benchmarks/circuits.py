"""Time whole jobs, the build and then 200 gradients, beside qulacs, lightning and TensorCircuit.

    python -m venv peers && peers/bin/pip install qulacs pennylane-lightning tensorcircuit-ng jax
    python benchmarks/circuits.py --peers peers/bin/python --results results.json

PennyLane and quimb need different versions of autoray, so the peers have their own environment. Each job
runs in a fresh process and is timed from after its imports. After 3 s of steps, the remaining ones are
counted at the median so far. A job that took under 2 s counts with the better of two runs.

A peer is tried in each way that can help it, and on one thread and on all. It is stopped if its first two
gradients take 1.5 times as long as the fastest peer's run (TensorCircuit: its whole job), or 5 s if more.
Name problems to run only those; with --results, the others are kept from before.
"""

import argparse
import gc
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from circuit_problems import LARGEST, PROBLEMS, light_cones
from circuit_simulators import SIMULATORS

STEPS, SECONDS_OF_STEPS = 200, 3
PEERS = ("qulacs", "lightning", "tensorcircuit")
ALL = PROBLEMS | LARGEST


def job(name, simulator, cap):
    problem, build = ALL[name](), SIMULATORS[simulator]()
    start, random = np.array(problem["start"]), np.random.default_rng(0)
    points = start + random.normal(0, 0.1, (STEPS, len(start)))
    signal.setitimer(signal.ITIMER_REAL, cap)
    times, results = [time.perf_counter()], []
    step = build(problem)
    for point in points:
        results.append(step(point))
        times.append(time.perf_counter())
        if len(results) == 2:
            signal.setitimer(signal.ITIMER_REAL, 0)
        if times[-1] - times[1] > SECONDS_OF_STEPS:
            break
    (energy, gradient), each, took = results[1], np.median(np.diff(times)[1:]), times[-1] - times[0]
    run = {
        "total": took + each * (STEPS - len(results)),
        "took": took,
        "first": times[1] - times[0],
        "step": each,
    }
    run |= {"energy": float(energy), "gradient": gradient.tolist()}
    run["peak_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if simulator == "safeexec":
        run["share"] = planned_multiplications() / each / multiplications_per_second()
    print(json.dumps(run))


def planned_multiplications():
    """The real multiplications of one gradient, from the passes of this process's state vectors."""
    from safeexec.quimb._statevector.native import NativeCode

    programs = {}
    for code in (one for one in gc.get_objects() if type(one) is NativeCode):
        programs |= {key: one for key, one in code.programs.items() if not isinstance(key, tuple)}
    return sum(program.multiplications for program in programs.values())


def multiplications_per_second():
    """The machine's limit: what BLAS reaches on all cores in a product of large matrices."""
    matrix, best = np.ones((1500, 1500)), np.inf
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return len(matrix) ** 3 / best


def run_cold(python, name, simulator, cap, threads=None):
    print(f"{name}: {simulator}, threads={threads or 'default'}", end=" ", file=sys.stderr, flush=True)
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "QULACS_NUM_THREADS"], str(threads))
    command = [python, __file__, name, "--child", simulator, "--cap", str(cap)]
    child = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | (limits if threads else {}))
    run = {"total": cap, "stopped": True}
    if child.returncode != -signal.SIGALRM:
        child.check_returncode()
        run = json.loads(child.stdout.splitlines()[-1])
    print(cell(run | {"way": simulator}), file=sys.stderr)
    return run | {"way": simulator, "threads": threads}


def best_run(*arguments):
    """A short job is run twice, since other work on the machine can only slow it."""
    first = run_cold(*arguments)
    is_short = "energy" in first and first["took"] < 2
    return min(first, run_cold(*arguments), key=lambda run: run["total"]) if is_short else first


def ways(problem):
    """The ways that can win, with their numbers of threads. Below 13 qubits, neither library uses more."""
    width = problem["qubits"]
    amplitudes = sum(2 ** cone["qubits"] for cone in light_cones(problem))
    if amplitudes < 2 * 2**width:
        yield from ((f"{peer}/cones", 1) for peer in PEERS)
    if 2**width < 2 * amplitudes:
        yield from (("qulacs", None), ("lightning", None)) if width >= 13 else ()
        yield from (("qulacs", 1), ("lightning", 1))
        # These two hold the Hamiltonian's matrix, and TensorCircuit also a state for each gate.
        yield from (("lightning/sparse", 1), ("tensorcircuit", None)) if width < 20 else ()


def compare(name, peers, cap):
    runs = {"safeexec": best_run(sys.executable, name, "safeexec", cap)}
    for way, threads in ways(ALL[name]()) if peers else ():
        peer, done = way.split("/")[0], [runs[one] for one in PEERS if "energy" in runs.get(one, {})]
        # TensorCircuit takes long to compile, and may make up for that in its steps.
        allowed = (1.5 * run["total" if peer == "tensorcircuit" else "took"] for run in done)
        run = best_run(peers, name, way, min(cap, max(min(allowed, default=cap), 5)), threads)
        if "energy" in run:
            np.testing.assert_allclose(run["energy"], runs["safeexec"]["energy"], atol=1e-8, err_msg=way)
            np.testing.assert_allclose(
                run.pop("gradient"), runs["safeexec"]["gradient"], atol=1e-8, err_msg=way
            )
        runs[peer] = min(runs.get(peer, run), run, key=lambda run: ("stopped" in run, run["total"]))
    runs["safeexec"].pop("gradient", None)
    return runs


def cell(run):
    if run is None or "stopped" in run:
        return f"stopped at {run['total']:.0f} s" if run else ""
    total, step = (f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (run["total"], 1e3 * run["step"]))
    return f"{total} ({step})" + " c" * run["way"].endswith("cones")


def print_table(results):
    print("Seconds for the whole job (and milliseconds for a step). c: by light cones.")
    columns = ["problem", "safeexec", *PEERS, "lead", "share of the limit", "peak MiB"]
    print(f"| {' | '.join(columns)} |\n|---" + "|--:" * (len(columns) - 1) + "|")
    for name, runs in results.items():
        own, finished = (
            runs["safeexec"],
            [runs[peer]["total"] for peer in PEERS if "energy" in runs.get(peer, {})],
        )
        row = [name, *(cell(runs.get(who)) for who in ("safeexec", *PEERS))]
        row.append(f"{min(finished) / own['total']:.1f}x" if finished else "")
        row += [f"{own['share']:.0%}", f"{own['peak_mib']:,.0f}"] if "energy" in own else ["", ""]
        print(f"| {' | '.join(row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(ALL)}; by default all but the last")
    parser.add_argument("--peers", help="a Python that has the peers; without it, safeexec runs alone")
    parser.add_argument("--cap", type=float, default=120, help="seconds that two gradients may take")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the runs in")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.problems) - set(ALL):
        parser.error(f"no such problem: {', '.join(sorted(unknown))}")
    if options.child:
        return job(options.problems[0], options.child, options.cap)

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in options.problems or PROBLEMS:
        results[name] = results.get(name, {}) | compare(name, options.peers, options.cap)
        if options.results:
            options.results.write_text(json.dumps(results))
    print_table(results)


if __name__ == "__main__":
    main()
