"""Assertions and small tools that several test files share."""

import contextlib
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import jax
import numpy as np
import probes

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
GOLDEN = ROOT / "tests" / "golden"


def assert_same(actual, expected):
    """Equal in pytree structure, dtype and, to rounding, value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert getattr(left, "dtype", type(left)) == getattr(right, "dtype", type(right))
        if isinstance(right, jax.Array) and jax.dtypes.issubdtype(right.dtype, jax.dtypes.prng_key):
            left, right = jax.random.key_data(left), jax.random.key_data(right)
        left, right = np.asarray(left), np.asarray(right)
        assert left.shape == right.shape
        if right.dtype.kind in "fc":
            tolerance = 50 * np.finfo(right.dtype).eps
            np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(left, right)


def _python_path():
    return os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))


def start_script(source, folder, *args, name="script.py", env=(), launcher=(), flags=(), **options):
    """Start `source` as a user's script. It can import the modules of this folder."""
    (folder / name).write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [*launcher, sys.executable, *flags, name, *map(str, args)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": _python_path()} | dict(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_script(source, folder, *args, timeout=200, **options):
    """Run `source` as a user's script and return what it printed."""
    with start_script(source, folder, *args, **options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output


def run_notebook(cells, folder):
    """Run `cells` in a real Jupyter kernel and return the content of each message that it put out."""
    from jupyter_client import KernelManager

    manager, printed = KernelManager(transport="ipc"), []
    manager.connection_file = str(folder / "kernel.json")
    manager.ip = str(folder / "k")
    manager.start_kernel(env=os.environ | {"PYTHONPATH": _python_path(), "IPYTHONDIR": str(folder)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=100)
        for cell in cells:
            reply = client.execute_interactive(cell, output_hook=lambda m: printed.append(m["content"]))
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return printed


def until(condition, seconds=60):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def on_every_worker(ex, task, folder):
    """Run `task` once on each of two workers, by holding one until the other has started."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    futures = [ex.submit(lambda name=name: (probes.hold(folder, name), task())[1]) for name in "ab"]
    try:
        until(lambda: len(probes.holders(folder)) == 2 or any(future.done() for future in futures))
    finally:
        probes.release(folder)
    return [future.result() for future in futures]


def occupy(ex, folder, workers=2):
    """Futures of tasks that hold `workers` workers until `probes.release(folder)`."""
    held = [ex.submit(probes.hold, folder, name) for name in range(workers)]
    until(lambda: len(probes.holders(folder)) == workers)
    return held


def hide_files(ex):
    """Make the workers of `ex` as unable to see the driver's files as those of another host."""
    ex.submit(int).result()
    folder = ex._dispatcher.folder
    os.rename(folder, f"{folder}-hidden")


@contextlib.contextmanager
def ctrl_c_at(step):
    """Raise KeyboardInterrupt at the `step`th point in safeexec's code where Python could handle a signal."""
    countdown, struck = iter(range(step, -1, -1)), []

    def strike(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("safeexec")
        if event in ("call", "c_return") and is_ours and next(countdown, None) == 0:
            struck.append(True)
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        yield struck
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
