"""Exceptions, rebuilt without running a constructor that may want other arguments than `args`."""

import types
from typing import Any

from safeexec._serialize.reducers.classes import is_written_in_python


def _builtin_base(cls: type[BaseException]) -> Any:
    return next(base for base in cls.__mro__ if issubclass(base, BaseException) and _is_builtin(base))


def _is_builtin(cls: type) -> bool:
    return cls.__module__ == "builtins" or not is_written_in_python(cls)


def has_own_reduction(error: BaseException) -> bool:
    """Whether it has a `__reduce__` that keeps its class. flax's errors reduce to a base class."""
    hooks = (getattr(type(error), name) for name in ("__reduce__", "__reduce_ex__"))
    if not any(isinstance(hook, types.FunctionType) for hook in hooks):
        return False
    return error.__reduce_ex__(5)[0] not in type(error).__mro__[1:]


def reduce(error: BaseException) -> tuple[Any, ...]:
    _, args, *rest = _builtin_base(type(error)).__reduce__(error)
    attributes = dict(rest[0] or {}) if rest else {}
    if isinstance(error, AttributeError):
        attributes.pop("obj", None)
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType and not _is_builtin(base) and hasattr(error, name):
                attributes[name] = getattr(error, name)
    return make, (type(error), args), attributes, None, None, fill


def make(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base = _builtin_base(cls)
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def fill(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
