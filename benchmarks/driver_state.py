"""What following the driver's state costs:  python benchmarks/driver_state.py [BASELINE_CHECKOUT]

Each contestant is a process with a package of 200 modules of its own imported. They take turns, and each
figure is the median over the rounds. By default the peer is this checkout with the package kept local.
"""

import argparse
import contextlib
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODULES, ROUNDS = 200, 20
MODULE = """
import threading
from . import config
LOCK, TABLE, NAMES = threading.Lock(), {"a": 1, "b": [1, 2]}, ("x", "y")
class Part:
    size = 2
    def area(self): return self.size * config.COUPLING
def empty(): pass
def uses_settings(): return TABLE["a"] * Part().area()
def loss(psi, terms):
    return config.COUPLING * psi.compute_local_expectation_exact(terms, optimize="greedy")
"""


def write_package(folder):
    package = folder / "laboratory"
    package.mkdir()
    (package / "config.py").write_text("COUPLING = 1.0\n")
    for number in range(MODULES):
        (package / f"part{number}.py").write_text(MODULE)
    (package / "__init__.py").write_text(
        "".join(f"from . import part{number}\n" for number in range(MODULES))
    )


def contestant(switched_off):
    """Prints the seconds for one of each job whenever it reads a line."""
    import quimb.tensor as qtn

    import safeexec
    from safeexec.quimb import TNOptimizer

    package = importlib.import_module("laboratory")
    package.__safeexec_local__ = switched_off
    with safeexec.pool(1) as ex:
        psi = qtn.MPS_rand_state(6, 4, seed=0, dtype="float32")
        terms = {where: term.real.astype("float32") for where, term in qtn.ham_1d_heis(6).terms.items()}
        options = {"loss_constants": {"terms": terms}, "autodiff_backend": "jax", "progbar": False}
        losses = [package.part7.loss] * 2
        optimizer = TNOptimizer(psi, losses, executor=ex, **options)
        vector = optimizer.vectorizer.vector.copy()
        jobs = [
            (lambda: [future.result() for future in [ex.submit(int) for _ in range(200)]], 1),
            (lambda: ex.submit(int).result(), 100),
            (lambda: ex.submit(package.part7.empty).result(), 100),
            (lambda: ex.submit(package.part7.uses_settings).result(), 100),
            (lambda: optimizer.vectorized_value_and_grad(vector), 15),
        ]
        for _ in sys.stdin:
            seconds = []
            for job, count in jobs:
                started = time.perf_counter()
                for _ in range(count):
                    job()
                seconds.append((time.perf_counter() - started) / count)
            print(*seconds, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", nargs="?", help="a checkout of another version of safeexec")
    parser.add_argument("--contestant", choices=["on", "off"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(args.contestant == "off")
    here = Path(__file__).resolve().parents[1]
    checkouts = {"followed": (here, "on"), "peer": (args.baseline or here, "off")}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_package(folder)
        running = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--contestant", switch],
                    env=os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{folder}"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, (checkout, switch) in checkouts.items()
        }
        rounds = {name: [] for name in running}
        for _ in range(1 + ROUNDS):
            for name, process in running.items():
                print(file=process.stdin, flush=True)
                rounds[name].append(list(map(float, process.stdout.readline().split())))
    medians = [list(map(statistics.median, zip(*each[1:], strict=True))) for each in rounds.values()]
    print("| Job | Followed, µs | Peer, µs | Ratio |\n|---|--:|--:|--:|")
    titles = (
        "200 empty tasks at once",
        "Empty task, built in",
        "Empty task from the package",
        "Task that reads settings",
        "Warm optimiser step",
    )
    for title, followed, peer in zip(titles, *medians, strict=True):
        print(f"| {title} | {followed * 1e6:.0f} | {peer * 1e6:.0f} | {followed / peer:.2f} |")


if __name__ == "__main__":
    main()
