"""The variables of the user's modules as the driver last saw them."""

import enum
import types
from collections.abc import Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.reducers import objects
from safeexec._state import pickled_values
from safeexec._state.pickled_values import Value
from safeexec._state.variables import places
from safeexec._state.variables.places import Place, Step

ABSENT_KEY = b"absent"

_MAX_STEPS = 8
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_MADE_WITH_THE_CLASS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Observation:
    """One variable at one moment.

    Args:
        in_place: Whether a function here must keep its identity, since a wrapper may hold it elsewhere too.
        define_class: Whether the module's text may lack a class that is defined here.
    """

    def __init__(self, place: Place, obj: Any, *, in_place: bool, define_class: bool) -> None:
        self.obj, self.shape = obj, places.shape_of(obj)
        self.changed = self.reported = False
        named = pickled_values.definition_in(obj)
        is_definition = callable(named) and names.name_of(named) == (place[0], ".".join(map(str, place[1:])))
        self.is_own_class = is_definition and isinstance(obj, type)
        # Importing the module would give a class with the new base, so this one must travel by value.
        self._is_outdated = self.is_own_class and _has_outdated_base(self.obj)
        if self._is_outdated:
            self.shape = f"outdated class at depth {len(obj.__mro__):04}"
        self.defines = is_definition and (define_class or self._is_outdated or not self.is_own_class)
        by_parts = in_place and type(obj) is types.FunctionType and names.name_of(obj) is None
        self.value = None if obj is ABSENT or by_parts else Value(obj, define=self.defines)
        self.key = ABSENT_KEY if obj is ABSENT else self.value.key if self.value else None
        self.steps = dict.fromkeys(self._steps() if len(place) < _MAX_STEPS else ())

    def holds(self, obj: object) -> bool:
        is_whole = self.key is not None and not self.is_own_class  # Otherwise it may have new parts.
        if obj is not self.obj or not (self.value is None or self.value.watch.holds()):
            return False
        if self.is_own_class and self._is_outdated != _has_outdated_base(obj):
            return False
        return is_whole or self.steps.keys() >= set(self._steps())

    def follow(self, earlier: "Observation") -> None:
        differs = self.key != earlier.key or (self.key is None and self.obj is not earlier.obj)
        self.changed, self.reported = earlier.changed or differs, earlier.reported
        if self.obj is earlier.obj:
            self.steps = earlier.steps | self.steps  # A part that has gone must go on workers too.

    def _steps(self) -> Iterator[Step]:
        """The way to each part that is a variable of its own: in a class, or in what cannot travel whole."""
        obj = self.obj
        if self.is_own_class:
            yield from (name for name, each in vars(obj).items() if _is_class_variable(obj, name, each))
        elif self.key is not None or isinstance(obj, type):
            return
        elif type(obj) is types.FunctionType:
            if pickled_values.home(obj):
                yield from (("slot", name) for name in ("__code__", "__defaults__", "__kwdefaults__"))
            yield from (("cell", name) for name in obj.__code__.co_freevars)
        elif isinstance(obj, _METHODS):
            yield "slot", "fget" if isinstance(obj, property) else "__func__"
        elif isinstance(obj, dict) or type(obj) in (list, tuple):
            yield from places.steps_into(obj) if len(obj) <= places.MOST_PARTS else ()
        elif type(obj).__dictoffset__:
            if places.is_record(obj) or objects.is_jax_decorator(obj):
                yield from (name for name in vars(obj) if not name.startswith("__"))
            elif "__wrapped__" in vars(obj):
                yield "__wrapped__"


def _has_outdated_base(cls: Any) -> bool:
    """Whether a module was reloaded after `cls` had been derived from one of its classes."""
    bases = (base for base in cls.__mro__[1:] if names.is_users(base.__module__))
    now = ((base, names.look_up(base.__module__, base.__qualname__)) for base in bases)
    return any(isinstance(successor, type) and base not in successor.__mro__ for base, successor in now)


def _is_class_variable(cls: type, name: str, value: object) -> bool:
    if name in ("__setattr__", "__delattr__") and getattr(
        vars(cls).get("__dataclass_params__"), "frozen", False
    ):
        return False  # With `slots=True`, these refer to a class that `dataclass` has discarded.
    if name.startswith("__") and name.endswith("__"):
        return isinstance(value, _METHODS) and not name.startswith("__annotate")
    if isinstance(cls, enum.EnumType) and (name in cls.__members__ or name.startswith("_")):
        return type(value) is types.FunctionType and pickled_values.home(value) is not None
    return not name.startswith("_abc_") and not isinstance(value, _MADE_WITH_THE_CLASS)


class Observations:
    def __init__(self) -> None:
        self._by_module: dict[str, tuple[bytes, dict[Place, Observation]]] = {}

    def of(self, module: str, edition: bytes) -> dict[Place, Observation]:
        """Running a module again starts its variables afresh, on the driver and on workers alike."""
        if self._by_module.get(module, (None,))[0] != edition:
            self._by_module[module] = edition, {}
        return self._by_module[module][1]
