"""What `TNOptimizer` does for circuits: it takes tags with them, and gives `expectation` its shortcut."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import identity_fn, variable_finder

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.ansatz import Ansatz, no_free_parameter
from safeexec.quimb._circuit.compat import TargetHook
from safeexec.quimb._circuit.gates import consecutive
from safeexec.quimb._circuit.variables import Variables
from safeexec.quimb._energy.expectation import Expectation
from safeexec.quimb._energy.shortcut import Shortcut


@dataclass(frozen=True)
class CircuitVector:
    """A circuit's free angles as one vector, in quimb's order, which has the named parameters first."""

    variables: Variables
    norm_fn: Callable[[Any], Any] = identity_fn

    def _point(self, vector: Any) -> Any:
        named = self.variables.named
        return vector[np.roll(np.arange(len(vector)), -named)] if named else vector

    def start(self) -> Array:
        return np.roll(self.variables.start, self.variables.named)

    def angles(self, vector: Array) -> Array:
        return self.variables.angles(self._point(vector))

    def gradient(self, vector: Array, by_angles: Array) -> Array:
        gradient = self.variables.gradient(self._point(vector), by_angles)
        return np.roll(gradient, self.variables.named) if self.variables.named else gradient

    def __call__(self, vector: Any) -> Any:
        return self.norm_fn(self.variables.circuit(self._point(vector)))


@dataclass(frozen=True)
class NetworkVector:
    """`sources` says where in the vector each angle of a network's movable tensors is."""

    sources: Array

    def angles(self, vector: Array) -> Array:
        return vector[self.sources]

    def gradient(self, vector: Array, by_angles: Array) -> Array:
        return np.bincount(self.sources, by_angles, len(vector))


class CircuitOptimizer(TargetHook):
    """quimb is given such a circuit as one vector, and a `norm_fn` that first builds the circuit from it."""

    _expectation: Expectation | None = None
    _variables: Variables | None = None
    _network: Any = None

    def __init__(self, tn: Any, loss_fn: Any, **options: Any) -> None:
        only = loss_fn[0] if isinstance(loss_fn, list) and len(loss_fn) == 1 else loss_fn
        self._expectation = only if isinstance(only, Expectation) else None
        super().__init__(tn, loss_fn, **options)

    @property
    def norm_fn(self) -> Callable[[Any], Any]:
        given: Callable[[Any], Any] = vars(self)["norm_fn"]
        return given if self._variables is None else CircuitVector(self._variables, given)

    @norm_fn.setter
    def norm_fn(self, function: Callable[[Any], Any]) -> None:
        self.__dict__["norm_fn"] = function

    def _substitute(self, tn: Any) -> Array | None:
        self._network = tn.copy() if self._expectation and isinstance(tn, qtn.TensorNetwork) else None
        if not isinstance(tn, qtn.Circuit) or not (
            self._expectation or self.tags or self.shared_tags or self.constant_tags
        ):
            self._variables = None
            return None
        ansatz = Ansatz(tn)
        own, shared, constant = (
            ansatz.tagged(getattr(self, option) or (), option, may_miss=option == "constant_tags")
            for option in ("tags", "shared_tags", "constant_tags")
        )
        chosen = set().union(*own) if own or shared else set(ansatz.tensors).difference(*constant)
        self._variables = Variables(ansatz, chosen, shared)
        return CircuitVector(self._variables).start()

    def get_tn_opt(self) -> Any:
        """The target with the optimised parameters."""
        if self._variables is None:
            return super().get_tn_opt()
        return self.norm_fn(self.vectorizer.vector)

    def _shortcut(self, executor: Any, *, cache: bool) -> Shortcut | None:
        loss = self._expectation
        if (
            loss is None
            or vars(self)["norm_fn"] is not identity_fn
            or self.loss_constants
            or self.loss_kwargs
        ):
            return None
        if self._variables is not None:
            network, movable = self._variables.tensors()
            shortcut = Shortcut(loss, network, movable, CircuitVector(self._variables), executor, cache)
        elif self._network is not None:
            # Its gates would move as plain tensors, and stop being gates.
            if "GATE_0" in self._network.tag_map and not any(
                isinstance(t, qtn.PTensor) for t in self._network
            ):
                raise no_free_parameter()
            windows = consecutive([info.real_size for info in self.vectorizer.infos])
            movable, sources = [], list[int]()
            for tensor, tagged in zip(self._network, self._parsed_target, strict=True):
                if match := next(filter(None, map(variable_finder.match, tagged.tags)), None):
                    movable.append(tensor)
                    sources += range(windows[int(match[1])].start, windows[int(match[1])].stop)
            shortcut = Shortcut(
                loss, self._network, movable, NetworkVector(np.array(sources)), executor, cache
            )
        else:
            return None
        return shortcut if shortcut.prepare(progress=self.progbar) else None
