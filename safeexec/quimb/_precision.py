"""Computing in 64 bits while the user's JAX is set to 32.

JAX 0.10 remembers its copy of a NumPy array for as long as a jit keeps that copy, and hands it out in either
precision. So a constant can come rounded into 64-bit work, or be too wide for the user's own work afterwards.
"""

import gc
import inspect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import quimb.tensor as qtn

from safeexec._errors import UnsupportedError
from safeexec.quimb._captures import reachable
from safeexec.quimb._compat import network_in

_JIT = type(jax.jit(abs))


def forget_rounded_copies(holders: Iterable[Any]) -> None:
    """Before 64-bit work. JAX's caches are cleared only if it has rounded an array that `holders` capture."""

    def is_rounded(array: Any) -> bool:
        with jax.enable_x64(True):
            return bool(jax.eval_shape(lambda: jax.lax.neg(array)).dtype != array.dtype)

    # JAX knows an array by a weak reference, so one without any has no copy.
    known = (one for one in _arrays(holders, {}) if one.dtype.char in "dD" and weakref.getweakrefcount(one))
    if rounded := list(filter(is_rounded, known)):
        jax.clear_caches()
        gc.collect()
        if any(map(is_rounded, rounded)):
            raise UnsupportedError(
                "JAX holds a 32-bit copy of a NumPy array that this 64-bit loss captures. Call "
                'jax.config.update("jax_enable_x64", True) at the start of the script.'
            )


def _arrays(holders: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    kinds: Any = (np.ndarray, qtn.Tensor, qtn.TensorNetwork, qtn.Circuit, _JIT)
    for found in reachable(kinds, holders):
        if id(found) in seen:
            continue
        seen[id(found)] = found
        if isinstance(found, np.ndarray):
            yield found
        elif isinstance(found, _JIT):
            yield from _arrays([inspect.unwrap(found)], seen)
        elif isinstance(found, qtn.Tensor):
            yield from _arrays([found.get_params(), getattr(found, "fn", None)], seen)
        else:
            yield from _arrays(list(network_in(found)), seen)
