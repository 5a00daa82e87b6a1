"""The checkpoint reader, on files that are damaged, hostile or merely saved by another program."""

import codecs
import hashlib
import json
import math
import shutil
from pathlib import Path

import ising
import numpy as np
import pytest
import quimb
import quimb.tensor as qtn
from circuit_samples import energy
from hypothesis import given, settings
from hypothesis import strategies as st
from quimb.tensor.array_ops import PArray
from quimb.tensor.circuit import PARAM_GATES

from safeexec import SafeExecError
from safeexec.quimb import sweep

GOLDEN_FOLDER = Path(__file__).parents[1] / "golden"
GOLDEN = (GOLDEN_FOLDER / "checkpoint_v1.json").read_bytes()
RUN = json.loads(GOLDEN)["run"]
CIRCUIT, TERMS = ising.ansatz(4, 1), ising.hamiltonian(4, 1.0)


def resume(path, data):
    path.write_bytes(data)
    return sweep(CIRCUIT, TERMS, checkpoint=path, max_sweeps=1, callback=lambda run: True)


def signed(run):
    digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()
    return json.dumps(json.loads(GOLDEN) | {"run": run, "sha256": digest}).encode()


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + GOLDEN,
        b"\n\n" + json.dumps(json.loads(GOLDEN), indent=2).replace("\n", "\r\n").encode() + b"\r\n",
        GOLDEN.decode().encode("utf-16"),
    ],
    ids=["BOM", "indented with CRLF", "UTF-16"],
)
def test_a_file_that_an_editor_saved_resumes(data, tmp_path):
    assert resume(tmp_path / "run", data).losses[:-1] == RUN["losses"]


@pytest.mark.parametrize(
    "data", [b"[" * 10**6, b'{"a":' * 10**5, b"[" * 65 + b"]" * 65, ("[" * 10**5).encode("utf-16")], ids=len
)
def test_deep_nesting_is_refused(data, tmp_path):
    with pytest.raises(SafeExecError, match="more than 64 lists and objects"):
        resume(tmp_path / "run", data)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "run").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(SafeExecError, match="larger than 256 MiB"):
        sweep(CIRCUIT, TERMS, checkpoint=tmp_path / "run")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just(10**400),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(sorted(RUN)), inner, max_size=3)
    ),
    max_leaves=6,
)


@st.composite
def with_other_bytes(draw):
    data = GOLDEN
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data = (
            data[:at]
            + draw(st.binary(max_size=4) | JSON.map(json.dumps).map(str.encode))
            + data[at + draw(st.integers(0, 30)) :]
        )
    return data


@st.composite
def with_other_values(draw):
    """With a checksum that fits."""
    run, key = dict(RUN), draw(st.sampled_from(sorted(RUN)))
    if isinstance(run[key], list) and draw(st.booleans()):
        at = draw(st.integers(0, len(run[key])))
        run[key] = [*run[key][:at], draw(st.floats() | JSON), *run[key][at + 1 :]]
    else:
        run[key] = draw(JSON)
    return signed(draw(st.just(run) | st.just(run) | JSON))


def check_any_file(path, data):
    try:
        result = resume(path, data)
    except SafeExecError:
        assert path.read_bytes() == data
    else:
        assert isinstance(result.loss, float)
        assert result.circuit.N == 4


@settings(max_examples=80)
@given(with_other_bytes() | with_other_values())
def test_any_file_resumes_or_is_refused_and_kept(tmp_path_factory, data):
    check_any_file(tmp_path_factory.getbasetemp() / "fuzzed.json", data)


def test_a_released_checkpoint_of_a_state_in_single_precision_resumes(tmp_path):
    path = Path(shutil.copy(GOLDEN_FOLDER / "checkpoint_v1_single.json", tmp_path))
    stored = json.loads(path.read_text())["run"]["losses"]
    circuit = qtn.Circuit(psi0=qtn.Dense1D(np.array([0.1, 0.7, 0.5, 0.5], "float32")))
    circuit.ry(0.3, 0, parametrize=True)
    terms = {(0, 1): np.diag([3.0, 1.0, 0.0, 7.0])}
    assert sweep(circuit, terms, checkpoint=path, max_sweeps=0).losses == stored


