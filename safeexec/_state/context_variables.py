"""The user's context variables. A task finds each one's counterpart as it was at `submit`."""

import contextvars
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safeexec._errors import SafeExecWarning
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._state import pickled_values
from safeexec._state.pickled_values import Value


class Described(NamedTuple):
    """The last two are pickles, or None where there is nothing."""

    name: str
    default: bytes | None
    value: bytes | None


def describe(
    variable: contextvars.ContextVar[Any], context: contextvars.Context
) -> tuple[Described, list[Value]]:
    """On the driver. The values may lead to more of the user's code."""
    try:
        default = contextvars.Context().run(variable.get)
    except LookupError:
        default = ABSENT
    found = [None if each is ABSENT else Value(each) for each in (default, context.get(variable, ABSENT))]
    for each in found:
        if each and each.data is None:
            warnings.warn(
                f"The context variable {variable.name} holds something that cannot be sent ({each.error}), "
                "so tasks do not see it. Set it inside the task.",
                SafeExecWarning,
                stacklevel=2,
            )
    return Described(variable.name, *(each.data if each else None for each in found)), list(
        filter(None, found)
    )


# They are never freed, in any process: a module or a trace may hold one.
_counterparts: dict[tuple[bytes, bytes | None], contextvars.ContextVar[Any]] = {}


def counterpart(key: bytes, described: Described) -> contextvars.ContextVar[Any]:
    if (key, described.default) not in _counterparts:
        options = {} if described.default is None else {"default": pickled_values.load(described.default)}
        _counterparts[key, described.default] = contextvars.ContextVar(described.name, **options)
    return _counterparts[key, described.default]


def runner(variables: Mapping[bytes, Described]) -> Callable[..., Any]:
    """Calls a function in a context of its own, so that what it sets there goes with it."""
    context = contextvars.copy_context()
    for key, described in variables.items():
        if described.value is not None:
            context.run(counterpart(key, described).set, pickled_values.load(described.value))
    return context.run
