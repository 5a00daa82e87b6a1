"""What the code in a task's reach does with variables, as far as its bytecode shows.

It goes by names alone, so it errs towards too much.
"""

import collections
import types
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from safeexec._serialize.inspecting import bytecode, walk
from safeexec._system.tables import IdentityTable

Names = frozenset[str]

# Calling one of the first, or writing to one of the second, changes a setting of the process or thread.
_SETTERS = frozenset(
    {"chdir", "seterr", "simplefilter", "filterwarnings", "set_config", "set_logical_axis_rules"}
    | {"enable_validation", "enable_x64"}
)
_SETTINGS = frozenset({"config", "environ", "FLAGS"})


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
    configures: bool = False  # whether it may change a setting, such as one of JAX's
    reads_environment: bool = False
    writes_in_place: bool = False  # anywhere, even through a local variable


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

    def usage(
        self,
        under_jits: Iterable[types.CodeType],
        under_caches: Iterable[types.CodeType],
        module_globals: Collection[str],
    ) -> Usage:
        facts = [bytecode.facts(code) for code in self.everything]
        writes, called = list(map(_writes, self.everything)), list(map(_writes, self.called))
        names = _union(each.names for each in facts)
        lazy = _union(each.flow.set_once for each in facts)
        transformed = self.named(_union(each.flow.transformed for each in facts))
        traced = _union(_inputs(code) - _writes(code).own_business() for code in (*under_jits, *transformed))
        changed, lazy_parts = (
            _union(each.changed for each in writes),
            _union(each.lazy_parts for each in writes),
        )
        may_last = lazy_parts.union(*(each.own_business() for each in writes))
        made_from: dict[str, set[str]] = {}
        for each in facts:
            for name in each.flow.made_from.keys() & may_last:
                made_from.setdefault(name, set()).update(each.flow.made_from[name] & each.words)
        is_dynamic = any(each.computes_globals for each in facts) or names & {"setattr", "vars", "__dict__"}
        return Usage(
            assigned=_union(each.assigned for each in writes),
            changed=changed,
            filled=_union(each.filled for each in writes),
            lazy_parts=lazy_parts,
            made_from={name: self._with_callees(words) for name, words in sorted(made_from.items())},
            traced=traced,
            cached=_union(map(_inputs, under_caches)),
            contested=frozenset(
                name
                for each in called
                for root, name in each.visible
                if name in traced and name not in lazy
                if root in traced or root == "cls" or name in module_globals
            ),
            changed_for_jits=(_union(each.filled for each in called) - lazy) & traced,
            is_dynamic=bool(is_dynamic),
            configures=bool(names & _SETTERS or changed & _SETTINGS),
            writes_in_place=any(bytecode.facts(code).writes_in_place for code in self.called),
            reads_environment=bool(names & {"environ", "getenv"}),
        )

    def _with_callees(self, words: set[str]) -> Names:
        callees = self.named(words)
        return frozenset(words).union(*map(_inputs, callees), *(_writes(each).set_anew for each in callees))


class _Writes:
    """Those of one function. The first four are as in `Usage`."""

    def __init__(self, code: types.CodeType) -> None:
        flow = bytecode.facts(code).flow
        self.assigned: set[str] = set()
        self.changed: set[str] = set()
        self.filled: set[str] = set()
        self.lazy_parts: set[str] = set()
        # The first and the last name of each way that starts at a variable, and not at `self` or the like.
        self.visible: set[tuple[str, str]] = set()
        for action, scope, path, _ in flow.accesses:
            if action == "read":
                continue
            if path[-1] in flow.set_once and (path[1:] or scope != "global"):
                self.lazy_parts.add(path[-1])
            if scope == "local" and not path[1:]:
                continue
            (self.assigned if action == "assign" else self.filled).add(path[-1])
            self.changed.update(path[scope == "local" : len(path) - (action == "assign")])
            if action != "change" and (scope != "local" or path[0] == "cls" or path[0] in flow.imported):
                self.visible.add((path[0], path[-1]))
        self.set_anew = self.assigned - {path[-1] for _, path in flow.advanced}

    def own_business(self) -> set[str]:
        """What it writes itself. If it reads that too, as a counter of traces does, that is no conflict."""
        return self.changed.union(name for _, name in self.visible)


_known: IdentityTable[_Writes] = IdentityTable(1 << 16)


def _writes(code: types.CodeType) -> _Writes:
    found = _known.get(code)
    if found is None:
        found = _Writes(code)
        _known.put(code, found)
    return found


def _union(sets: Iterable[Iterable[str]]) -> Names:
    return frozenset().union(*sets)


def _inputs(code: types.CodeType) -> Names:
    facts = bytecode.facts(code)
    return facts.words & facts.flow.inputs


def _owner(code: types.CodeType) -> str:
    """The class that `code` is a method of, or nothing."""
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return "" if owner.endswith(">") else owner


def _is_operator(code: types.CodeType) -> bool:
    return code.co_name.startswith("__") and code.co_name not in ("__init__", "__new__", "__post_init__")
