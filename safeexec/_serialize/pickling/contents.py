"""What the pickler notes about a stream, besides its bytes."""

import dataclasses
import types
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.pickling.blobs import Blob


class Address(NamedTuple):
    """Where a wrapper is. Those that lead to each other share a blob, which then holds a tuple of them."""

    blob: Blob
    position: int | None = None
    label: str = ""

    @property
    def key(self) -> bytes:
        return context.member_key(self.blob.key, self.position)


# Code that a stream leads to, as one of:
#   a module of the user's, and a name in it or "" for the module itself;
#   the package and the code of a function that travels by value;
#   an installed package, and `LIBRARY`;
#   `MEMOISED`, and the name of a function under a `functools.cache` that travels by value;
#   None, and the name of a method that is held as a bound one;
#   None, and `KEY` for a JAX key, or `RANDOM` and the name of a library's function for random numbers.
Mention = tuple[str | None, str | types.CodeType]
LIBRARY, MEMOISED, KEY, RANDOM = "*", "<cache>", "<key>", "<random>"


def package_of(module: str) -> str:
    """`numpy.random` counts as a package of its own, since the rest of NumPy draws no random numbers."""
    return "numpy.random" if module.startswith("numpy.random") else module.partition(".")[0]


@dataclasses.dataclass(slots=True)
class StreamContents:
    """The user's definitions in one stream, not counting those inside its wrappers."""

    functions: list[types.FunctionType] = dataclasses.field(default_factory=list)
    classes: list[type] = dataclasses.field(default_factory=list)
    named: list[tuple[names.Name, Any]] = dataclasses.field(default_factory=list)
    others: dict[Mention, None] = dataclasses.field(default_factory=dict)  # libraries and methods
    live: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    handles: list[Any] = dataclasses.field(default_factory=list)
    held: dict[bytes, Any] = dataclasses.field(default_factory=dict)  # what must outlive the stream's use

    def mentions(self) -> list[Mention]:
        own = (each for each in self.functions if not names.is_library(each.__globals__.get("__name__")))
        by_value = {id(each.__code__): (each.__globals__.get("__package__"), each.__code__) for each in own}
        return [*by_value.values(), *(name for name, _ in self.named), *self.others]

    def note_library(self, module: object, held: object = None) -> None:
        if not names.is_users(module):
            self.others[package_of(str(module)), LIBRARY] = None
            if "random" in str(module) and (name := getattr(held, "__name__", None)):  # for its aliases
                self.others[None, f"{RANDOM}{name}"] = None
