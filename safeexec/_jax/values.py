"""Reductions for arrays and devices that keep dtype, weak type and placement."""

import contextlib
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from safeexec._errors import LoadError, SendError
from safeexec._jax import compat
from safeexec._jax.compat import array_classes

ARRAY_TYPES = compat.ARRAY_TYPE, array_classes.KEY_TYPE


def is_singleton(obj: object) -> bool:
    """Whether JAX knows `obj` by identity, and it does not say where it is defined."""
    known = compat.Primitive, compat.OPTION_TYPE, jax.numpy.ufunc
    return isinstance(obj, known) or type(obj).__name__ == "PRNGImpl"


def is_primitive(obj: object) -> bool:
    return isinstance(obj, compat.Primitive)


def is_array(obj: object) -> bool:
    return type(obj) is compat.ARRAY_TYPE


def reduce(obj: Any) -> Any:
    if is_array(obj):
        if obj.is_deleted():
            raise SendError("the array has been deleted, most likely by donating it to a jit")
        placed = obj.committed or len(obj.sharding.device_set) > 1
        return array, (np.asarray(obj), obj.weak_type, _placement(obj.sharding) if placed else None)
    if type(obj) is array_classes.KEY_TYPE:
        return _reduce_key(obj)
    if type(obj) is compat.TYPED_ARRAY_TYPE:  # JAX's own reduction of these loses their type.
        return typed_array, (np.asarray(obj).view(np.ndarray), jax.typeof(obj).weak_type)
    if isinstance(obj, jax.core.Tracer):
        return _reduce_tracer(obj)
    if type(obj).__name__ == "DynamicJaxprTrace":
        # The rules of a custom derivative hold the trace that made their jaxpr, for its options alone.
        options = {name: value for name in dir(obj) if type(value := getattr(obj, name, None)) is bool}
        return types.SimpleNamespace, (), options
    if isinstance(obj, jax.Array) and jax.numpy.issubdtype(obj.dtype, jax.dtypes.prng_key):
        return _reduce_key(obj)
    if type(obj) is compat.TRACEBACK_TYPE:  # Jaxprs hold these for error messages, and do without.
        return type(None), ()
    if isinstance(obj, jax.Device):
        return _reduce_device(obj)
    if isinstance(obj, jax.stages.Traced):
        raise SendError("a traced computation holds JAX's internal state. Send the jit itself")
    return None


def _reduce_key(key: Any) -> Any:
    data, implementation = array_classes.unwrap_key(key)
    return (random_key, (data, implementation)) if isinstance(implementation, str) else None


def reduce_rows(stacked: Any, wrap: Callable[[Any], Any]) -> list[Any] | None:
    """`wrap` of the reduction of each item of an array or of keys. None unless it is on one device."""
    if not stacked.ndim or stacked.is_deleted() or len(stacked.sharding.device_set) > 1:
        return None
    if (reduction := reduce(stacked)) is None:
        return None
    if reduction[0] is random_key:
        data, implementation = reduction[1]
        rows = reduce_rows(data, wrap)
        return rows and [wrap((random_key, (row, implementation))) for row in rows]
    if not isinstance(stacked.sharding, jax.sharding.SingleDeviceSharding):
        return None
    values, *rest = reduction[1]
    return [wrap((array, (values[index, ...], *rest))) for index in range(len(values))]


def _reduce_tracer(tracer: Any) -> tuple[Any, ...]:
    try:
        jax.lax.optimization_barrier(tracer)
    except jax.errors.UnexpectedTracerError:
        return LeakedTracer, ()
    raise SendError("it is a tracer, which has no value outside the transformation that made it")


class LeakedTracer:
    """Takes the place of a tracer that an object kept from a finished trace. Using it fails, as it would."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise jax.errors.UnexpectedTracerError(
            "This value is a tracer that had leaked from a JAX transformation before it was sent."
        )

    __array__ = __jax_array__ = __bool__ = __float__ = __int__ = __getitem__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = _refuse


def _reduce_device(found: Any) -> tuple[Any, ...]:
    return device, (found.platform, found.id)


@functools.lru_cache(256)
def _placement(sharding: Any) -> bytes:
    """Pickled apart, so that an array can still be loaded where its devices are missing."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {type(each): _reduce_device for each in sharding.device_set}
    pickler.dump(sharding)
    return file.getvalue()


@functools.lru_cache(256)
def _sharding(placement: bytes) -> Any:
    try:
        return pickle.loads(placement)
    except LoadError:
        return None


def array(values: np.ndarray[Any, Any], weak_type: bool, placement: bytes | None) -> Any:
    sharding = placement and _sharding(placement)
    if sharding is None and (quickly := array_classes.put_quickly(values, weak_type)) is not None:
        return quickly
    narrowed = jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    with jax.enable_x64(True) if narrowed else contextlib.nullcontext():
        return jax.device_put(typed_array(values, True) if weak_type else values, sharding)


def typed_array(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    return compat.typed_array(values, weak_type)


def random_key(data: Any, implementation: str) -> Any:
    return array_classes.wrap_key_data(data, implementation)


def device(platform: str, number: int) -> Any:
    try:
        available = jax.devices(platform)
    except RuntimeError:
        available = []
    for candidate in available:
        # A worker that was given one accelerator numbers it 0, whatever the driver calls it.
        if candidate.id == number or (platform != "cpu" and len(available) == 1):
            return candidate
    advice = " Set JAX_NUM_CPU_DEVICES for the workers before they start." if platform == "cpu" else ""
    raise LoadError(
        f"There is no {platform} device {number} here, only {available or jax.devices()}.{advice}"
    )
