"""No two tasks draw the same numbers, and a seeded script repeats however its tasks are dealt out."""

import random
import re
import statistics
import sys
import time

import jax
import numpy as np
import pytest
from engines import opened
from samples import import_nnx

import safeexec
from safeexec._state.random_numbers import numbering

pytestmark = [
    pytest.mark.slow_on("spawn", "loky", "dask"),
    pytest.mark.filterwarnings("error::safeexec.SafeExecWarning"),
]

SPLIT = "jax.random.key_data(sub)[0]"
# For each: what defines it, what seeds it, and the statement that sets `x`.
SOURCES = {
    "numpy": ("np.random.seed(0)", "np.random.seed(1)", "x = np.random.normal()"),
    "numpy by an alias": ("from numpy.random import normal", "np.random.seed(1)", "x = normal()"),
    "imported inside": ("", "np.random.seed(1)", "import numpy.random as npr; x = npr.rand()"),
    "random": ("random.seed(0)", "random.seed(1)", "x = random.gauss()"),
    "random by an alias": ("from random import random as uniform", "random.seed(1)", "x = uniform()"),
    "Generator": ("", "RNG = np.random.default_rng(1)", "x = RNG.normal()"),
    "its children": ("", "RNG = np.random.default_rng(1)", "x = RNG.spawn(1)[0].normal()"),
    "SeedSequence": (
        "",
        "RNG = np.random.SeedSequence(1)",
        "x = np.random.default_rng(RNG.spawn(2)[1]).normal()",
    ),
    "RandomState": ("RNG = np.random.RandomState()", "RNG.seed(1)", "x = RNG.normal()"),
    "Random": ("RNG = random.Random()", "RNG.seed(1)", "x = RNG.random()"),
    "in an object": (
        "class A: pass\nBOX = A()",
        "BOX.all = [np.random.default_rng(1)]",
        "x = BOX.all[0].normal()",
    ),
    "in a closure": (
        "def make(rng): return lambda: rng.normal()",
        "RNG = make(np.random.default_rng(1))",
        "x = RNG()",
    ),
    "key": ("", "KEY = jax.random.key(1)", f"KEY, sub = jax.random.split(KEY); x = {SPLIT}"),
    "raw key": ("", "KEY = jax.random.PRNGKey(1)", "KEY, sub = jax.random.split(KEY); x = sub[0]"),
    "key split by an alias": (
        "from jax.random import split as sp",
        "KEY = jax.random.key(1)",
        f"KEY, sub = sp(KEY); x = {SPLIT}",
    ),
    "key in a tuple split by an alias": (
        "import functools\nsp = functools.partial(jax.random.split, num=2)",
        "KEY = jax.random.key(1), 0",
        f"new, sub = sp(KEY[0]); KEY = new, KEY[1]; x = {SPLIT}",
    ),
    "key replaced by a helper": (
        "def following(key): return jax.random.wrap_key_data(jax.random.bits(key, (2,)))",
        "KEY = jax.random.key(1)",
        f"sub = KEY = following(KEY); x = {SPLIT}",
    ),
    "key in a dict": (
        "S = {}",
        "S['k'] = jax.random.key(1)",
        f"S['k'], sub = jax.random.split(S['k']); x = {SPLIT}",
    ),
    "key under a computed name": (
        "S, NAME = {}, 'k'",
        "S['k'] = jax.random.key(1)",
        f"S[NAME], sub = jax.random.split(S[NAME]); x = {SPLIT}",
    ),
    "key in a named tuple": (
        "import collections\nS = collections.namedtuple('S', 'key step')",
        "KEY = S(jax.random.key(1), 0)",
        f"new, sub = jax.random.split(KEY.key); KEY = KEY._replace(key=new); x = {SPLIT}",
    ),
    "key behind an alias": (
        "S = [{}]\ndef state(): return S[0 + len(S) - 1]",
        "S[0]['k'] = jax.random.key(1)",
        f"s = state(); s['k'], sub = jax.random.split(s['k']); x = {SPLIT}",
    ),
    "key in a loop": (
        "S = {'a': {}}",
        "S['a']['k'] = jax.random.key(1)",
        f"for _, s in S.items(): s['k'], sub = jax.random.split(s['k']); x = {SPLIT}",
    ),
    "key behind an index": (
        "S = [{}]",
        "S[0]['k'] = jax.random.key(1)",
        f"S[0]['k'], sub = jax.random.split(S[0]['k']); x = {SPLIT}",
    ),
    "key that an object is given": (
        "S = {}\nclass A:\n def __init__(self, s): self.s = s\n"
        " def next(self):\n  self.s['k'], sub = jax.random.split(self.s['k'])\n  return sub",
        "S['k'] = jax.random.key(1)",
        f"sub = A(S).next(); x = {SPLIT}",
    ),
    "key that only a library splits": (
        "import optax\nNOISE = optax.add_noise(1.0, 0.0, jax.random.key(1))",
        "KEY = NOISE.init(0.0)",
        "x, KEY = NOISE.update(jax.numpy.zeros(()), KEY)",
    ),
    "key in a library's state among others": (
        "import optax\nNOISE = optax.chain(optax.add_noise(1.0, 0.0, jax.random.key(1)), optax.scale(2))\n"
        "def step(s):\n x, new = NOISE.update(jax.numpy.zeros(()), s['opt'])\n return x, dict(s, opt=new)",
        "KEY = dict(opt=NOISE.init(0.0))",
        "x, KEY = step(KEY)",
    ),
    "key in an optimiser in a train state": (
        "import optax\nfrom flax.training.train_state import TrainState\nTX = optax.noisy_sgd(1.0, key=1)",
        "KEY = TrainState.create(apply_fn=None, params={'w': 0.0}, tx=TX)",
        "KEY = KEY.apply_gradients(grads={'w': jax.numpy.ones(())}); x = KEY.params['w']",
    ),
    "batch of raw keys": (
        "",
        "KEY = jax.random.split(jax.random.PRNGKey(1), 3)",
        f"both = jax.vmap(jax.random.split)(KEY); KEY, sub = both[:, 0], both[0, 1]; x = {SPLIT}",
    ),
    "key that is updated": (
        "S = {}",
        "S['k'] = jax.random.key(1)",
        f"new, sub = jax.random.split(S['k']); S.update(k=new); x = {SPLIT}",
    ),
    "key in a carry": (
        "def step(c):\n n, k = c\n k, sub = jax.random.split(k)\n return (n + 1, k), sub",
        "KEY = 0, jax.random.key(1)",
        f"KEY, sub = step(KEY); x = {SPLIT}",
    ),
    "key in a rebuilt dict": (
        "from jax.random import split as two\ndef following(k): return two(k)",
        "KEY = dict(rate=1, k=jax.random.key(1))",
        f"new, sub = following(KEY['k']); KEY = {{'rate': 2, 'k': new}}; x = {SPLIT}",
    ),
    "keys in a rebuilt list": (
        "",
        "KEY = [jax.random.key(1)]",
        f"KEY = [jax.random.fold_in(each, 1) for each in KEY]; sub = KEY[0]; x = {SPLIT}",
    ),
    "key in an object": (
        "class A:\n def next(self):\n  self.key, sub = jax.random.split(self.key)\n  return sub\nBOX = A()",
        "BOX.key = jax.random.key(1)",
        f"sub = BOX.next(); x = {SPLIT}",
    ),
}
TEXT = """
import random, jax, numpy as np
{}
def seed():
    global RNG, KEY
    {}
def draw(_):
    global KEY
    {}
    return float(x)
"""


