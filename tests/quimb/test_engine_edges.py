"""At zeros, infinities, branch cuts and extreme sizes, the engine gives JAX's answer if that is finite."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import read_function
from jax import lax

from safeexec.quimb._autodiff import Graph, gradients, make_plan

ANY = {
    "abs": abs,
    "angle": jnp.angle,
    "conj": lambda x: jnp.log(x.conj()),
    "padded": lambda x: jnp.log(jnp.pad(x, 1)[1:-1]),
    "half power": lambda x: x**0.5,
    "reciprocal": lambda x: 1 / x,
    **{f"power {n}": partial(lax.integer_pow, y=n) for n in (-7, -2, -1, 0, 1, 3, 40)},
    "powers from an array": lambda x: x ** (np.arange(x.size, dtype="int32") % 5 - 2),
    **{f.__name__: f for f in (lax.sqrt, lax.rsqrt, lax.exp, lax.log, lax.sin, lax.cos, lax.square)},
}
REAL = {
    **{
        name: getattr(lax, name)
        for name in ("log1p", "expm1", "tan", "tanh", "sinh", "cosh", "asin", "acos", "atan", "logistic")
    },
    **{
        f"{step.__name__} of a root": lambda x, step=step: x + step(jnp.sqrt(x))
        for step in (jnp.ceil, jnp.floor, jnp.round, lax.round, jnp.sign, jnp.trunc)
    },
    "integer part of a root": lambda x: jnp.sqrt(x).astype("int32").astype(x.dtype) + x,
    "saturated": lambda x: x.astype("int8").astype(x.dtype) + x.astype("uint8").astype(x.dtype),
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "clamp": lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(1)),
}
ANY_PAIR = {"div": lax.div, "pow": lax.pow, "mul": lax.mul}
REAL_PAIR = {"atan2": lax.atan2, "max": lax.max, "min": lax.min, "rem": lax.rem, "hypot": jnp.hypot}


def edges(dtype, few=False):
    """The largest have fourth powers that are still in range. Beyond that JAX is finite but wrong."""
    large = float(np.finfo(dtype).max) ** 0.24
    sizes = [0.0, 1.0, 2.5, large] if few else [0.0, 0.5, 1.0, 2.5, 4.0, 1 / large, large, np.inf]
    reals = [*sizes, *(-size for size in sizes)]
    if np.dtype(dtype).kind == "f":
        return np.array(reals, dtype)
    finite = [x for x in reals if np.isfinite(x)]
    return np.array([complex(*pair) for pair in itertools.product(finite, repeat=2)], dtype)


def check(function, *arrays):
    def with_slopes(*xs):
        value, pull_back = jax.vjp(function, *xs)
        return value, *pull_back(jnp.ones_like(value))

    with jax.enable_x64(True):
        expected = list(map(np.asarray, jax.jit(with_slopes)(*arrays)))
        graph = Graph()
        nodes = [graph.input(array.shape, array.dtype) for array in arrays]
        (value,) = read_function(function, *nodes)
        (folded,) = read_function(function, *map(graph.constant, arrays))
        outputs = [folded, value, *gradients([value], nodes)]
    results = make_plan(nodes, outputs).load(cache=False)(*arrays)
    limits = np.finfo(arrays[0].dtype)
    names = ["constant", "value", "slope", "second slope"]
    for name, ours, theirs in zip(names, results, [expected[0], *expected], strict=False):
        with np.errstate(all="ignore"):
            is_close = abs(ours - theirs) <= limits.eps**0.5 * abs(theirs) + limits.tiny**0.9
        is_wrong = np.isfinite(theirs) & np.isfinite(expected[0]) & ~is_close
        assert not is_wrong.any(), (name, [each[is_wrong][:6] for each in (*arrays, ours, theirs)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("name", ANY | ANY_PAIR)
@pytest.mark.slow_on("float32", "float64", "complex64")
def test_functions_of_any_numbers(name, dtype):
    if name in ANY:
        check(ANY[name], edges(dtype))
    else:
        xs = edges(dtype, few=True)
        ys = xs[abs(xs) < 9] if name == "pow" else xs  # a huge exponent leaves no digit of the phase
        check(ANY_PAIR[name], np.repeat(xs, ys.size), np.tile(ys, xs.size))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", REAL | REAL_PAIR)
@pytest.mark.slow_on("float64")
def test_functions_of_real_numbers(name, dtype):
    xs = edges(dtype)
    check(
        *(
            (REAL[name], xs)
            if name in REAL
            else (REAL_PAIR[name], np.repeat(xs, xs.size), np.tile(xs, xs.size))
        )
    )
