"""The settings and registrations of other libraries, each on `register_state`.

A setting that a whole process shares is set and left so, since the next task sets it again.
"""

import contextlib
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from safeexec._compat import registries
from safeexec._errors import SafeExecWarning
from safeexec._serialize import names
from safeexec._state import hooks, pickled_values
from safeexec._state.hooks import DONE, NOTHING, Checked, register_state
from safeexec._state.pickled_values import Value
from safeexec._system.tables import LRU

Block = contextlib.AbstractContextManager[Any]


def _sklearn(config: dict[str, Any]) -> Block:
    return sys.modules["sklearn"].config_context(**config)  # type: ignore[no-any-return]


register_state(lambda: sys.modules["sklearn"].get_config(), _sklearn, library="sklearn")


def _jaxtyping(config: dict[str, Any]) -> Block:
    for name, value in config.items():
        sys.modules["jaxtyping"].config.update(name, value)
    return DONE


register_state(
    lambda: dict(vars(sys.modules["jaxtyping"].config)), _jaxtyping, library="jaxtyping", on_threads=False
)


def _flax_config(config: dict[str, Any]) -> Block:
    for name in config.keys() & registries.flax_config().keys():
        sys.modules["flax"].config.update(name, config[name])
    return DONE


def _flax_axis_rules(rules: Any) -> Block:
    return sys.modules["flax.core.spmd"].logical_axis_rules(rules)  # type: ignore[no-any-return]


register_state(lambda: dict(registries.flax_config()), _flax_config, library="flax", on_threads=False)
register_state(
    lambda: sys.modules["flax.core.spmd"].get_logical_axis_rules(), _flax_axis_rules, library="flax.core.spmd"
)


def _numpyro_validation(flags: tuple[bool, bool]) -> Block:
    numpyro = sys.modules["numpyro"]
    numpyro.enable_validation(flags[0])
    numpyro.distributions.Distribution.set_default_validate_args(flags[1])
    return DONE


register_state(registries.numpyro_validation, _numpyro_validation, library="numpyro", on_threads=False)


def _read_absl_flags() -> tuple[bool, dict[str, Any]]:
    """Whether they are parsed, and the state of each. absl's own, such as `verbosity`, stay local."""
    flags = sys.modules["absl.flags"].FLAGS
    if flags.is_parsed():
        by_module = flags.flags_by_module_dict().items()
        found = [each for module, defined in by_module if not module.startswith("absl.") for each in defined]
    else:
        found = [flags[name] for name in flags if flags[name].present]
    return flags.is_parsed(), {
        each.name: (each.value, each.default, each.present, each.using_default_value) for each in found
    }


def _absl_flags(state: tuple[bool, dict[str, Any]]) -> Block:
    absl = sys.modules["absl.flags"]
    for name, fields in state[1].items():
        if name not in absl.FLAGS:  # The script defines it, or a module that is not imported yet.
            absl.FLAGS[name] = absl.Flag(
                absl.ArgumentParser(), absl.ArgumentSerializer(), name, None, name, allow_override=True
            )
        flag = absl.FLAGS[name]
        flag.value, flag.default, flag.present, flag.using_default_value = fields
        flag.allow_override = True
        # A later import may define the real flag. absl keeps this stand-in only if it counts as set.
        if type(flag.parser) is absl.ArgumentParser:
            flag.using_default_value = False
    if state[0]:
        absl.FLAGS.mark_as_parsed()
    return DONE


register_state(_read_absl_flags, _absl_flags, library="absl.flags", on_threads=False)


@contextlib.contextmanager
def _defaults(chosen: tuple[tuple[str, Any], ...]) -> Iterator[None]:
    """quimb's and autoray's. A worker sets them for the process, so that the task's own threads see them."""
    with contextlib.ExitStack() as stack:
        for name, value in chosen:
            stack.enter_context(registries.default_block(name, value, everywhere=hooks.is_alone()))
        yield


register_state(lambda: registries.defaults("autoray") or NOTHING, _defaults, library="autoray")
register_state(lambda: registries.defaults("quimb.tensor") or NOTHING, _defaults, library="quimb.tensor")


# What users have added to the tables of autoray, flax and numpyro. Each entry is pickled apart, so that one
# which cannot travel costs only itself.

_Entry = tuple[str, Any]  # a table's name, and the `Value` of a key and a value, which arrives as bytes


class _Tables:
    """Those of one library."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._latest: tuple[list[Any], Checked] = [None], Checked()
        self._values: LRU[tuple[Any, ...], Value] = LRU(4096)
        self._linked: list[Value] = []
        self._adopted: object = None
        self._undo: dict[_Entry, Callable[[], object]] = {}

    def capture(self) -> Checked:
        """The library's name, and its entries."""
        tables = registries.tables(self._library)
        contents = gc.get_referents(*tables.values())
        if contents != self._latest[0] or not all(each.watch.holds() for each in self._linked):
            entries = [
                (name, self._value(name, key, value))
                for name, table in tables.items()
                for key, value in list(table.items())
                if registries.is_users(name, key, value, names.is_library, names.name_of)
            ]
            self._linked = [value for _, value in entries if value.is_linked]
            self._latest = contents, Checked((self._library, tuple(each for each in entries if each[1].data)))
        return self._latest[1]

    def _value(self, table: str, key: Any, obj: Any) -> Value:
        entry = table, key, names.name_of(key)
        value = self._values.get(entry)
        if value is None or value.obj[1] is not obj or (value.is_linked and not value.watch.holds()):
            value = Value((key, obj))
            if isinstance(key, type):  # Once its module is gone, it can no longer travel by name.
                value.watch.entry(sys.modules.get, key.__module__)
                value.watch.start()
            self._values.put(entry, value)
            if value.data is None:
                hooks.warn_of_unsendable(f"What the driver set for {key} in {self._library}", value)
        return value

    def adopt(self, entries: tuple[_Entry, ...]) -> None:
        """The same object comes with each task until something changes."""
        if entries is self._adopted:
            return
        self._adopted = entries
        while self._undo:
            self._undo.popitem()[1]()
        for entry in entries:
            try:
                undo = registries.put(entry[0], *pickled_values.load(entry[1]))
            except Exception as error:
                warnings.warn(
                    f"A worker cannot repeat something that the driver registered in {self._library} "
                    f"({type(error).__name__}: {error}). Install what it needs on the workers.",
                    SafeExecWarning,
                    stacklevel=1,
                )
            else:
                self._undo.update({entry: undo} if undo else {})


_tables = {library: _Tables(library) for library in registries.LIBRARIES}


def _registrations(state: Checked) -> Block:
    _tables[state[0]].adopt(state[1])
    return DONE


for _library, _each in _tables.items():
    register_state(_each.capture, _registrations, library=_library, on_threads=False)
