"""Listeners that record JAX's traces and compiles on behalf of the running task."""

import functools
import os
import reprlib
import threading
import types
import zlib
from typing import Any

import jax
import numpy as np

from safeexec._jax import compat, shared_cache
from safeexec._telemetry import recording

_TRACE = "/jax/core/compile/jaxpr_trace_duration"
_LOWER = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILE = "/jax/core/compile/backend_compile_duration"
_CACHE_LOOKUP = "/jax/compilation_cache/compile_requests_use_cache"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_SCALARS = (bool, int, float, complex, str, bytes, type(None))


class _Thread(threading.local):
    depth = 0
    cache_hit = False


_thread = _Thread()
_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    if _installed:
        return
    with _lock:
        if not _installed:
            jax.monitoring.register_scalar_listener(_on_start)
            jax.monitoring.register_event_listener(_on_event)
            jax.monitoring.register_event_duration_secs_listener(_on_end)
            _installed = True


def _on_start(event: str, value: float, **details: str | int) -> None:
    if event in (_TRACE, _LOWER, _COMPILE):
        _thread.depth += 1
        _thread.cache_hit = False
        activity = recording.active()
        if event == _TRACE and _thread.depth == 1 and activity and activity.before_trace:
            activity.before_trace(str(details.get("fun_name")))


def _on_event(event: str, **details: str | int) -> None:
    if event == _CACHE_LOOKUP:
        shared_cache.claim()
    elif event == _CACHE_HIT:
        _thread.cache_hit = True


def _on_end(event: str, duration_secs: float, **details: str | int) -> None:
    if event not in (_TRACE, _LOWER, _COMPILE):
        return
    _thread.depth = max(0, _thread.depth - 1)
    if event == _COMPILE:
        shared_cache.release()
    activity = recording.active()
    if activity is None:
        return
    if _thread.depth == 0:
        activity.seconds += duration_secs
    if event == _LOWER:
        # The trace event also fires when JAX finds a trace in its cache. Lowering follows only a new one.
        activity.traces += 1
    elif event == _COMPILE:
        name = str(details.get("fun_name")).removeprefix("jit(").removesuffix(")")
        try:
            site, facts = _describe_call()
        except Exception:  # A user's `__repr__` or pytree must not fail the compile.
            site, facts = "", {}
        activity.builds.append(recording.Build(name, site, duration_secs, _thread.cache_hit, facts))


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
