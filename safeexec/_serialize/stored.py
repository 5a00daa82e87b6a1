"""`dumps` and `loads`."""

import importlib.util
import struct
import sys
from typing import Any

from safeexec import _envelope, _frames
from safeexec._errors import LoadError, SafeExecError, VersionError
from safeexec._serialize import anatomy, blobs, store
from safeexec._serialize.freezer import Freezer
from safeexec._serialize.pickler import Purpose

_FORMAT = _envelope.Format(b"\x93SXD", version=1, name="safeexec.dumps() data")
# The Python version and its bytecode's magic number, which is zero if there is no bytecode inside.
_PYTHON = struct.Struct("<BB2s")
_BYTECODE, _NO_BYTECODE = importlib.util.MAGIC_NUMBER[:2], bytes(2)


def dumps(obj: object) -> bytes:
    """Serialise `obj`, with any jits inside it, for `loads` on the same Python minor version.

    Raises:
        SafeExecError: Some part cannot be serialised. The message gives the path to it.
    """
    freezer = Freezer(Purpose.STORAGE)
    try:
        pickler, stream = freezer.pickle(obj)
    except Exception as error:
        raise anatomy.send_error([("obj", obj)], error) from error
    bytecode = _BYTECODE if pickler.has_code or freezer.has_code else _NO_BYTECODE
    frames = [stream, *blobs.to_frames(blobs.closure(pickler.blobs.values()))]
    return _FORMAT.seal([_PYTHON.pack(*sys.version_info[:2], bytecode), *_frames.pack(frames)])


def loads(data: bytes | bytearray | memoryview) -> Any:
    """Rebuild what `dumps` serialised. Like pickle, this runs code: use it on trusted data only.

    Raises:
        SafeExecError: The data is damaged, too new, or needs another Python version or a missing module.
    """
    body = _FORMAT.open(data)
    major, minor, bytecode = _PYTHON.unpack_from(body)
    if bytecode not in (_BYTECODE, _NO_BYTECODE):
        raise VersionError(
            f"This data holds bytecode from Python {major}.{minor}, which Python "
            f"{sys.version_info.major}.{sys.version_info.minor} cannot run. Load it with Python "
            f"{major}.{minor}, and use safeexec.freeze() for a form that every version reads."
        )
    stream, *frames = _frames.unpack(body[_PYTHON.size :])
    try:
        return store.shared().load(stream, frames)
    except SafeExecError:
        raise
    except Exception as error:
        raise LoadError(
            f"The data is intact but cannot be loaded here: {type(error).__name__}: {error}. "
            "Install the libraries that it was made with."
        ) from error
