"""`expectation`'s value and gradient for `TNOptimizer`, straight from the angles and with no trace."""

from collections.abc import Callable, Sequence
from typing import Any

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.from_network import sequence_of
from safeexec.quimb._circuit.gates import AssumingUnitary, MovableGates
from safeexec.quimb._energy.evaluation import CircuitLoss, Evaluator
from safeexec.quimb._energy.routes import announce
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian
from safeexec.quimb._optimizer.targets import CircuitVector, NetworkVector
from safeexec.quimb._parallel import warn_if_wasted
from safeexec.quimb._statevector.native import NativeCode

#: From the optimiser's vector to the energy and its gradient.
Shortcut = Callable[[Array], tuple[float, Array]]


def plan_shortcut(
    network: Any,
    movable: Sequence[Any],
    angles_of: CircuitVector | NetworkVector,
    hamiltonian: Hamiltonian,
    *,
    dtype: Any,
    optimize: Any,
    executor: Any,
    cache: bool,
    progress: bool,
) -> Shortcut | None:
    """None if the function of one of the `movable` gates cannot be differentiated."""
    unitary, code = MovableGates.of(movable, assume_unitary=True), NativeCode(cache, progress)
    if not unitary.has_slopes:
        return None

    def plan(assume_unitary: bool) -> Evaluator:
        gates = unitary if assume_unitary else MovableGates.of(movable, assume_unitary=False)
        sequence = sequence_of(network, movable, gates.families, dtype)
        loss = CircuitLoss.planned(gates, sequence, hamiltonian.terms, hamiltonian.constant, optimize, code)
        if progress:
            announce(loss.parts)
        warn_if_wasted(loss.parts, executor)
        return Evaluator(loss, executor)

    evaluator = AssumingUnitary(plan)

    def shortcut(vector: Array) -> tuple[float, Array]:
        angles, pull_back = angles_of.linearise(vector)
        value, by_angles = evaluator.run(lambda evaluate: evaluate(angles))
        return value, pull_back(by_angles)

    return shortcut
