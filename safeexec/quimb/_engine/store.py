"""Stands in until the table of stored names points at `disk_cache`."""

from safeexec._system.disk_cache import DiskCache as Store

__all__ = ["Store"]
