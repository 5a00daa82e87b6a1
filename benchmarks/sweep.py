"""Time `sweep` beside both TNOptimizers on the critical Ising ring, each run from a cold process.

    taskset -c 0 python benchmarks/sweep.py --results results.json --plot docs/sweep.png

Name rows such as `sweep-32` to run only those; with --results, the others are kept from the earlier run.
"""

import argparse
import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

CONTENDERS = {"stock": "quimb TNOptimizer", "safeexec": "safeexec TNOptimizer", "sweep": "sweep"}
SIZES = (16, 32, 64, 128)
ROWS = [f"{contender}-{qubits}" for contender in CONTENDERS for qubits in SIZES]
DEPTH, FIELD, ACCURACY = 2, 1.0, 1e-3


def optimise(row, cap):
    """Print a line for each loss as it comes, since the cap can end this process inside a compile."""
    import ising
    import jax  # noqa: F401  Imports are not timed.
    import quimb.tensor as qtn

    from safeexec.quimb import TNOptimizer, sweep

    def peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )

    wall, cpu, megabytes = time.perf_counter(), time.process_time(), peak_megabytes()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (round(cpu + cap), resource.RLIM_INFINITY))

    def report(run):
        line = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "loss": float(run.loss)}
        line |= {"sweeps": getattr(run, "sweeps", 0), "megabytes": peak_megabytes() - megabytes}
        print(json.dumps(line), flush=True)

    contender, qubits = row.split("-")[0], int(row.split("-")[1])
    if contender == "sweep":
        sweep(ising.ansatz(qubits, DEPTH), ising.hamiltonian(qubits, FIELD), callback=report)
    else:
        cls, options = (qtn.TNOptimizer, {}) if contender == "stock" else (TNOptimizer, {"cache": False})
        ising.optimizer(cls, qubits, DEPTH, field=FIELD, callback=report, **options).optimize(10_000)


def run_cold(row, cap):
    child = subprocess.run(
        [sys.executable, __file__, "--child", "--cap", str(cap), row], stdout=subprocess.PIPE
    )
    capped = child.returncode == -signal.SIGXCPU
    if not capped:
        child.check_returncode()
    return {"capped_at": cap if capped else None, "trace": list(map(json.loads, child.stdout.splitlines()))}


def runs_of(results, qubits):
    """Each contender's run at one size, and the best energy of any."""
    runs = {name: results[f"{name}-{qubits}"] for name in CONTENDERS if f"{name}-{qubits}" in results}
    return runs, min((line["loss"] for run in runs.values() for line in run["trace"]), default=0.0)


def print_table(results):
    def seconds(line, otherwise):
        return f"{line['cpu']:.1f} ({line['wall']:.1f})" if line else otherwise

    print("Seconds of CPU time (and of wall time) after imports.")
    print("| qubits | optimiser | first loss | within 0.1% | end | energy | first sweep | added MB |")
    print("|---" * 8 + "|")
    for qubits in SIZES:
        runs, best = runs_of(results, qubits)
        for name, run in runs.items():
            trace, cap = run["trace"], run["capped_at"]
            late = f"> {cap}" if cap else "never"
            close = next((line for line in trace if line["loss"] <= best + ACCURACY * abs(best)), None)
            swept = [line for line in trace if line["sweeps"] == 0 and name == "sweep"]
            cells = [
                seconds(trace and trace[0], late),
                seconds(close, late),
                late if cap else seconds(trace[-1], ""),
                f"{min(line['loss'] for line in trace):.4f}" if trace else "",
                f"{swept[-1]['cpu'] - swept[0]['cpu']:.2f}" if swept else "",
                f"{trace[-1]['megabytes']:.0f}" if trace else "",
            ]
            print(f"| {qubits} | {CONTENDERS[name]} | {' | '.join(cells)} |")


def plot(results, path):
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for qubits, ax in zip(SIZES, figure.subplots(1, len(SIZES), sharex=True, sharey=True), strict=True):
        runs, best = runs_of(results, qubits)
        for name, run in runs.items():
            losses = np.minimum.accumulate([line["loss"] for line in run["trace"]])
            times, colour = [line["cpu"] for line in run["trace"]], f"C{list(CONTENDERS).index(name)}"
            ax.loglog(times, (losses - best) / abs(best), color=colour, label=CONTENDERS[name])
            if run["capped_at"] and not times:
                ax.plot(run["capped_at"], 1, ">", color=colour)
        ax.axhline(ACCURACY, color="grey", linestyle=":")
        ax.set(title=f"{qubits} qubits", xlabel="CPU seconds", ylim=(1e-4, 2))
    figure.axes[0].set_ylabel("energy above the best, relative")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--cap", type=int, default=240, help="CPU seconds after which a run is ended")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the runs in")
    parser.add_argument("--plot", type=Path, help="where to draw energy against time")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.child:
        return optimise(options.rows[0], options.cap)

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for row in options.rows or ROWS:
        print(f"running {row}", file=sys.stderr)
        results[row] = run_cold(row, options.cap)
        if options.results:
            options.results.write_text(json.dumps(results))
    print_table(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
