import pytest
from engines import opened
from own_modules import Workspace

from safeexec._state import hooks


@pytest.fixture
def own(tmp_path):
    with Workspace(tmp_path / "modules") as workspace:
        yield workspace


@pytest.fixture(params=["script", "module"])
def define(request, own):
    """Runs a text as the user's code, of each kind."""
    return lambda text: own.define(request.param, text)


@pytest.fixture
def no_library_state(monkeypatch):
    """What other tests have registered with a library, such as flax, counts as in the reach of every task."""
    monkeypatch.setattr(hooks, "_hooks", [])


@pytest.fixture(scope="session")
def one():
    with opened("pool", 1) as ex:
        yield ex
