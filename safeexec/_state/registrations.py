"""What the driver has registered or set in autoray, quimb and flax."""

import gc
import pickle
import sys
import warnings
from typing import Any, NamedTuple

from safeexec._compat import registries
from safeexec._errors import SafeExecWarning
from safeexec._serialize import names
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state.values import Value, Watch
from safeexec._system.tables import LRU


class Registrations(NamedTuple):
    blob: Blob | None  # holds a list of a registry's name and one pickled `(key, value)` in it
    with_code: tuple[Value, ...]  # those that may lead into the user's modules


NONE = Registrations(None, ())


class Recorder:
    """Gives the registrations, pickled anew only when they have changed."""

    def __init__(self) -> None:
        self._latest: tuple[list[Any], Watch, Registrations] = [], Watch(), NONE
        self._values: LRU[tuple[Any, ...], Value] = LRU(4096)

    def current(self, defaults: tuple[Any, ...]) -> Registrations:
        if not registries.any_loaded():
            return NONE
        tables = registries.loaded()
        contents = [*gc.get_referents(*tables.values()), *defaults]
        seen, watch, latest = self._latest
        if contents != seen or (watch and not watch.holds()):
            watch = Watch()
            latest = self._pickle(tables, defaults, watch)
            watch.start()
            self._latest = contents, watch, latest
        return latest

    def _pickle(
        self, tables: dict[str, dict[Any, Any]], defaults: tuple[Any, ...], watch: Watch
    ) -> Registrations:
        entries = [
            (name, key, value)
            for name, table in tables.items()
            for key, value in list(table.items())
            if registries.is_users(name, key, value, names.is_library, names.name_of)
        ]
        pickled, with_code = [], []
        for name, key, obj in (*entries, *((registries.DEFAULTS, *each) for each in defaults)):
            if isinstance(key, type):  # Once its module is gone, it can no longer travel by name.
                watch.entry(sys.modules.get, key.__module__)
            value = self._value(name, key, obj)
            if value.data is not None:
                pickled.append((name, value.data))
            if value.mentions:
                with_code.append(value)
                watch.include(value.watch)
        data = pickle.dumps(pickled, 5)
        return Registrations(Blob(blobs.digest(data), data) if pickled else None, tuple(with_code))

    def _value(self, registry: str, key: Any, obj: Any) -> Value:
        entry = registry, key, names.name_of(key)
        value = self._values.get(entry)
        if value is None or value.obj[1] is not obj or (value.mentions and not value.watch.holds()):
            value = Value((key, obj))
            self._values.put(entry, value)
            if value.data is None:
                warnings.warn(
                    f"What the driver set for {key} in {registries.library(registry, key)} cannot be sent "
                    f"({value.error}), so tasks do not see it. Set it in the pool's initializer.",
                    SafeExecWarning,
                    stacklevel=2,
                )
        return value


recorder = Recorder()
