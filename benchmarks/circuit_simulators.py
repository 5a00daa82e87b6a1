"""Each simulator at the best that we could get from it, in double precision.

A function here does its imports, which are not timed, and returns a builder. That takes a problem and returns
a function from angles to the energy and its gradient.
"""

import numpy as np
from circuit_problems import as_quimb, decomposed, light_cones


def safeexec():
    from safeexec.quimb import TNOptimizer, expectation

    def build(problem):
        circuit, tags = as_quimb(problem)
        options = {"tags": tags, "shared_tags": tags} if tags else {}
        return TNOptimizer(
            circuit, expectation(problem["terms"]), progbar=False, **options
        ).vectorized_value_and_grad

    return build


def rotations(gates):
    """The gates with one angle each. Up to a phase, a U3 is three rotations."""
    for name, qubits, variables in gates:
        if name == "U3":
            yield from (
                ("RZ", qubits, variables[2]),
                ("RY", qubits, variables[0]),
                ("RZ", qubits, variables[1]),
            )
        else:
            yield name, qubits, variables[0] if variables else None


def qulacs():
    import qulacs

    def build(problem):
        width, sources = problem["qubits"], []
        circuit, observable = qulacs.ParametricQuantumCircuit(width), qulacs.Observable(width)
        for name, qubits, variable in rotations(problem["gates"]):
            if variable is None:
                getattr(circuit, f"add_{name}_gate")(*qubits)
                continue
            sources.append(variable)
            if len(qubits) > 1:
                axes = ["IXYZ".index(letter) for letter in name[1:]]
                circuit.add_parametric_multi_Pauli_rotation_gate(list(qubits), axes, 0.0)
            else:
                getattr(circuit, f"add_parametric_{name}_gate")(*qubits, 0.0)
        for letters, qubits, coefficient in problem["terms"]:
            observable.add_operator(coefficient, " ".join(map("{} {}".format, letters, qubits)))
        state, work, costate = (qulacs.QuantumState(width) for _ in range(3))

        def step(angles):
            for at, angle in enumerate((-angles[sources]).tolist()):
                circuit.set_parameter(at, angle)
            state.set_zero_state()
            circuit.update_quantum_state(state)
            observable.apply_to_state(work, state, costate)
            energy = qulacs.state.inner_product(state, costate).real
            return energy, -2 * np.bincount(sources, circuit.backprop_inner_product(costate), len(angles))

        return step

    return build


def lightning(sparse=False):
    import pennylane as qml
    from pennylane.devices import ExecutionConfig

    kinds = {"RX": qml.RX, "RY": qml.RY, "RZ": qml.RZ, "RZZ": qml.IsingZZ, "CZ": qml.CZ, "H": qml.Hadamard}
    kinds |= {"CNOT": qml.CNOT, "X": qml.X, "S": qml.S, "MULTIRZ": qml.MultiRZ}
    kinds["SDG"] = lambda wires: qml.adjoint(qml.S(wires))

    def build(problem):
        wires, gates = range(problem["qubits"]), list(rotations(decomposed(problem["gates"], ladders=False)))
        device, config = (
            qml.device("lightning.qubit", wires=wires),
            ExecutionConfig(gradient_method="adjoint"),
        )
        words = [
            qml.pauli.PauliWord(dict(zip(qubits, letters, strict=True)))
            for letters, qubits, _ in problem["terms"]
        ]
        observable = qml.Hamiltonian(
            [term[2] for term in problem["terms"]], [word.operation() for word in words]
        )
        if sparse:
            observable = qml.SparseHamiltonian(observable.sparse_matrix(wires), wires)
        sources = [variable for *_, variable in gates if variable is not None]
        fixed = [kinds[name](wires=qubits) if variable is None else None for name, qubits, variable in gates]

        def step(angles):
            operations = [
                known or kinds[name](angles[variable], wires=qubits)
                for known, (name, qubits, variable) in zip(fixed, gates, strict=True)
            ]
            tape = qml.tape.QuantumScript(
                operations, [qml.expval(observable)], trainable_params=range(len(sources))
            )
            (energy,), (slopes,) = device.execute_and_compute_derivatives([tape], config)
            return float(energy), np.bincount(sources, np.ravel(slopes), len(angles))

        return step

    return build


def tensorcircuit(cones=False):
    import jax
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_dtype("complex128")

    def build(problem):
        parts = list(light_cones(problem)) if cones else [problem]
        matrices = [
            tc.quantum.PauliStringSum2COO(
                [
                    [
                        " XYZ".index(dict(zip(qubits, letters, strict=True)).get(q, " "))
                        for q in range(part["qubits"])
                    ]
                    for letters, qubits, _ in part["terms"]
                ],
                [term[2] for term in part["terms"]],
            )
            for part in parts
        ]

        def energy(angles):
            total = 0
            for part, matrix in zip(parts, matrices, strict=True):
                circuit = tc.Circuit(part["qubits"])
                for name, qubits, variables in decomposed(part["gates"]):
                    named = {
                        key: angles[at] for key, at in zip(("theta", "phi", "lbd"), variables, strict=False)
                    }
                    getattr(circuit, {"U3": "u", "SDG": "sd"}.get(name, name.lower()))(*qubits, **named)
                total += tc.templates.measurements.operator_expectation(circuit, matrix)
            return total

        compiled = jax.jit(jax.value_and_grad(energy))
        return lambda angles: tuple(map(np.asarray, compiled(angles)))

    return build


def by_cones(build):
    def build_all(problem):
        steps = list(map(build, light_cones(problem)))
        return lambda angles: tuple(map(sum, zip(*(step(angles) for step in steps), strict=True)))

    return build_all


SIMULATORS = {
    "safeexec": safeexec,
    "qulacs": qulacs,
    "qulacs/cones": lambda: by_cones(qulacs()),
    "lightning": lightning,
    "lightning/sparse": lambda: lightning(sparse=True),
    "lightning/cones": lambda: by_cones(lightning()),
    "tensorcircuit": tensorcircuit,
    "tensorcircuit/cones": lambda: tensorcircuit(cones=True),
}
