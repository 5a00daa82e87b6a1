"""What JAX is compiling at the moment, read from the stack inside a monitoring listener."""

import concurrent.futures
import contextlib
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from safeexec._jax.compat.capability import capability


class JitCall(NamedTuple):
    function: Any
    static: dict[str, Any]
    traced: dict[str, Any]


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _locals_of(name: str) -> dict[str, Any]:
    for frame in _frames():
        if frame.f_code.co_name == name and frame.f_globals.get("__name__", "").startswith("jax."):
            return dict(frame.f_locals)
    return {}


@capability(
    "compile reasons",
    "`stats` cannot say which argument made a jit compile again, "
    "and a jit may miss a change inside a static one",
)
def compile_reasons() -> bool:
    seen = []

    def example(x: Any, n: int) -> None:
        seen.append(_jit_call())
        raise InterruptedError  # before anything is compiled

    def trace() -> None:
        with jax.disable_jit(False), jax.no_tracing(False), contextlib.suppress(InterruptedError):
            jax.jit(example, static_argnums=1)(1.0, 2)

    # On a thread of its own, since this one may be in the middle of a compile.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(trace).result()
    return seen == [JitCall(example, {"n": 2}, {"x": 1.0})]


def jit_call_in_progress() -> JitCall | None:
    """The call of a jit that led here. None if there is none, or if that cannot be told."""
    return _jit_call() if compile_reasons.works() else None


def _jit_call() -> JitCall | None:
    found = _locals_of("cache_miss")
    if not {"fun", "jit_info", "args", "kwargs"} <= found.keys():
        return None
    info, args = found["jit_info"], found["args"]
    parameters = info.fun_signature.parameters.values() if info.fun_signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    given = dict(zip(names, args, strict=False)) | found["kwargs"]
    static = {names[i % len(args)] for i in info.static_argnums if -len(args) <= i < len(args)}
    static |= set(info.static_argnames)
    return JitCall(
        found["fun"],
        {name: value for name, value in given.items() if name in static},
        {name: value for name, value in given.items() if name not in static},
    )


def compiling_ahead_of_time() -> bool:
    return any(frame.f_code.co_qualname == "Lowered.compile" for frame in _frames())


@capability("cache keys", "workers that meet a new jit at the same time each compile it")
def cache_keys() -> bool:
    """Only `python -m safeexec` runs this check, since it redirects the cache.

    In any other process, the first call of `cache_key_in_progress` decides.
    """
    keys = []

    def listen(event: str, **details: str | int) -> None:
        if event == "/jax/compilation_cache/compile_requests_use_cache":
            keys.append(_cache_key())

    option = "jax_compilation_cache_dir"
    with contextlib.ExitStack() as undo:
        undo.callback(compilation_cache.reset_cache)
        undo.callback(jax.config.update, option, getattr(jax.config, option))
        jax.config.update(option, undo.enter_context(tempfile.TemporaryDirectory()))
        compilation_cache.reset_cache()
        jax.monitoring.register_event_listener(listen)
        undo.callback(jax.monitoring.unregister_event_listener, listen)
        jax.jit(lambda x: x + 1)(1.0)
    return bool(keys) and all(keys)


def _cache_key() -> str | None:
    key = _locals_of("compile_or_get_cached").get("cache_key")
    return key if isinstance(key, str) else None


def cache_key_in_progress() -> str | None:
    """The persistent cache's key for the executable about to be looked up there, or None."""
    key = _cache_key()
    vars(cache_keys).setdefault("fault", None if key else "the key is not on the stack")
    return key if cache_keys.works() else None


@capability("LAPACK start", "the first executable that is loaded costs one more trace")
def starts_lapack() -> bool:
    from jaxlib.cpu import _lapack

    _lapack.initialize()
    return True


def initialise_lapack() -> None:
    """An executable that was only loaded segfaults without this. Lowering does it as a side effect."""
    if not starts_lapack.works():
        _cholesky.trace(jax.ShapeDtypeStruct((2, 2), np.float32)).lower(lowering_platforms=("cpu",))


_cholesky = jax.jit(jax.lax.linalg.cholesky)
