"""Which process this is, on any host and across forks, which CPU it runs on, and how a child ended."""

import functools
import hashlib
import os
import platform
import signal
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
