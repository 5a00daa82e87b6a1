"""Calling the kernels, through the loop with which the engine runs its own."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from safeexec.quimb._statevector.kernels.instructions import Arguments
from safeexec.quimb._statevector.memory_layout import Blocks

# Going through less than this takes less time than waking a thread for it.
_BYTES_FOR_A_THREAD = 4 << 20


class Kernels(NamedTuple):
    """The kernels' addresses, by the functions that write them, and the engine's loop that calls them."""

    addresses: dict[Callable[..., None], int]
    interpret: Callable[[int], None]


class Instruction(ctypes.Structure):
    """A call of a kernel, as the engine's `interpreter` reads it."""

    _fields_ = (("words", ctypes.c_int64), ("kernel", ctypes.c_int64), ("arguments", Arguments))


class Script:
    """Instructions in a row."""

    def __init__(self, instructions: Any) -> None:
        self.instructions = instructions
        count = ctypes.sizeof(instructions) // ctypes.sizeof(Instruction)
        self._header = (ctypes.c_int64 * 4)(ctypes.addressof(instructions), count)
        self.address = ctypes.addressof(self._header)
        # The interpreter reports its progress in a word, which nothing here watches.
        self._header[2] = self.address + 3 * 8


class Call(Script):
    """The instruction of one pass, whose kernel and some of whose arguments are set before each use."""

    def __init__(self, blocks: Blocks | None = None, sweeps: int = 1, groups: int = 1, **fields: int) -> None:
        """It goes `sweeps` times through each block, and so meets `groups` groups of packets there."""
        self.most_threads = 1
        if blocks:
            fields |= blocks.arguments | {"runs": blocks.runs.ctypes.data}
            if blocks.chunks > 1:
                fields["read_ahead"] = -(-fields["block_bytes"] // groups)
            work = (sweeps + 2) * blocks.chunks * fields["blocks_per_chunk"] * fields["block_bytes"]
            self.most_threads = min(max(work // _BYTES_FOR_A_THREAD, 1), blocks.chunks)
        super().__init__(Instruction(ctypes.sizeof(Instruction) // 8, 0, Arguments(**fields)))
        self.arguments = self.instructions.arguments
