"""The state vector against a dense NumPy one, with blocks so small that a few qubits reach every path."""

import itertools
import tracemalloc

import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import scipy.sparse
from circuit_samples import ANGLES, dense_string
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import GATE_SIZE, PARAM_GATES

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Operand
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.cones import Cone
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.from_network import sequence_of
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._energy.traced_state import overlap_with
from safeexec.quimb._hamiltonian.paulis import X, Y, Z
from safeexec.quimb._hamiltonian.terms import ChainTerm, MatrixTerm, Overlap, PauliTerm
from safeexec.quimb._statevector import calls, fusion, memory_layout, statevector, wide_operators
from safeexec.quimb._statevector.costs import Cost
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._statevector.simulation import Simulation

PERMUTING = ["X", "Y", "Z", "S", "SDG", "CX", "CY", "CZ", "SWAP", "ISWAP"]
ROTATIONS = ["RX", "RY", "RZ", "RXX", "RYY", "RZZ"]
#: What a random circuit is drawn from. Names in lower case are those of `Builder`'s methods.
ALPHABETS = {
    "rotations": [*ROTATIONS, *PERMUTING],
    "ladders": ["ladder", "ladder", "excitation", "X", "RZ"],
    "diagonal": ["RZZ", "RZZ", "RZ", "CZ", "CU1", "PHASE", "T", "CCZ", "RX"],
    "cliffords": ["U3", "RY", "FSIM", "SU4", "H", "H", "SX", "T", "ladder", *PERMUTING],
    "all": [*sorted(PARAM_GATES), *PERMUTING, "H", "CCX", "CSWAP", *["fixed", "users", "controlled"] * 3],
}
TARGETS = ["vector", "mps", "ring", "circuit"]


