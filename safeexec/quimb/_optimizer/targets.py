"""What `TNOptimizer` hands to quimb in the place of the user's target, and when two targets are alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import ArrayInfo, identity_fn, variable_finder
from quimb.utils import tree_flatten, tree_map

from safeexec.quimb._arrays import Array, are_single, own_copy
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gates import PullBack, consecutive
from safeexec.quimb._circuit.problem_identity import network_digest, problem_digest, ties_digest
from safeexec.quimb._compat import network_in
from safeexec.quimb._optimizer.objective import copied


@dataclass(frozen=True)
class CircuitVector:
    """A circuit's free angles as one vector, in quimb's order, which has the named parameters first.

    quimb is given that vector to optimise, and this as the `norm_fn`, which first builds the circuit.
    """

    variables: Variables
    norm_fn: Callable[[Any], Any] = identity_fn

    def _point(self, vector: Any) -> Any:
        named = self.variables.named
        return vector[np.roll(np.arange(len(vector)), -named)] if named else vector

    def start(self) -> Array:
        return np.roll(self.variables.start, self.variables.named).astype(self.variables.dtype)

    def linearise(self, vector: Array) -> tuple[Array, PullBack]:
        """As `Variables.linearise`."""
        (angles, pull_back), named = self.variables.linearise(self._point(vector)), self.variables.named
        return angles, (lambda by_angles: np.roll(pull_back(by_angles), named)) if named else pull_back

    def __call__(self, vector: Any) -> Any:
        return self.norm_fn(self.variables.circuit(self._point(vector)))


class NetworkVector:
    """The movable tensors of a network that quimb has parsed, and where their angles are in its vector."""

    def __init__(self, network: Any, infos: list[Any]) -> None:
        windows, numbers = consecutive([info.real_size for info in infos]), _variable_numbers(network)
        self.movable = [tensor for tensor in network if id(tensor) in numbers]
        own = [windows[number] for number in numbers.values()]
        self._sources = np.concatenate([np.arange(window.start, window.stop) for window in own])

    def linearise(self, vector: Array) -> tuple[Array, PullBack]:
        """As `Variables.linearise`."""
        return vector[self._sources], lambda by_angles: np.bincount(self._sources, by_angles, len(vector))


def _variable_numbers(network: Any) -> dict[int, int]:
    """By the id of each tensor that quimb has tagged as a variable."""
    matches = ((id(t), next(filter(None, map(variable_finder.match, t.tags)), None)) for t in network)
    return {key: int(match[1]) for key, match in matches if match}


def is_beyond_quimb(circuit: Any) -> bool:
    """Whether quimb finds no parameter in a circuit, or one that it cannot set."""
    free = [gate for gate in circuit.gates if gate.parametrize]
    return not free or any(isinstance(gate.params, str) for gate in free)


def circuit_variables(circuit: Any, tags: Any, shared_tags: Any, constant_tags: Any) -> Variables:
    """quimb takes tags only with a network. Here they choose a circuit's gates in the same way."""
    ansatz = Ansatz(circuit)
    own, shared = ansatz.tagged(tags or (), "tags"), ansatz.tagged(shared_tags or (), "shared_tags")
    constant = ansatz.tagged(constant_tags or (), "constant_tags", may_miss=True)
    chosen = set().union(*own) if own or shared else set(ansatz.tensors).difference(*constant)
    return Variables(ansatz, chosen, shared)


def with_float_angles(target: Any) -> Any:
    """A deep copy in which integer angles are floats, as precise as the other angles."""
    target = copied(target)
    for part in tree_flatten(target):
        if hasattr(part, "apply_to_arrays"):
            part.apply_to_arrays(own_copy)
        network, named = network_in(part), part.named_params if isinstance(part, qtn.Circuit) else {}
        tensors = network if isinstance(network, qtn.TensorNetwork) else [network]
        gates = [tensor for tensor in tensors if isinstance(tensor, qtn.PTensor)]
        dtype = np.float32 if are_single([*(gate.params for gate in gates), *named.values()]) else np.float64
        if whole := {name: value.astype(dtype) for name, value in named.items() if _is_whole(value)}:
            part.set_params(whole)
        for gate in gates:
            if _is_whole(gate.params):
                gate.params = gate.params.astype(dtype)
    return target


def _is_whole(params: Any) -> bool:
    dtype = getattr(params, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def signature(target: Any, vectorizer: Any, variables: Variables | None) -> tuple[Any, Array]:
    """What `reset(constants=False)` compares, and the positions in the vector, sorted by name.

    The first covers everything in a parsed target except the values of its variables.
    """
    if variables is not None:
        order = (variables.by_name() + variables.named) % len(variables.start)
        return (problem_digest(variables, tags=True), variables.dtype), order
    infos = vectorizer.infos
    if isinstance(target, qtn.TensorNetwork):
        content: list[Any] = [network_digest(target, _variable_numbers(target), tags=True)]
    else:
        layouts = iter(vectorizer.ref_tree)
        named = list(_by_name(tree_map(lambda part: _described(part, next(layouts)), target)))
        infos = [leaf for _, leaf in named if isinstance(leaf, ArrayInfo)]
        content = [(path, None if isinstance(leaf, ArrayInfo) else leaf) for path, leaf in named]
    windows = consecutive([info.real_size for info in vectorizer.infos])
    window_of = dict(zip(map(id, vectorizer.infos), windows, strict=True))
    order = np.r_[tuple(window_of[id(info)] for info in infos)]
    return (content, [(info.shape, info.dtype) for info in infos]), order


def _described(part: Any, layout: Any) -> Any:
    """One part of a pytree: its constants, and the layout of its variables."""
    if isinstance(part, qtn.Circuit):
        network, numbers = network_in(part), [n for n, gate in enumerate(part.gates) if gate.parametrize]
        moving = {id(tensor): n for n in numbers for tensor in network.select_tensors(part.gate_tag(n))}
        ties = ties_digest(part, part.param_expressions, part.named_params)
        return network_digest(network, moving, tags=True), ties, layout
    if isinstance(part, qtn.Tensor | qtn.TensorNetwork):
        network = part.as_network() if isinstance(part, qtn.Tensor) else part
        moving = {id(tensor): at for at, tensor in enumerate(network)}
        return network_digest(network, moving, tags=True), tree_flatten(layout)
    return layout


def _by_name(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves with their paths, and each dictionary in sorted order."""
    if isinstance(tree, dict | list | tuple):
        items = (
            sorted(tree.items(), key=lambda item: repr(item[0]))
            if isinstance(tree, dict)
            else enumerate(tree)
        )
        for key, branch in items:
            yield from _by_name(branch, f"{path}[{key!r}]")
    else:
        yield from ((path, leaf) for leaf in tree_flatten(tree))
