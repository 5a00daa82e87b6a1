"""What the code in a task's reach does with variables, as far as its bytecode shows.

It goes by names alone, so it errs towards too much.
"""

import collections
import functools
import itertools
import types
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from safeexec._serialize.inspecting import bytecode, walk
from safeexec._system.tables import IdentityTable

Names = frozenset[str]
Path = tuple[str, ...]

INSIDE = "[]"
PARAMETER = "()"
_CONSTRUCTORS = "__init__", "__new__", "__post_init__"
_LONGEST_CHAIN = 4  # of aliases and calls that is followed

# Calling one of these changes a setting of the process or thread.
_SETTERS = frozenset(
    {"chdir", "seterr", "simplefilter", "filterwarnings", "set_config", "set_logical_axis_rules"}
    | {"enable_validation", "enable_x64"}
)
_WRITING_CALLS = frozenset({*bytecode.MODES, "__setattr__", "setattr"})  # No access is listed for these.
_SETTINGS = frozenset({"config", "environ", "FLAGS"})  # So does writing to one of these.
ENVIRONMENT = frozenset({"environ", "getenv"})  # the names by which code reads it


class VariableUse(NamedTuple):
    assigned: Names = frozenset()  # as a variable, an attribute or an entry
    changed: Names = frozenset()  # the variables and parts that are changed in place
    filled: Names = frozenset()  # those of them where the code does not name the entry, as in `x[key] = 1`
    lazy_parts: Names = frozenset()  # attributes, entries and closures' variables that are tested, then set
    # For each name that is set, those that its value is made from or that are set along with it.
    made_from: Mapping[str, Names] = {}
    # For each name that is set in just one guarded branch, which reads no argument: the words in that branch.
    setups: Mapping[str, Names] = {}
    traced: Names = frozenset()  # what JAX may build into a trace
    traced_code: Names = frozenset()  # the qualified names of the functions that read those
    traced_attributes: Names = frozenset()  # the attributes that a jit reads
    traced_parts: Names = frozenset()  # those of them that other code may set
    cached: Names = frozenset()  # what the results in a `functools.cache` may depend on
    # The paths from a variable that the task may write to, other than to fill or to count. It is in place,
    # as by `update`, if the path ends with `INSIDE`.
    writes: frozenset[Path] = frozenset()
    # The variables that one function writes twice, as when it overrides a setting and then restores it.
    restored: Names = frozenset()
    counters: Names = frozenset()  # as in `calls += 1`, if no fill, cache or trace reads them
    is_dynamic: bool = False  # whether it may set variables whose names it computes
    configures: bool = False  # whether it may change a setting, such as one of JAX's
    reads_environment: bool = False
    may_use_jax: bool = True  # itself or through a library
    may_trace: bool = False  # whether it reaches a jit, or code that makes one
    finds_functions: bool = False  # whether only running it shows which functions it gives to JAX
    shows_writes: bool = False  # to any object, if it may trace
    commanded: Names = frozenset()  # the variables of which it calls a method only for its effect
    clears_traces: bool = False
    patches: bool = False  # whether it may use `mock.patch`, which sets anything for a while


