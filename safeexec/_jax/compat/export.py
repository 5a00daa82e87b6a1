"""Making a `jax.export.Exported` from bare StableHLO."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from safeexec._jax.compat.capability import capability

# Not from `jax.extend`, whose import makes JAX 0.12 trace every function again.
Primitive: Any = type(jax.lax.add_p)


@capability("programs", "a Program cannot be called", essential=True)
def calls_programs() -> bool:
    types = [jax.core.ShapedArray((2,), np.dtype("float32"))]
    exported = _flat_exported(
        b"", types, types, "cpu", jax.export.maximum_supported_calling_convention_version
    )
    results = jax.eval_shape(exported.call, jax.ShapeDtypeStruct((2,), np.float32))
    return [result.shape for result in results] == [(2,)]


def flat_exported(
    bytecode: bytes, inputs: Sequence[Any], outputs: Sequence[Any], platform: str, convention: int
) -> Any:
    """An `Exported` for one device, whose arguments and results are flat and all in use."""
    calls_programs.require()
    return _flat_exported(bytecode, inputs, outputs, platform, convention)


def _flat_exported(
    bytecode: bytes, inputs: Sequence[Any], outputs: Sequence[Any], platform: str, convention: int
) -> Any:
    polymorphic = not all(isinstance(size, int) for aval in inputs for size in aval.shape)
    fields: dict[str, Any] = {
        "fun_name": "program",
        "in_tree": jax.tree.structure(((0,) * len(inputs), {})),
        "in_avals": tuple(inputs),
        "out_tree": jax.tree.structure([0] * len(outputs)),
        "out_avals": tuple(outputs),
        "_has_named_shardings": True,
        "_in_named_shardings": (None,) * len(inputs),
        "_out_named_shardings": (None,) * len(outputs),
        "in_shardings_hlo": (None,) * len(inputs),
        "out_shardings_hlo": (None,) * len(outputs),
        "nr_devices": 1,
        "platforms": (platform,),
        "ordered_effects": (),
        "unordered_effects": (),
        "disabled_safety_checks": (),
        "mlir_module_serialized": bytecode,
        "calling_convention_version": convention,
        "module_kept_var_idx": tuple(range(len(inputs))),
        "uses_global_constants": polymorphic or b"dynamic_" in bytecode,
        "_get_vjp": None,
    }
    wanted = {field.name for field in dataclasses.fields(jax.export.Exported)}
    return jax.export.Exported(**{name: value for name, value in fields.items() if name in wanted})


@capability("shape constraints", "a function with symbolic sizes cannot be frozen", essential=True)
def reads_constraints() -> bool:
    return _constraints(jax.export.symbolic_shape("b", constraints=["b >= 2"])[0]) == ["b >= 2"]


def _constraints(dimension: Any) -> list[str]:
    return [constraint.debug_str for constraint in dimension.scope._explicit_constraints]


def shape_constraints(dimension: Any) -> list[str]:
    """The constraints that a symbolic size was made with."""
    reads_constraints.require()
    return _constraints(dimension)
