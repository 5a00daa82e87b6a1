"""What runs on the far side."""

from safeexec._worker.serving import serve

__all__ = ["run", "serve"]


def run(request: bytes, blobs: bytes = b"") -> bytes:
    """The one function that an inner executor sees. Whatever goes wrong is in the reply."""
    return b"".join(serve(request, blobs))
