"""Time safeexec's TNOptimizer beside quimb's. Every figure comes from a fresh process on one core.

    python benchmarks/tnoptimizer.py --results results.json --plot docs/tnoptimizer.png

Name rows to run only those; with --results, the others are kept from the earlier run.
"""

import argparse
import functools
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

ROWS = [f"ising-{size}" for size in ("4x2", "4x3", "10x3", "16x2", "16x3", "32x2", "32x3")]
ROWS += ["qaoa", "peps", "mps", "workers"]
CACHED_ROW, CLOSE_ROW = "ising-16x2", "mps"


def clocks():
    return time.perf_counter(), time.process_time()


def since(start):
    wall, cpu = (now - then for now, then in zip(clocks(), start, strict=True))
    return {"wall": wall, "cpu": cpu}


def medians(timings):
    return {clock: statistics.median(timing[clock] for timing in timings) for clock in ("wall", "cpu")}


def time_steps(step, seconds=2.0, fewest=7):
    timings, started = [], time.perf_counter()
    while len(timings) < fewest or time.perf_counter() - started < seconds:
        start = clocks()
        step()
        timings.append(since(start))
    return medians(timings)


def measure(row, contender, cap):
    """Time from building the problem to its first gradient, then the median warm step."""
    import ising
    import jax
    import numpy as np
    import quimb.tensor as qtn
    from tnoptimizer_problems import PROBLEMS

    from safeexec.quimb import TNOptimizer

    warnings.filterwarnings("ignore", "dtype mismatch")
    start, figures = clocks(), {"jax": jax.__version__}
    if contender == "stock":
        optimizer = PROBLEMS[row](qtn.TNOptimizer)
        # Compile term by term, as the first step would, so that a run over the cap still gives lower bounds.
        terms = getattr(optimizer.handler, "handlers", [])
        for done, term in enumerate(terms, 1):
            term.value_and_grad(optimizer.vectorizer.unpack())
            if since(start)["cpu"] > cap and done < len(terms):
                figures["stopped_at"] = f"{done} of {len(terms)} terms"
                del terms[done:]
                break
    else:
        optimizer = PROBLEMS[row](TNOptimizer, cache=contender == "cached")
    loss, gradient = ising.step(optimizer)
    return figures | {
        "first": since(start),
        "loss": loss,
        "gradient_norm": float(np.linalg.norm(gradient)),
        "step": time_steps(lambda: ising.step(optimizer)),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / (2**20 if sys.platform == "darwin" else 2**10),
    }


def measure_in_turns(row):
    """Warm steps of both optimisers in one process, for a difference smaller than the machine's drift."""
    import ising
    import quimb.tensor as qtn
    from tnoptimizer_problems import PROBLEMS

    from safeexec.quimb import TNOptimizer

    optimizers = {
        "stock": PROBLEMS[row](qtn.TNOptimizer),
        "safeexec": PROBLEMS[row](TNOptimizer, cache=False),
    }
    steps = {name: functools.partial(ising.step, optimizer) for name, optimizer in optimizers.items()}
    rounds = [{name: time_steps(step, seconds=0) for name, step in steps.items()} for _ in range(40)]
    return {name: medians([timings[name] for timings in rounds]) for name in steps}


def measure_workers():
    """Warm steps of one heavy problem on 1 and on 2 one-core workers, in alternating rounds.

    The CPU time is that of the driver plus the busiest worker, which other load on the machine affects less.
    """
    import ising
    import psutil
    from tnoptimizer_problems import heavy

    import safeexec
    from safeexec.quimb import TNOptimizer

    def timed_step(optimizer, processes):
        before, start = [sum(process.cpu_times()[:2]) for process in processes], clocks()
        ising.step(optimizer)
        timing = since(start)
        timing["cpu"] += max(sum(p.cpu_times()[:2]) - used for p, used in zip(processes, before, strict=True))
        return timing

    os.environ["PJRT_NPROC"] = "1"
    warnings.simplefilter("ignore")
    cores, contenders = sorted(os.sched_getaffinity(0)), {}
    with safeexec.pool(1) as one, safeexec.pool(2) as two:
        for workers, executor in ((1, one), (2, two)):
            optimizer = heavy(TNOptimizer, executor=executor, cache=False)
            ising.step(optimizer)
            pids = {future.result() for future in [executor.submit(slow_pid) for _ in range(workers)]}
            processes = [psutil.Process(pid) for pid in pids]
            for process, core in zip(processes, cores, strict=False):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {core})
            contenders[workers] = optimizer, processes
        rounds = [{workers: timed_step(*pair) for workers, pair in contenders.items()} for _ in range(31)]
    return {workers: medians([timings[workers] for timings in rounds]) for workers in contenders}


