"""What the jit that is being compiled was specialised on, in words."""

import functools
import os
import re
import reprlib
import types
import zlib
from typing import Any

import jax
import numpy as np

from safeexec._jax import compat

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MAX_STATIC_PARTS = 256


def describe(call: compat.JitCall | None) -> tuple[str, bool, dict[str, str]]:
    """Where the function is defined, whether that is in an installed library, and the facts by name."""
    if call is None:
        return "", False, {}
    facts: dict[str, str] = {}
    for name, value in call.static.items():
        facts |= _static_facts(f"static argument {name}", value)
    for name, value in call.traced.items():
        leaves, structure = jax.tree.flatten(value)
        shapes = ", ".join(map(_describe_leaf, leaves))
        facts[f"argument {name}"] = _shorten(shapes if len(leaves) == 1 else f"{shapes} in {structure}")
    function, bound = _innermost(call.function)
    if not isinstance(function, types.FunctionType):
        return type(function).__name__, False, facts
    if function.__globals__.get("__name__", "").startswith("jax."):
        return "", False, facts
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    bound |= {name: scope[name] for name in code.co_names if name in scope}
    bound |= {name: cell.cell_contents for name, cell in cells}
    defaults = function.__defaults__ or ()
    bound |= zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    facts |= {f"captured value {name}": text for name, v in bound.items() if (text := _describe_value(v))}
    in_library = re.search(r"(site|dist)-packages/(.*)", code.co_filename)
    file = in_library[2] if in_library else os.path.basename(code.co_filename)
    return f"{file}:{code.co_firstlineno}", bool(in_library), facts


def _static_facts(name: str, value: Any) -> dict[str, str]:
    """Libraries pack many values into one tuple, of which only the one that changed is of interest."""
    parts = jax.tree.leaves_with_path(value, is_leaf=lambda part: type(part) is not tuple)
    if len(repr(value)) <= 80 or len(parts) > _MAX_STATIC_PARTS:
        parts = [((), value)]
    # An address says nothing of the value, and differs from worker to worker.
    texts = {jax.tree_util.keystr(path): re.sub(r" at 0x[0-9a-f]+", "", repr(part)) for path, part in parts}
    return {name + path: _shorten(text) for path, text in texts.items()}


def _innermost(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function under transforms and partials, and the values that the partials bind."""
    bound: dict[str, Any] = {}
    for _ in range(32):
        if isinstance(function, functools.partial):
            bound |= {f"args[{index}]": arg for index, arg in enumerate(function.args)} | function.keywords
            function = function.func
        elif inner := getattr(function, "__wrapped__", None) or getattr(function, "__func__", None):
            function = inner
        else:
            break
    return function, bound


def _describe_leaf(leaf: Any) -> str:
    kind = jax.typeof(leaf)
    return f"{'weak ' * kind.weak_type}{kind.dtype}[{','.join(map(str, kind.shape))}]"


def _describe_value(value: Any) -> str | None:
    if isinstance(value, (*_SCALARS, np.generic)):
        return reprlib.repr(value)
    if isinstance(value, np.ndarray) or type(value) is compat.ARRAY_TYPE:
        value = np.asarray(value)
        sample = value.flat[:: value.size // 1021 or 1]
        return f"{value.dtype}{list(value.shape)} with checksum {zlib.crc32(sample.tobytes()):08x}"
    return None


def _shorten(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:68]}... {zlib.crc32(text.encode()):08x}"