def distinct(draws):
    return len(set(draws)) == len(draws)


@pytest.mark.slow_on("script", unless="numpy")
@pytest.mark.parametrize("source", SOURCES)
def test_tasks_differ_and_repeat(pool, one, define, source):
    code = define(TEXT.format(*SOURCES[source]))
    code.seed()
    local = code.draw(0)
    code.seed()
    singly = [future.result() for future in [pool.submit(code.draw, 0) for _ in range(12)]]
    after = code.draw(0)
    assert singly[0] == local
    assert distinct([*singly, after])
    for ex in (one, pool):
        code.seed()
        assert [*ex.map(code.draw, range(5)), *ex.map(code.draw, range(7))] == singly
        assert code.draw(0) == after


def test_draws_inside_a_library(remote, one, define):
    code = define(
        "import numpy as np, scipy.stats\nnp.random.seed(0)\ndef draw(_): return scipy.stats.norm.rvs()"
    )
    np.random.seed(1)
    singly = [future.result() for future in [remote.submit(code.draw, 0) for _ in range(20)]]
    assert distinct(singly)
    assert np.random.normal() == np.random.RandomState(1).normal()
    np.random.seed(1)
    assert list(one.map(code.draw, range(20))) == singly


def test_tasks_that_draw_nothing_leave_the_drivers_streams_alone(pool):
    class Model:
        def __init__(self):
            self.weight = np.random.normal()

        def apply(self, x):
            return self.weight * np.random.default_rng(x).normal() * jax.random.normal(jax.random.key(x))

    model = Model()
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert list(pool.map(model.apply, range(3))) == list(map(model.apply, range(3)))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_arguments_and_handles(remote):
    def draw(rng):
        return rng.normal()

    rng = np.random.default_rng(0)
    handle = remote.put(rng)
    assert distinct([*remote.map(draw, [rng] * 3), *remote.map(lambda _: handle.normal(), range(20))])
    seeded_alike = [np.random.default_rng(0) for _ in range(3)]
    assert list(remote.map(draw, seeded_alike)) == [draw(np.random.default_rng(0))] * 3
    there, here = np.random.default_rng(1), np.random.default_rng(1)
    for _ in range(3):
        x, there = remote.submit(lambda rng: (draw(rng), rng), there).result()
        assert x == draw(here)


