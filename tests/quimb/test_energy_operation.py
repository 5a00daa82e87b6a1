"""`expectation` within a larger loss and under JAX's transformations, against a dense vector."""

import counting
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import dense, energy
from quimb.tensor.array_ops import PArray

import safeexec
from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, expectation, sweep
from safeexec.quimb._energy import circuit_energies

TERMS = [("XZ", (0, 1), 0.7), ("ZZ", (1, 2), -1.1), ("X", [2], 0.4), ("", (), 2.0)]
OTHER = [("XX", (0, 2), 0.3), ("Z", [1], 1.0)]
POINT = np.array([0.3, -0.8, 1.1, 0.5])
X, Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64():
        yield


def circuit_at(angles):
    circuit = qtn.Circuit(3)
    for qubit in range(3):
        circuit.ry(0.0, qubit, parametrize=True)
    circuit.cx(0, 1)
    circuit.cz(1, 2)
    circuit.ry(0.0, 1, parametrize=True)
    circuit.set_params({gate: angles[at : at + 1] for at, gate in enumerate((0, 1, 2, 5))})
    return circuit


def dense_energy(angles, terms=TERMS):
    """The same energy for NumPy, and for complex angles, which give its derivatives to rounding."""
    a, b, c, d = (np.array([[np.cos(t), -np.sin(t)], [np.sin(t), np.cos(t)]]) for t in angles / 2)
    vector = np.kron(np.kron(a, b), c)[:, 0][[0, 1, 2, 3, 6, 7, 4, 5]] * [1, 1, 1, -1, 1, 1, 1, -1]
    vector = np.kron(np.kron(np.eye(2), d), np.eye(2)) @ vector
    return vector @ np.real(dense(terms, 3)) @ vector


def gradient_of(function, point):
    return np.array([function(point + 1e-20j * row).imag / 1e-20 for row in np.eye(len(point))])


def hessian_of(function, point):
    steps = 1e-5 * np.eye(len(point))
    return (
        np.array([gradient_of(function, point + s) - gradient_of(function, point - s) for s in steps]) / 2e-5
    )


def measured(angles):
    return expectation(TERMS)(circuit_at(angles))


def quiet(target, loss, **options):
    return TNOptimizer(target, loss, progbar=False, **options)


def assert_step(optimizer, function, point=POINT):
    value, gradient = ising.step(optimizer)
    assert value == pytest.approx(function(point), abs=1e-12)
    assert gradient == pytest.approx(gradient_of(function, point), abs=1e-12)


def test_jaxs_first_derivatives():
    expected = pytest.approx(gradient_of(dense_energy, POINT), abs=1e-12)
    for derivative in (jax.grad(measured), jax.jit(jax.grad(measured)), jax.jacfwd(measured)):
        assert np.asarray(derivative(POINT)) == expected


@pytest.mark.slow
def test_jaxs_second_derivatives_and_batches():
    assert np.asarray(jax.jit(jax.hessian(measured))(POINT)) == pytest.approx(
        hessian_of(dense_energy, POINT), abs=1e-8
    )
    points = np.array([POINT, -2 * POINT])
    assert np.asarray(jax.jit(jax.vmap(measured))(points)) == pytest.approx(list(map(dense_energy, points)))


@pytest.mark.slow
def test_32_bit_angles_give_a_32_bit_energy():
    with jax.enable_x64(False):
        value = jax.jit(measured)(np.float32(POINT))
    assert (value.dtype, value) == (np.float32, pytest.approx(dense_energy(POINT), abs=1e-5))


@pytest.mark.slow
def test_a_frozen_program_and_a_worker_give_the_same_energy(pool):
    expected = pytest.approx(dense_energy(POINT), abs=1e-12)
    assert safeexec.freeze(measured, POINT)(POINT) == expected
    assert pool.submit(jax.jit(measured), POINT).result() == expected


def test_a_direct_call_has_64_bits_whatever_jaxs_setting():
    def rotation(params):
        return jnp.cos(params[0] / 2) * np.eye(2) - jnp.sin(params[0] / 2) * (Z @ X)

    with jax.enable_x64(False):
        circuit = qtn.Circuit(2)
        circuit.ry(0, 0, parametrize=True)
        circuit.ry(0.7, 1, parametrize=True)
        circuit.apply_gate_raw(PArray(rotation, np.array([0.3])), [1], contract=False)
        assert expectation([("Z", [0], 1), ("Z", [1], 1)])(circuit) == pytest.approx(1 + np.cos(1), abs=1e-14)


