"""A feature that rests on JAX's internals, and the check of whether this JAX still has them."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from safeexec._errors import SafeExecWarning, VersionError

Check = Callable[[], bool]

CAPABILITIES: dict[str, "Capability"] = {}


class Capability:
    """`check` tries the internals on a small example. Any exception there means that they have changed.

    Args:
        cost: What users lose without it, as a clause.
        essential: Whether that is more than speed or detail.
    """

    def __init__(self, name: str, cost: str, essential: bool, check: Check) -> None:
        self.name, self.cost, self.essential, self.check = name, cost, essential, check
        self.warned = False
        CAPABILITIES[name] = self

    @functools.cached_property
    def fault(self) -> str | None:
        """Why the check failed, or None if it passed."""
        try:
            return None if self.check() else "its internals behave differently"
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def works(self) -> bool:
        """Whether it can be used. The first time that it cannot, a warning says what that costs."""
        if self.fault is not None and not self.warned:
            self.warned = True
            warnings.warn(self._message(), SafeExecWarning, stacklevel=2)
        return self.fault is None

    def require(self) -> None:
        if self.fault is not None:
            raise VersionError(self._message())

    def _message(self) -> str:
        return (
            f"safeexec's capability {self.name!r} does not work with JAX {jax.__version__} ({self.fault}), "
            f"so {self.cost}. Run `python -m safeexec` for details, and upgrade safeexec or use an older JAX."
        )


def capability(name: str, cost: str, *, essential: bool = False) -> Callable[[Check], Capability]:
    """Turns a check into a `Capability`."""
    return functools.partial(Capability, name, cost, essential)


class Missing:
    """Stands for a class that this JAX lacks. It has no instances."""


def private_class(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return Missing


def cells(function: Any) -> dict[str, Any]:
    """The variables of a closure, by name."""
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in pairs}
