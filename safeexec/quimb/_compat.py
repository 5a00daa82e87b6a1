"""Every private name of quimb that safeexec relies on."""

import operator
from collections.abc import Callable
from types import FrameType
from typing import Any

import quimb.tensor as qtn
from quimb.tensor import decomp
from quimb.tensor.optimize import Vectorizer, parse_network_to_backend

from safeexec._telemetry.progress import Progress


class _StepProgress(Progress):
    """In place of quimb's bar, which fills a log file with carriage returns."""

    def __init__(self, total: int) -> None:
        super().__init__("Optimising", total)
        self._left = total

    def update(self) -> None:
        """quimb always sets the description next, which counts the step."""

    def set_description(self, description: str) -> None:
        # This is called for each evaluation but the total counts iterations, so the bar stops when full.
        self.advance(int(self._left > 0), description.strip())
        self._left -= 1


class OptimizerBase(qtn.TNOptimizer):  # type: ignore[misc]
    """quimb's optimiser, with its private state under public names."""

    loss: float
    loss_best: float
    tags: Any
    shared_tags: Any
    constant_tags: Any

    #: The attributes that hold the parsed target.
    _TARGET = "_tn_opt", "vectorizer"
    #: What a run leaves on the optimiser, by a public name and quimb's.
    _PROGRESS = (
        *((name, name) for name in ("loss", "loss_best", "losses", "loss_diffs", "lgrdm", "res", "bounds")),
        ("evaluations", "_n"),
        ("minimiser", "_method"),
    )

    def _progress(self) -> dict[str, Any]:
        return {name: getattr(self, own) for name, own in self._PROGRESS if hasattr(self, own)}

    def _restore_progress(self, progress: dict[str, Any]) -> None:
        own_name = dict(self._PROGRESS) | {"bounds": "_bounds"}
        self.__dict__.update({own_name[name]: value for name, value in progress.items()})

    @property
    def _backend_name(self) -> str:
        return str(self._autodiff_backend)

    def _substitute(self, tn: Any) -> tuple[Any, bool]:
        """What to optimise in the place of `tn`, and whether quimb is to apply the tags to it."""
        raise NotImplementedError

    def _set_tn(self, tn: Any) -> None:
        target, is_tagged = self._substitute(tn)
        tags = (self.tags, self.shared_tags, self.constant_tags) if is_tagged else ()
        # JAX's conversion would round to 32 bits. Our handler converts later, at the right precision.
        to_constant = (lambda array: array) if self._uses_jax else self.handler.to_constant
        self._tn_opt, variables = parse_network_to_backend(target, to_constant, *tags)
        self.vectorizer = Vectorizer(variables)
        if self._uses_jax and isinstance(target, qtn.TensorNetwork):
            for parsed, given in zip(self._tn_opt, target, strict=True):
                if isinstance(given, qtn.PTensor) and parsed.fn is not given.fn:
                    parsed.fn = given.fn  # quimb composed it with the conversion.

    @property
    def _uses_jax(self) -> bool:
        return bool(self._autodiff_backend == "jax")

    @property
    def _tagged_target(self) -> Any:
        """The target as quimb prepared it, ready for `inject_variables`."""
        return self._tn_opt

    def _maybe_init_pbar(self, n: int) -> None:
        if self.progbar and self._uses_jax:
            self._pbar = _StepProgress(n)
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


def network_in(state: Any) -> Any:
    """A circuit's own network, without the copy, the cast and the reshaping that `psi` makes."""
    return state._psi if isinstance(state, qtn.Circuit) else state


def replace_gate(circuit: Any, number: int, gate: Any) -> None:
    """In the circuit's list only."""
    circuit._gates[number] = gate


def evaluate_expression(expression: Any, values: Any) -> Any:
    """An expression in named parameters, just as `Circuit.set_params` evaluates it."""
    return qtn.circuit.qasm._openqasm_eval_expr(expression, values)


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


_TRUNCATION = getattr(getattr(decomp, "_trim_and_renorm_svd_result", None), "__code__", None)


def largest_bond_of(frame: FrameType) -> int | None:
    """`max_bond`, if `frame` is quimb's truncation, whose one `int()` counts the values above the cutoff.

    It keeps no more than `max_bond` of them, so all larger counts lead the same way.
    """
    bond = frame.f_locals.get("max_bond", 0) if frame.f_code is _TRUNCATION else 0
    return int(bond) if bond > 0 else None
