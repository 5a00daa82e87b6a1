"""Where stored results look for this class, until the table of stored names leads past it."""

from safeexec.quimb._circuits.ansatz import Ansatz

__all__ = ["Ansatz"]
