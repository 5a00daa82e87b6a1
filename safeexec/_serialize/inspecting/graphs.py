"""Walking graphs of objects, however deep or cyclic, in linear time."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from safeexec._serialize.pickling import nesting

# One level of nesting is a few steps, as from a jit through its function to the next jit.
_LONGEST_PATH = 4 * nesting.MAX_DEPTH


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
