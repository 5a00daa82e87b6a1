"""Which gates move together, and one pass over them.

A *group* is a few gates that are optimised at once. A *segment* is a run of groups that one task updates in
turn. A *round* is a set of segments that share no part of the loss, and so can run side by side.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from safeexec._serialize.reducers.jits import Resident
from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.ansatz import Ansatz, listed
from safeexec.quimb._energy.evaluation import CircuitLoss
from safeexec.quimb._memory_limit import out_of_memory, require_memory
from safeexec.quimb._parallel import map_pure
from safeexec.quimb._sweep.group_loss import GroupLoss

Group = tuple[int, ...]
Segment = Sequence[Group]

# It does not depend on the executor, so neither does the result.
_SEGMENT_GROUPS = 48
# 256 MiB of partial contractions are kept between the groups of a segment.
_KEPT_ENTRIES = 2**24
# 64 MiB. A larger environment takes longer to contract than its gates take to converge apart.
_GROUP_ENTRIES = 2**22
# A gate on more than six qubits has an environment of gigabytes, so only the global steps move it.
_MOST_GATE_ENTRIES = 4**6
_UPDATE = "A local update of sweep"


def choose_gates(ansatz: Ansatz, tags: Any, groups: Any) -> list[list[int]]:
    """Gate numbers, by requested group. Without `groups` there is one list, for `cut` to divide."""
    free = set(ansatz.tensors) if tags is None else set().union(*ansatz.tagged(tags, "tags"))
    chosen = [free]
    if groups is not None:
        chosen = [set().union(*ansatz.tagged(one, "groups")) & free for one in listed(groups, "groups")]

    # Qubit by qubit, so that consecutive gates share most of their light cones.
    gates, qubit_at = ansatz.gates, {site: qubit for qubit, site in enumerate(ansatz.sites)}
    return [
        sorted(one, key=lambda n: (min(qubit_at.get(s, 0) for s in gates[n].qubits), n)) for one in chosen
    ]


def cut(loss: CircuitLoss, gates: Sequence[int], most: int | None) -> Iterator[Group]:
    """Runs of at most `most` gates whose environments fit, without the gates that no part holds."""

    def sizes(group: Group) -> list[int]:
        return [
            loss.parts[n].environment_entries(held, loss.gates) for n, held in loss.holding(group).items()
        ]

    group: Group = ()
    for gate in gates:
        if not loss.holding([gate]) or loss.gates.families[gate].size > _MOST_GATE_ENTRIES:
            continue
        if group and (len(group) == most or sum(sizes((*group, gate))) > _GROUP_ENTRIES):
            yield group
            group = ()
        group += (gate,)
    if group:
        yield group


def require_room(loss: CircuitLoss, groups: Sequence[Group]) -> None:
    """Refuse the groups if the largest of their updates does not fit in memory."""
    held = (pair for group in groups for pair in loss.holding(group).items())
    require_memory(max((loss.parts[n].update_bytes(own, loss.gates) for n, own in held), default=0), _UPDATE)


class Update(NamedTuple):
    """A group's new angles, and `GroupLoss.objective` on either side of the move."""

    group: Group
    angles: list[Array]
    before: float
    after: float


def into_segments(groups: Sequence[Group]) -> list[Segment]:
    return [groups[at : at + _SEGMENT_GROUPS] for at in range(0, len(groups), _SEGMENT_GROUPS)]


def into_rounds(loss: CircuitLoss, segments: Sequence[Segment]) -> list[list[Segment]]:
    """Put each segment in the first round where it shares no part with another."""
    rounds: dict[int, list[Segment]] = defaultdict(list)
    busy: dict[int, set[int]] = defaultdict(set)
    for segment in segments:
        parts = loss.holding(gate for group in segment for gate in group)
        taken = {number for part in parts for number in busy[part]}
        free = min(set(range(len(taken) + 1)) - taken)
        rounds[free].append(segment)
        for part in parts:
            busy[part].add(free)
    return list(rounds.values())


def update_round(
    loss: Resident[CircuitLoss], executor: Any, segments: Sequence[Segment], angles: Array
) -> Iterator[Update]:
    """The updates of segments that share no part, made on the executor if there is one."""
    entries, _ = loss.value.gates.linearise(angles)
    if executor is None:
        return itertools.chain(*(_update_segment(loss.value, one, angles, entries) for one in segments))
    tasks = [(loss, segment, angles, entries) for segment in segments]
    return itertools.chain(*map_pure(executor, _update_on_worker, tasks))


@one_blas_thread()
def _update_on_worker(
    loss: Resident[CircuitLoss], segment: Segment, angles: Array, entries: Array
) -> list[Update]:
    return list(_update_segment(loss.value, segment, angles, entries))


def _update_segment(loss: CircuitLoss, segment: Segment, angles: Array, entries: Array) -> Iterator[Update]:
    """Optimise each group against the latest values of all other gates. Changes no argument."""
    gates = loss.gates
    angles, entries = angles.copy(), entries.copy()
    visits = Counter(number for group in segment for number in loss.holding(group))
    caches: dict[int, Any] = {}
    for group in segment:
        holders = loss.holding(group)
        sums: dict[tuple[int, ...], Array] = {}
        for number, held in holders.items():
            part, positions = loss.parts[number], tuple(map(group.index, held))
            cache = caches.pop(number, None) or part.environments(entries, gates, loss.code)
            try:
                sums[positions] = sums.get(positions, 0) + cache.around(held)
            except MemoryError:
                raise out_of_memory(part.update_bytes(held, gates), _UPDATE) from None
            visits[number] -= 1
            if visits[number] and (len(caches) + 1) * cache.size <= max(_KEPT_ENTRIES, cache.size):
                caches[number] = cache

        local = GroupLoss([gates.families[gate] for gate in group], sums, is_fit=loss.is_fit)
        old = [entries[gates.slots[gate]] for gate in group]
        before = local.objective(old)
        best, new = local.solve([angles[gates.angles[gate]].copy() for gate in group], old)
        for gate, own, vector in zip(group, best, new, strict=True):
            angles[gates.angles[gate]], entries[gates.slots[gate]] = own, vector
        for number in holders.keys() & caches.keys():
            for gate in holders[number]:
                caches[number].forget(gate)
        yield Update(group, best, before, local.objective(new))
