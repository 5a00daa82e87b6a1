"""Whole problems drawn from a seed, and checks of every optimiser and route against a dense NumPy vector.

To check many: `python tests/support/random_problems.py FIRST_SEED COUNT`.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import scipy
from autoray import do
from circuit_samples import ANGLES, dense
from quimb.operator import HilbertSpace, SparseOperatorBuilder
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import CONSTANT_GATES, GATE_SIZE, PARAM_GATES
from seeds import check_many, pick

from safeexec.quimb import TNOptimizer, expectation, sweep
from safeexec.quimb._statevector import calls, memory_layout, wide_operators

ONE, X, Y, Z = (np.array(quimb.pauli(letter)) for letter in "IXYZ")
# In terms of two names, each times the inverse of its scale.
EXPRESSIONS = ["{0}", "-0.5 * {0}", "{0} * {1}", "sin({0}) + {1}", "pi - {0} ** 2", "{0} / (2 + cos({1}))"]
EXPRESSIONS += ["exp({0}) - 1", "pow({0} - {1}, 3)", "[{0}, 2 * {1}][1]", "({0} + 9.1) % 100", "atan({1})"]


def turn(pauli, angle):
    return do("cos", angle / 2) * np.eye(len(pauli)) - 1j * do("sin", angle / 2) * pauli


def with_autoray(scale, p):
    return turn(Y, p[0] / scale) @ turn(Z, p[-1] / scale)


def decaying(scale, p):
    return (ONE + Z) / 2 + do("exp", -p[0] / scale) * (ONE - Z) / 2


def diagonal_near_zero(scale, p):
    angle = p[0] / scale
    return turn(Z, angle) @ turn(X, (abs(angle - 0.4) + angle - 0.4) ** 3)


def stretching_away_from_zero(scale, p):
    angle = p[0] / scale
    return turn(Y, angle) @ (ONE + do("tanh", (abs(angle - 0.3) + angle - 0.3) ** 3) * Z / 2)


def of_a_complex_number(scale, p):
    return turn(Z, p.real[0] / scale) @ turn(X, p.imag[0] / scale)


def with_jax(scale, p):
    return turn(X, jnp.asarray(p)[0] / scale)


def with_numpy(scale, p):
    cosine, sine = np.cos(p[0] / scale), np.sin(p[0] / scale)
    return np.array([[cosine, -sine], [sine, cosine]])


def with_scipy(scale, p):
    return scipy.linalg.expm(1j * math.sin(p[0] / scale) * (X + Z))


TRACEABLE = [with_autoray, decaying, diagonal_near_zero, stretching_away_from_zero, of_a_complex_number]


@dataclass
class Problem:
    circuit: qtn.Circuit
    terms: object
    matrix: np.ndarray
    #: The sum of the coefficients' sizes.
    size: float
    #: The unit of each variable, in the order of `TNOptimizer`'s vector.
    units: np.ndarray
    #: What can differentiate all the user's functions: "jax", "numpy" or "nothing".
    follows: str
    is_fixed: bool
    starts_in_zeros: bool


def scale_of(rng):
    return 10.0 ** int(rng.integers(-15, 16)) if rng.random() < 0.5 else 1.0


def initial_state(rng, n, is_fixed):
    # quimb cannot tie a gate to a name if the initial state has that gate's tag too.
    seed, earlier = int(rng.integers(1000)), qtn.Circuit(n, gate_tag_id="GATE_{}" if is_fixed else "G{}")
    earlier.ry(0.4, 0, parametrize=True)
    earlier.cx(0, 1)
    makers = [
        *[lambda: None] * 4,
        lambda: qtn.MPS_computational_state(rng.choice(list("01+-"), n)),
        lambda: qtn.MPS_rand_state(n, 2, dtype=complex, seed=seed) * scale_of(rng),
        lambda: qtn.MPS_rand_state(n, 2, dtype="float32", seed=seed),
        lambda: qtn.Dense1D(quimb.rand_ket(2**n, seed=seed)),
        lambda: earlier.psi,
    ]
    return pick(rng, makers)()


def raw_matrix(rng, count):
    unitary = np.array(quimb.rand_uni(2**count, seed=int(rng.integers(1000))))
    stretch = np.diag(1 + 10.0 ** -rng.integers(1, 13) * np.arange(2**count))
    return pick(rng, [unitary, unitary, 3 * unitary, unitary.astype("complex64"), unitary @ stretch, stretch])


def draw(seed):
    rng = np.random.default_rng(seed)
    n, is_fixed, from_zero = pick(rng, [2, 3, 3, 4, 4, 5, 7, 8]), rng.random() < 0.2, rng.random() < 0.3
    psi0 = initial_state(rng, n, is_fixed)
    circuit = qtn.Circuit(n, psi0, gate_contract=pick(rng, ["auto-split-gate", "auto-split-gate", False]))
    scales = {name: scale_of(rng) for name in rng.permutation(list("abc")).tolist()}
    ties, units, follows, read = {}, [], "jax", set()

    def values(count):
        return [pick(rng, [0, 0.0]) if from_zero else rng.uniform(-3, 3) for _ in range(count)]

    def tie():
        names = rng.choice(list(scales), 2).tolist()
        if rng.random() < 0.2:
            read.add(name := names[0])
            return lambda given: do("sin", given[name] / scales[name])
        text = pick(rng, EXPRESSIONS)
        read.update(name for at, name in enumerate(names) if f"{{{at}}}" in text)
        return text.format(*(f"({name} * {1 / scales[name]!r})" for name in names))

    kinds = ["angles"] * 5 + ["constant"] * 3 + ["controlled", "raw"] * (rng.random() < 0.6)
    kinds += ["own"] * 2 * (not is_fixed and rng.random() < 0.4)
    for kind in ["angles", *rng.choice(kinds, rng.integers(1, 12))]:
        order, way = rng.permutation(n).tolist(), pick(rng, [{}, {}, {"dagger": True}, {"transpose": True}])
        if kind == "angles":
            label = pick(rng, sorted(PARAM_GATES.keys() - ({"SU4"} if rng.random() < 0.8 else set())))
            count, is_free = ANGLES.get(label, 1), not is_fixed and (not circuit.gates or rng.random() < 0.8)
            if is_free and count < 4 and rng.random() < 0.35:
                ties[circuit.num_gates] = [tie() for _ in range(count)]
            elif is_free or is_fixed:
                units += [1] * count
            circuit.apply_gate(label, *values(count), *order[: GATE_SIZE[label]], parametrize=is_free, **way)
        elif kind == "constant":
            label = pick(rng, [label for label in sorted(CONSTANT_GATES) if GATE_SIZE[label] <= n])
            circuit.apply_gate(
                label, *order[: GATE_SIZE[label]], **({} if label in ("SWAP", "IDEN") else way)
            )
        elif kind == "controlled":
            label, controls = pick(rng, ["RY", "U3", "H"]), order[1 : rng.integers(2, 4)]
            count = ANGLES.get(label, 1) * (label != "H")
            circuit.apply_gate(label, *values(count), order[0], controls=controls, contract="auto-split-gate")
            units += [1] * count * is_fixed
        elif kind == "raw":
            where = order[: rng.integers(1, 4)]
            circuit.apply_gate_raw(raw_matrix(rng, len(where)), where, **way)
        else:
            function, scale = pick(rng, [*TRACEABLE * 2, with_jax, with_numpy, with_scipy]), scale_of(rng)
            params = np.array(values(2)) * scale / 3
            params = params.view(complex) if function is of_a_complex_number else params
            if function is with_scipy or (function is with_numpy and follows == "jax"):
                follows = "nothing" if function is with_scipy else "numpy"
            circuit.apply_gate_raw(PArray(partial(function, scale), params), order[:1], **way)
            units += [scale] * 2
    if ties:
        circuit.register_named_params({name: values(1)[0] * scale for name, scale in scales.items()}, ties)
    units = [scale for name, scale in scales.items() if name in read] + units
    return Problem(circuit, *hamiltonian(rng, n), np.array(units), follows, is_fixed, psi0 is None)


def hamiltonian(rng, n):
    """The terms in some form, their matrix, and their size."""
    scale, strings = scale_of(rng), []
    for _ in range(rng.integers(1, 6)):
        where = rng.permutation(n)[: rng.integers(1, min(n, 5) + 1)].tolist()
        size = scale * (10.0 ** -rng.integers(4, 10) if rng.random() < 0.15 else 1)
        strings.append(("".join(rng.choice(list("XYZ"), len(where))), where, size * rng.normal()))
    if rng.random() < 0.2:
        strings.append(("I", [0], scale * 100))
    matrix = dense(strings, n)

    def local():
        terms = {}
        for letters, where, value in strings:
            own = value * dense([(letters, range(len(where)), 1)], len(where))
            terms[tuple(where)] = terms.get(tuple(where), 0) + own
        return terms

    def built():
        builder = SparseOperatorBuilder(hilbert_space=HilbertSpace(range(n)), atol=0)
        for letters, where, value in strings:
            builder += value, *zip(letters.replace("I", "i").lower().replace("i", "I"), where, strict=True)
        return builder

    forms = [
        *[lambda: strings] * 3,
        local,
        built,
        lambda: matrix,
        lambda: scipy.sparse.csr_array(matrix),
        lambda: qtn.MatrixProductOperator.from_dense(matrix, cutoff=0.0),
    ]
    return pick(rng, forms[: None if n < 6 else -1])(), matrix, sum(abs(value) for *_, value in strings)


def vector_of(state):
    network = (state.psi if isinstance(state, qtn.Circuit) else state).copy()
    with jax.enable_x64(True):
        tensors = [qtn.Tensor(np.array(fresh_data(tensor), complex), tensor.inds) for tensor in network]
    vector = qtn.tensor_contract(*tensors, output_inds=network.site_inds, optimize="greedy").data.ravel()
    return vector / np.linalg.norm(vector)


def fresh_data(tensor):
    """quimb remembers a gate's entries, perhaps in 32 bits."""
    return tensor.fn(tensor.params) if isinstance(tensor, qtn.PTensor) else tensor.data


