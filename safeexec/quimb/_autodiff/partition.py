"""Groups a sum's terms into parts that can run side by side.

The parts depend on the graph alone, never on the number of threads or workers. Each is computed the same way
wherever it runs, and they are added in order, so the result does not depend on those either.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table import TABLE

#: A part's forward pass should take this long, to repay a thread's start and a gradient of its own.
_NANOSECONDS_PER_PART = 400_000
#: A part keeps its intermediates until its backward pass.
_BYTES_PER_PART = 16 << 20
_NANOSECONDS_PER_PARAMETER = 2
_MOST_PARTS = 256
#: Parts repeat the work that they have in common. This much is accepted for speed, and for memory.
_REPETITION_FOR_SPEED, _REPETITION_FOR_MEMORY = 1.2, 2.0
#: For a matrix whose shorter side is k, the nanoseconds for k times each element, and for k cubed.
_MATRIX_COSTS = {
    "eigh": (0, 1.5),
    "qr": (0.35, 0),
    "svd": (0.5, 2.3),
    "triangular_solve": (0.08, 0),
}


def terms_of(totals: Sequence[Node]) -> list[Node]:
    """Scalars with the same sum as `totals`, which are opened as far as they are sums themselves."""
    pending, terms, opened = list(reversed(totals)), [], set()
    while pending:
        node = pending.pop()
        if node.op == "add" and node not in opened:
            opened.add(node)
            pending += reversed(node.inputs)
        else:
            terms.append(node)
    return terms


def _nanoseconds(node: Node) -> float:
    """A rough running time."""
    row = TABLE[node.op]
    if row.is_view or row.nanoseconds:
        return row.nanoseconds(node) if row.nanoseconds else 0
    touched = node.size + sum(x.size for x in node.inputs)
    if node.op == "contract":
        products = math.sqrt(node.size * node.inputs[0].size * node.inputs[1].size)
        return 50 + 0.4 * touched + products * node.dtype.itemsize * (1 + (node.dtype.kind == "c")) / 60
    if node.op in _MATRIX_COSTS:
        x, (by_element, by_cube) = node.inputs[-1], _MATRIX_COSTS[node.op]
        short, long = sorted(x.shape[-2:])
        return 3000 + x.size * short * (by_element + by_cube * short / long) * (
            3 if x.dtype.kind == "c" else 1
        )
    return (30_000 if node.op == "foreign" else 5000 if node.results else 20) + 0.4 * touched


def own_bytes(node: Node) -> int:
    types = () if TABLE[node.op].is_view else node.results or [node.type]
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)


def peak_bytes(nodes: Sequence[Node]) -> int:
    """The most memory that `nodes` hold at once if they run in order. A view keeps its array alive."""
    last_uses: dict[Node, int] = {}
    changes = [0] * (len(nodes) + 1)
    for at, node in reversed(list(enumerate(nodes))):
        last, size = last_uses.get(node, len(nodes) - 1), own_bytes(node)
        changes[at] += size
        changes[last + 1] -= size
        for x in node.inputs:
            last_uses[x] = max(last_uses.get(x, 0), last if TABLE[node.op].is_view else at)
    return max(itertools.accumulate(changes))


def _unseen(terms: Sequence[Node], seen: set[Node]) -> list[Node]:
    """The nodes that `terms` need and that are not in `seen`, to which they are added."""
    found = [term for term in dict.fromkeys(terms) if term not in seen]
    seen.update(found)
    for node in found:
        for x in node.inputs:
            if x not in seen:
                seen.add(x)
                found.append(x)
    return found


def _latest_owner(nodes: Sequence[Node], owners: Mapping[Node, int]) -> int | None:
    """`owners` numbers the nodes computed so far. Gives the number of the newest that `nodes` use."""
    taken = (x for node in nodes for x in node.inputs if x in owners and x.data is None)
    latest = max(taken, key=attrgetter("serial"), default=None)
    return None if latest is None else owners[latest]


def _related_together(terms: Sequence[Node]) -> list[Node]:
    """Each term follows the one whose work it builds on, as the bonds of one row of a PEPS do."""
    seen: set[Node] = set()
    owners: dict[Node, int] = {}
    followers: dict[int | None, list[int]] = defaultdict(list)
    for at, term in enumerate(terms):
        own = _unseen([term], seen)
        followers[_latest_owner(own, owners)].append(at)
        owners |= dict.fromkeys(own, at)
    ordered, pending = [], followers[None][::-1]
    while pending:
        ordered.append(terms[at := pending.pop()])
        pending += reversed(followers[at])
    return ordered


def into_parts(terms: Sequence[Node], parameters: int) -> list[tuple[list[Node], float]]:
    """Runs of related terms, each with its rough running time."""
    terms = _related_together(terms)
    seen: set[Node] = set()
    added = [_unseen([term], seen) for term in terms]
    times = {node: _nanoseconds(node) for nodes in added for node in nodes}
    own = [sum(map(times.__getitem__, nodes)) for nodes in added]
    total = sum(own)
    for_memory = sum(map(own_bytes, times)) // _BYTES_PER_PART
    unrepeatable = {node for node in times if TABLE[node.op].nanoseconds}
    count = int(min(max(total // _NANOSECONDS_PER_PART, for_memory + 1), len(terms), _MOST_PARTS))
    # Even counts are tried, since they share out best.
    while count > 1:
        count -= count % 2 * (count < len(terms))
        allowed = total * (_REPETITION_FOR_MEMORY if count <= for_memory + 1 else _REPETITION_FOR_SPEED)
        parts, taken = [], set[Node]()
        for run in _runs(terms, own, count):
            nodes = _unseen(run, set())
            parts.append((run, sum(map(times.__getitem__, nodes))))
            allowed -= parts[-1][1] + _NANOSECONDS_PER_PARAMETER * parameters
            if allowed < 0 or not taken.isdisjoint(nodes):
                break
            taken |= unrepeatable.intersection(nodes)
        else:
            return parts
        count = (count + 1) // 2
    return [(list(terms), total)]


def _runs(terms: Sequence[Node], times: Sequence[float], count: int) -> list[list[Node]]:
    runs: list[list[Node]] = [[] for _ in range(count)]
    elapsed, each = 0.0, sum(times) / count
    for term, time in zip(terms, times, strict=True):
        runs[min(int((elapsed + time / 2) / each), count - 1)].append(term)
        elapsed += time
    return [run for run in runs if run]


def beside(runs: Sequence[Sequence[Node]], extras: Sequence[Node]) -> list[list[Node]]:
    """Assign each of `extras`, such as guards, to the run of terms that computes its newest input."""
    placed: list[list[Node]] = [[] for _ in runs]
    owners = {node: at for at, run in enumerate(runs if extras else ()) for node in _unseen(run, set())}
    seen = set(owners)
    for extra in extras:
        own = _unseen([extra], seen)
        owner = _latest_owner(own, owners) or 0
        owners |= dict.fromkeys(own, owner)
        placed[owner].append(extra)
    return placed
