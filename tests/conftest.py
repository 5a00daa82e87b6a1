import contextlib
import gc
import hashlib
import signal

import pytest
from engines import BACKENDS, PROCESS_BACKENDS, opened
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# A background job inherits it as ignored and hands that on, but submitit cancels a local job with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


SLOW_SHARES = 12


def pytest_addoption(parser):
    parser.addoption("--share", metavar="SEED", help=f"run one test in {SLOW_SHARES}, chosen by this text")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as slow the cases that a `slow_on` marker picks, and applies `--share`."""
    if seed := config.getoption("--share"):
        digests = {item: hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest() for item in items}
        items[:] = [item for item in items if int.from_bytes(digests[item]) % SLOW_SHARES == 0]
    for item in items:
        case = item.callspec.id.split("-") if hasattr(item, "callspec") else []
        for marker in item.iter_markers("slow_on"):
            if set(marker.args) & set(case) and marker.kwargs.get("unless") not in case:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spares each full collection a walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps the executors that tests share out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAFEEXEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_cache(session_cache, tmp_path_factory, monkeypatch):
    """No test finds what another has compiled."""
    monkeypatch.setenv("SAFEEXEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared_executors():
    """Starting workers and importing JAX in them is slow, so tests that do no harm share them."""

    with contextlib.ExitStack() as stack:
        running = {}

        def get(backend):
            if backend not in running:
                running[backend] = stack.enter_context(opened(backend, cache=False))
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
