import contextlib
import re

import pytest
from engines import BACKENDS, PROCESS_BACKENDS, opened
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Costly repeats, mostly on a further back end, that would take the default run past its time limit.
SLOW = [
    r"test_(transfer|settings|properties|scale|compiled_once|program|sweep\w*|tnoptimizer\w*)\.py.*\[spawn",
    r"test_transfer\.py.*\[(loky|dask)-(numba|flax|equinox)",
    r"test_loops\.py.*\[(spawn|loky|dask)-(?!function\])",
    r"test_same_answer_and_no_second_trace\[loky",
    r"test_(properties|scale|state_machine|devices)\.py.*\[(dask|loky\])",
    r"test_a_thousand_programs",
    r"test_from_a_jupyter_kernel\[others",
    r"test_ends_as_low_as_global_lbfgs.*\[(8-[234]|6-[34])",
    r"test_peps_with_truncation",
    r"test_(physical_problems|circuit_target|operators_bound\w*|optimisers)\[pool",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(re.search(pattern, item.nodeid) for pattern in SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_executors():
    """Starting workers and importing JAX in them is slow, so tests that do no harm share them."""

    with contextlib.ExitStack() as stack:
        running = {}

        def get(backend):
            if backend not in running:
                running[backend] = stack.enter_context(opened(backend))
            return running[backend]

        yield get


@pytest.fixture(scope="session", params=BACKENDS)
def ex(request, shared_executors):
    """Two workers on each back end."""
    return shared_executors(request.param)


@pytest.fixture(scope="session", params=PROCESS_BACKENDS)
def remote(request, shared_executors):
    """Two workers on each back end that pickles."""
    return shared_executors(request.param)


@pytest.fixture(scope="session")
def pool(shared_executors):
    return shared_executors("pool")
