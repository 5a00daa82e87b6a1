"""Groups a sum's terms into parts that can run side by side.

The parts depend on the graph alone, never on the number of threads or workers. Each is computed the same way
wherever it runs, and they are added in order, so the result does not depend on those either.
"""

import heapq
import math
from collections.abc import Sequence

from safeexec.quimb._autodiff.graph import Node

#: A part's forward pass should take this long, to repay a thread's start and a gradient of its own.
_NANOSECONDS_PER_PART = 400_000
#: A part keeps its intermediates until its backward pass.
_BYTES_PER_PART = 16 << 20
_NANOSECONDS_PER_PARAMETER = 2
_MOST_PARTS = 256
#: Parts repeat the work that they have in common. This much is accepted for speed, and for memory.
_REPETITION_FOR_SPEED, _REPETITION_FOR_MEMORY = 1.2, 2.0
_VIEWS = frozenset(
    [
        "broadcast",
        "constant",
        "imag",
        "input",
        "real",
        "reshape",
        "result",
        "slice",
        "stop_gradient",
        "transpose",
    ]
)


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
    if node.op in _VIEWS:
        return 0
    touched = node.size + sum(x.size for x in node.inputs)
    if node.op == "contract":
        products = math.sqrt(node.size * node.inputs[0].size * node.inputs[1].size)
        return 50 + 0.4 * touched + products * node.dtype.itemsize * (1 + (node.dtype.kind == "c")) / 60
    if node.op == "lapack":
        return 3000 + 4 * touched * min(node.inputs[0].shape[-2:])
    return (30_000 if node.op == "foreign" else 20) + 0.4 * touched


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


def into_parts(terms: Sequence[Node], parameters: int) -> list[tuple[list[Node], float]]:
    """Runs of neighbouring terms, each with its rough running time."""
    seen: set[Node] = set()
    added = [_unseen([term], seen) for term in terms]
    times = {node: _nanoseconds(node) for nodes in added for node in nodes}
    own = [sum(map(times.__getitem__, nodes)) for nodes in added]
    total = sum(own)
    for_memory = (
        sum(node.size * node.dtype.itemsize for node in times if node.op not in _VIEWS) // _BYTES_PER_PART
    )
    count = int(min(max(total // _NANOSECONDS_PER_PART, for_memory + 1), len(terms), _MOST_PARTS))
    # Even counts are tried, since they share out best.
    while count > 1:
        count -= count % 2 * (count < len(terms))
        allowed = total * (_REPETITION_FOR_MEMORY if count <= for_memory + 1 else _REPETITION_FOR_SPEED)
        parts = []
        for run in _runs(terms, own, count):
            parts.append((run, sum(map(times.__getitem__, _unseen(run, set())))))
            if (allowed := allowed - parts[-1][1] - _NANOSECONDS_PER_PARAMETER * parameters) < 0:
                break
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


def deal(times: Sequence[float], hands: int) -> list[list[int]]:
    """Which parts each of at most `hands` workers or threads takes, so that they finish together."""
    loads: list[tuple[float, int, list[int]]] = [(0.0, hand, []) for hand in range(min(hands, len(times)))]
    for number in sorted(range(len(times)), key=lambda number: -times[number]):
        load, hand, numbers = loads[0]
        heapq.heapreplace(loads, (load + times[number] + 1, hand, [*numbers, number]))
    return sorted(sorted(numbers) for _, _, numbers in loads)
