"""A task as the driver sees it: what it holds, and which argument each parameter gets."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import jits
from safeexec._state.variables import places
from safeexec._state.variables.script import Sent


class Contents(NamedTuple):
    """What was found in a task while it was pickled."""

    call: Any  # the function, its arguments and its keyword arguments
    mentions: Mapping[Mention, bool]
    live: Mapping[bytes, Any] = {}
    sent: Sent | None = None
    serializer: Serializer | None = None
    memo: Any = None  # the pickler's
    end_with: Callable[[Alias], None] | None = None  # adds to the stream, if it has a serializer

    def jits(self) -> list[tuple[Any, bytes]]:
        """Those that travel with it, each with its key, unless the task is one and so runs no other code."""
        found = self.serializer.wrappers() if self.serializer else []
        return [] if found and jits.kind_of(self.call[0]) else found


class Invocation(NamedTuple):
    """A task's function, taken out of any `partial` or bound method, and its arguments."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Mapping[str, Any]) -> "Invocation":
        if type(function) is functools.partial:
            return cls.of(function.func, (*function.args, *args), {**function.keywords, **kwargs})
        if type(function) is types.MethodType:
            return cls.of(function.__func__, (function.__self__, *args), kwargs)
        if places.is_record(function) and type(type(function).__call__) is types.FunctionType:
            return cls.of(type(function).__call__, (function, *args), kwargs)
        return cls(function, tuple(args), kwargs)

    @property
    def code(self) -> types.CodeType | None:
        return self.function.__code__ if type(self.function) is types.FunctionType else None

    def argument(self, name: str, more: tuple[Any, ...] = ()) -> Any:
        """`more` are those that a `map` adds."""
        code = self.function.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], (*self.args, *more), strict=False))
        default = (self.function.__kwdefaults__ or {}).get(name, ABSENT)
        return {**given, **self.kwargs}.get(name, places.read(self.function, ("default", name), default))
