"""What stored data needs from the releases that wrote it.

A pickle names the functions and classes that rebuild its objects. When one of those moves, a row here leads
from the stored name to today's. A row is never removed, and its target keeps taking the stored arguments.
Some stored names are from commits between releases.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any

from safeexec._serialize import names
from safeexec._system.framing import Chunk

Name = tuple[str, str]

# Each row: a module as it was stored, its module today, and the names in it, as `name` or `stored=today`.
# Modules are relative to `safeexec`.
_ROWS = (
    ("_executor", "_driver.executor", "SafeExecutor pool wrap"),
    ("_stats", "_telemetry.stats", "Compile Stats Usage"),
    ("_resident", "_serialize.reducers.jits", "Resident"),
    ("_serialize.resident", "_serialize.reducers.jits", "Resident"),
    ("_jax.wrappers", "_jax.jit_and_pmap", "jit pmap unpickled_jit"),
    ("_backends.pool", "_backends.pool.backend", "BrokenPoolError"),
    (
        "_serialize.annotations",
        "_serialize.reducers.annotations",
        "annotate fill_alias forward_reference type_alias type_parameter",
    ),
    ("_serialize.blobs", "_serialize.pickling.blobs", "from_buffer"),
    ("_serialize.classes", "_serialize.reducers.classes", "fill make register"),
    ("_serialize.context", "_serialize.loading.context", "blank fetch replace_attributes"),
    ("_serialize.enums", "_serialize.reducers.enums", "leave_member new_member"),
    ("_serialize.exceptions", "_serialize.reducers.exceptions", "fill make"),
    ("_serialize.explain", "_serialize.inspecting.explain", "Explanation explain"),
    ("_serialize.fingerprint", "_serialize.inspecting.fingerprint", "fingerprint"),
    ("_serialize.functions", "_serialize.reducers.functions", "fill make namespace"),
    (
        "_serialize.reducers",
        "_serialize.reducers.objects",
        "descriptor memoised module reference register_reducer sentinel",
    ),
    ("_serialize.wrappers", "_serialize.reducers.jits", "resident set_attributes"),
    ("_serialize.reducers.wrappers", "_serialize.reducers.jits", "resident set_attributes"),
    ("quimb._sweep.state", "quimb._sweep.run_state", "State"),
    ("quimb._circuits.expectation", "quimb._energy.expectation", "Expectation expectation"),
    # The insides of optimisers and results, which `quimb/_migrations.py` only takes values from
    ("_jax.graph.store", "quimb._migrations", "Store=Fields"),
    ("quimb._circuits.ansatz", "quimb._migrations", "Ansatz=Fields"),
    ("quimb._circuits.optimizing", "quimb._migrations", "CircuitVector=Fields NetworkVector=Fields"),
    ("quimb._circuits.shortcut", "quimb._migrations", "Shortcut=Fields"),
    ("quimb._circuits.variables", "quimb._migrations", "Variables=Fields"),
    ("quimb._optimizer.handler", "quimb._migrations", "Handler=Fields"),
    ("quimb._optimizer.overhead", "quimb._migrations", "OverheadCheck=Fields"),
    ("quimb._optimizer.problem", "quimb._migrations", "Problem=Fields"),
    ("quimb._optimizer.vectorizer", "quimb._migrations", "Vectorizer"),
    ("quimb._sweep.ansatz", "quimb._migrations", "Ansatz=Fields"),
    ("quimb._sweep.variables", "quimb._migrations", "Variables=Fields"),
)

_MOVED: dict[Name, Name] = {
    (f"safeexec.{stored}", name.partition("=")[0]): (f"safeexec.{module}", name.rpartition("=")[2])
    for stored, module, listed in _ROWS
    for name in listed.split()
}


def today(module: str, qualname: str) -> Name:
    """Where the object that was stored under this name is now."""
    name, dot, attributes = qualname.partition(".")
    module, name = _MOVED.get((module, name), (module, name))
    return module, name + dot + attributes


def _resolve(module: str, qualname: str) -> Any:
    return names.resolve(*today(module, qualname))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, qualname: str) -> Any:
        found = super().find_class(*today(module, qualname))
        return _resolve if found is names.resolve else found  # That one takes a name as its arguments.


def unpickle(stream: Chunk, *, buffers: Iterable[Any] = ()) -> Any:
    """`pickle.loads` for a stream that an earlier release may have written."""
    return _Unpickler(io.BytesIO(stream), buffers=buffers).load()
