"""Enums that travel by value. A constructor of the user's ran on the driver, and does not run again."""

import enum
import types
from typing import Any

_SET_BY_ENUM = frozenset({"_value_", "_name_", "_sort_order_", "__objclass__", "_inverted_"})


def members(cls: type) -> dict[str, Any]:
    """The value of each member, by name."""
    if not isinstance(cls, enum.EnumType):
        return {}
    found: dict[str, enum.Enum] = dict(cls.__members__)
    return {name: member._value_ for name, member in found.items()}


def internals(cls: type) -> set[str]:
    """The attributes that making the enum again will set."""
    if not isinstance(cls, enum.EnumType):
        return set()
    sunder = {name for name in vars(cls) if name[:1] == "_" == name[-1:] and name[:2] != "__"}
    return {*cls.__members__, *(sunder - {"_missing_"}), "__new__", "__new_member__"}


def member_attributes(cls: Any) -> dict[str, dict[str, Any]]:
    """What an enum's constructor set on each member."""
    return {
        name: {key: value for key, value in vars(cls[name]).items() if key not in _SET_BY_ENUM}
        for name in members(cls)
    }


def body(cls: Any) -> dict[str, Any]:
    """What the body of a class needs in order to get the members of `cls`."""
    values = members(cls)
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)  # Only their class can fill those.
    if not values or has_slots or not any(map(_has_constructor, cls.__mro__)):
        return values
    rows = {name: (value, *_data_arguments(cls[name])) for name, value in values.items()}
    return {"__new__": new_member, "__init__": leave_member, **rows}


def _has_constructor(cls: type) -> bool:
    hooks = "__init__", "__new_member__" if isinstance(cls, enum.EnumType) else "__new__"
    return cls.__module__ != "enum" and any(
        isinstance(getattr(cls, hook), types.FunctionType) for hook in hooks if hook in vars(cls)
    )


def _data_type(cls: type) -> Any:
    """The base, such as `float`, that holds a member's data outside its attributes."""
    bases = (base for base in cls.__mro__ if not isinstance(base, enum.EnumType))
    return next(base for base in bases if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))


def _data_arguments(member: enum.Enum) -> Any:
    base = _data_type(type(member))
    if base is object:
        return ()
    return base.__getnewargs__(member) if hasattr(base, "__getnewargs__") else base.__reduce__(member)[1]


def new_member(cls: type, *row: Any) -> Any:
    # An enum of tuples hands over its row as one argument.
    value, *arguments = row[0] if vars(cls).get("_member_type_") is tuple else row
    member = _data_type(cls).__new__(cls, *arguments)
    object.__setattr__(member, "_value_", value)
    return member


def leave_member(member: object, *row: Any) -> None:
    pass
