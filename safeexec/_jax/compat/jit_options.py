"""The options that a jit, a pmap or a shard_map was made with."""

import functools
import types
from typing import Any

import jax

from safeexec._jax.compat.capability import capability, cells

_PLAIN: Any = jax.jit(abs)

JIT_TYPE: Any = type(_PLAIN)
# `functools.wraps` copies these from a jit to whatever wraps it, where they are dead weight.
JIT_ATTRIBUTES = tuple(name for name in vars(_PLAIN) if not name.startswith("__"))


def _example(x: Any, n: Any = 1) -> Any:
    return x


@capability("jit options", "jits travel in JAX's own form, which is larger and opens on this JAX only")
def reads_jits() -> bool:
    jitted: Any = jax.jit(_example, static_argnums=1, donate_argnames="x", keep_unused=True)
    static = {"static_argnums": (1,), "static_argnames": ("n",)}
    donated = {"donate_argnums": (0,), "donate_argnames": ("x",)}
    found = jitted._fun, _jit_options(_PLAIN), _jit_options(jitted)
    return found == (_example, {}, static | donated | {"keep_unused": True})


def jit_parts(jitted: Any) -> tuple[Any, dict[str, Any]] | None:
    """The function under a jit and the keywords that build the same jit again, or None if unreadable."""
    return (jitted._fun, _jit_options(jitted)) if reads_jits.works() else None


def _jit_options(jitted: Any) -> dict[str, Any]:
    info, default = jitted._jit_info, _PLAIN._jit_info
    options: dict[str, Any] = {}
    for kind in ("static", "donate"):
        # Given only one of the pair, JAX would infer the other from a signature that may not be loaded yet.
        pair = {name: getattr(info, name) for name in (f"{kind}_argnums", f"{kind}_argnames")}
        if any(pair.values()):
            options |= pair
    unspecified = type(default.in_shardings_leaves[0])
    for side in ("in", "out"):
        shardings = getattr(info, f"{side}_shardings_leaves")
        layouts = getattr(info, f"{side}_layouts_leaves")
        if any(layout is not None for layout in layouts):
            leaves = [_with_layout(*pair) for pair in zip(layouts, shardings, strict=True)]
        elif len(shardings) == 1 and isinstance(shardings[0], unspecified):
            continue
        else:
            leaves = list(shardings)
        options[f"{side}_shardings"] = getattr(info, f"{side}_shardings_treedef").unflatten(leaves)
    for name in ("device", "backend", "keep_unused", "inline"):
        # JAX may drop an option, and then no jit has it.
        if getattr(info, name, None) != getattr(default, name, None):
            options[name] = getattr(info, name)
    if info.compiler_options_kvs:
        options["compiler_options"] = dict(sorted(info.compiler_options_kvs))
    return dict(sorted(options.items()))


def _with_layout(layout: Any, sharding: Any) -> Any:
    from jax.experimental.layout import Format

    return sharding if layout is None else Format(layout, sharding)


@capability("pmap options", "a pmap travels as a plain function, and may be traced in every task")
def reads_pmaps() -> bool:
    mapped: Any = jax.pmap(_example, "i", in_axes=(1, None), out_axes=1, static_broadcasted_argnums=1)
    expected = {"axis_name": "i", "in_axes": (1, None), "out_axes": 1, "static_broadcasted_argnums": (1,)}
    return mapped.__code__ is _pmap_code() and _pmap_options(mapped) == expected | {"donate_argnums": ()}


@functools.cache
def _pmap_code() -> Any:
    return jax.pmap(_example).__code__


def is_pmap(function: types.FunctionType) -> bool:
    """Whether this function of JAX's is a pmap whose options can be read."""
    return (
        "pmap" in function.__code__.co_qualname and reads_pmaps.works() and function.__code__ is _pmap_code()
    )


def pmap_options(mapped: Any) -> dict[str, Any]:
    """The keywords that make `jax.pmap` build the same pmap again."""
    reads_pmaps.require()
    return _pmap_options(mapped)


def _pmap_options(mapped: Any) -> dict[str, Any]:
    held = cells(cells(mapped)["infer_params"])
    options = {name: held[name] for name in ("axis_name", "axis_size", "backend", "devices")}
    options = {name: value for name, value in options.items() if value is not None}
    options["in_axes"] = held["in_axes"]
    options["out_axes"] = held["out_axes_tree"].unflatten(held["out_axes_flat"])
    options["static_broadcasted_argnums"] = held["static_broadcasted_tuple"]
    options["donate_argnums"] = held["donate_tuple"]
    return options


def settle_shard_map_cells(labelled: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Fill in the default axes as `shard_map` does at its first call, so that a call changes nothing."""
    held = dict(labelled)
    axes, mesh = ".__closure__['axis_names']", held.get(".__closure__['mesh']")
    if mesh is not None and axes in held and not held[axes]:
        held[axes] = frozenset(mesh.axis_names)
    return list(held.items())
