"""`expectation` on an MPS and on other networks whose tensors move."""

import ising
import jax
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import dense

from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, _threads, expectation
from safeexec.quimb._energy import traced
from safeexec.quimb._hamiltonian.automaton import automaton_of
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._network import mps

SITES = 6


def decaying(sites):
    """The sum of Z Z / 2**distance over all pairs."""
    eye, z, zero = np.eye(2), np.diag([1.0, -1]), np.zeros((2, 2))
    array = np.array([[eye, z / 2, zero], [zero, eye / 2, z], [zero, zero, eye]])
    return qtn.MatrixProductOperator([array[0], *[array] * (sites - 2), array[:, -1]])


HAMILTONIANS = {
    "MPO": lambda: qtn.MPO_ham_heis(SITES, bz=0.3),
    "cyclic MPO": lambda: qtn.MPO_ham_heis(SITES, cyclic=True),
    "decaying MPO": lambda: decaying(SITES),
    "complex MPO": lambda: qtn.MPO_rand_herm(SITES, 3, dtype=complex, seed=1),
    "strings": lambda: [("XYZZ", (5, 0, 2, 3), 0.5), ("YY", (0, 1), 1), ("Y", [4], -1), ("", (), 3)],
    "matrices": lambda: {(4, 0, 2): quimb.rand_herm(8, seed=1), (1, 2): quimb.rand_herm(4, seed=2)},
    "dense": lambda: np.asarray(quimb.rand_herm(2**SITES, seed=1)),
}


def matrix_of(terms, qubits):
    if isinstance(terms, list | dict):
        return np.asarray(dense(terms, qubits))
    return np.asarray(terms.to_dense() if hasattr(terms, "to_dense") else terms)


def quiet(state, terms, **options):
    return TNOptimizer(state, expectation(terms), progbar=False, **options)


def assert_as_dense(state, terms, **options):
    """The value, and the slope in one direction."""
    optimizer, matrix = quiet(state, terms, **options), matrix_of(terms, state.nsites)
    point, (value, gradient) = optimizer.vectorizer.vector.copy(), ising.step(optimizer)
    step = 1e-6 * np.random.default_rng(0).normal(size=len(point))

    def dense_energy(moved):
        optimizer.vectorizer.vector[:] = moved
        vector = np.asarray(optimizer.get_tn_opt().to_dense(optimize="greedy")).ravel()
        return np.vdot(vector, matrix @ vector).real / np.vdot(vector, vector).real

    assert [value, expectation(terms)(state)] == pytest.approx([dense_energy(point)] * 2, abs=1e-12)
    assert 2 * gradient @ step == pytest.approx(dense_energy(point + step) - dense_energy(point - step), 1e-6)


@pytest.mark.slow_on("dense", "matrices", "cyclic MPO")
@pytest.mark.parametrize("form", HAMILTONIANS)
@pytest.mark.parametrize(("cyclic", "dtype"), [(False, float), (True, complex)])
def test_an_mps_has_the_energy_of_its_vector(form, cyclic, dtype):
    assert_as_dense(qtn.MPS_rand_state(SITES, 3, cyclic=cyclic, dtype=dtype, seed=1), HAMILTONIANS[form]())


def test_an_operator_with_many_channels_stays_sparse(monkeypatch):
    monkeypatch.setattr(mps, "_MOST_DENSE_CHANNELS", 8)
    random = np.random.default_rng(0)
    terms = [("".join(random.choice(list("XYZ"), SITES)), range(SITES), random.normal()) for _ in range(30)]
    calls, by_numpy = [], mps.Sweep._by_numpy
    monkeypatch.setattr(mps.Sweep, "_by_numpy", lambda *given: calls.append(1) or by_numpy(*given))
    monkeypatch.setattr(mps, "_SPARSE_SHARE", 0.5)
    assert_as_dense(qtn.MPS_rand_state(SITES, 3, cyclic=True, seed=1), terms)
    assert calls


def test_unusual_chains():
    terms, mixed = [("XZ", (0, 1), 1.0), ("Y", [1], 0.5)], qtn.MPS_rand_state(4, 3, seed=1)
    mixed[1].modify(data=mixed[1].data * np.exp(1j * np.arange(3)).reshape(3, 1, 1))
    mixed[2].transpose_(*mixed[2].inds[::-1])
    assert_as_dense(mixed, terms, constant_tags=["I1"])
    assert_as_dense(qtn.MPS_rand_state(2, 3, cyclic=True, seed=1, normalize=False), terms)
    assert_as_dense(qtn.MPS_rand_state(3, 1, seed=1), terms)
    assert_as_dense(qtn.MPS_rand_state(1, 1, seed=1), [("X", [0], 1.0)])
    with pytest.raises(SafeExecError, match="norm"):
        expectation(terms)(mixed.multiply_each(0))


def test_a_wide_ring_is_swept_in_pieces_and_threads_change_no_digit(monkeypatch):
    state, terms = qtn.MPS_rand_state(SITES, 10, cyclic=True, seed=1), qtn.MPO_ham_heis(SITES, cyclic=True)
    assert_as_dense(state, terms)
    steps = []
    for threads in (1, 3):
        monkeypatch.setattr(_threads, "available", lambda threads=threads: threads)
        value, gradient = ising.step(quiet(state, terms))
        steps.append([value, *gradient])
    assert steps[0] == steps[1]


