"""Which variables of the user's modules a task can get at.

Following only those keeps a submit quick however large the user's package is. Attribute names are not tied to
the object that they are read from, so this errs towards too much.
"""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._serialize.pickling.contents import LIBRARY, MEMOISED, Mention, package_of
from safeexec._state import pickled_values
from safeexec._state.module_text import sources
from safeexec._state.module_text.sources import Reading, Sources
from safeexec._state.pickled_values import Value
from safeexec._state.variables import places
from safeexec._state.variables.observations import Observation, Observations
from safeexec._state.variables.places import Place

_SET_BY_IMPORT = frozenset(
    f"__{name}__"
    for name in ("name", "doc", "package", "loader", "spec", "path", "file", "cached", "builtins", "dict")
)


class Reach:
    """Grows from the roots that it is given until `finish` finds nothing more."""

    def __init__(self, known: Sources, observations: Observations) -> None:
        self.variables: dict[Place, Observation] = {}
        self.modules: dict[str, Reading | None] = {}
        # Each piece of code, with the module whose globals it reads unless those travel with it.
        self.code: dict[tuple[str | None, int], types.CodeType] = {}
        self.libraries: set[str] = set()  # the installed packages that it holds anything of
        self.named: set[str] = set()  # the functions and methods that it holds by name
        self.memoised: set[str] = set()  # the functions under a cache that travels by value
        self.watch = Watch()
        self._sources, self._observations = known, observations
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._names = {"__getattr__"}
        self._held: dict[str, set[str]] = {}  # the modules whose attributes it reads, with their aliases
        self._passed: set[str] = set()  # those of them that any code may have been handed
        self._names_in_dynamic_code: set[str] = set()

    def add_mentions(self, mentions: Iterable[Mention]) -> None:
        for module, what in mentions:
            if isinstance(what, types.CodeType):
                self._add_code(what, None, module)
            elif what == LIBRARY:
                self.libraries.add(str(module))
            elif module == MEMOISED:
                self.memoised.add(what)
            elif module is None:
                self.named.add(what)
            elif what:
                self.named.update(what.split(".")[1:])
                self.add_global(str(module), what.partition(".")[0])
            else:
                self._hold(str(module))
                self._passed.add(str(module))

    def add_value(self, value: Value) -> None:
        for module, code in value.functions:
            self._add_code(code, module, None)
        self.add_mentions(value.mentions)

    def add_global(self, module: str, name: str) -> None:
        self._pending.append(functools.partial(self._visit_global, module, name))

    def add_module(self, module: str) -> None:
        """Add all its globals."""
        self._module(module)
        for name in sorted(self._known_names(module)):
            if not name.startswith("__") and (module, name) not in self.variables:
                self.add_global(module, name)

    def finish(self) -> None:
        asked: set[tuple[str, str]] = set()
        whole: set[str] = set()
        while True:
            while self._pending:
                self._pending.popleft()()
            dynamic = self._names_in_dynamic_code
            for module, aliases in list(self._held.items()):
                is_open = (dynamic and module in self._passed) or not dynamic.isdisjoint(aliases)
                if is_open and module not in whole:
                    whole.add(module)
                    self.add_module(module)
                for name in sorted(self._names & self._known_names(module)):
                    if (module, name) not in asked:
                        asked.add((module, name))
                        self.add_global(module, name)
            if not self._pending:
                return

    def _module(self, name: str) -> Reading | None:
        if name not in self.modules:
            reading = self.modules[name] = self._sources.get(name)
            if reading and reading.module:
                attributes = vars(reading.module)
                self.watch.entry(sys.modules.get, name)
                self.watch.entry(attributes.get, "__spec__")
                self.watch.probe(attributes.__len__)
                if reading.source.edited:  # Its text may lack what other modules import from it.
                    self.add_module(name)
            elif reading:
                self.watch.entry(sys.modules.get, name)
                self.watch.probe(functools.partial(sources.file_stamp, reading.source.path))
                package = name if reading.source.search_path else name.rpartition(".")[0]
                self._pending.append(functools.partial(self._add_code, reading.code, None, package))
            elif name not in sys.modules:
                self.watch.entry(sys.modules.get, name)
            for each in sources.lineage(name) if names.is_users(name) else ():
                self.watch.entry(getattr(sys.modules.get(each), "__dict__", {}).get, sources.SWITCH)
        return self.modules[name]

    def _known_names(self, module: str) -> set[str]:
        """Its globals, and those that it once had."""
        reading = self.modules[module]
        if reading is None or reading.module is None:
            return set()
        seen = self._observations.of(module, reading.source.edition)
        return {*vars(reading.module), *reading.names, *(place[1] for place in seen)}

    def _hold(self, module: str, alias: str | None = None) -> None:
        if self._module(module):
            self._held.setdefault(module, set()).add(alias or module.rpartition(".")[2])
        elif not self.modules.get(module.partition(".")[0]):
            self.libraries.add(package_of(module))

    def _add_code(self, code: types.CodeType, module: str | None, package: str | None) -> None:
        """`module` is the one whose globals it reads, unless those travel with it."""
        if (module, id(code)) in self.code:
            return
        self.code[module, id(code)] = code
        facts = bytecode.facts(code)
        self._names |= facts.words
        if facts.computes_attributes:
            self._names_in_dynamic_code |= facts.words
        if module is not None:
            package = vars(sys.modules[module]).get("__package__")
            for name in facts.globals:
                self.add_global(module, name)
            if facts.computes_globals or {"modules", "__name__"} <= facts.names:
                self.add_module(module)
        imported = list(facts.modules(package))
        if facts.computes_imports:
            self.watch.probe(sys.modules.__len__)
            imported += sources.on_disk()
        for name in imported:
            self._hold(name)

    def _visit_global(self, module: str, name: str) -> None:
        reading = self._module(module)
        if reading is None or reading.module is None or name in _SET_BY_IMPORT:
            return
        attributes = vars(reading.module)
        seen = self._observations.of(module, reading.source.edition)
        exists = name in attributes or name in reading.names or (module, name) in seen
        if exists and not sources.stays_local(attributes, name):
            self._visit((module, name), reading.module, reading, in_place=False)

    def _visit(self, place: Place, holder: Any, reading: Reading, *, in_place: bool) -> None:
        if place not in self.variables:
            # A proxy may raise whatever it is asked. Like a lock, it is left to the worker.
            with contextlib.suppress(Exception):
                self._observe(place, holder, reading, in_place=in_place)

    def _observe(self, place: Place, holder: Any, reading: Reading, *, in_place: bool) -> None:
        step, seen = place[-1], self._observations.of(place[0], reading.source.edition)
        obj, earlier = places.read(holder, step), seen.get(place)
        if earlier is None or not earlier.holds(obj):
            is_written = place[1] in reading.names and not reading.source.edited
            seen[place] = Observation(place, obj, in_place=in_place, define_class=not is_written)
            if earlier is not None:
                seen[place].follow(earlier)
        found = self.variables[place] = seen[place]
        read = vars(holder).get if isinstance(step, str) else functools.partial(places.read, holder)
        self.watch.entry(read, step)
        if isinstance(obj, types.ModuleType):
            self._hold(obj.__name__, str(step))
        elif found.value:
            self.watch.include(found.value.watch)
            self.add_value(found.value)
        if found.is_own_class or (found.key is None and obj is not ABSENT):
            self._visit_parts(place, found, reading)

    def _visit_parts(self, place: Place, found: Observation, reading: Reading) -> None:
        obj = found.obj
        related = (type(obj), *obj.__mro__) if found.is_own_class else (type(obj),)
        for each in related:
            is_library = names.is_library(each.__module__)
            self.add_mentions(
                [
                    (package_of(each.__module__), LIBRARY)
                    if is_library
                    else (each.__module__, each.__qualname__)
                ]
            )
        if type(obj) is types.FunctionType and (module := pickled_values.home(obj)):
            self._add_code(obj.__code__, module, None)
        elif found.steps or found.is_own_class:
            parts = obj if isinstance(obj, dict | list | tuple) else getattr(obj, "__dict__", ())
            self.watch.probe(parts.__len__)
        in_place = not found.is_own_class and (callable(obj) or hasattr(type(obj), "__get__"))
        for step in found.steps:
            self._pending.append(
                functools.partial(self._visit, (*place, step), obj, reading, in_place=in_place)
            )
