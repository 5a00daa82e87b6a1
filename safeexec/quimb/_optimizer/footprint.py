"""Refuses a traced loss that cannot fit in memory, before any of it is computed."""

from collections.abc import Sequence

from safeexec._errors import InputError
from safeexec.quimb._autodiff import Node, Plan, make_plan, partition
from safeexec.quimb._autodiff.graph import ancestors
from safeexec.quimb._memory_limit import in_units


def too_large(size: int, reason: str) -> InputError:
    return InputError(
        f"A step needs {in_units(size)} of memory, {reason}. Use smaller bonds, contract approximately with "
        "max_bond=, or search harder for a contraction order with optimize=."
    )


def plan_within(memory: int, inputs: Sequence[Node], outputs: Sequence[Node]) -> Plan:
    """The size is checked before planning too, since the tables for huge arrays are themselves large."""
    nodes = ancestors(outputs)
    is_roomy = max(node.size for node in nodes) * len(nodes) < memory
    if is_roomy or (size := partition.peak_bytes(nodes)) <= memory:
        plan = make_plan(inputs, outputs)
        if (size := plan.bytes) <= memory:
            return plan
    raise too_large(size, f"and the limit here is {in_units(memory)}")
