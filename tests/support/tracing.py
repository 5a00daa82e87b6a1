"""Counts which workers trace."""

import contextlib


@contextlib.contextmanager
def traced_once_per_worker(ex, at_least=0):
    """Yield a function that runs one task and waits for it. No worker may trace in more than one."""
    tracers = []

    def submit(function, *args):
        before = {worker: usage.traces for worker, usage in ex.stats().workers.items()}
        result = ex.submit(function, *args).result()
        tracers.extend(w for w, usage in ex.stats().workers.items() if usage.traces != before.get(w, 0))
        return result

    yield submit
    assert at_least <= len(tracers) == len(set(tracers))
