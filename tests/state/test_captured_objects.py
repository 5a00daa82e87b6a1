"""A jit sees what its task writes to an object that the jit has captured."""

import functools
import warnings

import jax
import pytest
from probes import TraceLog
from samples import import_nnx

from safeexec._state.traces.object_uses import Found, Uses

pytestmark = pytest.mark.filterwarnings("error::safeexec.SafeExecWarning")

MODELS = """
    import dataclasses, functools, jax, numpy as np
    @dataclasses.dataclass
    class Options:
        shift: int = 0
    class Model:
        def __init__(self, size=2):
            self.rate, self.options, self.table, self.weights = 1, Options(), {"bias": 0}, np.zeros(size)
            self.history, self.params = [], 1
            self.step = WRAP
        def plain(self, params):
            log()
            return params * self.rate + self.options.shift + self.table["bias"] + self.weights[0]
        def read(self, _=None): return int(self.step(10))
        def set_rate(self, value):
            self.rate = value
            return self.read()
        def set_shift(self, value):
            self.options.shift = value
            return self.read()
        def set_entry(self, value):
            self.table["bias"] = value
            return self.read()
        def update(self, value):
            self.table.update(bias=value)
            return self.read()
        def fill(self, value):
            self.weights[0] = value
            return self.read()
        def by_name(self, value):
            setattr(self, "".join(["ra", "te"]), value)
            return self.read()
        def by_dict(self, value):
            self.__dict__.update(rate=value)
            return self.read()
        def by_helper(self, value):
            put(self.table, "bias", value)
            return self.read()
        def sometimes(self, value):
            if value != 1:
                self.rate = value
            return self.read()
        def train(self, value):
            self.params = self.step(self.params + value)
            self.history.append(self.params)
            return int(self.params)
    def put(table, key, value): table[key] = value
    def call(name, model, value): return getattr(model, name)(value)
    def set_rate(model, value):
        model.rate = value
        return model.read()
"""
WRAPS = {
    "method": "jax.jit(self.plain)",
    "closure": "jax.jit(lambda x: self.plain(x))",
    "partial": "jax.jit(functools.partial(Model.plain, self))",
    "nested": "jax.jit(jax.vmap(jax.jit(self.plain), None, axis_size=1)); self.step = unbatched(self.step)",
    "in the task": "Later(self.plain)",
}
HELPERS = """
    def unbatched(function): return lambda x: function(x)[0]
    class Later:
        def __init__(self, function): self.function = function
        def __call__(self, x): return jax.jit(self.function)(x)
"""
WRITES = [
    "set_rate",
    "set_shift",
    "set_entry",
    "update",
    "fill",
    "by_name",
    "by_dict",
    "by_helper",
    "sometimes",
]
VALUES = [1, 2, 1, 3]
SIZES = [2, pytest.param(20_000, marks=pytest.mark.slow)]


def models(define, wrap="method", log=int):
    code = define(MODELS.replace("WRAP", WRAPS[wrap]) + HELPERS)
    code.log = log
    return code


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "wrap", [w if w == "method" else pytest.param(w, marks=pytest.mark.slow) for w in WRAPS]
)
def test_a_method_sets_what_its_objects_jit_reads(one, define, wrap, write):
    code = models(define, wrap)
    model, local = code.Model(), [getattr(code.Model(), write)(each) for each in VALUES]
    assert one.submit(model.read).result() == 10
    assert [one.submit(getattr(model, write), each).result() for each in VALUES] == local
    assert list(one.map(getattr(model, write), VALUES)) == local
    assert one.submit(model.read).result() == 10


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("way", ["argument", "mapped", "handle", "variable"])
def test_however_the_object_reaches_the_task(one, define, way, size):
    code = models(define)
    model = code.Model(size)
    if way == "variable":
        exec("def task(value): return set_rate(MODEL, value)", vars(code))
        code.MODEL = model
        found = one.map(code.task, VALUES)
    elif way == "mapped":
        found = one.map(code.set_rate, [model] * 4, VALUES)
    else:
        task = functools.partial(code.set_rate, one.put(model) if way == "handle" else model)
        found = [one.submit(task, each).result() for each in VALUES]
    assert list(found) == [10, 20, 10, 30]


