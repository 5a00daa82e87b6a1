"""`register_state`: any other state that is read at `submit` and put in force around the task."""

import contextlib
import dataclasses
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from safeexec._errors import InputTypeError, SafeExecWarning, SendError
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state import imports, pickled_values
from safeexec._state.pickled_values import Value
from safeexec._system.tables import LRU

T = TypeVar("T")
Apply = Callable[[Any], contextlib.AbstractContextManager[Any]]

#: What `apply` may give if there is nothing to undo.
DONE = contextlib.nullcontext()
#: What a library's `capture` may give if there is nothing to apply.
NOTHING: Any = object()


class Checked(tuple[Any, ...]):
    """A captured value that need not be watched, since `capture` gives a new one after any change."""

    __slots__ = ()


@dataclasses.dataclass(eq=False)
class _Hook:
    capture: Callable[[], Any]
    apply: Apply
    library: str | None
    on_threads: bool
    is_imported: bool = False
    latest: Value | None = None  # of `apply` and what was captured

    def pickled(self, captured: Any) -> Value:
        latest = self.latest
        if latest is not None and latest.obj[1] is captured and type(captured) is Checked:
            return latest
        if latest is None or not _is_same(latest.obj[1], captured, self.library) or not latest.watch.holds():
            self.latest = Value((self.apply, captured))
            if latest is not None and latest.key == self.latest.key and latest.key and not latest.is_linked:
                latest.obj, latest.watch, self.latest = self.latest.obj, self.latest.watch, latest
        assert self.latest is not None
        return self.latest


def _is_same(before: Any, now: Any, library: str | None) -> bool:
    """Only a library's settings are known to be data that `==` compares."""
    with contextlib.suppress(Exception):
        return before is now or (library is not None and bool(before == now))
    return False


_hooks: list[_Hook] = []


def register_state(
    capture: Callable[[], T],
    apply: Callable[[T], contextlib.AbstractContextManager[Any]],
    *,
    library: str | None = None,
    on_threads: bool = True,
) -> None:
    """Have more of the driver's state go with each task.

    Args:
        capture: Called at each `submit`. What it returns is sent with the task.
        apply: Takes that value on the worker, and gives a context manager in which the task runs.
        library: The module that the state belongs to. Then `capture` is called only if the driver has
            imported it, and `apply` only once the worker has. Its values must compare with `==`.
        on_threads: Whether `apply` is used on a thread pool too. Say no for state that all threads share.
    """
    if not (callable(capture) and callable(apply)):
        raise InputTypeError(f"register_state() takes two functions, not {capture!r} and {apply!r}.")
    if not isinstance(library, str | None):
        raise InputTypeError(f"library must be the name of a module, not {library!r}.")
    if not any((hook.capture, hook.apply) == (capture, apply) for hook in _hooks):
        _hooks.append(_Hook(capture, apply, library, on_threads))


# On the driver

Captured = list[tuple[_Hook, Any]]


class Pickled(NamedTuple):
    blob: Blob | None  # holds `Entries`
    values: tuple[Value, ...]  # those that lead to the user's code, or hold live objects


def capture() -> Captured:
    found, loaded = [], sys.modules
    for hook in _hooks:
        if hook.library is None:
            found.append((hook, hook.capture()))
        elif hook.library in loaded and (hook.is_imported or imports.has_finished(hook.library)):
            hook.is_imported = True
            try:
                value = hook.capture()
            except (AttributeError, ImportError, KeyError):  # A release may lack what is read.
                continue
            if value is not NOTHING:
                found.append((hook, value))
    return found


def are_comparable(captured: Captured) -> bool:
    """Whether a later capture that is equal would also pickle alike."""
    return all(hook.library is not None and _is_fixed(value, dict) for hook, value in captured)


def are_equal(these: Captured, those: Captured) -> bool:
    try:
        return these == those
    except Exception:  # A setting holds an array, whose `==` gives no single truth value.
        return False


_pickled: LRU[tuple[Value, ...], Pickled] = LRU(64)
_NONE = Pickled(None, ())


