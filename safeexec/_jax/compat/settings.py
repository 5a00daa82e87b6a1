"""JAX's options as objects, and the state behind them that it does not show."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from safeexec._compat import jax_presence
from safeexec._jax.compat.capability import capability

OPTION_TYPE: Any = type(jax.enable_x64)


@capability("option table", "each task takes longer, and a rare setting is shared by tasks that overlap")
def option_table() -> bool:
    return bool(jax.config._value_holders["jax_enable_x64"] is jax.enable_x64)


class _PublicOption:
    """An option as `jax.config` shows it, which can be set only for the whole process."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def value(self) -> Any:
        config, name = jax.config, self._name
        return getattr(config, name) if hasattr(config, name) else config.values.get(name)

    @contextlib.contextmanager
    def __call__(self, value: Any) -> Iterator[None]:
        previous = self.value
        jax.config.update(self._name, value)
        try:
            yield
        finally:
            jax.config.update(self._name, previous)


def option_count() -> int:
    """Grows when a lazily imported part of JAX defines more options."""
    return len(jax.config._value_holders if option_table.works() else jax.config.values)


def option_named(name: str) -> Any:
    """It has a `value`, which is None if this JAX has no such option."""
    holders: dict[str, Any] = jax.config._value_holders if option_table.works() else {}
    return holders.get(name, _PublicOption(name))


def options() -> dict[str, Any]:
    """The options that a `with` block can set. Each has `.value` and is called to make a context."""
    if option_table.works():
        holders = dict(jax.config._value_holders)
        return {name: holder for name, holder in holders.items() if isinstance(holder, OPTION_TYPE)}
    exported = {each.name: each for each in vars(jax).values() if type(each) is OPTION_TYPE}
    names = (name for name in jax.config.values if hasattr(jax.config, name))
    return {name: exported.get(name, _PublicOption(name)) for name in names}


@capability("quick pinning", "a task on a thread takes longer to start")
def quick_pinning() -> bool:
    option, before = jax.enable_x64, jax.enable_x64.value
    previous = option.swap_local(not before)
    changed = option.value != before
    option.swap_local(previous)
    return bool(changed and option.value == before and hasattr(option, "_update_thread_local_hook"))


@contextlib.contextmanager
def pin(unchanged: Iterable[Any]) -> Iterator[None]:
    """Hold options at their present values on this thread, whatever `jax.config.update` does meanwhile."""
    local = [option for option in unchanged if isinstance(option, OPTION_TYPE)]
    if not quick_pinning.works():
        with contextlib.ExitStack() as stack:
            for option in local:
                stack.enter_context(option(option.value))
            yield
        return
    swapped = [
        (each, each.swap_local(each.value)) for each in local if each._update_thread_local_hook is None
    ]
    try:
        yield
    finally:
        for option, previous in swapped:
            option.swap_local(previous)


@capability("mesh blocks", "tasks do not see the mesh of a `with mesh:` block, only that of `jax.set_mesh`")
def mesh_blocks() -> bool:
    return not hasattr(jax.sharding.Mesh, "__enter__") or isinstance(_entered_mesh(), jax.sharding.Mesh)


@functools.cache
def _thread_resources() -> Any:
    can_be_entered = hasattr(jax.sharding.Mesh, "__enter__")
    return sys.modules["jax._src.mesh"].thread_resources if can_be_entered else None


def _entered_mesh() -> Any:
    resources = _thread_resources()
    return resources and resources.env.physical_mesh


def entered_mesh() -> Any:
    """The mesh of the enclosing `with mesh:` block, or None."""
    mesh = _entered_mesh() if mesh_blocks.works() else None
    return None if mesh is None or mesh.empty else mesh


@capability("runtime state", "a pool that forks is taken to be unsafe as soon as JAX is imported")
def runtime_state() -> bool:
    """Only `python -m safeexec` runs this check, since it starts JAX, which `jax_presence` must not."""
    jax.devices()
    return bool(jax_presence.backends())
