"""Private names of numba."""

import sys
from collections.abc import Callable
from typing import Any


def is_compiled(obj: object) -> bool:
    """Whether `obj` came from `numba.jit` or `numba.vectorize`."""
    kinds = (("numba.core.registry", "CPUDispatcher"), ("numba.np.ufunc.dufunc", "DUFunc"))
    return any(type(obj) is getattr(sys.modules.get(module), name, None) for module, name in kinds)


def take_apart(compiled: Any) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    """Numba's own reduction carries a random id, under which a worker would return stale code."""
    if hasattr(compiled, "py_func"):
        options = {"locals": dict(compiled.locals), **compiled.targetoptions}
        if not compiled._can_compile:
            options["signature_or_function"] = list(compiled.nopython_signatures)
        return jit, compiled.py_func, options
    inner = compiled._dispatcher
    signatures = [result.signature for result in inner.overloads.values()] if compiled._frozen else []
    options = {"identity": compiled.identity, "ftylist_or_function": signatures}
    return vectorize, inner.py_func, options | inner.targetoptions


def jit(function: Any, options: dict[str, Any]) -> Any:
    import numba

    return numba.jit(**options)(function)


def vectorize(function: Any, options: dict[str, Any]) -> Any:
    import numba

    return numba.vectorize(**options)(function)