CLOSURES = """
    import jax, numpy as np
    def make(size):
        table, weights = {"scale": 1}, np.zeros(size)
        return table, weights, jax.jit(lambda x: x * table["scale"] + weights[0])
    def by_key(energy, table, value):
        table["scale"] = value
        return int(energy(10))
    def by_update(energy, table, value):
        table.update(scale=value)
        return int(energy(10))
    def by_index(energy, weights, value):
        weights[0] = 10 * value - 10
        return int(energy(10))
    def by_library(energy, weights, value):
        np.copyto(weights, 10 * value - 10)
        return int(energy(10))
    def by_operator(energy, weights, value):
        weights += 10 * value - 10
        return int(energy(10))
"""


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("write", ["by_key", "by_update", "by_index", "by_library", "by_operator"])
def test_an_argument_that_a_jits_closure_holds(one, define, write, size):
    code = define(CLOSURES)
    table, weights, energy = code.make(size)
    task, held = getattr(code, write), table if write in ("by_key", "by_update") else weights
    assert [one.submit(task, energy, held, each).result() for each in VALUES] == [10, 20, 10, 30]
    assert list(one.map(functools.partial(task, energy), [held] * 4, VALUES)) == [10, 20, 10, 30]


def test_a_chunk_is_one_task(one, define):
    code = define(CLOSURES + "    def last(value, energy, table): return by_key(energy, table, value)")
    table, _, energy = code.make(2)
    assert list(one.map(code.last, [2, 2, 3, 3], [energy] * 4, [table] * 4, chunksize=2)) == [20, 20, 30, 30]


@pytest.mark.parametrize("size", SIZES)
def test_an_operator_on_another_name_for_a_variable(one, define, size):
    code = define(
        f"""
        import jax, numpy as np
        WEIGHTS, STEPS = np.zeros({size}), 1
        energy = jax.jit(lambda: WEIGHTS[0] + STEPS)
        def task(value):
            weights = WEIGHTS
            weights += value
            return int(energy())
        """
    )
    assert [one.submit(code.task, each).result() for each in (0, 2, 0, 3)] == [1, 3, 1, 4]


@pytest.mark.parametrize("wrap", ["method", "closure"])
def test_writing_what_the_jit_does_not_read_traces_nothing(one, define, wrap, tmp_path):
    code = models(define, wrap, log := TraceLog(tmp_path))
    model = code.Model()
    assert [one.submit(model.train, each).result() for each in range(4)] == [1, 2, 3, 4]
    log.assert_once_per_process()


TRAINERS = """
    import functools, jax, jax.numpy as jnp, numpy as np, types
    class Base:
        def plain(self, x, state=None):
            log()
            x = jnp.mean(x) + (0 if state is None else state["params"])
            x = x * self.table.get("scale", 1) * getattr(self, "decay", 1)
            return times_rate(self, x) * self.table["rate"] * self.grid.sum()
    def times_rate(trainer, x): return x * trainer.options.rate
    class Trainer(Base):
        def __init__(self):
            self.table, self.grid = {"rate": 1, "calls": 0}, np.ones((1, 1))
            self.options, self.step = Options(), jax.jit(self.plain)
            self.mean = self.params = 0
        def plain(self, x): return super().plain(x)
        def settings(self): return self.table
        config = property(settings)
        def update(self, value): self.options.rate = value
    class Options:
        def __init__(self): self.rate = self.epochs = 1
    def override(holder, dotted, value):
        *way, name = dotted.split(".")
        setattr(functools.reduce(getattr, way, holder), name, value)
    def read(trainer): return int(trainer.step(10.0))
    def task(trainer, value):
        WRITE
        return read(trainer)
"""


