"""A program's two stored forms: readable text, and the archive that `save` writes."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from safeexec._errors import FormatError, InputError, SafeExecError
from safeexec._program import limits, stablehlo, treedefs
from safeexec._program.flat import FlatFunction
from safeexec._program.signature import Signature
from safeexec._system import envelope, framing

ARCHIVE = envelope.Format(b"\x93SXP", version=1, name="saved safeexec Program")
_TEXT_VERSION = 1
_TITLE = "safeexec program, format "
_FUNCTION, _VJP, _CHECKSUM = "--- function ---", "--- vjp ---", "checksum: "
_WRITER = "jax"


class Parts(NamedTuple):
    signature: Signature
    function: FlatFunction
    jax_version: str | None  # of the JAX that froze it. The first release did not record that.


def _refusal(reason: object, jax_version: str | None) -> FormatError:
    """The error for a program that JAX will not read or compile."""
    if jax_version == jax.__version__:
        advice = "If it was edited, undo that. Otherwise freeze it again."
    else:
        advice = "JAX reads what was frozen up to six months before it. Use that JAX, or freeze it again."
    writer = f"JAX {jax_version}" if jax_version else "a JAX that it does not name"
    return FormatError(f"{reason} It was frozen with {writer}, and this is JAX {jax.__version__}. {advice}")


def explain_failed_call(error: Exception, jax_version: str | None) -> None:
    """Raise a clearer error, unless `error` is about the caller or the machine rather than the program."""
    own = SafeExecError, FloatingPointError, MemoryError, Warning, jax.errors.UnexpectedTracerError
    if isinstance(error, own) or "RESOURCE_EXHAUSTED" in str(error):
        return
    if type(error) is ValueError:  # such as a size that breaks a constraint
        raise InputError(f"The Program cannot take these arguments: {str(error)[:2000]}") from error
    raise _refusal(f"JAX cannot run the program: {stablehlo.first_words(error)}.", jax_version) from error


def _header(parts: Parts) -> dict[str, Any]:
    signature, function, jax_version = parts
    header = {"platform": function.platform, "calling convention": function.convention, **signature.fields}
    header |= {"no vjp": function.vjp} if isinstance(function.vjp, str) else {}
    return header | ({_WRITER: jax_version} if jax_version else {})


@contextlib.contextmanager
def _reading(header: dict[str, Any]) -> Iterator[None]:
    """Turns every failure into a FormatError. `header` is filled in by the block."""
    try:
        yield
    except stablehlo.RefusedError as error:
        raise _refusal(error, _writer(header)) from error.__cause__
    except (SafeExecError, MemoryError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {stablehlo.first_words(error)}"
        raise FormatError(
            f"The program's header is corrupt or incomplete ({reason}). Freeze it again."
        ) from error


def _writer(header: dict[str, Any]) -> str | None:
    return str(header[_WRITER])[:80] if _WRITER in header else None


def _load_json(text: str) -> Any:
    limits.check_text(text)
    return json.loads(text)


def _assemble(header: dict[str, Any], bytecode: bytes, vjp: bytes, samples: treedefs.Samples) -> Parts:
    convention = header["calling convention"]
    oldest = jax.export.minimum_supported_calling_convention_version
    newest = jax.export.maximum_supported_calling_convention_version
    if convention not in range(oldest, newest + 1):
        problem = "newer than this JAX" if convention > newest else "no longer supported"
        raise stablehlo.RefusedError(f"The program's calling convention, {convention}, is {problem}.")
    signature = Signature(header, samples)
    inputs, outputs = ([each.aval() for each in side] for side in (signature.inputs, signature.outputs))
    function = FlatFunction(bytecode, inputs, outputs, str(header["platform"]), convention)
    if vjp:
        function.set_vjp(vjp)
    else:
        function.vjp = str(header.get("no vjp", "it is missing from the text"))
    return Parts(signature, function, _writer(header))


def to_archive(parts: Parts) -> bytes:
    function = parts.function
    vjp = b"" if isinstance(function.vjp, str) else function.vjp.bytecode
    return ARCHIVE.seal(framing.pack([json.dumps(_header(parts)).encode(), function.bytecode, vjp]))


def from_archive(data: bytes, samples: treedefs.Samples) -> Parts:
    limits.check_size(len(data))
    body = ARCHIVE.open(data)
    header: dict[str, Any] = {}
    with _reading(header):
        fields, bytecode, vjp = map(bytes, framing.unpack(body))
        header.update(_load_json(fields.decode()))
        return _assemble(header, bytecode, vjp, samples)


def _checksum(lines: list[str]) -> str:
    """It ignores line ends and blank lines, which editors and version control may change."""
    return "sha256:" + hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()


def to_text(parts: Parts) -> str:
    function = parts.function
    header = [f"{_TITLE}{_TEXT_VERSION}"]
    header += [f"{name}: {json.dumps(value)}" for name, value in _header(parts).items()]
    body = ["", _FUNCTION, *function.text.split("\n")]
    if not isinstance(function.vjp, str):
        body += ["", _VJP, *function.vjp.text.split("\n")]
        header.append(_CHECKSUM + _checksum([line.rstrip() for line in header + body]))
    return "\n".join([*header, *body, ""])


def from_text(text: str) -> Parts:
    limits.check_size(len(text))
    lines = [line.rstrip() for line in text.removeprefix("\ufeff").strip().splitlines()] or [""]
    title = re.fullmatch(rf"{_TITLE}(\d{{1,9}})", lines[0])
    if title is None or _FUNCTION not in lines:
        raise FormatError(
            f"This is not the whole text of a Program, which starts with {_TITLE!r} and has a line "
            f"{_FUNCTION!r}. This starts with {lines[0][:40]!r}. For a file written by Program.save, use "
            "Program.load."
        )
    if int(title[1]) > _TEXT_VERSION:
        raise FormatError(
            f"The text has format version {title[1]}, newer than this release. Upgrade safeexec."
        )
    middle = lines.index(_FUNCTION)
    end = lines.index(_VJP) if _VJP in lines else len(lines)
    covered = [line for line in lines if not line.startswith(_CHECKSUM)]
    header: dict[str, Any] = {}
    with _reading(header):
        entries = (line.split(": ", 1) for line in lines[1:middle] if line and not line.startswith(_CHECKSUM))
        header.update((name, _load_json(value)) for name, value in entries)
        vjp = b""
        if _CHECKSUM + _checksum(covered) in lines[:middle] and lines[end + 1 :]:
            vjp = stablehlo.parse("\n".join(lines[end + 1 :]))
        elif lines[end + 1 :]:
            header["no vjp"] = "the text was edited or its checksum is missing, so the VJP may not match"
        return _assemble(header, stablehlo.parse("\n".join(lines[middle + 1 : end])), vjp, {})
