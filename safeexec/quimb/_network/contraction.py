"""One term's light cone as a tensor network, contracted and differentiated by the engine."""

import itertools
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array, Operand
from safeexec.quimb._autodiff import Graph, gradients, make_plan, ops
from safeexec.quimb._circuit.cones import Cone, factors_of
from safeexec.quimb._circuit.gates import MovableGates, consecutive
from safeexec.quimb._circuit.sequence import GateSequence, UnitaryGate
from safeexec.quimb._contracting.paths import gradient_bytes, gradient_nanoseconds, shape_of
from safeexec.quimb._contracting.tree import Tree
from safeexec.quimb._hamiltonian.paulis import Z
from safeexec.quimb._hamiltonian.terms import Overlap, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY
from safeexec.quimb._network.gate_environments import TreeEnvironments
from safeexec.quimb._statevector.native import NativeCode


def network_of(sequence: GateSequence, cone: Cone, term: Term) -> list[Operand]:
    """The closed network of the term's value. A gate that is diagonal on a wire does not cut it."""
    ends: dict[Hashable, Hashable] = {qubit: qubit for qubit in cone.qubits}
    ket = [operand for factor in factors_of(sequence, cone) for operand in factor.operands]
    for number in sorted(cone.gates):
        gate = sequence.gates[number]
        qubits, axes = gate.qubits, gate.axes
        inputs = [ends[qubit] for qubit in qubits]
        ends.update({qubit: (qubit, number) for qubit, own in zip(qubits, axes, strict=True) if own & ~Z})
        ket += _gate_operands(gate, [ends[qubit] for qubit in qubits], inputs, ("controls", number))
    if isinstance(term, Overlap):
        return ket + [
            one.mirrored(ends.get(i, ("target", i)) for i in one.indices) for one in term.state[::-1]
        ]

    changed = (ends[qubit] for qubit, own in zip(term.qubits, term.axes, strict=True) if own & ~Z)
    shared = set(ends.values()).difference(changed)

    def in_bra(index: Hashable) -> Hashable:
        return index if index in shared else ("bra", index)

    columns = [ends[qubit] for qubit in term.qubits]
    bra = [operand.mirrored(map(in_bra, operand.indices)) for operand in reversed(ket)]
    return [*ket, *term.operands(list(map(in_bra, columns)), columns), *bra]


def _gate_operands(
    gate: UnitaryGate, outputs: Sequence[Hashable], inputs: Sequence[Hashable], bond: Hashable
) -> list[Operand]:
    """A controlled gate is a sum over `bond`: the identity, and the difference where all controls are 1."""
    controls = gate.controls
    indices = [*outputs[controls:], *inputs[controls:]]
    if not controls:
        return [Operand((), gate.matrix.reshape((2,) * len(indices)), gate.movable).renamed(indices)]
    idle = np.eye(len(gate.matrix))
    target = np.stack([idle, gate.matrix - idle]).reshape(2, *(2,) * len(indices))
    switches = [Operand((bond, index), np.array([[1, 1], [0, 1]], complex)) for index in inputs[:controls]]
    return [*switches, Operand((), target).renamed([bond, *indices])]


class _Inputs(NamedTuple):
    """The engine's inputs: the entries at `slots`; and those at `bra`, conjugated, then the constants."""

    #: For each leaf, 0 for the ket's gates, 1 for the bra's, and 2 for a constant.
    kinds: tuple[int, ...]
    slots: Array
    bra: Array
    constants: Array


