"""An object as a tag and labelled parts, the way it would be pickled."""

import contextvars
import copyreg
import functools
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safeexec._errors import SendError
from safeexec._serialize import names
from safeexec._serialize.inspecting import walk
from safeexec._serialize.pickling import classification, nesting, pickler
from safeexec._serialize.pickling.classification import ATOMS, Kind
from safeexec._serialize.reducers import classes, connections, enums, functions, jits, live, objects


class ObjectParts(NamedTuple):
    kind: str
    children: list[tuple[str, Any]]
    name: names.Name | None = None  # set if the object travels by reference
    attributes: frozenset[str] = frozenset()  # the labels that are the names in an object's state


def take_apart(obj: Any) -> ObjectParts:
    """Raises what pickling `obj` itself would, without looking into its parts."""
    cls = type(obj)
    kind, name = classification.classify(obj)
    if name:
        return ObjectParts(jits.kind_of(obj) or ("module" if kind is Kind.MODULE else "reference"), [], name)
    if kind in (Kind.ATOM, Kind.HANDLE):
        return ObjectParts(kind.name.lower(), [])
    if kind in (Kind.WRAPPER, Kind.CLASS, Kind.FUNCTION):
        return by_value(obj, jits.kind_of(obj))
    if cls is dict:
        return ObjectParts("dict", list(_items(obj.items())))
    if kind is Kind.CONTAINER:
        label = "[{}]" if cls in (list, tuple) else "{{...}}"
        return ObjectParts(cls.__name__, [(label.format(index), item) for index, item in enumerate(obj)])
    if cls in objects.registered:
        return from_reduction(obj, objects.reduce(obj))
    if cls is contextvars.ContextVar:
        return ObjectParts("context variable", [(".name", obj.name)])
    if cls is types.MethodType:
        return ObjectParts("method", [(".__func__", obj.__func__), (".__self__", obj.__self__)])
    if cls is types.BuiltinMethodType and not isinstance(obj.__self__, types.ModuleType | None):
        return ObjectParts("method", [(".__name__", obj.__name__), (".__self__", obj.__self__)])
    if cls is types.CodeType:
        return ObjectParts("code", [])
    if cls is pickle.PickleBuffer:
        return ObjectParts("buffer", [])
    if cls is functools.partial:
        return ObjectParts(
            "partial", [(f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords")]
        )
    reducer = pickler.Pickler.dispatch_table.get(cls)
    reduction = objects.reduce(obj) or (reducer(obj) if reducer else obj.__reduce_ex__(pickler.PROTOCOL))
    return from_reduction(obj, reduction)


def referents(obj: Any) -> list[Any]:
    """The parts of `obj` that may hold others, without the cost of labels."""
    if type(obj) in classification.CONTAINERS:
        parts = [*obj, *obj.values()] if type(obj) is dict else obj
    elif classification.classify(obj)[0] is Kind.ARRAY and not obj.dtype.hasobject:
        return []
    else:
        try:
            parts = [part for _, part in take_apart(obj).children]
        except Exception:  # That is for the pickler to report.
            return []
    return [part for part in parts if type(part) not in ATOMS]


def by_value(obj: Any, kind: str | None) -> ObjectParts:
    """The parts of a wrapper, class or function, whether or not it could be imported."""
    if kind:
        wrapper = jits.take_apart(obj, kind)
        options = [(f".{name}", value) for name, value in (wrapper.options | wrapper.attributes).items()]
        return ObjectParts(kind, [("", wrapper.inner), *options])
    if isinstance(obj, type):
        children = [(f".{name}", value) for name, value in classes.attributes(obj).items()]
        children += [(f".{name}.value", value) for name, value in enums.members(obj).items()]
        children += [(f".__bases__[{index}]", base) for index, base in enumerate(obj.__bases__)]
        return ObjectParts("class", [*children, (".__class__", type(obj))])
    return ObjectParts("function", list(functions.captures(obj).labelled()))


def _items(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    for index, (key, value) in enumerate(pairs):
        yield f".keys()[{index}]", key
        yield f"[{key!r}]" if type(key) in ATOMS or type(key) is tuple else f".values()[{index}]", value


def from_reduction(obj: Any, reduction: Any) -> ObjectParts:
    if isinstance(reduction, str):
        return ObjectParts(
            "reference", [], (getattr(obj, "__module__", None) or type(obj).__module__, reduction)
        )
    build, args, state, items, pairs, _ = (*reduction, None, None, None, None)[:6]
    if build is names.resolve:
        return ObjectParts("reference", [], args)
    held = getattr(obj, "__dict__", {}).items()
    attributes = {id(value): f".{name}" for name, value in held if type(value) not in ATOMS}
    if isinstance(obj, tuple):
        attributes |= {
            id(item): f".{name}" for name, item in zip(getattr(obj, "_fields", ()), obj, strict=False)
        }
    attributes[id(type(obj))] = ".__class__"
    children = [] if build is vars(copyreg)["__newobj__"] else [(".__reduce__()[0]", build)]
    for index, arg in enumerate(args or ()):
        children.append((attributes.get(id(arg), f".__reduce__()[1][{index}]"), arg))
    halves = state if type(state) is tuple and len(state) == 2 else (state,)
    if all(half is None or (type(half) is dict and all(type(k) is str for k in half)) for half in halves):
        named = {f".{name}": half[name] for half in halves if half for name in sorted(half)}
    else:
        named = {".__getstate__()": state}
    children += [*named.items(), *((f"[{index}]", item) for index, item in enumerate(items or ()))]
    return ObjectParts("object", children + list(_items(pairs or ())), None, frozenset(named))


class Culprit(NamedTuple):
    path: str
    obj: Any
    error: BaseException

    def fix(self) -> str:
        if isinstance(self.error, SendError):
            return f"{self.error}."
        cls = type(self.obj)
        return (
            f"{type(self.error).__name__}: {self.error}. Create it inside the task, leave it out of what the "
            f"task captures, or say how to rebuild it with safeexec.register_reducer({cls.__name__}, ...)."
        )


def _survey(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any, Exception | None]]:
    """Each object in reach by its shortest path, with the reason if it cannot be pickled."""
    roots = list(roots)
    paths = {id(obj): path for path, obj in reversed(roots)}
    children: list[Any] = []  # of the object last met
    for obj in walk.reachable((obj for _, obj in roots), lambda _: children):
        try:
            labelled, failure = take_apart(obj).children, None
        except Exception as error:
            labelled, failure = [], error
        children.clear()
        for label, child in labelled:
            if type(child) not in ATOMS:
                paths.setdefault(id(child), paths[id(obj)] + label)
                children.append(child)
        yield paths[id(obj)], obj, failure


def culprits(roots: Iterable[tuple[str, Any]]) -> Iterator[Culprit]:
    """The objects that cannot be pickled."""
    return (Culprit(path, obj, error) for path, obj, error in _survey(roots) if error)


def can_send_itself(obj: object) -> bool:
    """Whether the data in `obj` can be pickled. Functions and classes in it are not looked into."""
    failures = []

    def data(each: Any) -> list[Any]:
        try:
            is_code = classification.classify(each)[0] in (Kind.FUNCTION, Kind.CLASS, Kind.WRAPPER)
            is_live = isinstance(each, (*live.types(), *connections.types()))
            return [] if is_code or is_live else [part for _, part in take_apart(each).children]
        except Exception as error:
            failures.append(error)
            return []

    return not any(failures for _ in walk.reachable([obj], data)) and not failures


def path_to(target: object, roots: Iterable[tuple[str, Any]]) -> str:
    return next(
        (path for path, obj, _ in _survey(roots) if obj is target), f"of type {type(target).__name__}"
    )


def send_error(roots: Iterable[tuple[str, Any]], error: BaseException) -> SendError:
    """Turn a failure of the pickler into an error that names the culprit."""
    roots = list(roots)
    too_large = isinstance(error, MemoryError) or str(error) == str(nesting.too_deep())
    culprit = None if too_large else next(culprits(roots), None)
    if culprit is None:
        where = " or ".join(path for path, _ in roots)
        cause = (
            error
            if isinstance(error, SendError)
            else f"{type(error).__name__}: {error}. Try safeexec.explain()"
        )
        failure = SendError(f"Cannot send {where}: {cause}.")
    else:
        failure = SendError(f"Cannot send {culprit.path}, a {type(culprit.obj).__name__}: {culprit.fix()}")
    failure.__cause__ = error.with_traceback(None)
    return failure
