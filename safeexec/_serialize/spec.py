"""A jit as a value: immutable, comparable and hashable."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from safeexec._errors import InputTypeError
from safeexec._serialize import stored
from safeexec._serialize.inspecting.fingerprint import fingerprint
from safeexec._serialize.reducers import jits


class Spec:
    """A function and its jit options, as they were when `spec` was called. Compared by fingerprint."""

    __slots__ = ("_data", "_fingerprint", "_name", "_options")

    def __init__(self, data: bytes, fingerprint: str, name: str, options: str) -> None:
        self._data, self._fingerprint, self._name, self._options = data, fingerprint, name, options

    def rebuild(self) -> Callable[..., Any]:
        """A real jit. Rebuilding again does not compile again."""
        jitted: Callable[..., Any] = stored.loads(self._data)
        return jitted

    def __eq__(self, other: object) -> bool:
        return self._fingerprint == other._fingerprint if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return int(self._fingerprint[:15], 16)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self._data, self._fingerprint, self._name, self._options)

    def __repr__(self) -> str:
        return f"<Spec {self._fingerprint[:12]} of {self._name}{self._options}>"


def describe_options(options: Mapping[str, Any]) -> str:
    given = ", ".join(f"{name}={value!r}" for name, value in options.items() if value != ())
    return f"({given})" if given else ""


def spec(jitted: Callable[..., Any]) -> Spec:
    """A snapshot of a function made by `jax.jit` or `jax.pmap`, with what it captures now."""
    kind = jits.kind_of(jitted)
    if kind not in ("jit", "pmap", "numba"):
        given = "a plain function" if isinstance(jitted, types.FunctionType) else f"a {type(jitted).__name__}"
        raise InputTypeError(
            f"spec() takes a function made by jax.jit or jax.pmap, but got {given}. Apply jax.jit last, or "
            "use safeexec.dumps(), which takes any object."
        )
    options = describe_options(jits.take_apart(jitted, kind).options)
    return Spec(stored.dumps(jitted), fingerprint(jitted), jits.label(jitted), options)
