"""The concrete types behind JAX's arrays."""

from typing import Any

import jax
import numpy as np

from safeexec._jax.compat.capability import Missing, capability, private_class

ARRAY_TYPE: type = next((c for c in jax.Array.__subclasses__() if c.__module__.startswith("jaxlib")), Missing)
TYPED_ARRAY_TYPE: type = private_class("jax._src.literals", "TypedNdArray")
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
