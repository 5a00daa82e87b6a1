"""Optimising a circuit group by group."""

from safeexec.quimb._sweep.api import sweep
from safeexec.quimb._sweep.result import SweepResult

__all__ = ["SweepResult", "sweep"]
