"""Choosing, by estimated time, which terms share a state vector and which are contracted."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from safeexec.quimb._arrays import Operand
from safeexec.quimb._circuit.cones import Cone, light_cones
from safeexec.quimb._circuit.sequence import GateSequence
from safeexec.quimb._hamiltonian.terms import MatrixTerm, Overlap, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, in_units, memory_limit, require_memory, too_large
from safeexec.quimb._network.contraction import Contraction, network_of
from safeexec.quimb._network.paths import (
    TENSOR_NANOSECONDS,
    Shape,
    TreeSearch,
    gradient_bytes,
    gradient_nanoseconds,
    shape_of,
)
from safeexec.quimb._statevector import simulation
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


class _Batch(NamedTuple):
    """Terms that one state vector would serve. `passes` counts the work for each amplitude."""

    terms: tuple[int, ...]
    cone: Cone
    passes: float
    vectors: float
    nanoseconds: float


def choose_route(
    sequence: GateSequence, terms: Sequence[Term], optimize: Any = None, *, traced: bool = False
) -> list[Part]:
    """Parts whose values add up to the terms'. A `traced` state vector keeps a copy for each gate."""
    parts = _Chooser(sequence, terms, TreeSearch(optimize), traced).parts()
    for part in parts:
        require_memory(part.bytes, part.name)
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
    print(
        f"Route: {' and '.join(ways) or 'a constant'}. A gradient takes about "
        f"{float(sum(part.multiplications for part in parts)):.2g} operations and "
        f"{in_units(max([min(sum(sizes), KEPT_BYTES), *sizes]))} of memory.",
        file=sys.stderr,
        flush=True,
    )


class _Chooser:
    def __init__(
        self, sequence: GateSequence, terms: Sequence[Term], search: TreeSearch, traced: bool
    ) -> None:
        self._sequence, self._terms, self._search, self._traced = sequence, terms, search, traced
        self._limit = memory_limit()
        self._passes = [simulation.gate_passes(gate) for gate in sequence.gates]
        self._networks: dict[int, tuple[list[Operand], Shape]] = {}
        self._alone: list[_Batch] = []
        for number, (term, cone) in enumerate(zip(terms, light_cones(sequence, terms), strict=True)):
            passes = term.passes + sum(map(self._passes.__getitem__, cone.gates))
            self._alone.append(self._batch((number,), cone, passes, simulation.vectors_for(term)))

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for batch in self._batches(self._alone):
            parts += self._contracted(batch) or [self._simulated(batch)]
        return parts

    def _batch(self, terms: tuple[int, ...], cone: Cone, passes: float, vectors: float) -> _Batch:
        width, held = len(cone.qubits), vectors + (len(cone.gates) + len(terms)) * self._traced
        # An initial state that varies cannot be taken back by the adjoint method.
        fits = (
            self._sequence.norm is not None
            and width < 50
            and held * BYTES_PER_ENTRY * 2**width <= self._limit
        )
        time = simulation.nanoseconds(width, len(cone.gates), passes) if fits else math.inf
        return _Batch(terms, cone, passes, vectors, time)

    def _joined(self, batch: _Batch, others: Sequence[_Batch]) -> _Batch:
        cone, terms = batch.cone, tuple(number for other in others for number in other.terms)
        gates = frozenset().union(*(other.cone.gates for other in others)) - cone.gates
        passes = sum(self._terms[number].passes for number in terms) + sum(
            map(self._passes.__getitem__, gates)
        )
        qubits = cone.qubits.union(*(other.cone.qubits for other in others))
        cone = Cone(cone.gates | gates if gates else cone.gates, qubits)
        vectors = max(one.vectors for one in (batch, *others))
        return self._batch(batch.terms + terms, cone, batch.passes + passes, vectors)

    def _batches(self, alone: Sequence[_Batch]) -> list[_Batch]:
        """Widest first, each term joins the state vector to which it adds least, or gets its own."""
        batches: list[_Batch] = []
        on_qubit: dict[int, list[int]] = defaultdict(list)
        for one in sorted(alone, key=lambda one: -len(one.cone.qubits)):
            qubits = self._terms[one.terms[0]].qubits
            near = {
                at for qubit in (*qubits[:1], *qubits[-1:]) for at in on_qubit[qubit][-_NEIGHBOURS_TRIED:]
            }
            added, place, best = one.nanoseconds, len(batches), one
            for at in sorted(near) if one.nanoseconds < math.inf else ():
                joined = self._joined(batches[at], [one])
                if joined.nanoseconds - batches[at].nanoseconds < added:
                    added, place, best = joined.nanoseconds - batches[at].nanoseconds, at, joined
            known = batches[place].cone.qubits if place < len(batches) else frozenset()
            batches[place : place + 1] = [best]
            for qubit in best.cone.qubits - known if best.nanoseconds < math.inf else ():
                on_qubit[qubit].append(place)
        if len(batches) > 1 and len(self._sequence.factors) < 50:
            whole = self._joined(batches[0], batches[1:])
            if whole.nanoseconds < sum(batch.nanoseconds for batch in batches):
                return [whole]
        return batches

    def _simulated(self, batch: _Batch) -> Simulation:
        return Simulation(
            self._sequence, batch.cone, [self._terms[n] for n in sorted(batch.terms)], batch.nanoseconds
        )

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
            slices = self._slices(one)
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
        """By their numbers of gates and then by first trees, which take less to know than good trees."""
        if budget == math.inf:
            return True
        if sum(2 * TENSOR_NANOSECONDS * len(one.cone.gates) for one in members) >= budget:
            return False
        contracted = simulated = 0.0
        for one in members:
            network = self._network(one)
            time = (
                gradient_nanoseconds(self._search.first(network[1])) / _SEARCH_GAIN if network else math.inf
            )
            if time < one.nanoseconds:
                contracted += time
            else:
                simulated = max(simulated, one.nanoseconds)
            if contracted + simulated >= budget:
                return False
        return True

    def _network(self, one: _Batch) -> tuple[list[Operand], Shape] | None:
        """None for a large sparse matrix that a state vector can take: in a network it would be dense."""
        (number,) = one.terms
        term = self._terms[number]
        if isinstance(term, MatrixTerm) and term.is_sparse:
            if one.nanoseconds < math.inf and len(term.qubits) > _MOST_DENSIFIED_QUBITS:
                return None
            require_memory(BYTES_PER_ENTRY * 4 ** len(term.qubits), _name(term))
        if number not in self._networks:
            network = network_of(self._sequence, one.cone, term)
            self._networks[number] = network, shape_of(network)[0]
        return self._networks[number]

    def _slices(self, one: _Batch) -> list[Contraction]:
        """The term's contraction, or nothing if only its state vector fits."""
        if (found := self._network(one)) is None:
            return []
        tree, name = self._search.best(found[1]), _name(self._terms[one.terms[0]])
        if gradient_bytes(tree) <= self._limit:
            return Contraction.slices(name, tree, found[0])
        if one.nanoseconds < math.inf:
            return []
        reason = f"and slicing does not bring that below the limit here, which is {in_units(self._limit)}"
        raise too_large(gradient_bytes(tree), name, reason)


def _name(term: Term) -> str:
    if isinstance(term, Overlap):
        return "Contracting the overlap with target"
    qubits = term.qubits if len(term.qubits) <= 8 else f"({term.qubits[0]}, ..., {term.qubits[-1]})"
    return f"Contracting the light cone of the term at {qubits}"
