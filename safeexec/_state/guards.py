"""The branches in which code sets something up once, as in `if MODEL is None: MODEL = load()`."""

import dis
import functools
import itertools
import sys
import traceback
import types
from typing import Any, NamedTuple

from safeexec._serialize.reducers import objects


class Guard(NamedTuple):
    name: str  # the global that is tested
    first: int  # the line of the test
    end: int  # the first line after what it guards
    words: frozenset[str]  # the names and strings in between


@functools.lru_cache(1024)
def guards(code: types.CodeType) -> list[Guard]:
    """One for each `if` without an `else` that tests a global. An early return guards all that follows."""
    steps = [(step, line) for step in dis.get_instructions(code) if (line := _line(step))]
    index_at = {step.offset: index for index, (step, _) in enumerate(steps)}
    found: list[Guard] = []
    for jump, first in steps:
        target = index_at.get(jump.argval) if "POP_JUMP" in jump.opname else None
        if target is None or steps[target][1] <= first or steps[target - 1][0].opname == "JUMP_FORWARD":
            continue
        end, (last, last_line) = steps[target][1], steps[target - 1]
        if last.opname.startswith("RETURN") and first <= last_line < end:
            end = sys.maxsize
        inside = (step.argval for step, line in steps if first <= line < end)
        words = frozenset(each for each in inside if isinstance(each, str))
        tested = (step.argval for step, line in steps if line == first and step.opname == "LOAD_GLOBAL")
        found += (Guard(name, first, end, words) for name in tested)
    return found


def cache_around(frame: types.FrameType) -> Any:
    """The `functools.cache` that `frame` runs under, if its own globals or its caller's name it."""
    callers = itertools.islice(traceback.walk_stack(frame), 3)  # A script's cache has a frame of its own.
    found = (each.f_globals.get(frame.f_code.co_name) for each, _ in callers)
    return next((each for each in found if type(each) is objects.MEMOISED_TYPE), None)


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None
