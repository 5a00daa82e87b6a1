"""Every route gives the dense answer, and the cheap one is chosen."""

import functools
import itertools
import resource

import circuit_problems
import cotengra
import ising
import numpy as np
import psutil
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import add, add_layer, dense, energy, grid, mixed_circuit, random_terms
from hypothesis import given, settings
from hypothesis import strategies as st
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import GATE_SIZE, PARAM_GATES

from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, _memory_limit, _threads, expectation, sweep
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.cones import Cone, light_cones
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.from_network import sequence_of
from safeexec.quimb._circuit.gate_tensors import with_angles_freed
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._circuit.sequence import with_start_as_gates
from safeexec.quimb._contracting.paths import TreeSearch, shape_of
from safeexec.quimb._contracting.tree import Tree
from safeexec.quimb._energy import routes
from safeexec.quimb._energy.evaluation import CircuitLoss, Evaluator
from safeexec.quimb._energy.traced import values_of
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._hamiltonian.terms import PauliTerm
from safeexec.quimb._network.contraction import Contraction, network_of
from safeexec.quimb._statevector.costs import Cost
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._statevector.simulation import Simulation
from safeexec.quimb._sweep.fit_target import read_target
from safeexec.quimb._sweep.groups import into_rounds, into_segments

ROUTES = ("simulated", "contracted", "sliced", "chosen")