class Builder:
    def __init__(self, qubits, seed, **options):
        self.circuit = qtn.Circuit(qubits, gate_contract=False, **options)
        self.random = np.random.default_rng(seed)

    def some(self, count):
        return self.random.permutation(self.circuit.N)[:count].tolist()

    def gate(self, label, *where):
        where = where or self.some(GATE_SIZE[label])
        angles = self.random.uniform(-3, 3, ANGLES.get(label, 1)) if label in PARAM_GATES else ()
        if len(where) == GATE_SIZE[label]:
            self.circuit.apply_gate(label, *angles, *where, parametrize=label in PARAM_GATES)

    def ladder(self, letters=None, where=None, middle=None):
        """A rotation about a string, in one of the ways that compilers write it."""
        where = where or self.some(self.random.integers(1, 7))
        y = [[("SDG",), ("H",)], [("RX", np.pi / 2)]][self.random.integers(2)]
        into = [
            (*gate, qubit)
            for letter, qubit in zip(
                letters or self.random.choice(list("XYZ"), len(where)), where, strict=True
            )
            for gate in {"X": [("H",)], "Y": y, "Z": []}[letter]
        ]
        ends = where[1:] if self.random.integers(2) else where[-1:] * (len(where) - 1)
        into += [("CX", *pair) for pair in zip(where, ends, strict=False)]
        for gate in into:
            self.circuit.apply_gate(*gate)
        self.gate(middle or self.random.choice(["RZ", "RZ", "PHASE"]), where[-1])
        for label, *rest in reversed(into):
            rest = [-rest[0], rest[1]] if label == "RX" else rest
            self.circuit.apply_gate("S" if label == "SDG" else label, *rest)

    def excitation(self):
        where = self.some(5)
        for word in itertools.product("XY", repeat=min(len(where), 4)):
            if word.count("Y") % 2:
                self.ladder([*word, "Z"][: len(where)], where, "RZ")

    def fixed(self):
        where = self.some(self.random.integers(1, 4))
        self.circuit.apply_gate_raw(quimb.rand_uni(2 ** len(where), seed=self.circuit.num_gates), where)

    def users(self):
        where = self.some(self.random.integers(1, 4))
        values, vectors = np.linalg.eigh(np.asarray(quimb.rand_herm(2 ** len(where), seed=1)))

        def matrix(angles):
            turned = vectors * np.exp(1j * angles[0] * values)
            return (turned @ vectors.conj().T).reshape((2,) * 2 * len(where))

        self.circuit.apply_gate_raw(PArray(matrix, [0.3]), where)

    def controlled(self):
        where = self.some(self.random.integers(1, 6))
        matrix = np.eye(2 ** len(where), dtype=complex)
        matrix[-2:, -2:] = quimb.rand_uni(2, seed=self.circuit.num_gates)
        self.circuit.apply_gate_raw(matrix, where)

    def draw(self, alphabet, count):
        for name in self.random.choice(alphabet, count).tolist():
            getattr(self, name)() if name.islower() else self.gate(name)
        self.gate("RY")
        return self

    def strings(self, count):
        """Some of them share their flips, as those of a molecule do."""
        terms = []
        for _ in range(count):
            flipped = self.random.random(self.circuit.N) < self.random.choice([0, 0.2, 0.5])
            for _ in range(self.random.integers(1, 5)):
                letters = [int(self.random.choice([X, Y] if flips else [0, Z])) for flips in flipped]
                string = tuple((qubit, letter) for qubit, letter in enumerate(letters) if letter)
                terms.append(PauliTerm(tuple(dict(string)), {string: self.random.normal()}))
        return terms

    def target(self, kind="vector"):
        count = self.circuit.N
        if kind == "circuit":
            other = Builder(count, 2).draw(["U3", "U3", "CX", "H", "fixed"], 3 * count)
            return overlap_with(other.circuit.psi, count)
        if kind != "vector":
            cyclic = kind == "ring" and count > 2
            return overlap_with(qtn.MPS_rand_state(count, 4, dtype=complex, cyclic=cyclic, seed=2), count)
        qubits = tuple(range(count))
        vector = np.asarray(quimb.rand_ket(2**count, seed=2))
        return Overlap(qubits, [Operand(qubits, vector.reshape((2,) * count))])

    def sparse(self, count):
        where = tuple(self.some(count))
        side = 2 ** len(where)
        places = self.random.integers(side, size=(2, side))
        matrix = scipy.sparse.csr_array((np.exp(6j * self.random.random(side)), places), shape=(side, side))
        return MatrixTerm(where, matrix).hermitian_part()

    def chain(self, count, bond=3):
        where = tuple(self.some(count))
        bonds = [1, *[bond] * (len(where) - 1), 1]
        shapes = [(left, right, 2, 2) for left, right in itertools.pairwise(bonds)]
        arrays = [np.exp(6j * self.random.random(shape)) / (2 * shape[0]) ** 0.5 for shape in shapes]
        return ChainTerm(where, [(array + array.conj().mT) / 2 for array in arrays])

    def matrix(self):
        where = tuple(self.some(3))
        return MatrixTerm(where, np.asarray(quimb.rand_herm(2 ** len(where), seed=3)))


def times(matrix, qubits, state):
    rows = np.moveaxis(state, qubits, range(len(qubits)))
    return np.moveaxis(
        (matrix @ rows.reshape(matrix.shape[0], -1)).reshape(rows.shape), range(len(qubits)), qubits
    )


