"""Dealing a Hamiltonian's Pauli strings to passes over the state, as the records that the kernel reads."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector.kernels.instructions import (
    MOST_MASKS,
    STRINGS,
    TILE_BITS,
)
from safeexec.quimb._statevector.memory_layout import (
    PASSES_TRIED,
    Blocks,
    Layout,
    Numbering,
    OpenPass,
    aligned,
)
from safeexec.quimb._statevector.subspace import Subspace, as_number, padded, parities

# The tables of one pass must stay in the cache beside its blocks.
_MOST_STRING_GROUPS = 128
# Only so many of the latest groups are tried, which keeps the planning linear.
_GROUPS_TRIED = 32

#: A flip, a mask, whether the coefficient is to be multiplied by i, and the coefficient.
WeightedString = tuple[int, int, int, float]


class StringPass(NamedTuple):
    blocks: Blocks
    strings: Array
    families: Array
    tables: Array


class _Group(NamedTuple):
    """Strings with one flip. `masks` spans the parts of their masks that lie above the lanes."""

    lane_flip: int
    is_imaginary: int
    flip: int
    masks: Subspace
    strings: list[tuple[int, float]]


def string_passes(
    layout: Layout, numbering: Numbering, strings: Iterable[WeightedString]
) -> list[StringPass]:
    """A string is left out if it leads to where no gate does, since it then adds nothing."""
    kept = [string for string in strings if string[0] in numbering.flips]
    masks = numbering.masks(np.array([string[1] for string in kept], np.int64)).tolist()
    by_flip: dict[tuple[int, int], list[_Group]] = defaultdict(list)
    for (flip, _, is_imaginary, value), mask in zip(kept, masks, strict=True):
        alike, upper = by_flip[flip, is_imaginary], mask & -layout.lanes
        most = MOST_MASKS - 2 * bool(flip)
        group = next((one for one in alike[-_GROUPS_TRIED:] if upper in one.masks), None)
        if group is None:
            if not alike or len(alike[-1].masks.basis) == most:
                flip = numbering.flips.coordinates(flip)
                alike.append(_Group(flip % layout.lanes, is_imaginary, flip, Subspace(), []))
            group = alike[-1]
            group.masks.add(upper)
        group.strings.append((mask, value))

    bins: list[OpenPass] = []
    for group in sorted((one for alike in by_flip.values() for one in alike), key=lambda one: one.flip):
        flips = [group.flip >> layout.lane_bits]
        chosen = next((one for one in bins[-PASSES_TRIED:] if one.takes(flips, 1, _MOST_STRING_GROUPS)), None)
        if chosen is None:
            bins.append(chosen := OpenPass(layout))
        chosen.add(group, flips, 1)
    return [_string_pass(layout, held) for held in bins]


def _string_pass(layout: Layout, held: OpenPass) -> StringPass:
    groups: list[_Group] = sorted(held.members, key=lambda group: group[:2])
    blocks, records = Blocks(layout, held.flips, layout.bits), np.zeros(len(groups), STRINGS)
    row_bytes = layout.packet_bytes // 2
    records["packet_flip"] = layout.offsets(np.array([group.flip for group in groups]))
    records["mask_count"] = counts = np.array([len(group.masks.basis) for group in groups])
    records["masks"] = masks = padded([group.masks.basis for group in groups], MOST_MASKS)
    # A row is found by xor, which adds to a table's start only if that is a multiple of the table's size.
    by_size, starts = np.argsort(-counts, kind="stable"), np.empty_like(counts)
    starts[by_size] = np.cumsum(1 << counts[by_size]) - (1 << counts[by_size])
    records["table"] = starts * row_bytes
    steps = as_number(parities(blocks.directions, masks)) * row_bytes
    records["rows"][:, 1:3], records["rows"][:, 3] = steps[:, :TILE_BITS], steps[:, 0] ^ steps[:, 1]
    records["steps"][:, : layout.block_bits - TILE_BITS] = np.bitwise_xor.accumulate(
        steps[:, TILE_BITS:], axis=1
    )

    # The lanes are flipped after the sum, so each lane takes the sign of the one that it will end in.
    rows, lanes, values = zip(
        *(
            (start + group.masks.coordinates(mask & -layout.lanes), mask % layout.lanes,
             -value if (mask & group.lane_flip).bit_count() & 1 else value)
            for group, start in zip(groups, starts.tolist(), strict=True)
            for mask, value in group.strings
        ),
        strict=True,
    )  # fmt: skip
    weights = np.zeros((int((1 << counts).sum()), layout.lanes))
    np.add.at(weights, list(rows), np.array(values)[:, None] * layout.lane_signs()[list(lanes)])
    for bit in range(counts.max()):
        # One step of the Walsh-Hadamard transform, for all tables that have this bit.
        low, high = (
            weights[: (1 << counts[counts > bit]).sum()].reshape(-1, 2, layout.lanes << bit).swapaxes(0, 1)
        )
        low[:], high[:] = low + high, low - high
    tables = aligned(weights.size, layout.real)
    tables[:] = weights.ravel()

    families: list[list[int]] = []
    for number, group in enumerate(groups):
        if not number or groups[number - 1][:2] != group[:2]:
            families.append([number, number, *group[:2]])
        families[-1][1] += 1
    return StringPass(blocks, records, np.array(families, np.int64), tables)