NOTHING = VariableUse()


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
            self._by_name[_owner(code) if code.co_name in _CONSTRUCTORS else code.co_name].append(code)
        free = [code for code in everything if not _owner(code) or code.co_name in held or _is_operator(code)]
        #: All but the methods that nothing names.
        self.called = self._from(free)
        self.everything = everything

    @functools.cached_property
    def _callers(self) -> dict[str, list[tuple[types.CodeType, bytecode.Way, dict[int | str, bytecode.Way]]]]:
        found = collections.defaultdict(list)
        for code in self.called:
            for callee, arguments in bytecode.facts(code).flow.calls:
                found[callee[1][-1]].append((code, callee, arguments))
        return found

    @functools.cached_property
    def _unnamed(self) -> list[tuple[Names, Names]]:
        """For each function that may be called with no name, as from a registry: what it reads and sets."""
        words = _union(bytecode.facts(code).words for code in self.everything)
        found = (code for code in self.called if code.co_name not in words)
        found = (code for code in found if code.co_name == "__call__" or not _owner(code))
        return [
            (_inputs(code), _union(bytecode.facts(each).flow.made_from for each in self._from([code])))
            for code in found
        ]

    def _resolved(self, code: types.CodeType, way: bytecode.Way, depth: int = _LONGEST_CHAIN) -> set[Path]:
        """The paths from a variable that `way` may stand for, if it starts at an alias or a parameter."""
        (scope, (root, *rest)), flow = way, bytecode.facts(code).flow
        if root == bytecode.ANY and rest:
            return {tuple(rest)}
        if scope != "local" or root in flow.imported:
            return {way[1]}
        if root == "cls" and _owner(code):
            return {(_owner(code), *rest)}
        found = self._given(code, root) if depth else []
        return {(*path, *rest) for each in found for path in self._resolved(*each, depth - 1)}

    def _given(self, code: types.CodeType, root: str) -> list[tuple[types.CodeType, bytecode.Way]]:
        """What the local variable `root` is an alias of, or what callers pass for it."""
        found = [(code, each) for each in bytecode.facts(code).flow.aliases.get(root, ())]
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for caller, (start, callee), given in (
            self._callers.get(code.co_name, ()) if root in parameters else ()
        ):
            position = parameters.index(root) - bool(_owner(code) and callee[1:])
            argument = (start, callee[:-1]) if position < 0 else given.get(root) or given.get(position)
            found += [(caller, argument)] if argument else []
        return found

    def origins(
        self,
        code: types.CodeType,
        way: bytecode.Way,
        containers: Collection[str],
        depth: int = _LONGEST_CHAIN,
    ) -> set[Path]:
        """As `_resolved`, but also through results and attributes, for a `way` whose end is written.

        For each parameter that it passes, there is a path of `PARAMETER`, the function's qualified name, the
        parameter's name, which is "self" for a method's first, and the rest.

        Args:
            containers: The names of the ends that are changed in place, and not replaced.
        """
        (scope, (root, *rest)), flow = way, bytecode.facts(code).flow
        if scope != "local" or root in flow.imported or root == "cls":
            return self._resolved(code, way)
        found, paths = self._given(code, root), set[Path]()
        for callee in self._named(flow.results.get(root, ())):
            found += ((callee, each) for each in bytecode.facts(callee).flow.returned)
        if code.co_name in _CONSTRUCTORS and root in code.co_varnames[1 : code.co_argcount]:
            position = code.co_varnames.index(root) - 1
            passed = (
                (at, given.get(root) or given.get(position))
                for at, _, given in self._callers.get(_owner(code), ())
            )
            found += ((caller, each) for caller, each in passed if each)
        ways = [(at, (start, (*path, *rest))) for at, (start, path) in found]
        if root in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            is_self = _owner(code) and root == code.co_varnames[0]
            paths.add((PARAMETER, code.co_qualname, "self" if is_self else root, *rest))
            for method in self.called if is_self and rest and (rest[1:] or rest[0] in containers) else ():
                stored = bytecode.facts(method).flow.stored.get(rest[0], ())  # as by `self.state = state`
                ways += ((method, (start, (*path, *rest[1:]))) for start, path in stored)
        return paths.union(*(self.origins(*each, containers, depth - 1) for each in ways if depth))

    def aliased(self, code: types.CodeType, local_names: Iterable[str]) -> Names:
        """The names of the variables and parts that these local variables of `code` may stand for."""
        return frozenset(
            path[-1] for name in local_names for path in self._resolved(code, ("local", (name,)))
        )

    def _written(self) -> tuple[frozenset[Path], Names, Names]:
        """The fields `writes` and `restored`, and the parts that look lazy but are also set with no test."""
        plain: set[Path] = set()
        lazy: set[Path] = set()
        restored: set[str] = set()
        for code in self.called:
            flow, here = bytecode.facts(code).flow, collections.Counter[Path]()
            for access in flow.accesses:
                action, scope, path, *_ = access
                if action == "read" or (action == "assign" and scope == "local" and not path[1:]):
                    continue
                for found in self._resolved(code, (scope, path)):
                    if access in flow.guarded:
                        lazy.add(found)
                    else:
                        here[found if action == "assign" else (*found, INSIDE)] += 1
            plain.update(here)
            saved = {path[0] for ways in flow.aliases.values() for _, path in ways}
            twice = {path[0] for path, count in here.items() if count > 1}
            restored |= twice if code.co_exceptiontable else twice & saved
        settings = (path[-1] for path in lazy if path[1:] and {path, (*path[:-1], INSIDE)} & plain)
        # Adding to what was filled lazily is filling too.
        writes = frozenset(path for path in plain if path[-1] != INSIDE or path[:-1] not in lazy)
        return writes, frozenset(restored), frozenset(settings)

    def _from(self, roots: Iterable[types.CodeType]) -> list[types.CodeType]:
        return list(walk.reachable(roots, lambda code: self._named(bytecode.facts(code).words)))

    def from_methods(self) -> list[types.CodeType]:
        return self._from(filter(_owner, self.called))

    def named(self, words: Iterable[str]) -> list[types.CodeType]:
        """The functions with these names, and those that they name in turn."""
        return self._from(self._named(words))

    def _named(self, words: Iterable[str]) -> list[types.CodeType]:
        return [code for word in words for code in self._by_name.get(word, ())]

    def usage(
        self,
        under_jits: Collection[types.CodeType],
        under_caches: Iterable[types.CodeType],
    ) -> VariableUse:
        facts = [bytecode.facts(code) for code in self.everything]
        writes = list(map(_writes, self.everything))
        names = _union(each.names for each in facts)
        read = _union(_inputs(code) - bytecode.facts(code).flow.counters for code in self.everything)
        written, restored, settings = self._written()
        transformed = self.named(_union(each.flow.transformed for each in facts))
        traced = _union(_inputs(code) - _writes(code).written_names() for code in (*under_jits, *transformed))
        changed, lazy_parts = (
            _union(each.changed for each in writes),
            _union(each.lazy_parts for each in writes) - settings,
        )
        may_last = lazy_parts.union(*(each.written_names() for each in writes))
        made_from: dict[str, set[str]] = {}
        for code, each in zip(self.everything, facts, strict=True):
            for name in each.flow.made_from.keys() & may_last:
                words = each.flow.made_from[name] & each.words
                words.update(*(inputs for inputs, assigned in self._unnamed if name not in assigned))
                passed = (
                    self._resolved(code, ("local", (word,)))
                    for word in each.flow.made_from[name] - each.words
                )
                words |= {word + INSIDE for word in words & _used_whole(code)}
                made_from.setdefault(name, set()).update(words, *(p for ps in passed for p in ps))
            if _owner(code) and code.co_argcount == 1 and written:
                made_from.setdefault(code.co_name, set()).add(code.co_name)  # It may be a `cached_property`.
        is_dynamic = any(each.computes_globals for each in facts) or names & {"setattr", "vars", "__dict__"}
        sources = {name: self._with_callees(words) for name, words in sorted(made_from.items())}
        cached = _union(map(_ingredients, under_caches))
        counted = _union(each.flow.counters for each in facts)
        # A counter is made from itself, which does not count as a use.
        used = read.union(cached, traced, *(words for name, words in sources.items() if name not in counted))
        counters = counted - used
        return VariableUse(
            assigned=_union(each.assigned for each in writes),
            changed=changed,
            filled=_union(each.filled for each in writes),
            lazy_parts=lazy_parts,
            made_from=sources,
            setups=self._setups(may_last) if written and not is_dynamic else {},
            traced=traced,
            traced_code=frozenset(
                part.co_qualname for code in (*under_jits, *transformed) for part in bytecode.nested(code)
            ),
            traced_attributes=(attributes := _union(map(_attributes, (*under_jits, *transformed)))),
            traced_parts=self._traced_parts([*under_jits, *transformed], attributes),
            cached=cached,
            writes=frozenset(path for path in written if path[0] not in counters),
            restored=restored - counters,
            counters=counters,
            is_dynamic=bool(is_dynamic),
            configures=bool(names & _SETTERS or changed & _SETTINGS),
            reads_environment=bool(names & ENVIRONMENT),
            commanded=frozenset(
                name
                for code in self.called
                for way in bytecode.facts(code).flow.commanded
                for path in self._resolved(code, way)
                for name in path[:2]
            ),
            clears_traces="clear_caches" in names,
            patches="patch" in names,
        )

    @functools.cached_property
    def shows_writes(self) -> bool:
        facts = list(map(bytecode.facts, self.called))
        if any(each.flow.augmented or each.flow.indirect or each.names & _WRITING_CALLS for each in facts):
            return True
        accesses = (each for fact in facts for each in fact.flow.accesses)
        return any(e.action in ("fill", "change") or (e.action == "assign" and e.path[1:]) for e in accesses)

    def _traced_parts(self, traced: list[types.CodeType], read: Names) -> Names:
        written = set[str]()
        for code in self.called if read else ():
            if code.co_name not in _CONSTRUCTORS and code not in traced:
                facts = bytecode.facts(code)
                writes = (
                    e for e in facts.flow.accesses if e.action != "read" and e not in facts.flow.guarded
                )
                written.update(*(each.path[1:] for each in writes), read if "setattr" in facts.names else ())
        return read & written

    def _setups(self, names: Names) -> dict[str, Names]:
        """`VariableUse.setups`, for these names."""
        writes = collections.defaultdict(list)
        for code in self.called:
            for each in bytecode.facts(code).flow.accesses if code.co_name not in _CONSTRUCTORS else ():
                if each.action != "read" and (each.scope != "local" or each.path[1:]):
                    for name in names.intersection(each.path):
                        writes[name].append((code, each))
        found: dict[str, Names] = {}
        for name, ((code, first), *others) in sorted(writes.items()):
            facts = bytecode.facts(code)
            lines = {first.line, *(each.line if other is code else 0 for other, each in others)}
            for guard in facts.guards:
                # The key, as in `if name not in MODELS`, and the `self` whose attribute it sets.
                harmless = {
                    *(guard.tested if first.action == "fill" else ()),
                    first.path[0],
                    *facts.flow.imported,
                }
                if guard.tested & names and lines <= guard.lines and guard.takes <= harmless:
                    found.setdefault(name, guard.words | guard.tested)  # The outermost comes first.
        return found

    def _with_callees(self, words: set[str]) -> Names:
        callees = self.named(words)
        return frozenset(words).union(*map(_ingredients, callees))


