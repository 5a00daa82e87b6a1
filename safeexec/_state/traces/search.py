"""Finding which objects the trace of a function may read.

Paths in its bytecode are followed exactly. An object that goes where no path shows counts as read whole, or
if it is of the user's class, by every name in the code that may run.
"""

import collections
import types
from collections.abc import Collection, Iterable
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.identity import is_pytree
from safeexec._state.traces import paths
from safeexec._state.traces.object_uses import Found, Uses, is_users_function
from safeexec._state.variables import places

_CALLBACKS = "callback", "io_callback"
# Of the methods that Python calls by itself, these do not run in a trace, or read every attribute to no end.
_NOT_TRACED = frozenset(
    f"__{name}__"
    for name in ("repr", "eq", "hash", "getstate", "setstate", "reduce", "reduce_ex", "del", "init_subclass")
)
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


class Search:
    def __init__(self, function: Any, attributes: Collection[str]) -> None:
        self.uses = uses = Uses(enters_jits=True)
        self.whole: dict[int, Any] = {}  # containers and arrays
        self.handed_on: dict[int, Any] = {}  # the objects of which any of `uses.names` may be read
        self._seen: set[int] = set()
        uses.names.update(attributes)
        uses.ends[id(function)] = function
        uses.call(Found(function), {})
        # What is read by name may lead to more code, and so to more names.
        count = -1
        while count != (count := len(uses.ends) + len(uses.names) + len(uses.opaque)):
            self._seen -= uses.opaque.keys()
            self._add_whole(uses.ends.values())
            for obj in list(self.handed_on.values()):
                uses.look_up_by_name(obj)
                self._call_methods(type(obj), [Found(obj)], skipped=_CONSTRUCTORS)
            for cls in [each for each in uses.ends.values() if isinstance(each, type)]:
                # The trace makes an instance, unless the class is the root, whose methods are all named.
                self._call_methods(cls, [], skipped=_unnamed(cls, uses.names) if cls is function else ())
        #: By the id of each object that the trace itself writes to, the names, with None for any.
        self.written: dict[int, set[str | None]] = collections.defaultdict(set)
        for holder, name, _ in uses.writes:
            if not aliases.is_array(holder):  # `total = WEIGHTS; total += x` only looks like a write.
                self.written[id(holder)].add(name)
        self.calls_back = not uses.names.isdisjoint(_CALLBACKS)

    def _call_methods(self, cls: type, instance: list[Found], skipped: Collection[str] = ()) -> None:
        """Those that the code names, and those that an operator or flax may call."""
        uses = self.uses
        for base in (each for each in cls.__mro__ if not names.is_library(each.__module__)):
            for name, member in list(vars(base).items()):
                is_implicit = name == "setup" or (name.startswith("__") and name not in _NOT_TRACED)
                if name not in skipped and (is_implicit or (name in uses.names and not instance)):
                    if name in uses.names:
                        uses.note_entry(base, name)
                    inner = getattr(member, "fget", None) if isinstance(member, property) else member
                    inner = inner.__func__ if isinstance(inner, classmethod | staticmethod) else inner
                    if not is_implicit or isinstance(inner, types.FunctionType):
                        uses.call(Found(inner), {0: instance})
                        uses.ends.update({} if is_implicit else {id(inner): inner})

    def _add_whole(self, roots: Iterable[Any]) -> None:
        # The flag says that it lies in what a library keeps to itself, and may fill when it is only read.
        pending = collections.deque((each, False) for each in roots)
        # As for a progress bar that a callback moves on.
        written = (each.holder for each in self.uses.writes if each.name is None)
        moving = {id(each) for each in written if not (places.is_record(each) or _has_items(each))}
        while pending:
            obj, is_private = pending.popleft()
            if id(obj) in self._seen or id(obj) in moving or paths.is_fixed(obj):
                continue
            self._seen.add(id(obj))
            self.uses.call(Found(obj), {})
            if paths.is_code(obj):
                if isinstance(obj, type):
                    self.uses.ends[id(obj)] = obj
                elif type(obj) is types.FunctionType and not is_users_function(obj):
                    pending += ((part, True) for step, part in paths.parts(obj) if step[0] == "cell")
                continue
            if paths.is_users_object(obj):
                self.handed_on[id(obj)] = obj
                if not (id(obj) in self.uses.opaque or is_pytree(obj) or _has_librarys_base(obj)):
                    continue
            is_table = _has_items(obj) and not (is_private and isinstance(obj, dict))
            if is_table and not isinstance(obj, tuple):
                self.whole[id(obj)] = obj
            if not is_table or type(obj).__dictoffset__:
                for step in paths.steps(obj):
                    if not (_is_private(obj, step, is_private) and places.is_empty(paths.read(obj, step))):
                        self.uses.note_entry(obj, step)
            for step, part in paths.parts(obj):
                if not ((is_inside := _is_private(obj, step, is_private)) and places.is_empty(part)):
                    pending.append((part, is_inside))


def _unnamed(cls: type, words: Collection[str]) -> list[str]:
    return [name for base in cls.__mro__ for name in vars(base) if name not in words]


def _has_items(obj: Any) -> bool:
    return aliases.is_array(obj) or isinstance(obj, (*places.CONTAINERS, tuple))


def _has_librarys_base(obj: Any) -> bool:
    """Then code that cannot be followed may read any of it."""
    return any(
        names.is_library(base.__module__) and "__getitem__" in vars(base) for base in type(obj).__mro__
    )


def _is_private(holder: Any, step: Any, is_inside: bool) -> bool:
    is_attribute = isinstance(step, str) or step[0] == "slot"
    return is_inside or (
        is_attribute and places.name_of(step).startswith("_") and not places.is_record(holder)
    )