def nonlinear(first, second):
    return first * second + (second - 0.2) ** 2


def two_energies(state):
    return nonlinear(expectation(TERMS)(state), expectation(OTHER)(state))


def two_dense_energies(angles):
    return nonlinear(dense_energy(angles), dense_energy(angles, OTHER))


def test_two_energies_share_one_operation_and_nothing_is_compiled(monkeypatch):
    calls, linearise = [], circuit_energies.CircuitEnergies.linearise
    monkeypatch.setattr(
        circuit_energies.CircuitEnergies, "linearise", lambda *given: calls.append(1) or linearise(*given)
    )
    optimizer = quiet(circuit_at(POINT), two_energies)
    with counting.compiles() as compiled:
        assert_step(optimizer, two_dense_energies)
    assert len(calls) == 1
    assert [name for name in compiled if name != "jit(stage)"] == []
    with jax.checking_leaks():
        gradient = jax.jit(jax.grad(lambda angles: two_energies(circuit_at(angles))))(POINT)
    assert np.asarray(gradient) == pytest.approx(gradient_of(two_dense_energies, POINT), abs=1e-12)
    assert len(calls) == 2
    direction = np.arange(4.0)
    assert optimizer.vectorized_hessp(POINT, direction) == pytest.approx(
        hessian_of(two_dense_energies, POINT) @ direction, abs=1e-7
    )


def test_two_energies_without_a_compile():
    gradient = jax.grad(lambda angles: two_energies(circuit_at(angles)))(POINT)
    assert np.asarray(gradient) == pytest.approx(gradient_of(two_dense_energies, POINT), abs=1e-12)


def test_energies_of_different_states_stay_apart():
    def loss(state):
        flipped = state.copy()
        flipped.x(1)
        return expectation(OTHER)(state) * expectation(OTHER[1:])(flipped)

    assert_step(
        quiet(circuit_at(POINT), loss), lambda x: -dense_energy(x, OTHER) * dense_energy(x, OTHER[1:])
    )


@pytest.mark.slow
def test_energies_on_a_wide_circuit_keep_their_light_cones():
    circuit, terms = ising.ansatz(40, 1), [[("Z", [q], 1.0)] for q in (0, 20, 39)]
    steps = [ising.step(quiet(circuit, expectation(own))) for own in terms]
    value, gradient = ising.step(quiet(circuit, lambda state: sum(expectation(t)(state) ** 2 for t in terms)))
    assert value == pytest.approx(sum(own**2 for own, _ in steps))
    assert gradient == pytest.approx(sum(2 * own * slopes for own, slopes in steps))


@pytest.mark.slow
def test_workers_change_no_digit(pool):
    here, there = (ising.step(quiet(circuit_at(POINT), two_energies, executor=ex)) for ex in (None, pool))
    assert (here[0], list(here[1])) == (there[0], list(there[1]))


@pytest.mark.slow
def test_an_energy_within_a_loop_is_right_for_each_hamiltonian():
    for terms in (TERMS, OTHER):

        def loss(tree, terms=terms):
            return jax.lax.map(lambda angles: expectation(terms)(circuit_at(angles)), tree["x"][None]).sum()

        with pytest.warns(safeexec.SafeExecWarning, match="calls back"):
            assert_step(quiet({"x": POINT}, loss), lambda x, terms=terms: dense_energy(x, terms))


def test_coefficients_are_optimised_with_the_angles():
    def terms_of(field, coupling):
        return [*TERMS, ("X", [0], field), ("X", [1], field), ("ZZ", (0, 2), coupling**2), ("", (), field)]

    def loss(tree):
        return expectation(terms_of(*tree["numbers"]))(tree["circuit"])

    def expected(x):
        pieces = [dense_energy(x[:4], [term]) for term in terms_of(1, 1)[len(TERMS) :]]
        return dense_energy(x[:4]) + np.dot(pieces, [x[4], x[4], x[5] ** 2, x[4]])

    optimizer = quiet({"circuit": circuit_at(POINT), "numbers": np.array([0.4, -0.6])}, loss)
    assert_step(optimizer, expected, np.append(POINT, [0.4, -0.6]))


