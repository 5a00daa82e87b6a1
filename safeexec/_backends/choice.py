"""Which back end serves an executor. A new one in this package needs a row in `_BUILT_IN`."""

import importlib
import sys
import warnings
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from safeexec._backends.base import Backend
from safeexec._errors import InputTypeError, SafeExecWarning, UnsupportedError

ENTRY_POINTS = "safeexec.backends"

# The engine's module and class, then the module here and its class. Only the one in use is imported.
_BUILT_IN = (
    ("distributed.client", "Client", "dask.backend", "DaskBackend"),
    ("distributed.cfexecutor", "ClientExecutor", "dask.backend", "DaskBackend"),
    ("multiprocessing.pool", "Pool", "multiprocessing", "for_pool"),
    ("submitit.core.core", "Executor", "submitit", "SubmititBackend"),
    ("concurrent.futures.process", "ProcessPoolExecutor", "process_pool", "ProcessPoolBackend"),
    ("loky.process_executor", "ProcessPoolExecutor", "process_pool", "ProcessPoolBackend"),
    ("joblib.externals.loky.process_executor", "ProcessPoolExecutor", "process_pool", "ProcessPoolBackend"),
)
# Reading the entry points is slow, and none is meant for these.
_WELL_KNOWN = ("concurrent.futures.", "loky.", "distributed.")


def _is_a(executor: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the module."""
    return isinstance(executor, getattr(sys.modules.get(module), name, ()))


def backend_for(executor: Any) -> Backend | None:
    """None for a pool of threads, which needs no bytes."""
    if isinstance(executor, Backend):
        return executor
    if not type(executor).__module__.startswith(_WELL_KNOWN) and (found := _from_entry_points(executor)):
        return found
    if _is_a(executor, "concurrent.futures.interpreter", "InterpreterPoolExecutor"):
        raise UnsupportedError(
            "wrap() cannot use an InterpreterPoolExecutor, because NumPy and JAX cannot be imported in a "
            "subinterpreter. Use safeexec.pool(), or wrap a ThreadPoolExecutor."
        )
    if isinstance(executor, ThreadPoolExecutor) or _is_a(executor, "multiprocessing.pool", "ThreadPool"):
        return None
    for module, name, ours, maker in _BUILT_IN:
        if _is_a(executor, module, name):
            backend: Backend = getattr(importlib.import_module(f"{__package__}.{ours}"), maker)(executor)
            return backend
    if isinstance(executor, Executor):
        return Backend(executor)
    given = f"the class {executor.__name__}" if isinstance(executor, type) else type(executor).__name__
    raise InputTypeError(
        "wrap() accepts a concurrent.futures.Executor (such as a thread, process, loky or MPI pool), a "
        "dask Client, a multiprocessing.Pool, a submitit executor or a safeexec.Backend. It got "
        f"{given}. For workers of safeexec's own, call safeexec.pool()."
    )


def thread_pool(executor: Any) -> Executor:
    """What `backend_for` took for a pool of threads, as an `Executor`."""
    if isinstance(executor, Executor):
        return executor
    from safeexec._backends.multiprocessing import ThreadPoolAdapter

    return ThreadPoolAdapter(executor)


def _from_entry_points(executor: object) -> Backend | None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            candidate = entry.load()
            accepted = candidate.accepts(executor)
        except Exception as error:
            message = (
                f"The back end {entry.name!r} is skipped, because it fails with {error!r}. Reinstall it."
            )
            warnings.warn(message, SafeExecWarning, stacklevel=4)
            continue
        if accepted:
            backend: Backend = candidate(executor)
            return backend
    return None
