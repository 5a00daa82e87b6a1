"""A tiny process that cleans up after a driver that was killed. Run as a script, with no other imports.

Arguments: the driver's process id and its scratch folder. Each line of input adds (`+id`) or removes
(`-id`) a process group to kill. The end of the input means that the driver has finished, or died.
"""

import contextlib
import os
import select
import shutil
import signal
import sys


def main(driver: int, folder: str) -> None:
    groups: set[int] = set()
    pending = b""
    # Forks of the driver keep the pipe open after its death, so watch the parent's id too.
    while (alive := os.getppid() == driver) or select.select([0], [], [], 0)[0]:
        if alive and not select.select([0], [], [], 0.25)[0]:
            continue
        data = os.read(0, 4096)
        *lines, pending = (pending + data).split(b"\n")
        for number in map(int, filter(None, lines)):
            (groups.add if number > 0 else groups.discard)(abs(number))
        if not data:
            break
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    for _ in range(20):  # A dying worker may still add a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break


if __name__ == "__main__":
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    main(int(sys.argv[1]), sys.argv[2])
