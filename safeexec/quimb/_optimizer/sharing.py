"""Lets the terms of a loss share a trace of the work that they have in common.

Terms repeat most of each other's contractions, and JAX takes longer to trace one than NumPy to compute it. So
while terms are traced, a few functions that quimb calls through autoray remember their results. They are
traced once, into the trace around all terms. At any other time, and on other threads, they are JAX's own
functions.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import autoray
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_SHARED_FUNCTIONS = ("conj", "einsum", "reshape", "tensordot", "transpose")
_STATIC_TYPES = frozenset({int, str, type(None)})
_INEXACT = frozenset(map(np.dtype, "fdFD"))

_thread = threading.local()


class _NotSharedError(Exception):
    """An argument is a tracer of one term only, or is mutable, so the result cannot be reused."""


_tensordot_p = core.Primitive("safeexec_tensordot")
_tensordot_p.def_abstract_eval(lambda x, y, *, shape, **_: jax.core.ShapedArray(shape, x.dtype))


def _plain_tensordot(x: Any, y: Any, axes: Any = None) -> Any:
    """`jnp.tensordot` as one primitive that only our `Reader` knows. None for unusual arguments."""
    if not (isinstance(x, jax.core.Tracer) and isinstance(axes, tuple | list) and isinstance(y, jax.Array)):
        return None
    left, right = jax.typeof(x), jax.typeof(y)
    if left.dtype != right.dtype or left.dtype not in _INEXACT or left.weak_type or right.weak_type:
        return None
    summed = tuple(tuple(side) for side in axes if isinstance(side, tuple | list))
    if len(summed) != 2 or len(axes) != 2:
        return None
    sizes = [dict(enumerate(each.shape)) for each in (left, right)]
    lengths = [[own.pop(axis, None) for axis in side] for own, side in zip(sizes, summed, strict=True)]
    if lengths[0] != lengths[1] or None in lengths[0] or jax.config.jax_default_matmul_precision:  # type: ignore[attr-defined, unused-ignore]
        return None
    shape = (*sizes[0].values(), *sizes[1].values())
    return _tensordot_p.bind(x, y, shape=shape, dimension_numbers=(summed, ((), ())), precision=None)


class SharedWork:
    """The results that terms have in common. Create it inside the trace that surrounds them all."""

    def __init__(self) -> None:
        with core.take_current_trace() as trace:
            self._outer = trace
        self._term: Any = None
        #: The arrays that every term may use, by `id`. Holding them keeps an `id` from being reused.
        self._arrays: dict[int, Any] = {}
        self._results: dict[Hashable, Any] = {}

    def add(self, arrays: Iterable[Any]) -> None:
        self._arrays |= {id(array): array for array in arrays if isinstance(array, jax.Array)}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Enter it within a term's trace."""
        self._term = core.get_opaque_trace_state()
        before, _thread.work = getattr(_thread, "work", None), self
        try:
            yield
        finally:
            _thread.work = before

    def _key(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is tuple or kind is list:
            is_plain = _STATIC_TYPES.issuperset(map(type, argument))  # such as axes, or a shape
            return tuple(argument if is_plain else map(self._key, argument))
        if kind in _STATIC_TYPES:
            return kind, argument
        if id(argument) not in self._arrays:
            if isinstance(argument, jax.core.Tracer) or not isinstance(argument, jax.Array):
                raise _NotSharedError
            self.add([argument])
        return jax.Array, id(argument)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        # Inside a jit of the user's, JAX caches the trace, which must not hold tracers of ours.
        if core.get_opaque_trace_state() != self._term:
            return function(*arguments)
        config: Any = jax.config
        settings = config.jax_enable_x64, config.jax_default_matmul_precision, config.eager_constant_folding
        try:
            key = function, settings, self._key(arguments)
        except _NotSharedError:
            return function(*arguments)
        if (result := self._results.get(key)) is None:
            with core.set_current_trace(self._outer):
                result = _plain_tensordot(*arguments) if function is jnp.tensordot else None
                result = self._results[key] = function(*arguments) if result is None else result
            self._arrays[id(result)] = result
        return result


def _sharing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def shared(*arguments: Any, **options: Any) -> Any:
        work = getattr(_thread, "work", None)
        return function(*arguments, **options) if work is None or options else work.call(function, arguments)

    return shared


@functools.cache
def register() -> None:
    for name in _SHARED_FUNCTIONS:
        autoray.register_function("jax", name, _sharing, wrap=True)
