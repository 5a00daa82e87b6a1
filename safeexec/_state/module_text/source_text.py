"""What a module's text says, and whether a loaded module came from it."""

import ast
import functools
import inspect
import itertools
import os
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from safeexec._serialize.inspecting import bytecode, walk
from safeexec._system import this_process


def compiled(text: bytes, path: str | None, flags: int = 0) -> Any:
    with warnings.catch_warnings(action="ignore"):  # The driver showed them when it imported the module.
        return compile(text, path or "<module>", "exec", flags, dont_inherit=True)


def compilable_start(text: bytes) -> bytes:
    """`text` up to its first syntax error."""
    while True:
        try:
            compiled(text, None)
        except (SyntaxError, ValueError) as error:
            lines = text.splitlines(keepends=True)
            text = b"".join(lines[: min(getattr(error, "lineno", None) or 1, len(lines)) - 1])
        else:
            return text


@functools.lru_cache(64)
def _statements(text: bytes) -> list[ast.stmt]:
    return list(compiled(text, None, ast.PyCF_ONLY_AST).body)


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.AST | None]]:
    """The names that `statement` binds, each with its definition or expression where it has its own."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield statement.name, statement
    elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            if isinstance(target, ast.Name):
                yield target.id, statement.value
            elif isinstance(target, ast.Tuple):
                parts = statement.value.elts if isinstance(statement.value, ast.Tuple) else []
                pairs = itertools.zip_longest(target.elts, parts if len(parts) == len(target.elts) else [])
                yield from ((each.id, part) for each, part in pairs if isinstance(each, ast.Name))


def defined_names(text: bytes) -> frozenset[str]:
    """The globals that running `text` is sure to leave."""
    statements = _statements(text)
    deletions = (each for each in statements if isinstance(each, ast.Delete))
    deleted = {target.id for each in deletions for target in each.targets if isinstance(target, ast.Name)}
    return frozenset(name for each in statements for name, _ in _bindings(each)) - deleted


def initial_value(text: bytes, path: Sequence[Any]) -> types.CodeType | None:
    """The expression that gives a global or a class attribute its value, if there is just one."""
    statements, found = _statements(text), None
    for name in path:
        matches = [node for each in statements for bound, node in _bindings(each) if bound == name]
        found = matches[0] if len(matches) == 1 else None
        statements = found.body if isinstance(found, ast.ClassDef) else []
    if not isinstance(found, ast.expr) or isinstance(found, ast.Starred):
        return None
    return compile(ast.Expression(found), "<initial value>", "eval")


def predates_this_process(path: str | None) -> bool:
    try:
        status = os.stat(path or "")
    except OSError:
        return False
    return max(status.st_mtime, status.st_ctime) < this_process.START_TIME


def explains(text: bytes, module: types.ModuleType) -> bool:
    """Whether `module` has the functions and names that running `text` would give it."""
    written = set(bytecode.nested(compiled(text, None)))
    live = (each.__code__ for each in _functions(module) if each.__code__.co_filename == module.__file__)
    return written.issuperset(live) and defined_names(text) <= vars(module).keys()


def _functions(module: types.ModuleType) -> Iterator[types.FunctionType]:
    def inner(obj: Any) -> Iterable[Any]:
        if issubclass(type(obj), type) and obj.__module__ == module.__name__:
            return list(vars(obj).values())
        if type(obj) in (staticmethod, classmethod, property):
            return [obj.fget if isinstance(obj, property) else obj.__func__]
        return [inspect.getattr_static(obj, "__wrapped__", None)] if callable(obj) else []

    found = walk.reachable(vars(module).values(), inner)
    return (obj for obj in found if type(obj) is types.FunctionType and obj.__globals__ is vars(module))
