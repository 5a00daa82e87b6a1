"""The driver's registered reducers, which workers use on results."""

import contextlib
import functools
import pickle
from collections.abc import Callable

from safeexec._errors import SendError
from safeexec._serialize import stored
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.reducers import objects
from safeexec._system.framing import Chunk


def blob() -> Blob | None:
    return _pack(objects.registered.version) if objects.registered else None


@functools.lru_cache(1)
def _pack(_version: int) -> Blob:
    packed = {}
    for cls, reducer in list(objects.registered.items()):
        with contextlib.suppress(SendError):  # It still serves on the way out.
            packed[cls.__module__, cls.__qualname__] = stored.dumps(reducer)
    data = pickle.dumps(packed)
    return Blob(blobs.digest(data), data)


def unpack(data: Chunk) -> dict[tuple[str, str], Callable[[], objects.Reducer]]:
    """By the name of each class, a function that loads its reducer, which may need modules of its own."""
    return {
        name: functools.cache(functools.partial(stored.loads, r)) for name, r in pickle.loads(data).items()
    }