def test_a_key_that_is_only_read_stays(pool, define):
    code = define(
        """
        import jax
        FIXED = KEY = jax.random.key(0)
        def read(_): return float(jax.random.normal(jax.random.split(FIXED)[1]))
        def split(_):
            global KEY
            KEY, sub = jax.random.split(KEY)
            return read(0)
        def peek(_): return jax.random.key_data(KEY).tolist()
        """
    )
    assert {*pool.map(code.read, range(4)), *pool.map(code.split, range(4))} == {code.read(0)}
    assert list(pool.map(code.peek, range(4))) == [code.peek(0)] * 4


def test_a_key_that_is_set_but_not_from_itself_stays(one, define):
    code = define(
        """
        import jax
        KEY, STATE = jax.random.key(1), (jax.random.key(2), 0)
        def default(_):
            global KEY
            if KEY is None:
                KEY = jax.random.key(0)
            return float(jax.random.normal(KEY))
        def put_back(_):
            global KEY
            old, KEY = KEY, jax.random.key(0)
            KEY = old
            return float(jax.random.normal(KEY))
        def count(_):
            global STATE
            STATE = STATE[0], STATE[1] + 1
            return float(jax.random.normal(STATE[0]))
        def hand_on(_):
            global STATE
            STATE = jax.device_put(STATE)
            return float(jax.random.normal(STATE[0]))
        """
    )
    for task in (code.default, code.put_back, code.count, code.hand_on):
        local = task(0)
        assert {*one.map(task, range(3)), task(0)} == {local}


@pytest.mark.parametrize(
    "override",
    [
        "CONFIG = dataclasses.replace(CONFIG, rate=2)",
        "CONFIG = dataclasses.replace(CONFIG, **given)",
        "CONFIG = Config(float('rate=2'.split('=')[1]), CONFIG.key)",
        "TABLE = {**TABLE, 'rate': TABLE['rate'] * 2}",
        "TABLE = dict(rate=2, key=TABLE['key'])",
        "for name in given: TABLE[name] = float(given[name])",
        "name, value = 'rate=2'.split('='); TABLE[name] = value",
        "EDGES = jax.numpy.flip(EDGES)[::-1, ::-1]",
    ],
)
def test_a_key_beside_what_the_task_overrides_stays(one, define, override):
    code = define(
        f"""
        import dataclasses, jax
        @dataclasses.dataclass(frozen=True)
        class Config:
            rate: float
            key: object
        def Model(key): return float(jax.random.normal(key))
        CONFIG, TABLE = Config(1, jax.random.key(1)), dict(rate=1, key=jax.random.key(2))
        EDGES = jax.numpy.ones((3, 2), "uint32")
        def trial(given):
            global CONFIG, TABLE, EDGES
            {override}
            first, _ = jax.random.split(CONFIG.key)
            return Model(key=first), Model(key=jax.random.split(TABLE["key"])[1]), int(EDGES.sum())
        """
    )
    found = list(one.map(code.trial, [{"rate": 2}] * 3))
    assert found == [code.trial({"rate": 2})] * 3


