"""Limits on a stored program. They are checked first, because MLIR's parser recurses without one."""

import graphlib
import re
from typing import Any

from safeexec._errors import FormatError, InputError

MAX_BYTES = 2**32
MAX_NESTING = 500
MAX_NUMBER_DIGITS = 1000

_ADVICE = "No frozen function comes near that, so check where it came from."
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_TOKEN = re.compile(rf"{_STRING}|//.*|->|[][(){{}}<>]|[#!][\w$.-]++(?:\s*+=)?|\w++")
_CALL = re.compile(rf"(func\.func(?: \w+)? )?@({_STRING}|[\w$.]+)|{_STRING}")


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"The program is larger than the limit of {MAX_BYTES} bytes. {_ADVICE}")


def _too_deep(what: str) -> FormatError:
    return FormatError(f"The program's {what} are nested deeper than the limit of {MAX_NESTING}. {_ADVICE}")


def check_pytree(structure: Any) -> None:
    """Refuse a pytree too deep for the header, where each of its levels takes up to two brackets."""
    level = [structure]
    for _ in range(MAX_NESTING // 2):
        level = [child for node in level for child in node.children()]
    if level:
        raise InputError(f"A Program's pytrees have a limit of {MAX_NESTING // 2} levels. Flatten this one.")


def check_text(text: str) -> None:
    """Refuse JSON or StableHLO whose parse would overflow the stack, or cost more than its length."""
    expected: list[str] = []
    aliases: set[str] = set()
    in_alias = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in _CLOSERS:
            expected.append(_CLOSERS[token])
            if len(expected) > MAX_NESTING:
                raise _too_deep("brackets")
        elif expected and token == expected[-1]:
            expected.pop()
        elif token[0] in "#!" and token.endswith("=") and not expected:
            aliases.add(token[:-1].rstrip())
            in_alias = True
        elif token == "module" and not expected:
            in_alias = False
        # Aliases of aliases, and affine maps, make the parser recurse with no brackets for us to count.
        elif (in_alias and token in aliases) or token in ("affine_map", "affine_set"):
            raise FormatError(f"The program's text is not StableHLO as JAX writes it: it uses {token[:40]}.")
        elif len(token) > MAX_NUMBER_DIGITS and token[0].isdigit():
            raise FormatError(f"The program has a number of over {MAX_NUMBER_DIGITS} digits. {_ADVICE}")


def check_calls(text: str) -> None:
    """Refuse a module, as MLIR prints it, whose functions call each other too deeply for the compiler."""
    callees: dict[str, set[str]] = {}
    called: set[str] = set()
    for is_definition, name in _CALL.findall(text):
        if is_definition:
            called = callees[name] = set()
        elif name:
            called.add(name)
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            depths[name] = 1 + max((depths[callee] for callee in callees.get(name, ())), default=0)
    except graphlib.CycleError:
        raise _too_deep("calls") from None
    if max(depths.values(), default=0) > MAX_NESTING:
        raise _too_deep("calls")
