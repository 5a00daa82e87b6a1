"""Walking graphs of objects, however deep or cyclic, in linear time. The caller says what the edges are.

`reachable` serves whoever only looks. `components` serves whoever computes something for an object from the
results for its parts, and so needs the parts first and each cycle as a whole.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from safeexec._serialize.pickling import nesting

# One level of nesting is a few steps, as from a jit through its function to the next jit.
_LONGEST_PATH = 4 * nesting.MAX_DEPTH


def reachable(roots: Iterable[Any], successors: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each object in reach once, the nearest first."""
    pending, seen = list(roots), set()
    for obj in pending:  # The list keeps them alive, so no address is used twice.
        if id(obj) not in seen:
            seen.add(id(obj))
            yield obj
            pending += successors(obj)


def components(
    root: Any,
    successors: Callable[[Any], Iterable[Any]],
    finished: Container[int],
    longest: float = _LONGEST_PATH,
) -> Iterator[list[Any]]:
    """The strongly connected components in reach of `root`, each after all that it leads to (Tarjan).

    The caller adds the `id` of each member that it is given to `finished`, and keeps the member alive.
    """
    stack, positions = [root], {id(root): 0}
    # For each object on the path: its position in the stack, the lowest one in its reach, and what is left.
    path: list[list[Any]] = [[0, 0, iter(successors(root))]]
    while path:
        step = path[-1]
        for child in step[2]:
            if id(child) in finished:
                continue
            position = positions.get(id(child))
            if position is None:
                if len(path) > longest:
                    raise nesting.TooDeepError
                position = positions[id(child)] = len(stack)
                stack.append(child)
                path.append([position, position, iter(successors(child))])
                break
            step[1] = min(step[1], position)
        else:
            position, lowest, _ = path.pop()
            if lowest < position:
                path[-1][1] = min(path[-1][1], lowest)
            else:
                yield stack[position:]
                del stack[position:]