@pytest.mark.parametrize(
    "split",
    [
        "KEY, sub = jax.random.split(KEY)",
        "KEY = sub = jr.fold_in(KEY, 1)",
        "from jax.random import split; KEY, sub = split(KEY)",
        "KEY, sub = following(KEY)",
        "STATE['key'], sub = jr.split(STATE['key'])",
        "sub = SAMPLER.next()",
    ],
)
def test_a_key_that_is_held_as_a_numpy_array(one, define, split):
    code = define(
        f"""
        import jax, jax.random as jr, numpy as np
        def restored(seed): return np.asarray(jax.random.PRNGKey(seed))
        def following(key): return jax.random.split(key)
        class Sampler:
            def next(self):
                self.key, sub = jax.random.split(self.key)
                return sub
        KEY, STATE, SAMPLER, FIXED = restored(0), dict(key=restored(0)), Sampler(), restored(1)
        SAMPLER.key, PAIR = restored(0), np.array([3, 4], "uint32")
        def draw(_):
            global KEY, PAIR
            {split}
            PAIR, = np.split(PAIR, 1)
            return float(jax.random.normal(sub)), PAIR.tolist(), jr.split(FIXED).tolist()
        def reset():
            global KEY
            KEY = STATE["key"] = SAMPLER.key = restored(0)
        """
    )
    local, pair, fixed = code.draw(0), code.PAIR, code.FIXED
    code.reset()
    found = [one.submit(code.draw, 0).result(), *one.map(code.draw, range(3))]
    assert found[0] == local
    assert distinct([each[0] for each in found])
    assert all(each[1:] == local[1:] for each in found)
    assert code.PAIR is pair
    assert code.FIXED is fixed


def test_a_rebuilt_value_that_holds_itself_is_searched_once(one, define):
    code = define(
        """
        import jax
        STATE = dict(key=jax.random.key(0))
        STATE["children"] = [dict(parent=STATE) for _ in range(300)]
        def draw(_):
            global STATE
            new, sub = jax.random.split(STATE["key"])
            STATE = dict(STATE, key=new)
            return float(jax.random.normal(sub))
        """
    )
    assert distinct(list(one.map(code.draw, range(3))))


@pytest.mark.slow_on("script")
def test_a_key_that_only_shares_its_name_with_a_split_one_stays(pool, define):
    code = define(
        """
        import types, jax
        CONFIG, START = types.SimpleNamespace(key=jax.random.key(0)), {"key": jax.random.key(1)}
        LAZY = None
        class Trainer:
            def __init__(self, key): self.key = key
            def step(self):
                self.key, sub = jax.random.split(self.key)
                return float(jax.random.normal(sub))
        def advance(state):
            state["key"], sub = jax.random.split(state["key"])
            return float(jax.random.normal(sub))
        def trial(given):
            global LAZY
            if LAZY is None:
                LAZY = types.SimpleNamespace(key=jax.random.key(2))
            state = dict(START)
            steps = [Trainer(each.key).step() for each in (CONFIG, LAZY, given)]
            return steps, advance(state)
        """
    )
    found = list(pool.map(code.trial, [code.CONFIG] * 3))
    assert found == [code.trial(code.CONFIG)] * 3
    assert (code.CONFIG.key, code.START["key"]) == (jax.random.key(0), jax.random.key(1))


def test_an_object_that_splits_its_own_key(pool):
    class Sampler:
        def __init__(self):
            self.key = jax.random.key(0)

        def draw(self):
            self.key, sub = jax.random.split(self.key)
            return float(jax.random.normal(sub))

        def peek(self):
            return float(jax.random.normal(self.key))

    sampler = Sampler()
    assert {pool.submit(sampler.peek).result() for _ in range(2)} == {Sampler().peek()}
    draws = [pool.submit(sampler.draw).result(), *pool.map(Sampler.draw, [sampler] * 3)]
    assert distinct(draws)
    assert draws[0] == Sampler().draw()


