"""Time `sweep` to its end, beside `TNOptimizer` with `expectation`, and on two workers.

    python benchmarks/sweep.py --results results.json --plot docs/sweep.png

The problems are the critical Ising ring under a brickwork circuit of depth 2, and the 4x4 Heisenberg grid
under three layers of CZ gates. Each run is timed in a fresh process, from after its imports and with its
workers started. Name rows such as `sweep-32` to run only those; with --results, the others are kept.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

CONTENDERS = {"optimizer": "TNOptimizer", "sweep": "sweep", "workers": "sweep on 2 workers"}
RINGS = ("16", "32", "64", "128")
ROWS = [f"{contender}-{size}" for size in (*RINGS, "grid") for contender in ("optimizer", "sweep")]
ROWS.append("workers-grid")
DEPTH, FIELD, ACCURACY = 2, 1.0, 1e-3


def optimise(row):
    import circuit_problems
    import ising

    import safeexec
    from safeexec.quimb import TNOptimizer, expectation, sweep

    def peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )

    def report(run):
        trace.append((time.perf_counter() - started, float(run.loss)))

    contender, size = row.split("-")
    with contextlib.ExitStack() as stack:
        pool = None
        if contender == "workers":
            pool = stack.enter_context(safeexec.pool(2, initializer=exec, initargs=["import safeexec.quimb"]))
            list(pool.map(time.sleep, [0.5, 0.5]))
        trace, started, megabytes = [], time.perf_counter(), peak_megabytes()
        if size == "grid":
            problem = circuit_problems.heisenberg_grid()
            circuit, terms = circuit_problems.as_quimb(problem)[0], problem["terms"]
        else:
            circuit, terms = ising.ansatz(int(size), DEPTH), ising.hamiltonian(int(size), FIELD)
        if contender == "optimizer":
            TNOptimizer(circuit, expectation(terms), callback=report, progbar=False).optimize(10_000)
        else:
            sweep(circuit, terms, callback=report, executor=pool)
        print(
            json.dumps(
                {
                    "trace": trace,
                    "end": time.perf_counter() - started,
                    "megabytes": peak_megabytes() - megabytes,
                }
            )
        )


def runs_of(results, size):
    """Each contender's run on one problem, and the best energy of any."""
    runs = {name: results[f"{name}-{size}"] for name in CONTENDERS if f"{name}-{size}" in results}
    return runs, min((loss for run in runs.values() for _, loss in run["trace"]), default=0.0)


def print_table(results):
    print("| problem | optimiser | first loss, s | within 0.1%, s | end, s | energy | added MB |")
    print("|---|---" + "|--:" * 5 + "|")
    for size in (*RINGS, "grid"):
        runs, best = runs_of(results, size)
        for name, run in runs.items():
            trace = run["trace"]
            close = next((f"{at:.1f}" for at, loss in trace if loss <= best + ACCURACY * abs(best)), "never")
            problem, lowest = (
                "4x4 grid" if size == "grid" else f"ring of {size}",
                min(loss for _, loss in trace),
            )
            cells = f"{trace[0][0]:.2f} | {close} | {run['end']:.1f} | {lowest:.4f} | {run['megabytes']:.0f}"
            print(f"| {problem} | {CONTENDERS[name]} | {cells} |")


def plot(results, path):
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for size, ax in zip(RINGS, figure.subplots(1, len(RINGS), sharex=True, sharey=True), strict=True):
        runs, best = runs_of(results, size)
        for name, run in runs.items():
            times, losses = np.transpose(run["trace"])
            ax.loglog(times, (np.minimum.accumulate(losses) - best) / abs(best), label=CONTENDERS[name])
        ax.axhline(ACCURACY, color="grey", linestyle=":")
        ax.set(title=f"{size} qubits", xlabel="seconds", ylim=(1e-4, 2))
    figure.axes[0].set_ylabel("energy above the best, relative")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the runs in")
    parser.add_argument("--plot", type=Path, help="where to draw energy against time")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.child:
        return optimise(options.rows[0])

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for row in options.rows or ROWS:
        print(f"running {row}", file=sys.stderr)
        results[row] = json.loads(subprocess.check_output([sys.executable, __file__, "--child", row]))
        if options.results:
            options.results.write_text(json.dumps(results))
    print_table(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
