"""Every private name of quimb that safeexec relies on."""

import operator
from collections.abc import Callable
from typing import Any

import quimb.tensor as qtn

from safeexec._telemetry.progress import Progress


class _StepProgress(Progress):
    """In place of quimb's bar, which fills a log file with carriage returns."""

    def update(self) -> None:
        """quimb always sets the description next, which counts the step."""

    def set_description(self, description: str) -> None:
        self.advance(note=description.strip())


class OptimizerBase(qtn.TNOptimizer):  # type: ignore[misc]
    """quimb's optimiser, with its private state under public names."""

    loss: float
    loss_best: float

    @property
    def _uses_jax(self) -> bool:
        return bool(self._autodiff_backend == "jax")

    @property
    def _tagged_target(self) -> Any:
        """The target as quimb prepared it, ready for `inject_variables`."""
        return self._tn_opt

    def _maybe_init_pbar(self, n: int) -> None:
        if self.progbar and self._uses_jax:
            self._pbar = _StepProgress("Optimising", n)
        else:
            super()._maybe_init_pbar(n)

    def _maybe_update_pbar(self) -> None:
        # quimb only tracks the best loss while it shows a bar.
        self.loss_best = min(self.loss_best, self.loss)
        super()._maybe_update_pbar()

    def _record(self, loss: float, *, is_new: bool = True) -> None:
        """What quimb does after each evaluation. A Hessian product does not give a new loss."""
        self._n += 1
        self.loss = loss
        self.losses.append(loss)
        self.lgrdm.update(float(loss))
        self.loss_diffs.append(self.lgrdm.value)
        self._maybe_update_pbar()
        if is_new:
            self._check_loss_target()
            self._maybe_call_callback()


def network_inside(target: Any) -> Any:
    """The tensor network that `target` is or, as a circuit, holds; else None."""
    network = getattr(target, "_psi", target)
    return network if isinstance(network, qtn.TensorNetwork) else None


def set_parametrising_function(tensor: Any, function: Callable[[Any], Any], shape: tuple[int, ...]) -> None:
    """Swap in a function whose result has `shape`, without making quimb call it to learn that."""
    tensor._data = type(tensor._data)(function, tensor.params, shape)


class NetworkWatch:
    """Undoes or detects changes made to a network in place, far faster than a copy could be made."""

    _ATTRIBUTES = tuple(map(operator.attrgetter, ("_data", "_inds", "_left_inds")))
    _GATE_ATTRIBUTES = tuple(map(operator.attrgetter, ("_fn", "_params", "_data")))
    _TAGS = operator.attrgetter("_tags._d")

    def __init__(self, network: Any) -> None:
        self._network, self._tensors = network, list(network)
        self._gates = [tensor._data for tensor in self._tensors if isinstance(tensor, qtn.PTensor)]
        self._attributes = dict(vars(network))
        self._objects = self._current_objects()
        self._tags = [dict(tags) for tags in map(self._TAGS, self._tensors)]

    def _current_objects(self) -> list[Any]:
        network = self._network
        found = [type(network), *network.tensor_map.values()]
        for holders, getters in ((self._tensors, self._ATTRIBUTES), (self._gates, self._GATE_ATTRIBUTES)):
            for getter in getters:
                found += map(getter, holders)
        return found

    def restore(self) -> bool:
        """Put back the network's own attributes, in which quimb also caches. Is it now as it was?"""
        self._network.__dict__ = dict(self._attributes)
        now = self._current_objects()
        is_same = len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))
        return is_same and list(map(self._TAGS, self._tensors)) == self._tags