def test_each_object_that_may_split_its_key_is_a_generator(pool, one, define):
    code = define(
        """
        import jax
        class Sampler:
            def __init__(self, seed): self.key = jax.random.key(seed)
            def draw(self):
                self.key, sub = jax.random.split(self.key)
                return float(jax.random.normal(sub))
        def task(i): return ALL[i].draw()
        """
    )
    runs = []
    for ex in (one, pool):
        code.ALL = [code.Sampler(0), code.Sampler(1)]
        runs.append([*ex.map(code.task, [0, 0, 1, 1]), code.task(0), code.task(1)])
    assert runs[0] == runs[1]
    assert distinct(runs[0])
    assert runs[0][0] == code.Sampler(0).draw()


def test_drawing_does_not_load_a_model_again(one, define):
    code = define(
        """
        import os, numpy as np
        RNG, MODEL = np.random.default_rng(0), None
        def draw():
            global MODEL
            MODEL = MODEL or os.urandom(8)
            return MODEL, RNG.normal()
        """
    )
    models, draws = zip(*(one.submit(code.draw).result() for _ in range(4)), strict=True)
    assert len(set(models)) == 1
    assert distinct(draws)


def test_nnx_rngs(pool, define):
    nnx = import_nnx()
    code = define("def draw(_): return float(RNGS.normal(()))")

    def run():
        code.RNGS = nnx.Rngs(0)
        dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        masks = pool.map(lambda layer: tuple(layer(np.ones(64)).tolist()), [dropout] * 3)
        return [*pool.map(code.draw, range(6)), *masks]

    draws = run()
    assert distinct(draws)
    assert (draws[0], draws) == (float(nnx.Rngs(0).normal(())), run())


def test_a_seed_sequence_and_a_key_beside_a_split_one_stay_the_same_seed(pool, define):
    code = define(
        "import jax, numpy as np\nSEED = np.random.SeedSequence(0)\n"
        "KEYS = {'drop': jax.random.key(0), 'init': jax.random.key(1)}\n"
        "def read(_): return np.random.default_rng(SEED).normal(), float(jax.random.normal(KEYS['init']))\n"
        "def draw(name):\n KEYS[name], sub = jax.random.split(KEYS[name]); SEED.spawn(1)\n"
        " return float(jax.random.normal(sub))"
    )
    before = code.read(0)
    assert distinct([*pool.map(code.draw, ["drop"] * 4), *pool.map(code.draw, ["drop"] * 4)])
    assert {code.read(0), *pool.map(code.read, range(4))} == {before}


def test_seeding_random_again_repeats_what_a_library_draws(pool):
    runs = []
    for _ in range(2):
        random.seed(5)
        runs.append([pool.submit(lambda: statistics.NormalDist().samples(1)).result()[0] for _ in range(3)])
    assert runs[0] == runs[1]
    assert distinct(runs[1])
    local = random.Random(5)
    assert [random.random() for _ in range(700)] == [local.random() for _ in range(700)]


