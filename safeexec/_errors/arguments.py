"""Checks of arguments that several public functions share."""

import operator
from typing import Any

from safeexec._errors import InputError, InputTypeError


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise InputError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)
