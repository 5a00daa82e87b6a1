"""What `TNOptimizer` tells each call of an `expectation` within one of its losses."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False)
class Scope:
    #: For each `Expectation`, its terms as they were when the optimiser was made or reset.
    terms: dict[Any, Any] = field(default_factory=dict)
    cache: bool = True
    progress: bool = False
    #: The states measured so far in this call of the loss, whose further energies can share a pass.
    states: dict[Hashable, Any] | None = None


_current: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    return _current.get(None) or Scope()


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass(frozen=True, eq=False)
class ScopedLoss:
    loss: Callable[..., Any]
    scope: Scope

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with within(replace(self.scope, states={})):
            return self.loss(*arguments, **keywords)
