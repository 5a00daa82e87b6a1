"""What is known of a gate: from the table, its matrix, or the user's function at the point in use."""

import cmath
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import scipy
from autoray import do
from circuit_samples import ANGLES, add, dense, state
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import GATE_SIZE, PARAM_GATES
from random_problems import ONE, X, Y, Z, turn, vector_of

from safeexec import SafeExecError, SafeExecWarning, dumps, loads
from safeexec.quimb import TNOptimizer, expectation, sweep
from safeexec.quimb._circuit.derivatives import Differentiable
from safeexec.quimb._circuit.duals import _PARTIALS
from safeexec.quimb._circuit.gates import Controlled, known_family

ISING = [("ZZ", (0, 1), 1.0), ("ZZ", (1, 2), 0.7), ("X", [0], -0.5), ("Y", [2], -0.3)]


def energy(circuit, terms):
    vector = vector_of(circuit)
    return (vector.conj() @ dense(terms, circuit.N) @ vector).real


def quiet(circuit, terms, **options):
    return TNOptimizer(circuit, expectation(terms), autodiff_backend="jax", progbar=False, **options)


def step(optimizer, point=None):
    return optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy() if point is None else point)


@pytest.mark.parametrize("label", sorted(PARAM_GATES))
def test_the_table_has_quimbs_matrices_and_their_slopes(label):
    rng, circuit = np.random.default_rng(1), qtn.Circuit(2)
    add(circuit, label, *range(GATE_SIZE[label]), dagger=True)
    daggered = circuit.psi["GATE_0"].fn
    points = rng.uniform(-20, 20, (3, ANGLES.get(label, 1)))
    for function in (PARAM_GATES[label], daggered, Controlled(PARAM_GATES[label], 1)):
        family = known_family(function, points[0])
        expected = np.array([np.ravel(function(point)) for point in points])
        entries, pull_back = family.linearise(points)
        assert entries == pytest.approx(expected, abs=1e-13)
        weights = np.linalg.lstsq(family.span.view(float).T, expected.view(float).T)[0]
        assert weights.T @ family.span == pytest.approx(expected, abs=1e-13)
        rows, shift = (
            rng.normal(size=(3, family.size, 2)).view(complex)[..., 0],
            rng.normal(size=points.shape),
        )
        rise = family.entries(points + 1e-6 * shift) - family.entries(points - 1e-6 * shift)
        assert (pull_back(rows) * shift).sum() == pytest.approx((rows * rise).sum().real / 2e-6, abs=1e-6)


@pytest.mark.parametrize("name", [*sorted(_PARTIALS), "abs"])
def test_dual_numbers_have_jaxs_slopes(name):
    def function(module, x):
        return getattr(module, name)(*(x[at : at + 1] for at in range(len(_PARTIALS.get(name, "x")))))

    point, found = np.array([0.7, 0.3]), np.zeros(2)
    ours = Differentiable(lambda x: [function(np, x)], point)
    _, inputs, values = ours._by_duals(point, ours(point), blanks=False)
    found[inputs] = values.real
    with jax.enable_x64(True):
        assert found == pytest.approx(np.ravel(jax.jacfwd(lambda x: function(jnp, x))(point)), rel=1e-14)


def filled(p):
    matrix = np.zeros((2, 2), dtype=complex)
    matrix[0, 0] = matrix[1, 1] = math.cos(p[0] / 2)
    matrix[1, 0] = np.sin(float(p[0]) / 2)
    matrix[0, 1] = -matrix[1, 0]
    return matrix


def listed(p):
    return np.array(
        [[np.cos(p[0] / 2), -np.sin(p[0] / 2)], [np.sin(p[0] / 2), np.cos(p[0] / 2)]], dtype=complex
    )


@pytest.mark.parametrize(
    "gate",
    [
        filled,
        listed,
        lambda p: listed(np.deg2rad(p * 180 / np.pi)).astype(complex),
        lambda p: do("cos", p[0] / 2) * ONE + do("imag", do("sin", p[0] / 2) * Y),
        lambda p: np.cos(p[0] / 2) * ONE + np.array([[0, -1], [1, 0]]) * np.array([np.exp(0.5j * p[0])]).imag,
        lambda p: np.diag([1, 1j]) @ turn(X, p[0]) @ np.diag([1, cmath.exp(complex(0, -math.pi / 2))]),
        jax.jit(lambda p: jnp.cos(p[0] / 2) * ONE - 1j * jnp.sin(p[0] / 2) * Y),
    ],
)
def test_a_rotation_has_its_slope_however_it_is_written(gate):
    circuit = qtn.Circuit(1)
    circuit.apply_gate_raw(PArray(gate, np.zeros(1)), [0], dagger=True)
    optimizer = quiet(circuit, [("X", [0], 1.0)])
    for angle in (0.0, 0.7):
        assert np.hstack(step(optimizer, [angle])) == pytest.approx(
            [-math.sin(angle), -math.cos(angle)], abs=1e-14
        )