MADE = """
import collections, functools, random, types, numpy as np
BY_DEFAULT = collections.defaultdict(lambda: random.Random(0))
RNG = W = KEY = None
READY, RNGS, STATE = False, {{}}, types.SimpleNamespace(rng=None)
class Sampler:
    def __init__(self, seed=0): self.seed, self.rng = seed, None
    def draw(self, _=None):
        if self.rng is None:
            self.rng = np.random.default_rng(self.seed)
        return self.rng.normal()
    @functools.cached_property
    def other(self): return random.Random(0)
SAMPLER = Sampler()
@functools.cache
def cached(seed=0): return np.random.default_rng(seed)
def closure(rng=None):
    def draw():
        nonlocal rng
        if rng is None: rng = random.Random(0)
        return rng.random()
    return draw
def fill(table):
    if not table:
        table[0] = random.Random(0)
    return table[0]
def task(i):
    global RNG, W, KEY, READY, MISSING
    {}
    return float(x), W
"""
# Each sets `x`. What it draws into `W` is part of the setup.
SETUPS = {
    "global": "if RNG is None:\n RNG = np.random.default_rng(0)\n W = RNG.normal()\nx = RNG.normal()",
    "else": "if RNG is not None:\n x = 0\nelse:\n RNG = random.Random(0)\nx = RNG.random()",
    "or": "RNG = RNG or random.Random(0)\nx = RNG.random()",
    "missing": "try: MISSING\nexcept NameError: MISSING = random.Random(0)\nx = MISSING.random()",
    "part": "if STATE.rng is None: STATE.rng = random.Random(0)\nx = STATE.rng.random()",
    "self": "x = SAMPLER.draw()",
    "self in a fill": "if RNG is None: RNG = Sampler()\nx = RNG.draw()",
    "closure in a fill": "if RNG is None: RNG = closure()\nx = RNG()",
    "by key": "if i % 3 not in RNGS: RNGS[i % 3] = random.Random(i % 3)\nx = RNGS[i % 3].random()",
    "by name": "if 'rng' not in RNGS: RNGS['rng'] = random.Random(0)\nx = RNGS['rng'].random()",
    "setdefault": "rng = RNGS.setdefault(i % 3, random.Random(i % 3))\nx = rng.random()",
    "setdefault and a draw": "x = RNGS.setdefault(i % 3, random.Random(i % 3)).random()",
    "setdefault on several lines": "x = RNGS.setdefault(\n i % 3,\n random.Random(i % 3),\n).random()",
    "setdefault twice": (
        "x, _ = [RNGS.setdefault(0, random.Random(0)).random(), "
        "RNGS.setdefault(1, random.Random(1)).random()][::1 if i % 2 else -1]"
    ),
    "or and a draw": "x = (RNG := RNG or random.Random(0)).random()",
    "or around a draw": "W = W or RNGS.setdefault(0, random.Random(0)).random()\nx = RNGS[0].random()",
    "handed on": "x = fill(RNGS).random()",
    "defaultdict": "x = BY_DEFAULT[0].random()",
    "cached_property": "x = SAMPLER.other.random()",
    "cache": "x = cached(i % 3).normal()",
    "cache in a fill": "if W is None: W = cached().normal()\nx = cached().normal()",
    "seeded": "if not READY:\n random.seed(0)\n W, READY = random.random(), True\nx = random.random()",
    "key": "import jax\nif KEY is None: KEY = jax.random.PRNGKey(0)\nKEY, (x, _) = jax.random.split(KEY)",
    "import": "import $outer as outer\nx = outer.rng.normal()\nassert outer.V == outer.RIGHT",
    "seeded at an import": "import $seeded\nx = np.random.normal() + random.random()",
}


def draws_of(ex, task):
    return [*(each.result() for each in [ex.submit(task, i) for i in range(6)]), *ex.map(task, range(12))]


@pytest.mark.slow_on("script", unless="global")
@pytest.mark.parametrize("setup", SETUPS)
def test_generators_that_each_worker_makes(pool, one, own, define, setup, monkeypatch):
    own.write("held", "import numpy as np\nrng = np.random.default_rng(0)\nrng.normal()")
    own.write(
        "outer", "from $held import *\nV, RIGHT = rng.normal(), np.random.default_rng(0).normal(size=2)[1]"
    )
    own.write("seeded", "import random, numpy as np\nnp.random.seed(0); random.seed(0)")
    statements = re.sub(r"\$(\w+)", lambda found: own.name(found[1]), SETUPS[setup])
    code, runs = define(MADE.format(statements.replace("\n", "\n    "))), []
    for ex in (one, pool):
        monkeypatch.setattr(numbering._counters, "by_name", {})  # as in a new run
        runs.append(draws_of(ex, code.task))
        assert ex.submit(sys.gettrace).result() is None
    draws, constants = zip(*runs[0], strict=True)
    assert distinct(draws)
    assert len(set(constants)) == 1
    assert runs[0] == runs[1]
    assert runs[0][0] == code.task(0)


def test_a_setup_that_makes_its_generator_under_another_name(pool, one, define):
    code = define(
        "from numpy.random import default_rng as make\nRNG = None\n"
        "def task(_):\n global RNG\n if RNG is None:\n  RNG = make(0)\n return RNG.normal()"
    )
    assert distinct([*draws_of(one, code.task), *draws_of(pool, code.task)])


def test_an_argument_that_makes_its_generator_when_it_needs_it(pool, define):
    code = define(MADE.format("x = 0"))
    shared, apart = code.Sampler(), [code.Sampler(seed) for seed in range(4)]
    assert list(pool.map(code.Sampler.draw, apart)) == [each.draw() for each in apart]
    draws = draws_of(pool, shared.draw)
    assert distinct(draws)
    assert draws[0] == shared.draw()


def test_a_generator_that_each_task_seeds_stays_as_seeded(one, define):
    statements = "RNG = random.Random(i); cached(i); SAMPLER.draw(); x = RNG.random() + Sampler(i).draw()"
    task = define(MADE.format(statements)).task
    assert list(one.map(task, range(5))) == list(map(task, range(5)))


