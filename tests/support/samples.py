"""Calls that go wrong on raw executors. Each maker returns a function and its arguments, all made afresh."""

import abc
import collections.abc
import dataclasses
import datetime
import enum
import functools
import typing
import weakref

import jax
import jax.numpy as jnp
import numpy as np

X = np.float32([0.5, -1.0, 2.0])
SAMPLES = {}


def sample(maker):
    SAMPLES[maker.__name__] = maker
    return maker


def import_nnx():
    import pytest

    return pytest.importorskip("flax.nnx", exc_type=ImportError, reason="flax.nnx lags behind this JAX")


@sample
def static_and_donated_arguments():
    def f(x, n, *, mode):
        return x**n if mode == "power" else x

    jitted = jax.jit(f, static_argnums=1, static_argnames="mode", donate_argnums=0)
    return lambda x: jitted(jnp.array(x), 3, mode="power"), X


@sample
def jits_at_depth():
    inner = jax.jit(lambda x: x + 1)
    outer = jax.jit(lambda x: inner(x) * 2)
    return functools.partial(lambda table, g, x: g(table["f"][0](x)), {"f": [outer]}), inner, X


@sample
def transforms_over_and_under():
    loss = jax.checkpoint(jax.jit(lambda x: jnp.sin(x) ** 2), policy=jax.checkpoint_policies.dots_saveable)
    return jax.vmap(jax.jit(jax.value_and_grad(loss))), X


@sample
def jacobians():
    return jax.jit(jax.jacfwd(jax.jacrev(lambda x: jnp.prod(x)))), X


@sample
def custom_derivatives():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (clipped(x), None), lambda _, g: (jnp.clip(g, -1, 1),))
    steep = jax.custom_jvp(jax.jit(lambda x: x))
    steep.defjvps(lambda t, out, x: 7 * t)
    return jax.jit(jax.grad(lambda x: 5 * clipped(steep(x)))), 1.0


@sample
def pmap():
    return jax.pmap(lambda x, n: jax.lax.psum(x, "i") * n, "i", static_broadcasted_argnums=1), X[None], 3


@sample
def device_and_shardings():
    device = jax.devices()[0]
    mesh = jax.sharding.Mesh(np.array([device]), ("d",))
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    mapped = jax.shard_map(lambda x: 2 * x, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    jitted = jax.jit(mapped, in_shardings=sharding, out_shardings=sharding)
    return lambda x: jax.device_put(jitted(x), device), X


@sample
def library_objects():
    parts = jnp.cumsum, jax.nn.relu, jax.nn.silu, jnp.add.reduce, jax.lax.neg_p.bind, jnp.float16
    return lambda x: [part(x) for part in parts], X


@sample
def weak_types_keys_and_odd_dtypes():
    def f(weak, key, half):
        return weak * half, jax.random.split(key), jnp.sin(weak)

    return f, jnp.asarray(2.0), jax.random.key(3, impl="rbg"), jnp.ones(2, jnp.bfloat16)


@sample
def recursive_jits():
    @functools.partial(jax.jit, static_argnames="n")
    def even(x, n=3):
        return x if n == 0 else odd(x + 1, n - 1)

    @functools.partial(jax.jit, static_argnums=1)
    def odd(x, n):
        return -x if n == 0 else even(2 * x, n=n - 1)

    return lambda x: (even(x), odd(x, 2)), X


@sample
def jitted_method():
    class Base(abc.ABC):
        @abc.abstractmethod
        def scale(self): ...

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.weights = X

        def scale(self):
            return 3.0

        @functools.cached_property
        def offset(self):
            return 1.0

        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return self.scale() * self.weights * x + Model.other(x)

        other = staticmethod(jax.jit(lambda x: -x))

    return Model().apply, X


@sample
def registered_pytrees():
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["name"])
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: float
        name: str = "p"

    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, item):
            self.item = item

        def tree_flatten(self):
            return (self.item,), None

        @classmethod
        def tree_unflatten(cls, _, items):
            return cls(*items)

    class Keyed:
        def __init__(self, item):
            self.item = item

    jax.tree_util.register_pytree_with_keys(
        Keyed,
        lambda k: ([(jax.tree_util.GetAttrKey("item"), k.item)], None),
        lambda _, items: Keyed(*items),
        lambda k: ([k.item], None),
    )

    class Row(typing.NamedTuple):
        left: typing.Any
        right: typing.Any = None

    def f(tree):
        return jax.tree.map_with_path(lambda path, x: x * len(jax.tree_util.keystr(path)), tree)

    return jax.jit(f), Row(Point(X), [Box(X), Keyed(X)])


@sample
def classes_with_hooks():
    class Meta(type):
        def __new__(cls, name, bases, body, *, factor=1, **options):
            return super().__new__(cls, name, bases, body | {"scale": factor * body["scale"]}, **options)

    class Base(metaclass=Meta):
        scale, seen = 1, []

        def __init_subclass__(cls, *, offset):
            cls.offset = offset
            cls.seen.append(cls.__name__)

    class Layer(Base, factor=2, offset=5):
        scale = 3

    def task(layer, x):
        type(Base)("Late", (Base,), {"scale": 0}, offset=0)
        assert layer.seen.pop() == "Late"
        return x * layer.scale + layer.offset + len(layer.seen)

    return task, Layer(), X


@sample
def settings_as_decorators_and_by_name():
    from jax import enable_x64

    @jax.numpy_dtype_promotion("standard")
    @jax.default_matmul_precision("highest")
    def norm(x):
        assert jax.config.jax_default_matmul_precision == "highest"
        return x @ x

    def task(x):
        with enable_x64(True):
            return jitted(x), np.asarray(jnp.zeros(2))

    jitted = jax.jit(norm)
    return task, X


