"""The records that tell the kernels what to do. Python fills them in, and the kernels read them."""

import ctypes
import enum
from typing import Any

import numpy as np

from safeexec.quimb._llvm.language import Expression, Pointer

#: A bound that every offset and every number of an operation is below.
ALL = 2**62
MOST_MASKS = 8
MOST_BLOCK_BITS = 16
MOST_BUNDLED = 16
#: Scattering a state this many times gives the state back.
CYCLE = 4
#: Strings are applied to `2**TILE_BITS` packets at a time, whose sums stay in registers.
TILE_BITS = 2


class Kind(enum.IntEnum):
    """What is known of a table. A real or an imaginary one takes half the arithmetic."""

    GENERAL = 0
    REAL = 1
    #: Real on the diagonal and imaginary off it, as in a rotation about X.
    IMAGINARY = 2


def _record(*names: str, **arrays: int) -> np.dtype[Any]:
    return np.dtype(
        [*((name, np.int64) for name in names), *((n, np.int64, (k,)) for n, k in arrays.items())]
    )


#: Offsets are in bytes. When a loop's counter carries into bit `t`, `steps[t]` is xored into the packet's
#: offset and `row_steps[t]` into the offset of its row in the table. A piece has `count` groups of packets.
OPERATION = _record(
    *("flip_bits", "kind", "mask_count", "table", "sums", "count", "streak", "repeats", "first_gate"),
    *("stop_gate", "is_movable", "in_packet", "bundle_first", "bundle_stop", "pieces"),
    packet_flips=4,
    lane_flips=4,
    row_flips=4,
    masks=MOST_MASKS,
    steps=MOST_BLOCK_BITS + 1,
    row_steps=MOST_BLOCK_BITS + 1,
)
#: A gate of an operation, whose matrix of `side` rows starts at `entries`.
GATE = _record("first_term", "stop_term", "entries", "side", "is_movable")
#: A Pauli string of a gate. It is `Z**own_mask X**own_flip` in the gate's matrix. In the state it is `turns`
#: quarter turns times flip number `column`, with signs from the bits `sectors` of the sector, and `lanes`.
TERM = _record("own_flip", "own_mask", "turns", "column", "sectors", "lanes")
#: Strings of a Hamiltonian with one flip. Their table has one real vector for each sector.
STRINGS = _record(
    "packet_flip", "mask_count", "table", rows=1 << TILE_BITS, masks=MOST_MASKS, steps=MOST_BLOCK_BITS + 1
)
#: Consecutive `STRINGS` that flip the same lanes, and are all real or all imaginary.
FAMILY = _record("first", "stop", "lane_flip", "is_imaginary")


class Arguments(ctypes.Structure):
    """What every kernel is called with. It describes one pass."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in (
                # Addresses. `signs` has a vector of signs for each mask of the lanes, then their negatives.
                *("state", "costate", "scratch", "tables", "sums", "entries", "slopes", "signs"),
                *("operations", "gates", "terms", "strings", "families"),
                # The operations or families to apply, and the strings that those families hold.
                *("first", "stop", "string_count"),
                # A block consists of runs of `run_bytes`, at the offsets `runs` xor the block's own. That
                # is the block's number with its bits spread to the places of the bits of `outer`.
                *("runs", "run_bytes", "block_bytes", "outer"),
                # How many bytes of the next block to ask memory for, for each group of packets in this one.
                "read_ahead",
                *("chunks", "blocks_per_chunk", "sums_bytes", "scratch_bytes"),
                # The state or costate that is written is taken to be zero from this offset on.
                "filled",
                # Counters that threads share.
                *("next_chunk", "next_thread"),
            )
        ),
        ("weight", ctypes.c_double),
    ]


class Record:
    """Reads the fields of record number `index` of a table."""

    def __init__(self, layout: np.dtype[Any], table: Pointer, index: Expression | int = 0) -> None:
        self._fields: Any = layout.fields
        self._start = table + index * layout.itemsize

    def at(self, name: str) -> Pointer:
        return self._start + int(self._fields[name][1])

    def __getitem__(self, name: str) -> Expression:
        return self.at(name)[0]

    def pointer(self, name: str) -> Pointer:
        return self.at(name).pointer(0)
