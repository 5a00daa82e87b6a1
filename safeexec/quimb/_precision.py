"""Computing in 64 bits while the user's JAX is set to 32.

JAX 0.10 makes one copy of a NumPy array, in the precision of the moment. For as long as some trace holds that
copy, JAX hands it out in either precision. So a constant can come rounded into 64-bit work, or make the
user's own 32-bit work fail afterwards.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from safeexec._errors import UnsupportedError
from safeexec.quimb._captures import captured


@contextlib.contextmanager
def in_64_bits(holders: Sequence[Any]) -> Iterator[None]:
    """`jax.enable_x64`, such that no copy of an array that `holders` capture crosses its bounds."""
    try:
        with jax.enable_x64(True):
            if not _drop_mismatched_copies(holders):
                raise UnsupportedError(
                    "JAX holds a 32-bit copy of a NumPy array that this 64-bit loss captures. Call "
                    'jax.config.update("jax_enable_x64", True) at the start of the script.'
                )
            yield
    finally:
        if not jax.enable_x64.value:
            _drop_mismatched_copies(holders)


def _drop_mismatched_copies(holders: Sequence[Any]) -> bool:
    """Make JAX forget its copies that do not have the present precision. Returns whether all are gone."""
    # JAX knows an array by a weak reference, so one without any has no copy.
    arrays = [one for one in captured(np.ndarray, holders) if weakref.getweakrefcount(one)]
    _replace_in_traces(_mismatched_copies(arrays))
    if _mismatched_copies(arrays):  # The cached trace of a custom derivative holds one in a tuple.
        jax.clear_caches()
        gc.collect()
    return not _mismatched_copies(arrays)


def _mismatched_copies(arrays: Sequence[Any]) -> list[Any]:
    found = []
    for array in arrays:
        if type(array) is np.ndarray and array.dtype.char in "lLdD":
            traced = jax.make_jaxpr(lambda array=array: jax.lax.neg(array))()
            found += [one for one in traced.consts if one.dtype != jax.dtypes.canonicalize_dtype(array.dtype)]
    return found


def _replace_in_traces(copies: list[Any]) -> None:
    """Give each trace an equal constant that JAX does not hand out, so that no jit need be compiled again."""
    equal = {id(one): one.copy() for one in copies}
    for constants in gc.get_referrers(*copies) if copies else ():
        if type(constants) is list and constants is not copies:
            for at, one in enumerate(constants):
                if id(one) in equal:
                    constants[at] = equal[id(one)]
