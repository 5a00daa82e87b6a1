"""Which process this is, on any host and across forks, when it started, its CPU, and how a child ended."""

import functools
import hashlib
import os
import platform
import signal
import time
from pathlib import Path

from safeexec._system.forks import PerProcess


class _Identity(PerProcess):
    def renew(self) -> None:
        self.token = os.urandom(8)
        self.name = f"{platform.node()}:{os.getpid()}"


_identity = _Identity()


def token() -> bytes:
    """Random bytes that no other process has."""
    return _identity.token


def name() -> str:
    return _identity.name


def _start_time() -> float:
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0


#: In seconds since the epoch, or 0 where the system does not say. A fork keeps its parent's.
START_TIME = _start_time()


@functools.cache
def cpu_signature() -> str:
    """The architecture and a digest of the instruction set extensions."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), None)
    # Where the features cannot be read, only the host itself is known to match.
    words = sorted(features.partition(":")[2].split()) if features else [platform.node()]
    return f"{platform.machine()}-{hashlib.sha256(' '.join(words).encode()).hexdigest()[:12]}"


def describe_exit(pid: int, code: int) -> str:
    """How a child ended, given its return code."""
    if code >= 0:
        return f"process {pid} exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    hint = ", which the system also sends when memory runs out" if name == "SIGKILL" else ""
    return f"process {pid} was killed by {name} (signal {-code}){hint}"