def rounding(state):
    """An expression can give a huge angle, whose last digit then matters."""
    gates = [gate for gate in getattr(state, "gates", ()) if gate.label in PARAM_GATES]
    return 2e-12 + 1e-15 * sum(np.abs(gate.params).sum() for gate in gates)


def assert_energy(problem, found, state):
    vector = vector_of(state)
    right = (vector.conj() @ problem.matrix @ vector).real
    assert abs(found - right) <= rounding(state) * problem.size, f"{found} is not {right}"


def check_optimizer(problem, rng, optimize=None, **options):
    loss = expectation(problem.terms, optimize)
    optimizer = TNOptimizer(problem.circuit, loss, autodiff_backend="jax", progbar=False, **options)
    start, units = optimizer.vectorizer.vector.copy(), problem.units
    assert_energy(problem, optimizer.vectorized_value(start), problem.circuit)

    def energy_at(point):
        optimizer.vectorizer.vector[:] = point
        vector = vector_of(optimizer.get_tn_opt())
        return (vector.conj() @ problem.matrix @ vector).real

    for point in [start, start + units * rng.normal(size=len(start)) / 2][rng.integers(2) :]:
        value, gradient = optimizer.vectorized_value_and_grad(point)
        assert_energy(problem, value, optimizer.get_tn_opt())
        step = 1e-4 * units * rng.normal(size=len(start)) / len(start) ** 0.5
        near, far = (energy_at(point + k * step) - energy_at(point - k * step) for k in (1, 2))
        slope, right = gradient @ step, (8 * near - far) / 12
        assert abs(slope - right) <= 1e-11 * problem.size + 1e-4 * abs(far - 2 * near), (
            f"{slope} is not {right}"
        )


