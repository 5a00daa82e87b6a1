"""Run JAX code on any executor, correctly and compiled once."""

from safeexec._backends.base import Backend
from safeexec._errors import SafeExecError
from safeexec._executor import SafeExecutor, pool, wrap
from safeexec._program import Program, freeze
from safeexec._serialize.explain import explain
from safeexec._serialize.fingerprint import fingerprint
from safeexec._serialize.reducers import register_reducer
from safeexec._serialize.spec import Spec, spec
from safeexec._serialize.stored import dumps, loads
from safeexec._version import __version__

__all__ = [
    "Backend",
    "Program",
    "SafeExecError",
    "SafeExecutor",
    "Spec",
    "__version__",
    "dumps",
    "explain",
    "fingerprint",
    "freeze",
    "loads",
    "pool",
    "register_reducer",
    "spec",
    "wrap",
]
