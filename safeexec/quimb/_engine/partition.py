"""Shares terms out: among workers by running time, and then among programs by size."""

from collections.abc import Callable, Iterable, Sequence

from safeexec.quimb._engine import tape
from safeexec.quimb._engine.nodes import Node, Value, ancestors

#: XLA's compile time grows faster than the number of kernels in a program.
_CONTRACTIONS_PER_PROGRAM = 200
#: A program keeps every intermediate until its backward pass, and runs best if they stay in cache.
_BYTES_PER_PROGRAM = 16 << 20


def _nanoseconds(node: Node) -> float:
    """A rough running time. Only the ratios matter."""
    if tape.fits(node):
        return 20.0 * node.work
    return 5000.0 + node.work + 10.0 * sum(value.size for value in (*node.inputs, *node.outputs))


def _fraction_of_program(node: Node) -> float:
    kernels = node.name == "dot_general" and not tape.fits(node)
    kept = sum(value.size * value.dtype.itemsize for value in node.outputs)
    return max(kernels / _CONTRACTIONS_PER_PROGRAM, kept / _BYTES_PER_PROGRAM)


class _Group:
    """Terms that are computed together, and so pay once for the nodes they share."""

    def __init__(self, weights: dict[Node, float]) -> None:
        self.members: list[int] = []
        self.weight = 0.0
        self._weights = weights
        self._nodes: set[Node] = set()

    def extra_weight(self, nodes: Iterable[Node]) -> float:
        return sum(self._weights[node] for node in nodes if node not in self._nodes)

    def add(self, member: int, nodes: Sequence[Node]) -> None:
        self.members.append(member)
        self.weight += self.extra_weight(nodes)
        self._nodes.update(nodes)


def _weigh(terms: Sequence[Value], weight: Callable[[Node], float]) -> dict[Node, float]:
    return {node: weight(node) for node in ancestors(terms)}


def among_workers(terms: Sequence[Value], workers: int) -> list[list[Value]]:
    """Split `terms` into at most `workers` shares that take about as long as each other."""
    if workers == 1:
        return [list(terms)]
    weights = _weigh(terms, _nanoseconds)
    needs = [ancestors([term]) for term in terms]
    shares = [_Group(weights) for _ in range(workers)]
    alone = [shares[0].extra_weight(nodes) for nodes in needs]
    for index in sorted(range(len(terms)), key=lambda index: -alone[index]):
        # A term that costs nothing, such as a constant, is not worth a worker.
        choices = shares if alone[index] else shares[:1]
        share = min(choices, key=lambda share: share.weight + share.extra_weight(needs[index]))
        share.add(index, needs[index])
    return [[terms[index] for index in sorted(share.members)] for share in shares if share.members]


def repetition(shares: Sequence[Sequence[Value]]) -> float:
    """How many times more work `shares` do apart than together: each repeats what they have in common."""
    apart = [_weigh(share, _nanoseconds) for share in shares]
    together = sum({node: weight for weights in apart for node, weight in weights.items()}.values())
    return sum(sum(weights.values()) for weights in apart) / together if together else 1.0


def among_programs(terms: Sequence[Value]) -> list[list[Value]]:
    """Split `terms` into programs of bounded size, except where that would repeat most of a term's work."""
    weights = _weigh(terms, _fraction_of_program)
    if sum(weights.values()) <= 1:
        return [list(terms)]
    programs = [_Group(weights)]
    for index, term in enumerate(terms):
        nodes = ancestors([term])
        alone = sum(weights[node] for node in nodes)
        program = min(reversed(programs), key=lambda program: program.extra_weight(nodes))
        if program.extra_weight(nodes) > alone / 2:
            program = programs[-1]
            if program.members and program.weight + program.extra_weight(nodes) > 1:
                programs.append(program := _Group(weights))
        program.add(index, nodes)
    return [[terms[index] for index in program.members] for program in programs]
