"""Small arrays and keys, which skip the general pickler in a `map` and in results, come through unchanged."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from checks import assert_same

from safeexec._protocol import plain


def read_only(array):
    array.flags.writeable = False
    return array


def describe(leaf):
    if isinstance(leaf, jax.Array):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = jax.random.key_data(leaf) if is_key else leaf
        return type(leaf), jax.typeof(leaf), leaf.committed, leaf.sharding, data.tolist()
    if isinstance(leaf, np.ndarray):
        return type(leaf), leaf.dtype, leaf.shape, leaf.flags.writeable, leaf.flags.fnc, leaf.tolist()
    return type(leaf), leaf


def samples():
    matrix = np.arange(6.0).reshape(2, 3)
    with jax.enable_x64(True):
        wide = jnp.asarray(matrix)
    return [
        {"matrix": matrix, "fortran": matrix.T, "strided": matrix[:, ::2], "fixed": read_only(np.ones(2))},
        [np.float32(1.5), np.bool_(True), np.zeros((0, 2), int), np.array(2j), np.ones(2, jnp.bfloat16)],
        (1j, range(3), slice(1, None), {1, 2}, frozenset("a"), bytearray(b"x"), None, "text"),
        [jnp.ones(2), jnp.full(2, 2.0), wide, jnp.ones(2, jnp.bfloat16), jnp.zeros(0), jnp.array(True)],
        [jax.device_put(1.0, jax.devices()[0]), jax.random.key(1), jax.random.key(2, impl="rbg")],
    ]


def test_plain_arguments_and_results_keep_type_layout_and_placement(pool):
    values = samples()
    assert plain.capture_calls([values])
    there = pool.map(lambda value: repr(jax.tree.map(describe, value)), values)
    assert list(there) == [repr(jax.tree.map(describe, value)) for value in values]
    back = list(pool.map(probes.identity, values))
    assert jax.tree.map(describe, back) == jax.tree.map(describe, values)


def test_so_do_those_of_a_modules_function_that_is_submitted(remote):
    values = samples()
    assert plain.dumps_call((probes.identity, (values,), {}))
    back = [remote.submit(probes.identity, value=value).result() for value in values]
    assert jax.tree.map(describe, back) == jax.tree.map(describe, values)


def test_small_and_large_messages_that_follow_each_other_stay_whole(pool):
    rng = np.random.default_rng(0)
    sizes = rng.choice([0, 1, 3900, 4096, 4200, 60_000, 140_000, 2_000_000], 120)
    values = [rng.bytes(size) for size in sizes]
    futures = [pool.submit(probes.identity, value) for value in values]
    assert [future.result() for future in futures] == values


@pytest.mark.parametrize(
    "rows",
    [
        np.arange(12.0).reshape(4, 3),
        np.arange(12).reshape(3, 4).T,
        [np.arange(6.0).reshape(2, 3).T + n for n in range(4)],
        [read_only(np.full(2, n, jnp.bfloat16)) for n in range(4)],
        [np.array(n * 1j) for n in range(4)],
        [np.zeros((0, 2))] * 4,
        [np.ones(2), read_only(np.ones(2)), np.ones(3), np.ones(2, "float32")],
        [np.ones(2, "l"), np.ones(2, "q")] * 2,
    ],
)
def test_a_column_of_arrays_arrives_as_it_is(pool, rows):
    def seen(array, number):
        return repr((describe(array), array.dtype.char, number))

    assert list(pool.map(seen, rows, range(4))) == list(map(seen, rows, range(4)))


def test_an_array_that_one_call_is_given_twice_is_one_array(pool):
    rows = [np.ones(2) for _ in range(3)]
    assert list(pool.map(lambda a, b: a is b, rows, rows[::-1])) == [False, True, False]


@pytest.mark.parametrize(
    "value",
    [
        np.ones(1 << 13),
        list(range(10**5)),
        np.ones(2, ">f8"),
        np.array([None]),
        np.ma.ones(2),
        np.random.default_rng(0),
        [abs],
        {"type": int},
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_takes_the_general_route(value):
    assert plain.capture_calls([[1, value]]) is None
    assert plain.capture_calls([[value, value]]) is None


@pytest.mark.parametrize("make", [lambda: jax.random.split(jax.random.key(0), 5), lambda: jnp.full(5, 2.0)])
def test_the_rows_of_a_jax_array_are_those_that_a_loop_gives(pool, make):
    assert list(map(describe, pool.map(probes.identity, make()))) == list(map(describe, make()))


def test_moving_arrays_and_keys_runs_no_operation_of_jaxs(pool):
    keys, weights = jax.random.split(jax.random.key(0), 7), [{"w": jnp.full(3, n)} for n in range(7)]
    list(pool.map(lambda *args: args, keys, weights))
    binds = []

    def count_binds(frame, event, _):
        if event == "call" and frame.f_code.co_name == "bind":
            binds.append(frame.f_code.co_filename)

    sys.setprofile(count_binds)
    try:
        loaded = plain.unpack_calls(plain.capture_calls([keys, weights]).pack(0, 7))
    finally:
        sys.setprofile(None)
    assert binds == []
    assert_same(loaded, list(zip(keys, weights, strict=True)))


def test_arrays_arrive_under_a_transfer_guard(pool):
    values = [jnp.ones(2)] * 2
    with jax.transfer_guard_host_to_device("disallow"):
        results = list(pool.map(probes.identity, values))
    assert_same(results, values)


def test_each_call_of_a_map_has_its_own_copy_of_a_shared_argument(remote):
    shared = {"seen": []}
    for _ in range(3):
        counts = remote.map(lambda each: each["seen"].append(0) or len(each["seen"]), [shared] * 100)
        assert set(counts) == {1}


@pytest.mark.parametrize("base", [[1], {"w": 1}, np.ones(2)], ids=lambda base: type(base).__name__)
def test_an_argument_that_the_function_holds_too_stays_one_object(pool, base):
    assert list(pool.map(lambda each: each is base, [base, base.copy()])) == [True, False]
    assert list(pool.map(lambda each: each["in"][0] is base, [{"in": (base,)}] * 2)) == [True, True]
