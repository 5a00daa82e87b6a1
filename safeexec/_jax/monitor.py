"""Listeners that record JAX's traces and compiles on behalf of the running task."""

import threading
import time

import jax

from safeexec._jax import call_facts, compat
from safeexec._jax.shared_cache import shared_cache
from safeexec._system import allocated
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._telemetry import recording

_TRACE = "/jax/core/compile/jaxpr_trace_duration"
_LOWER = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_COMPILE = "/jax/core/compile/backend_compile_duration"
_CACHE_LOOKUP = "/jax/compilation_cache/compile_requests_use_cache"
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_MAX_SPANS = 256
# An estimate for each executable, since machine code lies outside the heap that we measure.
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
        self.lock = Lock()
        self.heap = allocated.Gauge()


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
        # A trace that JAX finds in its cache fires the event too, so it must be cheap to note. What a new
        # trace holds is counted when its lowering ends.
        if event == _TRACE:
            thread.allocated = _monitor.heap.read()
        else:  # The earlier reading may be from before an eviction.
            now = _monitor.heap.refresh()
            thread.allocated = min(now, thread.allocated or now)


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
        if thread.allocated and event != _TRACE:
            activity.retained_bytes += max(0, _monitor.heap.refresh() - thread.allocated)
            thread.allocated = 0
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
            call = compat.jit_call_in_progress()
            if call and activity.note_static:
                activity.note_static(call.static.values())
            site, in_library, facts = call_facts.describe(call)
        except Exception:  # A user's `__repr__` or pytree must not fail the compile.
            site, in_library, facts = "", False, {}
        build = recording.Build(
            name, site, in_library, duration_secs, thread.cache_hit, facts, thread.cache_key
        )
        activity.builds.append(build)