@pytest.mark.parametrize(
    "make", [lambda: circuit_at(POINT), lambda: qtn.MPS_rand_state(3, 2, seed=1, dtype=complex)]
)
def test_derivatives_by_a_coefficient_and_by_a_matrix(make):
    state, matrix = make(), np.asarray(quimb.rand_herm(4, seed=1))

    def loss(field):
        return expectation([*TERMS, ("Y", [1], field)])(state) + expectation({(2, 0): field * matrix})(state)

    expected = expectation([("Y", [1], 1)])(state) + expectation({(2, 0): matrix})(state)
    assert jax.jit(jax.grad(loss))(0.4) == pytest.approx(expected, abs=1e-12)


def test_what_cannot_be_traced_is_refused():
    circuit = circuit_at(POINT)
    for run, message in [
        (lambda x: sweep(circuit, [("X", [0], x)]), "traced coefficient"),
        (lambda x: expectation(x * np.eye(64))(ising.ansatz(6, 1)), "scale its energy"),
        (lambda x: expectation(qtn.MPO_ham_heis(3).multiply(x, spread_over=1)), "scale its energy"),
    ]:
        with pytest.raises(SafeExecError, match=message):
            jax.eval_shape(run, 1.0)


def test_a_circuit_without_free_gates_is_a_constant():
    fixed, measure = (
        qtn.Circuit.from_gates([("RY", 0.6, 0), ("CX", 0, 1), ("RY", 1.2, 2)]),
        expectation(TERMS),
    )
    optimizer = quiet(
        circuit_at(POINT), lambda own, other: measure(own) - measure(other), loss_constants={"other": fixed}
    )
    assert_step(optimizer, lambda x: dense_energy(x) - energy(fixed, TERMS))


class Doubled:
    def __init__(self, measure):
        self.measure = measure

    def __call__(self, state):
        return 2 * self.measure(state)


@pytest.mark.parametrize("route", ["norm_fn", "list", "closure", "object", "keyword"])
def test_terms_are_read_when_an_optimiser_is_made_or_reset(route):
    terms = list(TERMS)
    measure = expectation(terms)
    loss, options, factor = {
        "norm_fn": (measure, {"norm_fn": lambda state: state}, 1),
        "list": ([measure, measure], {}, 2),
        "closure": (lambda state: 2 * measure(state), {}, 2),
        "object": (Doubled(measure), {}, 2),
        "keyword": (lambda state, by: by(state), {"loss_kwargs": {"by": measure}}, 1),
    }[route]
    optimizer = quiet(circuit_at(POINT), loss, **options)
    terms[:] = OTHER
    assert_step(optimizer, lambda x: factor * dense_energy(x))
    optimizer.reset()
    terms[:] = TERMS
    assert_step(optimizer, lambda x: factor * dense_energy(x, OTHER))


@pytest.mark.parametrize(
    "make", [lambda: ising.ansatz(3, 1), lambda: 3 * qtn.MPS_rand_state(3, 2, dtype=complex, seed=1)]
)
def test_a_state_stands_for_its_projector(make):
    other = make()
    vector = np.ravel(other.to_dense())
    projector = np.outer(vector, vector.conj()) / np.vdot(vector, vector)
    for target in (ising.ansatz(3, 1, seed=2), qtn.MPS_rand_state(3, 2, dtype=complex, seed=2)):
        assert expectation(other)(target) == pytest.approx(expectation(projector)(target), abs=1e-12)
        found, expected = (
            quiet(
                target,
                lambda state, terms: expectation(TERMS)(state) + 3 * expectation(terms)(state),
                loss_constants={"terms": terms},
            )
            for terms in (other, projector)
        )
        assert np.hstack(ising.step(found)) == pytest.approx(np.hstack(ising.step(expected)), abs=1e-12)
    with pytest.raises(SafeExecError, match="3 qubits"):
        expectation(other)(ising.ansatz(4, 1))


def test_an_overlap_on_a_wide_circuit_is_contracted():
    circuit, angles = qtn.Circuit(40), np.linspace(0.1, 0.4, 40)
    for qubit, angle in enumerate(angles):
        circuit.rx(angle, qubit, parametrize=True)
    value, gradient = ising.step(quiet(circuit, expectation(qtn.MPS_computational_state("1" + "0" * 39))))
    angles[0] -= np.pi
    assert value == pytest.approx(np.cos(angles / 2).prod() ** 2)
    assert gradient == pytest.approx(-value * np.tan(angles / 2))
