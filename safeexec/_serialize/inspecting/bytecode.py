"""The one reader of bytecode: which names a piece of code reads, writes and imports."""

import bisect
import dis
import functools
import importlib.util
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from safeexec._serialize.inspecting import walk

_CHANGING_METHODS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
)
# If its result is thrown away, a call of one of these has changed its object or its first argument.
_IN_PLACE_METHODS = frozenset({"fill", "sort", "reverse", "partition", "resize", "copy_", "load_state_dict"})
_IN_PLACE_FUNCTIONS = frozenset(
    {"copyto", "putmask", "put_along_axis", "fill_diagonal", "at", "shuffle", "setitem"}
    | {"heappush", "heapify", "insort", "np.put", "np.place", "numpy.put", "numpy.place", "nnx.update"}
)
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "setattr", "delattr", "attrgetter", "vars", "dir", "__dict__", "getmembers", "eval", "exec"}
)
# JAX keeps the trace of a function that is given to one of these.
TRANSFORMS = frozenset(
    {"jit", "filter_jit", "pmap", "scan", "while_loop", "fori_loop", "cond", "switch", "checkpoint", "remat"}
)
#: These methods of a module of nnx change it.
MODES = "train", "eval", "set_attributes"
_ITERATORS = ("enumerate",), ("reversed",), ("zip",)
_NEARBY = 12  # instructions, about one line of code

Scope = Literal["global", "closure", "local"]
Way = tuple[Scope, tuple[str, ...]]

#: The name of a global that the code computes, as in `globals()[name]`.
ANY = "*"


class Inexact(Way):
    """A way that may lead only to the container of a value, as for `ENVS[i]`, or to one of its choices."""


class Access(NamedTuple):
    """One use of a variable. For `CONFIG.model["size"] = 3` the path is `CONFIG`, `model`, `size`."""

    # "fill" is `x[key] = value` with a computed key, and "change" a call such as `x.append(value)`.
    action: Literal["read", "assign", "fill", "change"]
    scope: Scope
    path: tuple[str, ...]
    index: int  # type: ignore[assignment]  # of the instruction
    line: int


class Placed(NamedTuple):
    """Where a call's result, or a part of it, is put. For `S._replace(key=new)` that is `_replace`, `key`."""

    #: The function that is given it, or the container that it is stored in. Otherwise `dict` for `{...}`, the
    #: length for `(...)`, "" for a variable or an attribute, and `ANY` for a comprehension or a lambda.
    into: str | int
    label: str | int | None  # its keyword, key, name or position. None if that is computed.


#: In place of the index of an instruction, for code that is nested and so may run at any point.
ANYWHERE = -1


class Site(NamedTuple):
    """One call, with those of its arguments that are paths and those that are strings."""

    at: int  # the index of its instruction
    callee: Way
    given: dict[int | str, Way]
    texts: dict[int | str, str]


class Store(NamedTuple):
    """A path or a call's result that is put in a local variable, or that is written to."""

    at: int
    value: Site | Way | None
    sure_until: int = ANYWHERE  # the instruction up to which no earlier value of the variable can be left


