"""Choosing, by estimated time, which terms share a state vector and which are contracted."""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._arrays import Operand
from safeexec.quimb._circuit.cones import Cone, light_cones
from safeexec.quimb._circuit.sequence import GateSequence
from safeexec.quimb._contracting.paths import (
    GRADIENTS_FOR_SEARCH,
    TENSOR_NANOSECONDS,
    TRIAL_NANOSECONDS,
    Shape,
    TreeSearch,
    gradient_bytes,
    gradient_nanoseconds,
    shape_of,
)
from safeexec.quimb._hamiltonian.terms import MatrixTerm, Overlap, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, in_units, memory_limit, require_memory, too_large
from safeexec.quimb._network.contraction import Contraction, network_of
from safeexec.quimb._statevector.costs import Cost, CostModel, Load
from safeexec.quimb._statevector.native import KEPT_BYTES
from safeexec.quimb._statevector.simulation import Simulation

Part = Simulation | Contraction

# A state vector that takes less than this is not worth the search for a contraction that might beat it.
_WORTH_A_SEARCH_NANOSECONDS = 500_000
# A term is offered to this many of the state vectors on each end of its qubits.
_NEIGHBOURS_TRIED = 3
# How much a thorough search may gain on the first tree.
_SEARCH_GAIN = 2
_MOST_DENSIFIED_QUBITS = 10
# Each slice takes a few milliseconds to set up, however small it is.
_MOST_ASKED_SLICES = 1 << 12


class _Batch(NamedTuple):
    """Terms that one state vector would serve. `nanoseconds` is infinite if it does not fit."""

    terms: list[int]
    cone: Cone
    load: Load
    cost: Cost
    nanoseconds: float


def choose_route(
    sequence: GateSequence,
    terms: Sequence[Term],
    optimize: Any = None,
    *,
    traced: bool = False,
    observables: Sequence[int] | None = None,
    as_gates: GateSequence | None = None,
) -> list[Part]:
    """Parts whose values add up to the terms'. A `traced` state vector keeps a copy for each gate.

    `observables` gives the number of each term's observable, if their values are wanted apart.
    `as_gates` is what `with_start_as_gates` gives, without which a varying initial state is contracted.
    """
    owners, search = observables or [0] * len(terms), TreeSearch(optimize)
    parts = _Chooser(sequence, as_gates or sequence, terms, owners, search, traced).parts()
    if largest := max(parts, key=lambda part: part.bytes, default=None):
        require_memory(largest.bytes, largest.name)
    return parts


def announce(parts: Sequence[Part]) -> None:
    """Show the route and its cost, in one line."""

    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count != 1)}"

    widths = [part.width for part in parts if isinstance(part, Simulation)]
    trees = [part.tree for part in parts if isinstance(part, Contraction)]
    sizes = {
        part.tree if isinstance(part, Contraction) else part.width: part.bytes for part in parts
    }.values()
    ways = []
    if widths:
        width = "up to " * (len(widths) > 1) + counted(max(widths), "qubit")
        ways.append(f"{counted(len(widths), 'state vector')} of {width}")
    if trees:
        cones = round(sum(1 / tree.slices for tree in trees))
        ways.append(
            f"{counted(cones, 'light cone')} contracted" + f" in {len(trees)} slices" * (len(trees) > cones)
        )
    size = max([min(sum(sizes), KEPT_BYTES), *sizes])
    show_route(" and ".join(ways) or "a constant", sum(part.multiplications for part in parts), size)


def show_route(name: str, operations: float, size: int) -> None:
    print(
        f"Route: {name}. A gradient takes about {float(operations):.2g} operations and "
        f"{in_units(size)} of memory.",
        file=sys.stderr,
        flush=True,
    )


