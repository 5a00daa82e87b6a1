"""Optimising a circuit group by group."""

from safeexec.quimb._sweep.api import sweep

__all__ = ["sweep"]
