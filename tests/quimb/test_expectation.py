"""`expectation` as the loss of safeexec's optimiser and of quimb's."""

import contextlib
import functools
import re

import cotengra
import counting
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import (
    add,
    add_layer,
    dense,
    energy,
    grid,
    mixed_circuit,
    qaoa_ring,
    random_terms,
    too_wide,
)
from quimb.tensor.array_ops import PArray

import safeexec
from safeexec import SafeExecError, SafeExecWarning
from safeexec.quimb import TNOptimizer, _memory_limit, expectation, sweep
from safeexec.quimb._contracting import paths
from safeexec.quimb._energy import routes
from safeexec.quimb._statevector.native import Workspace

TERMS = random_terms(1, (4, 0), (2, 0, 3))


@pytest.fixture
def double():
    with jax.enable_x64():
        yield


def quiet(target, terms, cls=TNOptimizer, optimize=None, **options):
    return cls(target, expectation(terms, optimize), progbar=False, **options)


def by_hand(target, terms, **options):
    """quimb's optimiser on a dense loss, without a compile."""
    matrix = np.asarray(dense(terms, getattr(target, "N", None) or target.nsites))

    def loss(state):
        vector = getattr(state, "psi", state).to_dense(optimize="greedy").ravel()
        return (vector.conj() @ matrix @ vector).real / (vector.conj() @ vector).real

    return qtn.TNOptimizer(target.copy(), loss, progbar=False, **options)


def assert_same_step(found, expected, tolerance=1e-10):
    assert found.vectorizer.vector == pytest.approx(expected.vectorizer.vector)
    (value, gradient), (right_value, right_gradient) = ising.step(found), ising.step(expected)
    assert value == pytest.approx(right_value, abs=tolerance)
    assert gradient == pytest.approx(right_gradient, abs=tolerance)


def small():
    circuit = qtn.Circuit(3)
    add_layer(circuit, "RY", tags="FIRST")
    circuit.cz(0, 1)
    add(circuit, "RXX", 2, 1)
    add(circuit, "RZ", 0)
    return circuit


SMALL_TERMS = [("XZ", (0, 1), 0.7), ("YY", (1, 2), -1.1), ("Z", [2], 0.4), ("", (), 2.0)]


def test_the_value_and_gradient_are_those_of_a_dense_loss_in_both_optimisers(double):
    circuit = small()
    expected = by_hand(circuit, SMALL_TERMS)
    assert_same_step(quiet(circuit, SMALL_TERMS), expected)
    assert_same_step(quiet(circuit.copy(), SMALL_TERMS, qtn.TNOptimizer), expected)


def test_tags_on_a_network_in_both_optimisers(double):
    psi, options = small().psi, {"tags": ["RXX", "FIRST"], "shared_tags": ["FIRST"]}
    expected = by_hand(psi, SMALL_TERMS, **options)
    for target, cls in ((psi, TNOptimizer), (small(), TNOptimizer), (psi, qtn.TNOptimizer)):
        assert_same_step(quiet(target, SMALL_TERMS, cls, **options), expected)


def test_quimbs_optimiser_in_single_precision():
    circuit = mixed_circuit()
    assert ising.step(quiet(circuit.copy(), TERMS, qtn.TNOptimizer))[0] == pytest.approx(
        energy(circuit, TERMS), abs=1e-5
    )


def test_a_contraction_under_quimbs_optimiser(double):
    circuit, terms = qtn.Circuit(24), [("Z" * 24, range(24), 1.0)]
    add_layer(circuit, "RY")
    assert_same_step(quiet(circuit.copy(), terms, qtn.TNOptimizer), quiet(circuit, terms))


def test_a_run_converges_in_double_precision_and_leaves_its_input_alone():
    circuit, terms = ising.ansatz(4, 2), ising.hamiltonian(4)
    before = circuit.get_params()
    optimizer = quiet(circuit, terms)
    best = optimizer.optimize(300, tol=1e-13)
    assert type(best) is qtn.Circuit
    assert energy(best, terms) == pytest.approx(optimizer.res.fun, abs=1e-12)
    assert optimizer.res.fun == pytest.approx(quimb.groundenergy(dense(terms, 4)), abs=0.02)
    assert all(after is before[number] for number, after in circuit.get_params().items())


def test_shared_tags_on_a_circuit():
    circuit, terms = qaoa_ring()
    optimizer = quiet(circuit, terms, shared_tags=["GAMMA", "BETA"])
    best = optimizer.optimize(50)
    assert optimizer.d == len({float(params[0]) for params in best.get_params().values()}) == 2
    assert energy(best, terms) == pytest.approx(-3)


@pytest.mark.parametrize(
    ("options", "moved"), [({"tags": "RXX"}, {4}), ({"constant_tags": ["FIRST", "CZ"]}, {4, 5})]
)
def test_tags_on_a_circuit_with_any_loss(options, moved, double):
    circuit, loss = small(), expectation(SMALL_TERMS)
    for function in (loss, lambda state: 2 * loss(state)):
        best = TNOptimizer(circuit, function, progbar=False, **options).optimize(2)
        assert {n for n, angles in best.get_params().items() if angles != circuit.gates[n].params} == moved


