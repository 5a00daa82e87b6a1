"""What `sweep` finds, against quimb's own evaluation, global L-BFGS and exact diagonalisation."""

import functools
import math

import counting
import ising
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import scipy
from circuit_samples import (
    ANGLES,
    add,
    add_layer,
    dense,
    energy,
    grid,
    mixed_circuit,
    qaoa_ring,
    random_terms,
    state,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import GATE_SIZE, PARAM_GATES, u3_gate_param_gen

from safeexec.quimb import sweep


def check(circuit, terms, **options):
    """Run one sweep, and require its first, an early and its last loss to be what quimb says."""
    seen = []
    result = sweep(circuit, terms, callback=seen.append, **{"max_sweeps": 1} | options)
    assert result.losses[0] == pytest.approx(energy(circuit, terms), abs=1e-10)
    for reported in [*seen[2:3], result]:
        assert reported.loss == pytest.approx(energy(reported.circuit, terms), abs=1e-10)
    assert np.diff(result.losses).max(initial=0) < 1e-12
    return result


def changed(before, after):
    old, new = before.get_params(), after.get_params()
    return {key for key in old if not np.array_equal(old[key], new[key])}


def global_lbfgs(circuit, matrix):
    """SciPy's L-BFGS on a state-vector simulation of U3 and CZ gates, with exact gradients."""
    bits = (np.arange(2**circuit.N)[:, None] >> np.arange(circuit.N)[::-1]) & 1
    signs = {g.qubits: 1 - 2 * bits[:, g.qubits].prod(axis=1) for g in circuit.gates if g.label == "CZ"}
    gates = circuit.gates

    def value_and_gradient(x):
        angles = x.reshape(-1, 3).T
        unitaries = list(np.moveaxis(u3_gate_param_gen(angles), -1, 0))
        vector, inputs = np.eye(1, len(bits), dtype=complex).ravel(), []
        for gate in gates:
            if gate.label == "CZ":
                vector = vector * signs[gate.qubits]
            else:
                inputs.append(vector.reshape(2 ** gate.qubits[0], 2, -1))
                vector = (unitaries[len(inputs) - 1] @ inputs[-1]).ravel()
        back, environments = (matrix @ vector).conj(), []
        value = (back @ vector).real
        for gate in reversed(gates):
            if gate.label == "CZ":
                back = back * signs[gate.qubits]
            else:
                back = back.reshape(inputs[-1].shape)
                environments.append(np.einsum("aib,ajb->ij", back, inputs.pop()))
                back = (unitaries.pop().T @ back).ravel()
        shifts = 1e-6 * np.eye(3)[:, :, None]
        slopes = [(u3_gate_param_gen(angles + h) - u3_gate_param_gen(angles - h)) / 2e-6 for h in shifts]
        return value, 2 * np.einsum("gij,aijg->ga", environments[::-1], slopes).real.ravel()

    start = np.concatenate(list(circuit.get_params().values()))
    assert value_and_gradient(start)[0] == pytest.approx(
        np.vdot(state(circuit), matrix @ state(circuit)).real
    )
    return scipy.optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B").fun


@pytest.mark.parametrize(
    ("qubits", "seed"),
    [
        (6, 1),
        (6, 2),
        (8, 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(6, 3), (6, 4), (8, 2), (8, 3), (8, 4)]),
    ],
)
def test_ends_as_low_as_global_lbfgs_and_above_the_ground_state(qubits, seed):
    circuit, terms = ising.ansatz(qubits, 2, seed), ising.hamiltonian(qubits, 1.0)
    result = check(circuit, terms, max_sweeps=100)
    matrix = dense(terms, qubits)
    reference = global_lbfgs(circuit, scipy.sparse.csr_array(matrix))
    assert result.converged
    assert quimb.groundenergy(matrix) <= result.loss <= reference + 1e-3 * abs(reference)


def test_compiles_nothing_at_any_size():
    for qubits in (16, 128):
        circuit, terms = ising.ansatz(qubits, 2), ising.hamiltonian(qubits, 1.0)
        with counting.compiles() as compiled:
            result = sweep(circuit, terms, max_sweeps=1)
        assert compiled == []
        assert np.diff(result.losses).max() < 1e-12
        assert result.loss < -1.2 * qubits


def test_the_loss_of_a_wide_circuit_is_quimbs():
    circuit, terms = ising.ansatz(40, 1), ising.hamiltonian(40, 1.0)
    result = sweep(circuit, terms, callback=lambda run: len(run.losses) > 100)
    options = {"optimize": "greedy", "simplify_sequence": ""}
    values = [result.circuit.local_expectation(op, where, **options) for where, op in terms.items()]
    assert result.loss == pytest.approx(sum(values).real, abs=1e-10)


