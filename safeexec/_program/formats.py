"""A program's two stored forms: readable text, and the archive that `save` writes."""

import contextlib
import hashlib
import json
import re
import struct
from collections.abc import Iterator
from typing import Any

import jax

from safeexec._errors import FormatError, SafeExecError
from safeexec._jax.module import Module, parse
from safeexec._program import trees
from safeexec._program.signature import Signature
from safeexec._system import envelope, framing

_ARCHIVE = envelope.Format(b"\x93SXP", version=1, name="saved safeexec Program")
_TEXT_VERSION = 1
_TITLE = "safeexec program, format "
_FUNCTION, _VJP, _CHECKSUM = "--- function ---", "--- vjp ---", "checksum: "


def _header(signature: Signature, module: Module) -> dict[str, Any]:
    header = {"platform": module.platform, "calling convention": module.convention, **signature.fields}
    return header | ({"no vjp": module.vjp} if isinstance(module.vjp, str) else {})


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except SafeExecError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        StopIteration,
        RuntimeError,
        struct.error,
    ) as e:
        raise FormatError(f"The program's header is corrupt or incomplete ({e!r}). Freeze it again.") from e


def _assemble(
    header: dict[str, Any], function: bytes, vjp: bytes, samples: trees.Samples
) -> tuple[Signature, Module]:
    convention = header["calling convention"]
    if convention > jax.export.maximum_supported_calling_convention_version:
        raise FormatError(
            f"The program's calling convention, {convention}, is newer than this JAX. Upgrade it."
        )
    signature = Signature(header, samples)
    inputs, outputs = ([leaf.aval() for leaf in side] for side in (signature.inputs, signature.outputs))
    module = Module(function, inputs, outputs, str(header["platform"]), convention)
    if vjp:
        module.set_vjp(vjp)
    else:
        module.vjp = str(header.get("no vjp", "it is missing from the text"))
    return signature, module


def to_archive(signature: Signature, module: Module) -> bytes:
    vjp = b"" if isinstance(module.vjp, str) else module.vjp.bytecode
    return _ARCHIVE.seal(
        framing.pack([json.dumps(_header(signature, module)).encode(), module.bytecode, vjp])
    )


def from_archive(data: bytes, samples: trees.Samples) -> tuple[Signature, Module]:
    body = _ARCHIVE.open(data)
    with _reading():
        header, function, vjp = map(bytes, framing.unpack(body))
        return _assemble(json.loads(header), function, vjp, samples)


def _checksum(lines: list[str]) -> str:
    """Blind to line ends and blank lines, which editors and version control change unasked."""
    return "sha256:" + hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()


def to_text(signature: Signature, module: Module) -> str:
    header = [f"{_TITLE}{_TEXT_VERSION}"]
    header += [f"{name}: {json.dumps(value)}" for name, value in _header(signature, module).items()]
    body = ["", _FUNCTION, *module.text.split("\n")]
    if not isinstance(module.vjp, str):
        body += ["", _VJP, *module.vjp.text.split("\n")]
        header.append(_CHECKSUM + _checksum([line.rstrip() for line in header + body]))
    return "\n".join([*header, *body, ""])


def from_text(text: str) -> tuple[Signature, Module]:
    lines = [line.rstrip() for line in text.removeprefix("\ufeff").strip().split("\n")]
    title = re.fullmatch(rf"{_TITLE}(\d+)", lines[0])
    if title is None or _FUNCTION not in lines:
        raise FormatError(
            f"This is not the whole text of a Program, which starts with {_TITLE!r} and has a line "
            f"{_FUNCTION!r}. For a file written by Program.save, use Program.load."
        )
    if int(title[1]) > _TEXT_VERSION:
        raise FormatError(
            f"The text has format version {title[1]}, newer than this release. Upgrade safeexec."
        )
    middle = lines.index(_FUNCTION)
    end = lines.index(_VJP) if _VJP in lines else len(lines)
    covered = [line for line in lines if not line.startswith(_CHECKSUM)]
    with _reading():
        entries = (line.split(": ", 1) for line in lines[1:middle] if line and not line.startswith(_CHECKSUM))
        header = {name: json.loads(value) for name, value in entries}
        vjp = b""
        if _CHECKSUM + _checksum(covered) in lines[:middle] and lines[end + 1 :]:
            vjp = parse("\n".join(lines[end + 1 :]))
        elif lines[end + 1 :]:
            header["no vjp"] = "the text was edited or its checksum is missing, so the VJP may not match"
        return _assemble(header, parse("\n".join(lines[middle + 1 : end])), vjp, {})
