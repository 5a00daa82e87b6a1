"""What two machines must share before one runs the other's executables."""

import functools
import hashlib
import platform
from pathlib import Path


@functools.cache
def cpu_signature() -> str:
    """The architecture and a digest of the instruction set extensions. Does not import JAX."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), None)
    # Where the features cannot be read, only the host itself is known to match.
    words = sorted(features.partition(":")[2].split()) if features else [platform.node()]
    return f"{platform.machine()}-{hashlib.sha256(' '.join(words).encode()).hexdigest()[:12]}"


def signature(backend: str | None = None) -> str:
    """The jaxlib version, device kind and CPU features of this process."""
    import jax
    import jaxlib.version

    device = jax.local_devices(backend=backend)[0]
    return f"jaxlib {jaxlib.version.__version__} on {device.device_kind}, host {cpu_signature()}"
