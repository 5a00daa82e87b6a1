"""StableHLO modules as text and as portable bytecode."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from safeexec._errors import FormatError
from safeexec._program import limits

_OLDEST_VERSION = "1.17.0"  # that of the oldest supported JAX


class RefusedError(FormatError):
    """JAX, rather than safeexec, found fault with a program."""


def first_words(error: Exception) -> str:
    """MLIR quotes the line at fault, which may hold a whole array."""
    return " ".join(str(error)[:400].split())


class Contents(NamedTuple):
    text: str  # without source locations
    main_types: list[list[str]]  # of the arguments, and of the results

    def takes_and_returns(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        with mlir.make_ir_context(), ir.Location.unknown():
            return self.main_types == [list(map(_written, side)) for side in (inputs, outputs)]


def _written(aval: Any) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in aval.shape)
    return f"tensor<{sizes}{mlir.dtype_to_ir_type(aval.dtype)}>"


def read(bytecode: bytes) -> Contents:
    try:
        with mlir.make_ir_context() as context:
            module = stablehlo.deserialize_portable_artifact(context, bytecode)
            main: Any = ir.SymbolTable(module.operation)["main"]
            types = [list(map(str, side)) for side in (main.type.inputs, main.type.results)]
            text = str(module.operation.get_asm(enable_debug_info=False)).strip()
    except Exception as error:
        raise RefusedError(f"This JAX cannot read the program's StableHLO: {first_words(error)}.") from error
    limits.check_calls(text)
    return Contents(text, types)


def parse(text: str) -> bytes:
    """Bytecode that every supported JAX can read, unless the text uses something newer."""
    limits.check_text(text)
    try:
        with mlir.make_ir_context():
            try:
                return _serialise(text, _OLDEST_VERSION)
            except ValueError:
                return _serialise(text, stablehlo.get_current_version())
    except Exception as error:
        raise RefusedError(
            f"The program's text is not StableHLO that this JAX can read: {first_words(error)}."
        ) from error


def _serialise(text: str, version: str) -> bytes:
    return bytes(stablehlo.serialize_portable_artifact(ir.Module.parse(text), version, True))