def problem(angle=0.3, scale=2.0, text="2 * a", fixed=0.5, psi0="000", order="ab", way=None, **options):
    circuit = qtn.Circuit(psi0=qtn.MPS_computational_state(psi0), **options)
    circuit.apply_gate_raw(np.array(quimb.hadamard(), np.complex64), [2])
    circuit.apply_gate("CRX", angle, 2, 0, **(way or {}))
    circuit.apply_gate_raw(PArray(lambda p: PARAM_GATES["RY"](scale * p), [0.1]), [1])
    for qubit, label in enumerate(["RY", "RX", "RZ"]):
        circuit.apply_gate(label, 0.0, qubit, parametrize=True, tags="MOVES" if qubit < 2 else None)
    values = {name: {"a": 0.1, "b": 0.2}[name] for name in order} | {"c": fixed}
    circuit.register_named_params(values, {3: [text], 4: ["b + c"], 5: ["c"]})
    return circuit


def run(path, circuit=None, field=0.5, **options):
    terms = [("", (), -2000.0), ("ZZ", (0, 1), 1.0), ("Y", [1], field)][:: options.pop("direction", 1)]
    options = {"terms": terms, "tags": ["MOVES", 2], "max_sweeps": 1} | options
    return sweep(circuit or problem(), checkpoint=path, **options)


def nudged(value):
    return math.nextafter(value, 9)


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"field": nudged(0.5)},
        lambda: {"circuit": problem(angle=nudged(0.3))},
        lambda: {"circuit": problem(scale=nudged(2.0))},
        lambda: {"circuit": problem(fixed=nudged(0.5))},
        lambda: {"circuit": problem(text="2 * a + 1e-13")},
        lambda: {"circuit": problem(psi0="001")},
        lambda: {"circuit": problem(way={"dagger": True})},
        lambda: {"tags": "MOVES"},
        lambda: {"terms": None, "target": np.ones(8)},
    ],
    ids=["term", "angle", "function", "name", "expression", "psi0", "dagger", "tags", "target"],
)
def test_the_least_difference_makes_another_problem(change, tmp_path):
    run(tmp_path / "run", max_sweeps=0)
    with pytest.raises(SafeExecError, match="another problem"):
        run(tmp_path / "run", **change())


def test_a_constant_expression_counts_by_its_exact_value(tmp_path):
    run(tmp_path / "run", problem(text=np.float32(0.1)), max_sweeps=0)
    run(tmp_path / "run", problem(text=float(np.float32(0.1))), max_sweeps=0)
    with pytest.raises(SafeExecError, match="another problem"):
        run(tmp_path / "run", problem(text=0.1))


def test_a_target_is_part_of_the_problem(tmp_path):
    for _ in range(2):
        run(tmp_path / "run", terms=None, target=problem(), max_sweeps=0)
    with pytest.raises(SafeExecError, match="another problem"):
        run(tmp_path / "run", terms=None, target=problem(angle=nudged(0.3)))


def test_the_order_of_names_and_terms_is_no_part_of_the_problem(tmp_path):
    first = run(tmp_path / "run")
    again = run(tmp_path / "run", problem(order="ba"), direction=-1)
    assert (again.losses, again.circuit.named_params) == (first.losses, first.circuit.named_params)


def test_the_golden_checkpoint_of_format_2_resumes(tmp_path):
    path = Path(shutil.copy(GOLDEN_FOLDER / "checkpoint_v2.json", tmp_path))
    stored = json.loads(path.read_text())["run"]["losses"]
    terms = [("ZZ", (0, 1), 1.0), ("X", [1], 0.5)]
    result = sweep(qtn.circ_qaoa({(0, 1): 1.0}, 1, [0.3], [0.4]), terms, checkpoint=path, max_sweeps=0)
    assert result.losses == stored
    assert result.loss == pytest.approx(energy(result.circuit, terms), abs=1e-12)
