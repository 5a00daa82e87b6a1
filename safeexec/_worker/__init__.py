"""What runs on the far side. An engine sees only the functions of this module, and bytes."""

from safeexec._serialize.loading import blob_cache
from safeexec._serialize.pickling import blobs
from safeexec._state import in_force
from safeexec._worker import running_task
from safeexec._worker.serving import Hooks, LoadedCall, serve

__all__ = ["Hooks", "LoadedCall", "dedicate", "forget", "release", "run", "serve"]


def run(request: bytes, blobs: bytes = b"") -> bytes:
    """Run a task, or a batch of them. Whatever goes wrong is in the reply."""
    return b"".join(serve(request, blobs))


def dedicate() -> None:
    """Say that this process runs only these tasks, so that JAX's settings need no putting back after each."""
    in_force.process.jax.is_shared = False


def forget(keys: bytes) -> None:
    """Free the blobs of a handle that was dropped."""
    unwanted = {keys[start : start + blobs.KEY_BYTES] for start in range(0, len(keys), blobs.KEY_BYTES)}
    blob_cache.shared().evict(lambda key, _: key in unwanted)


def release(owner: bytes) -> None:
    """Free what only the executor `owner` has used."""

    def is_unowned(_: bytes, entry: blob_cache.Entry) -> bool:
        was_owned = owner in entry.owners
        entry.owners.discard(owner)
        return was_owned and not entry.owners

    blob_cache.shared().evict(is_unowned)
    if not len(blob_cache.shared()):
        running_task.forget()
