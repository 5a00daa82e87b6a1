"""Each form of Hamiltonian gives the energy of its dense matrix, and a bad term is named."""

import functools
import re

import ising
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
import scipy.sparse
from checks import ROOT, run_script
from circuit_samples import dense, energy
from quimb.operator import (
    HilbertSpace,
    SparseOperatorBuilder,
    fermi_hubbard_from_edges,
    heisenberg_from_edges,
)

from safeexec import SafeExecError
from safeexec.quimb import expectation, sweep
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._hamiltonian.terms import PauliTerm

QUBITS = 6
RAISING = np.array([[0, 0], [1, 0]])
HOP = np.kron(RAISING.T, RAISING)
HOPPING = [(0.7, ("x", 0), ("n", 1)), (1j, ("+", 2), ("-", 5)), (-1j, ("-", 2), ("+", 5))]
MIXED = [("XZ", (0, 1), 0.5), ("Y", [2], -1.2), ("", (), 0.25)]
WIDE = np.asarray(quimb.rand_matrix(16, seed=1))


def with_dense(terms):
    return terms, np.asarray(dense(terms, QUBITS))


def built(builder):
    return builder, builder.build_dense()


def mpo(operator):
    return operator, np.asarray(operator.to_dense())


def itself(matrix):
    return matrix, matrix


def equalised(operator):
    operator.equalize_norms_(1.0)
    return operator


def compressed(operator):
    operator.compress(cutoff=1e-14)
    return operator


def on_some_sites():
    matrix = quimb.rand_herm(8, seed=1)
    operator = qtn.MatrixProductOperator.from_dense(matrix, sites=(1, 2, 4), L=QUBITS)
    return operator, np.asarray(dense({(1, 2, 4): matrix}, QUBITS))


FORMS = {
    "strings": lambda: with_dense(
        [("XZZX", (4, 0, 2, 1), 0.5), ("y", [3], -1), ("iZi", range(3), np.float32(2))]
    ),
    "constant": lambda: with_dense([("", (), -2.5), ("II", (0, 1), 1)]),
    "repeated strings": lambda: with_dense([("XY", (0, 1), 1 + 2j), ("YX", (1, 0), 1 - 2j), ("Z", [0], 0)]),
    "long strings": lambda: with_dense(
        [("XYZZYX", range(6), 1.5), ("ZZZZZZ", range(6), 1), ("YYYYY", range(5), 1)]
    ),
    "one qubit by number": lambda: ([("X", 2, 1.0)], dense([("X", [2], 1.0)], QUBITS)),
    "hop and conjugate": lambda: with_dense({(0, 3): 1j * HOP, (3, 0): -1j * HOP}),
    "conjugates on other qubits": lambda: with_dense({2: RAISING, (4, 2): np.kron(np.eye(2), RAISING.T)}),
    "wide conjugates": lambda: with_dense(
        {(0, 1, 2, 5): WIDE, (1, 0, 2, 5): quimb.permute(WIDE.conj().T, [2] * 4, (1, 0, 2, 3))}
    ),
    "builder": lambda: built(heisenberg_from_edges([(q, q + 1) for q in range(5)], j=(1, 2, 3), b=0.3)),
    "fermions": lambda: built(fermi_hubbard_from_edges([(0, 1), (1, 2), (0, 2)], mu=0.4)),
    "builder in its own order": lambda: (
        SparseOperatorBuilder(HOPPING, HilbertSpace(range(6), order=[3, 0, 1, 5, 4, 2])),
        SparseOperatorBuilder(HOPPING, HilbertSpace(range(6))).build_dense(),
    ),
    "builder on some sites": lambda: (
        SparseOperatorBuilder([(2, ("y", 4), ("z", 2))]),
        dense([("YZ", (4, 2), 2)], 6),
    ),
    "OpenFermion's terms": lambda: (
        {((0, "X"), (1, "Z")): 0.5, ((2, "Y"),): -1.2 + 0j, (): 0.25},
        dense(MIXED, QUBITS),
    ),
    "MPO": lambda: mpo(qtn.MPO_ham_heis(QUBITS, j=(1, 2, 3), bz=0.4)),
    "cyclic MPO": lambda: mpo(qtn.MPO_ham_ising(QUBITS, bx=0.3, cyclic=True)),
    "compressed MPO": lambda: mpo(compressed(qtn.MPO_ham_heis(QUBITS, bz=0.4))),
    "complex MPO": lambda: mpo(qtn.MPO_rand_herm(QUBITS, 3, dtype=complex, seed=1)),
    "MPO with an exponent": lambda: (equalised(qtn.MPO_ham_heis(QUBITS)), quimb.ham_heis(QUBITS)),
    "MPO on some sites": on_some_sites,
    "sparse": lambda: itself(quimb.ham_heis(QUBITS, b=(0.1, 0.2, 0.3), sparse=True)),
    "random sparse": lambda: itself(scipy.sparse.coo_array(quimb.rand_herm(64, sparse=True, seed=1))),
    "dense": lambda: itself(np.asarray(quimb.rand_herm(64, seed=1))),
}


