"""What `sweep` returns, and hands to its callback."""

from functools import cached_property
from typing import Any

from safeexec.quimb import _migrations
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._sweep.run_state import State

# These are of the running search. What is computed from them is stored in their place.
_LIVE = "_variables", "_state", "_all_losses"


class SweepResult:
    """A run as it stood after one update.

    Attributes:
        loss: The energy of `circuit` or, in a fit, its infidelity.
        sweeps: The number of finished sweeps.
        converged: Whether the run met its tolerance.
        interrupted: Whether Ctrl-C or the callback ended it.
    """

    __module__ = "safeexec.quimb"

    def __init__(
        self,
        variables: Variables,
        state: State,
        losses: list[float],
        *,
        converged: bool = False,
        interrupted: bool = False,
    ) -> None:
        self._variables, self._state, self._all_losses = variables, state, losses
        self.loss, self.sweeps = losses[state.updates], state.sweeps
        self.converged, self.interrupted = converged, interrupted

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in _LIVE}
        return attributes | {"circuit": self.circuit, "losses": self.losses}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.sweep_result(state))

    @cached_property
    def circuit(self) -> Any:
        """A copy of the given circuit, with the optimised parameters."""
        return self._variables.circuit(self._state.point)

    @cached_property
    def losses(self) -> list[float]:
        """The loss at the start and after each update."""
        return self._all_losses[: self._state.updates + 1]

    def plot(self, ax: Any = None) -> tuple[Any, Any]:
        """Draw `losses` on `ax` or on a new figure. Returns the figure and the axes, as quimb does."""
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError as error:
                error.add_note("Plotting needs matplotlib: pip install 'safeexec[plot]'")
                raise
            _, ax = plt.subplots()
        ax.plot(self.losses)
        ax.set(xlabel="update", ylabel="loss")
        return ax.figure, ax

    def __repr__(self) -> str:
        return (
            f"SweepResult(loss={self.loss:.10g}, sweeps={self.sweeps}, "
            f"converged={self.converged}, interrupted={self.interrupted})"
        )
