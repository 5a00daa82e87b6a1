"""How a class was registered as a pytree node. JAX has no API for that, but `gc.get_referents` sees it."""

import dataclasses
import gc
import types
from typing import Any

import jax

from safeexec._errors import SendError
from safeexec._jax.compat.capability import capability


def _registry() -> dict[type, list[Any]]:
    """The registry's referents list each class twice, and then its two functions or its fields."""
    held = gc.get_referents(jax.tree_util.default_registry)
    found: dict[type, list[Any]] = {}
    entry: list[Any] = []
    index = 0
    while index < len(held):
        if isinstance(held[index], type) and index + 1 < len(held) and held[index + 1] is held[index]:
            entry = found[held[index]] = []
            index += 2
        else:
            entry.append(held[index])
            index += 1
    return found


@capability(
    "pytree registrations",
    "a pytree class must be registered in a module that workers import",
    essential=True,
)
def reads_registrations() -> bool:
    record = dataclasses.make_dataclass("Record", ["a", "b", "c"])
    jax.tree_util.register_dataclass(record, ["c", "a"], ["b"])
    return _registration(record) == (["c", "a"], ["b"], []) and _registration(_node())[:2] == (
        _flatten,
        _build,
    )


@capability("pytree key paths", "a script's pytree nodes may name their children by position on workers")
def reads_key_paths() -> bool:
    return _keyed_flatten(_node(), _flatten) is _flatten_with_keys


def _node() -> type:
    cls = type("Node", (), {})
    jax.tree_util.register_pytree_node(cls, _flatten, _build, _flatten_with_keys)
    return cls


def _flatten(node: Any) -> Any:
    return [node.child], None


def _flatten_with_keys(node: Any) -> Any:
    return [("child", node.child)], None


def _build(data: Any, children: Any) -> Any:
    return children


def registered_pytree_classes() -> list[type]:
    """Empty if they cannot be read."""
    return list(_registry()) if reads_registrations.fault is None else []


def pytree_registration(cls: type) -> tuple[Any, ...] | None:
    """`(data fields, meta fields, other fields)` of a dataclass node, else `(flatten, unflatten, keyed)`.

    None if it cannot be read.
    """
    if reads_registrations.fault is not None:
        return None
    found = _registration(cls)
    if len(found) == 3:
        return found
    keyed = getattr(cls, "tree_flatten_with_keys", None)
    return *found, keyed or (_keyed_flatten(cls, found[0]) if reads_key_paths.works() else None)


def _registration(cls: type) -> tuple[Any, ...]:
    entry = _registry()[cls]
    if not all(isinstance(name, str) for name in entry):
        return tuple(entry)
    count = len(list(jax.tree_util.flatten_one_level(_instance(cls, entry))[0]))
    others = [name for name in getattr(cls, "__dataclass_fields__", ()) if name not in entry]
    return entry[:count], entry[count:], others


def _blank(cls: type) -> Any:
    """An instance on which no code of its class has run."""
    native: Any = next(base for base in cls.__mro__ if isinstance(base.__new__, types.BuiltinFunctionType))
    return native.__new__(cls)


def _instance(cls: type, fields: list[str]) -> Any:
    """Something that JAX can flatten, which shows how many of `fields` are data."""
    try:
        node = _blank(cls)
        for name in fields:
            object.__setattr__(node, name, None)
    except Exception:  # The fields are properties, so it takes a real instance.
        real = (each for each in gc.get_referrers(cls) if type(each) is cls)
        node = next((each for each in real if all(hasattr(each, name) for name in fields)), None)
    if node is None:
        raise SendError(f"JAX shows which fields of {cls.__name__} are data only for an instance. Make one")
    return node


def _keyed_flatten(cls: type, flatten: Any) -> Any:
    """`gc` does not list this function. So make it fail on a blank node, and find it in the traceback."""
    try:
        node = _blank(cls)
    except Exception:
        return None
    try:
        jax.tree_util.default_registry.flatten_one_level_with_keys(node)
    except Exception as error:
        step = error.__traceback__ and error.__traceback__.tb_next
        for held in gc.get_referents(step.tb_frame) if step else ():
            if step and isinstance(held, types.FunctionType) and held.__code__ is step.tb_frame.f_code:
                return None if held in (flatten, getattr(cls, "tree_flatten", None)) else held
    return None
