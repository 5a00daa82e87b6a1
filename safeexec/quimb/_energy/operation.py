"""Energies that NumPy or native code computes, as JAX primitives that the engine can call too.

    values(point)         the energies
    push(point, change)   their change: the derivative of `values`
    pull(point, weights)  the gradient of their weighted sum: the transpose of `push`

Second derivatives, and code for a GPU or for export, come from the same energies written in JAX's operations.
"""

import abc
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from safeexec.quimb._arrays import Array
from safeexec.quimb._autodiff import run_with_numpy

#: The values at a point, and a map from their weights to the gradient of the weighted sum.
Linearised = tuple[Array, Callable[[Array], Array]]


class Energies(abc.ABC):
    """`size` real functions of one real vector. It is picklable, and any thread may call it."""

    size: int

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[Array, Linearised] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_latest")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Energies.__init__(self)
        vars(self).update(state)

    @abc.abstractmethod
    def prepare(self) -> float:
        """Plan the work, and refuse what cannot fit. Returns about how many nanoseconds a gradient takes."""

    @abc.abstractmethod
    def evaluate(self, point: Array) -> Array:
        """The values, where they are wanted only once."""

    @abc.abstractmethod
    def linearise(self, point: Array) -> Linearised: ...

    @abc.abstractmethod
    def traced(self, point: Any) -> Any:
        """The values in the operations of the back end of `point`."""

    def values(self, point: Array) -> Array:
        with self._lock:
            return self._linearised(point)[0].copy()

    def _linearised(self, point: Array) -> Linearised:
        self._latest = None
        self._latest = point.copy(), self.linearise(point)
        return self._latest[1]

    def _at(self, point: Array) -> Linearised:
        """A gradient asks for the values and then pulls back at the same point, which is thus at hand."""
        if self._latest is not None and np.array_equal(self._latest[0], point):
            return self._latest[1]
        return self._linearised(point)

    def pull(self, point: Array, weights: Array) -> Array:
        with self._lock:
            return self._at(point)[1](weights)

    def push(self, point: Array, change: Array) -> Array:
        with self._lock:
            pull = self._at(point)[1]
            return np.array([pull(row) @ change for row in np.eye(self.size, dtype=point.dtype)])


def apply(energies: Energies, point: Any) -> Any:
    """The energies at a point of any back end."""
    if isinstance(point, np.ndarray):
        return energies.evaluate(point)
    if isinstance(point, jax.Array) and _is_on_cpu():
        return _values.bind(point, energies=energies)
    return energies.traced(point)


def _is_on_cpu() -> bool:
    settings: Any = jax.config
    device = settings.jax_default_device or jax.default_backend()
    return bool(getattr(device, "platform", device) == "cpu")


def _traced_values(point: Any, *, energies: Energies) -> Any:
    return energies.traced(point)


def _traced_push(point: Any, change: Any, *, energies: Energies) -> Any:
    return jax.jvp(energies.traced, (point,), (change,))[1]


def _traced_pull(point: Any, weights: Any, *, energies: Energies) -> Any:
    return jax.vjp(energies.traced, point)[1](weights)[0]


def _computed(method: str, *arrays: Any, energies: Energies) -> Array:
    point, *others = map(np.asarray, arrays)
    return np.asarray(getattr(energies, method)(point, *others), point.dtype)


def _result_type(method: str, point: Any, *_: Any, energies: Energies) -> Any:
    return jax.core.ShapedArray(point.shape if method == "pull" else (energies.size,), point.dtype)


def _called_back(method: str, *arrays: Any, **params: Any) -> Any:
    """The numbers cross as their bits: JAX would round 64-bit ones on a thread where those are off."""
    result = _result_type(method, *arrays, **params)

    def call(*words: Any) -> Array:
        given = (np.ascontiguousarray(own).view(result.dtype).ravel() for own in words)
        return np.ascontiguousarray(_computed(method, *given, **params)).view(np.uint16).reshape(bits.shape)

    bits = jax.ShapeDtypeStruct((*result.shape, result.dtype.itemsize // 2), np.uint16)
    words = [jax.lax.bitcast_convert_type(array, np.uint16) for array in arrays]
    return jax.lax.bitcast_convert_type(jax.pure_callback(call, bits, *words), result.dtype)


def _lower(method: str, traced: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    module = context.module_context
    is_exported = getattr(getattr(module, "lowering_parameters", None), "for_export", True)
    if is_exported or tuple(module.platforms) != ("cpu",):
        function = traced
    else:
        params["energies"].prepare()  # Within a callback, JAX would bury the error in one of its own.
        function = functools.partial(_called_back, method)
    return mlir.lower_fun(function, multiple_results=False)(context, *operands, **params)


def _batched(primitive: Any, _: Any, arrays: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
    def one(rows: dict[int, Any]) -> Any:
        return primitive.bind(*(rows.get(at, array) for at, array in enumerate(arrays)), **params)

    stacks = {at: jnp.moveaxis(arrays[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    return (jax.lax.map(one, stacks), 0) if stacks else (one({}), None)


def _primitive(method: str, traced: Callable[..., Any]) -> Any:
    primitive, computed = core.Primitive(f"safeexec_energy_{method}"), functools.partial(_computed, method)
    primitive.def_impl(lambda *arrays, **params: jnp.asarray(computed(*arrays, **params)))
    primitive.def_abstract_eval(functools.partial(_result_type, method))
    mlir.register_lowering(primitive, functools.partial(_lower, method, traced))
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batched, primitive)
    run_with_numpy(primitive, computed, lambda energies: energies.prepare() / 2)
    return primitive


def _values_jvp(primals: Any, tangents: Any, *, energies: Energies) -> tuple[Any, Any]:
    values = _values.bind(*primals, energies=energies)
    return values, _push.bind(*primals, ad.instantiate_zeros(tangents[0]), energies=energies)


def _define_derivatives(primitive: Any, traced: Callable[..., Any], transposed: Any) -> None:
    """For a primitive that is linear in its second argument."""

    def by_point(change: Any, point: Any, vector: Any, **params: Any) -> Any:
        return jax.jvp(lambda moved: traced(moved, vector, **params), (point,), (change,))[1]

    def by_vector(change: Any, point: Any, _: Any, **params: Any) -> Any:
        return primitive.bind(point, change, **params)

    def transpose(cotangent: Any, point: Any, _: Any, **params: Any) -> list[Any]:
        return [None, transposed.bind(point, ad.instantiate_zeros(cotangent), **params)]

    ad.defjvp(primitive, by_point, by_vector)
    ad.primitive_transposes[primitive] = transpose


_values = _primitive("values", _traced_values)
_push, _pull = _primitive("push", _traced_push), _primitive("pull", _traced_pull)
ad.primitive_jvps[_values] = _values_jvp
_define_derivatives(_push, _traced_push, _pull)
_define_derivatives(_pull, _traced_pull, _push)
