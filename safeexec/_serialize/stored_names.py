"""The names of safeexec's that stored bytes may hold, and where each one's code is today.

A pickle names the functions and classes that rebuild its objects, so this table is what lets the code move.
An entry is never removed, and its target keeps taking the arguments that were stored for it.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any

from safeexec._system.framing import Chunk

Name = tuple[str, str]

# Each row: a module as it was stored, its module today, and the names in it, as `name` or `stored=today`.
# Modules are relative to `safeexec`.
_ROWS = (
    # Stored by the first release, and moved since
    ("_executor", "_driver.executor", "SafeExecutor pool wrap"),
    ("_stats", "_telemetry.stats", "Compile Stats Usage"),
    ("_resident", "_serialize.resident", "Resident"),
    ("_backends.pool", "_backends.pool.backend", "BrokenPoolError"),
    ("_jax.graph.store", "_system.disk_cache", "Store=DiskCache"),
    ("quimb._optimizer.problem", "quimb._optimizer.objective", "Problem=Objective"),
    # Where they were stored
    ("_backends.base", "_backends.base", "Backend"),
    ("_backends.pool.backend", "_backends.pool.backend", "BrokenPoolError"),
    ("_driver.executor", "_driver.executor", "SafeExecutor pool wrap"),
    (
        "_errors",
        "_errors",
        "FormatError InputError InputTypeError LoadError MissingModuleError RemoteError RemoteTraceback "
        "SafeExecError SafeExecWarning SendError ShutdownError UnsupportedTransformError VersionError "
        "WorkerDiedError ResourceError TaskInterruptedError TaskTimeoutError UnsupportedError",
    ),
    ("_compat.numba", "_compat.numba", "jit vectorize"),
    ("_jax.values", "_jax.values", "LeakedTracer array device random_key typed_array"),
    ("_jax.wrappers", "_jax.wrappers", "jit pmap"),
    ("_program", "_program", "Program _unpickle freeze"),
    (
        "_serialize.annotations",
        "_serialize.annotations",
        "annotate fill_alias forward_reference type_alias type_parameter",
    ),
    ("_serialize.blobs", "_serialize.blobs", "from_buffer"),
    ("_serialize.classes", "_serialize.classes", "fill make register"),
    ("_serialize.context", "_serialize.context", "blank fetch replace_attributes"),
    ("_serialize.enums", "_serialize.enums", "leave_member new_member"),
    ("_serialize.exceptions", "_serialize.exceptions", "fill make"),
    ("_serialize.explain", "_serialize.explain", "Explanation explain"),
    ("_serialize.fingerprint", "_serialize.fingerprint", "fingerprint"),
    ("_serialize.functions", "_serialize.functions", "fill make namespace"),
    ("_serialize.names", "_serialize.names", "resolve"),
    (
        "_serialize.reducers",
        "_serialize.reducers",
        "descriptor memoised module reference register_reducer sentinel",
    ),
    ("_serialize.resident", "_serialize.resident", "Resident"),
    ("_serialize.spec", "_serialize.spec", "Spec spec"),
    ("_serialize.stored", "_serialize.stored", "dumps loads"),
    ("_serialize.wrappers", "_serialize.wrappers", "resident set_attributes"),
    ("_telemetry.stats", "_telemetry.stats", "Compile Stats Usage"),
    ("_worker.replies", "_worker.replies", "Shown"),
    # The optimiser
    ("_system.disk_cache", "_system.disk_cache", "DiskCache"),
    ("quimb._optimizer.handler", "quimb._optimizer.handler", "Handler"),
    ("quimb._optimizer.optimizer", "quimb._optimizer.optimizer", "TNOptimizer"),
    ("quimb._optimizer.overhead", "quimb._optimizer.overhead", "OverheadCheck"),
    ("quimb._optimizer.objective", "quimb._optimizer.objective", "Objective"),
    ("quimb._optimizer.vectorizer", "quimb._optimizer.vectorizer", "Vectorizer"),
    # Circuits and sweeps
    ("quimb._circuits.ansatz", "quimb._circuits.ansatz", "Ansatz"),
    ("quimb._circuits.expectation", "quimb._circuits.expectation", "Expectation expectation"),
    ("quimb._circuits.optimizing", "quimb._circuits.optimizing", "CircuitVector NetworkVector"),
    ("quimb._circuits.shortcut", "quimb._circuits.shortcut", "Shortcut"),
    ("quimb._circuits.variables", "quimb._circuits.variables", "Variables"),
    ("quimb._sweep.ansatz", "quimb._circuits.ansatz", "Ansatz"),
    ("quimb._sweep.api", "quimb._sweep.api", "sweep"),
    ("quimb._sweep.result", "quimb._sweep.result", "SweepResult"),
    ("quimb._sweep.state", "quimb._sweep.state", "State"),
    ("quimb._sweep.variables", "quimb._circuits.variables", "Variables"),
)

STORED_NAMES: dict[Name, Name] = {
    (f"safeexec.{stored}", name.partition("=")[0]): (f"safeexec.{module}", name.rpartition("=")[2])
    for stored, module, names in _ROWS
    for name in names.split()
}


def today(module: str, qualname: str) -> Name:
    """Where the object that was stored under this name is now."""
    name, dot, attributes = qualname.partition(".")
    module, name = STORED_NAMES.get((module, name), (module, name))
    return module, name + dot + attributes


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, qualname: str) -> Any:
        return super().find_class(*today(module, qualname))


def unpickle(stream: Chunk, *, buffers: Iterable[Any] = ()) -> Any:
    """`pickle.loads` for a stream that an earlier release may have written."""
    return _Unpickler(io.BytesIO(stream), buffers=buffers).load()
