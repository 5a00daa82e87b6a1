"""Near the limit on memory, work either runs or is refused beforehand with its size."""

import subprocess
import sys

import ising
import pytest
import quimb.tensor as qtn

from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, _memory_limit, expectation, sweep
from safeexec.quimb._contracting import paths
from safeexec.quimb._energy import routes

UNDER_ULIMIT = """
import resource, sys
import jax, numpy as np, psutil, quimb.tensor as qtn
from safeexec import SafeExecError
from safeexec.quimb import TNOptimizer, expectation

circuit = qtn.Circuit(18)
for layer in range(3):
    for qubit in range(18):
        circuit.ry(0.1 * qubit + layer, qubit, parametrize=True)
        circuit.cx(qubit, (5 * qubit + 1) % 18)
    circuit.apply_gate_raw(np.fft.fft(np.eye(8), norm="ortho"), (3, 9, 1), contract=False)
limit = psutil.Process().memory_info().vms + (int(sys.argv[1]) << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    optimizer = TNOptimizer(circuit, expectation([("Z" * 18, range(18), 1.0)]), progbar=False)
except SafeExecError as error:
    print(error)
else:
    optimizer.optimize(2)
    jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once its back end has started.
    print("ran")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("mebibytes", "said"), [(100, "the limit here"), (700, "ran")])
def test_under_ulimit_a_route_runs_or_is_refused(mebibytes, said, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    command = [sys.executable, "-c", UNDER_ULIMIT, str(mebibytes)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert said in done.stdout, done.stderr


@pytest.fixture
def set_limit(monkeypatch):
    def set_limit(mebibytes):
        for module in (_memory_limit, paths, routes):
            monkeypatch.setattr(module, "memory_limit", lambda: int(mebibytes * 2**20))

    return set_limit


def scrambled(qubits, layers=4):
    circuit = qtn.Circuit(qubits)
    for layer in range(layers):
        for qubit in range(qubits):
            circuit.ry(0.1 * qubit + layer, qubit, parametrize=True)
            circuit.cx(qubit, (qubit + 2 * layer + 1) % qubits)
    return circuit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goal", "size"),
    [({"terms": [("Z" * 20, range(20), 1.0)]}, 112), ({"target": qtn.MPS_rand_state(20, 2, seed=1)}, 56)],
    ids=["energy", "fit"],
)
def test_sweep_refuses_a_local_update_that_does_not_fit(goal, size, set_limit):
    set_limit(size - 1)
    with pytest.raises(SafeExecError, match=f"local update of sweep needs {size} MiB"):
        sweep(scrambled(20), **goal, max_sweeps=0)
    set_limit(size + 1)
    sweep(scrambled(20), **goal, max_sweeps=0)


@pytest.mark.slow
def test_a_refusal_gives_the_size_of_the_state_vector(set_limit):
    set_limit(1)
    with pytest.raises(SafeExecError, match=r"vector of 16 qubits would need 2 MiB.*32-bit.*Raise the limit"):
        TNOptimizer(scrambled(16), expectation([("Z" * 16, range(16), 1.0)]))


@pytest.mark.slow
def test_a_state_vector_does_not_count_against_itself(set_limit):
    first, second = (expectation([(letter * 20, range(20), 1.0)]) for letter in "XZ")
    optimizer = TNOptimizer(scrambled(20), lambda state: first(state) * second(state), progbar=False)
    loss = ising.step(optimizer)[0]
    set_limit(1)
    assert ising.step(optimizer)[0] == loss