def test_a_restart_removes_domain_walls():
    # This start leaves a pair of walls, which cost 0.6 and which no descent moves.
    circuit, terms = ising.ansatz(32, 2, seed=3), ising.hamiltonian(32, 1.0)
    ends = {}
    sweep(circuit, terms, max_sweeps=2, callback=lambda run: ends.update({run.sweeps: run.loss}))
    assert ends[0] > -40.2
    assert ends[1] < -40.5


@pytest.mark.parametrize("label", sorted(PARAM_GATES))
def test_every_parametrised_gate_reaches_its_minimum_in_its_first_update(label):
    circuit = qtn.Circuit(psi0=qtn.MPS_rand_state(3, 2, dtype=complex, seed=1))
    add(circuit, label, *(2, 0)[: GATE_SIZE[label]])
    terms = random_terms((0, 1), (2, 1))
    result = check(circuit, terms)
    assert result.losses[1] < result.losses[0] - 1e-6
    if label == "U3" or label not in ANGLES:
        trial = circuit.copy()
        for angles in np.random.default_rng(0).uniform(-7, 7, (20, ANGLES.get(label, 1))):
            trial.set_params({0: angles})
            assert result.losses[1] <= energy(trial, terms) + 1e-12
        assert result.losses[1] == pytest.approx(result.loss, abs=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gate_contract": False},
        {"gate_contract": "split-gate"},
        {"gate_contract": "swap-split-gate"},
        {"gate_tag_id": "G{}", "psi0_tag": "START", "tag_gate_labels": False},
        {"psi0": qtn.MPS_rand_state(5, 3, dtype=complex, seed=2)},
        {"psi0": qtn.MPS_computational_state("01101")},
        {"psi0": qtn.Dense1D(quimb.rand_ket(32, seed=3))},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_gates_of_every_kind(options):
    result = check(mixed_circuit(**options), random_terms(1, (3,), (4, 0), (0, 4), (2, 0, 3), (1, 2)))
    assert result.loss < result.losses[0] - 0.1


@pytest.mark.parametrize("contract", [True, "split", "reduce-split"])
def test_gates_that_quimb_contracted_into_the_initial_state(contract):
    circuit = qtn.Circuit(psi0=qtn.MPS_computational_state("0100"), gate_contract=contract)
    circuit.h(0)
    circuit.cx(0, 1)
    circuit.fsim(0.3, 0.4, 1, 2)
    add_layer(circuit, contract=False)
    circuit.cz(2, 3, contract="auto-split-gate")
    circuit.h(2, contract=True)
    add_layer(circuit, "RY", contract=False)
    check(circuit, random_terms(0, (1, 2), (3, 0)))


def test_an_initial_state_whose_norm_is_spread_unevenly():
    psi0 = qtn.MPS_rand_state(4, 2, seed=1)
    psi0.equalize_norms_(1.0)
    circuit = qtn.Circuit(psi0=psi0)
    add_layer(circuit)
    check(circuit, random_terms(0, (2, 3)))


def test_a_single_precision_circuit_is_optimised_in_double_precision():
    terms = ising.hamiltonian(4)
    single = sweep(qtn.circ_ansatz_1D_brickwork(4, 1, seed=1, dtype="complex64"), terms, max_sweeps=1)
    assert single.losses == sweep(ising.ansatz(4, 1), terms, max_sweeps=1).losses
    assert single.loss == pytest.approx(energy(single.circuit, terms), abs=1e-5)


def test_a_gate_from_a_users_own_function():
    generator = np.asarray(quimb.rand_herm(8, seed=1))
    circuit = qtn.Circuit(3)
    add_layer(circuit, "RY")

    def evolve(angles):
        return scipy.linalg.expm(1j * math.sinh(angles[0]) * generator).reshape((2,) * 6)

    circuit.apply_gate_raw(PArray(evolve, [0.3]), (2, 0, 1))
    result = check(circuit, random_terms((0, 1), 2))
    assert changed(circuit, result.circuit) == {0, 1, 2, 3}
    assert result.circuit.gates[3].array.params == result.circuit.get_params()[3]
    assert circuit.gates[3].array.params == [0.3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_users_gate_that_does_not_exist_at_every_angle():
    def rotation(values):
        cosine, sine = values / np.hypot(*values)
        return np.array([[cosine, -sine], [sine, cosine]])

    circuit = qtn.Circuit(2)
    circuit.apply_gate_raw(PArray(rotation, [1.0, 0.2]), [0])
    circuit.apply_gate_raw(PArray(lambda x: quimb.Ry(np.sqrt(9 - x[0] ** 2) * 2), [1.0]), [1])
    result = check(circuit, {0: quimb.pauli("X"), 1: quimb.pauli("Z")}, max_sweeps=100)
    assert result.loss == pytest.approx(-2)


@pytest.mark.parametrize("expression", ["2 * gamma", "gamma ** 2 + beta"])
def test_named_parameters_stay_tied(expression):
    circuit = qtn.Circuit(4)
    add_layer(circuit, "RY")
    for qubit in range(3):
        add(circuit, "RZZ", qubit, qubit + 1)
    add_layer(circuit, "RX")
    ties = {n: [expression] for n in range(4, 7)} | {n: ["beta"] for n in range(7, 11)}
    circuit.register_named_params({"gamma": 0.3, "beta": 0.4}, ties)
    terms = ising.hamiltonian(4, 1.0)
    best = check(circuit, terms).circuit
    assert changed(circuit, best) == {"gamma", "beta", 0, 1, 2, 3}
    lowest = energy(best, terms)
    for name, value in best.named_params.items():
        for shift in (-0.01, 0.01):
            trial = best.copy()
            trial.set_params({name: value + shift})
            assert energy(trial, terms) > lowest - 1e-8


@st.composite
def problems(draw):
    qubits = draw(st.integers(2, 6))
    order = st.permutations(range(qubits))
    circuit = qtn.Circuit(qubits)
    add(circuit, "U3", 0)
    for label in draw(
        st.lists(st.sampled_from([*sorted(PARAM_GATES), *["H", "CX", "SWAP"] * 4]), max_size=14)
    ):
        where = draw(order)[: GATE_SIZE[label]]
        add(circuit, label, *where) if label in PARAM_GATES else circuit.apply_gate(label, *where)
    wheres = [tuple(draw(order)[: draw(st.integers(1, 3))]) for _ in range(draw(st.integers(1, 4)))]
    return circuit, random_terms(*wheres), draw(st.integers(1, 3))


@settings(derandomize=True, max_examples=30)
@given(problems())
def test_random_circuits(problem):
    circuit, terms, group_size = problem
    check(circuit, terms, group_size=group_size)


def test_a_deep_circuit():
    result = check(ising.ansatz(8, 6), random_terms((3, 4)), tol=1e-2)
    assert result.loss == pytest.approx(quimb.groundenergy(quimb.rand_herm(4, seed=0)), abs=1e-3)


def test_local_hams_and_other_forms_of_terms():
    circuit, pair, field = ising.ansatz(6, 1), quimb.rand_herm(4, seed=1), quimb.rand_herm(2, seed=2)
    chain = qtn.LocalHam1D(6, pair, field, cyclic=True)
    grid = qtn.LocalHam2D(2, 3, pair, field)
    on_grid = {(3 * a[0] + a[1], 3 * b[0] + b[1]): op for (a, b), op in grid.terms.items()}
    graph = qtn.LocalHamGen({(5, 1): pair, (1, 3): pair}, field)
    forms = {(1, np.int64(0)): np.reshape(np.asarray(pair), (2,) * 4), 2: scipy.sparse.csr_array(field)}
    for ham, plain in [
        (chain, chain.terms),
        (grid, on_grid),
        (grid.terms, on_grid),
        (graph, graph.terms),
        (forms, {(1, 0): pair, 2: field}),
    ]:
        result = sweep(circuit, ham, callback=lambda run: len(run.losses) > 5)
        assert result.loss == pytest.approx(energy(result.circuit, plain), abs=1e-10)


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e4)])
def test_the_units_and_zero_of_energy_do_not_matter(factor, offset):
    terms = {where: factor * op + offset * np.eye(len(op)) for where, op in ising.hamiltonian(2).items()}
    result = sweep(ising.ansatz(2, 1), terms)
    ground = quimb.groundenergy(dense(ising.hamiltonian(2), 2))
    assert (result.loss - 4 * offset) / factor == pytest.approx(ground, abs=1e-6)


