"""An object that was pickled once, and that each task loads for itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from safeexec._serialize.loading import context
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention


@dataclasses.dataclass(eq=False, repr=False)
class Prepickled:
    """All that a stream which holds this object takes over from the object's own."""

    stream: Blob
    needs: tuple[Blob, ...]  # the arrays and wrappers that the stream names
    wrappers: dict[bytes, str]
    classes: tuple[type, ...]
    originals: Mapping[bytes, Any]
    mentions: dict[Mention, bool]
    live: dict[bytes, Any]
    salt: bytes  # keeps its functions' globals, as they were then, apart from those of the task

    def reduction(self) -> tuple[Any, ...]:
        return load, (self.stream.key, self.salt, self.classes)


def load(key: bytes, salt: bytes, _classes: tuple[type, ...]) -> Any:
    """The classes come first and as they are now, since a process has only one copy of each."""
    outer = context.current()
    return dataclasses.replace(outer, salt=salt).run(outer.sources[key].data)
