"""The header of stored data: what it is, its format version, its length and a checksum."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from safeexec._errors import FormatError, InputTypeError
from safeexec._system import framing

_HEADER = struct.Struct("<4sHQ")
_CHECKSUM_BYTES = 8


def _checksum(chunks: Sequence[framing.Chunk]) -> bytes:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()[:_CHECKSUM_BYTES]


class Format(NamedTuple):
    magic: bytes
    version: int
    name: str

    def seal(self, body: Sequence[framing.Chunk]) -> bytes:
        header = _HEADER.pack(self.magic, self.version, framing.size(body))
        return b"".join([header, _checksum([header, *body]), *body])

    def open(self, data: bytes | bytearray | memoryview) -> memoryview:
        """The body, once it is known to be whole and readable."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InputTypeError(f"Expected the bytes of {self.name}, not a {type(data).__name__}.")
        view = memoryview(data if isinstance(data, bytes) else bytes(data))
        start = _HEADER.size + _CHECKSUM_BYTES
        if not self.magic.startswith(view[: len(self.magic)]):
            raise FormatError(f"This is not {self.name}, or its header is corrupt. Check where it came from.")
        if len(view) < start:
            raise FormatError(f"This {self.name} is truncated to {len(view)} bytes. Write it again.")
        _, version, length = _HEADER.unpack_from(view)
        if version > self.version:
            raise FormatError(
                f"This {self.name} has format version {version}, newer than the {self.version} that this "
                "release reads, or its header is corrupt. Upgrade safeexec."
            )
        body = view[start:]
        if len(body) < length:
            raise FormatError(
                f"This {self.name} is truncated or corrupt: it has {len(body)} of {length} bytes. "
                "Write it again."
            )
        if _checksum([view[: _HEADER.size], body]) != view[_HEADER.size : start]:
            raise FormatError(f"This {self.name} is corrupt: its checksum does not match. Write it again.")
        return body
