"""What a piece of code may read, assign and import, as far as its bytecode shows."""

import dis
import importlib.util
import types
from collections.abc import Iterator
from typing import NamedTuple

from safeexec._serialize.reducers import code as codes
from safeexec._system.tables import IdentityTable

_READ_BY_NAME = frozenset({"getattr", "attrgetter", "vars", "dir", "__dict__", "getmembers", "eval", "exec"})
_IMPORT_BY_NAME = frozenset({"import_module", "__import__"})
# JAX keeps the trace of a function that is given to one of these.
_TRANSFORMS = frozenset(
    {"jit", "filter_jit", "pmap", "scan", "while_loop", "fori_loop", "cond", "switch", "checkpoint", "remat"}
)


class NamesUsed(NamedTuple):
    globals: tuple[str, ...]
    names: frozenset[str]  # all its names, and the strings that could be one
    assigned: frozenset[str]
    imports: tuple[tuple[int, str, tuple[str, ...]], ...]  # the level, module and names of each
    reads_by_name: bool  # whether it may read an attribute whose name it computes
    reads_globals_by_name: bool
    imports_by_name: bool
    traces: bool

    def modules(self, package: str | None) -> Iterator[str]:
        """Every name that its imports may load as a module."""
        for level, module, members in self.imports:
            try:
                parts = importlib.util.resolve_name("." * level + module, package).split(".")
            except ImportError:
                continue
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
            yield from (".".join([*parts, member]) for member in members if member != "*")


_known: IdentityTable[NamesUsed] = IdentityTable(1 << 16)


def usage(code: types.CodeType) -> NamesUsed:
    found = _known.get(code)
    if found is None:
        found = _examine(code)
        _known.put(code, found)
    return found


def _examine(code: types.CodeType) -> NamesUsed:
    read: dict[str, None] = {}
    names: set[str] = set()
    strings: set[str] = set()
    assigned, imports = set(), []
    for part in codes.nested(code):
        names.update(part.co_names)
        for constant in part.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            strings.update(item for item in items if isinstance(item, str) and item.isidentifier())
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname.endswith(("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")):
                read[step.argval] = None
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                assigned.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.append((steps[index - 2].argval, step.argval, tuple(steps[index - 1].argval or ())))
    return NamesUsed(
        tuple(read),
        frozenset(names | strings),
        frozenset(assigned),
        tuple(imports),
        not names.isdisjoint(_READ_BY_NAME),
        not read.keys().isdisjoint(("globals", "eval", "exec")) or {"modules", "__name__"} <= names,
        not names.isdisjoint(_IMPORT_BY_NAME) or {"sys", "modules"} <= names,
        not names.isdisjoint(_TRANSFORMS),
    )
