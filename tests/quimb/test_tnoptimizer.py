"""TNOptimizer gives what quimb's gives or, where that fails, what finite differences give."""

import copy
import gc
import inspect
import pickle
from functools import partial

import cotengra
import ising
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import tnoptimizer_problems as problems
from autoray import do
from hypothesis import given, settings
from hypothesis import strategies as st

import safeexec
from safeexec.quimb import TNOptimizer

pytestmark = pytest.mark.filterwarnings(
    "ignore:dtype mismatch",
    "ignore:A step takes",
    "error:.*term by term:safeexec._errors.SafeExecWarning",
)
Ours = partial(TNOptimizer, cache=False, progbar=False)
#: Without jit, quimb computes the same thing and spares these tests its compile time.
Stock = partial(qtn.TNOptimizer, progbar=False, jit_fn=False)


@pytest.fixture(params=["in-process", "pool"])
def executor(request):
    return request.getfixturevalue("pool") if request.param == "pool" else None


def assert_same_step(ours, stock, tolerance=2e-5):
    (loss, gradient), (expected_loss, expected_gradient) = ising.step(ours), ising.step(stock)
    assert np.linalg.norm(expected_gradient) > 1e-3
    assert loss == pytest.approx(expected_loss, rel=tolerance, abs=tolerance)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=tolerance, atol=tolerance)


def assert_derivatives_match_differences(optimizer):
    point = optimizer.vectorizer.vector.copy()
    direction = np.random.default_rng(0).normal(size=point.size)
    ahead, behind = point + 1e-6 * direction, point - 1e-6 * direction

    def gradient(at):
        return optimizer.vectorized_value_and_grad(at)[1].copy()

    slope = (optimizer.vectorized_value(ahead) - optimizer.vectorized_value(behind)) / 2e-6
    assert abs(slope) > 1e-3
    assert gradient(point) @ direction == pytest.approx(slope, rel=1e-6)
    curvature = (gradient(ahead) - gradient(behind)) / 2e-6
    np.testing.assert_allclose(optimizer.vectorized_hessp(point, direction), curvature, rtol=1e-5, atol=1e-6)


def distance(state, target, weight=1.0):
    return weight * (1 - abs((state.H | target).contract(all, optimize="greedy")) ** 2)


def normalised(state):
    return state / do("real", (state.H | state).contract(all, optimize="greedy")) ** 0.5


def fit(cls, dtype="float32", several=True, **options):
    state, target = (qtn.MPS_rand_state(3, 2, dtype=dtype, seed=seed) for seed in (1, 2))
    losses = [distance, lambda *args, **kwargs: distance(*args, **kwargs) ** 2] if several else distance
    defaults = {"norm_fn": normalised, "loss_constants": {"target": target}, "loss_kwargs": {"weight": 0.5}}
    return cls(state, losses, **defaults | options)


def test_signature_is_quimbs_plus_cache():
    ours, stock = (dict(inspect.signature(cls).parameters) for cls in (TNOptimizer, qtn.TNOptimizer))
    assert ours.pop("cache").default is True
    assert [(p.name, p.default, p.kind) for p in ours.values()] == [
        (p.name, p.default, p.kind) for p in stock.values()
    ]
    assert issubclass(TNOptimizer, qtn.TNOptimizer)


def test_reference_problem(executor):
    loss, gradient = ising.step(ising.optimizer(Ours, executor=executor))
    assert (loss, np.linalg.norm(gradient)) == pytest.approx((-0.1767604, 1.460647), abs=1e-5)


@pytest.mark.slow_on("complex64")
@pytest.mark.parametrize(
    ("dtype", "several"), [("float32", True), ("float64", False), ("complex64", False), ("complex128", True)]
)
def test_types(dtype, several, executor):
    double = dtype in ("float64", "complex128")
    with jax.enable_x64(double):
        ours = fit(Ours, dtype, several, executor=executor)
        assert_same_step(ours, fit(Stock, dtype, several), 1e-12 if double else 2e-5)
        assert ours.get_tn_opt().dtype == dtype


GATES = {"RX": (1, 1), "RY": (1, 1), "RZ": (1, 1), "U3": (1, 3), "RZZ": (2, 1), "FSIM": (2, 2), "CU3": (2, 3)}
GATES |= {"H": (1, 0), "T": (1, 0), "CNOT": (2, 0), "CZ": (2, 0), "ISWAP": (2, 0)}


