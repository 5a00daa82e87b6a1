"""`expectation`'s value and gradient for `TNOptimizer`, straight from the angles and with no trace."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from safeexec._errors import SafeExecWarning
from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.gates import is_quimbs
from safeexec.quimb._circuit.networks import movable_gates, sequence_of, sites_of
from safeexec.quimb._energy.evaluation import CircuitLoss, Evaluator
from safeexec.quimb._energy.expectation import Expectation
from safeexec.quimb._energy.routes import announce, choose_route
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._statevector.native import NativeCode

# About what it takes to send a step to a worker and get its result.
_ROUND_TRIP_NANOSECONDS = 1e6


class AngleMap(Protocol):
    """From the optimiser's vector to the angles of the movable tensors, and back for a gradient."""

    def angles(self, vector: Array, /) -> Array: ...

    def gradient(self, vector: Array, by_angles: Array, /) -> Array: ...


class Shortcut:
    """It serves quimb's own gates on a constant initial state. Anything else needs JAX's derivatives."""

    def __init__(
        self,
        loss: Expectation,
        network: Any,
        movable: Sequence[Any],
        angles: AngleMap,
        executor: Any,
        cache: bool,
    ) -> None:
        self._loss, self._network, self._angles = loss, network, angles
        # By key, since quimb pickles a network with copies of its tensors.
        key_of = {id(tensor): key for key, tensor in network.tensor_map.items()}
        self._keys = [key_of[id(tensor)] for tensor in movable]
        self._executor, self._cache = executor, cache
        self._evaluator: Evaluator | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy chooses its route again."""
        return vars(self) | {"_evaluator": None}

    def prepare(self, *, progress: bool) -> bool:
        """Check the terms and choose the route. Returns whether there is a shortcut."""
        hamiltonian = read_hamiltonian(self._loss.terms, sites_of(self._network))
        movable = [self._network.tensor_map[key] for key in self._keys]
        if not all(is_quimbs(getattr(tensor, "fn", None), tensor.get_params()) for tensor in movable):
            return False
        gates = movable_gates(movable)
        sequence = sequence_of(self._network, movable, gates.families)
        if sequence.norm is None:
            return False
        parts = choose_route(sequence, hamiltonian.terms, self._loss.optimize)
        if progress:
            announce(parts)
        loss = CircuitLoss(
            gates, parts, hamiltonian.constant, is_fit=False, code=NativeCode(self._cache, progress)
        )
        self._evaluator = Evaluator(loss, self._executor)
        longest = max((part.nanoseconds for part in parts), default=0)
        if self._executor is not None and loss.nanoseconds - longest < _ROUND_TRIP_NANOSECONDS:
            warnings.warn(
                f"A step takes about {loss.nanoseconds / 1e6:.2g} ms in-process, and sharing it out would "
                "save less than sending it costs. Leave out executor= to make this optimisation faster.",
                SafeExecWarning,
                stacklevel=5,
            )
        return True

    def __call__(self, vector: Array) -> tuple[float, Array]:
        if self._evaluator is None:
            self.prepare(progress=False)
        assert self._evaluator is not None
        value, by_angles = self._evaluator(self._angles.angles(vector))
        return value, self._angles.gradient(vector, by_angles)
