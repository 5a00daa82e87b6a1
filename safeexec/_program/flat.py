"""A StableHLO module as a flat JAX function that can be jitted and differentiated once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from safeexec._errors import FormatError, InputError, UnsupportedTransformError
from safeexec._jax import compat
from safeexec._program import stablehlo


def is_differentiable(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


class FlatFunction:
    """A module with the types of its arguments and results, and its VJP or the reason why it has none."""

    def __init__(
        self, bytecode: bytes, inputs: Sequence[Any], outputs: Sequence[Any], platform: str, convention: int
    ) -> None:
        module = stablehlo.read(bytecode)
        if not module.takes_and_returns(inputs, outputs):
            raise FormatError("The program's header and its @main differ in types. Edit both, or neither.")
        self.text = module.text
        self.bytecode, self.inputs, self.outputs = bytecode, inputs, outputs
        self.platform, self.convention = platform, convention
        self.vjp: FlatFunction | str = "a Program can be differentiated only once"

    @functools.cached_property
    def exported_call(self) -> Callable[..., Any]:
        compat.initialise_lapack()
        parts = self.bytecode, self.inputs, self.outputs, self.platform, self.convention
        call: Callable[..., Any] = compat.flat_exported(*parts).call
        return call

    @functools.cached_property
    def call(self) -> Callable[..., list[Any]]:
        def program(*arrays: Any) -> Any:
            return _call.bind(*arrays, function=self)

        return jax.jit(program)

    def vjp_types(self) -> tuple[list[Any], list[Any]]:
        """The VJP takes the inputs and the outputs' cotangents, and gives the inputs' cotangents."""
        inputs, outputs = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in side if is_differentiable(aval)]
            for side in (self.inputs, self.outputs)
        )
        return [*self.inputs, *outputs], inputs

    def set_vjp(self, bytecode: bytes) -> None:
        self.vjp = FlatFunction(bytecode, *self.vjp_types(), self.platform, self.convention)


def export(function: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> FlatFunction:
    """Freeze a flat function, with its VJP if it has one."""
    function = jax.jit(function, inline=True)  # One trace serves both, so they agree even if it is impure.
    exported = _export(function, inputs)
    outputs = [
        jax.core.ShapedArray(out.shape, out.dtype, weak_type=out.weak_type) for out in exported.out_avals
    ]
    frozen = FlatFunction(
        _without_locations(exported),
        inputs,
        outputs,
        exported.platforms[0],
        exported.calling_convention_version,
    )

    def vjp(*arrays: Any) -> Any:
        primals, cotangents = arrays[: len(inputs)], arrays[len(inputs) :]

        def of_differentiable(*varying: Any) -> list[Any]:
            given = iter(varying)
            results = function(*(next(given) if is_differentiable(x) else x for x in primals))
            return list(filter(is_differentiable, results))

        return list(jax.vjp(of_differentiable, *filter(is_differentiable, primals))[1](list(cotangents)))

    try:
        frozen.set_vjp(_without_locations(_export(vjp, frozen.vjp_types()[0])))
    except Exception as error:
        frozen.vjp = f"JAX could not derive one: {str(error).strip().splitlines()[0].split('. ')[0][:200]}"
    return frozen


def _export(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    def program(*arrays: Any) -> Any:
        return function(*arrays)

    jitted = jax.jit(program, keep_unused=True)
    examples = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in inputs]
    jitted.trace(*examples)  # The function's own errors are the user's to see as they are.
    try:
        exported = jax.export.export(jitted)(*examples)
    except (NotImplementedError, ValueError) as error:
        if "callback" in str(error).lower():
            raise InputError(
                "The function has a host callback, such as jax.debug.print or jax.pure_callback, and a "
                "Program holds no Python code. Remove the callback, or store it with safeexec.dumps()."
            ) from error
        raise InputError(f"JAX cannot export this function: {error}. Use safeexec.dumps() for it.") from error
    if exported.nr_devices != 1 or exported.ordered_effects or exported.unordered_effects:
        raise InputError(
            "A Program runs on one device and has no side effects. Use safeexec.dumps() for this."
        )
    return exported


def _without_locations(exported: Any) -> bytes:
    return stablehlo.parse(stablehlo.read(exported.mlir_module_serialized).text)


# A program is called through primitives of our own, so that `vmap` and forward mode get clear errors.
# `_tangent` is the derivative of `_call`. It cannot run, and exists only for JAX to transpose into the VJP.
_call, _tangent = compat.Primitive("safeexec_program"), compat.Primitive("safeexec_program_tangent")
_call.multiple_results = _tangent.multiple_results = True


def _result_types(*inputs: Any, function: FlatFunction) -> list[Any]:
    examples = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in inputs]
    results = jax.eval_shape(function.exported_call, *examples)
    return [jax.core.ShapedArray(out.shape, out.dtype, weak_type=out.weak_type) for out in results]


def _evaluate(*arrays: Any, function: FlatFunction) -> Any:
    with jax.disable_jit(False):
        return function.call(*arrays)


def _lower(context: Any, *args: Any, function: FlatFunction) -> Any:
    platforms = tuple(context.module_context.platforms)
    if platforms != (function.platform,):
        raise InputError(
            f"This Program was frozen for the platform {function.platform!r}, and cannot run on "
            f"{', '.join(platforms)}. Freeze it again where that is JAX's default platform."
        )
    return mlir.lower_fun(function.exported_call, multiple_results=True)(context, *args)


def _jvp(primals: Any, tangents: Any, *, function: FlatFunction) -> tuple[Any, Any]:
    if isinstance(function.vjp, str):
        raise UnsupportedTransformError(
            f"This Program has no VJP: {function.vjp}. Differentiate the original function, then freeze that."
        )
    results = _call.bind(*primals, function=function)
    varying = [
        ad.instantiate_zeros(t) for t, x in zip(tangents, primals, strict=True) if is_differentiable(x)
    ]
    changes = iter(_tangent.bind(*primals, *varying, function=function))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [
        next(changes) if is_differentiable(r) else z for r, z in zip(results, zeros, strict=True)
    ]


def _tangent_types(*inputs: Any, function: FlatFunction) -> list[Any]:
    return list(filter(is_differentiable, _result_types(*inputs[: len(function.inputs)], function=function)))


def _transpose(cotangents: Any, *args: Any, function: FlatFunction) -> list[Any]:
    primals, varying = args[: len(function.inputs)], args[len(function.inputs) :]
    pulled = _call.bind(*primals, *map(ad.instantiate_zeros, cotangents), function=function.vjp)
    wanted = [ct if ad.is_undefined_primal(x) else None for ct, x in zip(pulled, varying, strict=True)]
    return [None] * len(primals) + wanted


def _no_forward_mode(*args: Any, **params: Any) -> NoReturn:
    raise UnsupportedTransformError(
        "A Program holds only a VJP, so forward mode (jvp, jacfwd, hessian) cannot be applied to it. Use "
        "jax.grad or jax.vjp, or apply the transform to the original function and freeze that."
    )


def _no_vmap(*args: Any, **params: Any) -> NoReturn:
    raise UnsupportedTransformError(
        "vmap cannot be applied to a Program, nor can jacrev or forward mode's jacfwd, which use it. Freeze "
        "jax.vmap(f) with a batch size from jax.export.symbolic_shape, or loop with jax.lax.map."
    )


_call.def_impl(_evaluate)
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _jvp
batching.fancy_primitive_batchers[_call] = _no_vmap
_tangent.def_impl(_no_forward_mode)
_tangent.def_abstract_eval(_tangent_types)
mlir.register_lowering(_tangent, _no_forward_mode)
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = batching.fancy_primitive_batchers[_tangent] = _no_forward_mode