class _Chooser:
    def __init__(
        self,
        sequence: GateSequence,
        for_vectors: GateSequence,
        terms: Sequence[Term],
        observables: Sequence[int],
        search: TreeSearch,
        traced: bool,
    ) -> None:
        self._sequence, self._terms, self._observables, self._search = sequence, terms, observables, search
        self._limit, self._cost_of = memory_limit(), CostModel(for_vectors, traced=traced)
        self._for_vectors = for_vectors
        self._shapes: dict[int, Shape] = {}
        self._slice_count, self._traced = 0, traced
        self._cones = light_cones(sequence, terms)
        # A batch's cone is a state vector's, and so has all the gates that make the initial state.
        added = len(for_vectors.gates) - len(sequence.gates)
        cones = [Cone(one.gate_bits << added | (1 << added) - 1, one.qubits) for one in self._cones]
        self._alone = [self._batch([at], cones[at], Load.of(term)) for at, term in enumerate(terms)]

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for batch in self._batches(self._alone):
            parts += self._contracted(batch) or [self._simulated(batch)]
        return parts

    def _batch(self, terms: list[int], cone: Cone, load: Load) -> _Batch:
        cost = self._cost_of(cone, load)
        # An initial state that varies cannot be taken back by the adjoint method.
        fits = self._for_vectors.norm is not None and cost.bytes <= self._limit
        return _Batch(terms, cone, load, cost, cost.nanoseconds if fits else math.inf)

    def _joined(self, batch: _Batch, other: _Batch) -> _Batch:
        """One state vector for both. It lists only `batch`'s terms, to which the caller adds `other`'s."""
        cone = Cone(batch.cone.gate_bits | other.cone.gate_bits, batch.cone.qubits | other.cone.qubits)
        return self._batch(batch.terms, cone, batch.load.plus(other.load))

    def _batches(self, alone: Sequence[_Batch]) -> list[_Batch]:
        """Widest first, each term joins the state vector to which it adds least, or gets its own."""
        batches: list[_Batch] = []
        on_qubit: dict[int, list[int]] = defaultdict(list)
        for one in sorted(alone, key=lambda one: -len(one.cone.qubits)):
            qubits = self._terms[one.terms[0]].qubits
            near = {
                at for qubit in (*qubits[:1], *qubits[-1:]) for at in on_qubit[qubit][-_NEIGHBOURS_TRIED:]
            }
            added, place, best = one.nanoseconds, len(batches), one._replace(terms=[])
            for at in sorted(near) if one.nanoseconds < math.inf else ():
                joined = self._joined(batches[at], one)
                if joined.nanoseconds - batches[at].nanoseconds < added:
                    added, place, best = joined.nanoseconds - batches[at].nanoseconds, at, joined
            known = batches[place].cone.qubits if place < len(batches) else frozenset()
            best.terms.extend(one.terms)
            batches[place : place + 1] = [best]
            for qubit in best.cone.qubits - known if best.nanoseconds < math.inf else ():
                on_qubit[qubit].append(place)
        if len(batches) > 1 and len(self._sequence.factors) < 50:
            whole = functools.reduce(self._joined, batches)
            if whole.nanoseconds < sum(batch.nanoseconds for batch in batches):
                return [whole._replace(terms=[number for batch in batches for number in batch.terms])]
        return batches

    def _simulated(self, batch: _Batch) -> Simulation:
        terms, observables = (
            [own[n] for n in sorted(batch.terms)] for own in (self._terms, self._observables)
        )
        return Simulation(self._for_vectors, batch.cone, terms, batch.cost, observables)  # type: ignore[arg-type]

    def _contracted(self, batch: _Batch) -> list[Part] | None:
        """The batch with its costliest terms contracted, if that beats its state vector."""
        is_asked = self._search.optimize is not None
        cheap = 0 if is_asked else _WORTH_A_SEARCH_NANOSECONDS
        members = sorted((self._alone[number] for number in batch.terms), key=lambda one: -one.nanoseconds)
        costly = [one for one in members if one.nanoseconds > cheap]
        if not costly or not (is_asked or self._may_beat(costly, batch.nanoseconds)):
            return None
        budget, spent, kept = batch.nanoseconds, 0.0, members[len(costly) :]
        parts: list[Part] = []
        for one in costly:
            slices = self._slices(one) if is_asked or self._hoped_for(one) <= one.nanoseconds else []
            time = sum(part.nanoseconds for part in slices) if slices else math.inf
            if is_asked and len(slices) > 1 and max(slices[0].tree.entries) < 2 ** len(one.cone.qubits):
                budget = math.inf  # The user's optimiser slices, to keep arrays smaller than this state.
            elif time >= one.nanoseconds:
                kept.append(one)
                if spent + one.nanoseconds >= budget:
                    return None
                continue
            parts += slices
            if (spent := spent + time) >= budget:
                return None
        batches = self._batches(kept)
        if parts and spent + sum(one.nanoseconds for one in batches) < budget:
            return [*parts, *map(self._simulated, batches)]
        return None

    def _may_beat(self, members: Sequence[_Batch], budget: float) -> bool:
        """Whether contracting these terms may take less than `budget`, by their sizes and a quick search.

        The search is given up once it has cost a few of the state vector's gradients, or once the terms so
        far show that all together will lose. Its cost is counted and not timed, so the route repeats.
        """
        if budget == math.inf:
            return True
        tensors = [2 * one.cone.gate_bits.bit_count() for one in members]
        if TENSOR_NANOSECONDS * sum(tensors) >= budget:
            return False
        allowed = self._search.spent + GRADIENTS_FOR_SEARCH * budget
        contracted = simulated = seen = 0.0
        whole = sum(one.nanoseconds for one in members)
        for one, count in zip(members, tensors, strict=True):
            if self._search.spent + TRIAL_NANOSECONDS * count > allowed:
                return False
            if (time := self._hoped_for(one)) < one.nanoseconds:
                contracted += time
            else:
                simulated = max(simulated, one.nanoseconds)
            seen += one.nanoseconds
            if max(contracted, contracted * whole / seen / _SEARCH_GAIN) + simulated >= budget:
                return False
        return True

    def _hoped_for(self, one: _Batch) -> float:
        """The time that a thorough search might bring the term's contraction down to."""
        shape = self._shape(one)
        return gradient_nanoseconds(self._search.first(shape)) / _SEARCH_GAIN if shape else math.inf

    def _network(self, number: int) -> list[Operand]:
        return network_of(self._sequence, self._cones[number], self._terms[number])

    def _shape(self, one: _Batch) -> Shape | None:
        """Of the term's network. None for a large sparse matrix, which a network would have to make dense."""
        (number,) = one.terms
        term = self._terms[number]
        if isinstance(term, MatrixTerm) and term.is_sparse:
            if one.nanoseconds < math.inf and len(term.qubits) > _MOST_DENSIFIED_QUBITS:
                return None
            require_memory(BYTES_PER_ENTRY * 4 ** len(term.qubits), _name(term))
        if number not in self._shapes:  # The network is not kept: it holds a copy of the initial state.
            self._shapes[number] = shape_of(self._network(number))[0]
        return self._shapes[number]

    def _slices(self, one: _Batch) -> list[Contraction]:
        """The term's contraction, or nothing if only its state vector fits."""
        if (shape := self._shape(one)) is None:
            return []
        term = self._terms[one.terms[0]]
        tree, name = self._search.best(shape), _name(term)
        self._slice_count += tree.slices * (tree.slices > 1)
        if self._search.optimize is not None and self._slice_count > _MOST_ASKED_SLICES:
            raise InputError(
                f"{name} takes {tree.slices:.3g} slices as optimize= cuts it, which brings all terms to more "
                f"than {_MOST_ASKED_SLICES}. Raise its target_size, or leave the slicing out: a contraction "
                "that does not fit in memory is sliced anyway."
            )
        if gradient_bytes(tree) <= self._limit:
            slices = Contraction.slices(name, tree, self._network(one.terms[0]))
            for part in slices:
                part.observables = (self._observables[one.terms[0]],)
            return slices
        if one.nanoseconds < math.inf:
            return []
        reason = f"and slicing does not bring that below the limit here, which is {in_units(self._limit)}"
        if self._for_vectors.norm is not None and one.cost.bytes < gradient_bytes(tree):
            reason += (
                f". A state vector of {len(one.cone.qubits)} qubits would need {in_units(one.cost.bytes)}"
            )
            if self._sequence.dtype == np.complex128 and self._sequence.norm is not None and not self._traced:
                reason += ", or half of that in expectation with 32-bit parameters"
        raise too_large(gradient_bytes(tree), name, reason)


def _name(term: Term) -> str:
    if isinstance(term, Overlap):
        return "Contracting the overlap with target"
    qubits = term.qubits if len(term.qubits) <= 8 else f"({term.qubits[0]}, ..., {term.qubits[-1]})"
    return f"Contracting the light cone of the term at {qubits}"
