"""Custom pytree nodes: their static parts, and repeating their registration in another process."""

from typing import Any

import jax

from safeexec._jax import compat
from safeexec._system.tables import IdentityTable

is_registered = compat.is_registered_pytree

_registrations: IdentityTable[tuple[Any, ...]] = IdentityTable(4096)


def registration(cls: type) -> tuple[Any, ...]:
    found = _registrations.get(cls)
    if found is None:
        found = compat.pytree_registration(cls)
        _registrations.put(cls, found)
    return found


def register(cls: type, how: tuple[Any, ...]) -> None:
    if is_registered(cls):
        return
    if isinstance(how[0], list):
        jax.tree_util.register_dataclass(cls, *how)
    else:
        jax.tree_util.register_pytree_node(cls, *how)


def is_node(obj: object) -> bool:
    return is_registered(type(obj))


def static_parts(obj: object) -> list[Any]:
    """A node's metadata, and the leaves that no jit can trace, which equinox for one takes as static."""
    if not is_node(obj):
        return []
    try:
        children, metadata = jax.tree_util.flatten_one_level(obj)
        leaves = jax.tree.leaves(list(children), is_leaf=_is_custom_node)
    except Exception:  # An object need not be fit to flatten in order to be returned.
        return []
    return [metadata, *(leaf for leaf in leaves if callable(leaf) and not is_node(leaf))]


def _is_custom_node(obj: object) -> bool:
    return type(obj) not in (tuple, list, dict) and is_node(obj)