class Case:
    """A circuit whose gates all move, and a Hamiltonian, ready for any route."""

    def __init__(self, circuit, terms):
        ansatz = Ansatz(circuit)
        tensors = list(ansatz.tensors.values())
        self.variables = Variables(ansatz, ansatz.tensors)
        self.gates = MovableGates.of(tensors, assume_unitary=True)
        self.sequence = sequence_of(ansatz.network, tensors, self.gates.families)
        self.hamiltonian = read_hamiltonian(terms, ansatz.sites)
        self.cones = light_cones(self.sequence, self.hamiltonian.terms)
        self.entries, _ = self.gates.linearise(self.variables.start)

    @functools.cached_property
    def chosen(self):
        return routes.choose_route(self.sequence, self.hamiltonian.terms)

    def parts(self, route):
        if route == "chosen":
            return self.chosen
        parts = []
        for cone, term in zip(self.cones, self.hamiltonian.terms, strict=True):
            if route == "simulated":
                parts.append(Simulation(self.sequence, cone, [term], Cost(0, 0, 0)))
                continue
            network = network_of(self.sequence, cone, term)
            shape, _ = shape_of(network)
            sliced = tuple({0, len(shape.sizes) // 2}) if route == "sliced" else ()
            parts += Contraction.slices(
                "a test", Tree(*shape, TreeSearch().first(shape).path, sliced), network
            )
        return parts

    def loss(self, route):
        code = NativeCode(cache=True)
        return CircuitLoss(self.gates, self.parts(route), self.hamiltonian.constant, is_fit=False, code=code)


def check(circuit, terms, matrix=None):
    """The value, the slope in a random direction, and the environment of a gate, by every route."""
    case, matrix = Case(circuit, terms), np.asarray(dense(terms, circuit.N)) if matrix is None else matrix
    start = case.variables.start
    direction = np.random.default_rng(0).normal(size=len(start))
    here, above, below = (
        energy(case.variables.circuit(start + s * direction), matrix) for s in (0, 1e-5, -1e-5)
    )
    gate = len(case.gates.slots) // 2
    moved = start.copy()
    moved[case.gates.angles[gate]] += 0.7
    change = energy(case.variables.circuit(moved), matrix) - here
    old, new = (case.gates.linearise(point)[0][case.gates.slots[gate]] for point in (start, moved))
    for route in ROUTES:
        loss = case.loss(route)
        value, gradient = Evaluator(loss, None)(start)
        assert value == pytest.approx(here, abs=1e-11), route
        assert gradient @ direction == pytest.approx((above - below) / 2e-5, abs=1e-6, rel=1e-6), route
        assert sum(values_of(loss.parts, case.entries)) + loss.constant == pytest.approx(here, abs=1e-11), (
            route
        )
        holders = (loss.parts[number] for number in loss.holding([gate]))
        forms = [part.environments(case.entries, case.gates, loss.code).around([gate]) for part in holders]
        found = sum(new @ form @ new.conj() - old @ form @ old.conj() for form in forms)
        assert found == pytest.approx(change, abs=1e-11), route


@st.composite
def problems(draw):
    qubits = draw(st.integers(3, 8))
    order = st.permutations(range(qubits))
    circuit = qtn.Circuit(
        qubits, gate_contract=draw(st.sampled_from([False, "auto-split-gate", "swap-split-gate"]))
    )
    add_layer(circuit, draw(st.sampled_from(["U3", "RY"])))
    constants = ["H", "T", "CX", "CZ", "CY", "SWAP", "ISWAP", "CCX", "CCZ"]
    for label in draw(
        st.lists(st.sampled_from([*sorted(PARAM_GATES), *constants * 3]), min_size=4, max_size=20)
    ):
        where = draw(order)[: GATE_SIZE[label]]
        options = {"contract": False} if label in PARAM_GATES or len(where) > 2 else {}
        add(circuit, label, *where, **options) if label in PARAM_GATES else circuit.apply_gate(
            label, *where, **options
        )
    words = draw(st.lists(st.text("IXYZZ", min_size=1, max_size=qubits), min_size=1, max_size=4))
    return circuit, [(word, draw(order)[: len(word)], draw(st.floats(0.5, 2))) for word in words]


@settings(max_examples=12)
@given(problems())
def test_random_circuits_and_strings(problem):
    check(*problem)


def product_of_mpos():
    """A bond of 9 in a gauge that hides its strings."""
    operator = qtn.MPO_rand_herm(5, 3, dtype=complex, seed=1)
    return operator, operator.to_dense()


def sparse_without_structure():
    matrix = quimb.rand_herm(2**9, sparse=True, density=0.01, seed=1)
    return matrix, matrix


@pytest.mark.parametrize(
    "options", [{}, {"psi0": qtn.MPS_rand_state(5, 3, dtype=complex, seed=2)}], ids=["zeros", "MPS"]
)
def test_wide_gates_and_wide_terms(options):
    circuit = mixed_circuit(**options)
    values, vectors = np.linalg.eigh(np.asarray(quimb.rand_herm(8, seed=1)))

    def rotation(angles):
        return (vectors * np.exp(1j * angles[0] * values) @ vectors.conj().T).reshape((2,) * 6)

    circuit.apply_gate_raw(PArray(rotation, [0.3]), (3, 0, 1))
    for _ in range(2):
        add_layer(circuit, "RY")
    check(circuit, random_terms(1, (4, 0), (2, 0, 3), (4, 1, 0, 2, 3)))
    check(circuit, *product_of_mpos())


def with_gate(apply, qubits=10, **options):
    circuit = qtn.Circuit(qubits, **options)
    add_layer(circuit, "U3")
    apply(circuit)
    add_layer(circuit, "RY")
    return circuit


NINE = (7, 2, 9, 0, 4, 1, 8, 5, 3)
PHASES = np.exp(1j * np.arange(512) ** 2)
WIDE_GATES = {
    "Z": lambda circuit: circuit.apply_gate("Z", 6, controls=NINE),
    "U3": lambda circuit: circuit.apply_gate("U3", 0.3, 1.1, 2.0, 6, controls=NINE[:8]),
    "two targets": lambda circuit: circuit.apply_gate_raw(quimb.rand_uni(4), (6, 3), controls=NINE[:7]),
    "diagonal": lambda circuit: circuit.apply_gate_raw(np.diag(PHASES), NINE, contract=False),
    "permutation": lambda circuit: circuit.apply_gate_raw(
        np.diag(PHASES)[np.arange(512) * 5 % 512], NINE, contract=False
    ),
    "dense": lambda circuit: circuit.apply_gate_raw(
        np.fft.fft(np.diag(PHASES), norm="ortho"), NINE, contract=False
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "U3" else pytest.mark.slow) for name in WIDE_GATES]
)
def test_a_gate_on_many_qubits_is_a_gate(name):
    circuit, terms = with_gate(WIDE_GATES[name]), [("XY", (6, 3), 1.0), ("Y", [7], 0.5)]
    sequence = Case(circuit, terms).sequence
    assert (sequence.norm, len(sequence.gates)) == (pytest.approx(1), 21)
    check(circuit, terms)


@pytest.mark.parametrize(
    "apply",
    [
        lambda circuit: circuit.apply_gate_raw(np.diag([2j, -2j]), [6], controls=NINE),
        lambda circuit: circuit.apply_gate_raw(np.diag([1j, 1 + 1e-12]), [6], controls=NINE),
        lambda circuit: circuit.apply_gate_raw(np.diag([*PHASES[1:], 1 + 1e-12]), NINE, contract=False),
        lambda circuit: circuit.apply_gate_raw(np.eye(512)[[1, *range(1, 512)]], NINE, contract=False),
    ],
    ids=["a factor under controls", "controlled", "diagonal", "no permutation"],
)
def test_a_wide_matrix_that_is_not_unitary_is_no_gate(apply):
    assert Case(with_gate(apply), [("X", [6], 1.0)]).sequence.norm is None


@pytest.mark.slow
def test_more_controls_than_a_state_vector_could_hold():
    circuit, angles = qtn.Circuit(70), np.linspace(2.8, 3.1, 69)
    for qubit, angle in enumerate(angles):
        circuit.ry(angle, qubit, parametrize=True)
    circuit.apply_gate("X", 69, controls=range(69))
    case = Case(circuit, [("Z", [69], 1.0)])
    value, gradient = Evaluator(case.loss("chosen"), None)(case.variables.start)
    flipped = np.prod(np.sin(angles / 2) ** 2)
    assert value == pytest.approx(1 - 2 * flipped, abs=1e-13)
    assert gradient == pytest.approx(-2 * flipped / np.tan(angles / 2), abs=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two targets", "permutation"])
def test_a_wide_gate_in_a_target_that_is_made_anew(name):
    target, circuit = with_gate(WIDE_GATES[name], 17), with_gate(WIDE_GATES["Z"], 17)
    expected = abs(np.vdot(target.to_dense(), circuit.to_dense())) ** 2
    assert expectation(target)(circuit) == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_sweep_moves_a_gate_with_many_controls():
    circuit = qtn.Circuit(9)
    for qubit in range(8):
        circuit.x(qubit)
    circuit.apply_gate("RY", 0.4, 8, controls=range(8))
    result = sweep(with_angles_freed(circuit), [("Z", [8], 1.0)], max_sweeps=1)
    assert result.loss == pytest.approx(-1, abs=1e-9)


def stretch(angles):
    return (np.eye(4) + np.sin(angles[0]) * np.arange(16).reshape(4, 4) * 0.1j).reshape((2,) * 4)


def not_unitary(qubits, **options):
    circuit = qtn.Circuit(qubits, **options)
    add_layer(circuit, "U3")
    circuit.apply_gate_raw(np.array([[1, 1], [1, -1]], complex), [1])
    circuit.cx(1, 2)
    circuit.apply_gate_raw(np.array([[1, 0.5j], [0, 0]]), [2])
    add_layer(circuit, "RY")
    circuit.apply_gate_raw(PArray(stretch, [0.4]), (3, 0), contract=False, transpose=True)
    circuit.cx(0, 2)
    add_layer(circuit, "RX")
    return circuit


@pytest.mark.parametrize(
    ("qubits", "bond", "is_fit"),
    [(4, 1, False), *(pytest.param(*one, marks=pytest.mark.slow) for one in [(5, 2, True), (17, 2, False)])],
)
def test_a_state_vector_takes_gates_that_are_not_unitary(qubits, bond, is_fit):
    """Each part agrees with its contraction, scale and all, so that a loss may mix the two."""
    ansatz = Ansatz(not_unitary(qubits, psi0=3 * qtn.MPS_rand_state(qubits, bond, dtype=complex, seed=1)))
    tensors = list(ansatz.tensors.values())
    gates, start = MovableGates.of(tensors, assume_unitary=False), Variables(ansatz, ansatz.tensors).start
    sequence = sequence_of(ansatz.network, tensors, gates.families)
    terms = read_hamiltonian([("XY", (0, 2), 1.0), ("Z", [3], 0.5)], ansatz.sites).terms
    if is_fit:
        terms = [read_target(quimb.rand_ket(2**qubits, seed=1), range(qubits))]
    whole = with_start_as_gates(sequence, gates.families)
    cone, code = Cone(2 ** len(whole.gates) - 1, frozenset(range(qubits))), NativeCode(cache=True)
    sums = terms, [PauliTerm((0,), {(): 1.0})]
    simulated = [[Simulation(whole, cone, own, Cost(0, 0, 0))] for own in sums]
    contracted = [routes.choose_route(sequence, own) for own in sums]
    assert all(isinstance(part, Contraction) for own in contracted for part in own)
    expected, *others = (
        Evaluator(CircuitLoss(gates, parts[0], 0.0, is_fit=is_fit, code=code, norm=norm[1]), None)(start)
        for parts, norm in itertools.product([contracted, simulated], repeat=2)
    )
    for value, gradient in others:
        assert value == pytest.approx(expected[0], abs=1e-12)
        assert gradient == pytest.approx(expected[1], abs=1e-11)


@pytest.mark.slow
def test_a_deep_circuit_with_a_projector_gets_a_state_vector(capsys):
    circuit = ising.ansatz(12, 12)
    circuit.apply_gate_raw(np.diag([1, 0j]), [5])
    optimizer = TNOptimizer(circuit, expectation([("Z", [5], 1.0)]))
    assert "2 state vectors of up to 12 qubits." in capsys.readouterr().err
    assert ising.step(optimizer)[0] == pytest.approx(1, abs=1e-13)


def test_a_sparse_matrix_without_structure():
    check(ising.ansatz(9, 1), *sparse_without_structure())


def widest(case):
    return max(len(cone.qubits) for cone in case.cones)


@pytest.mark.parametrize(
    "couple",
    [
        lambda circuit, *bond: circuit.cz(*bond),
        lambda circuit, *bond: circuit.cz(*bond, contract="swap-split-gate"),
        lambda circuit, *bond: add(circuit, "RZZ", *bond),
        lambda circuit, *bond: add(circuit, "RXX", *bond),
        lambda circuit, *bond: circuit.apply_gate("T", bond[0], controls=bond[1:]),
        lambda circuit, *bond: circuit.apply_gate_raw(np.diag(np.exp([0.1j, 2j, 1j, 0.5j])), bond),
    ],
    ids=["CZ", "split crosswise", "RZZ", "RXX", "controlled", "raw"],
)
def test_a_layer_of_commuting_gates_widens_a_cone_by_one_step(couple):
    assert widest(Case(grid(5, 1, couple), [("Y", [12], 1)])) == 5


def test_a_gate_that_is_diagonal_only_at_its_present_angles_does_not_commute():
    def couple(circuit, *bond):
        circuit.fsim(0.0, 0.3, *bond, parametrize=True)

    assert widest(Case(grid(5, 1, couple), [("Y", [12], 1)])) > 5
    assert (
        widest(Case(grid(5, 1, lambda circuit, *bond: circuit.fsim(1e-9, 0.3, *bond)), [("Y", [12], 1)])) > 5
    )


def test_the_bond_of_a_grid_is_quimbs():
    circuit, coupling = grid(6, 2), np.asarray(quimb.ham_heis(2))
    case = Case(circuit, {(20, 21): coupling})
    assert widest(case) == 18
    expected = circuit.local_expectation(coupling, (20, 21), optimize="greedy").real
    assert Evaluator(case.loss("chosen"), None)(case.variables.start)[0] == pytest.approx(expected, abs=1e-10)


def kinds(circuit, terms):
    parts = Case(circuit, terms).chosen
    return [part.width for part in parts if isinstance(part, Simulation)], sum(
        isinstance(part, Contraction) for part in parts
    )


def test_a_deep_circuit_gets_one_state_vector():
    assert kinds(ising.ansatz(12, 6), ising.hamiltonian(12)) == ([12], 0)


def test_a_wide_circuit_gets_light_cones_and_a_long_string_a_contraction():
    widths, contractions = kinds(
        ising.ansatz(60, 2), [("Z" * 60, range(60), 1), *(("X", [q], 1) for q in range(60))]
    )
    assert (max(widths) <= 12, len(widths) > 5, contractions) == (True, True, 1)


def test_work_grows_linearly_with_the_qubits():
    small, large = (Case(ising.ansatz(qubits, 2), ising.hamiltonian(qubits)).chosen for qubits in (32, 128))
    assert sum(part.multiplications for part in large) < 5 * sum(part.multiplications for part in small)


def test_light_cones_of_one_shape_share_a_tree():
    counts = []
    for qubits in (40, 80):
        parts = Case(
            ising.ansatz(qubits, 2), [("X" * 16, range(q, q + 16), 1) for q in range(qubits - 16)]
        ).chosen
        counts.append(len({part.tree for part in parts}))
    assert counts[0] == counts[1]


def test_kept_contractions_save_work_and_are_never_stale():
    class CountingTree(Tree):
        products = 0

        def as_factor(self, node, value):
            CountingTree.products += 1
            return super().as_factor(node, value)

    def counted(environments, group):
        before = CountingTree.products
        return environments.around(group), CountingTree.products - before

    case = Case(ising.ansatz(12, 2), {(5, 6): quimb.ham_heis(2)})
    (part,) = case.parts("contracted")
    part.tree.__class__ = CountingTree
    make = functools.partial(part.environments, case.entries, case.gates, None)
    kept, random, work = make(), np.random.default_rng(1), np.zeros(2)
    for _ in range(40):
        group = list(random.choice(list(part.places), random.integers(1, 3), replace=False))
        reused, fresh = counted(kept, group), counted(make(), group)
        assert reused[0].shape == (4,) * 2 * len(group)
        assert np.array_equal(reused[0], fresh[0])
        work += reused[1], fresh[1]
        for gate in group:
            case.entries[case.gates.slots[gate]] = random.normal(size=4)
            kept.forget(gate)
    assert work[0] < work[1] / 2


def test_segments_that_move_at_once_share_no_part():
    circuit = ising.ansatz(64, 2)
    case = Case(circuit, ising.hamiltonian(64))
    loss, numbers = case.loss("chosen"), case.variables.movable
    by_qubit = sorted(range(len(numbers)), key=lambda gate: circuit.gates[numbers[gate]].qubits)
    rounds = into_rounds(loss, into_segments([(gate,) for gate in by_qubit]))
    assert max(map(len, rounds)) >= 3
    assert sorted(gate for own in rounds for segment in own for (gate,) in segment) == sorted(by_qubit)
    for own in rounds:
        parts = [part for segment in own for part in loss.holding(gate for (gate,) in segment)]
        assert len(parts) == len(set(parts))


def test_the_search_for_a_route_costs_a_few_gradients_at_most(monkeypatch):
    searches = []
    monkeypatch.setattr(routes, "TreeSearch", lambda optimize: searches.append(TreeSearch()) or searches[-1])
    for qubits in (14, 20):
        problem = circuit_problems.layered(qubits)
        (part,) = Case(circuit_problems.as_quimb(problem)[0], problem["terms"]).chosen
        assert searches[-1].spent <= 10 * part.nanoseconds
        assert not any(kind == "best" for kind, _ in searches[-1]._trees)


def test_light_cones_of_one_shape_share_a_program():
    case = Case(ising.ansatz(96, 2), ising.hamiltonian(96))
    loss = case.loss("chosen")
    for part in loss.parts:
        part.differentiate(case.entries, loss.code)
    assert len(set(loss.code.programs.values())) <= 6 < len(loss.parts) / 2


def test_too_many_slices_of_a_users_optimiser_are_refused():
    case = Case(grid(5, 2), [("XX", (12, 13), 1.0)])
    slicing = cotengra.HyperOptimizer(
        ["greedy"], max_repeats=1, optlib="random", parallel=False, slicing_opts={"target_size": 4}
    )
    with pytest.raises(SafeExecError, match=r"takes \S+ slices.*Raise its target_size"):
        routes.choose_route(case.sequence, case.hamiltonian.terms, slicing)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 500, "job/step/memory.max": "max"}),
        ("0::/hidden/from/a/container", {"memory.max": 400}),
        ("0::/", {"memory.max": 900, "memory.current": 800, "memory.stat": "anon 500\ninactive_file 300"}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 700, "memory/job/memory.usage_in_bytes": 300},
        ),
    ],
    ids=["a job's", "a container's", "with a cache", "version 1"],
)
def test_the_limit_is_what_a_cgroup_leaves(line, files, tmp_path, monkeypatch):
    for name, content in {"own": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(_memory_limit, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_memory_limit, "_CGROUP_ROOT", tmp_path)
    assert _memory_limit.memory_limit() == 360


def test_the_limit_is_what_ulimit_leaves():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20), before[1]))
    try:
        limit, reserved = _memory_limit.memory_limit(), _threads.reserved_bytes()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert limit == pytest.approx(0.9 * max((512 << 20) - reserved, 0), abs=8 << 20)