SEEDED = """
import functools, random, types, numpy as np
CONFIG, ENVS, LAST, RNG = types.SimpleNamespace(seed=0, rate=0), {}, {}, None
class Model:
    def __init__(self, seed): self.seed, self.w = seed, None
    def fit(self):
        if self.seed is None:
            self.seed = 42
        if self.seed >= 0:
            np.random.seed(self.seed)
        return np.random.rand()
    def fit_once(self):
        if self.w is None:
            np.random.seed(self.seed)
            self.w = np.random.rand()
        return self.w, np.random.rand()
    @functools.cached_property
    def data(self):
        np.random.seed(self.seed)
        return np.random.rand()
    def score(self): return self.data, np.random.rand()
def of_a_new_model(seed): return Model(seed).fit_once(), Model(seed + 1).score()
def of_a_fill(seed):
    LAST["seed"] = seed
    if LAST["seed"] is not None:
        np.random.seed(LAST["seed"])
    return np.random.rand()
@functools.cache
def loader(seed): return np.random.default_rng(seed)
@functools.cache
def seeding(seed): np.random.seed(seed)
def env(name, seed):
    if (name, seed) not in ENVS:
        ENVS[name, seed] = random.Random(seed)
    return ENVS[name, seed]
def by_cache(seed, episode=0): return loader(seed).random()
def by_seeding(seed, episode=0): seeding(seed); return np.random.rand()
def by_dict(seed, episode=0): return env("train", seed).random()
def by_constant(i): return loader(3).random()
def by_remainder(i): i = i % 3; return loader(i).random()
def by_sum(seed): return loader(seed + 1).random()
def by_config():
    global RNG
    if RNG is None:
        RNG = np.random.default_rng(CONFIG.seed)
    return RNG.random() + 0 * CONFIG.rate
@functools.cache
def dataset(): np.random.seed(0)
def after_loading(): dataset(); return np.random.rand()
"""


@pytest.fixture
def seeded(define, monkeypatch):
    monkeypatch.setattr(numbering._counters, "by_name", {})
    return define(SEEDED)


def test_a_seed_under_an_if_that_fills_nothing_lasting_stands(one, seeded):
    for method in ("fit", "fit_once", "score"):
        found = [one.submit(getattr(seeded.Model(1), method)).result() for _ in range(3)]
        assert found == [getattr(seeded.Model(1), method)()] * 3
    for task in (seeded.of_a_new_model, seeded.of_a_fill):
        assert list(one.map(task, [1, 1, 2])) == list(map(task, [1, 1, 2]))
    shared = seeded.Model(1)
    assert distinct([one.submit(shared.fit_once).result() for _ in range(3)])


@pytest.mark.slow_on("script")
@pytest.mark.parametrize("name", ["by_cache", "by_seeding", "by_dict"])
def test_the_first_task_with_each_key_gets_the_local_numbers(one, pool, seeded, name):
    task, seeds, runs = getattr(seeded, name), [1, 1, 0, 2, 0, 2, 1], []
    for ex in (one, pool):
        numbering._counters.by_name.clear()
        runs.append([*ex.map(task, seeds, range(7)), *(ex.submit(task, seed=n).result() for n in (3, 3))])
    assert runs[0] == runs[1]
    assert distinct(runs[0])
    assert [runs[0][n] for n in (0, 2, 3, 7)] == [task(seed) for seed in (1, 0, 2, 3)]


@pytest.mark.parametrize("name", ["by_constant", "by_remainder"])
def test_an_argument_that_only_equals_the_key_is_not_taken_for_it(one, seeded, name):
    assert distinct(list(one.map(getattr(seeded, name), [4, 3, 1, 0, 2])))


def test_a_key_that_the_task_computes_gives_independent_draws_that_repeat(one, pool, seeded):
    runs = []
    for ex in (one, pool):
        numbering._counters.by_name.clear()
        runs.append(list(ex.map(seeded.by_sum, [1, 1, 0, 2, 0, 2])))
    assert runs[0] == runs[1]
    assert distinct(runs[0])
    assert runs[0][0] == seeded.by_sum(1)