def after_a_pair(function, parameter, qubits=2):
    circuit = qtn.Circuit(qubits)
    circuit.ry(1.1, 0)
    circuit.cx(0, 1)
    circuit.apply_gate_raw(PArray(function, np.array([parameter])), [0])
    return circuit


def decay(p):
    return (ONE + Z) / 2 + do("exp", -p[0] * 1e-8) * (ONE - Z) / 2


@pytest.mark.parametrize("rate", [0.0, 5e7])
def test_a_gate_that_is_unitary_only_at_zero_reaches_the_other_qubit(rate):
    # The pair is cos|00> + sin|11>, and the gate shrinks the second amplitude.
    ratio = (math.tan(0.55) * math.exp(-rate * 1e-8)) ** 2
    value, (slope,) = step(quiet(after_a_pair(decay, rate), [("Z", [1], 1.0)]))
    assert value == pytest.approx((1 - ratio) / (1 + ratio), abs=1e-14)
    assert slope == pytest.approx(4e-8 * ratio / (1 + ratio) ** 2, rel=1e-12)


def test_a_gate_that_stops_being_unitary_in_mid_run():
    def gate(p):
        return turn(Y, p[0]) @ (ONE + 0.3 * do("tanh", (abs(p[0] - 1) + p[0] - 1) ** 2) * Z)

    circuit, terms = after_a_pair(gate, 0.5), [("Z", [0], 1.0), ("Z", [1], 0.4)]
    optimizer = quiet(circuit, terms)
    for point in (0.6, 2.0):
        assert step(optimizer, [point])[0] == pytest.approx(energy(optimizer.get_tn_opt(), terms), abs=1e-13)
    result = sweep(circuit, terms)
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-13)


def test_a_unitary_gate_of_the_users_keeps_its_light_cone(capsys):
    circuit = after_a_pair(lambda p: turn(X, p[0]), 0.3, qubits=80)
    for qubit in range(1, 79):
        circuit.cx(qubit, qubit + 1)
    optimizer = TNOptimizer(circuit, expectation([("Z", [0], 1.0)]), autodiff_backend="jax")
    assert "state vector of 2 qubits" in capsys.readouterr().err
    assert step(optimizer)[0] == pytest.approx(math.cos(1.1) * math.cos(0.3))


@pytest.mark.parametrize(
    "gate", [np.diag([1, 1 - 9e-7]), np.array(quimb.Ry(0.4), "complex64") @ np.diag([1, 1 + 1e-10])]
)
def test_many_gates_that_are_nearly_unitary(gate):
    circuit, terms = after_a_pair(PARAM_GATES["RX"], 0.2), [("Z", [1], 1.0), ("X", [0], 1.0)]
    for _ in range(100):
        circuit.apply_gate_raw(gate, [0])
    assert step(quiet(circuit, terms))[0] == pytest.approx(energy(circuit, terms), abs=1e-13)
    result = sweep(circuit, terms, max_sweeps=1)
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-13)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    "cosine", [np.cos, jnp.cos, lambda x: scipy.special.cosdg(np.degrees(x))], ids=["NumPy", "JAX", "SciPy"]
)
def test_sweep_reaches_the_minimum_of_a_users_gates(scale, cosine):
    def gate(p):
        return cosine(p[0] * scale) * ONE - 1j * cosine(p[0] * scale - math.pi / 2) * Y

    circuit, terms = qtn.Circuit(2), [("Z", [0], 1.0), ("X", [0], 0.5), ("Z", [1], 0.3), ("X", [1], -0.8)]
    for qubit, tag in enumerate(["OWN", "SHARED"]):
        circuit.apply_gate_raw(PArray(gate, np.array([0.2 / scale])), [qubit], tags=tag)
    result = sweep(circuit, terms, shared_tags="SHARED", tol=1e-12, max_sweeps=2)
    assert result.loss == pytest.approx(-math.hypot(1, 0.5) - math.hypot(0.3, 0.8), abs=1e-11)
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-13)


def test_a_nearly_unitary_gate_in_a_wide_circuit_is_named():
    circuit = after_a_pair(PARAM_GATES["RX"], 0.2, qubits=12)
    circuit.apply_gate_raw(np.round(np.array(quimb.rand_uni(2, seed=1)), 10), [0])
    with pytest.warns(SafeExecWarning, match=r"qubits \(0,\) is nearly unitary.*polar"):
        quiet(circuit, [("Z", [0], 1.0)])


