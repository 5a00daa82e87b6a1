"""Where stored results look for this class, until the table of stored names leads past it."""

from safeexec.quimb._circuits.variables import Variables

__all__ = ["Variables"]
