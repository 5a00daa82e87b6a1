"""Writes the function that runs a schedule. Every constant and index table is an argument of it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from safeexec.quimb._engine import tape
from safeexec.quimb._engine.nodes import Node, Value
from safeexec.quimb._engine.schedule import Step, schedule

#: Values that one consumer wants in one array. They share a source.
Request = tuple[Value, ...]
#: An output of a step.
Source = tuple[Step, int]


def _shape_of(request: Request) -> tuple[int, ...]:
    if len(request) == 1:
        return request[0].shape
    if all(value.shape == request[0].shape for value in request):
        return (len(request), *request[0].shape)
    return (sum(value.size for value in request),)


class SumOfTerms:
    """A function `(variables, constants) -> sum of terms`, and the arguments that it takes.

    Leaves arrive already stacked as each consumer wants them, since NumPy does that without compiling.
    """

    def __init__(self, terms: Sequence[Value]) -> None:
        #: For each entry of the first argument: the numbers of the variables in it, its shape and its type.
        self.variables: list[tuple[list[int], tuple[int, ...], Any]] = []
        #: The second argument.
        self.constants: list[Any] = []
        self._steps = schedule(terms)
        self._places: dict[Node, tuple[Step, int]] = {
            node: (step, row) for step in self._steps for row, node in enumerate(step.nodes)
        }
        self._leaves: dict[Request, int] = {}
        self._requests: dict[Source, dict[Request, None]] = defaultdict(dict)
        self._operands = {step: list(map(self._request, self._needs(step))) for step in self._steps}
        self._totals = list(map(self._request, self._by_source(terms, by_shape=True)))
        self._tapes: dict[Step, tuple[int, int, int]] = {}
        #: How a source's array is cut up: the requests, their lengths, and the constant listing their rows.
        self._cuts: dict[Source, tuple[list[Request], list[int], int | None]] = {}
        for step in self._steps:
            self._plan_outputs(step)

    def _source(self, value: Value) -> Source:
        assert value.node is not None
        return self._places[value.node][0], value.position

    def _by_source(self, values: Sequence[Value], *, by_shape: bool = False) -> list[Request]:
        groups: dict[Hashable, list[Value]] = defaultdict(list)
        for value in values:
            source = self._source(value) if value.node else (value.varies, value.dtype)
            groups[source, value.shape if by_shape else None].append(value)
        return [
            tuple(sorted(group, key=lambda value: self._places[value.node][1] if value.node else 0))
            for group in groups.values()
        ]

    def _needs(self, step: Step) -> list[Request]:
        if step.taped:
            inside = set(step.nodes)
            outside = {
                value: None for node in step.nodes for value in node.inputs if value.node not in inside
            }
            return self._by_source(list(outside))
        columns = zip(*(node.inputs for node in step.nodes), strict=True)
        return [column[:1] if len(set(column)) == 1 else column for column in columns]

    def _request(self, request: Request) -> Request:
        first = request[0]
        if first.node is not None:
            self._requests[self._source(first)][request] = None
        elif request not in self._leaves and first.varies:
            self._leaves[request] = len(self.variables)
            self.variables.append(([value.position for value in request], _shape_of(request), first.dtype))
        elif request not in self._leaves and not first.inlined:
            data = first.data if len(request) == 1 else np.concatenate([v.data.ravel() for v in request])
            self._leaves[request] = self._add_constant(data.reshape(_shape_of(request)))
        return request

    def _add_constant(self, data: Any) -> int:
        self.constants.append(data)
        return len(self.constants) - 1

    def _plan_outputs(self, step: Step) -> None:
        if step.taped:
            written = tape.Tape(step.nodes, [value for request in self._operands[step] for value in request])
            table, length = self._add_constant(written.table), self._add_constant(written.length)
            self._tapes[step] = written.buffer_size, table, length
        for position in range(len(step.nodes[0].outputs)):
            requests = list(self._requests[step, position])
            if step.taped:
                rows = [np.concatenate([written.slots[v].ravel() for v in request]) for request in requests]
            else:
                whole = tuple(node.outputs[position] for node in step.nodes)
                requests = [request for request in requests if request != whole]
                rows = [
                    np.array([self._places[v.node][1] for v in request if v.node]) for request in requests
                ]
            if requests:
                order = np.concatenate(rows).astype(np.int32)
                in_place = not step.taped and np.array_equal(order, np.arange(len(step.nodes)))
                indices = None if in_place else self._add_constant(order)
                self._cuts[step, position] = requests, [len(part) for part in rows], indices

    def __call__(self, variables: Sequence[Any], constants: Sequence[Any]) -> Any:
        arrays = {
            request: (variables if request[0].varies else constants)[index]
            for request, index in self._leaves.items()
        }
        for step in self._steps:
            inputs = [r[0].data if r[0].inlined else arrays[r] for r in self._operands[step]]
            for position, output in enumerate(self._run(step, inputs, constants)):
                if not step.taped:
                    arrays[tuple(node.outputs[position] for node in step.nodes)] = output
                if (step, position) in self._cuts:
                    requests, lengths, indices = self._cuts[step, position]
                    rows = output if len(step.nodes) > 1 else output[None]
                    chosen = rows if indices is None else tape.take(rows, constants[indices])
                    parts = jax.lax.split(chosen, lengths) if len(requests) > 1 else [chosen]
                    for request, part in zip(requests, parts, strict=True):
                        arrays[request] = part.reshape(_shape_of(request))
        first, *rest = (arrays[r] if len(r) == 1 else arrays[r].sum(0) for r in self._totals)
        return sum(rest, first)

    def _run(self, step: Step, inputs: list[Any], constants: Sequence[Any]) -> Sequence[Any]:
        if step.taped:
            buffer_size, table, length = self._tapes[step]
            return [tape.play(inputs, buffer_size, constants[table], constants[length])]
        if not step.differentiated and step.nodes[0].outputs[0].varies:
            inputs = jax.lax.stop_gradient(inputs)
        apply = step.nodes[0].apply
        if len(step.nodes) > 1:
            axes = tuple(0 if len(request) > 1 else None for request in self._operands[step])
            apply = jax.vmap(apply, axes, axis_size=len(step.nodes))
        return apply(*inputs)
