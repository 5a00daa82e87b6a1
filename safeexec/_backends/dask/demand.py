"""Showing dask's scheduler the tasks that wait on the driver."""

import math
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

_MAX_SHOWN = 2000
# No worker has this resource, so a placeholder never runs.
_NOWHERE = {"safeexec-waiting": 1}


def new_key(name: str) -> str:
    """dask groups tasks, and estimates their duration, by what comes before the first hyphen."""
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '', name) or 'safeexec'}-{uuid.uuid4().hex}"


class Demand:
    """A placeholder for each waiting task, under its function's name. An adaptive cluster grows by them."""

    def __init__(self, client: Any, no_workers_timeout: float | None) -> None:
        self._client = client
        # The scheduler would fail the placeholders after its timeout, so they are made anew before that.
        self._lifetime = math.inf if no_workers_timeout is None else no_workers_timeout / 2
        self._renewed = time.monotonic()
        self._shown: dict[str, list[Any]] = {}
        self._before: Mapping[str, int] = {}

    def show(self, waiting: Mapping[str, int]) -> None:
        """Tasks count from the second call that finds them, so that a short burst costs nothing."""
        before, self._before, room = self._before, waiting, _MAX_SHOWN
        if time.monotonic() - self._renewed > self._lifetime:
            self._renewed = time.monotonic()
            for shown in self._shown.values():
                while shown:
                    shown.pop().release()
        for name in {**waiting, **self._shown}:
            wanted = min(waiting.get(name, 0), before.get(name, 0), room)
            room -= wanted
            shown = self._shown.setdefault(name, [])
            if (missing := wanted - len(shown)) > 0:
                keys = [new_key(name) for _ in range(missing)]
                shown += self._client.map(int, range(missing), key=keys, resources=_NOWHERE)
            while len(shown) > wanted:
                shown.pop().release()
            if not shown:
                del self._shown[name]