def test_objects_that_make_their_generators_are_counted_apart(one, define):
    code = define(
        """
        import random
        class Noise:
            def __init__(self, seed): self.seed, self.rng = seed, None
            def draw(self):
                if self.rng is None:
                    self.rng = random.Random(self.seed)
                return self.rng.random()
        class Dice:
            def __init__(self, seed): self.seed, self.rng = seed, None
            def roll(self):
                if self.rng is None:
                    self.rng = random.Random(self.seed)
                return self.rng.random()
        NOISE, OTHER, DICE = Noise(0), Noise(1), Dice(2)
        def noise(): return NOISE.draw()
        def other(): return OTHER.draw()
        def dice(): return DICE.roll()
        """
    )
    tasks = code.noise, code.other, code.dice
    first = [one.submit(task).result() for task in tasks]
    code.NOISE.seed = 3
    second = [one.submit(task).result() for task in tasks]
    assert distinct(first + second)
    assert [second[0], *first[1:]] == [task() for task in tasks]


def test_a_setup_starts_again_when_the_driver_changes_its_seed(one, seeded):
    for seed in (0, 1, 0):
        seeded.CONFIG.seed, draws = seed, []
        for seeded.CONFIG.rate in range(3):
            draws.append(one.submit(seeded.by_config).result())
        assert draws[0] == np.random.default_rng(seed).random()
        assert distinct(draws)


def test_the_drivers_later_seed_counts_for_more_than_a_setups(one, pool, seeded):
    draws = [one.submit(seeded.after_loading).result() for _ in range(3)]
    numbering._counters.by_name.clear()
    assert list(one.map(lambda _, task=seeded.after_loading: task(), range(3))) == draws
    assert draws[0] == np.random.RandomState(0).rand()
    for ex, seed in ((one, 5), (pool, 6), (pool, 5)):
        np.random.seed(seed)
        assert ex.submit(seeded.after_loading).result() == np.random.RandomState(seed).rand()


INITIALIZED = """
import random, types, numpy as np
RNG, GIVEN = np.random.default_rng(7), None
STATE = types.SimpleNamespace(rng=None, size=1)
def start(given):
    global RNG, GIVEN
    RNG, GIVEN, STATE.rng = np.random.default_rng(0), given, random.Random(0)
    np.random.seed(0)
def task(_): return RNG.normal(), GIVEN.normal(), STATE.rng.random(), np.random.normal()
"""


@pytest.mark.slow_on("script")
@pytest.mark.parametrize("backend", ["pool", "loky"])
@pytest.mark.usefixtures("no_library_state")
def test_generators_that_an_initializer_seeds(define, backend):
    code, runs = define(INITIALIZED), []
    for workers in (1, 2):
        np.random.seed(workers)
        with opened(backend, workers, initializer=code.start, initargs=(np.random.default_rng(1),)) as ex:
            ex.submit(abs, 1).result()
            runs.append(draws_of(ex, code.task))
            np.random.seed(5)  # The driver's change counts for more than the initializer's.
            assert ex.submit(code.task, 0).result()[-1] == np.random.RandomState(5).normal()
    assert all(map(distinct, zip(*runs[0], strict=True)))
    assert runs[0] == runs[1]
    code.start(np.random.default_rng(1))
    assert runs[0][0] == code.task(0)


def test_a_modules_python_generator_of_random_numbers_is_refused(pool, own):
    code = own.define(
        "module",
        "import random\ndef stream():\n r = random.Random(0)\n while True: yield r.random()\n"
        "G = stream()\ndef draw(): return next(G)",
    )
    with pytest.raises(safeexec.SendError, match="Python generator"):
        pool.submit(code.draw).result()


@pytest.mark.slow
def test_dask_and_overlapping_tasks_take_nothing_from_a_tasks_stream():
    import emcee

    def slow_draw(_):
        time.sleep(0.6)  # The worker sends a heartbeat meanwhile.
        return random.random()

    def chain(_):
        sampler = emcee.EnsembleSampler(4, 1, lambda x: -(x[0] ** 2))
        return sampler.run_mcmc(np.arange(4.0)[:, None], 50).coords.sum()

    with opened("dask", workers=1, threads=2) as ex:
        random.seed(0)
        local = random.random()
        for _ in range(3):
            random.seed(0)
            assert ex.submit(slow_draw, 0).result() == local
        assert distinct([each.result() for each in [ex.submit(chain, n) for n in range(8)]])