@pytest.mark.parametrize("form", FORMS)
def test_both_optimisers_read(form):
    circuit, (terms, matrix) = ising.ansatz(QUBITS, 1), FORMS[form]()
    expected = pytest.approx(
        energy(circuit, matrix if scipy.sparse.issparse(matrix) else np.asarray(matrix)), abs=1e-11
    )
    assert expectation(terms)(circuit) == expected
    assert sweep(circuit, terms, max_sweeps=0).loss == expected


def test_a_generator_is_read_once_and_kept():
    circuit, terms = ising.ansatz(3, 1), [("Z", [q], 1.0) for q in range(3)]
    loss = expectation(iter(terms))
    assert loss(circuit) == loss(circuit) == pytest.approx(energy(circuit, terms))


@pytest.mark.parametrize(
    ("make", "qubits"),
    [(qtn.MPO_ham_heis, 200), (functools.partial(quimb.ham_heis, sparse=True), 12)],
    ids=["MPO", "sparse"],
)
def test_local_terms_are_found_again(make, qubits):
    terms = read_hamiltonian(make(qubits), range(qubits)).terms
    assert [(type(term), term.qubits) for term in terms] == [
        (PauliTerm, (q, q + 1)) for q in range(qubits - 1)
    ]


def flipped_chain(qubits):
    circuit = qtn.Circuit(qubits)
    for qubit in range(qubits):
        circuit.ry(3.0, qubit, parametrize=True)
    return circuit


def test_long_products_are_never_made_dense_and_never_dropped():
    qubits = 120
    circuit, chance = flipped_chain(qubits), np.sin(1.5) ** 2
    projector = qtn.MPO_product_operator([np.diag([0.0, 1.0])] * qubits)
    hop = [("+", 0), *(("n", q) for q in range(1, qubits))]
    for terms, expected in [
        ([("Z" * qubits, range(qubits), 2)], 2 * np.cos(3.0) ** qubits),
        (projector + qtn.MPO_identity(qubits), chance**qubits + 1),
        (SparseOperatorBuilder([hop, [("-", 0), *hop[1:]]]), np.sin(3.0) * chance ** (qubits - 1)),
    ]:
        assert sweep(circuit, terms, max_sweeps=0).loss == pytest.approx(expected, abs=1e-11)