def test_leaves_a_saddle_where_no_single_gate_helps():
    circuit = qtn.Circuit(2)
    for qubit in range(2):
        circuit.ry(0.0, qubit, parametrize=True)
    assert sweep(circuit, {(0, 1): quimb.pauli("X") & quimb.pauli("X")}).loss == pytest.approx(-1)


def test_the_input_and_gates_outside_every_cone_are_left_unchanged():
    circuit, terms = ising.ansatz(6, 1), random_terms((0, 1))
    params, operator, vector = (
        {n: p.copy() for n, p in circuit.get_params().items()},
        terms[0, 1].copy(),
        state(circuit),
    )
    result = check(circuit, terms, max_sweeps=100)
    assert all(np.array_equal(params[n], circuit.gates[n].params) for n in params)
    assert np.array_equal(state(circuit), vector)
    assert np.array_equal(terms[0, 1], operator)
    cone = circuit.get_reverse_lightcone_tags((0, 1))
    assert changed(circuit, result.circuit) == {n for n in params if circuit.gate_tag(n) in cone}


def test_a_loss_that_no_parameter_reaches():
    circuit = qtn.Circuit(2)
    add(circuit, "U3", 0)
    result = sweep(circuit, {1: quimb.pauli("Z")})
    assert (result.losses, result.converged, changed(circuit, result.circuit)) == ([1.0], True, set())


