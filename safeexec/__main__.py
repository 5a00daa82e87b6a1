"""`python -m safeexec` checks an installation, and exits with 1 if something that users need is broken."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator

import safeexec

_REQUIRED = ("jax", "jaxlib", "numpy", "cloudpickle", "loky")
_OPTIONAL = ("quimb", "numba", "distributed", "joblib")
_WORKER_SECONDS = 120
_OK, _REDUCED, _BROKEN = "ok", "reduced", "BROKEN"

Finding = tuple[str, str, str]  # a verdict, its subject and the details


def _versions() -> Iterator[Finding]:
    yield _OK, "safeexec", safeexec.__version__
    yield _OK, "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            yield _OK, name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield (_BROKEN, name, "not installed") if name in _REQUIRED else ("absent", name, "optional")


def _devices() -> Iterator[Finding]:
    import jax

    yield _OK, "devices", ", ".join(f"{device.platform}:{device.id}" for device in jax.devices())


def _capabilities() -> Iterator[Finding]:
    from safeexec._jax import compat

    for each in compat.CAPABILITIES.values():
        if each.fault is None:
            yield _OK, each.name, ""
        else:
            yield _BROKEN if each.essential else _REDUCED, each.name, f"{each.cost} ({each.fault})"


def _worker() -> Iterator[Finding]:
    import jax
    import numpy as np

    power = jax.jit(lambda x, n: (x**n).sum(), static_argnums=1)
    values = jax.numpy.asarray(np.arange(4, dtype=np.float32))
    with safeexec.pool(1) as ex:
        results = [ex.submit(power, values, 2).result(_WORKER_SECONDS) for _ in range(2)]
        traces = ex.stats().traces
    right = all(isinstance(result, jax.Array) and result == 14 for result in results)
    verdict = _BROKEN if not right else _OK if traces == 1 else _REDUCED
    yield verdict, "a jit on a worker", f"2 calls gave {results[0]} and {results[1]}, with {traces} trace(s)"


_CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "Versions": _versions,
    "Devices": _devices,
    "Capabilities that rest on JAX's internals": _capabilities,
    "Workers": _worker,
}


def _findings(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:
        yield _BROKEN, type(error).__name__, str(error)


def main() -> int:
    argparse.ArgumentParser("python -m safeexec", description=__doc__).parse_args()
    verdicts = set()
    for title, check in _CHECKS.items():
        print(title)
        for verdict, subject, details in _findings(check):
            print(f"  {verdict:8} {subject:22} {details}".rstrip(), flush=True)
            verdicts.add(verdict)
    if verdicts & {_BROKEN, _REDUCED}:
        print("Not everything works. Mend what is named above, upgrade safeexec, or use an older JAX.")
    else:
        print("Everything works.")
    return int(_BROKEN in verdicts)


if __name__ == "__main__":
    sys.exit(main())