@pytest.mark.parametrize(
    "write",
    [
        "trainer.update(value)",
        "trainer.decay = value",
        "trainer = Trainer.update(\n        trainer,\n        value) or trainer",
        "row = trainer.grid[0]; row *= value",
        "trainer.table['scale'] = value",
        "mine = trainer.table\n        if value > 5:\n            mine = {}\n        mine.update(rate=value)",
        "trainer.config['rate'] = value",
        "trainer.settings()['rate'] = value",
        "getattr(trainer, 'table')['rate'] = value",
        "getattr(trainer, 'update')(value)",
        "override(trainer, 'options.rate', value)",
        "flat = trainer.grid.reshape(-1); flat[0] = value",
        "object.__setattr__(trainer.options, 'rate', value)",
    ],
)
def test_roundabout_writes(one, define, write):
    code = define(TRAINERS.replace("WRITE", write))
    code.log, trainer = int, code.Trainer()
    assert [one.submit(code.task, trainer, each).result() for each in VALUES] == [10, 20, 10, 30]
    assert one.submit(code.read, trainer).result() == 10


@pytest.mark.parametrize(
    "write",
    [
        "trainer.params = trainer.mean = value",
        "trainer.options.epochs = value",
        "trainer.table['calls'] += 1",
        "mine = dict(trainer.table); mine['rate'] = value",
        "record = types.SimpleNamespace(); record.rate = value",
        "rate = trainer.table['rate']; rate *= value",
        "mine = trainer.table\n        mine = dict(mine)\n        mine.update(rate=value)",
        "mine = trainer.grid; mine = mine.copy(); mine[0] = value",
        "total = trainer.grid[0, 0]; total += value",
        "size = trainer.grid.shape[0]; size -= value",
        "trainer.table['seed'] = trainer.step_count = value",
    ],
)
def test_writes_that_only_look_like_those_trace_nothing(one, define, write, tmp_path):
    code = define(TRAINERS.replace("WRITE", write))
    code.log, trainer = (log := TraceLog(tmp_path)), code.Trainer()
    assert {one.submit(code.task, trainer, each).result() for each in VALUES} == {10}
    log.assert_once_per_process()


@pytest.mark.parametrize("write", ["layer.kernel[...] = 2 * layer.kernel[...]", "dropout.eval()"])
def test_a_captured_model_of_nnx(one, write):
    nnx = import_nnx()

    def make():
        layer = nnx.Linear(1, 8, rngs=nnx.Rngs(0))
        dropout = nnx.Dropout(1.0 if "eval" in write else 0.0)
        scope = {"jax": jax}
        exec(
            "def make(layer, dropout):\n"
            "    step = jax.jit(lambda x: dropout(layer(x)).sum())\n"
            "    return layer, dropout, step\n"
            f"def task(layer, dropout, step):\n    {write}\n    return float(step(jax.numpy.ones(1)))",
            scope,
        )
        return scope["task"], *scope["make"](layer, dropout)

    local, *arguments = make()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nnx variable")
        assert one.submit(*make()).result() == pytest.approx(local(*arguments))


class Strict:
    """A config that raises `KeyError` for whatever it lacks."""

    __slots__ = ("table",)

    def __init__(self, table):
        object.__setattr__(self, "table", table)

    def __getattr__(self, name):
        return self.table[name]

    def __setattr__(self, name, value):
        self.table[name] = value

    def __reduce__(self):
        return Strict, (self.table,)


def test_a_config_with_its_own_attribute_methods(one):
    config = Strict({"rate": 1})
    step = jax.jit(lambda: getattr(config, "".join("rate")))

    def task(value):
        config.rate = value
        return int(step())

    def by_argument(config, value):
        config.rate = value
        return int(step())

    for each in (task, functools.partial(by_argument, config)):
        assert [one.submit(each, value).result() for value in VALUES] == VALUES


def test_many_objects_and_long_functions_cost_few_steps(define):
    lines = "".join(f"\n            x{k + 1} = abs(x{k})" for k in range(400))
    code = define(
        f"""
        class Particle:
            def kick(self, others):
                for other in others:
                    self.speed += other.force(self)
            def force(self, other): return 1
        def task(particles, x0):{lines}
            for each in particles:
                each.kick(particles)
        """
    )
    particles = [code.Particle() for _ in range(1000)]
    uses = Uses(enters_jits=False, wanted={id(particles[500])})
    uses.call(Found(code.task), {0: [Found(particles)]})
    assert any(each.holder is particles[500] and each.name == "speed" for each in uses.writes)
    assert len(uses.writes) < 50
