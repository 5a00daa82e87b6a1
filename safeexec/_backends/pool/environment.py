"""The environment of each process in `pool()`: its share of the cores, and its device."""

import os
import subprocess
import sys
from collections.abc import Sequence

from safeexec._compat import jax_presence
from safeexec._errors import InputError

_THREAD_VARIABLES = (
    "PJRT_NPROC",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def cores() -> int:
    """Those that affinity and container limits leave to this process."""
    import loky

    return int(loky.cpu_count())


def find_gpus() -> list[str]:
    """The GPUs that JAX can use, as `CUDA_VISIBLE_DEVICES` names them. JAX is started elsewhere to ask."""
    variables = os.environ | {_PREALLOCATE: "false", "JAX_PLATFORMS": ""}
    command = [sys.executable, "-c", "import jax; print(len(jax.devices('gpu')))"]
    probe = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        reason = probe.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f'pool(devices="gpu") found no GPU that JAX can use ({reason}). Check the driver and {_VISIBLE}, '
            "install JAX with CUDA support, or leave out `devices` to run on the CPU."
        )
    count, visible = int(probe.stdout.split()[-1]), os.environ.get(_VISIBLE)
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def for_workers(workers: int, devices: str | None, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Variables that the user has set are kept, except those that choose the device."""
    shared = dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores() // workers)))
    # Even a worker with a GPU of its own may share it with the driver, which loads the results.
    shared |= {_PREALLOCATE: "false"} | os.environ.copy()
    if jax_presence.imported() and (platforms := sys.modules["jax"].config.jax_platforms):
        shared["JAX_PLATFORMS"] = platforms
    if devices is not None:
        shared["JAX_PLATFORMS"] = "cpu" if devices == "cpu" else ""
    return [shared | ({_VISIBLE: gpus[index % len(gpus)]} if gpus else {}) for index in range(workers)]