@pytest.mark.slow
@settings(max_examples=3)
@given(st.lists(st.tuples(st.sampled_from(sorted(GATES)), st.permutations(range(3))), min_size=3, max_size=8))
def test_random_circuits(gates):
    random, circuit = np.random.default_rng(0), qtn.Circuit(3)
    for name, qubits in [("U3", [0]), ("RY", [1]), *gates]:
        width, angles = GATES[name]
        circuit.apply_gate(name, *random.normal(size=angles), *qubits[:width], parametrize=angles > 0)
    ops = ising.hamiltonian(3)
    terms = [
        partial(ising.term_energy, where=w, cone=circuit.get_reverse_lightcone_tags(w), optimize="greedy")
        for w in ops
    ]
    tags = sorted({gate.label for gate in circuit.gates if gate.parametrize})
    assert_same_step(
        *(cls(circuit.psi, terms, tags=tags, loss_constants={"ops": ops}) for cls in (Ours, Stock))
    )


@pytest.mark.slow_on("qaoa with shared tags")
@pytest.mark.parametrize(
    "problem",
    [
        partial(problems.qaoa, qubits=4, rounds=1),
        partial(problems.mps, sites=5, bond_dim=3),
        partial(problems.peps, side=2, bond_dim=2),
    ],
    ids=["qaoa with shared tags", "mps", "peps"],
)
@pytest.mark.slow_on("pool")
def test_physical_problems(problem, executor):
    assert_same_step(problem(Ours, executor=executor), problem(Stock), 1e-4)


@pytest.mark.slow
def test_peps_with_truncation(executor):
    def norm(state):
        return state.make_norm().contract_boundary(max_bond=3, cutoff=0.0)

    with jax.enable_x64(True):
        state = qtn.PEPS.rand(3, 3, 2, seed=1)
        assert_same_step(Ours(state, norm, executor=executor), Stock(state, norm), 1e-8)


@pytest.mark.slow
@pytest.mark.slow_on("pool")
def test_operators_bound_by_partial_and_a_reusable_path_finder(executor):
    def energy(state, *, operator, where, finder):
        return do("real", (state.gate(operator, where) | state.H).contract(all, optimize=finder))

    finder = cotengra.ReusableHyperOptimizer(
        methods=["greedy"], max_repeats=2, optlib="random", parallel=False
    )
    terms = [partial(energy, operator=op, where=w, finder=finder) for w, op in ising.hamiltonian(3).items()]
    state = ising.ansatz(3, 1).psi
    assert_same_step(Ours(state, terms, tags="U3", executor=executor), Stock(state, terms, tags="U3"))


def test_constant_tags(executor):
    ours = fit(Ours, constant_tags=["I1"], executor=executor)
    assert ours.d == 8
    assert_same_step(ours, fit(Stock, constant_tags=["I1"]))


def test_a_term_that_changes_its_state_does_not_change_the_next():
    def flipped(state, target, weight):
        return distance(state.gate_(quimb.pauli("X").real, 0), target, weight)

    def build(cls):
        return fit(lambda state, _, **options: cls(state, [flipped, distance], **options))

    assert_same_step(build(Ours), build(Stock))


def test_parametrising_functions_are_traced_once_and_may_change():
    calls = []

    def gate(params):
        calls.append(params)
        return do("sin", params)

    def doubled(network):
        network.tensors[0].params = 2 * network.tensors[0].params
        return network.H @ network

    network = qtn.TensorNetwork([qtn.PTensor(gate, np.arange(2.0, dtype="float32"), inds="a")])
    ours = Ours(network, [lambda network: network.H @ network] * 5)
    calls.clear()
    ising.step(ours)
    assert len(calls) == 1
    assert_same_step(Ours(network, [doubled] * 2), Stock(network, [doubled] * 2))