def check_network(problem, rng):
    """The circuit's network, all of whose parametrised tensors move."""
    network = problem.circuit.psi
    for tensor in network:
        if isinstance(tensor, qtn.PTensor):
            tensor.add_tag("FREE")
    loss = expectation(problem.terms)
    optimizer = TNOptimizer(network, loss, tags="FREE", autodiff_backend="jax", progbar=False)
    point = optimizer.vectorizer.vector * rng.uniform(0.5, 1.5, optimizer.d)
    assert_energy(problem, optimizer.vectorized_value(point), optimizer.get_tn_opt())


def swept(problem, rng, **options):
    """The result and its first updates."""
    seen = []

    def enough(run):
        seen.append(run)
        return len(seen) >= 12

    result = sweep(
        problem.circuit,
        callback=enough,
        max_sweeps=pick(rng, [1] * 15 + [2]),
        group_size=int(rng.integers(1, 3)),
        **options,
    )
    return [*seen[:1], *seen[3:4], result]


def check_sweep(problem, rng):
    runs = swept(problem, rng, terms=problem.terms)
    assert_energy(problem, runs[-1].losses[0], problem.circuit)
    for run in runs:
        assert_energy(problem, run.loss, run.circuit)
    assert np.diff(runs[-1].losses).max(initial=0) <= 1e-12 * problem.size


