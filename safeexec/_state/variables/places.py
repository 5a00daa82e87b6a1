"""Where a variable, or a part of one, is: a name that means the same in every process."""

import argparse
import collections
import enum
import functools
import itertools
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import walk
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import aliases

#: From an object to one that it holds: an attribute's name, or a kind and a key. The kinds are "item" in a
#: container, "cell" in a closure, "default" for a parameter and "slot" for an attribute outside `__dict__`.
Step = str | tuple[str, Any]
#: A module's name, then the steps from that module.
Place = tuple[Any, ...]

CONTAINERS = dict, list, set, collections.deque
MOST_PARTS = 1000
_KEYS = str, int, float, bool, bytes, type(None)


def read(holder: Any, step: Step, default: Any = ABSENT) -> Any:
    """Runs none of the user's code."""
    try:
        if isinstance(step, str):
            return vars(holder)[step]
        kind, key = step
        if kind == "item":
            return dict.get(holder, key, default) if isinstance(holder, dict) else holder[key]
        if kind == "default":
            return _defaults(holder)[key]
        return cell(holder, key).cell_contents if kind == "cell" else getattr(holder, key)
    except (LookupError, TypeError, ValueError, AttributeError):
        return default


def inherited(cls: type, name: str) -> Any:
    """What the class or one of its bases holds under this name, or `ABSENT`."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def step_named(obj: Any, name: str) -> Step:
    """To the entry or attribute that a name in a path of `bytecode` stands for."""
    if issubclass(type(obj), dict):
        return "item", name
    member = inherited(type(obj), name)
    is_field = type(member) is types.MemberDescriptorType or (
        issubclass(type(obj), tuple) and name in getattr(type(obj), "_fields", ())
    )
    return ("slot", name) if is_field else name


def part_named(obj: Any, name: str) -> Any:
    return read(obj, step_named(obj, name))


def at(place: Place) -> Any:
    """What is there in this process."""
    return functools.reduce(read, place[1:], sys.modules.get(place[0], ABSENT))


def write(holder: Any, step: Step, value: Any) -> None:
    """`ABSENT` deletes."""
    if read(holder, step) is value:
        return
    if isinstance(step, str) and isinstance(holder, type):
        type.__delattr__(holder, step) if value is ABSENT else type.__setattr__(holder, step, value)
    elif isinstance(step, str) or step[0] == "item":
        table, key = (vars(holder), step) if isinstance(step, str) else (holder, step[1])
        if value is ABSENT:
            del table[key]
        else:
            table[key] = value
    elif step[0] == "slot":
        object.__delattr__(holder, step[1]) if value is ABSENT else object.__setattr__(holder, step[1], value)
    elif step[0] == "default":
        holder.__defaults__ = tuple((_defaults(holder) | {step[1]: value}).values())
    elif value is ABSENT:
        del cell(holder, step[1]).cell_contents
    else:
        cell(holder, step[1]).cell_contents = value


def cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _defaults(function: Any) -> dict[str, Any]:
    code, values = function.__code__, function.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(values) :], values, strict=False))


def name_of(step: Step) -> Any:
    return step if isinstance(step, str) else step[1]


def steps_into(obj: Any) -> Iterator[Step]:
    """The entries of a container, the attributes of an object of the user's, or what a function holds."""
    if isinstance(obj, dict):
        yield from (("item", key) for key in list(obj) if is_key(key))
    elif type(obj) in (list, tuple):
        yield from (("item", index) for index in range(len(obj)))
    elif type(obj) is types.FunctionType:
        yield from (("cell", name) for name in obj.__code__.co_freevars)
        yield from (("default", name) for name in _defaults(obj))
        yield from list(vars(obj))
    elif is_record(obj) or aliases.is_array(obj):  # A masked array holds its mask.
        yield from list(vars(obj)) if type(obj).__dictoffset__ else ()
        members = (vars(base).items() for base in type(obj).__mro__ if "__slots__" in vars(base))
        yield from (("slot", n) for each in members for n, m in each if type(m) is types.MemberDescriptorType)


def parts(root: Any, apart: Container[int]) -> Iterator[tuple[Place, Any, Any]]:
    """The steps, holder and value of each of the nearest parts. Those with the ids `apart` stay shut."""
    paths: dict[int, Place] = {id(root): ()}
    inside: list[Any] = []  # the parts of the latest holder
    for holder in itertools.islice(walk.reachable([root], lambda _: inside), MOST_PARTS):
        inside.clear()
        for step in itertools.islice(steps_into(holder), MOST_PARTS):
            path, part = (*paths[id(holder)], step), read(holder, step)
            yield path, holder, part
            if (
                type(part) not in _KEYS
                and id(part) not in apart
                and len(paths) < MOST_PARTS
                and is_data(part)
            ):
                paths.setdefault(id(part), path)
                inside.append(part)


def is_key(key: object) -> bool:
    return type(key) in _KEYS or (type(key) is tuple and all(map(is_key, key)))


def is_record(obj: object) -> bool:
    """Whether the attributes of `obj` are the user's own."""
    cls = type(obj)
    is_namespace = cls in (types.SimpleNamespace, argparse.Namespace)
    return is_namespace or not (names.is_library(cls.__module__) or issubclass(cls, type | types.ModuleType))


def is_data(obj: object) -> bool:
    """Whether `obj` is neither a module nor something that is only there to be called."""
    return not isinstance(obj, types.ModuleType) and (not callable(obj) or is_record(obj))


def is_empty(value: Any) -> bool:
    """Whether `value` says "not there yet". A number or a string never does."""
    if value is None or value is False or value is ABSENT or type(value) is object:
        return True
    base = next((each for each in (*CONTAINERS, tuple, frozenset) if issubclass(type(value), each)), None)
    return base is not None and not base.__len__(value)  # type: ignore[attr-defined, arg-type, unused-ignore]


def label(place: Place) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{step[1]!r}]" for step in place[1:])
    return f"{place[0]}{''.join(steps)}"


def shape_of(obj: Any) -> str:
    """The name of its type, or for a class all that its attributes do not show."""
    if obj is ABSENT:
        return "nothing"
    if not isinstance(obj, type):
        return type(obj).__qualname__
    members: Any = obj.__members__ if isinstance(obj, enum.EnumType) else {}
    values = {name: each.value for name, each in members.items() if type(each.value) in (int, float, str)}
    fields = [list(vars(obj).get(name, ())) for name in ("__dataclass_fields__", "_fields")]
    slots = [name for name, each in vars(obj).items() if isinstance(each, types.MemberDescriptorType)]
    lineage = [each.__qualname__ for each in (type(obj), *obj.__mro__)]
    return f"class {lineage, [*members], values, fields, slots}"
