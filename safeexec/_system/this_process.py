"""Which process this is, on any host and across forks, and which CPU it runs on."""

import functools
import hashlib
import os
import platform
from pathlib import Path

_HOST = platform.node()
_token = os.urandom(8)


def token() -> bytes:
    """Random bytes that no other process has."""
    return _token


def _renew() -> None:
    global _token
    _token = os.urandom(8)


os.register_at_fork(after_in_child=_renew)


def name() -> str:
    return f"{_HOST}:{os.getpid()}"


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