def check_fit(problem, rng):
    side, seed = 2**problem.circuit.N, int(rng.integers(1000))
    if problem.starts_in_zeros and side <= 16:
        target = np.array(quimb.rand_uni(side, seed=seed))

        def reached(circuit):
            operator = circuit.get_uni()
            indices = [*operator.upper_inds, *operator.lower_inds]
            with jax.enable_x64(True):
                tensors = [qtn.Tensor(np.array(fresh_data(one), complex), one.inds) for one in operator]
            return qtn.tensor_contract(*tensors, output_inds=indices, optimize="greedy").data.ravel()

    else:
        target, reached = np.array(quimb.rand_ket(side, seed=seed)), vector_of
    if reached is not vector_of and any(
        tensor.inds[0].startswith("k") for tensor in problem.circuit.psi.select("PSI0")
    ):
        return  # quimb's `get_uni` drops an idle qubit.
    for run in swept(problem, rng, target=target):
        found = reached(run.circuit)
        right = 1 - abs(np.vdot(target, found) / np.linalg.norm(target) / np.linalg.norm(found)) ** 2
        assert abs(run.loss - right) <= rounding(run.circuit), f"{run.loss} is not {right}"


def check_call(problem, rng):
    with jax.enable_x64(True):  # For the data that quimb has computed already.
        circuit = problem.circuit.copy()
        circuit.apply_to_arrays(lambda array: array)
    assert_energy(problem, expectation(problem.terms)(circuit), circuit)


def check(seed):
    """Both optimisers by the route that they choose, and then one of the other ways."""
    problem, rng = draw(seed), np.random.default_rng([seed, 1])
    others = [check_fit] * 4 + [check_call]
    if problem.follows != "nothing":
        others += [partial(check_optimizer, optimize="greedy")] * 2 + [check_network] * (not problem.is_fixed)
    if problem.follows == "jax":
        others += [partial(check_optimizer, norm_fn=lambda circuit: circuit)]
    with pytest.MonkeyPatch.context() as patch:
        # Small blocks take a small state vector down the paths of a large one.
        patch.setattr(memory_layout, "BLOCK_BYTES", pick(rng, [256, 512, memory_layout.BLOCK_BYTES]))
        patch.setattr(
            wide_operators,
            "SPARE_ENTRIES",
            memory_layout.BLOCK_BYTES // 32 if memory_layout.BLOCK_BYTES <= 512 else 1 << 16,
        )
        patch.setattr(calls, "_BYTES_FOR_A_THREAD", 1)
        if problem.follows != "nothing":
            check_optimizer(problem, rng)
        check_sweep(problem, rng)
        pick(rng, others)(problem, rng)


if __name__ == "__main__":
    check_many(check)
