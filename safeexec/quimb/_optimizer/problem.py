"""Stands in until the table of stored names points at `objective`."""

from safeexec.quimb._optimizer.objective import Objective as Problem

__all__ = ["Problem"]
