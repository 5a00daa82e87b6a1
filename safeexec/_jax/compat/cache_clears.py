"""Noticing `jax.clear_caches()` and a jit's `clear_cache()`, after which JAX reads a jit's captures again."""

import weakref
from typing import Any

import jax

from safeexec._jax.compat.capability import capability


class _Marker:
    """Only a cache that both of those empty holds this, so it dies when they are called."""

    def __call__(self) -> None:
        pass


_KEY = _Marker()


def _plant() -> "weakref.ref[_Marker]":
    from jax._src import pjit

    cache: Any = pjit._infer_params_cached
    entry = cache(_KEY, None, None, None, None)
    entry.pjit_params = marker = entry.pjit_params or _Marker()
    return weakref.ref(marker)


@capability(
    "cache clears",
    "clearing JAX's caches does not make safeexec read a jit's captures again; rebind them instead",
)
def notices_clears() -> bool:
    marker = _plant()
    was_held = marker() is not None
    probe: Any = jax.jit(_Marker())
    probe.clear_cache()
    return was_held and marker() is None


class _Counter:
    def __init__(self) -> None:
        self._count = 0
        self._marker: weakref.ref[_Marker] | None = None

    def __call__(self) -> int:
        """Grows after each clearing, and if thousands of traces between two calls evict the marker."""
        if notices_clears.works():
            self._count += self._marker is None or self._marker() is None
            self._marker = _plant()
        return self._count


count = _Counter()
