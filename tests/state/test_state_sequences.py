"""Any sequence of edits, reloads, rebindings and deaths leaves a task with the local call's answer."""

import importlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from engines import opened
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from own_modules import Workspace

pytestmark = pytest.mark.filterwarnings("error::safeexec.SafeExecWarning")

TEXTS = {
    "kit.base": """
        import threading
        LOCK, X, ITEMS = threading.Lock(), {}, [0]
        class Model:
            depth = {}
            def value(self): return "method", {}, self.depth, X
        def read(k={}):
            with LOCK: return "function", {}, k, X, list(ITEMS)
    """,
    "kit.top": """
        from . import base
        from .base import ITEMS, Model, read
        X = base.X + {}
        class Child(Model):
            depth = {}
        def run(k={}):
            return {}, {}, k, X, list(ITEMS), read(), base.read(), Child().value(), base.Model().value()
    """,
}
modules, numbers = st.sampled_from(list(TEXTS)), st.integers(0, 2)


class Session(RuleBasedStateMachine):
    def __init__(self, ex, folder):
        super().__init__()
        self.ex, self.deaths = ex, 0
        self.own = Workspace(Path(tempfile.mkdtemp(dir=folder))).__enter__()
        self.own.write("kit.__init__", "")
        self.modules = {name: self.own.load(name, text.format(*[0] * 5)) for name, text in TEXTS.items()}
        self.base, self.top = self.modules.values()
        self.pending = []

    @rule(name=modules, values=st.lists(numbers, min_size=5, max_size=5), reload=st.booleans())
    def edit(self, name, values, reload):
        self.own.write(name, TEXTS[name].format(*values))
        if reload:
            self.reload(name)

    @rule(name=modules)
    def reload(self, name):
        importlib.reload(self.modules[name])

    @rule(name=modules, value=numbers)
    def rebind(self, name, value):
        self.modules[name].X = value

    @rule(name=modules, value=numbers)
    def change_in_place(self, name, value):
        self.modules[name].ITEMS[0] = value

    @rule(name=modules, value=numbers)
    def set_on_a_class(self, name, value):
        self.modules[name].Model.depth = value

    @rule(name=modules, value=numbers)
    def patch(self, name, value):
        self.modules[name].read = lambda: ("patched", value)

    @precondition(lambda self: not self.deaths)
    @rule()
    def kill_a_worker(self):
        self.collect()
        self.deaths += 1
        os.kill(self.ex.submit(os.getpid).result(), signal.SIGKILL)

    @rule(way=st.sampled_from(["run", "read", "closure", "method"]))
    def submit(self, way):
        top = self.top
        tasks = {
            "run": top.run,
            "read": self.base.read,
            "closure": lambda: top.run(1),
            "method": top.Child().value,
        }
        self.pending += [(self.ex.submit(tasks[way]), tasks[way]()) for _ in range(2)]

    @rule()
    def collect(self):
        pending, self.pending = self.pending, []
        assert [future.result(60) for future, _ in pending] == [expected for _, expected in pending]

    def teardown(self):
        try:
            self.submit("run")
            self.collect()
        finally:
            self.own.__exit__()


@pytest.mark.slow
@pytest.mark.parametrize("examples", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_every_result_is_the_local_one(examples, tmp_path):
    with opened("pool", retries=2) as ex:
        chosen = settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
        run_state_machine_as_test(lambda: Session(ex, tmp_path), settings=chosen)


@pytest.mark.parametrize("change", ["reload", "patch"])
def test_an_imported_name_keeps_its_object_when_the_original_name_gets_another(pool, tmp_path, change):
    session = Session(pool, tmp_path)
    session.submit("run")
    session.edit("kit.base", [1] * 5, reload=True) if change == "reload" else session.patch("kit.base", 1)
    pending = pool.submit(session.top.run)
    assert pending.result()[5] != pending.result()[6]
    session.teardown()


@pytest.mark.parametrize("how", ["reload", "rebind"])
def test_a_value_derived_from_a_changed_setting_is_not_taken_for_the_workers_own(tmp_path, how):
    with opened("pool", 1) as ex:
        session = Session(ex, tmp_path)
        session.rebind("kit.base", 1)
        session.reload("kit.top") if how == "reload" else session.rebind("kit.top", 1)
        session.submit("method")  # It imports both modules, and does not reach the derived value.
        assert ex.submit(session.top.run).result()[3] == 1
        session.teardown()
