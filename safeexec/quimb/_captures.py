"""Finding objects among what a loss or a gate's function holds or captures."""

import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import quimb.tensor as qtn

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, walk
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.reducers import functions
from safeexec.quimb._compat import network_in

T = TypeVar("T")

_TRANSPARENT = functools.partial, MethodType, SimpleNamespace, classmethod, property, staticmethod
_FRAMEWORKS = frozenset(
    {"autoray", "cotengra", "jax", "jaxlib", "numba", "numpy", "quimb", "safeexec", "scipy", "symmray"}
    | sys.stdlib_module_names
)


def is_framework(module: object) -> bool:
    """Whether losses are built on this module. Any other may define a loss, even an installed one."""
    return str(module).partition(".")[0] in _FRAMEWORKS


def captured(kind: type[T], holders: Iterable[Any]) -> Iterator[T]:
    """The objects of a kind among `holders`, and in what these hold or capture."""
    return (found for found in walk.reachable(holders, _held_by) if isinstance(found, kind))


def _held_by(value: Any) -> Iterable[Any]:
    """Of a framework's objects, only those that wrap the user's code or arrays are looked into."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if type(item) not in ATOMS]
    if isinstance(value, FunctionType):
        return *functions.captures(value).values(), *_globals_read(value)
    if isinstance(value, type):
        return () if is_framework(value.__module__) else (*vars(value).values(), *value.__bases__)
    if isinstance(value, _TRANSPARENT) or not is_framework(type(value).__module__):
        return gc.get_referents(value)
    if isinstance(value, qtn.Tensor):
        return value.get_params(), getattr(value, "fn", None)
    if isinstance(value, qtn.Circuit):
        return network_in(value), value.param_expressions
    if isinstance(value, qtn.TensorNetwork):
        return list(value)
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    return attributes.values() if "__wrapped__" in attributes else ()  # such as a jit or a `custom_jvp`


def _globals_read(function: FunctionType) -> list[Any]:
    """The globals that it names, and `config.weights` where `config` is a module of the user's."""
    if is_framework(function.__module__):
        return []
    facts = bytecode.facts(function.__code__)
    found = list(map(function.__globals__.get, facts.globals))
    modules = [one for one in found if isinstance(one, ModuleType) and names.is_users(one.__name__)]
    return found + [vars(module).get(name) for module in modules for name in facts.names]
