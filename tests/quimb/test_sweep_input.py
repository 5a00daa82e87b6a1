"""Input that `sweep` refuses, before it reports or writes anything."""

import ising
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import too_wide

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb import sweep

Z, ZZ = quimb.pauli("Z"), quimb.pauli("Z") & quimb.pauli("Z")


def small(*extra, **options):
    circuit = qtn.Circuit(3, **options)
    circuit.ry(0.3, 0, parametrize=True)
    circuit.rx(0.2, 1, parametrize=True)
    for array, where in extra:
        circuit.apply_gate_raw(array, where)
    return circuit


def with_nan():
    circuit = small()
    circuit.set_params({1: np.array([np.nan])})
    return circuit


def with_shared_name():
    circuit = small()
    circuit.register_named_params({"angle": 0.1}, {0: ["angle"], 1: ["angle"]})
    return circuit


def with_swallowed_gate():
    circuit = small()
    circuit.cz(0, 1, contract=True)
    return circuit


def with_unlike_gates():
    circuit = small(gate_contract=False)
    circuit.u3(0.1, 0.2, 0.3, 0, parametrize=True)
    return circuit


CASES = {
    "outside": ({"terms": {(2, 3): ZZ}}, InputError, r"\(2, 3\) lies outside.*0 to 2"),
    "negative": ({"terms": {-1: Z}}, InputError, "outside"),
    "labelled": ({"terms": qtn.LocalHam2D(2, 2, ZZ)}, InputError, "4 sites.*3 qubits"),
    "long chain": ({"terms": qtn.LocalHam1D(4, ZZ)}, InputError, "outside"),
    "repeated": ({"terms": {(1, 1): ZZ}}, InputError, "each once"),
    "shape": ({"terms": {(0, 1): Z}}, InputError, r"shape \(2, 2\).*needs \(4, 4\)"),
    "not Hermitian": ({"terms": {0: [[0, 1e-9], [0, 0]]}}, InputError, "not Hermitian"),
    "infinite": ({"terms": {0: np.diag([1, np.inf])}}, InputError, "finite"),
    "not an array": ({"terms": {0: object()}}, InputTypeError, "array of numbers"),
    "not a dict": ({"terms": [Z]}, InputTypeError, "dict or a quimb LocalHam"),
    "empty": ({"terms": {}}, InputError, "empty"),
    "neither": ({"terms": None}, InputError, "either terms"),
    "both": ({"target": np.ones(8)}, InputError, "not both"),
    "target shape": ({"terms": None, "target": np.ones(4)}, InputError, r"needs \(8,\)"),
    "target sites": ({"terms": None, "target": qtn.MPS_rand_state(4, 2)}, InputError, "3 qubits"),
    "target operator": ({"terms": None, "target": qtn.MPO_identity(4)}, InputError, "3 qubits"),
    "target matrix": ({"terms": None, "target": np.ones((8, 8))}, InputError, "not unitary"),
    "target zero": ({"terms": None, "target": np.zeros(8)}, InputError, "norm 0"),
    "target type": ({"terms": None, "target": {0: Z}}, InputTypeError, "must be a vector"),
    "not a circuit": ({"circuit": lambda: small().psi}, InputTypeError, "Circuit"),
    "zero state": ({"circuit": lambda: small((np.zeros((2, 2)), [1]))}, InputError, "not finite"),
    "constant": ({"circuit": lambda: qtn.Circuit.from_gates([("H", 0)])}, InputError, "no free parameter"),
    "NaN angle": ({"circuit": with_nan}, InputError, "Gate 1.*finite"),
    "swallowed": ({"circuit": with_swallowed_gate}, InputError, "contract=False"),
    "shared unlike": (
        {"shared_tags": "I0", "circuit": with_unlike_gates},
        InputError,
        "Gate 2.*number of angles",
    ),
    "shared and named": (
        {"shared_tags": "RX", "circuit": with_shared_name},
        InputError,
        "Gate 1.*two places",
    ),
    "shared tag": ({"shared_tags": "U3"}, InputError, "'U3', named in shared_tags"),
    "optimize": ({"optimize": "quickest"}, InputError, "not a preset"),
    "untagged": ({"circuit": lambda: small(tag_gate_numbers=False)}, InputError, "tag_gate_numbers"),
    "half a name": ({"circuit": with_shared_name, "tags": "RX"}, InputError, "no free parameter"),
    "memory": ({"circuit": too_wide}, InputError, r"term at \(0,\) needs \S+ GiB"),
    "tag": ({"tags": ["U3"]}, InputError, "No free parameter has the tag 'U3'"),
    "group": ({"groups": ["RX", "I2"]}, InputError, "'I2', named in groups"),
    "disjoint": ({"groups": ["RX"], "tags": "RY"}, InputError, "no free parameter"),
    "group type": ({"groups": [1.5]}, InputTypeError, "groups"),
    "group_size": ({"group_size": 0}, InputError, "group_size"),
    "max_sweeps": ({"max_sweeps": 2.5}, InputTypeError, "max_sweeps"),
    "tol": ({"tol": float("nan")}, InputError, "tol"),
    "callback": ({"callback": 3}, InputTypeError, "callback"),
    "executor": ({"executor": 4}, InputTypeError, "(?i)executor"),
    "checkpoint": ({"checkpoint": "no/such/folder/run.json"}, InputError, "directory that exists"),
}


@pytest.mark.parametrize("case", CASES)
def test_is_refused(case, tmp_path):
    options, error, message = CASES[case]
    updates = []
    defaults = {"circuit": small, "terms": {0: Z}, "callback": updates.append, "checkpoint": tmp_path / "run"}
    options = defaults | options
    circuit = options.pop("circuit")()
    with pytest.raises(error, match=message):
        sweep(circuit, **options)
    assert updates == []
    assert list(tmp_path.iterdir()) == []


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        sweep(ising.ansatz(2, 1), None, np.ones(4))
