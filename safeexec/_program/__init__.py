"""Frozen programs: StableHLO with no Python inside. JAX is imported only when one is made."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safeexec._errors import InputTypeError
from safeexec._system.files import write_atomically

if TYPE_CHECKING:
    from safeexec._program.formats import Parts


class Program:
    """A function frozen for given argument types, with its VJP. Made by `freeze`, `load` or `from_text`.

    It can be called, jitted and differentiated once. Two programs are equal if their texts are, apart
    from the version of JAX.
    """

    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self._signature, self._function = parts.signature, parts.function
        dtypes = {aval.dtype.name for aval in (*self._function.inputs, *self._function.outputs)}
        self._needs_x64 = not dtypes.isdisjoint(("float64", "int64", "uint64", "complex128"))

    def __call__(self, *args: Any) -> Any:
        import jax

        # Otherwise JAX would round 64-bit arguments on their way in.
        with jax.enable_x64(True) if self._needs_x64 else contextlib.nullcontext():
            arrays, structure = self._signature.flatten(args)
            try:
                results = self._function.call(*arrays)
            except Exception as error:
                from safeexec._program import formats

                formats.explain_failed_call(error, self._parts.jax_version)
                raise
            return self._signature.unflatten(structure, results)

    @property
    def text(self) -> str:
        """The whole program in readable form, from which `from_text` rebuilds it."""
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        from safeexec._program import formats

        return formats.to_text(self._parts)

    @functools.cached_property
    def _identity(self) -> str:
        from safeexec._program import formats

        return formats.to_text(self._parts._replace(jax_version=None))

    @classmethod
    def from_text(cls, text: str) -> "Program":
        """Rebuild a program from its `text`. If that was edited, it runs as edited but has no gradient."""
        from safeexec._program import formats

        if not isinstance(text, str):
            raise InputTypeError(
                f"from_text() takes a str, not a {type(text).__name__}. For a file, use load()."
            )
        return cls(formats.from_text(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program to `path` atomically, in the format meant for archiving."""
        from safeexec._program import formats

        write_atomically(path, formats.to_archive(self._parts))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Program":
        """Read what `save` wrote. Nothing is unpickled or imported on the file's behalf."""
        from safeexec._program import formats, limits

        with open(path, "rb") as file:
            data = file.read(len(formats.ARCHIVE.magic))
            if data == formats.ARCHIVE.magic:
                limits.check_size(os.fstat(file.fileno()).st_size)
                data += file.read()
        return cls(formats.from_archive(data, {}))

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, Program) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        from safeexec._program import formats

        return _unpickle, (formats.to_archive(self._parts), self._signature.samples)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self._signature.inputs, self._signature.outputs))
        return f"<Program ({inputs}) -> ({outputs}) for {self._function.platform}>"


def _unpickle(archive: bytes, samples: dict[str, Any] | None = None) -> Program:
    from safeexec._program import formats

    return Program(formats.from_archive(archive, samples or {}))


def freeze(fn: Callable[..., Any], /, *example_args: Any) -> Program:
    """Trace `fn` into a `Program` for JAX's default platform.

    Args:
        fn: A jit, or any function that `jax.jit` accepts.
        *example_args: Arrays or `jax.ShapeDtypeStruct`s, in pytrees. Sizes from
            `jax.export.symbolic_shape` stay free. The values of static arguments are frozen in.
    """
    import jax

    from safeexec._program import formats, signature

    if not callable(fn):
        raise InputTypeError(f"freeze() takes a function and example arguments, not a {type(fn).__name__}.")
    return Program(formats.Parts(*signature.trace(fn, example_args), jax.__version__))