@sample
def enums_and_sentinels():
    class Mode(enum.Enum):
        UP = 1.0
        DOWN = -1.0

        def apply(self, x):
            return self.value * x

    absent = object()
    jitted = jax.jit(lambda x, mode, y: mode.apply(x) if y is absent else x, static_argnums=(1, 2))
    return jitted, X, Mode.DOWN, absent


@sample
def equinox_module():
    import equinox as eqx

    class Net(eqx.Module):
        layer: eqx.nn.Linear
        power: int = eqx.field(static=True, default=2)

        def __call__(self, x):
            return jnp.sum(self.layer(x) ** self.power)

    model = Net(eqx.nn.Linear(3, 2, key=jax.random.key(0)))
    return eqx.filter_jit(eqx.filter_grad(lambda m, x: m(x))), model, X


@sample
def flax_linen_module():
    from flax import linen, struct

    class Net(linen.Module):
        width: int = 2

        @linen.compact
        def __call__(self, x):
            return linen.Dense(self.width)(x)

    class State(struct.PyTreeNode):
        params: dict
        steps: int = struct.field(pytree_node=False, default=2)

    net = Net()
    step = jax.jit(lambda s, x: s.replace(params=Net(s.steps).apply(s.params, x) + net.apply(s.params, x)))
    return step, State(net.init(jax.random.key(0), X)), X


@sample
def flax_nnx_module():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.layer(x)

    return nnx.jit(lambda model, x: model(x)), Net(), X


@sample
def memoised_helpers():
    @functools.lru_cache
    def multiplier(n):
        return jax.jit(lambda x: n * x) if n < 3 else multiplier(n - 1)

    return lambda x: multiplier(4)(x), X


@sample
def numba_functions():
    import numba

    square = numba.njit(lambda x: x * x)
    total = numba.njit("float32(float32[:])")(lambda x: square(x).sum())
    halve = numba.vectorize(lambda x: x // 2)
    return lambda x: (total(x), halve(np.arange(4))), X


@sample
def closures_that_share_a_variable():
    count = 0

    def bump():
        nonlocal count
        count += 1

    def read():
        return count

    return (lambda: -read() + (bump(), read())[1],)


@sample
def scan_inside_the_task():
    def body(carry, x):
        return carry * x + 1, carry

    return lambda xs: jax.lax.scan(body, 1.0, xs), X


@sample
def exported_function_and_integer_cotangent():
    exported = jax.export.export(jax.jit(lambda x, n: x * n + 1))(1.0, 2)
    return jax.jit(jax.grad(lambda x, n: exported.call(x, n), argnums=(0, 1), allow_int=True)), 1.0, 2


@sample
def constant_slices():
    def f(x):
        return x[1:3], x[None, ::2][:1, 1:], (lambda: x[:-1])()

    return jax.jit(f), X


@sample
def virtual_subclasses():
    class Operator(abc.ABC):  # noqa: B024
        pass

    @collections.abc.Sequence.register
    @Operator.register
    class Sparse:
        pass

    Operator.register(complex)
    return lambda x: [
        isinstance(x, Operator),
        isinstance(x, collections.abc.Sequence),
        isinstance(1j, Operator),
    ], Sparse()


@sample
def subclasses_of_descriptors():
    class observable(property):
        def __init__(self, getter, unit):
            super().__init__(getter)
            self.unit = unit

    class factory(classmethod):
        pass

    class once(functools.cached_property):
        pass

    class Atom:
        gap = observable(lambda self: 1.5, unit=2)
        make = factory(lambda cls: cls())
        mass = once(lambda self: 4.0)

    return lambda cls: (cls.make().gap, cls.gap.unit, cls().mass), Atom


@sample
def enums_with_constructors():
    class Labelled(float, enum.Enum):
        def __new__(cls, label, size):
            member = float.__new__(cls, size)
            member._value_, member.size_ = label, size
            return member

    class Spin(Labelled):
        HALF = "half", 0.5
        ALSO_HALF = "half", 0.5

    class Site(tuple, enum.Enum):
        EDGE = 1, 2

        def __init__(self, *args):
            self.count = len(self)

    class Bits(enum.Flag):
        def __new__(cls, shift):
            member = object.__new__(cls)
            member._value_ = 1 << shift
            return member

        LOW, HIGH = 0, 3

    class Day(datetime.date, enum.Enum):
        FIRST = 2020, 1, 2

        def __init__(self, *args):
            self.label = args[0]

    def task(spin, bits):
        spins = 2 * spin, spin.size_, spin is Spin("half") is Spin.ALSO_HALF
        return spins, Site.EDGE[1] + Site.EDGE.count, (bits | Bits.LOW).value, Day.FIRST.day + Day.FIRST.label

    return task, Spin.HALF, Bits.HIGH


@sample
def function_checked_by_jaxtyping():
    import beartype
    from jaxtyping import Array, Float, jaxtyped

    @jax.jit
    @jaxtyped(typechecker=beartype.beartype)
    def total(x: Float[Array, " n"]) -> Float[Array, ""]:  # noqa: F722
        return x.sum()

    return total, X


@sample
def weak_references():
    class Owner:
        size = 3

    owner = Owner()
    alive, dead = weakref.ref(owner), weakref.ref(Owner())
    return lambda held: (alive() is held, alive().size, dead() is None), owner


@sample
def single_dispatch():
    describe = functools.singledispatch(lambda x: 0)
    describe.register(float, lambda x: 1)
    describe(1.0), describe("text")
    return lambda x: (describe(x), describe("text")), 2.0
