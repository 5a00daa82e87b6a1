"""Custom pytree nodes: their static parts, and repeating their registration in another process."""

from typing import Any

import jax

from safeexec._errors import LoadError
from safeexec._jax import compat
from safeexec._system.tables import IdentityTable

_UNKNOWN = (None,)
_registrations: IdentityTable[tuple[Any, ...]] = IdentityTable(4096)


def is_registered(cls: Any) -> bool:
    if not jax.tree_util.is_tree_node(cls):
        return False
    if not (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return True
    try:  # JAX counts every named tuple as a node, so flatten one to see whether it has its own rule.
        structure = jax.tree.structure(tuple.__new__(cls, [0] * len(cls._fields)))
    except Exception:
        return True
    return not str(structure).startswith("PyTreeDef(CustomNode(namedtuple[")


def registration(cls: type) -> tuple[Any, ...]:
    """What `register` needs. If JAX hides that, `register` fails unless `cls` is registered already."""
    found = _registrations.get(cls)
    if found is None:
        found = compat.pytree_registration(cls)
        if found is None:
            return _UNKNOWN
        _registrations.put(cls, found)
    return found


def register(cls: type, how: tuple[Any, ...]) -> None:
    if is_registered(cls):
        return
    if how == _UNKNOWN:
        raise LoadError(
            f"The sender's JAX does not show how {cls.__qualname__} was registered as a pytree. Define and "
            "register it in a module that workers import, and run `python -m safeexec` for details."
        )
    if isinstance(how[0], list):
        jax.tree_util.register_dataclass(cls, *how)
    else:
        jax.tree_util.register_pytree_node(cls, *how)


def is_node(obj: object) -> bool:
    return is_registered(type(obj))


def static_parts(obj: object) -> list[Any]:
    """A node's metadata, and its callable leaves, which libraries such as equinox treat as static."""
    if not is_node(obj):
        return []
    try:
        children, metadata = jax.tree_util.flatten_one_level(obj)
        leaves = jax.tree.leaves(list(children), is_leaf=_is_custom_node)
    except Exception:  # A task may return an object that cannot be flattened.
        return []
    return [metadata, *(leaf for leaf in leaves if callable(leaf) and not is_node(leaf))]


def _is_custom_node(obj: object) -> bool:
    return type(obj) not in (tuple, list, dict) and is_node(obj)
