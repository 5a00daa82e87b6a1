"""What `SafeExecutor.options` sets for the tasks of one executor."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from safeexec._errors import InputError, InputTypeError
from safeexec._errors.arguments import whole_number
from safeexec._state import DriverState

_MAX_TIMEOUT = 1e9


class Options(NamedTuple):
    timeout: float | None = None
    retries: int | None = None  # None leaves it to the back end
    resources: Mapping[str, Any] | None = None
    cache: bool = True
    state: DriverState | None = None  # in place of the state at `submit`
    held: list[Any] | None = None  # where tasks collect that must reach the back end together

    def updated(self, timeout: Any, retries: Any, resources: Any) -> "Options":
        """With those that are not None checked and replaced."""
        changes: dict[str, Any] = {}
        if timeout is not None:
            if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
                raise InputTypeError(f"timeout must be a number of seconds, not {timeout!r}.")
            if math.isnan(timeout) or timeout <= 0:
                raise InputError(f"timeout must be more than 0 seconds, not {timeout}.")
            changes["timeout"] = max(float(timeout), 1e-3) if timeout < _MAX_TIMEOUT else None
        if retries is not None:
            changes["retries"] = whole_number("retries", retries, least=0)
        if resources is not None:
            if not isinstance(resources, Mapping) or not all(isinstance(name, str) for name in resources):
                raise InputTypeError(f'resources must be a dict such as {{"GPU": 1}}, not {resources!r}.')
            changes["resources"] = dict(resources)
        return self._replace(**changes)
