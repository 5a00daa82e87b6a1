"""Choosing which gates move, and which of them move together."""

from collections.abc import Iterator, Sequence
from typing import Any

from safeexec.quimb._circuit.ansatz import Ansatz, listed
from safeexec.quimb._energy.evaluation import CircuitLoss
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, require_memory
from safeexec.quimb._sweep.segments import Group

# 64 MiB. A larger environment takes longer to contract than its gates take to converge apart.
_GROUP_ENTRIES = 2**22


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
        if not loss.holding([gate]):
            continue
        require_memory(BYTES_PER_ENTRY * max(sizes((gate,))), "The environment of a single gate")
        if group and (len(group) == most or sum(sizes((*group, gate))) > _GROUP_ENTRIES):
            yield group
            group = ()
        group += (gate,)
    if group:
        yield group
