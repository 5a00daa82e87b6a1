"""Writing files so that a reader, or a kill, never sees half of one."""

import os
import secrets
from pathlib import Path


def write_atomically(
    path: str | os.PathLike[str], *chunks: bytes | memoryview, mode: int = 0o666, durable: bool = True
) -> None:
    """Replace `path` in one step. `mode` is narrowed by the umask. A `durable` file outlasts a power cut."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
