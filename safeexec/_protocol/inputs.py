"""Values that the engine itself hands to a task, in place of the dask futures among its arguments."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

_values: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("inputs")


@contextlib.contextmanager
def given(values: Sequence[Any]) -> Iterator[None]:
    outer = _values.set(values)
    try:
        yield
    finally:
        _values.reset(outer)


def value(index: int) -> Any:
    return _values.get()[index]
