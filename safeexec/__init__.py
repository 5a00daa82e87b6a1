"""Run JAX code on any executor, correctly and compiled once."""

from safeexec._backends.base import Backend
from safeexec._errors import SafeExecError
from safeexec._executor import SafeExecutor, pool, wrap
from safeexec._serialize.reducers import register_reducer
from safeexec._serialize.stored import dumps, loads
from safeexec._version import __version__

__all__ = ["Backend", "SafeExecError", "SafeExecutor", "__version__", "dumps", "loads", "pool", "register_reducer", "wrap"]