class Problem:
    """All of a circuit on one state vector, and the same by the adjoint method in NumPy."""

    def __init__(self, circuit, terms, observables=None, dtype=np.complex128):
        ansatz = Ansatz(circuit)
        tensors = list(ansatz.tensors.values())
        self.gates = MovableGates.of(tensors, assume_unitary=True)
        sequence = sequence_of(ansatz.network, tensors, self.gates.families)._replace(dtype=dtype)
        self.entries, self.pull_back = self.gates.linearise(Variables(ansatz, ansatz.tensors).start)
        whole = Cone((1 << len(sequence.gates)) - 1, frozenset(range(circuit.N)))
        self.simulation = Simulation(sequence, whole, terms, Cost(0, 0, 0), observables)
        self.terms, self.code = terms, NativeCode(cache=True)

    def gradient(self, slopes):
        whole = np.zeros(self.gates.size, complex)
        whole[self.simulation.slots] = slopes
        return self.pull_back(whole)

    @property
    def program(self):
        self.simulation.measure(self.entries, self.code)
        return self.code.programs[self.simulation]

    def dense(self, weights, entries=None):
        """Each term's value, and the derivative of their weighted sum by the ket's entries."""
        simulation, entries = self.simulation, self.entries if entries is None else entries
        state = np.eye(1, 2**simulation.width) if simulation.initial is None else simulation.initial
        state, states = state.reshape((2,) * simulation.width), []
        matrices = [gate.matrix if gate.movable < 0 else entries[gate.matrix] for gate in simulation.gates]
        for gate, matrix in zip(simulation.gates, matrices, strict=True):
            states.append(state)
            state = times(matrix, gate.qubits, state)
        bras = [bra_of(term, state) for term in self.terms]
        costate = sum(np.conj(weight) * bra for weight, bra in zip(weights, bras, strict=True))
        slopes = np.zeros(len(entries), complex)
        for gate, matrix in zip(simulation.gates[::-1], matrices[::-1], strict=True):
            ket, others = states.pop(), [q for q in range(simulation.width) if q not in gate.qubits]
            if gate.movable >= 0:
                bra, ket = (
                    one.transpose(*gate.qubits, *others).reshape(len(matrix), -1) for one in (costate, ket)
                )
                slopes[gate.matrix] = bra.conj() @ ket.T
            costate = times(matrix.conj().T, gate.qubits, costate)
        return np.array([np.vdot(bra, state) for bra in bras]), slopes

    def check(self, tolerance=1e-12):
        """The value, the gradient, and the environment of two gates."""
        values, slopes = self.dense([1] * len(self.terms))
        value, found = self.simulation.differentiate(self.entries, self.code)
        assert value == pytest.approx(values.sum(), abs=tolerance)
        is_fit = isinstance(self.terms[0], Overlap)
        phase = abs(value) / value if is_fit else 1
        assert self.gradient(found * phase) == pytest.approx(self.pull_back(slopes * phase), abs=tolerance)

        small = [gate for gate in self.simulation.places if self.gates.families[gate].size <= 4]
        held, moved = small[len(small) // 2 :: 3][:2], self.entries.copy()
        form = self.simulation.environments(self.entries, self.gates, self.code).around(held)
        for gate in held:
            family = self.gates.families[gate]
            moved[self.gates.slots[gate]] = family.entries(np.full((1, family.angles), 0.7))[0]
        vectors = [moved[self.gates.slots[gate]] for gate in held]
        for vector in vectors + [one.conj() for one in vectors] * (not is_fit):
            form = np.tensordot(vector, form, 1)
        assert form == pytest.approx(self.dense([1] * len(self.terms), moved)[0].sum(), abs=tolerance)


def bra_of(term, state):
    if isinstance(term, Overlap):
        tensors = [qtn.Tensor(one.array, list(map(str, one.indices))) for one in term.state]
        return qtn.tensor_contract(*tensors, output_inds=list(map(str, term.qubits)), optimize="greedy").data
    if isinstance(term, ChainTerm):
        matrix = np.ones((1, 1, 1))
        for array in term.arrays:
            matrix = np.einsum("lab,lrcd->racbd", matrix, array).reshape(
                array.shape[1], 2 * len(matrix[0]), -1
            )
        return times(matrix[0], term.qubits, state)
    if isinstance(term, MatrixTerm):
        return times(term.matrix, term.qubits, state)
    ((string, value),) = term.strings.items()
    for qubit, letter in string:
        state = times(dense_string({X: "X", Y: "Y", Z: "Z"}[letter], [0], 1), [qubit], state)
    return value * state


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(memory_layout, "BLOCK_BYTES", 512)


def check_random_problem(seed, monkeypatch, dtype=np.complex128, tolerance=1e-12):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(memory_layout, "BLOCK_BYTES", int(random.choice([256, 512, 1024, 4096, 1 << 17])))
    monkeypatch.setattr(calls, "_BYTES_FOR_A_THREAD", 1)
    monkeypatch.setattr(wide_operators, "SPARE_ENTRIES", int(random.choice([16, 256, 1 << 16])))
    monkeypatch.setattr(fusion, "_STRETCH_GATES", int(random.choice([7, 2048, 2048])))
    qubits, alphabet = (
        int(random.choice([1, 2, 3, 5, 7, 8, 9, 10, 11])),
        list(ALPHABETS)[seed % len(ALPHABETS)],
    )
    starts = [None] * 4 + [qtn.MPS_rand_state(qubits, bond, dtype=complex, seed=seed) for bond in (1, 2)]
    builder = Builder(qubits, seed, psi0=starts[random.integers(6)])
    for qubit in range(qubits * random.integers(2)):
        builder.gate("H" if alphabet == "diagonal" else "RY", qubit)
    builder.draw(ALPHABETS[alphabet], 8 if alphabet == "ladders" else 40)
    strings = builder.strings(12)
    wide = [
        *strings,
        builder.matrix(),
        builder.sparse(random.integers(1, 12)),
        builder.chain(random.integers(1, 12)),
    ]
    terms = [strings, strings, wide, [builder.target(random.choice(TARGETS))]][random.integers(4)]
    Problem(builder.circuit, terms, dtype=dtype).check(tolerance)


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 200))]
)
def test_random_problems(seed, monkeypatch):
    check_random_problem(seed, monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "vector_bytes"),
    [
        (np.complex64, 32),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [(complex, 32), (complex, 64), (np.complex64, 64)]
        ),
    ],
)
def test_other_precisions_and_vector_widths(dtype, vector_bytes, monkeypatch):
    monkeypatch.setattr(memory_layout, "vector_bytes", lambda: vector_bytes)
    for seed in range(1000, 1010):
        check_random_problem(seed, monkeypatch, dtype, 2e-5 if dtype is np.complex64 else 1e-12)


