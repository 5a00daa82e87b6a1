"""What the code in a task's reach does with variables, as far as its bytecode shows.

It goes by names alone, so it errs towards too much.
"""

import collections
import types
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from safeexec._serialize.inspecting import bytecode, walk

Names = frozenset[str]

# Calls that change a setting of the whole process or thread.
_CONFIGURING = frozenset(
    {"config", "environ", "putenv", "chdir", "seterr", "simplefilter", "filterwarnings", "set_config"}
    | {"enable_validation", "enable_x64", "set_logical_axis_rules", "FLAGS"}
)


class Usage(NamedTuple):
    assigned: Names = frozenset()  # as a variable, an attribute or an entry
    changed: Names = frozenset()  # the variables and parts that are changed in place
    filled: Names = frozenset()  # those of them where the code does not name the entry, as in `x[key] = 1`
    lazy_parts: Names = frozenset()  # attributes, entries and closures' variables that are tested, then set
    # For each name that is set, those that its value is made from or that are set along with it.
    made_from: Mapping[str, Names] = {}
    traced: Names = frozenset()  # what JAX may build into a trace
    cached: Names = frozenset()  # what the results in a `functools.cache` may depend on
    contested: Names = frozenset()  # set by the task, and read by a jit that may have been traced before
    changed_for_jits: Names = (
        frozenset()
    )  # the same if they are containers, since it calls `update` or the like
    is_dynamic: bool = False  # whether it may set variables whose names it computes
    configures: bool = False


NOTHING = Usage()


class Code:
    """The code in a task's reach.

    Args:
        held: The methods that the task holds, and so may call without naming them.
    """

    def __init__(self, everything: Iterable[types.CodeType], held: Collection[str]) -> None:
        everything = list(everything)
        self._by_name: dict[str, list[types.CodeType]] = collections.defaultdict(list)
        for code in everything:
            # A constructor runs where its class is named.
            is_constructor = code.co_name in ("__init__", "__new__", "__post_init__")
            self._by_name[_owner(code) if is_constructor else code.co_name].append(code)
        free = [code for code in everything if not _owner(code) or code.co_name in held or _is_operator(code)]
        #: All but the methods that nothing names.
        self.called = self._from(free)
        self.everything = everything

    def _from(self, roots: Iterable[types.CodeType]) -> list[types.CodeType]:
        return list(walk.reachable(roots, lambda code: self._named(bytecode.facts(code).words)))

    def named(self, words: Iterable[str]) -> list[types.CodeType]:
        """The functions with these names, and those that they name in turn."""
        return self._from(self._named(words))

    def _named(self, words: Iterable[str]) -> list[types.CodeType]:
        return [code for word in words for code in self._by_name.get(word, ())]

    def usage(self, under_jits: Iterable[types.CodeType], under_caches: Iterable[types.CodeType]) -> Usage:
        writes = {id(code): _Writes(code) for code in self.everything}
        facts = [bytecode.facts(code) for code in self.everything]
        is_dynamic = any(
            each.computes_globals or {"setattr", "vars", "__dict__"} & each.names for each in facts
        )
        configures = any(not _CONFIGURING.isdisjoint(each.names) for each in facts)
        transformed = self.named(word for each in facts for word in each.flow.transformed)
        traced = {
            word
            for code in (*under_jits, *transformed)
            for word in _inputs(code) - (writes.get(id(code)) or _Writes(code)).visible_or_changed()
        }
        made_from: dict[str, set[str]] = {}
        for each in facts:
            for name, words in each.flow.made_from.items():
                made_from.setdefault(name, set()).update(words & each.words)
        is_lazy = {name for each in facts for name in each.flow.set_once}
        visible = {name for code in self.called for name in writes[id(code)].visible}
        return Usage(
            frozenset().union(*(each.assigned for each in writes.values())),
            frozenset().union(*(each.changed for each in writes.values())),
            frozenset().union(*(each.filled for each in writes.values())),
            frozenset().union(*(each.lazy_parts for each in writes.values())),
            {name: self._with_callees(words) for name, words in sorted(made_from.items())},
            frozenset(traced),
            frozenset().union(*map(_inputs, under_caches)),
            frozenset((visible - is_lazy) & traced),
            frozenset({name for code in self.called for name in writes[id(code)].filled} - is_lazy) & traced,
            is_dynamic,
            configures,
        )

    def _with_callees(self, words: set[str]) -> Names:
        callees = self.named(words)
        return frozenset(words).union(*map(_inputs, callees), *(_Writes(each).set_anew for each in callees))


class _Writes:
    def __init__(self, code: types.CodeType) -> None:
        flow = bytecode.facts(code).flow
        self.assigned: set[str] = set()
        self.changed: set[str] = set()
        self.filled: set[str] = set()
        self.lazy_parts: set[str] = set()
        self.visible: set[str] = set()  # those written by a way that starts at a variable, and not at `self`
        for action, scope, path, _ in flow.accesses:
            is_local = scope == "local" and path[0] != "cls" and path[0] not in flow.imported
            if action == "read":
                continue
            if path[-1] in flow.set_once and (path[1:] or scope != "global"):
                self.lazy_parts.add(path[-1])
            if action == "assign" and (path[1:] or scope != "local"):
                self.assigned.add(path[-1])
            if action != "assign" and (path[1:] or scope != "local"):
                self.filled.add(path[-1])
            self.changed.update(path[scope == "local" : len(path) - (action == "assign")])
            if action != "change" and not is_local and (path[1:] or scope != "local"):
                self.visible.add(path[-1])
        self.set_anew = self.assigned - {path[-1] for _, path in flow.advanced}

    def visible_or_changed(self) -> set[str]:
        return self.visible | self.changed


def _inputs(code: types.CodeType) -> Names:
    facts = bytecode.facts(code)
    return facts.words & facts.flow.inputs


def _owner(code: types.CodeType) -> str:
    """The class that `code` is a method of, or nothing."""
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return "" if owner.endswith(">") else owner


def _is_operator(code: types.CodeType) -> bool:
    return code.co_name.startswith("__") and code.co_name not in ("__init__", "__new__", "__post_init__")
