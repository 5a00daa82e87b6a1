"""The concrete types behind JAX's arrays."""

import functools
import importlib
from typing import Any

import jax
import numpy as np

from safeexec._jax.compat.capability import Missing, capability, private_class

ARRAY_TYPE: type = next((c for c in jax.Array.__subclasses__() if c.__module__.startswith("jaxlib")), Missing)
TYPED_ARRAY_TYPE: type = private_class("jax._src.literals", "TypedNdArray")
KEY_TYPE: Any = next((c for c in jax.Array.__subclasses__() if c.__name__ == "PRNGKeyArray"), Missing)
TRACEBACK_TYPE: type = private_class("jaxlib._jax", "Traceback")


def _typed_array(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    aval = jax.core.ShapedArray(values.shape, values.dtype, weak_type=weak_type)
    return TYPED_ARRAY_TYPE(values, aval=aval)


@capability("weak types", "each shape of weakly typed array costs a compile when it is loaded")
def weak_types() -> bool:
    return bool(jax.typeof(_typed_array(np.ones(2, np.float32), True)).weak_type)


@capability("jaxpr locations", "a jaxpr cannot be sent")
def jaxpr_locations() -> bool:
    [equation] = jax.make_jaxpr(jax.lax.neg)(jax.ShapeDtypeStruct((), np.float32)).eqns
    return type(equation.source_info.traceback) in (TRACEBACK_TYPE, type(None))


def typed_array(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    """`values` as an array that JAX takes to have this weak type."""
    if weak_types.works():
        return _typed_array(values, weak_type)
    if not weak_type:
        return values
    number = np.zeros((), values.dtype).item()
    with jax.enable_x64(np.result_type(number) == values.dtype):
        weak = jax.vmap(lambda value: jax.lax.full_like(number, value))(values.ravel()).reshape(values.shape)
    if weak.dtype != values.dtype:
        weak_types.require()
    return weak


# `jax.device_put`, `key_data` and `wrap_key_data` each go through a primitive, which takes ten times as long
# as moving a small array. These functions call what lies beneath.


@functools.lru_cache(1024)
def _putter(shape: tuple[int, ...], dtype: Any, weak_type: bool, default: Any) -> Any:
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    aval = jax.core.ShapedArray(shape, dtype, weak_type=weak_type)
    put = importlib.import_module("jaxlib._jax").batched_device_put
    on_one = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return functools.partial(put, aval, on_one(device), devices=[device], committed=False, enable_x64=True)


def _put(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _putter(values.shape, values.dtype, weak_type, default)([values])


@capability("small arrays", "each array and key that is sent costs about 0.1 ms more")
def small_arrays() -> bool:
    with jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        values = np.array([1, 2], np.uint32)
        ours, theirs = _put(values, False), jax.device_put(values)
        key: Any = jax.random.wrap_key_data(theirs, impl="threefry2x32")
        again = KEY_TYPE(key._impl, ours)
        alike = [(each.committed, each.sharding, jax.typeof(each), each.tolist()) for each in (ours, theirs)]
        is_same_key = isinstance(key, KEY_TYPE) and again._impl is key._impl and again._base_array is ours
        return bool(alike[0] == alike[1] and is_same_key)


def put_quickly(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    """An uncommitted array, or None where `jax.device_put` would do more than copy."""
    guard = jax.config.jax_transfer_guard_host_to_device  # type: ignore[attr-defined]
    is_simple = values.dtype.kind in "biufc" and guard in (None, "allow")
    if is_simple and jax.sharding.get_abstract_mesh().empty and small_arrays.works():
        return _put(values, weak_type)
    return None


# The random generators that JAX knows by name, once `jax.random` has said so.
_generators: dict[str, Any] = {}


def unwrap_key(key: Any) -> tuple[Any, Any]:
    """Its `key_data` and `key_impl`."""
    if not small_arrays.works():
        return jax.random.key_data(key), jax.random.key_impl(key)
    for name, generator in _generators.copy().items():
        if generator is key._impl:
            return key._base_array, name
    if isinstance(found := jax.random.key_impl(key), str):
        _generators[found] = key._impl
    return key._base_array, found


def wrap_key_data(data: Any, name: str) -> Any:
    if name in _generators and type(data) is ARRAY_TYPE and small_arrays.works():
        return KEY_TYPE(_generators[name], data)
    key = jax.random.wrap_key_data(data, impl=name)
    if small_arrays.works():
        _generators[name] = key._impl
    return key