@pytest.mark.slow_on("pool")
def test_circuit_target(executor):
    def energy(circuit, where):
        z = np.diag([1.0, -1.0])
        return do("real", circuit.local_expectation(z, where, simplify_sequence="", optimize="greedy"))

    with jax.enable_x64(True):
        losses = [partial(energy, where=where) for where in range(2)]
        optimizer = Ours(ising.ansatz(2, 1), losses, executor=executor)
        assert_same_step(optimizer, Stock(ising.ansatz(2, 1), lambda c: energy(c, 0) + energy(c, 1)), 1e-10)
        assert energy(optimizer.optimize(10), 0) < -0.9


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_pytree_target_with_values_and_hessian_products(dtype, executor):
    target = {"z": qtn.MPS_rand_state(3, 2, dtype=dtype, seed=1), "a": (np.array(0.7), np.arange(2.0))}
    losses = [lambda t: abs(t["z"].H @ t["z"]) * t["a"][0] ** 2, lambda t: (t["a"][1] ** 3).sum() * t["a"][0]]
    with jax.enable_x64(True):
        optimizer = Ours(target, losses, executor=executor)
        assert_derivatives_match_differences(optimizer)
        assert list(optimizer.get_tn_opt()) == ["z", "a"]


@pytest.mark.parametrize(
    ("method", "run"),
    [
        ("L-BFGS-B", lambda o: o.optimize(30)),
        ("COBYLA", lambda o: o.optimize(150, jac=False)),
        ("Newton-CG", lambda o: o.optimize(10, hessp=True)),
        ("adam", lambda o: o.optimize(100, learning_rate=0.05)),
        ("L-BFGS-B", lambda o: o.optimize(30, optlib="nlopt")),
        ("L-BFGS-B", lambda o: o.optimize_basinhopping(n=10, nhop=2)),
    ],
    ids=["scipy", "no gradient", "hessp", "built in", "nlopt", "basin hopping"],
)
@pytest.mark.slow_on("pool")
def test_optimisers(method, run, executor):
    optimizer = fit(Ours, optimizer=method, executor=executor)
    assert distance(run(optimizer), qtn.MPS_rand_state(3, 2, dtype="float32", seed=2)) < 0.1
    assert optimizer.loss_best == min(optimizer.losses)


def test_bounds_callback_and_target(executor):
    seen = []
    optimizer = fit(Ours, bounds=(-0.6, 0.6), callback=lambda o: seen.append(o.loss), executor=executor)
    optimizer.reset(loss_target=0.1)
    optimizer.optimize(50)
    assert seen == optimizer.losses[:-1]
    assert optimizer.loss <= 0.1 < min(seen)
    assert abs(optimizer.vectorizer.vector).max() <= 0.6


def test_without_jit_a_loss_may_branch_on_values(executor):
    losses = [lambda a: a[0].sum() if a[0][0] > 0 else -a[0].sum()] * 2
    arrays = [np.ones(2, "float32")]
    assert_same_step(Ours(arrays, losses, jit_fn=False, executor=executor), Stock(arrays, losses))


def test_device_option(executor):
    assert_same_step(fit(Ours, device="cpu", executor=executor), fit(Stock))


def test_settings_that_change_between_steps_are_followed():
    optimizer = Ours([np.ones(1, "float32")], lambda arrays: (arrays[0] * np.array([1 + 1e-12])).sum() - 1)
    assert ising.step(optimizer)[0] == 0
    with jax.enable_x64(True):
        assert ising.step(optimizer)[0] == pytest.approx(1e-12, rel=1e-3, abs=0)


def test_other_back_ends_keep_quimbs_handler():
    def outcome(cls):
        try:
            optimizer = fit(cls, several=False, autodiff_backend="autograd", progbar=False)
        except ImportError as error:
            return str(error)
        return type(optimizer.handler), ising.step(optimizer)[0]

    assert outcome(TNOptimizer) == outcome(qtn.TNOptimizer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_an_optimiser_in_use_can_be_copied(duplicate):
    optimizer = fit(Ours, several=False)
    optimizer.optimize(2)
    assert_same_step(duplicate(optimizer), optimizer)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda a: a[0], TypeError, "scalar-output"),
        (lambda a: a[0].sum() * 1j, TypeError, "real-valued"),
        (lambda a: a[5], IndexError, "out of range"),
    ],
)
def test_a_faulty_loss_raises_what_it_does_in_quimb(loss, error, message, executor):
    with pytest.raises(error, match=message):
        ising.step(Ours([np.ones(2, "float32")], loss, executor=executor))