def layered():
    circuit = qtn.Circuit(4)
    add_layer(circuit, gate_round=0)
    for qubit in range(3):
        circuit.cz(qubit, qubit + 1)
    add_layer(circuit, "RY", gate_round=1)
    return circuit


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"tags": "RY"}, [{7}, {8}, {9}, {10}]),
        ({"group_size": 3}, [{0, 7, 1}, {8, 2, 9}, {3, 10}]),
        ({"groups": ["I3", ["GATE_0", 8]]}, [{3, 10}, {0, 8}]),
        ({"groups": ["ROUND_1"], "group_size": 2}, [{7, 8}, {9, 10}]),
        ({"groups": ["I0", "I1"], "tags": ["U3"]}, [{0}, {1}]),
    ],
)
def test_each_update_moves_one_group(options, groups):
    circuit, seen = layered(), []
    terms = random_terms((0, 1), (1, 2), (2, 3))
    result = sweep(circuit, terms, callback=seen.append, max_sweeps=2, **options)
    circuits = [circuit, *(run.circuit for run in seen[: len(groups)])]
    assert list(map(changed, circuits, circuits[1:])) == groups
    assert changed(circuit, result.circuit) == set().union(*groups)
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-10)


def test_a_group_too_large_for_memory_is_split():
    # Whole, these 22 gates would have an environment of 16^22 entries.
    circuit, terms = ising.ansatz(4, 3), ising.hamiltonian(4)
    first = sweep(circuit, terms, groups=["U3"], callback=lambda run: True)
    assert 2 <= len(changed(circuit, first.circuit)) <= 5
    assert first.loss == pytest.approx(energy(first.circuit, terms), abs=1e-10)


@functools.cache
def reachable():
    return ising.ansatz(4, 1, seed=7)


@pytest.mark.parametrize(
    "make_target",
    [
        lambda circuit: circuit,
        lambda circuit: circuit.psi,
        lambda circuit: qtn.TensorNetwork(circuit.psi.tensors),
        lambda circuit: circuit.psi.contract(),
        lambda circuit: qtn.CircuitMPS.from_gates([g.copy_with(parametrize=False) for g in circuit.gates]),
        lambda circuit: 3j * qtn.MatrixProductState.from_dense(state(circuit), site_ind_id="s{}"),
        lambda circuit: 5 * state(circuit),
        lambda circuit: circuit.to_dense(),
    ],
    ids=["circuit", "network", "plain network", "tensor", "MPS circuit", "MPS", "vector", "ket"],
)
def test_fits_a_reachable_state(make_target):
    circuit, wanted = ising.ansatz(4, 1), state(reachable())
    result = sweep(circuit, target=make_target(reachable()), group_size=2, tol=1e-4)
    assert result.losses[0] == pytest.approx(1 - abs(np.vdot(wanted, state(circuit))) ** 2)
    assert result.loss == pytest.approx(1 - abs(np.vdot(wanted, state(result.circuit))) ** 2, abs=1e-12)
    assert result.loss < 1e-7
    assert np.diff(result.losses).max() < 1e-12


def test_fits_from_no_overlap_at_all():
    circuit = qtn.Circuit(3)
    for qubit in range(3):
        circuit.rx(0.0, qubit, parametrize=True)
    result = sweep(circuit, target=qtn.MPS_computational_state("111"))
    assert (result.losses[0], result.loss) == (1.0, pytest.approx(0, abs=1e-9))


