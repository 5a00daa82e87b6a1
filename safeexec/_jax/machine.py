"""What two machines must share before one runs the other's executables."""

import jax
import jaxlib.version

from safeexec._system.this_process import cpu_signature


def signature(backend: str | None = None) -> str:
    """The jaxlib version, device kind and CPU features of this process."""
    device = jax.local_devices(backend=backend)[0]
    return f"jaxlib {jaxlib.version.__version__} on {device.device_kind}, host {cpu_signature()}"
