"""Fusing gates that flip the same bits into one operation, across the gates that they commute with."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from safeexec.quimb._statevector.cliffords import Gate, PauliGate
from safeexec.quimb._statevector.kernels.instructions import MOST_MASKS
from safeexec.quimb._statevector.subspace import Subspace, set_bits

# These bound how far a gate is moved, and so keep the planning linear in the number of gates.
_STRETCH_GATES = 2048
_LEVELS_SEARCHED = 32
_CANDIDATES = 8


def multiplications(flip_bits: int, *, is_rotation: bool) -> int:
    """What an operation adds to a gradient, in real multiplications for each amplitude."""
    return 14 if flip_bits == 1 and is_rotation else (14, 30, 62)[flip_bits]


class Operation:
    """Gates that the kernels apply as one.

    Each generating string of a stretch has a number. `strings` has the bits of this operation's own, and
    `blockers` those of the earlier ones that do not commute with it.
    """

    __slots__ = ("blockers", "flips", "gates", "kinds", "masks", "strings")

    def __init__(self, flips: Sequence[int]) -> None:
        self.gates: list[PauliGate] = []
        self.flips, self.masks = Subspace(flips), Subspace()
        self.kinds, self.strings, self.blockers = -1, 0, 0

    def add(self, gate: PauliGate, strings: int, blockers: int) -> None:
        self.gates.append(gate)
        self.kinds &= gate.kinds
        self.strings |= strings
        self.blockers |= blockers
        for mask in gate.masks:
            self.masks.add(mask)

    @property
    def multiplications(self) -> int:
        return multiplications(len(self.flips.basis), is_rotation=self.kinds != 0)


class _Level:
    """Operations that commute with each other, by their flips."""

    __slots__ = ("operations", "strings")

    def __init__(self) -> None:
        self.operations: dict[tuple[int, ...], list[Operation]] = {}
        self.strings = 0


def most_masks(width: int) -> int:
    """A table is made for each gate, so it must be much smaller than the state."""
    return min(max(width - 6, 2), MOST_MASKS)


def fused(gates: Iterable[PauliGate | Gate], width: int) -> Iterator[list[Operation] | Gate]:
    """Stretches of operations, and between them the gates that are too wide for the kernels."""
    stretch = _Stretch(width)
    for gate in gates:
        if isinstance(gate, PauliGate):
            stretch.add(gate)
        if isinstance(gate, Gate) or stretch.size == _STRETCH_GATES:
            yield stretch.operations()
            stretch = _Stretch(width)
        if isinstance(gate, Gate):
            yield gate
    yield stretch.operations()


class _Stretch:
    """Each gate goes to the level after the last one that it does not commute with, or joins an operation."""

    def __init__(self, width: int) -> None:
        self.size = self._string_count = 0
        self._levels: list[_Level] = []
        self._owners: list[Operation] = []
        self._most_masks = most_masks(width)
        # For each bit of the index, the strings that have it in their flip, and in their mask.
        self._flipping: dict[int, int] = defaultdict(int)
        self._masking: dict[int, int] = defaultdict(int)

    def operations(self) -> list[Operation]:
        return [one for level in self._levels for alike in level.operations.values() for one in alike]

    def add(self, gate: PauliGate) -> None:
        strings, blockers = self._register(gate)
        key, levels = tuple(sorted(gate.flips)), self._levels
        free, candidates = len(levels), []
        while free > max(len(levels) - _LEVELS_SEARCHED, 0):
            level = levels[free - 1]
            if blocking := level.strings & blockers:
                owner = self._owners[blocking.bit_length() - 1]
                if not blocking & ~owner.strings and self._is_worth_joining(owner, gate):
                    candidates.append((level, owner))
                break
            candidates += [(level, one) for one in level.operations.get(key, ())[-_CANDIDATES:]]
            free -= 1
        found, least = None, MOST_MASKS + 1
        for level, one in candidates[-_CANDIDATES:]:
            growth = one.masks.growth(gate.masks)
            # A table with more flips has more columns, and should still fit in the nearest cache.
            most = min(self._most_masks + len(one.flips.basis), MOST_MASKS - 2 * len(one.flips.basis))
            if growth <= least and (not growth or len(one.masks.basis) + growth <= most):
                found, least = (level, one), growth
        if found is None:
            if free == len(levels):
                levels.append(_Level())
            found = levels[free], Operation(key)
            levels[free].operations.setdefault(key, []).append(found[1])
        level, operation = found
        operation.add(gate, strings, blockers)
        level.strings |= strings
        self._owners += [operation] * len(gate.gate.form.generators)
        self.size += 1

    @staticmethod
    def _is_worth_joining(operation: Operation, gate: PauliGate) -> bool:
        """A diagonal gate would double a rotation's work, and is cheaper among other diagonal gates."""
        if gate.flips:
            return all(flip in operation.flips for flip in gate.flips)
        return len(operation.flips.basis) > 1 or not operation.kinds or bool(operation.kinds & gate.kinds)

    def _register(self, gate: PauliGate) -> tuple[int, int]:
        """Number the gate's strings. Returns their bits, and those of all that anticommute with one."""
        strings = blockers = 0
        flipping, masking = self._flipping, self._masking
        for number in gate.gate.form.generators:
            flip, mask, _ = gate.paulis[number]
            own, anticommuting = 1 << self._string_count, 0
            self._string_count += 1
            for bit in set_bits(flip):
                anticommuting ^= masking[bit]
                flipping[bit] |= own
            for bit in set_bits(mask):
                anticommuting ^= flipping[bit]
                masking[bit] |= own
            strings |= own
            blockers |= anticommuting
        return strings, blockers & ~strings
