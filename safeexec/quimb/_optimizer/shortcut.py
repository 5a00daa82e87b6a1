"""`expectation`'s value and gradient for `TNOptimizer`, straight from the angles and with no trace."""

from collections.abc import Sequence
from typing import Any, Protocol

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.from_network import sequence_of
from safeexec.quimb._circuit.gates import MovableGates, NotUnitaryError
from safeexec.quimb._energy.evaluation import CircuitLoss, Evaluator
from safeexec.quimb._energy.routes import announce
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian
from safeexec.quimb._parallel import warn_if_wasted
from safeexec.quimb._statevector.native import NativeCode


class AngleMap(Protocol):
    """From the optimiser's vector to the angles of the movable tensors, and back for a gradient."""

    def angles(self, vector: Array, /) -> Array: ...

    def gradient(self, vector: Array, by_angles: Array, /) -> Array: ...


class Shortcut:
    """It takes the user's own gates to be unitary, and plans again if one turns out not to be."""

    def __init__(
        self,
        network: Any,
        movable: Sequence[Any],
        angles: AngleMap,
        hamiltonian: Hamiltonian,
        *,
        dtype: Any,
        optimize: Any,
        executor: Any,
        cache: bool,
        progress: bool,
    ) -> None:
        self._network, self._movable, self._angles, self._hamiltonian = network, movable, angles, hamiltonian
        self._optimize, self._executor, self._progress = optimize, executor, progress
        self._dtype, self._code = dtype, NativeCode(cache, progress)

    def prepare(self) -> bool:
        """Choose the route. Returns False if a gate's function cannot be differentiated."""
        gates = MovableGates.of(self._movable, assume_unitary=True)
        if gates.has_slopes:
            self._plan(gates)
        return gates.has_slopes

    def _plan(self, gates: MovableGates) -> None:
        hamiltonian = self._hamiltonian
        sequence = sequence_of(self._network, self._movable, gates.families, self._dtype)
        loss = CircuitLoss.planned(
            gates, sequence, hamiltonian.terms, hamiltonian.constant, self._optimize, self._code
        )
        if self._progress:
            announce(loss.parts)
        warn_if_wasted(loss.parts, self._executor)
        self._evaluator = Evaluator(loss, self._executor)

    def __call__(self, vector: Array) -> tuple[float, Array]:
        angles = self._angles.angles(vector)
        try:
            value, by_angles = self._evaluator(angles)
        except NotUnitaryError:
            self._plan(MovableGates.of(self._movable, assume_unitary=False))
            value, by_angles = self._evaluator(angles)
        return value, self._angles.gradient(vector, by_angles)