def test_named_parameters_come_first_as_in_quimb():
    circuit = small()
    circuit.register_named_params({"angle": 0.3}, {0: ["2 * angle"], 4: ["angle ** 2"]})
    optimizer, params = quiet(circuit, SMALL_TERMS), circuit.get_params()
    assert list(optimizer.vectorizer.vector) == [value.item() for value in params.values()]

    def shifted(key, shift):
        moved = circuit.copy()
        moved.set_params({key: params[key] + shift})
        return energy(moved, SMALL_TERMS)

    slopes = [(shifted(key, 1e-5) - shifted(key, -1e-5)) / 2e-5 for key in params]
    assert ising.step(optimizer)[1] == pytest.approx(slopes, abs=1e-8)
    assert energy(optimizer.optimize(2), SMALL_TERMS) == pytest.approx(optimizer.res.fun)


def test_nothing_is_traced_or_compiled_for_new_coefficients():
    circuit, terms = ising.ansatz(8, 2), ising.hamiltonian(8)
    traces = []

    def listen(event, seconds, **_):
        traces.extend([event] if "trace" in event else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    with counting.compiles() as compiled, contextlib.ExitStack() as stack:
        stack.callback(jax.monitoring.unregister_event_duration_listener, listen)
        optimizer = quiet(circuit, terms)
        values = [ising.step(optimizer)[0]]
        terms.update(ising.hamiltonian(8, 2.0))
        optimizer.reset()
        values += ising.step(optimizer)[0], ising.step(quiet(circuit, ising.hamiltonian(8, 3.0)))[0]
        assert (compiled, traces) == ([], [])
        jax.make_jaxpr(lambda x: x + 1)(1)
        assert traces
    assert values == pytest.approx([energy(circuit, ising.hamiltonian(8, field)) for field in (0.5, 2, 3)])


def test_reset_to_another_circuit():
    optimizer = quiet(ising.ansatz(5, 1), TERMS)
    for circuit, options in ((ising.ansatz(5, 1, seed=2), {"constants": False}), (mixed_circuit(), {})):
        optimizer.reset(circuit, **options)
        assert ising.step(optimizer)[0] == pytest.approx(energy(circuit, TERMS))


def test_a_stored_optimiser_goes_on():
    optimizer = quiet(small(), SMALL_TERMS)
    optimizer.optimize(2)
    assert_same_step(safeexec.loads(safeexec.dumps(optimizer)), optimizer, 0)


def test_hessian_products(double):
    optimizer = quiet(small(), SMALL_TERMS)
    point, direction = optimizer.vectorizer.vector.copy(), np.arange(optimizer.d) / 5
    above, below = (
        optimizer.vectorized_value_and_grad(point + s * direction)[1].copy() for s in (1e-5, -1e-5)
    )
    assert optimizer.vectorized_hessp(point, direction) == pytest.approx((above - below) / 2e-5, abs=1e-7)


def with_users_gate():
    circuit = small()
    circuit.apply_gate_raw(PArray(lambda x: jnp.diag(jnp.exp(1j * x**2)), [0.3, 0.8]), [1])
    add(circuit, "RX", 1)
    return circuit, by_hand(circuit.psi, SMALL_TERMS, constant_tags=["PSI0", "CZ"])


def with_lossy_gate():
    circuit = small()
    circuit.apply_gate_raw(np.array([[1, 0.2], [0, 0.5]]), [1])
    add(circuit, "RX", 1)
    return circuit, by_hand(circuit, SMALL_TERMS)


def with_free_tensors():
    state = qtn.MPS_rand_state(3, 2, dtype=complex, seed=1)
    return state, by_hand(state, SMALL_TERMS)


@pytest.mark.parametrize("make", [with_users_gate, with_lossy_gate, with_free_tensors])
def test_states_that_need_jaxs_derivatives(make, double):
    target, expected = make()
    assert_same_step(quiet(target, SMALL_TERMS), expected)


def test_the_state_of_an_earlier_circuit_stays_fixed():
    circuit = qtn.Circuit(psi0=ising.ansatz(5, 1).psi)
    add_layer(circuit, "RX")
    optimizer = quiet(circuit, TERMS)
    best = optimizer.optimize(3)
    assert (optimizer.d, list(best.get_params())) == (5, [0, 1, 2, 3, 4])
    assert optimizer.losses[0] == pytest.approx(energy(circuit, TERMS))
    assert optimizer.res.fun == pytest.approx(energy(best, TERMS))


QASM = 'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[2];\nh q[0];\nrx(0.3) q[1];\ncx q[0],q[1];\n'


@pytest.mark.parametrize(
    "circuit",
    [qtn.circ_qaoa({(0, 1): 1.0}, 1, [0.3], [0.4]), qtn.Circuit.from_openqasm2_str(QASM)],
    ids=["QAOA", "QASM"],
)
def test_a_circuit_without_free_parameters_has_its_angles_freed(circuit):
    terms = [("ZZ", (0, 1), 1)]
    for run in (
        lambda: quiet(circuit.psi, terms, tags="RX"),
        lambda: quiet(circuit.copy(), terms, qtn.TNOptimizer).optimize(1),
    ):
        with pytest.raises(SafeExecError, match="no free parameter"):
            run()
    assert expectation(terms)(circuit) == pytest.approx(energy(circuit, terms))
    assert energy(quiet(circuit, terms).optimize(50), terms) == pytest.approx(-1)
    assert sweep(circuit, terms).loss == pytest.approx(-1)


@functools.cache
def wide():
    return ising.ansatz(40, 2), ising.hamiltonian(40)


@pytest.mark.slow_on("dask", "spawn", "loky", "multiprocessing", "fork")
def test_an_executor_changes_no_digit(ex):
    before = ex.stats().tasks
    assert_same_step(quiet(*wide(), executor=ex), quiet(*wide()), 0)
    assert ex.stats().tasks == before + 2


def test_an_executor_that_cannot_help_draws_a_warning(pool):
    with pytest.warns(SafeExecWarning, match="Leave out executor="):
        optimizer = quiet(small(), SMALL_TERMS, executor=pool)
    assert_same_step(optimizer, quiet(small(), SMALL_TERMS), 0)


def test_the_cost_is_shown_before_the_first_gradient(capsys):
    TNOptimizer(ising.ansatz(12, 6), expectation(ising.hamiltonian(12)))
    assert re.fullmatch(
        r"Route: 1 state vector of 12 qubits\. .*\de\+07 operations and 128 KiB of memory\.\n",
        capsys.readouterr().err,
    )


@functools.cache
def bond():
    return grid(6, 2), [("XY", (14, 15), 1.0), ("ZX", (7, 8), 1.0)]


@pytest.mark.slow_on("hyper")
@pytest.mark.parametrize(
    "optimize",
    [
        "greedy",
        cotengra.HyperOptimizer(["greedy"], max_repeats=2, optlib="random", parallel=False),
        cotengra.RandomGreedyOptimizer(2, seed=1, parallel=False),
        lambda inputs, output, sizes: cotengra.array_contract_path(inputs, output, sizes, optimize="greedy"),
    ],
    ids=["preset", "hyper", "random greedy", "function"],
)
def test_optimize_takes_what_cotengra_takes(optimize, capsys):
    optimizer = TNOptimizer(bond()[0], expectation(bond()[1], optimize))
    assert "contracted" in capsys.readouterr().err
    assert_same_step(optimizer, quiet(*bond()))


@pytest.mark.parametrize("optimize", ["fastest", 3, [(0, 1)] * 1000])
def test_a_bad_optimize_is_named(optimize):
    with pytest.raises(SafeExecError, match="optimize"):
        quiet(*bond(), optimize=optimize)


def test_the_slices_of_a_users_optimiser_are_kept(capsys):
    slicing = cotengra.HyperOptimizer(
        ["greedy"], max_repeats=4, optlib="random", seed=1, parallel=False, slicing_opts={"target_slices": 4}
    )
    optimizer = TNOptimizer(bond()[0], expectation(bond()[1][:1], slicing))
    assert re.search(r"1 light cone contracted in \d+ slices", capsys.readouterr().err)
    assert_same_step(optimizer, quiet(bond()[0], bond()[1][:1]))


def test_a_contraction_that_does_not_fit_is_sliced_across_the_workers(pool, monkeypatch, capsys):
    circuit, terms = grid(6, 3), [("XX", (14, 15), 1.0)]
    whole = quiet(circuit, terms)
    for module in (_memory_limit, paths, routes):
        monkeypatch.setattr(module, "memory_limit", lambda: 16 << 20)
    before, sliced = pool.stats().tasks, TNOptimizer(circuit, expectation(terms), executor=pool)
    assert "slices" in capsys.readouterr().err
    assert_same_step(sliced, whole)
    assert pool.stats().tasks == before + 2


def test_what_cannot_fit_is_refused_with_its_size():
    for run in (quiet, lambda circuit, terms: expectation(terms)(circuit)):
        with pytest.raises(SafeExecError, match=r"term at \(0,\) needs \S+ GiB of memory.*slicing"):
            run(too_wide(), [("Z", [0], 1)])


def test_memory_that_runs_out_after_all_is_reported_with_the_size(monkeypatch):
    monkeypatch.setattr(Workspace, "memory", lambda *_: np.empty(2**58))
    with pytest.raises(SafeExecError, match=r"state vector of 12 qubits needs 128 KiB.*could not get"):
        ising.step(quiet(ising.ansatz(12, 6), ising.hamiltonian(12)))