def test_nlopt_does_not_hide_errors():
    def loss(arrays):
        raise RuntimeError("no such bond")

    with pytest.raises(RuntimeError, match="no such bond"):
        Ours([np.ones(2)], loss).optimize(5, optlib="nlopt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": []}, "loss_fn is empty"),
        ({"loss_fn": [sum, 3]}, "holds a int"),
        ({"cache": "somewhere"}, "SAFEEXEC_CACHE_DIR"),
        ({"constant_tags": ["I0", "I1"]}, "nothing to optimise"),
        ({"executor": 2}, "xecutor"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(safeexec.SafeExecError, match=message):
        Ours(**{"tn": qtn.MPS_rand_state(2, 2), "loss_fn": sum} | options)


@pytest.mark.parametrize("progbar", [True, False])
def test_progress_in_a_log_file(progbar, executor, capfd):
    fit(Ours, progbar=progbar, executor=executor).optimize(2)
    log = capfd.readouterr().err
    assert "\r" not in log
    assert ("Tracing the losses: 2/2" in log and "[best: " in log) if progbar else not log
    assert ("Loading the gradient: 1/1" in log) == bool(progbar and executor)


@pytest.mark.parametrize("jit_fn", [True, False])
def test_64_bit_parameters_are_computed_in_64_bits(jit_fn, executor):
    point, weights = np.array([0.1, 0.7]), np.array([1 / 3, 1 / 7])
    optimizer = Ours([point], lambda a: jnp.tan(a[0]) @ weights, jit_fn=jit_fn, executor=executor)
    slopes = weights / np.cos(point) ** 2
    np.testing.assert_allclose(np.append(*ising.step(optimizer)), [np.tan(point) @ weights, *slopes], 1e-14)
    product = optimizer.vectorized_hessp(point, np.ones(2))
    np.testing.assert_allclose(product, 2 * slopes * np.tan(point), 1e-14)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("setting", "loss"),
    [
        (jax.debug_nans, lambda a: jnp.log(a[0] - 1).sum()),
        (jax.debug_nans, lambda a: jnp.linalg.norm(a[0])),
        (jax.debug_infs, lambda a: (1 / a[0]).sum()),
    ],
    ids=["loss", "gradient", "infinity"],
)
def test_checks_for_bad_numbers_raise_as_in_quimb(setting, loss, executor):
    arrays, messages = [np.zeros(2, "float32")], []
    assert not np.isfinite(np.append(*ising.step(Ours(arrays, loss)))).all()
    for cls in (partial(Ours, executor=executor), partial(Stock, jit_fn=True)):
        with setting(True), pytest.raises(FloatingPointError) as raised:
            ising.step(cls(arrays, loss))
        messages.append(str(raised.value).splitlines()[0])
    assert messages[0] == messages[1]


def test_terms_see_a_buffer_as_it_is_at_their_turn():
    scratch = np.zeros((2, 2), "float32")

    def term(arrays, index):
        scratch[:] = 0
        scratch.flat[index] = 1 + index
        return do("tensordot", arrays[0], scratch, 2) + jnp.vdot(arrays[0], scratch)

    optimizer = Ours([np.ones((2, 2), "float32")], [partial(term, index=index) for index in range(3)])
    assert ising.step(optimizer)[1].tolist() == [2, 4, 6, 0]


def test_a_jit_that_a_loss_calls_is_still_usable_afterwards():
    weights = jnp.array([1j, 2])
    helper = jax.jit(lambda x: (do("conj", weights) * x).real.sum())
    with jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
        assert (
            ising.step(Ours([np.ones(2, "float32")], lambda arrays: jnp.tan(helper(arrays[0]) - 2)))[0] == 0
        )
        assert helper(jnp.ones(2)) == 2


def test_a_nan_that_the_loss_masks_is_no_error():
    def loss(arrays):
        angles = jnp.arcsin(jax.lax.stop_gradient(arrays[0]))
        return jnp.where((angles @ angles) > 0, 0, arrays[0].sum())

    with jax.debug_nans(True):
        assert ising.step(Ours([np.full(2, 3, "float32")], loss))[0] == 6


def test_a_term_may_leave_an_array_for_the_next():
    kept = {}
    losses = [lambda a: kept.update(square=a[0] ** 2) or a[0].sum(), lambda a: kept["square"].sum()]
    assert ising.step(Ours([np.ones(2, "float32")], losses))[1].tolist() == [3, 3]


