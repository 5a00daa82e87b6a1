"""How code objects travel: as bytes, or by a name in the source of their module."""

import functools
import importlib
import marshal
import os
import sys
import types
import weakref
import zlib
from typing import Any, NamedTuple

import xxhash

from safeexec._errors import VersionError
from safeexec._serialize.inspecting.bytecode import nested

# Later versions of marshal depend on reference counts, so equal code would give unequal bytes.
_MARSHAL_VERSION = 2
# That version has no slices, so a list, which is never a constant, stands for each.
_HAS_CONSTANT_SLICES = sys.version_info >= (3, 14)


class Marshalled(NamedTuple):
    data: bytes
    digest: bytes


# By identity: equal code may come from different files, and is slow to hash.
_marshalled: dict[int, tuple[Marshalled, weakref.ref[types.CodeType]]] = {}


def marshalled(code: types.CodeType) -> Marshalled:
    known = _marshalled.get(id(code))
    if known is None:
        data, forget = marshal_code(code), functools.partial(_marshalled.pop, id(code))
        known = _marshalled[id(code)] = (
            Marshalled(data, xxhash.xxh3_128_digest(data)),
            weakref.ref(code, forget),
        )
    return known[0]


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