class Guard(NamedTuple):
    """A test and the branches that depend on it, such as `if MODEL is None: MODEL = load()`.

    An early return guards all that follows. `except NameError:` and `setdefault` count as tests too.
    """

    tested: frozenset[str]  # the variables, attributes and strings in the test
    lines: frozenset[int]
    words: frozenset[str]  # those in these lines, as in `Facts.words`
    takes: frozenset[str]  # the local variables that it reads, and that may get their value elsewhere
    # If it is part of an expression, as in `RNGS.setdefault(...).normal()`: the offsets of the later calls.
    later_calls: frozenset[int]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code` and all the code defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    steps = (step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL"))
    # Python 3.11 does not look up the keywords of a call.
    return [s._replace(argval=code.co_consts[s.arg or 0]) if s.opname == "KW_NAMES" else s for s in steps]


class Facts:
    """What a function's code, with the code nested in it, may do."""

    def __init__(self, code: types.CodeType) -> None:
        self._code = weakref.ref(code)
        parts = list(nested(code))
        steps = [step for part in parts for step in _instructions(part)]
        on_globals = [step for step in steps if _scope(step) == "global"]
        on_cells = [step for step in steps if _scope(step) == "closure" and step.argval in code.co_freevars]
        self.globals = tuple(dict.fromkeys(step.argval for step in on_globals))
        #: Of globals, attributes and imports.
        self.names = frozenset(name for part in parts for name in part.co_names)
        #: Those, the variables of its closure, and the strings that could be a name.
        self.words = self.names | {*code.co_freevars, *(word for step in steps for word in _words(step))}
        #: The level, the module and the names of each import statement.
        self.imports = tuple(
            (steps[index - 2].argval, step.argval, tuple(steps[index - 1].argval or ()))
            for index, step in enumerate(steps)
            if step.opname == "IMPORT_NAME"
        )
        self.computes_attributes = not self.names.isdisjoint(_BY_COMPUTED_NAME)
        self.computes_globals = not {"globals", "eval", "exec"}.isdisjoint(self.globals)
        self.computes_imports = bool(
            {"import_module", "__import__"} & self.names or {"sys", "modules"} <= self.names
        )
        self.traces = not self.names.isdisjoint(TRANSFORMS)
        self.matches_classes = any(step.opname == "MATCH_CLASS" for step in steps)
        self.slices = any(each.opname.endswith("_SLICE") or type(each.argval) is slice for each in steps)
        #: Whether it may assign to a global, or to a variable of an enclosing function.
        self.rebinds = not {"globals", "exec"}.isdisjoint(self.globals) or any(
            step.opname.startswith(("STORE_", "DELETE_")) for step in (*on_globals, *on_cells)
        )

    def modules(self, package: str | None) -> Iterator[str]:
        """Every name that its imports may load as a module."""
        for level, module, members in self.imports:
            try:
                parts = importlib.util.resolve_name("." * level + module, package).split(".")
            except ImportError:
                continue
            yield from (".".join(parts[: end + 1]) for end in range(len(parts)))
            yield from (".".join([*parts, member]) for member in members if member != "*")

    @functools.cached_property
    def flow(self) -> "Flow":
        code = self._code()
        assert code is not None
        return Flow(code)

    @functools.cached_property
    def guards(self) -> list[Guard]:
        """Those of the code itself, and not of the code nested in it."""
        code = self._code()
        assert code is not None
        return list(_guards(code))


class Flow:
    """How the code uses its variables. Slower to find than the other facts, and needed less often."""

    def __init__(self, code: types.CodeType) -> None:
        self.accesses: list[Access] = []
        #: What each import statement binds, as in `{"npr": "numpy.random"}`.
        self.imported: dict[str, str] = {}
        #: The words that its results may depend on. A counter, as in `calls += 1`, is not among them.
        self.inputs: set[str] = set()
        #: The variables and attributes that it counts up.
        self.counters: set[str] = set()
        #: The assignments such as `x += 1`, which change an array or a list in place. Each comes with
        #: the key of an entry, as in `x["calls"] += 1`.
        self.augmented: dict[Access, str | None] = {}
        #: The writes that follow a test of the same path, as in `if model is None: model = load()`.
        self.guarded: set[Access] = set()
        #: What each local variable is another name for, as in `options = CONFIG.model`.
        self.aliases: dict[str, set[Way]] = {}
        #: For each local variable, the names of the functions whose result it gets.
        self.results: dict[str, set[str]] = {}
        #: By the name of a function, where its results are put. The functions whose results it returns.
        self.placed: dict[str, set[Placed]] = {}
        self.returned_results: set[str] = set()
        #: The paths that it returns, and those that it stores in each attribute.
        self.returned: set[Way] = set()
        self.stored: dict[str, set[Way]] = {}
        #: The writes that no access shows, as in `table.get(key)["size"] = 3`, with the names that they set.
        self.indirect: list[tuple[Store, str | None]] = []
        #: For each path that is indexed, the fewest indices, which is 2 for `J[i, j]`.
        self.indices: dict[Way, int] = {}
        #: As `calls`, `aliases` and `results`, but with their places in the code.
        self.sites: list[Site] = []
        self.stores: dict[str, list[Store]] = {}
        #: For each path that is an argument of a call, the index of the first such call.
        self.passed: dict[Way, int] = {}
        #: The paths that are unpacked, as in `**CONFIG`, and those with a method called for its effect.
        self.unpacked: set[Way] = set()
        self.commanded: set[Way] = set()
        #: As `calls`, and each look-up by key, as in `ENVS[seed]`, with the parts of the key.
        self.applied: list[tuple[Way, dict[int | str, Way]]] = []
        #: For each name that it sets, the words from which the value is made, or that are set along with it.
        self.made_from: dict[str, set[str]] = {}
        #: The paths whose new value comes after a read of the old one, as in `key, sub = split(key)`.
        self.advanced: set[tuple[Scope, tuple[str, ...]]] = set()
        #: The words that stand just after a JAX transform, as `step` does in `jax.jit(step)`.
        self.transformed: set[str] = set()
        #: The accesses in the code itself, and not in code that is nested in it.
        self.outermost: set[Access] = set()
        for part in nested(code):
            self._add(_instructions(part), code.co_freevars)
            self._add_aliases(part, code.co_freevars, is_nested=part is not code)
            self.outermost.update(self.accesses if part is code else ())

    @functools.cached_property
    def calls(self) -> list[tuple[Way, dict[int | str, Way]]]:
        """For each call, the callee's path and the arguments that are paths, by position or keyword."""
        return [(site.callee, site.given) for site in self.sites]

    @functools.cached_property
    def set_once(self) -> set[str]:
        """The names that it tests and then sets."""
        return {access.path[-1] for access in self.guarded}

    def _add(self, steps: list[dis.Instruction], free: tuple[str, ...]) -> None:
        counters = {_start(step) for step in steps if _is_augmented(step)}
        words = [() if _start(step) in counters else _words(step, local=True) for step in steps]
        self.inputs.update(*(each for each, step in zip(words, steps, strict=True) if not _is_store(step)))
        self.counters.update(*(_words(step) for step in steps if _start(step) in counters))
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                self._add_import(steps, index)
            elif not TRANSFORMS.isdisjoint(words[index]):
                self.transformed.update(*words[index + 1 : index + _NEARBY])
        accesses = list(_accesses(steps, free))
        self.accesses += accesses
        with_copies = (each for each in itertools.pairwise(steps) if each[1].opname == "COPY")
        keys = {_start(copy): step.argval for step, copy in with_copies if _is_text(step)}
        read: set[tuple[str, ...]] = set()
        sources: dict[str, set[str]] = {}  # the words that each local variable is made from
        for access in accesses:
            action, scope, path, index, _ = access
            if action == "read":
                read.add(path)
                continue
            name = path[-1]
            if action != "change" and (start := _start(steps[index])) in counters:
                self.augmented[access] = keys.get(start)
            if action != "change" and path in read and (scope != "local" or path[1:]):
                self.advanced.add((scope, path))
            if action == "assign" and scope == "local" and not path[1:]:
                statement = itertools.takewhile(lambda each: not _ends(steps[each]), range(index - 1, -1, -1))
                sources.setdefault(name, set()).update(*(words[each] for each in statement))
                continue
            branch = _guarded_branch(steps, accesses, access)
            if (branch and action != "change") or steps[index].argval == "setdefault":
                self.guarded.add(access)
            before = range(index + (_NEARBY if action == "change" else 0))
            region = branch or (each for each in before[: len(steps)] if not _is_store(steps[each]))
            direct = {word for each in region for word in words[each]}
            found = walk.reachable(
                map(sys.intern, direct), lambda word: map(sys.intern, sources.get(word, ()))
            )
            self.made_from.setdefault(name, set()).update(found)

    def _add_aliases(self, code: types.CodeType, free: tuple[str, ...], *, is_nested: bool) -> None:
        """Follows which entries of the interpreter's stack are paths or results, taking no jumps.

        A result is a frozenset of the names of the functions that may have given it.
        """
        stack: list[Any] = []
        keywords: tuple[str, ...] = ()
        steps = _instructions(code)
        branch_ends = [ANYWHERE] * len(steps) if is_nested else _branch_ends(steps)
        for index, step in enumerate(steps):
            name, scope, at = step.opname, _scope(step), ANYWHERE if is_nested else index
            loaded: list[Any] = [None]  # the new top of the stack
            stack[:0] = [None] * (4 + (step.arg or 0) * name.startswith("CALL") - len(stack))
            if step.is_jump_target and isinstance(stack[-1], tuple):
                stack[-1] = Inexact(stack[-1])
            top = stack[-1]
            if _is_subscript(step) or name in ("STORE_SUBSCR", "CONTAINS_OP"):
                self._add_look_up(*((top, stack[-2]) if name == "CONTAINS_OP" else stack[-2:]))
            if name in ("DICT_MERGE", "DICT_UPDATE") and isinstance(top, tuple):
                self.unpacked.add(top)
            elif name == "RETURN_VALUE" and isinstance(top, tuple):
                self.returned.add(top)
            elif name == "STORE_ATTR" and isinstance(stack[-2], tuple):
                self.stored.setdefault(step.argval, set()).add(stack[-2])
            target, label = (top, step.argval) if name == "STORE_ATTR" else stack[-2:]
            if name in ("STORE_ATTR", "STORE_SUBSCR") and type(target) in (Inexact, frozenset):
                self.indirect.append((self._store(at, target), label if isinstance(label, str) else None))
            self._add_placed(code, steps[index - 1], step, stack)
            if scope:
                variables = list(step.argval if isinstance(step.argval, tuple) else (step.argval,))
                scope = "local" if scope == "closure" and variables[0] not in free else scope
                stores = name.count("STORE_") if scope == "local" else 0  # Python 3.13 may do two at once.
                for variable, value in zip(variables[:stores], reversed(stack), strict=False):
                    if not _is_augmented(steps[index - 1]):
                        store = self._store(at, value)._replace(sure_until=branch_ends[index])
                        self.stores.setdefault(variable, []).append(store)
                    if isinstance(value, tuple):
                        self.aliases.setdefault(variable, set()).add(value)
                    if callees := self._callees(value):
                        self.results.setdefault(variable, set()).update(callees)
                loaded = [(scope, (each,)) for each in variables[_is_store(step) :] if "LOAD" in name]
            elif name in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(top, tuple):
                stack[-1], loaded = None, [type(top)((top[0], (*top[1], step.argval)))]
            elif _is_subscript(step) and isinstance(stack[-2], tuple):
                self._add_indices(stack[-2], steps[index - 1], top)
                kind = type(stack[-2]) if isinstance(top, str) else Inexact
                loaded = [kind((stack[-2][0], stack[-2][1] + (top,) * isinstance(top, str)))]
            elif name in ("GET_ITER", "FOR_ITER") and isinstance(top, tuple):
                loaded = [Inexact(top)]
            elif name == "UNPACK_SEQUENCE" and isinstance(top, tuple):
                loaded = [Inexact(top)] * step.argval
            elif _is_subscript(step) and isinstance(stack[-2], frozenset):
                loaded = [stack[-2]]
            elif name.startswith("UNPACK_") or name in ("GET_ITER", "FOR_ITER"):
                count = 1 + dis.stack_effect(step.opcode, step.arg) if name.startswith("UNPACK_") else 1
                loaded = [self._callees(top) or None] * count
            elif name == "SWAP" and step.argval <= len(stack):
                stack[-step.argval], loaded = top, [stack[-step.argval]]
            elif name == "BUILD_TUPLE":
                loaded = [stack[len(stack) - step.argval :]]
            elif name == "KW_NAMES" or (name == "LOAD_CONST" and isinstance(step.argval, tuple)):
                is_of_call = name == "KW_NAMES" or steps[index + 1].opname == "CALL_KW"
                keywords = step.argval if is_of_call else ()
                loaded = [None] * (name == "LOAD_CONST")
            elif _is_text(step):
                loaded = [step.argval]
            elif name in ("CALL", "CALL_KW"):
                end = len(stack) - (name == "CALL_KW")
                first = end - step.argval
                labels = [*range(step.argval - len(keywords)), *keywords]
                loaded = [
                    self._add_call(stack[first - 2 : first], zip(labels, stack[first:end], strict=False))
                ]
                given = {k: v for k, v in zip(labels, stack[first:end], strict=False) if isinstance(v, tuple)}
                for argument in given.values():
                    self.passed.setdefault(argument, index)
                if out := given.get("out"):
                    self.accesses.append(Access("change", out[0], out[1], index, _start(step)[0]))
                for callee in (each for each in stack[first - 2 : first] if isinstance(each, tuple)):
                    texts = {k: v for k, v in zip(labels, stack[first:end], strict=False) if type(v) is str}
                    self.sites.append(Site(at, callee, given, texts))
                    if (is_statement := steps[index + 1].opname == "POP_TOP") and callee[1][1:]:
                        self.commanded.add((callee[0], callee[1][:-1]))
                    if way := _changed_by(callee, given, is_statement=is_statement):
                        self.accesses.append(Access("change", way[0], way[1], index, _start(step)[0]))
                    if callee[1][1:] and callee[1][-1] in ("get", "setdefault", "values", "items"):
                        self._add_look_up((callee[0], callee[1][:-1]), stack[first] if step.argval else None)
                        part = (stack[first],) if step.argval and isinstance(stack[first], str) else ()
                        loaded = [Inexact((callee[0], (*callee[1][:-1], *part)))]
                    elif callee[0] == "global" and callee[1] in _ITERATORS and 0 in given:
                        loaded = [Inexact(given[0])]
                    else:
                        self.applied.append((callee, given))
                keywords = ()
            elif name == "CALL_FUNCTION_EX":
                self.sites += [Site(at, each, {}, {}) for each in stack[-4:] if isinstance(each, tuple)]
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            size = len(stack) + (-1 - step.argval if name == "CALL" else effect)  # with PRECALL's
            stack = [*stack, *[None] * (size - len(stack))][: max(size, 0)]
            if loaded:
                stack[-len(loaded) :] = loaded

    def _add_indices(self, way: Way, previous: dis.Instruction, key: Any) -> None:
        is_constant = previous.opname == "LOAD_CONST" and isinstance(previous.argval, tuple)
        count = len(previous.argval) if is_constant else len(key) if isinstance(key, list) else 1
        self.indices[way] = min(count, self.indices.get(way, count))

    def _store(self, at: int, entry: Any) -> Store:
        if isinstance(entry, frozenset):
            latest = self.sites[: -_NEARBY - 1 : -1]
            return Store(at, next((each for each in latest if each.callee[1][-1] in entry), None))
        return Store(at, entry if isinstance(entry, tuple) else None)

    def _callees(self, entry: Any) -> frozenset[str]:
        """The functions whose result, or a part of it, this entry of the stack may be."""
        if isinstance(entry, tuple) and entry[0] == "local" and not entry[1][1:]:
            return frozenset(self.results.get(entry[1][0], ()))
        return entry if isinstance(entry, frozenset) else frozenset()

    def _place(self, into: str | int, entries: Iterable[tuple[Any, Any]]) -> None:
        for label, entry in entries:
            for callee in self._callees(entry):
                known = label if isinstance(label, str | int) else None
                self.placed.setdefault(callee, set()).add(Placed(into, known))

    def _add_call(self, called: list[Any], arguments: Iterable[tuple[int | str, Any]]) -> frozenset[str]:
        """Gives its result. That of `vmap(f)`, and so that of `vmap(f)(x)`, counts as one of `f` too."""
        names, arguments = set[str](), list(arguments)
        for each in called:
            names |= self._callees(each) | ({each[1][-1]} if isinstance(each, tuple) else set())
        for name in names:
            self._place(name, arguments)
        if not names.isdisjoint(("vmap", "pmap", "jit", "partial")):
            names.update(each[1][-1] for _, each in arguments[:1] if isinstance(each, tuple))
        return frozenset(names)

    def _add_placed(
        self, code: types.CodeType, previous: dis.Instruction, step: dis.Instruction, stack: list[Any]
    ) -> None:
        name, count, top = step.opname, step.arg or 0, stack[-1]
        if name in ("BUILD_TUPLE", "BUILD_LIST"):
            self._place(count, enumerate(stack[len(stack) - count :]))
        elif name == "BUILD_MAP":
            entries = stack[len(stack) - 2 * count :]
            self._place("dict", zip(entries[::2], entries[1::2], strict=False))
        elif name == "BUILD_CONST_KEY_MAP":
            self._place("dict", zip(previous.argval, stack[-1 - count : -1], strict=False))
        elif name == "STORE_SUBSCR" and isinstance(stack[-2], tuple):
            self._place(stack[-2][1][-1], [(top, stack[-3])])
        elif name in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            self._place("", [(step.argval, stack[-2] if name == "STORE_ATTR" else top)])
        elif name in ("LIST_APPEND", "MAP_ADD") or (name == "RETURN_VALUE" and code.co_name == "<lambda>"):
            self._place(ANY, [(None, top)])
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            self.returned_results.update(*map(self._callees, top if isinstance(top, list) else [top]))

    def _add_look_up(self, container: Any, key: Any) -> None:
        """Both are entries of the stack, where a list stands for a tuple that the code has built."""
        if type(container) is tuple:
            parts = enumerate(key if isinstance(key, list) else [key])
            self.applied.append((container, {n: each for n, each in parts if isinstance(each, tuple)}))

    def _add_import(self, steps: list[dis.Instruction], index: int) -> None:
        module, has_names = steps[index].argval, steps[index - 1].argval
        target = module.partition(".")[0]
        for step in steps[index + 1 :]:
            if step.opname == "IMPORT_FROM":
                target = f"{module}.{step.argval}" if has_names else module
            elif _is_store(step):
                self.imported[step.argval[0] if isinstance(step.argval, tuple) else step.argval] = target
            elif step.opname not in ("SWAP", "POP_TOP"):
                return


def _branch_ends(steps: list[dis.Instruction]) -> list[int]:
    """For each instruction, the index of the first one after the innermost branch or loop around it."""
    found, targets = [], [len(steps)]
    for index, step in enumerate(steps):
        targets = [each for each in targets if each > index]
        found.append(min(targets))
        if step.opcode in dis.hasjrel and step.argval > step.offset:
            targets.append(bisect.bisect_left(steps, step.argval, key=lambda each: each.offset))
    return found


def _changed_by(callee: Way, given: dict[int | str, Way], *, is_statement: bool) -> Way | None:
    """What a call writes to, if it is one of a library's that is known to work in place."""
    scope, path = callee
    if is_statement and not _IN_PLACE_FUNCTIONS.isdisjoint((path[-1], ".".join(path[-2:]))):
        return given.get(0)
    if is_statement and path[-1] == "update" and 1 in given:  # nnx's `optimizer.update(model, gradients)`
        return given.get(0)
    return (scope, path[:-1]) if is_statement and path[1:] and path[-1] in _IN_PLACE_METHODS else None


def _guards(code: types.CodeType) -> Iterator[Guard]:
    steps = _instructions(code)
    lines = [_start(step)[0] for step in steps]
    named, starred, double_starred = inspect.getargs(code)
    given = filter(None, (*named, starred, double_starred, *code.co_freevars))
    stored = {name: {0} for name in given}  # the lines that set each local variable
    for step, line in zip(steps, lines, strict=True):
        if _is_store(step) and _scope(step) in ("local", "closure"):
            names = _words(step, local=True)
            for name in names[:1] if "LOAD" in step.opname else names:
                stored.setdefault(name, set()).add(line)

    def words_in(wanted: Container[int], *, local: bool) -> set[str]:
        found = (step for step, line in zip(steps, lines, strict=True) if line in wanted)
        return {word for step in found for word in _words(step, local=local)}

    calls = [index for index, step in enumerate(steps) if step.opname.startswith("CALL")]
    for index, (step, line) in enumerate(zip(steps, lines, strict=True)):
        if "_IF_" in step.opname and step.argval > step.offset:
            inside = {line, *_branch_lines(steps, lines, index)} - {0}
            is_or = "OR_POP" in step.opname or "COPY" in (each.opname for each in steps[index - 2 : index])
            end = step.argval if is_or and inside == {line} else sys.maxsize
        elif step.argval == "setdefault":
            call = next((n for n in calls if n > index and _start(steps[n]) == _start(step)), index)
            inside, end = {*lines[index : call + 1]} - {0} or {line}, steps[call].offset + 1
        else:
            continue
        is_handler = steps[index - 1].opname == "CHECK_EXC_MATCH"
        tested = words_in(inside if is_handler else {line}, local=True)
        if is_handler and tested.isdisjoint(("NameError", "KeyError", "AttributeError")):
            continue
        # As in `found = MODELS.get(name)`, then `if found is None`.
        earlier = {each for name in tested & stored.keys() for each in stored[name] if 0 < each < line}
        tested |= words_in({line - 1} & earlier, local=True)
        read = words_in(inside, local=True) & stored.keys()
        takes = frozenset(name for name in read if not stored[name] <= inside | ({line - 1} & earlier))
        later = frozenset(steps[n].offset for n in calls if steps[n].offset >= end and lines[n] in inside)
        words = frozenset(words_in(inside, local=False))
        yield Guard(frozenset(tested), frozenset(inside), words, takes, later)


def _branch_lines(steps: list[dis.Instruction], lines: list[int], jump: int) -> list[int]:
    """The lines that run or do not, as the conditional jump at this index decides."""

    def target(index: int) -> int:
        return bisect.bisect_left(steps, steps[index].argval, key=lambda step: step.offset)

    end = target(jump)
    last = steps[end - 1].opname
    # The compiler may have copied a short ending, which follows the whole statement, into each branch.
    copied = {line for line in lines[jump:end] if line > lines[jump]} & {*lines[:jump], *lines[end:]}
    limit = min(copied, default=sys.maxsize) if last.startswith("RETURN") else sys.maxsize
    if steps[jump - 1].opname == "CHECK_EXC_MATCH":
        return [line for line in lines[jump:end] if line < limit]
    if last == "JUMP_FORWARD":  # over an `else`
        return lines[jump : target(end - 1)]
    if last.startswith("JUMP_BACKWARD") and steps[end - 1].argval <= steps[jump].offset:  # as by `continue`
        loops = (each for each in range(end, len(steps)) if steps[each].opname.startswith("JUMP_BACKWARD"))
        return lines[jump : next(loops, end)]
    return [line for line in lines[jump : None if last.startswith("RETURN") else end] if line < limit]


def _guarded_branch(steps: list[dis.Instruction], accesses: list[Access], write: Access) -> range | None:
    """The instructions that run with `write`, if a test of what it writes to decides whether it runs."""
    store, parent = write.index, write.path[:-1]
    for action, scope, path, test, _ in accesses:
        if action != "read" or scope != write.scope or test >= store:
            continue
        nearby = range(test, min(test + _NEARBY + len(path), store))
        jump = next((each for each in nearby if "_IF_" in steps[each].opname), None)
        if jump is None or not _is_tested(steps[test:jump]):
            continue
        # As in `"model" in STATE`, `STATE.get("model")` or `hasattr(self, "model")`.
        is_named = any(
            _is_text(each) and each.argval == write.path[-1] for each in steps[max(test - 1, 0) : jump]
        )
        if path in (write.path, (*write.path, "get")) or (is_named and path in (parent, (*parent, "get"))):
            target = next(i for i, step in enumerate(steps) if step.offset >= steps[jump].argval)
            if target > store:
                return range(jump, target)
            keeps_value = "OR_POP" in steps[jump].opname or "COPY" in (s.opname for s in steps[test:jump])
            is_or = keeps_value and store - target <= len(path) + 1
            if is_or or steps[target - 1].opname.startswith(("RETURN", "JUMP")):
                return range(jump, len(steps))
    return None


def _is_tested(steps: list[dis.Instruction]) -> bool:
    """Whether what the first of these loads is what a jump after the last finds empty or not."""
    for step, following in itertools.pairwise([*steps, steps[-1]]):
        if step.opname in ("POP_TOP", "COMPARE_OP"):
            return False
        if _is_store(step) and steps[0] is not step:  # As in `found = self.model`, then `if found is None`.
            stored, loaded = (
                step.argval if isinstance(step.argval, tuple) else (step.argval, following.argval)
            )
            if stored != loaded and "_IF_" not in following.opname and following is not step:
                return False
    return True


def _ends(step: dis.Instruction) -> bool:
    """Whether `step` is the last of a statement."""
    return step.opname == "POP_TOP" or _is_store(step)


def _accesses(steps: list[dis.Instruction], free: tuple[str, ...]) -> Iterator[Access]:
    # `a.b[i] = x` computes `i` between loading `a.b` and storing, but both start at one place in the text.
    by_start: dict[tuple[int, int], tuple[Scope, tuple[str, ...]]] = {}
    index = 0
    while index < len(steps):
        step, first, line = steps[index], index, _start(steps[index])[0]
        index += 1
        if scope := _scope(step):
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            scope = "local" if scope == "closure" and name not in free else scope
            if _is_store(step) and "LOAD" not in step.opname:
                yield Access("assign", scope, (name,), first, line)
                continue
            path: tuple[str, ...] = (ANY if (scope, name) == ("global", "globals") else name,)
            # The function whose first argument this is, if that is a global.
            previous = steps[first - 1 - (steps[first - 1].opname == "PUSH_NULL")]
            caller = previous.argval if _scope(previous) == "global" else None
            while index < len(steps):
                following = steps[index]
                is_table = path == (ANY,) or (caller == "vars" and following.opname == "CALL")
                if (is_table and following.opname in ("PUSH_NULL", "CALL")) or following.argval == "__dict__":
                    index += 1
                elif following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    if following.argval in _CHANGING_METHODS:
                        yield Access("change", scope, path, index, line)
                    path, index = (*path, following.argval), index + 1
                elif _is_text(following) and _is_subscript(steps[index + 1]):
                    path, index = (*path, following.argval), index + 2
                else:
                    break
            if steps[min(index, len(steps) - 1)].opname == "LOAD_SUPER_ATTR":
                continue  # From Python 3.12 on, `super()` loads `self`, which the code does not name.
            yield Access("read", scope, path, first, line)
            if caller in ("setattr", "delattr"):
                yield Access("change", scope, path, first, line)
            by_start[_start(steps[index - 1])] = scope, path
            if isinstance(step.argval, tuple) and index == first + 1:
                # One instruction does for two variables, and has only the first one's place in the text.
                by_start[_start(step)] = scope, step.argval[:1]
                later = next((each for each in steps[index:] if _is_store(each)), step)
                if _start(later)[0] == line:
                    by_start.setdefault(_start(later), (scope, path))
            if index < len(steps) and steps[index].opname in ("STORE_ATTR", "DELETE_ATTR"):
                by_start[_start(steps[index])] = scope, path
        elif _is_store(step) and _start(step) in by_start:
            scope, path = by_start[_start(step)]
            if step.opname.endswith("_ATTR"):
                yield Access("assign", scope, (*path, step.argval), first, line)
            elif _is_text(steps[first - 1]):
                yield Access("assign", scope, (*path, steps[first - 1].argval), first, line)
            else:
                yield Access("fill", scope, path, first, line)


def _scope(step: dis.Instruction) -> Scope | None:
    """Where the variable that `step` loads or stores lives, if it has to do with one."""
    if step.opname.endswith(("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")):
        return "global"
    if step.opname.endswith("_DEREF"):
        return "closure"
    return "local" if "_FAST" in step.opname else None


def _words(step: dis.Instruction, *, local: bool = False) -> tuple[str, ...]:
    found: Iterable[object] = ()
    if isinstance(step.argval, types.CodeType):  # A lambda is made from all that it names.
        return tuple(facts(step.argval).words)
    if step.opcode in dis.hasname or step.opcode in dis.hasconst or (local and _scope(step)):
        found = step.argval if isinstance(step.argval, tuple | frozenset) else (step.argval,)
    return tuple(each for each in found if isinstance(each, str) and each.isidentifier())


def _is_store(step: dis.Instruction) -> bool:
    return step.opname.startswith(("STORE_", "DELETE_"))


def _is_augmented(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and "=" in step.argrepr


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and isinstance(step.argval, str)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname == "BINARY_OP" and step.argrepr == "[]")


def _start(step: dis.Instruction) -> tuple[int, int]:
    place = step.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0


# By identity: equal code may come from different files, and is slow to hash.
_known: dict[int, tuple[Facts, weakref.ref[types.CodeType]]] = {}


def facts(code: types.CodeType) -> Facts:
    known = _known.get(id(code))
    if known is None:
        forget = functools.partial(_known.pop, id(code))
        known = _known[id(code)] = Facts(code), weakref.ref(code, forget)
    return known[0]
