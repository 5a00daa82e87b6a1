"""Repeating the registration of a pytree class in another process."""

from typing import Any

import jax

from safeexec._cache import IdentityTable
from safeexec._jax import compat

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
