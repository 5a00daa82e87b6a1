"""`dumps` and `loads`."""

import importlib.util
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

from safeexec._errors import LoadError, MissingModuleError, SafeExecError, VersionError
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.loading import blob_cache
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._system import envelope, framing

_FORMAT = envelope.Format(b"\x93SXD", version=1, name="safeexec.dumps() data")
# The Python version and its bytecode's magic number, which is zero if there is no bytecode inside.
_PYTHON = struct.Struct("<BB2s")
_BYTECODE, _NO_BYTECODE = importlib.util.MAGIC_NUMBER[:2], bytes(2)


def dumps(obj: object) -> bytes:
    """Serialise `obj`, with any jits inside it, for `loads` on the same Python minor version.

    Raises:
        SafeExecError: Some part cannot be serialised. The message gives the path to it.
    """
    return dumps_with(obj, {})


def dumps_with(obj: object, reducers: Mapping[tuple[str, str], Callable[[], Callable[[Any], Any]]]) -> bytes:
    """`reducers` are as the pickler's `extra_reducers`."""
    serializer = Serializer(Purpose.STORAGE)
    try:
        pickler, stream = serializer.pickle(obj, extra_reducers=reducers)
    except Exception as error:
        raise object_parts.send_error([("obj", obj)], error) from error
    bytecode = _BYTECODE if pickler.has_code or serializer.has_code else _NO_BYTECODE
    frames = [stream, *blobs.to_frames(blobs.closure(pickler.blobs.values()))]
    return _FORMAT.seal([_PYTHON.pack(*sys.version_info[:2], bytecode), *framing.pack(frames)])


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
    stream, *frames = framing.unpack(body[_PYTHON.size :])
    try:
        return blob_cache.shared().load(stream, frames)
    except SafeExecError:
        raise
    except Exception as error:
        raise (MissingModuleError if isinstance(error, ModuleNotFoundError) else LoadError)(
            f"The data is intact but cannot be loaded here: {type(error).__name__}: {error}. "
            "Install the libraries that it was made with."
        ) from error
