"""Where a run stands."""

import math
from typing import NamedTuple

from safeexec.quimb._arrays import Array


class State(NamedTuple):
    """It is immutable, so Ctrl-C cannot leave a new point paired with the old objective."""

    point: Array
    objective: float
    updates: int = 0
    sweeps: int = 0
    restarts: int = 0
    # How far the objective fell in the latest sweep.
    fall: float = math.inf
