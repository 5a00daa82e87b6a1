"""Ahead-of-time objects, which no longer hold their function and so travel as machine code."""

import sys
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable

from safeexec._errors import LoadError, SendError
from safeexec._jax import compat
from safeexec._system.tables import IdentityTable
from safeexec._system.this_process import cpu_signature

ADVICE = "Send the jit instead: it compiles once on the workers"

# Serialising an executable that was itself loaded leaves out its machine code.
_loaded: IdentityTable[tuple[bytes, dict[str, Any]]] = IdentityTable(4096)


class _CompiledLowering(jax.stages.Lowered):
    """What a `Lowered` is on a worker: its text, and the executable that the driver compiled from it."""

    def __init__(self, compiled: Any, text: str) -> None:
        self._compiled, self._text = compiled, text
        self.args_info, self.out_tree = compiled.args_info, compiled.out_tree

    def compile(self, compiler_options: Any = None, **options: Any) -> Any:
        if compiler_options or any(options.values()):
            raise LoadError(f"A Lowered object arrives compiled, so it takes no options. {ADVICE}.")
        return self._compiled

    def as_text(self, *args: Any, **options: Any) -> str:
        return self._text

    def cost_analysis(self) -> Any:
        return self._compiled.cost_analysis()


def machine_signature(backend: str | None = None) -> str:
    """What two machines must share before one runs the other's executables."""
    device = jax.local_devices(backend=backend)[0]
    return f"jaxlib {jaxlib.version.__version__} on {device.device_kind}, host {cpu_signature()}"


def take_apart(stage: Any) -> tuple[bytes, dict[str, Any]]:
    if arrived_as := _loaded.get(stage):
        return arrived_as
    lowered = isinstance(stage, jax.stages.Lowered)
    try:
        compiled = stage.compile() if lowered else stage
        data, in_tree, out_tree = serialize_executable.serialize(compiled)
        devices = compiled.runtime_executable().local_devices()
    except Exception as error:
        raise SendError(f"JAX cannot serialise this executable ({error}). {ADVICE}") from error
    platform = devices[0].platform
    if platform == "cpu" and sys.platform == "linux" and b"_fusion" in data and b"\x7fELF" not in data:
        raise SendError(
            f"it came from JAX's persistent cache, so JAX will not give its machine code. {ADVICE}"
        )
    return data, {
        "trees": (in_tree, out_tree),
        "platform": platform,
        "devices": [device.id for device in devices],
        "machine": machine_signature(platform),
        "text": stage.as_text() if lowered else None,
    }


def load(data: bytes, options: dict[str, Any]) -> Any:
    platform = options["platform"]
    try:
        here, available = machine_signature(platform), {d.id: d for d in jax.devices(platform)}
    except RuntimeError:
        here, available = machine_signature(), {}
    if here != options["machine"] or not available.keys() >= set(options["devices"]):
        raise LoadError(
            f"This executable was compiled for {options['machine']}, devices {options['devices']}, and "
            f"cannot run on {here}, devices {list(available)}. {ADVICE}."
        )
    compat.initialise_lapack()
    devices = [available[number] for number in options["devices"]]
    in_tree, out_tree = options["trees"]
    try:
        compiled = serialize_executable.deserialize_and_load(data, in_tree, out_tree, platform, devices)
    except Exception as error:
        raise LoadError(f"JAX cannot load this executable ({error}). {ADVICE}.") from error
    _loaded.put(compiled, (data, options | {"text": None}))
    if options["text"] is None:
        return compiled
    lowered = _CompiledLowering(compiled, options["text"])
    _loaded.put(lowered, (data, options))
    return lowered
