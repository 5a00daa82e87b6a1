"""How much is contracted, and that keeping or sharing contractions changes no result."""

import ising
import numpy as np
import pytest
import quimb

from safeexec.quimb._sweep.ansatz import Ansatz
from safeexec.quimb._sweep.environments import Environments
from safeexec.quimb._sweep.problem import Problem
from safeexec.quimb._sweep.segments import into_rounds, into_segments
from safeexec.quimb._sweep.tape import Tape
from safeexec.quimb._sweep.terms import read_terms
from safeexec.quimb._sweep.tree import Tree


def ring(qubits):
    """The problem, its circuit, its gates' numbers and their entries."""
    ansatz = Ansatz(ising.ansatz(qubits, 2))
    numbers = list(ansatz.tensors)
    terms = read_terms(
        {(site, (site + 1) % qubits): quimb.ham_heis(2) for site in range(qubits)}, ansatz.sites
    )
    problem = Problem.energy(*ansatz.wire(numbers), terms)
    entries, _ = problem.gates.linearise(np.concatenate(list(map(ansatz.angles, numbers))))
    return problem, ansatz.circuit, numbers, entries


def test_a_gate_meets_only_the_terms_whose_light_cone_holds_it():
    problem, circuit, numbers, _ = ring(16)
    cones = [circuit.get_reverse_lightcone_tags((site, (site + 1) % 16)) for site in range(16)]
    for gate, number in enumerate(numbers):
        assert len(problem.cones([gate])) == sum(circuit.gate_tag(number) in cone for cone in cones)


def test_paths_do_not_grow_with_the_circuit_and_work_grows_linearly():
    stacks = [ring(qubits)[0].stacks for qubits in (16, 32, 64)]
    assert len({len({id(stack.tree) for stack in own}) for own in stacks}) == 1
    small, medium, large = (sum(stack.rows * stack.tree.cost for stack in own) for own in stacks)
    assert large - medium == 2 * (medium - small)


def test_kept_contractions_save_work_and_are_never_stale():
    class CountingTree(Tree):
        products = 0

        def as_factor(self, node, value):
            CountingTree.products += 1
            return super().as_factor(node, value)

    def counted(environments, group):
        before = CountingTree.products
        return environments.around(group), CountingTree.products - before

    problem, _, _, entries = ring(12)
    stack = max(problem.stacks, key=lambda stack: len(stack.steps))
    stack.tree.__class__ = CountingTree
    kept, random, work = Environments(stack, 0, entries), np.random.default_rng(1), np.zeros(2)
    for _ in range(40):
        group = list(random.choice(list(stack.places[0]), random.integers(1, 3), replace=False))
        reused, fresh = counted(kept, group), counted(Environments(stack, 0, entries), group)
        assert reused[0].shape == (4,) * 2 * len(group)
        assert np.array_equal(reused[0], fresh[0])
        work += reused[1], fresh[1]
        for gate in group:
            entries[problem.gates.slots[gate]] = random.normal(size=4)
            kept.forget(gate)
    assert work[0] < work[1] / 2


def test_a_tape_gives_what_its_stacks_do():
    problem, _, _, entries = ring(16)
    parts = zip(*(stack.differentiate(entries) for stack in problem.stacks), strict=True)
    for taped, plain in zip(Tape(problem.stacks, len(entries)).differentiate(entries), parts, strict=True):
        assert taped == pytest.approx(np.concatenate(plain), abs=1e-13)


def test_segments_that_move_at_once_share_no_term():
    problem, circuit, numbers, _ = ring(64)
    by_qubit = sorted(range(len(numbers)), key=lambda gate: circuit.gates[numbers[gate]].qubits)
    rounds = into_rounds(problem, into_segments([(gate,) for gate in by_qubit]))
    assert max(map(len, rounds)) >= 3
    assert sorted(gate for own in rounds for segment in own for (gate,) in segment) == sorted(by_qubit)
    for own in rounds:
        cones = [cone for segment in own for cone in problem.cones(gate for (gate,) in segment)]
        assert len(cones) == len(set(cones))
