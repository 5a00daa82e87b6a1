"""Random edits on the driver and random writes by tasks, against a model of the rule."""

import pytest
from engines import opened
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

# How each place is written in code, and its first value. The last four start empty, and can be filled.
PLACES = {
    "NUMBER": 1,
    "CONFIG['rate']": 1,
    "CONFIG['clip']": None,
    "CONFIG['inner'][0]": 1,
    "OPTIONS.level": 1,
    "Box.size": 1,
    "TABLE": None,
    "READY": False,
    "Box.cache": None,
    "EXTRA": None,
}
VARIABLES = ["NUMBER", "Box.size", "TABLE", "READY", "Box.cache", "EXTRA"]
INITIALIZED = {"CONFIG['rate']": 9, "OPTIONS.level": 9, "EXTRA": 9}
TEXT = f"""
import types
NUMBER, TABLE, READY, EXTRA = 1, None, False, None
CONFIG, OPTIONS = dict(rate=1, clip=None, inner=[1]), types.SimpleNamespace(level=1)
class Box: size, cache = 1, None
def task(writes):
    seen = [{", ".join(PLACES)}]
    for place, value in writes:
        scope = {{"value": value}}
        exec(place + " = value", globals(), scope)
        globals().update({{place: value}} if place in scope else {{}})
    return seen
def peek(): return TABLE
"""
places, values = st.sampled_from(list(PLACES)), st.sampled_from([1, 2, 3, None])
writes = st.lists(st.tuples(places, values), max_size=3)


class Model:
    """What the tasks of one worker see."""

    def __init__(self, initialized):
        self.driver, self.sent, self.initialized, self.filled = (
            dict(PLACES),
            dict(PLACES),
            dict(initialized),
            {},
        )

    def submit(self):
        if changed := [place for place in PLACES if self.driver[place] is not self.sent[place]]:
            self.initialized = {
                place: each for place, each in self.initialized.items() if place not in changed
            }
            self.sent, self.filled = dict(self.driver), {}

    def run(self, writes):
        seen = self.driver | self.initialized | self.filled
        changed = {place: each for place, each in dict(writes).items() if each is not seen[place]}
        fills = {
            place: each for place, each in changed.items() if place in VARIABLES and not self.driver[place]
        }
        if fills == changed:
            self.filled |= fills
        else:  # It overwrote something, so what it filled goes too.
            self.filled = {place: each for place, each in self.filled.items() if place not in fills}
        return list(seen.values())


class Session(RuleBasedStateMachine):
    def __init__(self, ex, code, model):
        super().__init__()
        self.ex, self.code, self.model = ex, code, model

    @rule(place=places, value=values)
    def edit_on_the_driver(self, place, value):
        self.code.task([(place, value)])
        self.model.driver[place] = value

    @rule(writes=writes)
    def submit(self, writes):
        self.model.submit()
        assert self.ex.submit(self.code.task, writes).result() == self.model.run(writes)

    @rule(batch=st.lists(writes, min_size=2, max_size=6))
    def map(self, batch):
        self.model.submit()
        assert list(self.ex.map(self.code.task, batch)) == list(map(self.model.run, batch))

    @rule()
    def peek_with_a_smaller_reach(self):
        self.submit([])
        assert self.ex.submit(self.code.peek).result() == self.model.run([])[list(PLACES).index("TABLE")]


@pytest.mark.parametrize("examples", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_tasks_see_what_the_rule_says(define, examples):
    code, model = define(TEXT), Model(INITIALIZED)
    with opened("pool", 1, initializer=code.task, initargs=(list(INITIALIZED.items()),)) as ex:
        chosen = settings(max_examples=examples, stateful_step_count=30, phases=[Phase.generate])
        run_state_machine_as_test(lambda: Session(ex, code, model), settings=chosen)