def test_fits_when_the_first_fidelity_is_below_rounding():
    result = sweep(ising.ansatz(80, 1), target=qtn.MPS_neel_state(80), max_sweeps=2, tol=1e-2)
    assert result.losses[0] == 1.0
    assert result.loss < 1e-3


def test_shared_tags_stay_equal_and_reach_the_best_cut():
    circuit, terms = qaoa_ring()
    result = sweep(circuit, terms, shared_tags=["GAMMA", "BETA"])
    assert len({float(angles[0]) for angles in result.circuit.get_params().values()}) == 2
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-10)
    assert result.loss == pytest.approx(-3, abs=1e-6)


@pytest.mark.parametrize(("tags", "moved"), [(None, {0, 1, 2, 3}), ("I1", {1}), ([], set())])
def test_shared_tags_beside_gates_of_their_own(tags, moved):
    circuit, terms = layered(), random_terms((0, 1), (1, 2), (2, 3))
    result = sweep(circuit, terms, tags=tags, shared_tags="RY", max_sweeps=2)
    assert changed(circuit, result.circuit) == moved | {7, 8, 9, 10}
    assert np.ptp([gate.params[0] for gate in result.circuit.gates[7:]]) == 0
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-10)


def test_a_circuit_on_the_state_of_an_earlier_one():
    earlier = ising.ansatz(4, 1, seed=3)
    circuit, terms = qtn.Circuit(psi0=earlier.psi), ising.hamiltonian(4)
    add_layer(circuit)
    result = check(circuit, terms, tags="U3")
    again = qtn.Circuit.from_gates([*earlier.gates, *result.circuit.gates])
    assert result.loss == pytest.approx(energy(again, terms), abs=1e-10)
    assert list(result.circuit.get_params()) == [0, 1, 2, 3]


def test_gates_that_pass_their_tags_on():
    check(mixed_circuit(), random_terms((1, 2)), optimize="greedy")
    circuit = qtn.Circuit(3, gate_propagate_tags=True)
    add_layer(circuit)
    circuit.cz(0, 1)
    add_layer(circuit, "RY")
    check(circuit, random_terms((1, 2)))


def test_a_pass_over_contracted_light_cones(capsys):
    circuit, coupling = grid(6, 2), np.asarray(quimb.ham_heis(2))
    result = sweep(circuit, {(20, 21): coupling}, callback=lambda run: len(run.losses) > 40, progbar=True)
    assert capsys.readouterr().err.startswith("Route: 1 light cone contracted.")
    assert result.loss < result.losses[0] - 0.1
    assert result.loss == pytest.approx(
        sweep(result.circuit, {(20, 21): coupling}, max_sweeps=0).loss, abs=1e-12
    )


def unitary_of(circuit):
    return np.asarray(circuit.uni.to_dense(optimize="greedy"))


def with_a_swap(seed, **options):
    circuit = qtn.Circuit(3, **options)
    circuit.apply_gates(ising.ansatz(3, 1, seed).gates)
    circuit.swap(0, 2)
    circuit.apply_gate("T", 1, controls=[0])
    return circuit


@pytest.mark.parametrize(
    "make_target",
    [
        unitary_of,
        lambda circuit: circuit.uni,
        lambda circuit: 2j * qtn.MatrixProductOperator.from_dense(unitary_of(circuit)),
    ],
    ids=["matrix", "network", "MPO"],
)
def test_synthesises_a_reachable_unitary(make_target):
    def infidelity(circuit):
        return 1 - abs(np.vdot(unitary_of(with_a_swap(7)), unitary_of(circuit)) / 8) ** 2

    result = sweep(with_a_swap(1), target=make_target(with_a_swap(7)), tol=1e-4)
    assert result.losses[0] == pytest.approx(infidelity(with_a_swap(1)))
    assert result.loss == pytest.approx(infidelity(result.circuit), abs=1e-12)
    assert result.loss < 1e-7


def test_a_unitary_is_fitted_whatever_the_initial_state_and_however_wide():
    first = functools.partial(sweep, target=unitary_of(with_a_swap(7)), max_sweeps=0)
    assert first(with_a_swap(1, psi0=qtn.MPS_rand_state(3, 2, seed=1))).loss == first(with_a_swap(1)).loss
    circuit = qtn.Circuit(30)
    add_layer(circuit)
    assert sweep(circuit, target=qtn.MPO_identity(30), max_sweeps=1).loss < 1e-10
