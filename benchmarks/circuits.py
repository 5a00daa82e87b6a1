"""Time whole jobs, the build and then 200 gradients, beside qulacs, lightning and TensorCircuit.

    python -m venv peers && peers/bin/pip install qulacs pennylane-lightning tensorcircuit-ng jax
    python benchmarks/circuits.py --peers peers/bin/python --results results.json

PennyLane and quimb need different versions of autoray, so the peers have their own environment. Each job
runs in a fresh process and is timed from after its imports; one under 10 s counts with the better of two
runs. A peer is tried in each way that can help it, and on one thread and on all.
It is stopped once it has taken 1.5 times as long as the fastest peer, or 5 s if
that is more. Name problems to run only those; with --results, the others are kept from before.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from circuit_problems import PROBLEMS, light_cones
from circuit_simulators import SIMULATORS

STEPS = 200
PEERS = ("qulacs", "lightning", "tensorcircuit")


def job(name, simulator, cap):
    problem, build = PROBLEMS[name](), SIMULATORS[simulator]()
    points = np.array(problem["start"]) + np.random.default_rng(0).normal(
        0, 0.1, (STEPS, len(problem["start"]))
    )
    signal.setitimer(signal.ITIMER_REAL, cap)
    times = [time.perf_counter()]
    step = build(problem)
    for point in points:
        energy, gradient = step(point)
        times.append(time.perf_counter())
    signal.setitimer(signal.ITIMER_REAL, 0)
    timing = {"total": times[-1] - times[0], "first": times[1] - times[0], "step": np.median(np.diff(times))}
    print(json.dumps(timing | {"energy": float(energy), "gradient": gradient.tolist()}))


def run_cold(python, name, simulator, cap, threads=None):
    print(f"{name}: {simulator}, threads={threads or 'default'}", end=" ", file=sys.stderr, flush=True)
    limits = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "QULACS_NUM_THREADS"], str(threads))
    command = [python, __file__, name, "--child", simulator, "--cap", str(cap)]
    child = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | (limits if threads else {}))
    run = {"total": cap, "stopped": True}
    if child.returncode != -signal.SIGALRM:
        child.check_returncode()
        run = json.loads(child.stdout.splitlines()[-1])
    print(seconds(run), file=sys.stderr)
    return run | {"way": simulator, "threads": threads}


def best_run(*arguments):
    """A short job is run twice, since other work on the machine can only slow it."""
    first = run_cold(*arguments)
    is_short = "energy" in first and first["total"] < 10
    return min(first, run_cold(*arguments), key=lambda run: run["total"]) if is_short else first


def ways(problem):
    """The ways that can win, with their numbers of threads. Below 13 qubits, neither library uses more."""
    width = problem["qubits"]
    amplitudes = sum(2 ** cone["qubits"] for cone in light_cones(problem))
    if amplitudes < 2 * 2**width:
        yield from ((f"{peer}/cones", 1) for peer in PEERS)
    if 2**width < 2 * amplitudes:
        yield from (("qulacs", 1), ("lightning", 1), ("lightning/sparse", 1), ("tensorcircuit", None))
        yield from (("qulacs", None), ("lightning", None)) if width >= 13 else ()


def compare(name, peers, cap):
    runs = {"safeexec": best_run(sys.executable, name, "safeexec", cap)}
    for way, threads in (
        sorted(ways(PROBLEMS[name]()), key=lambda way: PEERS.index(way[0].split("/")[0])) if peers else ()
    ):
        run, peer = best_run(peers, name, way, cap, threads), way.split("/")[0]
        if "energy" in run:
            np.testing.assert_allclose(run["energy"], runs["safeexec"]["energy"], atol=1e-8, err_msg=way)
            np.testing.assert_allclose(
                run.pop("gradient"), runs["safeexec"]["gradient"], atol=1e-8, err_msg=way
            )
            cap = min(cap, max(1.5 * run["total"], 5))
        runs[peer] = min(runs.get(peer, run), run, key=lambda run: ("stopped" in run, run["total"]))
    runs["safeexec"].pop("gradient", None)
    return runs


def seconds(run):
    return f"> {run['total']:.0f}" if "stopped" in run else f"{run['total']:.2f}"


def print_table(results):
    def cell(run):
        if run is None or "stopped" in run:
            return seconds(run) if run else ""
        return f"{seconds(run)} ({1e3 * run['step']:.3g})" + " c" * run["way"].endswith("cones")

    print("Seconds for the whole job (and milliseconds for a step). c: by light cones.")
    print(f"| problem | safeexec | {' | '.join(PEERS)} | lead |\n|---" + "|--:" * (len(PEERS) + 2) + "|")
    for name, runs in results.items():
        finished = [runs[peer]["total"] for peer in PEERS if "energy" in runs.get(peer, {})]
        lead = f"{min(finished) / runs['safeexec']['total']:.1f}x" if finished else ""
        print(f"| {name} | {' | '.join(cell(runs.get(who)) for who in ('safeexec', *PEERS))} | {lead} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(PROBLEMS)}; by default all")
    parser.add_argument("--peers", help="a Python that has the peers; without it, safeexec runs alone")
    parser.add_argument("--cap", type=float, default=240, help="seconds after which any job is stopped")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the runs in")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"no such problem: {', '.join(sorted(unknown))}")
    if options.child:
        return job(options.problems[0], options.child, options.cap)

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in options.problems or PROBLEMS:
        results[name] = compare(name, options.peers, options.cap)
        if options.results:
            options.results.write_text(json.dumps(results))
    print_table(results)


if __name__ == "__main__":
    main()
