"""The one reader of bytecode: which names a piece of code reads, writes and imports."""

import dis
import functools
import importlib.util
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

_CHANGING_METHODS = frozenset(
    {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
)
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "setattr", "delattr", "attrgetter", "vars", "dir", "__dict__", "getmembers", "eval", "exec"}
)
# JAX keeps the trace of a function that is given to one of these.
_TRANSFORMS = frozenset(
    {"jit", "filter_jit", "pmap", "scan", "while_loop", "fori_loop", "cond", "switch", "checkpoint", "remat"}
)
_ARRAY_WRITERS = frozenset(
    {"out", "inplace", "fill", "fill_diagonal", "sort", "partition", "put", "putmask", "place", "copyto"}
    | {"resize", "shuffle", "at", "fit", "partial_fit"}
)
_NEARBY = 12  # instructions, about one line of code

Scope = Literal["global", "closure", "local"]


class Access(NamedTuple):
    """One use of a variable. For `CONFIG.model["size"] = 3` the path is `CONFIG`, `model`, `size`."""

    # "fill" is `x[key] = value` with a computed key, and "change" a call such as `x.append(value)`.
    action: Literal["read", "assign", "fill", "change"]
    scope: Scope
    path: tuple[str, ...]
    index: int  # type: ignore[assignment]  # of the instruction


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code` and all the code defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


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
        #: Whether it has any statement or call that could write into an array.
        self.writes_in_place = not self.words.isdisjoint(_ARRAY_WRITERS) or any(
            step.opname in ("STORE_SUBSCR", "STORE_SLICE") or _is_augmented(step) for step in steps
        )
        self.traces = not self.names.isdisjoint(_TRANSFORMS)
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


class Flow:
    """How the code uses its variables. Slower to find than the other facts, and needed less often."""

    def __init__(self, code: types.CodeType) -> None:
        self.accesses: list[Access] = []
        #: What each import statement binds, as in `{"npr": "numpy.random"}`.
        self.imported: dict[str, str] = {}
        #: The words that its results may depend on. A counter, as in `calls += 1`, is not among them.
        self.inputs: set[str] = set()
        #: The names that it tests and then sets, as in `if model is None: model = load()`.
        self.set_once: set[str] = set()
        #: For each name that it sets, the words from which the value is made, or that are set along with it.
        self.made_from: dict[str, set[str]] = {}
        #: The paths whose new value comes after a read of the old one, as in `key, sub = split(key)`.
        self.advanced: set[tuple[Scope, tuple[str, ...]]] = set()
        #: The words that stand just after a JAX transform, as `step` does in `jax.jit(step)`.
        self.transformed: set[str] = set()
        for part in nested(code):
            self._add(_instructions(part), code.co_freevars)

    def _add(self, steps: list[dis.Instruction], free: tuple[str, ...]) -> None:
        counters = {_start(step) for step in steps if _is_augmented(step)}
        words = [() if _start(step) in counters else _words(step, local=True) for step in steps]
        self.inputs.update(*(each for each, step in zip(words, steps, strict=True) if not _is_store(step)))
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                self._add_import(steps, index)
            elif not _TRANSFORMS.isdisjoint(words[index]):
                self.transformed.update(*words[index + 1 : index + _NEARBY])
        accesses = list(_accesses(steps, free))
        self.accesses += accesses
        read: set[tuple[str, ...]] = set()
        for action, scope, path, index in accesses:
            if action == "read":
                read.add(path)
                continue
            name = path[-1]
            if action != "change" and path in read and (scope != "local" or path[1:]):
                self.advanced.add((scope, path))
            if action == "assign" and scope == "local" and not path[1:]:
                continue
            branch = _guarded_branch(steps, words, name, index)
            if (branch and action != "change") or steps[index].argval == "setdefault":
                self.set_once.add(name)
            before = range(index + (_NEARBY if action == "change" else 0))
            region = branch or (each for each in before[: len(steps)] if not _is_store(steps[each]))
            self.made_from.setdefault(name, set()).update(*(words[each] for each in region))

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


def _guarded_branch(
    steps: list[dis.Instruction], words: list[tuple[str, ...]], name: str, store: int
) -> range | None:
    """The instructions that run with the one at `store`, if a test of `name` decides whether it runs."""
    for test in range(store):
        if name in words[test] and not _is_store(steps[test]):
            for jump in range(test, min(test + _NEARBY, store)):
                if "JUMP" in steps[jump].opname and "_IF_" in steps[jump].opname:
                    target = next(i for i, step in enumerate(steps) if step.offset >= steps[jump].argval)
                    return range(jump, target) if target > store else range(min(target, store), len(steps))
    return None


def _accesses(steps: list[dis.Instruction], free: tuple[str, ...]) -> Iterator[Access]:
    # `a.b[i] = x` computes `i` between loading `a.b` and storing, but both start at one place in the text.
    by_start: dict[tuple[int, int], tuple[Scope, tuple[str, ...]]] = {}
    index = 0
    while index < len(steps):
        step, first = steps[index], index
        index += 1
        if scope := _scope(step):
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            scope = "local" if scope == "closure" and name not in free else scope
            if _is_store(step) and "LOAD" not in step.opname:
                yield Access("assign", scope, (name,), first)
                continue
            path: tuple[str, ...] = (name,)
            while index < len(steps):
                following = steps[index]
                if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    if following.argval in _CHANGING_METHODS:
                        yield Access("change", scope, path, index)
                    path, index = (*path, following.argval), index + 1
                elif _is_text(following) and _is_subscript(steps[index + 1]):
                    path, index = (*path, following.argval), index + 2
                else:
                    break
            yield Access("read", scope, path, first)
            by_start[_start(steps[index - 1])] = scope, path
            if index < len(steps) and steps[index].opname in ("STORE_ATTR", "DELETE_ATTR"):
                by_start[_start(steps[index])] = scope, path
        elif _is_store(step) and _start(step) in by_start:
            scope, path = by_start[_start(step)]
            if step.opname.endswith("_ATTR"):
                yield Access("assign", scope, (*path, step.argval), first)
            elif _is_text(steps[first - 1]):
                yield Access("assign", scope, (*path, steps[first - 1].argval), first)
            else:
                yield Access("fill", scope, path, first)


def _scope(step: dis.Instruction) -> Scope | None:
    """Where the variable that `step` loads or stores lives, if it has to do with one."""
    if step.opname.endswith(("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")):
        return "global"
    if step.opname.endswith("_DEREF"):
        return "closure"
    return "local" if "_FAST" in step.opname else None


def _words(step: dis.Instruction, *, local: bool = False) -> tuple[str, ...]:
    found: Iterable[object] = ()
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