def slow_pid():
    """Slow, so that each worker of a pool answers one call."""
    time.sleep(0.5)
    return os.getpid()


def in_fresh_process(row, contender, cap, cache_directory):
    command = [sys.executable, __file__, row, "--measure", contender, "--cap", str(cap)]
    environment = os.environ | {"SAFEEXEC_CACHE_DIR": cache_directory, "JAX_ENABLE_COMPILATION_CACHE": "0"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def run_row(row, cap):
    with tempfile.TemporaryDirectory() as directory:
        if row == "workers":
            return in_fresh_process(row, "safeexec", cap, directory)
        figures = {name: in_fresh_process(row, name, cap, directory) for name in ("safeexec", "stock")}
        if row == CACHED_ROW:
            in_fresh_process(row, "cached", cap, directory)
            figures["cached"] = in_fresh_process(row, "cached", cap, directory)
        if row == CLOSE_ROW:
            for name, step in in_fresh_process(row, "turns", cap, directory).items():
                figures[name]["step"] = step
    ours, stock = figures["safeexec"], figures["stock"]
    for name in () if "stopped_at" in stock else ("loss", "gradient_norm"):
        if abs(ours[name] - stock[name]) > 1e-3 * max(1.0, abs(stock[name])):
            raise SystemExit(f"{row}: the {name} is {ours[name]}, but quimb gives {stock[name]}")
    return figures


def table(results, clock):
    lines = [
        "| Problem | First gradient, s: quimb | safeexec | gain | Step, ms: quimb | safeexec | gain "
        "| Peak MB: quimb | safeexec |",
        "|---" + "|--:" * 8 + "|",
    ]
    for row, figures in results.items():
        for name in ("safeexec", "cached") if row != "workers" else ():
            if name not in figures:
                continue
            stock, ours = figures["stock"], figures[name]
            bound = ">" if "stopped_at" in stock else ""
            label = row + (", rerun with the cache" if name == "cached" else "")
            cells = [label + (f" (quimb over the cap at {stock['stopped_at']})" if bound else "")]
            for figure, scale in (("first", 1), ("step", 1e3)):
                theirs, mine = stock[figure][clock] * scale, ours[figure][clock] * scale
                cells += [f"{bound}{theirs:.1f}", f"{mine:.1f}", f"{bound}{theirs / mine:.1f}x"]
            cells += [f"{bound}{stock['peak_mb']:.0f}", f"{ours['peak_mb']:.0f}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(results, clock, path):
    from matplotlib.figure import Figure

    rows = [row for row in results if row != "workers"]
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    measures = (("first", 1, "First gradient, s"), ("step", 1e3, "Warm step, ms"))
    for axes, (name, scale, label) in zip(panels, measures, strict=True):
        for offset, contender, colour in ((-0.2, "stock", "#999999"), (0.2, "safeexec", "#0072b2")):
            runs = [results[row][contender] for row in rows]
            bars = axes.barh(
                [index + offset for index in range(len(rows))],
                [run[name][clock] * scale for run in runs],
                height=0.4,
                color=colour,
                label="quimb" if contender == "stock" else contender,
                log=True,
            )
            axes.bar_label(bars, [" or more" if "stopped_at" in run else "" for run in runs], fontsize=7)
        axes.set_xlabel(label)
        axes.margins(x=0.2)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--cap", type=float, default=1200, help="CPU seconds after which quimb is stopped")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the figures in")
    parser.add_argument("--report", action="store_true", help="only print and plot what --results holds")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="which times to show")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")

    if options.measure:
        (row,) = options.rows
        if row != "workers" and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        if row == "workers":
            figures = measure_workers()
        elif options.measure == "turns":
            figures = measure_in_turns(row)
        else:
            figures = measure(row, options.measure, options.cap)
        print(json.dumps(figures))
        return

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for row in () if options.report else options.rows or ROWS:
        print(f"{row} ...", file=sys.stderr, flush=True)
        results[row] = run_row(row, options.cap)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    results = {row: results[row] for row in ROWS if row in results}
    print(f"Python {platform.python_version()}, {options.clock} time\n\n{table(results, options.clock)}")
    if "workers" in results:
        one, two = (results["workers"][workers][options.clock] for workers in "12")
        print(f"\nA step takes {one * 1e3:.0f} ms on 1 worker and {two * 1e3:.0f} ms on 2: {one / two:.2f}x")
    if options.plot:
        plot(results, options.clock, options.plot)


if __name__ == "__main__":
    main()