class Contraction:
    """A network, or the slice of it in which the indices in `fixed` have these values."""

    def __init__(self, name: str, tree: Tree, network: Sequence[Operand], fixed: dict[Hashable, int]) -> None:
        self.name, self.tree, self._network, self._fixed = name, tree, network, fixed
        #: Which of several observables this is a part of.
        self.observables: tuple[int, ...] = (0,)
        self.bytes = gradient_bytes(tree)
        self.nanoseconds = gradient_nanoseconds(tree) / tree.slices
        self.multiplications = 3 * tree.multiplications

    @classmethod
    def slices(cls, name: str, tree: Tree, network: Sequence[Operand]) -> list["Contraction"]:
        names = shape_of(network)[1] if tree.sliced else []
        choices = itertools.product(*(range(tree.sizes[index]) for index in tree.sliced))
        sliced = [names[index] for index in tree.sliced]
        return [cls(name, tree, network, dict(zip(sliced, values, strict=True))) for values in choices]

    @property
    def operands(self) -> Sequence[Operand]:
        return [one.fixed_at(self._fixed) for one in self._network] if self._fixed else self._network

    @cached_property
    def places(self) -> dict[int, list[int]]:
        """For each movable gate, the leaves that hold it: the ket's, then the bra's if there is one."""
        places: dict[int, list[int]] = {}
        for leaf, operand in enumerate(self._network):
            if operand.gate >= 0:
                places.setdefault(operand.gate, []).append(leaf)
        return places

    @cached_property
    def _inputs(self) -> _Inputs:
        operands = self.operands
        kinds = tuple(2 if operand.gate < 0 else int(operand.conjugated) for operand in operands)
        slots, bra, constants = (
            np.concatenate(
                [np.empty(0, int), *(o.array for o, k in zip(operands, kinds, strict=True) if k == kind)],
                axis=None,
            )
            for kind in range(3)
        )
        return _Inputs(kinds, slots, bra, constants)

    @property
    def slots(self) -> Array:
        return self._inputs.slots

    def differentiate(self, entries: Array, code: NativeCode) -> tuple[complex, Array]:
        """The value, and its derivative by the ket's entry in each of `slots`."""
        kinds, slots, bra, constants = self._inputs
        run = code.loaded((self.tree, kinds), lambda: _plan(self.tree, kinds), self.bytes)
        value, slopes = run(entries[slots], np.concatenate([entries[bra].conj(), constants]))
        return complex(value), slopes

    def environments(self, entries: Array, gates: MovableGates, code: NativeCode) -> TreeEnvironments:
        return TreeEnvironments(self.tree, self.operands, self.places, entries, gates)

    def environment_entries(self, held: Sequence[int], gates: MovableGates) -> int:
        """The size of the largest array that the environment of these gates takes to make."""
        tree = self.tree
        opened = {leaf: tree.entries[leaf] for gate in held for leaf in self.places[gate]}
        whole = np.prod([float(gates.families[gate].size) for gate in held for _ in self.places[gate]])
        for node in tree.span(list(opened)):
            left, right = tree.children[node]
            opened[node] = opened.get(left, 1) * opened.get(right, 1)
        return max(int(whole), *(count * tree.entries[node] for node, count in opened.items()))

    def update_bytes(self, held: Sequence[int], gates: MovableGates) -> int:
        return max(self.bytes, BYTES_PER_ENTRY * self.environment_entries(held, gates))


def _plan(tree: Tree, kinds: Sequence[int]) -> Any:
    graph, nodes, inputs = Graph(), {}, []
    for wanted in ((0,), (1, 2)):
        leaves = [leaf for kind in wanted for leaf in range(tree.leaves) if kinds[leaf] == kind]
        sizes = [tree.entries[leaf] for leaf in leaves]
        inputs.append(flat := graph.input((sum(sizes),), "complex128"))
        for leaf, window in zip(leaves, consecutive(sizes), strict=True):
            nodes[leaf] = ops.reshape(flat[window], tuple(tree.sizes[index] for index in tree.indices[leaf]))
    for node, (left, right) in tree.children.items():
        nodes[node] = ops.contract(
            nodes.pop(left), tree.indices[left], nodes.pop(right), tree.indices[right], tree.indices[node]
        )
    value = nodes[tree.root]
    return make_plan(inputs, [value, *gradients([value], inputs[:1])])
