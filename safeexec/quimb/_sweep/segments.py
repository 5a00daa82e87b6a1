"""Runs of groups that one task updates in turn, and which of those runs may move at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safeexec.quimb._sweep.arrays import Array
from safeexec.quimb._sweep.environments import Environments
from safeexec.quimb._sweep.local import LocalProblem
from safeexec.quimb._sweep.problem import Cone, Problem

Group = tuple[int, ...]
Segment = Sequence[Group]

# The same with any executor or none, so that the result is too.
_SEGMENT_GROUPS = 48
# 256 MiB of partial contractions are kept between the groups of a segment.
_KEPT_ENTRIES = 2**24


class Update(NamedTuple):
    """A group's new angles, and `LocalProblem.objective` on either side of the move."""

    group: Group
    angles: list[Array]
    before: float
    after: float


def into_segments(groups: Sequence[Group]) -> list[Segment]:
    return [groups[at : at + _SEGMENT_GROUPS] for at in range(0, len(groups), _SEGMENT_GROUPS)]


def into_rounds(problem: Problem, segments: Sequence[Segment]) -> list[list[Segment]]:
    """Put each segment in the first round where it shares no network with another."""
    rounds: dict[int, list[Segment]] = defaultdict(list)
    busy: dict[Cone, set[int]] = defaultdict(set)
    for segment in segments:
        cones = problem.cones(gate for group in segment for gate in group)
        taken = {number for cone in cones for number in busy[cone]}
        free = min(set(range(len(taken) + 1)) - taken)
        rounds[free].append(segment)
        for cone in cones:
            busy[cone].add(free)
    return list(rounds.values())


def update_segment(problem: Problem, segment: Segment, angles: Array, entries: Array) -> Iterator[Update]:
    """Optimise each group against the latest values of all other gates. Changes no argument."""
    gates = problem.gates
    angles, entries = angles.copy(), entries.copy()
    visits = Counter(cone for group in segment for cone in problem.cones(group))
    caches: dict[Cone, Environments] = {}
    for group in segment:
        cones = problem.cones(group)
        sums: dict[tuple[int, ...], Array] = {}
        for (stack, row), held in cones.items():
            cache = caches.pop((stack, row), None) or Environments(problem.stacks[stack], row, entries)
            positions = tuple(map(group.index, held))
            sums[positions] = sums.get(positions, 0) + cache.around(held)
            visits[stack, row] -= 1
            if visits[stack, row] and len(caches) * cache.size <= _KEPT_ENTRIES:
                caches[stack, row] = cache

        local = LocalProblem([gates.families[gate] for gate in group], sums, is_fit=problem.is_fit)
        old = [entries[gates.slots[gate]] for gate in group]
        before = local.objective(old)
        best, new = local.solve([angles[gates.angles[gate]].copy() for gate in group], old)
        for gate, own, vector in zip(group, best, new, strict=True):
            angles[gates.angles[gate]], entries[gates.slots[gate]] = own, vector
        for cone in cones.keys() & caches.keys():
            for gate in cones[cone]:
                caches[cone].forget(gate)
        yield Update(group, best, before, local.objective(new))
