"""quimb's own TNOptimizer reaches the serial loss on every back end, from a script and from a notebook."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checks import run_notebook, run_script
from main_job import SMALL, assert_runs_agree

EVERY_BACK_END = """
def run_all(backends):
    import engines
    minimise(None)
    for backend in backends:
        with engines.opened(backend, cache=False) as ex:
            steps = []
            minimise(ex, lambda optimizer: steps.append(ex.stats()))
        assert len(ops) <= steps[-1].compiles <= len(ops) + 2 or backend == "thread", steps[-1]
        assert steps[-1].compiles == steps[0].compiles, steps[-1]
        assert steps[-1].traces == steps[0].traces or backend not in ("pool", "dask"), steps[-1]
        assert steps[-1].bytes_sent - steps[-2].bytes_sent < 2500 * len(ops), steps[-1]
"""
BACKENDS = ["pool", "dask", "loky", "fork", "thread"]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_from_a_script(tmp_path):
    script = f"{SMALL}{EVERY_BACK_END}\nif __name__ == '__main__':\n    run_all({BACKENDS})"
    assert_runs_agree(run_script(script, tmp_path, timeout=390), runs=6)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backends", [BACKENDS[:1], BACKENDS[1:]], ids=["pool", "others"])
@pytest.mark.slow_on("others")
def test_from_a_jupyter_kernel(backends, tmp_path):
    cells = SMALL, EVERY_BACK_END, f"run_all({backends})", "safeexec.explain(energy)"
    printed = run_notebook(cells, tmp_path)
    assert_runs_agree("".join(m["text"] for m in printed if m.get("name") == "stdout"), len(backends) + 1)
    assert any("cones" in message.get("data", {}).get("text/html", "") for message in printed)


# MPI's launcher listens on every interface, so it gets a network of its own that has only loopback.
LOOPBACK_ONLY = [
    *("unshare", "--net", "--map-root-user", sys.executable, "-c"),
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1)); "
    "os.execvp(sys.argv[1], sys.argv[1:])",
]


@pytest.mark.slow
def test_on_mpi(tmp_path):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs mpiexec and mpi4py")
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"], check=False).returncode:
        pytest.skip("needs a private network namespace, to keep MPI off the host's interfaces")
    main = """
if __name__ == "__main__":
    from mpi4py.futures import MPIPoolExecutor
    minimise(None)
    with safeexec.wrap(MPIPoolExecutor()) as ex:
        minimise(ex)
        assert (ex.size, len(ex.stats().workers)) == (2, 2)
        assert ex.stats().compiles <= len(ops) + 2, ex.stats()
"""
    launcher = [*LOOPBACK_ONLY, mpiexec, "-hosts", "127.0.0.1", "-n", "3"]
    assert_runs_agree(
        run_script(SMALL + main, tmp_path, launcher=launcher, flags=["-m", "mpi4py.futures"]), 2
    )