def pickled(captured: Captured) -> Pickled:
    if not captured:
        return _NONE
    found = tuple([hook.pickled(value) for hook, value in captured])
    result = _pickled.get(found)
    if result is None:
        entries = []
        for (hook, _), value in zip(captured, found, strict=True):
            if value.data is not None:
                entries.append((hook.library, value.data))
            elif hook.library is None:
                name = getattr(hook.capture, "__qualname__", hook.capture)
                raise SendError(
                    f"Cannot send the state that {name} captured, or its apply function: {value.error}."
                )
            else:
                warn_of_unsendable(f"The settings of {hook.library}", value)
        data = pickle.dumps(entries, 5)
        result = Pickled(Blob(blobs.digest(data), data), tuple(v for v in found if v.is_linked or v.live))
        _pickled.put(found, result)
    return result


def warn_of_unsendable(what: str, value: Value) -> None:
    warnings.warn(
        f"{what} cannot be sent ({value.error}), so tasks do not see it. Set it in the pool's initializer.",
        SafeExecWarning,
        stacklevel=2,
    )


def apply_on_this_thread(captured: Captured, stack: contextlib.ExitStack) -> None:
    for hook, value in captured:
        if hook.on_threads and (hook.library is None or not _is_same(hook.capture(), value, hook.library)):
            stack.enter_context(hook.apply(value))


# On a worker

#: Each hook's library, and the pickle of its `apply` and value.
Entries = Sequence[tuple[str | None, bytes]]
#: Gives the stack of what is undone after the task.
Undoing = Callable[[], contextlib.ExitStack]


class _Task(threading.local):
    # Those of its hooks whose libraries are not imported yet, and where to enter them.
    hooks: tuple[tuple[str, bytes, Undoing], ...] = ()
    is_alone = False
    left_set: tuple[bytes, ...] = ()  # those of its hooks that have nothing to undo


_task = _Task()


def is_alone() -> bool:
    """Whether this thread's task has a worker's process to itself."""
    return _task.is_alone


class WorkerHooks:
    def __init__(self) -> None:
        self._loaded: dict[bytes, tuple[Apply, Any]] = {}
        self._awaited: set[str] = set()

    def forget(self) -> None:
        """What was loaded may name functions that have since been replaced."""
        self._loaded.clear()

    def apply(self, entries: Entries, stack: Undoing, *, is_alone: bool) -> None:
        waiting, _task.is_alone, _task.left_set = [], is_alone, ()
        for library, data in entries:
            if library is None:
                apply, value = pickled_values.load(data)  # afresh, since the task may change the value
                stack().enter_context(apply(value))
            elif library in sys.modules:
                self._enter(library, data, stack)
            else:
                waiting.append((library, data, stack))
                if library not in self._awaited:
                    self._awaited.add(library)
                    imports.when_imported(library, lambda name=library: self._on_import(name))  # type: ignore[misc]
        if waiting:
            _task.hooks = tuple(waiting)
            stack().callback(setattr, _task, "hooks", ())

    def _on_import(self, library: str) -> None:
        for each in _task.hooks:
            if each[0] == library:
                self._enter(*each)

    def apply_again(self) -> None:
        """Between two calls of a `map`, for the settings that the first may have written over."""
        for data in _task.left_set:
            self._call(data)

    def _enter(self, library: str, data: bytes, stack: Undoing) -> None:
        if (block := self._call(data)) is DONE:
            _task.left_set += (data,)
        else:
            stack().enter_context(block)

    def _call(self, data: bytes) -> contextlib.AbstractContextManager[Any]:
        """A value that a task could change is loaded afresh each time."""
        loaded = self._loaded.get(data)
        if loaded is None:
            if len(self._loaded) > 64:
                self.forget()
            _, value = loaded = pickled_values.load(data)
            if _is_fixed(tuple(value.values()) if type(value) is dict else value):
                self._loaded[data] = loaded
        apply, value = loaded
        return apply(value.copy() if type(value) is dict else value)


def _is_fixed(value: Any, *also: type) -> bool:
    """Whether it is atoms in tuples, or in the containers `also`."""
    if type(value) in (tuple, *also):
        return all(_is_fixed(each, *also) for each in (value.values() if type(value) is dict else value))
    return type(value) in (Checked, type(None), bool, int, float, str, bytes)
