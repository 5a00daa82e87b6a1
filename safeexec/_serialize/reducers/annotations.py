"""Annotations as plain values. From Python 3.14 they are computed on demand, by code that may fail."""

import contextlib
import functools
import importlib
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any

ARE_DEFERRED = sys.version_info >= (3, 14)
# Where a class keeps its deferred annotations, the function that computes them, and that one's scope.
CLASS_ATTRIBUTES = frozenset(
    {"__annotate__", "__annotate_func__", "__annotations_cache__", "__classdictcell__"}
)

_VALUE, _FORWARD_REFERENCE, _STRING = 1, 3, 4  # the members of `annotationlib.Format`
_WORD = re.compile(r"(?<![.\w])\w+")
ALIAS_TYPES = typing.NewType, getattr(typing, "TypeAliasType", typing.NewType)
# How each kind of type parameter is written in brackets.
PARAMETER_PREFIXES = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
_CLASS_ANNOTATIONS = vars(type)["__annotations__"]


def of(owner: Any) -> dict[str, Any]:
    """The annotations of a class or function. A name that is not defined becomes a forward reference."""
    try:
        if not isinstance(owner, type):
            found = owner.__annotations__
        elif ARE_DEFERRED:
            found = _CLASS_ANNOTATIONS.__get__(owner)
        else:
            found = vars(owner).get("__annotations__")
    except Exception:
        found = _compute(getattr(owner, "__annotate__", None))
    return found if isinstance(found, dict) else {}


def _compute(annotate: Any) -> Any:
    library = importlib.import_module("annotationlib")
    for form in (_VALUE, _FORWARD_REFERENCE, _STRING):
        with contextlib.suppress(Exception):
            return library.call_annotate_function(annotate, library.Format(form))
    return {}


def named_in_strings(annotated: Mapping[str, Any], scope: Mapping[str, Any]) -> dict[str, Any]:
    """The modules and types of `scope` that are needed to evaluate annotations written as strings."""
    found, pending = {}, list(annotated.values())
    for annotation in pending:
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if type(annotation) is str:
            found.update(
                {name: scope[name] for name in _WORD.findall(annotation) if _is_type(scope.get(name))}
            )
        elif not isinstance(annotation, type):
            pending += typing.get_args(annotation)
    return found


def _is_type(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return sys.modules.get(value.__name__) is value
    return (
        isinstance(value, type | types.GenericAlias | types.UnionType) or type(value).__module__ == "typing"
    )


def reduce_alias(alias: Any) -> tuple[Any, ...]:
    """A `NewType` or `type` statement of a script, which pickle would send by name."""
    if type(alias) is typing.NewType:
        return typing.NewType, (alias.__name__, alias.__supertype__), vars(alias)
    box: list[Any] = []  # Filled after the alias exists, since its value may hold it.
    return (
        type_alias,
        (alias.__name__, alias.__type_params__, box),
        (box, alias.__value__),
        None,
        None,
        fill_alias,
    )


def type_alias(name: str, parameters: tuple[Any, ...], box: list[Any]) -> Any:
    """By `exec`, since only a `type` statement makes an alias that can refer to itself."""
    scope: dict[str, Any] = {"_box": box, "__name__": "__main__"}
    written = [PARAMETER_PREFIXES[type(each)] + each.__name__ for each in parameters]
    generic = f"[{', '.join(written)}]" if parameters else ""
    exec(f"type {name}{generic} = _box[0]", scope)
    return scope[name]


def fill_alias(_: object, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])


def reduce_parameter(parameter: Any) -> tuple[Any, ...] | None:
    """cloudpickle knows only `TypeVar`, and only as it was before parameters were written in brackets."""
    cls, name = type(parameter), parameter.__name__
    if parameter.__module__ != "typing":
        return None if cls is typing.TypeVar else (cls, (name,))
    written, values = PARAMETER_PREFIXES[cls] + name, []
    with contextlib.suppress(Exception):  # These are computed on demand too, and may name what is missing.
        if getattr(parameter, "__constraints__", ()):
            values += parameter.__constraints__
            written += f": ({', '.join(f'_box[0][{index}]' for index in range(len(values)))})"
        elif getattr(parameter, "__bound__", None) not in (None, type(None)):
            values.append(parameter.__bound__)
            written += ": _box[0][0]"
        if hasattr(parameter, "has_default") and parameter.has_default():
            values.append(parameter.__default__)
            written += " = _box[0][-1]"
    box: list[Any] = []
    return type_parameter, (written, box), (box, values), None, None, fill_alias


def type_parameter(written: str, box: list[Any]) -> Any:
    scope: dict[str, Any] = {"_box": box}
    exec(f"def generic[{written}](): pass", scope)
    return scope["generic"].__type_params__[0]


def is_annotate(function: types.FunctionType) -> bool:
    """Whether the compiler made `function` to compute annotations. `functools.wraps` hands these on."""
    return ARE_DEFERRED and function.__code__.co_name == "__annotate__"


def reduce_annotate(function: types.FunctionType) -> tuple[Any, ...]:
    """Send the annotations that it computes. A method's own function would drag in its whole class."""
    return functools.partial, (annotate, _compute(function))


def annotate(values: dict[str, Any], form: int) -> Any:
    if form == _STRING:
        return importlib.import_module("annotationlib").annotations_to_string(values)
    return dict(values)


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    """Send only its text. One that Python made also holds all the globals of its module."""
    return forward_reference, (reference.__forward_arg__, reference.__forward_module__)


def forward_reference(text: str, module: str | None) -> typing.ForwardRef:
    return typing.ForwardRef(text, module=module)