def test_a_long_chain_needs_no_normalising(capsys):
    state, terms = qtn.MPS_rand_state(60, 4, seed=1), qtn.MPO_ham_heis(60)
    bra, operator, ket = qtn.tensor_network_align(state.H, terms, state)
    expected = (bra | operator | ket) ^ slice(0, 60)
    for factor in (1e-3, 1e3):
        assert expectation(terms)(state.multiply_each(factor)) == pytest.approx(expected, abs=1e-10)
    ising.step(TNOptimizer(state, expectation(terms)))
    assert "1 sweep along an MPS of 60 sites" in capsys.readouterr().err


@pytest.mark.parametrize(("cyclic", "channels"), [(False, 5), (True, 8)])
def test_local_terms_take_as_many_channels_at_any_length(cyclic, channels):
    for sites in (10, 100):
        terms = read_hamiltonian(qtn.ham_1d_heis(sites, cyclic=cyclic), range(sites)).terms
        assert max(automaton_of(terms, sites).bonds) == channels


@pytest.mark.slow
def test_hessian_products_on_an_mps():
    optimizer = quiet(qtn.MPS_rand_state(4, 2, cyclic=True, seed=1), qtn.MPO_ham_heis(4))
    point, direction = optimizer.vectorizer.vector.copy(), np.cos(np.arange(optimizer.d))
    above, below = (
        optimizer.vectorized_value_and_grad(point + s * direction)[1].copy() for s in (1e-6, -1e-6)
    )
    assert optimizer.vectorized_hessp(point, direction) == pytest.approx((above - below) / 2e-6, abs=1e-6)


def test_a_small_peps_has_the_energy_of_its_vector():
    matrix = np.asarray(quimb.ham_heis(SITES, b=0.3))
    assert_as_dense(qtn.PEPS.rand(2, 3, 2, seed=1), matrix)


@pytest.mark.parametrize("form", ["strings", "matrices", "cyclic MPO"])
def test_one_tree_measures_all_strings(form, monkeypatch, capsys):
    monkeypatch.setattr(traced, "_MOST_DENSE_QUBITS", 0)
    state = qtn.TN_from_edges_rand([(0, 1), (0, 2), (0, 3), (3, 4), (4, 5), (5, 2)], 2, 2, 1, dtype=complex)
    state.contract_tags_(["I3", "I4"])
    assert_as_dense(state, HAMILTONIANS[form](), constant_tags=["I2"])
    ising.step(TNOptimizer(state, expectation(HAMILTONIANS[form]())))
    assert "1 contraction for all terms" in capsys.readouterr().err


@pytest.mark.slow
def test_a_long_strip_is_contracted_once_for_all_terms():
    strip, terms = qtn.PEPS.rand(17, 2, 2, seed=1), qtn.ham_2d_heis(17, 2)
    params, skeleton = qtn.pack(strip)

    def loss(params):
        return expectation(terms)(qtn.unpack(params, skeleton))

    products = str(jax.make_jaxpr(loss)(params)).count("dot_general")
    assert products < 10 * strip.num_tensors
    expected = strip.compute_local_expectation_exact(terms.terms, normalized=True, optimize="greedy")
    assert [ising.step(quiet(strip, terms))[0], expectation(terms)(strip)] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_a_network_that_cannot_fit_is_refused_with_its_size():
    peps = qtn.PEPS.rand(9, 9, 4, seed=1)
    with pytest.raises(SafeExecError, match=r"needs \S+ GiB of memory"):
        ising.step(quiet(peps, qtn.ham_2d_heis(9, 9)))
    ring = quiet(qtn.MPS_rand_state(4, 300, cyclic=True, seed=1, normalize=False), [("Z", [0], 1)])
    with pytest.raises(SafeExecError, match=r"MPS of 4 sites needs \S+ GiB"):
        ring.vectorized_hessp(ring.vectorizer.vector, ring.vectorizer.vector)


@pytest.mark.parametrize(("bits", "sites", "factor"), [(64, 8, 1e60), (32, 30, 30.0), (64, 30, 1e-20)])
@pytest.mark.slow
def test_a_fidelity_of_states_whose_norms_overflow(bits, sites, factor):
    dtype = f"complex{2 * bits}"
    state = qtn.MPS_rand_state(sites, 2, dtype=dtype, seed=1)
    other = (state + 0.5 * qtn.MPS_rand_state(sites, 2, dtype=dtype, seed=2)).astype(dtype)
    expected = abs(other.H @ state) ** 2 / abs(other.H @ other)
    scaled = [one.copy() for one in (state, other)]
    for one in scaled:
        one.apply_to_arrays(lambda array: array * factor)
    tolerance = 1e-11 if bits == 64 else 1e-4
    assert expectation(scaled[1])(scaled[0]) == pytest.approx(expected, rel=tolerance)

    def step(state, other):
        optimizer = TNOptimizer(state, expectation(other), progbar=False)
        value, gradient = optimizer.vectorized_value_and_grad(point := optimizer.vectorizer.vector.copy())
        return value, gradient * point

    value, gradient = step(*scaled)
    assert value == pytest.approx(expected, rel=tolerance)
    assert gradient == pytest.approx(step(state, other)[1], abs=tolerance)
