"""When this process began to import modules."""

import functools
import os
import time as clock
from pathlib import Path


@functools.cache
def time() -> float:
    """In seconds since the epoch, or 0 where the system does not say. A fork may keep its parent's."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return clock.time() - clock.clock_gettime(clock.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0


time()
