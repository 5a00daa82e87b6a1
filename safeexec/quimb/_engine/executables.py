"""Compiles each distinct program once: its executable is looked up in memory, then on disk."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

from safeexec._jax import compat, machine
from safeexec._system.tables import LRU
from safeexec.quimb._engine.nodes import NoShortcut
from safeexec.quimb._engine.store import Store


class _Entry(NamedTuple):
    compiled: Any
    #: An executable that was itself loaded serialises without its machine code, and then fails when run.
    serialise: Callable[[], bytes] | None


def _note_jax_cache_hit(event: str, **details: object) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread.found_in_jax_cache = True


jax.monitoring.register_event_listener(_note_jax_cache_hit)
_thread = threading.local()
_loaded: LRU[str, _Entry] = LRU(max_entries=256)
# Two threads with the same program take the same lock, and the second finds it compiled.
_locks = [threading.Lock() for _ in range(64)]


def default_device() -> Any:
    """The device on which JAX would put a new array here."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


class Lowering:
    """A function lowered for given argument types. Its text, which holds no constants, is its identity."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        # Unused arguments are kept so that the text alone says how the program is called.
        self.jitted = jax.jit(function, keep_unused=True)
        self._lowered = self.jitted.lower(*arguments)
        text = self._lowered.as_text()
        # The text names a callback only by number, so it would not tell two programs apart.
        if re.search(r"custom_call @\w*callback", text):
            raise NoShortcut("it calls back into Python")
        self.digest = hashlib.sha256(f"{self._lowered.in_tree}{text}".encode()).hexdigest()

    def executable(self, store: Store | None) -> Any:
        device = default_device()
        setting = jax.__version__, machine.signature(device.platform), device.id, os.environ.get("XLA_FLAGS")
        key = hashlib.sha256(f"{self.digest}{setting}".encode()).hexdigest()
        with _locks[hash(key) % len(_locks)]:
            entry = _loaded.get(key) or self._load(store.read(key) if store else None, device)
            missing = entry is None or (store is not None and not store.holds(key))
            entry = entry or self._compile()
            _loaded.put(key, entry)
            if store and missing and entry.serialise:
                # Not every back end can serialise.
                with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
                    store.write(key, entry.serialise())
        return entry.compiled

    def _compile(self) -> _Entry:
        _thread.found_in_jax_cache = False
        compiled = self._lowered.compile()
        if _thread.found_in_jax_cache:
            return _Entry(compiled, None)
        return _Entry(compiled, lambda: serialize_executable.serialize(compiled)[0])

    def _load(self, payload: bytes | None, device: Any) -> _Entry | None:
        if payload is None:
            return None
        compat.initialise_lapack()
        trees = self._lowered.in_tree, self._lowered.out_tree
        try:
            compiled = serialize_executable.deserialize_and_load(payload, *trees, device.client, [device])
        except Exception:  # whatever is wrong with the entry, compiling replaces it
            return None
        return _Entry(compiled, lambda: payload)
