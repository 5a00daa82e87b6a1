"""Named, integer and 32-bit parameters; starting again; and one optimiser on several threads."""

import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb.tensor as qtn
import scipy
from circuit_samples import energy

from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, expectation, sweep

FIELD = [("Z", [0], 1.0)]
TERMS = [("Z", [0], 1.0), ("X", [1], 0.5)]


def named(gates, **values):
    """Each gate is a label, an angle or an expression, and its qubits."""
    circuit = qtn.Circuit(2)
    for label, angle, *qubits in gates:
        circuit.apply_gate(label, angle if isinstance(angle, float) else 0.0, *qubits, parametrize=True)
    ties = {number: gate[1:2] for number, gate in enumerate(gates) if not isinstance(gate[1], float)}
    circuit.register_named_params(values, ties)
    return circuit


def quiet(target, loss, **options):
    loss = expectation(loss) if isinstance(loss, list) else loss
    return TNOptimizer(target, loss, **{"autodiff_backend": "jax", "progbar": False} | options)


def step(optimizer):
    return optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy())


def test_a_product_of_names_that_start_at_zero_moves_its_gate():
    circuit = named([("RY", "a", 0), ("RY", "b", 1), ("RZZ", "a*b", 0, 1)], a=0, b=0)
    terms = [("X", [0], 1.0), ("X", [1], 1.0)]
    result = sweep(circuit, terms)
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-13)
    assert result.loss < -1


@pytest.mark.parametrize(
    ("expression", "value", "angle", "slope"),
    [
        ("a*1e-15", 5e14, 0.5, 1e-15),
        ("(a - 5e14) * 1e-3", 5e14 + 250, 0.25, 1e-3),
        ("sin(1e9*a)", 4e-10, math.sin(0.4), 1e9 * math.cos(0.4)),
        ("abs(a) + (a > 0)", -0.5, 0.5, -1),
        ("a**2", -0.5, 0.25, -1),
        ("a[1] * 2", [9.0, 0.25], 0.5, 2),
        (lambda given: math.exp(given["a"]), 0.5, math.exp(0.5), math.exp(0.5)),
        (lambda given: jnp.exp(given["a"]) if given["a"] > 0 else 0.0, 0.5, math.exp(0.5), math.exp(0.5)),
    ],
)
def test_an_expression_has_its_exact_slope(expression, value, angle, slope):
    loss, gradient = step(quiet(named([("RY", expression, 0)], a=value), FIELD))
    assert loss == pytest.approx(math.cos(angle), rel=1e-14)
    assert gradient[-1] == pytest.approx(-math.sin(angle) * slope, rel=1e-14, abs=0)


@pytest.mark.parametrize("start", [0.0, 0.4])
@pytest.mark.parametrize(
    "sine", ["sin", lambda given: scipy.special.sindg(np.degrees(1e9 * given["t"]))], ids=["text", "SciPy"]
)
def test_sweep_moves_hertz_and_seconds_together(start, sine):
    second = "2 * sin(1e9 * t)" if sine == "sin" else lambda given: 2 * sine(given)
    circuit = named([("RY", "f * 1e-15", 0), ("RY", second, 1)], f=start * 1e15, t=start * 1e-9)
    result = sweep(circuit, TERMS, tol=1e-10)
    assert result.loss == pytest.approx(energy(result.circuit, TERMS), abs=1e-6 if callable(sine) else 1e-13)
    assert result.loss == pytest.approx(-1.5, abs=1e-8)


def test_a_name_stays_fixed_if_a_fixed_gate_reads_it():
    circuit = named([("RY", "a + sqrt(b)", 0), ("RX", "b * b", 1)], a=0.3, b=0.0)
    assert np.hstack(step(quiet(circuit, TERMS, tags="RY"))) == pytest.approx([math.cos(0.3), -math.sin(0.3)])


def zero_first(dtype):
    circuit = qtn.Circuit(2)
    circuit.ry(0, 0, parametrize=True)
    circuit.ry(dtype(0.7), 1, parametrize=True)
    return circuit


@pytest.mark.parametrize(
    "make",
    [
        lambda circuit: quiet(circuit, TERMS),
        lambda circuit: quiet(circuit.psi, TERMS, tags="RY"),
        lambda circuit: quiet(circuit, lambda one: expectation(TERMS)(one)),
    ],
    ids=["circuit", "network", "own loss"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.float32, 1e-6)])
def test_precision_follows_the_angles_and_integers_are_angles_too(make, dtype, tolerance):
    circuit = zero_first(dtype)
    optimizer = make(circuit)
    expected = [1 + math.sin(0.7) / 2, 0, math.cos(0.7) / 2]
    assert np.hstack(step(optimizer)) == pytest.approx(expected, abs=tolerance)
    best = optimizer.get_tn_opt()
    assert getattr(best, "psi", best)["GATE_1"].params.dtype == dtype
    assert type(circuit.get_params()[1]) is np.ndarray
    assert not jax.config.jax_enable_x64


PAIR = [("RY", "a", 0), ("RY", "b", 1)]


