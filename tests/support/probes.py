"""Tasks that workers can import, and ways to see what they did."""

import collections
import os
import re
import signal
import time
from pathlib import Path


class TraceLog:
    """Call it inside a jitted function, where it runs only while JAX traces."""

    def __init__(self, folder):
        self.path = Path(folder, "traces")
        self.path.touch()

    def __call__(self, name="f"):
        with self.path.open("a") as file:
            print(os.getpid(), name, file=file)

    def counts(self):
        return collections.Counter(self.path.read_text().splitlines())

    def assert_once_per_process(self):
        assert set(self.counts().values()) == {1}, self.counts()


def announce(folder, name):
    draft = Path(folder, f"draft-{name}")
    draft.write_text(str(os.getpid()))
    draft.rename(Path(folder, f"started-{name}"))


def hold(folder, name, value=None):
    """Say that the task has started, then wait until `release` is called."""
    announce(folder, name)
    deadline = time.monotonic() + 120
    while not Path(folder, "released").exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    return name if value is None else value


def holders(folder):
    """The processes that have reached `hold`."""
    return [int(path.read_text()) for path in sorted(Path(folder).glob("started-*"))]


def release(folder):
    Path(folder, "released").touch()


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def die_once(folder):
    try:
        Path(folder, "died").touch(exist_ok=False)
    except FileExistsError:
        return "survived"
    die()


def evict():
    from safeexec._serialize.loading import blob_cache

    blob_cache.shared().evict()


def identity(value):
    return value


def spin(folder):
    """Say that the task has started, then never return, nor let another thread run."""
    announce(folder, "spinner")
    re.match("(a+)+$", "a" * 60 + "b")


def count_runs(folder, name="runs"):
    """How often this has been called, this call included."""
    with Path(folder, name).open("a") as file:
        file.write("x")
        return file.tell()


def echo(token, seconds):
    """Returns its token, or raises it if that ends in a multiple of 7."""
    time.sleep(seconds)
    if token[-1] % 7 == 0:
        raise KeyError(token)
    return token