BAD = {
    "letter": ([("Z", [0], 1), ("XQ", (0, 1), 1)], r"term 1, \('XQ', \(0, 1\), 1\), holds the letter 'Q'"),
    "length": ([("XX", [0], 1)], r"term 0, \('XX'.*2 letters for 1 qubits"),
    "twice": ([("XZ", (1, 1), 1)], r"term 0.*each once"),
    "outside": ([("X", [0], 1), ("X", [6], 1)], r"term 1.*outside.*0 to 5"),
    "negative": ([("X", [-1], 1)], "term 0.*outside"),
    "unordered": ([("XZ", {0, 1}, 1)], "term 0.*no order"),
    "nested": ([("X", [[0]], 1)], "term 0.*by number"),
    "no number": ([("X", [0], "1")], "term 0.*end with a number"),
    "NaN": ([("X", [0], float("nan"))], "term 0.*finite"),
    "pair": ([("X", [0], 1), ("X", 1.0)], r"term 1 is \('X', 1.0\)"),
    "not in a list": (("X", [0], 1), "list of Pauli strings"),
    "imaginary": ([("X", [0], 2j), ("X", [0], -2j), ("ZZ", (1, 2), 1j)], r"term 2.*not Hermitian"),
    "imaginary constant": ([("", (), 1j)], "term 0.*not Hermitian"),
    "lone hop": ({(0, 1): HOP, (1, 0): HOP, (2, 3): HOP / 9}, r"term at \(2, 3\) is not Hermitian"),
    "wide": ({(0, 1, 2, 3): WIDE}, r"term at \(0, 1, 2, 3\) is not Hermitian"),
    "builder": (
        SparseOperatorBuilder([(1, ("+", 0), ("-", 1))]),
        r"term \(\('\+', 0\), \('-', 1\)\) is not Herm",
    ),
    "MPO": (qtn.MPO_rand(6, 3, dtype=complex, seed=1), "MPO is not Hermitian"),
    "long MPO": (qtn.MPO_ham_heis(7), "MPO lies outside"),
    "spin 1": (qtn.MPO_ham_heis(6, S=1), "MPO does not act on qubits"),
    "small matrix": (quimb.ham_heis(5, sparse=True), r"matrix has the shape \(32, 32\).*\(64, 64\)"),
    "state": (quimb.rand_ket(64, seed=1), "target="),
    "empty": ([], "empty"),
    "labels": ([("IZX", 0.5)], r'order.*\("XZ", \(0, 1\), 0.5\)'),
    "labels last": ([(0.5, "IZX")], "order"),
    "labels alone": (["IZX"], "order"),
    "one label": ("IZX", "order"),
    "labels as keys": ({"IZX": 0.5}, "order"),
    "fermions' terms": ({((0, 1), (1, 0)): 1.0}, "jordan_wigner"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_term_is_named(case):
    circuit, (terms, message) = ising.ansatz(QUBITS, 1), BAD[case]
    for run in (lambda: expectation(terms)(circuit), lambda: sweep(circuit, terms)):
        with pytest.raises(SafeExecError, match=message):
            run()


X, Y, Z = (np.asarray(quimb.pauli(letter)) for letter in "XYZ")
LONG_HOP = [("+", 0), *(("n", q) for q in range(1, 20))]


def read(terms, qubits=QUBITS):
    return read_hamiltonian(terms, range(qubits))


@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize("form", ["strings", "hop and conjugate", "wide conjugates", "sparse", "complex MPO"])
def test_the_unit_of_energy_does_not_matter(form, scale):
    circuit, (terms, matrix) = ising.ansatz(QUBITS, 1), FORMS[form]()
    if isinstance(terms, list):
        terms = [(letters, where, scale * float(value)) for letters, where, value in terms]
    else:
        terms = {key: scale * one for key, one in terms.items()} if isinstance(terms, dict) else scale * terms
    assert expectation(terms)(circuit) / scale == pytest.approx(energy(circuit, matrix), abs=1e-11)


def test_a_small_term_is_kept_beside_a_large_one():
    zz, x = qtn.MPO_product_operator([Z, Z]), qtn.MPO_product_operator([X, np.eye(2)])
    for terms in (
        [("ZZ", (0, 1), 1e15), ("X", [0], 1e-15)],
        1e15 * np.kron(Z, Z) + 1e-15 * np.kron(X, np.eye(2)),
        1e15 * zz + 1e-15 * x,
    ):
        (term,) = read(terms, 2).terms
        assert sorted(term.strings.values()) == pytest.approx([1e-15, 1e15], rel=1e-14, abs=0)
    assert list(read(1e15 * np.eye(2) + Z / 2, 1).terms[0].strings.values()) == [0.5]


@pytest.mark.parametrize(
    "terms",
    [
        [("", (), 1e15), ("Z", [0], 1e-15j)],
        [("Z", [0], 1e15), ("Z", [0], 1e-15j)],
        [("XY", (0, 1), 1e15j), ("XY", (0, 1), -1e15j), ("Z", [0], 1j)],
        [("Z", [0], 1e-15 + 1e-20j)],
        {(0, 1, 2, 3): 1e15 * (WIDE + WIDE.conj().T), (3, 2, 1, 0): WIDE},
        {(0, 1): 1e15 * HOP, (1, 0): 1e15 * HOP, 2: RAISING},
        {0: 1e14 * np.eye(2) + 1j * Z},
        {0: np.complex64(1e5 * np.eye(2) + 1j * Z)},
        {0: 1e15 * np.eye(2) + 1e-3 * RAISING},
        {0: 1e10 * X + 1j * Z},
        1e10 * qtn.MPO_identity(20, dtype=complex) + 1j * qtn.MPO_ham_heis(20),
        1e10 * qtn.MPO_identity(20, dtype=complex) + qtn.MPO_rand(20, 3, seed=1) * 1e3,
        SparseOperatorBuilder([(1e15, ("z", 0)), LONG_HOP]),
        SparseOperatorBuilder([LONG_HOP, (1 + 1e-9, ("-", 0), *LONG_HOP[1:])]),
    ],
)
def test_a_large_term_hides_no_term_that_is_not_hermitian(terms):
    with pytest.raises(SafeExecError, match="not Hermitian"):
        read(terms, 20)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("qubits", [1, 2, 6])
def test_rounding_is_not_taken_for_a_fault(qubits, dtype):
    for seed, offset in enumerate([0, 0, 1e3, 1e8 if dtype is np.complex128 else 1e2] * 3):
        basis = np.asarray(quimb.rand_uni(2**qubits, seed=seed), dtype)
        levels = (offset + np.linspace(-1, 1, 2**qubits)).astype(dtype)
        assert read(basis * levels @ basis.conj().T, qubits).mean == pytest.approx(offset, 1e-5, 1e-5)


def test_a_long_compressed_mpo_and_noisy_integrals_count_as_hermitian():
    assert read(compressed(qtn.MPO_ham_heis(100, bz=0.3)), 100).mean == pytest.approx(0, abs=1e-10)
    hops = [(1.0, 0, 1), (1.0, 1, 0), (1e-10, 2, 3), (1e-10 + 1e-17, 3, 2)]
    assert len(read(SparseOperatorBuilder([(c, ("+", a), ("-", b)) for c, a, b in hops])).terms) == 2


def test_the_digest_tells_the_smallest_difference_and_ignores_the_order():
    terms = [("X", [0], 0.1), ("X", [0], 0.2), ("X", [0], 0.3), ("ZY", (1, 2), 1.0), ("", (), 1e15)]
    assert read(terms).digest == read([*terms[:3][::-1], terms[4], ("YZ", (2, 1), 1)]).digest
    assert read(terms).digest != read([*terms, ("Y", [0], 1e-300)]).digest
    wide = WIDE + WIDE.conj().T
    turned = scipy.sparse.csr_array(quimb.permute(wide, [2] * 4, (1, 0, 2, 3)))
    assert read({(0, 1, 2, 3): wide}).digest == read({(1, 0, 2, 3): turned}).digest
    assert read({(0, 1, 2, 3): wide}).digest != read({(1, 0, 2, 3): wide}).digest
    operators = [qtn.MPO_rand_herm(QUBITS, 3, seed=seed) for seed in (1, 1, 2)]
    assert len({read(operator).digest for operator in operators}) == 2


def test_a_builders_sites_go_to_the_sites_of_the_same_names():
    peps, snake = qtn.PEPS.rand(2, 2, 2, seed=1), [(0, 0), (0, 1), (1, 1), (1, 0)]
    terms = [(1.0, ("z", (0, 0)), ("x", (1, 0))), (0.5, ("x", (1, 1)))]
    expected = expectation([("ZX", (0, 2), 1.0), ("X", [3], 0.5)])(qtn.Dense1D(peps.to_dense()))
    assert expectation(SparseOperatorBuilder(terms, HilbertSpace(snake)))(peps) == pytest.approx(expected)


def assert_means(operator, terms):
    circuit = ising.ansatz(3, 1)
    assert expectation(operator)(circuit) == pytest.approx(energy(circuit, terms), abs=1e-12)


@pytest.mark.slow
def test_qiskits_operators():
    info = pytest.importorskip("qiskit.quantum_info")
    operator = info.SparsePauliOp.from_sparse_list(MIXED, 3)
    for form in (operator, info.Operator(operator), info.SparseObservable.from_sparse_pauli_op(operator)):
        assert_means(form, MIXED)
    assert_means(info.Pauli("-IZX"), [("XZ", (0, 1), -1)])
    assert_means(operator @ operator, np.linalg.matrix_power(dense(MIXED, 3), 2))
    for bad, message in ((operator.to_list(), "order"), (operator.paulis, "Give a SparsePauliOp")):
        with pytest.raises(SafeExecError, match=message):
            expectation(bad)


@pytest.mark.slow
def test_openfermions_operators():
    openfermion = pytest.importorskip("openfermion")
    operator = openfermion.QubitOperator("0.5 [X0 Z1] - 1.2 [Y2] + 0.25 []")
    assert_means(operator, MIXED)
    assert_means(operator.terms, MIXED)
    with pytest.raises(SafeExecError, match="jordan_wigner"):
        expectation(openfermion.FermionOperator("0^ 0"))


@pytest.mark.slow
def test_pennylanes_operators():
    qml = pytest.importorskip("pennylane")
    words = [qml.Y(2), qml.Z(1) @ qml.X(0), qml.I(0)]
    operator = qml.Hamiltonian(qml.numpy.array([-1.2, 0.5, 0.25]), words)
    for form in (operator, qml.dot([-1.2, 0.5, 0.25], words), operator.pauli_rep):
        assert_means(form, MIXED)
    assert_means(qml.Hermitian(np.kron(Z, X), [1, 0]) / 2 - 1.2 * qml.Y(2) + 0.25 * qml.I(0), MIXED)
    assert_means(
        qml.Hamiltonian([0.5, -1.2, 0.25], [qml.Hermitian(np.kron(Z, X), [1, 0]), *words[::2]]), MIXED
    )
    assert_means(qml.SparseHamiltonian(scipy.sparse.csr_matrix(dense(MIXED, 3)), range(3)), MIXED)
    assert_means(qml.map_wires(0.5 * qml.X(0) @ qml.Z(1) - 1.2 * qml.Y(2), dict(enumerate("cab"))), MIXED[:2])
    with pytest.raises(SafeExecError, match="jordan_wigner"):
        expectation(qml.FermiC(0) * qml.FermiA(0))


@pytest.mark.slow
def test_the_manuals_molecule(tmp_path):
    pytest.importorskip("openfermion")
    (example,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/circuits.md").read_text(), re.DOTALL | re.M)
    run_script(example, tmp_path)
