"""Whether JAX is in this process, found without importing it."""

import os
import sys


def imported() -> bool:
    """Whether `import jax` has run to its end. Another thread may be halfway through it."""
    module = sys.modules.get("jax")
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def started() -> bool:
    """Whether JAX's runtime threads exist, which makes a fork unsafe. True if that cannot be told."""
    return imported() and backends() != {}


def backends() -> dict[str, object] | None:
    """The back ends that JAX has started, or None if it no longer shows them."""
    found = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    return found if isinstance(found, dict) else None


def forked_while_started() -> bool:
    """Whether an existing child of this process may have inherited a running JAX."""
    return _forked_while_started


def _note_fork() -> None:
    global _forked_while_started
    _forked_while_started = _forked_while_started or started()


# Forks made before this import went unseen, so a running JAX counts against them.
_forked_while_started = "jax" in sys.modules and started()
os.register_at_fork(before=_note_fork)
