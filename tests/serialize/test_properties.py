"""Generated functions, against the local call."""

import jax
import pytest
from checks import assert_same
from hypothesis import given, settings
from strategies import dtypes, near_twins, recipes

from safeexec import dumps, fingerprint, loads, spec
from safeexec._driver.call import Call

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*keeps recompiling"),
    pytest.mark.slow_on("spawn", "dask", "loky"),
]


def value_and_gradient(function, *args):
    return function(*args), jax.grad(function)(*args)


@pytest.mark.slow
@settings(max_examples=20)
@given(recipes, dtypes)
def test_round_trip_agrees_in_value_dtype_and_gradient(recipe, dtype):
    with jax.enable_x64(dtype == "float64"):
        function, args = recipe.build(dtype)
        assert_same(value_and_gradient(loads(dumps(function)), *args), value_and_gradient(function, *args))


@pytest.mark.slow
@settings(max_examples=8)
@given(recipe=recipes, dtype=dtypes)
def test_workers_agree_in_value_dtype_and_gradient(remote, recipe, dtype):
    with jax.enable_x64(dtype == "float64"):
        function, args = recipe.build(dtype)
        future = remote.submit(value_and_gradient, function, *args)
        assert_same(future.result(), value_and_gradient(function, *args))


@settings(max_examples=15)
@given(twins=near_twins())
def test_workers_never_answer_with_a_near_twins_program(pool, twins):
    for recipe in twins:
        function, args = recipe.build()
        assert_same(pool.submit(function, *args).result(), function(*args))


@settings(max_examples=150)
@given(near_twins())
def test_different_functions_share_neither_fingerprint_nor_cache_key(twins):
    first, second = (recipe.build()[0] for recipe in twins)
    assert fingerprint(first) != fingerprint(second)
    assert spec(first) != spec(second)
    assert Call(first, (), {}, None).route != Call(second, (), {}, None).route


@settings(max_examples=100)
@given(recipes)
def test_one_function_has_one_fingerprint(recipe):
    function, args = recipe.build()
    expected = fingerprint(function)
    jax.eval_shape(lambda tree: function(tree, 2), args[0])
    for same in (function, recipe.build(file="moved.py", padding=7)[0], loads(dumps(loads(dumps(function))))):
        assert fingerprint(same) == expected
        assert hash(spec(same)) == hash(spec(function))
