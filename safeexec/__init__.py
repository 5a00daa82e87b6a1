"""Run JAX code on any executor, correctly and compiled once."""

from safeexec._backends.base import Backend, Roster
from safeexec._backends.pool.backend import BrokenPoolError
from safeexec._driver.executor import SafeExecutor, pool, wrap
from safeexec._errors import (
    FormatError,
    InputError,
    InputTypeError,
    LoadError,
    MissingModuleError,
    RemoteError,
    RemoteTraceback,
    ResourceError,
    SafeExecError,
    SafeExecWarning,
    SendError,
    ShutdownError,
    TaskInterruptedError,
    TaskTimeoutError,
    UnsupportedError,
    UnsupportedTransformError,
    VersionError,
    WorkerDiedError,
)
from safeexec._program import Program, freeze
from safeexec._serialize.handles import Handle
from safeexec._serialize.inspecting.explain import Explanation, explain
from safeexec._serialize.inspecting.fingerprint import fingerprint
from safeexec._serialize.reducers.objects import register_reducer
from safeexec._serialize.spec import Spec, spec
from safeexec._serialize.stored import dumps, loads
from safeexec._state.hooks import register_state
from safeexec._system.version import __version__
from safeexec._telemetry.stats import Compile, Stats, Usage

__all__ = [
    "Backend",
    "BrokenPoolError",
    "Compile",
    "Explanation",
    "FormatError",
    "Handle",
    "InputError",
    "InputTypeError",
    "LoadError",
    "MissingModuleError",
    "Program",
    "RemoteError",
    "RemoteTraceback",
    "ResourceError",
    "Roster",
    "SafeExecError",
    "SafeExecWarning",
    "SafeExecutor",
    "SendError",
    "ShutdownError",
    "Spec",
    "Stats",
    "TaskInterruptedError",
    "TaskTimeoutError",
    "UnsupportedError",
    "UnsupportedTransformError",
    "Usage",
    "VersionError",
    "WorkerDiedError",
    "__version__",
    "dumps",
    "explain",
    "fingerprint",
    "freeze",
    "loads",
    "pool",
    "register_reducer",
    "register_state",
    "spec",
    "wrap",
]