@pytest.mark.parametrize("contract", [False, "split-gate"])
def test_gates_in_32_bits_keep_the_light_cones_among_32_bit_angles(contract, capsys):
    def circuit(dtype):
        circuit = qtn.Circuit(40, gate_contract=contract)
        for qubit in range(40):
            circuit.ry(np.finfo(dtype).dtype.type(0.1 * qubit), qubit, parametrize=True)
        for qubit in range(0, 40, 2):
            circuit.apply_gate_raw(np.array(quimb.rand_uni(4, seed=qubit), dtype), [qubit, qubit + 1])
        return circuit

    loss = expectation([("ZZ", (5, 6), 1.0)])
    optimizer = TNOptimizer(circuit(np.complex64), loss, progbar=True)
    value, _ = optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy())
    assert "1 state vector of 4 qubits" in capsys.readouterr().err
    assert value == pytest.approx(loss(circuit(complex)), abs=1e-6)


def fixed(**options):
    circuit = qtn.Circuit(**options)
    circuit.ry(1, 0, tags="FIRST", gate_round=3)
    circuit.apply_gate("CRX", 0.7, 0, 1, dagger=True, tags="SECOND")
    circuit.apply_gate("U3", 0.1, 0.2, 0.3, 2, transpose=True)
    circuit.swap(0, 2)
    circuit.apply_gate("RY", 0.4, 2, controls=[0, 1])
    circuit.rzz(0.0, 1, 2)
    return circuit


@pytest.mark.parametrize(
    "options", [{"N": 4}, {"psi0": qtn.MPS_computational_state("101")}, {"psi0": fixed(N=3).psi}]
)
def test_a_fixed_circuit_is_freed_and_otherwise_kept(options):
    circuit = fixed(**options)
    optimizer = quiet(circuit, ISING)
    for freed in (optimizer.get_tn_opt(), sweep(circuit, ISING, max_sweeps=0).circuit):
        assert list(freed.get_params()) == [0, 1, 2, 4, 5]
        assert state(freed) == pytest.approx(state(circuit), abs=1e-14)
        assert set(freed.psi.tags) == set(circuit.psi.tags)
    best = optimizer.optimize(30)
    assert optimizer.res.fun == pytest.approx(energy(best, ISING), abs=1e-13)
    assert not circuit.get_params()
    assert quiet(circuit, ISING, tags=["ROUND_3", "SECOND"]).d == 2


def test_the_gates_of_a_freed_circuit_can_be_applied_again():
    circuit = qtn.Circuit.from_gates([("H", 0), ("H", 1)], N=3)
    circuit.apply_gate("RY", 0.4, 2, controls=[1, 0])
    circuit.apply_gate("RXX", 0.3, 0, 1, controls=[2])
    result = loads(dumps(sweep(circuit, ISING, max_sweeps=1)))
    gates = result.circuit.gates
    assert [(gate.label, gate.qubits) for gate in gates[2:]] == [("CCRY", (1, 0, 2)), ("CRXX", (2, 0, 1))]
    for again in (gates, [gate.copy_with(parametrize=False) for gate in gates]):
        optimizer = quiet(qtn.Circuit.from_gates(again), ISING)
        assert (optimizer.d, step(optimizer)[0]) == (2, pytest.approx(result.loss, abs=1e-13))


def test_a_fixed_circuit_is_freed_for_any_loss():
    circuit = qtn.Circuit.from_gates([("RY", 0.6, 0), ("CX", 0, 1)])
    optimizer = TNOptimizer(
        circuit, lambda one: abs(one.psi.to_dense()[0, 0]) ** 2, autodiff_backend="jax", progbar=False
    )
    assert np.hstack(step(optimizer)) == pytest.approx([math.cos(0.3) ** 2, -math.sin(0.6) / 2], abs=1e-14)


def test_a_gate_that_quimb_has_contracted_cannot_be_freed():
    with pytest.raises(SafeExecError, match=r"Gate 0 \(RY.*contract=False"):
        sweep(qtn.Circuit.from_gates([("RY", 0.6, 0), ("CX", 0, 1)], gate_contract=True), [("Z", [0], 1)])


@pytest.mark.parametrize("way", ["dagger", "transpose"])
def test_a_unitary_fit_applies_each_gate_as_quimb_did(way):
    circuit, target = qtn.Circuit(2), np.array(quimb.rand_uni(4, seed=1))
    add(circuit, "U3", 0, **{way: True})
    circuit.apply_gate("CU3", 0.3, 0.4, 0.5, 1, 0, **{way: True})
    circuit.apply_gate_raw(quimb.rand_uni(2, seed=2), [1], **{way: True})
    result = sweep(circuit, target=target, max_sweeps=1)
    unitary = np.asarray(result.circuit.get_uni().to_dense())
    assert result.loss == pytest.approx(1 - abs(np.vdot(target, unitary) / 4) ** 2, abs=1e-13)