CHANGES = {
    "data": lambda state: state.select("CZ").tensors[0].modify(apply=lambda x: 2 * x),
    "parameters": lambda state: state["U3"][0].set_params(2 * state["U3"][0].params),
    "gate": lambda state: state["U3"][0].conj_(),
    "tags": lambda state: state.add_tag("CZ", where="U3"),
    "indices": lambda state: state.reindex_({"k0": "k1", "k1": "k0"}),
    "tensors": lambda state: state.add_tensor(qtn.Tensor(np.float32(3))),
    "exponent": lambda state: setattr(state, "exponent", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_in_place_reaches_the_next_term(change):
    def loss(state):
        amplitudes = state.contract(all, output_inds=["k0", "k1"], optimize="greedy").data
        return len(state.select("CZ").tensors) * (amplitudes[0, 1] * (1 + 2j)).real

    def changing(state):
        CHANGES[change](state)
        return 0.0

    state = ising.ansatz(2, 1).psi
    assert_same_step(Ours(state, [loss, changing, loss], tags="U3"), Ours(state, [loss, loss], tags="U3"))


def test_the_network_is_not_copied_for_each_term():
    seen = []
    ising.step(
        Ours(
            ising.ansatz(2, 1).psi, [lambda state: seen.append(state) or abs(state.H @ state)] * 3, tags="U3"
        )
    )
    assert len({id(state) for state in seen}) == 1


def test_new_parameters_need_no_new_trace(executor):
    calls = []

    def loss(state):
        calls.append(state)
        return (state.H @ state - 2) ** 2

    first, second = (3 * qtn.MPS_rand_state(3, 2, dtype="float32", seed=seed) for seed in (1, 2))
    optimizer = Ours(first, loss, executor=executor)
    optimizer.optimize(2)
    optimizer.reset(second, constants=False)
    with pytest.raises(safeexec.SafeExecError, match="same shapes"):
        optimizer.reset(qtn.MPS_rand_state(3, 3, dtype="float32"), constants=False)
    ising.step(optimizer)
    assert (len(calls), optimizer.nevals) == (1, 1)
    assert_same_step(optimizer, Stock(second, loss))


@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer, given: given["weights"]["x"].fill(2),
        lambda optimizer, given: given["weights"].update(x=np.full(2, 2.0)),
        lambda optimizer, given: given.update(weights={"x": np.full(2, 2.0)}),
        lambda optimizer, given: optimizer.loss_constants["weights"].update(x=np.full(2, 2.0)),
    ],
    ids=["array", "inner dictionary", "dictionary", "attribute"],
)
def test_reset_reads_the_constants_afresh(change):
    given = {"weights": {"x": np.ones(2)}}
    optimizer = Ours([np.ones(2, "float32")], lambda a, weights: a[0] @ weights["x"], loss_constants=given)
    assert ising.step(optimizer)[0] == 2
    change(optimizer, given)
    assert ising.step(optimizer)[0] == 2
    for _ in range(2):
        optimizer.reset()
        assert ising.step(optimizer)[0] == 4


def test_the_handler_takes_and_gives_pytrees_as_quimbs_does():
    ours, stock = fit(Ours, "complex64", several=False), fit(Stock, "complex64", several=False)
    arrays = stock.vectorizer.unpack()
    (loss, gradients), expected = ours.handler.value_and_grad(arrays), stock.handler.value_and_grad(arrays)
    assert [loss.item(), ours.handler.value(arrays).item()] == pytest.approx(
        [expected[0].item()] * 2, abs=1e-5
    )
    for gradient, array in zip(gradients, expected[1], strict=True):
        np.testing.assert_allclose(gradient, array, atol=1e-5)
    product = ours.vectorized_hessp(ours.vectorizer.vector, ours.vectorizer.vector)
    np.testing.assert_allclose(ours.vectorizer.pack(ours.handler.hessp(arrays, arrays), "hp"), product)


def test_an_array_that_a_64_bit_loss_captures_still_serves_32_bit_code():
    weights = np.array([1 / 3, 1 / 7])
    optimizer = Ours([np.ones(2)], jnp.sum, lambda arrays: arrays[0] * weights)
    assert ising.step(optimizer)[0] == pytest.approx(weights.sum(), rel=1e-15)
    gc.collect()
    assert (jnp.ones(2) * weights).dtype == "float32"
