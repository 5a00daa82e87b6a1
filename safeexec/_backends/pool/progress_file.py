"""Two numbers that a worker and its driver share without a message."""

import os
import struct

_NUMBER = struct.Struct("<q")


class ProgressFile:
    """Holds the last request that the worker began, and the first that it must not begin.

    Each side writes its own number before it reads the other's, so at least one sees that they have crossed.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def _read(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.descriptor, _NUMBER.size, offset), "little")

    def begin(self, number: int) -> bool:
        """On the worker. False if it must end instead."""
        os.pwrite(self.descriptor, _NUMBER.pack(number), 0)
        return not 0 < self._read(_NUMBER.size) <= number

    def begun(self) -> int:
        return self._read(0)

    def bar_from(self, number: int) -> None:
        os.pwrite(self.descriptor, _NUMBER.pack(number), _NUMBER.size)
