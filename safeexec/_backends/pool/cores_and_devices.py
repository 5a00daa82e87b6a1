"""The environment of each process in `pool()`: its share of the cores, and its device."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence

from safeexec._compat import jax_presence
from safeexec._errors import InputError

# OpenBLAS, MKL, BLIS and numexpr read the first too. Variables of their own would take precedence over it,
# even where the user sets it later, as in an initializer.
_THREAD_VARIABLES = "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# A line of `nvidia-smi -L`, with the indented ones of its slices.
_LISTED_GPU = re.compile(r"^GPU (\d+):.*UUID: ([^)]+)\)\n?((?:[ \t]+MIG.*\n?)*)", re.MULTILINE)
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def cores() -> int:
    """Those that affinity and container limits leave to this process."""
    import loky

    return int(loky.cpu_count())


def find_gpus() -> list[str]:
    """The GPUs or slices that JAX can use, as `CUDA_VISIBLE_DEVICES` names them. Starts no JAX here."""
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
    named = [name.strip() for name in visible.split(",")] if visible else None
    return _with_slices(named, count, _list_gpus())


def _list_gpus() -> str:
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""


def _with_slices(named: list[str] | None, count: int, listing: str) -> list[str]:
    """The visible GPUs, with each one that MIG has split replaced by its slices.

    A process sees one slice at most, so JAX's `count` of devices says nothing of how many there are.
    """
    slices: dict[str, list[str]] = {}  # by a GPU's number, and by its UUID
    numbers = []
    for number, uuid, lines in _LISTED_GPU.findall(listing):
        slices[number] = slices[uuid] = re.findall(r"UUID: (MIG-[^)]+)", lines)
        numbers.append(number)
    if not any(slices.values()) and not any(name.startswith("MIG-") for name in named or ()):
        return named[:count] if named else [str(number) for number in range(count)]

    def slices_of(name: str) -> list[str]:
        """CUDA accepts the start of a UUID."""
        matches = (each for uuid, each in slices.items() if name.startswith("GPU-") and uuid.startswith(name))
        return slices.get(name) or next(matches, [])

    return [device for name in named or numbers for device in slices_of(name) or [name]]


def for_workers(workers: int, devices: str | None, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Variables that the user has set are kept, except those that choose the device."""
    of_xla = () if os.environ.get("NPROC") else ("PJRT_NPROC",)  # XLA reads the former without the latter.
    shared = dict.fromkeys((*_THREAD_VARIABLES, *of_xla), str(max(1, cores() // workers)))
    # Even a worker with a GPU of its own may share it with the driver, which loads the results.
    shared |= {_PREALLOCATE: "false"} | os.environ.copy()
    if jax_presence.imported() and (platforms := sys.modules["jax"].config.jax_platforms):
        shared["JAX_PLATFORMS"] = platforms
    if devices is not None:
        shared["JAX_PLATFORMS"] = "cpu" if devices == "cpu" else ""
    return [shared | ({_VISIBLE: gpus[index % len(gpus)]} if gpus else {}) for index in range(workers)]
