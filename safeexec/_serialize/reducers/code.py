"""Code objects: what they read, and how they travel."""

import dis
import functools
import importlib
import marshal
import os
import sys
import types
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from safeexec._errors import VersionError

# Later versions of marshal depend on reference counts, so equal code would give unequal bytes.
_MARSHAL_VERSION = 2
# That version has no slices, so a list, which is never a constant, stands for each.
_HAS_CONSTANT_SLICES = sys.version_info >= (3, 14)
_CHANGING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")


class CodeFacts(NamedTuple):
    marshalled: bytes
    digest: bytes
    global_names: tuple[str, ...]
    all_names: frozenset[str]
    reads: frozenset[str]  # the globals that it loads
    tests: frozenset[str]  # those on which it branches, as in `if model is None`
    assigns: frozenset[str]  # those that it binds
    fills: frozenset[str]  # those that it visibly changes in place, as in `table[key] = value`
    assigned_attributes: frozenset[str]  # of any object
    read_before_assigning: frozenset[str]  # the variables from which what it assigns may be made
    rebinds: bool  # whether it may assign to a global, or to a variable of an enclosing function


# By identity: equal code may come from different files, and is slow to hash.
_facts: dict[int, tuple[CodeFacts, weakref.ref[types.CodeType]]] = {}


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code` and all the code defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def facts(code: types.CodeType) -> CodeFacts:
    known = _facts.get(id(code))
    if known is None:
        forget = functools.partial(_facts.pop, id(code))
        known = _facts[id(code)] = _examine(code), weakref.ref(code, forget)
    return known[0]


def _examine(code: types.CodeType) -> CodeFacts:
    steps = [step for part in nested(code) for step in dis.get_instructions(part)]
    on_globals = [step for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS"))]
    global_names = tuple(dict.fromkeys(step.argval for step in on_globals))
    loads = [step for step in on_globals if step.opname.startswith("LOAD_")]
    writes = [step for step in on_globals if not step.opname.startswith("LOAD_")]
    cells = [step for step in steps if step.opname.endswith("_DEREF") and step.argval in code.co_freevars]
    rebinds = any(step.opname.startswith(("STORE_", "DELETE_")) for step in (*writes, *cells))
    # An expression starts where the variable at its root does.
    changed = {_start(step) for step in steps if _changes_in_place(step)}
    branches = {
        _start(earlier)
        for index, step in enumerate(steps)
        if step.opname.startswith("POP_JUMP")
        for earlier in steps[max(0, index - 3) : index]
    }
    last_line = max((_start(step)[0] for step in writes), default=-1)
    last_index = max((index for index, step in enumerate(steps) if step.opname == "STORE_GLOBAL"), default=0)
    early = {step.argval for step in steps[:last_index] if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")}
    early.update(step.argval for step in loads if _start(step)[0] <= last_line)
    data = marshal_code(code)
    return CodeFacts(
        data,
        xxhash.xxh3_128_digest(data),
        global_names,
        frozenset(name for part in nested(code) for name in part.co_names),
        frozenset(step.argval for step in loads),
        frozenset(step.argval for step in loads if _start(step) in branches),
        frozenset(step.argval for step in writes),
        frozenset(step.argval for step in loads if _start(step) in changed),
        frozenset(step.argval for step in steps if step.opname == "STORE_ATTR"),
        frozenset(early),
        rebinds or not {"globals", "exec"}.isdisjoint(global_names),
    )


def _start(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0


def _changes_in_place(step: dis.Instruction) -> bool:
    is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _CHANGING_METHODS
    return is_method or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")


def marshal_value(value: object) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)  # type: ignore[arg-type]


def marshal_code(code: types.CodeType) -> bytes:
    return marshal_value(_swap_slices(code) if _HAS_CONSTANT_SLICES else code)


def _swap_slices(constant: Any) -> Any:
    """`constant` with a list for each slice in it, and a slice for each list."""
    cls = type(constant)
    if cls is slice:
        return [constant.start, constant.stop, constant.step]
    if cls is list:
        return slice(*constant)
    if cls is tuple:
        return tuple(map(_swap_slices, constant))
    return constant.replace(co_consts=_swap_slices(constant.co_consts)) if cls is types.CodeType else constant


def without_folders(code: types.CodeType) -> types.CodeType:
    constants = (without_folders(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=os.path.basename(code.co_filename), co_consts=tuple(constants))


@functools.lru_cache(1024)
def unmarshal(data: bytes) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    return _swap_slices(code) if _HAS_CONSTANT_SLICES else code


def reference(module: str, code: types.CodeType) -> tuple[str, int] | None:
    """A name for code that is defined in the source of `module`, however deeply."""
    name = code.co_qualname, _checksum(code)
    return name if name in _index(module) else None


def dereference(module: str, name: tuple[str, int]) -> types.CodeType:
    if name not in _index(module):
        raise VersionError(
            f"{module}.{name[0]} differs here from where it was serialised. Install the same JAX version in "
            "both places, or store the function with safeexec.freeze(), whose format outlasts upgrades."
        )
    return _index(module)[name]


@functools.lru_cache(1024)
def _checksum(code: types.CodeType) -> int:
    scalars = [c for c in code.co_consts if type(c) in (int, float, bool)]
    shape = [(part.co_code, part.co_names, part.co_freevars) for part in nested(code)]
    return zlib.crc32(marshal_value((shape, scalars)))


@functools.cache
def _index(module: str) -> dict[tuple[str, int], types.CodeType]:
    get_code = getattr(importlib.import_module(module).__loader__, "get_code", None)
    source = get_code(module) if get_code else None
    found: dict[tuple[str, int], list[types.CodeType]] = {}
    for code in nested(source) if source else ():
        found.setdefault((code.co_qualname, _checksum(code)), []).append(code)
    return {name: codes[0] for name, codes in found.items() if len(codes) == 1}
