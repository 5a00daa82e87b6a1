"""Listeners that record JAX's traces and compiles on behalf of the running task."""

import functools
import os
import reprlib
import threading
import time
import types
import zlib
from typing import Any

import jax
import numpy as np

from safeexec._jax import compat
from safeexec._jax.shared_cache import shared_cache
from safeexec._system import memory
from safeexec._system.forks import PerProcess
from safeexec._telemetry import recording

_TRACE = "/jax/core/compile/jaxpr_trace_duration"
_LOWER = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILE = "/jax/core/compile/backend_compile_duration"
_CACHE_LOOKUP = "/jax/compilation_cache/compile_requests_use_cache"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_SPANS = 256
# Machine code lies outside the heap, where it is not counted.
_BYTES_OF_CODE = 1 << 18


class _Thread(threading.local):
    depth = 0
    allocated = 0
    cache_hit = False
    cache_key: str | None = None


class _Monitor(PerProcess):
    installed = False

    def renew(self) -> None:
        self.thread = _Thread()
        self.lock = threading.Lock()


_monitor = _Monitor()


def install() -> None:
    if _monitor.installed:
        return
    with _monitor.lock:
        if not _monitor.installed:
            jax.monitoring.register_scalar_listener(_on_start)
            jax.monitoring.register_event_listener(_on_event)
            jax.monitoring.register_event_duration_secs_listener(_on_end)
            _monitor.installed = True


def _on_start(event: str, value: float, **details: str | int) -> None:
    if event not in (_TRACE, _LOWER, _COMPILE):
        return
    thread, activity = _monitor.thread, recording.active()
    thread.depth += 1
    thread.cache_hit, thread.cache_key = False, None
    if thread.depth == 1 and activity:
        if event == _TRACE and activity.before_trace:
            activity.before_trace(str(details.get("fun_name")))
        # A trace that JAX finds in its cache fires the event too, so only what follows one is measured.
        thread.allocated = memory.allocated() if event != _TRACE else 0


def _on_event(event: str, **details: str | int) -> None:
    if event == _CACHE_LOOKUP:
        _monitor.thread.cache_key = compat.cache_key_in_progress()
        shared_cache.claim(_monitor.thread.cache_key)
    elif event == _CACHE_HIT:
        _monitor.thread.cache_hit = True


def _on_end(event: str, duration_secs: float, **details: str | int) -> None:
    if event not in (_TRACE, _LOWER, _COMPILE):
        return
    thread, activity = _monitor.thread, recording.active()
    thread.depth = max(0, thread.depth - 1)
    if event == _COMPILE:
        shared_cache.release(compiled=not thread.cache_hit)
    if activity is None:
        return
    if thread.depth == 0:
        activity.seconds += duration_secs
        if thread.allocated:
            activity.retained_bytes += max(0, memory.allocated() - thread.allocated)
        if len(activity.spans) < _MAX_SPANS:
            phase = "compiling" if event == _COMPILE else "tracing"
            activity.spans.append((phase, time.time() - duration_secs, duration_secs))
    if event == _LOWER:
        # The trace event also fires when JAX finds a trace in its cache. Lowering follows only a new one.
        activity.traces += 1
    elif event == _COMPILE:
        activity.retained_bytes += _BYTES_OF_CODE
        name = str(details.get("fun_name")).removeprefix("jit(").removesuffix(")")
        try:
            site, facts = _describe_call()
        except Exception:  # A user's `__repr__` or pytree must not fail the compile.
            site, facts = "", {}
        build = recording.Build(name, site, duration_secs, thread.cache_hit, facts, thread.cache_key)
        activity.builds.append(build)


def _describe_call() -> tuple[str, dict[str, str]]:
    call = compat.jit_call_in_progress()
    if call is None:
        return "", {}
    facts = {f"static argument {name}": _shorten(repr(value)) for name, value in call.static.items()}
    for name, value in call.traced.items():
        leaves, structure = jax.tree.flatten(value)
        shapes = ", ".join(map(_describe_leaf, leaves))
        facts[f"argument {name}"] = _shorten(shapes if len(leaves) == 1 else f"{shapes} in {structure}")
    function, bound = _innermost(call.function)
    if not isinstance(function, types.FunctionType):
        return type(function).__name__, facts
    if function.__globals__.get("__name__", "").startswith("jax."):
        return "", facts
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    bound |= {name: scope[name] for name in code.co_names if name in scope}
    bound |= {name: cell.cell_contents for name, cell in cells}
    defaults = function.__defaults__ or ()
    bound |= zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    facts |= {f"captured value {name}": text for name, v in bound.items() if (text := _describe_value(v))}
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}", facts


def _innermost(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function under transforms and partials, and the values that the partials bind."""
    bound: dict[str, Any] = {}
    for _ in range(32):
        if isinstance(function, functools.partial):
            bound |= {f"args[{index}]": arg for index, arg in enumerate(function.args)} | function.keywords
            function = function.func
        elif inner := getattr(function, "__wrapped__", None) or getattr(function, "__func__", None):
            function = inner
        else:
            break
    return function, bound


def _describe_leaf(leaf: Any) -> str:
    kind = jax.typeof(leaf)
    return f"{'weak ' * kind.weak_type}{kind.dtype}[{','.join(map(str, kind.shape))}]"


def _describe_value(value: Any) -> str | None:
    if isinstance(value, (*_SCALARS, np.generic)):
        return reprlib.repr(value)
    if isinstance(value, np.ndarray) or type(value) is compat.ARRAY_TYPE:
        value = np.asarray(value)
        sample = value.flat[:: value.size // 1021 or 1]
        return f"{value.dtype}{list(value.shape)} with checksum {zlib.crc32(sample.tobytes()):08x}"
    return None


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:68]}... {zlib.crc32(text.encode()):08x}"
