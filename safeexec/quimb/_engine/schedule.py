"""Groups a graph's operations into steps: tapes of tiny contractions, and batches of like operations."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
from jax.extend import core

from safeexec.quimb._engine import tape
from safeexec.quimb._engine.nodes import Node, Value, ancestors

#: A tape's two loops take about as long to compile as this many contractions.
_FEWEST_TAPED = 12
#: Stacking arrays larger than this costs more in cache misses than it saves.
_LARGEST_BATCHED = 1 << 12
_FREE_IN_XLA = frozenset({"conj", "convert_element_type", "reshape", "squeeze", "transpose"})


@dataclass(eq=False)
class Step:
    """Nodes that run as one: on a tape, or else under one `vmap`.

    In a batch, the values in one operand position are all leaves of one kind, or all from one earlier output.
    """

    nodes: list[Node] = field(default_factory=list)
    taped: bool = False
    differentiated: bool = True


def schedule(terms: Sequence[Value]) -> list[Step]:
    """Return the steps that compute `terms`, in an order in which they can run."""
    nodes = ancestors(terms)
    stages = _assign_stages(nodes)
    tapes = _choose_tapes(nodes, stages, terms)
    on_gradient_path = _gradient_path(nodes, terms)
    steps: dict[Hashable, Step] = {}
    step_of: dict[Node, Step] = {}

    def origin(value: Value) -> Hashable:
        if value.node is None:
            return value if value.inlined else (value.varies, value.shape, value.dtype)
        return step_of[value.node], value.position, value.shape

    for node in sorted(nodes, key=stages.__getitem__):
        # Rows that get no gradient stay out of batches that do: there, zero times infinity would be NaN.
        wanted = tuple(value in on_gradient_path for value in node.outputs)
        key: Hashable = node
        if node in tapes:
            key = tapes[node]
        elif _can_batch(node):
            key = (stages[node], wanted, node.signature, *map(origin, node.inputs))
        if key not in steps:
            steps[key] = Step(taped=node in tapes, differentiated=node in tapes or any(wanted))
        step_of[node] = steps[key]
        steps[key].nodes.append(node)
    return _undo_idle_batches(list(steps.values()))


def _assign_stages(nodes: Sequence[Node]) -> dict[Node, tuple[bool, int]]:
    """Alternate between what XLA runs (even stages) and what a tape could (odd), constants first."""
    stages: dict[Node, tuple[bool, int]] = {}
    for node in nodes:
        varies = node.outputs[0].varies
        earlier = [stages[value.node][1] for value in node.inputs if value.node and value.varies == varies]
        latest = max(earlier, default=0)
        # Only a contraction starts a tape, so the arithmetic that builds a gate stays in whole batches.
        taped = (node.name == "dot_general" or latest % 2 == 1) and tape.fits(node)
        stages[node] = varies, latest + (latest % 2 != taped)
    return stages


def _choose_tapes(
    nodes: Sequence[Node], stages: dict[Node, tuple[bool, int]], terms: Sequence[Value]
) -> dict[Node, Hashable]:
    candidates = {node: (stages[node], node.outputs[0].dtype) for node in nodes if stages[node][1] % 2}
    leaving = set(terms)
    for node in nodes:
        leaving.update(v for v in node.inputs if v.node and candidates.get(v.node) != candidates.get(node))
    saved: dict[Hashable, float] = defaultdict(float)
    for node, key in candidates.items():
        # Cutting a result out of the buffer takes a small kernel of its own.
        saved[key] += (node.name == "dot_general") - 0.5 * (node.outputs[0] in leaving)
    return {node: key for node, key in candidates.items() if saved[key] >= _FEWEST_TAPED}


def _gradient_path(nodes: Sequence[Node], terms: Sequence[Value]) -> set[Value]:
    """The values that lie on a differentiable path from a variable to a term."""
    moving: set[Value] = set()
    for node in nodes:
        if node.name != "stop_gradient" and any(
            v in moving or (v.varies and not v.node) for v in node.inputs
        ):
            moving.update(value for value in node.outputs if jnp.issubdtype(value.dtype, jnp.inexact))
    reached = moving.intersection(terms)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(moving.intersection(node.inputs))
    return reached


def _can_batch(node: Node) -> bool:
    # `vmap` changes what control flow and stateful generators compute, and callbacks may refuse it.
    nested = next(iter(core.jaxprs_in_params(node.params)), None) is not None
    opaque = nested or node.name.startswith("rng_") or node.name.endswith(("callback", "ffi_call"))
    return not opaque and node.largest_array <= _LARGEST_BATCHED


def _undo_idle_batches(steps: list[Step]) -> list[Step]:
    """Split batches that only rearrange leaves for unbatched users: unstacking would cost more kernels."""
    idle: set[Node | None] = {None}
    for step in steps:
        first = step.nodes[0]
        if not step.taped and first.name in _FREE_IN_XLA and first.inputs[0].node in idle:
            idle.update(step.nodes)
    wanted_stacked: set[Node | None] = set()
    kept: list[Step] = []
    for step in reversed(steps):
        if step.nodes[0] in idle and wanted_stacked.isdisjoint(step.nodes):
            kept.extend(Step([node], differentiated=step.differentiated) for node in reversed(step.nodes))
            continue
        kept.append(step)
        if len(step.nodes) > 1:
            wanted_stacked.update(value.node for node in step.nodes for value in node.inputs)
    return kept[::-1]
