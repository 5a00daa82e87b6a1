"""Every private name of quimb that safeexec relies on."""

from typing import Any

import quimb.tensor as qtn


class OptimizerBase(qtn.TNOptimizer):  # type: ignore[misc]
    """quimb's optimiser, with its private state under public names."""

    loss_best: float

    @property
    def _uses_jax(self) -> bool:
        return bool(self._autodiff_backend == "jax")

    @property
    def _tagged_target(self) -> Any:
        """The target as quimb prepared it, ready for `inject_variables`."""
        return self._tn_opt

    def _maybe_update_pbar(self) -> None:
        # quimb only tracks the best loss while it shows a bar.
        self.loss_best = min(self.loss_best, self.loss)
        super()._maybe_update_pbar()


def network_inside(target: Any) -> Any:
    """The tensor network that `target` is or, as a circuit, holds; else None."""
    network = getattr(target, "_psi", target)
    return network if isinstance(network, qtn.TensorNetwork) else None


def set_parametrising_function(tensor: Any, function: Any) -> None:
    """Swap in a function of the same output shape, without making quimb call it to learn that shape."""
    tensor._data = type(tensor._data)(function, tensor.params, tensor.shape)