@pytest.mark.parametrize("spare", [32, 1 << 16])
def test_several_observables_share_the_forward_pass(spare, small_blocks, monkeypatch):
    monkeypatch.setattr(wide_operators, "SPARE_ENTRIES", spare)
    builder = Builder(8, 0).draw(ALPHABETS["cliffords"], 40)
    terms = [*builder.strings(4), builder.matrix(), builder.target("circuit"), builder.target("mps")]
    numbers = [at % 3 for at in range(len(terms) - 2)] + [7, 8]
    problem, weights = Problem(builder.circuit, terms, numbers), {0: 0.5, 1: -2.0, 2: 0.0, 7: 0.3 - 1j, 8: 2j}
    values, slopes = problem.dense([weights[number] for number in numbers])
    expected = [values[np.equal(numbers, number)].sum() for number in problem.simulation.observables]
    simulation, starts = problem.simulation, []
    start = statevector.StateVector.start
    monkeypatch.setattr(statevector.StateVector, "start", lambda vector: starts.append(start(vector)))
    for measured, runs in ((problem.entries, 1), (problem.entries.conj(), 3), (None, 4)):
        if measured is not None:
            assert np.allclose(simulation.measure(measured, problem.code), expected) == (runs == 1)
        found = simulation.weighted_slopes(problem.entries, problem.code, list(weights.values()))
        assert problem.gradient(found) == pytest.approx(problem.pull_back(slopes), abs=1e-12)
        assert len(starts) == runs


def test_a_general_operation_whose_flip_keeps_the_sector():
    """Both amplitudes of a pair then add to the same sums. Here a rotation about X carries a phase."""
    builder = Builder(8, 0).draw(["U3", "CX"], 30)
    for qubit in range(7):
        builder.gate("H", qubit)
        builder.gate("CU1", qubit, qubit + 1)
        builder.gate("H", qubit)
    Problem(builder.circuit, builder.strings(6)).check()