class _Writes:
    """Those of one function. The first four are as in `VariableUse`."""

    def __init__(self, code: types.CodeType) -> None:
        flow = bytecode.facts(code).flow
        self.assigned: set[str] = set()
        self.changed: set[str] = set()
        self.filled: set[str] = set()
        self.lazy_parts: set[str] = set()
        # The first and the last name of each way that starts at a variable, and not at `self` or the like.
        self.visible: set[tuple[str, str]] = set()
        for access in flow.accesses:
            action, scope, path, *_ = access
            if action == "read":
                continue
            if access in flow.guarded and (path[1:] or scope != "global") and path[0] != bytecode.ANY:
                self.lazy_parts.add(path[-1])
            if scope == "local" and not path[1:]:
                continue
            (self.assigned if action == "assign" else self.filled).add(path[-1])
            self.changed.update(path[scope == "local" : len(path) - (action == "assign")])
            if action != "change" and (scope != "local" or path[0] == "cls" or path[0] in flow.imported):
                self.visible.add((path[0], path[-1]))

    def written_names(self) -> set[str]:
        """The names that it writes. A jit that counts its traces in one does not depend on it."""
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


def _used_whole(code: types.CodeType) -> Names:
    """The variables that it hands on, so that any entry of theirs may be read."""
    flow = bytecode.facts(code).flow
    ways = (*flow.passed, *flow.unpacked, *itertools.chain.from_iterable(flow.stored.values()))
    return frozenset(path[0] for scope, path in ways if scope != "local" and not path[1:])


def _ingredients(code: types.CodeType) -> Names:
    """Its inputs. A variable that it uses whole is there once more, followed by `INSIDE`."""
    return _inputs(code).union(name + INSIDE for name in _used_whole(code))


def _attributes(code: types.CodeType) -> Names:
    facts = bytecode.facts(code)
    return _union(facts.names.intersection(each.path[1:]) for each in facts.flow.accesses)


def _owner(code: types.CodeType) -> str:
    """The class that `code` is a method of, or nothing."""
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return "" if owner.endswith(">") else owner


def _is_operator(code: types.CodeType) -> bool:
    return code.co_name.startswith("__") and code.co_name not in _CONSTRUCTORS
