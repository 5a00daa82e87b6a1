"""What runs on the far side."""

import time

from safeexec._worker.serving import BATCH_SECONDS, serve

__all__ = ["run", "run_while_quick", "serve"]


def run(request: bytes, blobs: bytes = b"") -> bytes:
    """The one function that an inner executor sees. Whatever goes wrong is in the reply."""
    return b"".join(serve(request, blobs))


def run_while_quick(*requests: bytes) -> list[bytes]:
    """The replies to the first of `requests`, up to all of them."""
    deadline, replies = time.perf_counter() + BATCH_SECONDS, []
    for request in requests:
        replies.append(run(request))
        if time.perf_counter() > deadline:
            break
    return replies
