"""Counts what JAX compiles in this process."""

import contextlib

import jax


@contextlib.contextmanager
def compiles():
    """Yield a list that gains the name of each program handed to XLA."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
