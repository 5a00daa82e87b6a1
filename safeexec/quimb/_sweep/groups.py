"""Choosing which gates move, and which of them move together."""

import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._sweep.ansatz import Ansatz
from safeexec.quimb._sweep.environments import peak_entries
from safeexec.quimb._sweep.networks import require_memory
from safeexec.quimb._sweep.problem import Problem
from safeexec.quimb._sweep.segments import Group

# 64 MiB. A larger environment takes longer to contract than its gates take to converge apart.
_GROUP_ENTRIES = 2**22


def choose_gates(ansatz: Ansatz, tags: Any, groups: Any) -> list[list[int]]:
    """Gate numbers, by requested group. Without `groups` there is one list, for `cut` to divide."""
    tagged = defaultdict(set)
    for number, tensor in ansatz.tensors.items():
        for tag in tensor.tags:
            tagged[tag].add(number)

    def having(wanted: Any, option: str) -> set[int]:
        found: set[int] = set()
        for tag in _listed(wanted, option):
            name = ansatz.circuit.gate_tag(tag) if isinstance(tag, numbers.Integral) else tag
            if not isinstance(name, str):
                raise InputTypeError(f"{option} takes tags and gate numbers, not {tag!r}.")
            if name not in tagged:
                raise InputError(
                    f"No free parameter has the tag {name!r}, named in {option}. "
                    "Check its spelling, and that its gates were applied with parametrize=True."
                )
            found |= tagged[name]
        return found

    free = set(ansatz.tensors) if tags is None else having(tags, "tags")
    chosen = [free] if groups is None else [having(one, "groups") & free for one in _listed(groups, "groups")]
    if not any(chosen):
        advice = "Widen tags or groups." if ansatz.tensors else "Apply some gates with parametrize=True."
        raise InputError(f"The circuit has no free parameter to optimise. {advice}")

    # Qubit by qubit, so that consecutive gates share most of their light cones.
    gates, qubit_at = ansatz.gates, {site: qubit for qubit, site in enumerate(ansatz.sites)}
    return [
        sorted(one, key=lambda n: (min(qubit_at.get(s, 0) for s in gates[n].qubits), n)) for one in chosen
    ]


def _listed(value: Any, option: str) -> Iterable[Any]:
    if isinstance(value, str | numbers.Integral):
        return [value]
    if not isinstance(value, Iterable):
        raise InputTypeError(f"{option} must be a tag or a list of tags, not {value!r}.")
    return value


def cut(problem: Problem, gates: Sequence[int], most: int | None) -> Iterator[Group]:
    """Runs of at most `most` gates whose environments fit, without the gates that no network holds."""

    def peaks(group: Group) -> list[int]:
        cones = problem.cones(group).items()
        return [peak_entries(problem.stacks[stack], row, held) for (stack, row), held in cones]

    group: Group = ()
    for gate in gates:
        if not problem.cones([gate]):
            continue
        require_memory(max(peaks((gate,))), "The environment of a single gate")
        if group and (len(group) == most or sum(peaks((*group, gate))) > _GROUP_ENTRIES):
            yield group
            group = ()
        group += (gate,)
    if group:
        yield group
