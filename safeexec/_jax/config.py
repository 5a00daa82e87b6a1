"""Carrying JAX's settings from the thread that submits to the thread that runs."""

import contextlib
import enum
import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from safeexec._jax import compat
from safeexec._telemetry.recording import Snapshot

# These describe a process, its caches or its network, not the result of a computation.
_PROCESS_OPTIONS = (
    "cache_",
    "compilation_cache",
    "jax_cpu_",
    "jax_debug_log_modules",
    "jax_distributed_",
    "jax_enable_preemption_service",
    "jax_enable_recoverability",
    "jax_logging_level",
    "jax_mtls_",
    "jax_num_cpu_devices",
    "jax_pjrt_",
    "jax_platforms",
    "jax_share_binary_",
)
_DEVICE_COUNT, _PLATFORMS, _PLATFORM = "jax_num_cpu_devices", "jax_platforms", "jax_platform_name"
_MESH, _ENTERED_MESH = "mesh", "entered mesh"
_UMBRELLA = "jax_transfer_guard"  # It only sets the three options that follow from it.

_value_of = operator.attrgetter("value")


def _options() -> dict[str, Any]:
    return _carried(compat.option_count())


@functools.lru_cache(1)
def _carried(count: int) -> dict[str, Any]:
    return {
        name: option
        for name, option in compat.options().items()
        if name != _UMBRELLA and not any(part in name for part in _PROCESS_OPTIONS)
    }


def _meshes() -> tuple[Any, Any]:
    """The mesh of `jax.set_mesh` and that of a `with mesh:` block, each None where there is none."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # inside a trace
        mesh = None
    return None if mesh is None or mesh.empty else mesh, compat.entered_mesh()


def raw_values() -> list[Any]:
    """A quick reading, equal to an earlier one exactly when `snapshot()` would be."""
    return [*map(*_reader(compat.option_count())), *_meshes()]


@functools.lru_cache(1)
def _reader(count: int) -> tuple[Any, list[Any]]:
    """What reads an option's value, and the options. A property's own getter takes half the time."""
    options = list(_carried(count).values())
    getters = {getattr(getattr(type(each), "value", None), "fget", _value_of) for each in options}
    return getters.pop() if len(getters) == 1 else _value_of, options


def snapshot() -> Snapshot:
    """The settings in force on this thread. Plain data, apart from a device or a mesh."""
    names = (*_options(), _MESH, _ENTERED_MESH)
    return tuple(zip(names, map(_plain, raw_values()), strict=True))


def _plain(value: Any) -> Any:
    return (value.name,) if isinstance(value, enum.Enum) else value


def _native(name: str, value: Any, current: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    return type(current)[value[0]] if isinstance(current, enum.Enum) else value[0].lower()


def _wanted(settings: Snapshot) -> Iterator[tuple[str, Any, Any]]:
    options = _options()
    for name, value in settings:
        if (option := options.get(name)) is not None:
            yield name, option, _native(name, value, option.value)


@contextlib.contextmanager
def applied(settings: Snapshot, *, pinned: bool = False) -> Iterator[None]:
    """Put `settings` in force on this thread. If `pinned`, `jax.config.update` cannot change them."""
    with contextlib.ExitStack() as undo:
        unchanged = []
        for _, option, value in _wanted(settings):
            if value != option.value:
                undo.enter_context(option(value))
            else:
                unchanged.append(option)
        if pinned:
            undo.enter_context(compat.pin(unchanged))
        for (name, mesh), current in zip(settings[-2:], _meshes(), strict=True):
            if mesh is not None and mesh != current:
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    undo.enter_context(jax.set_mesh(mesh) if name == _MESH else mesh)
        yield


def adopt(settings: Snapshot) -> None:
    """Make `settings` this process's own, so that threads started by a task see them too."""
    for name, option, value in _wanted(settings):
        if value != option.value:
            jax.config.update(name, value)


def chosen_devices() -> tuple[str | None, int | None]:
    """The platforms and the number of CPU devices that JAX's options ask for."""
    count, platforms, preferred = map(_value_of, _device_options())
    return preferred or platforms or None, count if count > 0 else None


@functools.cache
def _device_options() -> list[Any]:
    return [compat.option_named(name) for name in (_DEVICE_COUNT, _PLATFORMS, _PLATFORM)]


def choose_devices(platforms: str | None, cpu_count: int | None) -> None:
    """Only before JAX has started."""
    for name, value in ((_PLATFORMS, platforms), (_DEVICE_COUNT, cpu_count)):
        if value is not None:
            jax.config.update(name, value)
