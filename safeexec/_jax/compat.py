"""Every private name of JAX that safeexec relies on."""

import dataclasses
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import config as _config
from jax._src import core as _core
from jax._src import literals as _literals
from jax._src import mesh as _mesh
from jax._src import named_sharding as _named_sharding
from jax._src.interpreters import mlir as _mlir
from jaxlib import _jax

# Not from `jax.extend`, whose import makes JAX 0.12 trace every function again.
Primitive = _core.Primitive
JIT_TYPE: type = _jax.PjitFunction
ARRAY_TYPE: type = _jax.ArrayImpl
TYPED_ARRAY_TYPE: type = _literals.TypedNdArray
TRACEBACK_TYPE: type = _jax.Traceback
OPTION_TYPE: type = _config.State

# `functools.wraps` copies these from a jit to whatever wraps it, where they are dead weight.
JIT_ATTRIBUTES = ("_fun", "_jit_info")


def initialise_lapack() -> None:
    """Lowering does this as a side effect. An executable that was only loaded segfaults without it."""
    from jaxlib.cpu import _lapack

    _lapack.initialize()


def _cells(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


# Settings


def option_count() -> int:
    """Grows when a lazily imported part of JAX defines more options."""
    return len(_config.config._value_holders)


def options() -> dict[str, Any]:
    """The options that a `with` block can set. Each has `.value` and is called to make a context."""
    holders = dict(_config.config._value_holders)
    return {name: holder for name, holder in holders.items() if isinstance(holder, _config.State)}


def global_value(option: Any) -> Any:
    return option.get_global()


def has_side_effects(option: Any) -> bool:
    return option._update_thread_local_hook is not None


def swap_local(option: Any, value: Any) -> Any:
    """Set an option without side effects on this thread. Returns what undoes it when passed back."""
    return option.swap_local(value)


def meshes() -> tuple[Any, Any]:
    """The mesh of `jax.set_mesh` and that of a `with mesh:` block, each None where there is none."""
    current, entered = _mesh.get_concrete_mesh(), _mesh.thread_resources.env.physical_mesh
    return (None if current is None or current.empty else current, None if entered.empty else entered)


# Wrappers


def jit_parts(jitted: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function under a jit, and the keywords that make `jax.jit` build the same jit again."""
    info = jitted._jit_info
    options = {
        name: value
        for name in ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
        if (value := getattr(info, name))
    }
    # Given only one of a pair, JAX would infer the other from a signature that may not be loaded yet.
    for kind in ("static", "donate"):
        if f"{kind}_argnums" in options or f"{kind}_argnames" in options:
            options = {f"{kind}_argnums": (), f"{kind}_argnames": ()} | options
    for side in ("in", "out"):
        shardings = getattr(info, f"{side}_shardings_leaves")
        layouts = getattr(info, f"{side}_layouts_leaves")
        if any(layout is not None for layout in layouts):
            leaves = [_with_layout(*pair) for pair in zip(layouts, shardings, strict=True)]
        elif len(shardings) == 1 and isinstance(shardings[0], _named_sharding.UnspecifiedValue):
            continue
        else:
            leaves = list(shardings)
        options[f"{side}_shardings"] = getattr(info, f"{side}_shardings_treedef").unflatten(leaves)
    for name in ("device", "backend", "keep_unused"):
        if getattr(info, name):
            options[name] = getattr(info, name)
    if info.inline != _default_inline():
        options["inline"] = info.inline
    if info.compiler_options_kvs:
        options["compiler_options"] = dict(sorted(info.compiler_options_kvs))
    return jitted._fun, dict(sorted(options.items()))


def _with_layout(layout: Any, sharding: Any) -> Any:
    from jax.experimental.layout import Format

    return sharding if layout is None else Format(layout, sharding)


@functools.cache
def _default_inline() -> Any:
    probe: Any = jax.jit(abs)
    return probe._jit_info.inline


def is_pmap(function: types.FunctionType) -> bool:
    return (
        function.__code__.co_qualname == "pmap.<locals>.wrapped"
        and function.__globals__.get("__name__") == "jax._src.pmap"
    )


def pmap_parts(mapped: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function under a pmap, and the keywords that make `jax.pmap` build the same one again."""
    cells = _cells(_cells(mapped)["infer_params"])
    options = {name: cells[name] for name in ("axis_name", "axis_size", "backend", "devices")}
    options = {name: value for name, value in options.items() if value is not None}
    options["in_axes"] = cells["in_axes"]
    options["out_axes"] = cells["out_axes_tree"].unflatten(cells["out_axes_flat"])
    options["static_broadcasted_argnums"] = cells["static_broadcasted_tuple"]
    options["donate_argnums"] = cells["donate_tuple"]
    return mapped.__wrapped__, options


def settle_shard_map_cells(labelled: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """`shard_map` fills in its default axes at the first call. Give them as they will be from then on."""
    cells = dict(labelled)
    axes, mesh = ".__closure__['axis_names']", cells.get(".__closure__['mesh']")
    if mesh is not None and axes in cells and not cells[axes]:
        cells[axes] = frozenset(mesh.axis_names)
    return list(cells.items())


def execution_devices(compiled: Any) -> list[Any]:
    return list(compiled._executable._unloaded_executable.device_list)


# Arrays


def typed_array(values: np.ndarray[Any, Any], weak_type: bool) -> Any:
    return _literals.TypedNdArray(values, aval=shaped_array(values.shape, values.dtype, weak_type))


# Pytrees


def _registry() -> dict[type, list[Any]]:
    """Each registered class with its two functions or its fields, as JAX shows them to the collector."""
    held = gc.get_referents(jax.tree_util.default_registry)[1:]
    found: dict[type, list[Any]] = {}
    index = 0
    while index < len(held):
        if isinstance(held[index], type) and index + 1 < len(held) and held[index + 1] is held[index]:
            entry = found[held[index]] = []
            index += 2
        else:
            entry.append(held[index])
            index += 1
    return found


def is_registered_pytree(cls: type) -> bool:
    """Whether `cls` was registered. JAX takes a named tuple as a node without that."""
    return jax.tree_util.is_tree_node(cls) and (not hasattr(cls, "_fields") or cls in _registry())


def pytree_registration(cls: type) -> tuple[Any, ...]:
    """`(data fields, meta fields, other fields)` of a dataclass node, else `(flatten, unflatten, keyed)`."""
    entry = _registry()[cls]
    if all(isinstance(name, str) for name in entry):
        count = _data_field_count(cls, entry)
        others = [name for name in getattr(cls, "__dataclass_fields__", ()) if name not in entry]
        return entry[:count], entry[count:], others
    flatten, unflatten = entry
    return flatten, unflatten, _keyed_flatten(cls, flatten)


def _blank(cls: type) -> Any:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    return builtin.__new__(cls)


def _data_field_count(cls: type, fields: list[str]) -> int:
    try:
        node = _blank(cls)
        for name in fields:
            object.__setattr__(node, name, None)
        return len(list(jax.tree_util.flatten_one_level(node)[0]))
    except Exception:  # The fields are properties, so it takes a real instance.
        node = next(each for each in gc.get_referrers(cls) if type(each) is cls)
        return len(list(jax.tree_util.flatten_one_level(node)[0]))


def _keyed_flatten(cls: type, flatten: Any) -> Any:
    """Only JAX's C++ registry holds this function, so make it fail on a blank node and read its frame."""
    if hasattr(cls, "tree_flatten_with_keys"):
        return cls.tree_flatten_with_keys
    try:
        jax.tree_util.default_registry.flatten_one_level_with_keys(_blank(cls))
    except Exception as error:
        called = error.__traceback__ and error.__traceback__.tb_next
        for held in gc.get_referents(called.tb_frame) if called else ():
            if called and isinstance(held, types.FunctionType) and held.__code__ is called.tb_frame.f_code:
                return None if held in (flatten, getattr(cls, "tree_flatten", None)) else held
    return None


# Compilation in progress, read from the stack inside a monitoring listener


class JitCall(NamedTuple):
    function: Any
    static: dict[str, Any]
    traced: dict[str, Any]


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _locals_of(name: str) -> dict[str, Any]:
    for frame in _frames():
        if frame.f_code.co_name == name and frame.f_globals.get("__name__", "").startswith("jax."):
            return dict(frame.f_locals)
    return {}


def jit_call_in_progress() -> JitCall | None:
    found = _locals_of("cache_miss")
    if not {"fun", "jit_info", "args", "kwargs"} <= found.keys():
        return None
    info, args = found["jit_info"], found["args"]
    parameters = info.fun_signature.parameters.values() if info.fun_signature else ()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    given = dict(zip(names, args, strict=False)) | found["kwargs"]
    static = {names[i % len(args)] for i in info.static_argnums if -len(args) <= i < len(args)}
    static |= set(info.static_argnames)
    return JitCall(
        found["fun"],
        {name: value for name, value in given.items() if name in static},
        {name: value for name, value in given.items() if name not in static},
    )


def compiling_ahead_of_time() -> bool:
    return any(f.f_code.co_qualname == "Lowered.compile" for f in _frames())


def cache_key_in_progress() -> str | None:
    """The persistent cache's key for the program about to be looked up there."""
    key = _locals_of("compile_or_get_cached").get("cache_key")
    return key if isinstance(key, str) else None


# Export

_OLDEST_STABLEHLO = "1.17.0"


def registered_pytree_classes() -> list[type]:
    return list(_registry())


def shape_constraints(dimension: Any) -> list[str]:
    return [constraint.debug_str for constraint in dimension.scope._explicit_constraints]


def shaped_array(shape: tuple[Any, ...], dtype: Any, weak_type: bool = False) -> Any:
    return _core.ShapedArray(shape, dtype, weak_type=weak_type)


def module_text(bytecode: bytes) -> str:
    """Portable StableHLO bytecode as text, without source locations."""
    with _mlir.make_ir_context():
        module = _jax.mlir.deserialize_portable_artifact(bytecode)
        return str(module.operation.get_asm(enable_debug_info=False)).strip()


def module_bytecode(text: str) -> bytes:
    """If it can be, in the StableHLO version of the oldest supported JAX, so that every one can read it."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    def serialise(version: str) -> bytes:
        return bytes(_jax.mlir.serialize_portable_artifact(ir.Module.parse(text), version, True))

    with _mlir.make_ir_context():
        try:
            return serialise(_OLDEST_STABLEHLO)
        except jax.errors.JaxRuntimeError:
            return serialise(stablehlo.get_current_version())


def main_matches(bytecode: bytes, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    """Whether the module's `main` takes and returns arrays of these shapes and dtypes."""
    from jaxlib.mlir import ir

    def written(aval: Any) -> str:
        sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in aval.shape)
        return f"tensor<{sizes}{_mlir.dtype_to_ir_type(aval.dtype)}>"

    with _mlir.make_ir_context(), ir.Location.unknown():
        module = _jax.mlir.deserialize_portable_artifact(bytecode)
        main: Any = ir.SymbolTable(module.operation)["main"]
        found = [list(map(str, side)) for side in (main.type.inputs, main.type.results)]
        return found == [list(map(written, side)) for side in (inputs, outputs)]


def flat_exported(
    bytecode: bytes, inputs: Sequence[Any], outputs: Sequence[Any], platform: str, convention: int
) -> Any:
    """An `Exported` for one device, whose arguments and results are flat and all in use."""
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