def test_no_digit_depends_on_the_threads(small_blocks, monkeypatch):
    monkeypatch.setattr(calls, "_BYTES_FOR_A_THREAD", 1)
    builder, results = Builder(13, 0).draw(ALPHABETS["rotations"] + ["U3"] * 4, 150), set()
    problem = Problem(builder.circuit, builder.strings(10))
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(_threads, "available", lambda threads=threads: threads)
        value, slopes = problem.simulation.differentiate(problem.entries, NativeCode(cache=True))
        results.add((value, slopes.tobytes()))
    assert len(results) == 1
    assert max(step.blocks.chunks for step in problem.program.steps) > 7


@pytest.mark.parametrize("observable", ["strings", "target"])
def test_a_decomposed_rotation_is_one_operation(observable):
    builder = Builder(9, 1).draw(["ladder"], 20)
    terms = builder.strings(3) if observable == "strings" else [builder.target()]
    assert Problem(builder.circuit, terms).program.count <= 21


def test_the_rotations_of_an_excitation_are_one_operation_on_the_states_of_one_parity():
    builder = Builder(12, 1)
    for _ in range(15):
        builder.excitation()
    program = Problem(builder.circuit, builder.strings(3)).program
    assert program.count <= 15
    assert program.layout.state_bytes <= 16 << 11


def test_cnots_cost_nothing_and_a_diagonal_layer_a_few_operations():
    builder = Builder(14, 1)
    for qubit in range(14):
        builder.gate("H", qubit)
    for qubit in range(14):
        builder.gate("CX", qubit, (qubit + 5) % 14)
    for qubit, reach in itertools.product(range(14), (1, 2)):
        builder.gate("RZZ", qubit, (qubit + reach) % 14)
    assert Problem(builder.circuit, builder.strings(3)).program.count <= 14 + 4


def starting_from(bond, **options):
    return {"psi0": qtn.MPS_rand_state(WIDTH, bond, dtype=complex, seed=1, **options)}


WIDTH = 20
#: The circuit's options, its gates beside a few narrow ones, and its terms.
MEMORY_CASES = {
    "strings": (lambda: starting_from(1), [], lambda builder: builder.strings(3)),
    "entangled start": (lambda: starting_from(32), [], lambda builder: builder.strings(3)),
    "start from a ring": (lambda: starting_from(4, cyclic=True), [], lambda builder: builder.strings(3)),
    "wide gates": (dict, ["fixed", "users"] * 2, lambda builder: builder.strings(3)),
    "small matrix": (dict, [], lambda builder: [builder.matrix()]),
    "sparse matrix": (dict, [], lambda builder: [builder.sparse(WIDTH)]),
    "MPO": (dict, [], lambda builder: [builder.chain(WIDTH, 6), builder.chain(13, 12)]),
    **{f"target {kind}": (dict, [], lambda builder, kind=kind: [builder.target(kind)]) for kind in TARGETS},
    "all": (lambda: starting_from(8), ["fixed", "users"] * 2, lambda builder: [builder.target("circuit")]),
}


@pytest.mark.parametrize(
    ("case", "dtype", "most"),
    [
        pytest.param(case, dtype, most, marks=() if (case, most) == ("all", 20) else pytest.mark.slow)
        for case in MEMORY_CASES
        for dtype, most in [(np.complex128, 40), (np.complex64, 20)]
    ],
)
def test_the_memory_for_each_amplitude(case, dtype, most, monkeypatch):
    """All that is allocated from the problem's data on counts, whether it is kept or not."""
    monkeypatch.setattr(_threads, "available", lambda: 2)  # Each thread has a block of its own.
    options, gates, terms_of = MEMORY_CASES[case]
    builder = Builder(WIDTH, 0, **options())
    for qubit in range(WIDTH):
        builder.gate("RY", qubit)
    terms = terms_of(builder.draw(["U3", "CX", "RZZ", *gates], 14))
    problem = Problem(builder.circuit, terms, dtype=dtype)
    Problem(Builder(2, 0).draw(["U3"], 1).circuit, [], dtype=dtype).program  # noqa: B018 It loads the kernels.
    tracemalloc.start()
    try:
        problem.simulation.differentiate(problem.entries, problem.code)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert problem.code.programs[problem.simulation].has_wide_gates or not gates
    assert 0.8 * most <= peak / 2**WIDTH <= most