@pytest.mark.parametrize("loss", [TERMS, lambda circuit: expectation(TERMS)(circuit)], ids=["energy", "own"])
def test_reset_matches_names(loss):
    optimizer = quiet(named(PAIR, a=0.1, b=0.2), loss)
    step(optimizer)
    optimizer.reset(named(PAIR, b=1.3, a=0.4), constants=False)
    assert step(optimizer)[0] == pytest.approx(math.cos(0.4) + math.sin(1.3) / 2)
    assert optimizer.get_tn_opt().named_params == {"a": 0.4, "b": 1.3}


def test_reset_takes_the_result_of_a_freed_circuit():
    optimizer = quiet(
        qtn.Circuit.from_gates([("RY", 0.3, 0)], 2), lambda circuit: expectation(TERMS)(circuit)
    )
    optimizer.reset(optimizer.optimize(20), constants=False)
    assert step(optimizer)[0] == pytest.approx(-1)


def test_reset_notices_a_constant_that_was_changed_in_place():
    state = qtn.MPS_rand_state(2, 2, seed=1)
    optimizer = quiet(state, TERMS, tags="I0")
    state[1].data[0, 0] += 1
    with pytest.raises(SafeExecError, match="Leave out constants=False"):
        optimizer.reset(state, constants=False)


def dot_with(weights):
    return lambda x: jnp.dot(weights, x)


def with_a_custom_derivative(weights):
    function = jax.custom_vjp(dot_with(weights))
    function.defvjp(lambda x: (jnp.dot(weights, x), None), lambda _, cotangent: (cotangent * weights,))
    return function


@pytest.mark.parametrize("make", [dot_with, pytest.param(with_a_custom_derivative, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_rounded_first", [True, False])
def test_a_jits_constant_serves_both_precisions(make, is_rounded_first):
    weights = np.array([1 + 1e-9, -1])
    jitted = jax.jit(make(weights))
    if is_rounded_first:
        jax.grad(jitted)(np.ones(2))
    optimizer = quiet(np.ones(2), jitted)
    value, gradient = step(optimizer)
    assert [value, gradient.sum()] == pytest.approx([1e-9] * 2, rel=1e-6, abs=0)
    assert (jnp.ones(2) * weights).dtype == jitted(np.ones(2)).dtype == np.float32


def test_reset_matches_the_keys_of_a_pytree():
    optimizer = quiet({"x": np.ones(1), "y": np.ones(1)}, lambda tree: (tree["x"] - 2 * tree["y"]).sum())
    optimizer.reset({"y": np.array([3.0]), "x": np.array([5.0])}, constants=False)
    assert step(optimizer)[0] == -1


def chain(seed=1, **options):
    return qtn.circ_ansatz_1D_brickwork(2, 1, seed=seed, **options)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (chain, lambda: chain(2), {"tags": "I0"}),
        (lambda: chain().psi, lambda: chain(2).psi, {"tags": "GATE_0"}),
        (chain, lambda: chain(gate2="cx"), {}),
        (lambda: named(PAIR, a=0, b=0), lambda: named([PAIR[0], ("RY", "b*b", 1)], a=0, b=0), {}),
        (lambda: named(PAIR, a=0, b=0), lambda: named([PAIR[0], ("RX", "b", 1)], a=0, b=0), {}),
    ],
    ids=["frozen angle", "in a network", "fixed gate", "expression", "free gate"],
)
def test_reset_refuses_other_constants_and_changes_nothing(first, second, options):
    optimizer = quiet(first(), TERMS, **options)
    before = np.hstack(step(optimizer))
    with pytest.raises(SafeExecError, match="Leave out constants=False"):
        optimizer.reset(second(), constants=False)
    assert np.array_equal(np.hstack(step(optimizer)), before)
    best = optimizer.optimize(3)
    optimizer.reset(best, constants=False)
    assert step(optimizer)[0] == pytest.approx(optimizer.res.fun)


@pytest.fixture
def threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(3) as pool:
        yield pool
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("is_traced", [False, True])
def test_threads_get_their_own_results(threads, is_traced):
    circuit, terms = named([("RY", 0.1, 0), ("RY", 0.1, 1)]), [("Z", [0], 1.0), ("Z", [1], 1.0)]
    optimizer = quiet(np.ones(2), lambda x: jnp.cos(x).sum()) if is_traced else quiet(circuit, terms)
    points = np.random.default_rng(0).normal(size=(400, 2))
    values, gradients = zip(*threads.map(optimizer.vectorized_value_and_grad, points), strict=True)
    assert values == pytest.approx(np.cos(points).sum(axis=1))
    assert np.array(gradients) == pytest.approx(-np.sin(points))
    assert optimizer.nevals == len(optimizer.losses) == 400


def test_an_evaluation_from_another_thread_leaves_a_run_its_result(threads):
    optimizer = quiet(chain(), TERMS)
    others = [threads.submit(optimizer.vectorized_value, np.zeros(optimizer.d)) for _ in range(500)]
    best = optimizer.optimize(50)
    assert energy(best, TERMS) == pytest.approx(optimizer.res.fun)
    assert [other.result() for other in others] == pytest.approx([1] * 500)


def test_the_bar_does_not_pass_its_total(capsys):
    optimizer = quiet(chain(), TERMS, progbar=True)
    optimizer.optimize(3)
    assert optimizer.nevals > 3
    assert re.findall(r"Optimising: (\d+/\d+)", capsys.readouterr().err)[-1] == "3/3"
