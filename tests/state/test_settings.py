"""The JAX settings in force at `submit` hold in the task and when its result is loaded."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from checks import assert_same, run_script, until
from engines import opened
from own_modules import advice

pytestmark = pytest.mark.slow_on("spawn", "loky")

tiny_step = jax.jit(lambda x: x + 1e-12)


def test_x64_block_ends_before_the_task_does(ex, tmp_path):
    with jax.enable_x64(True):
        future = ex.submit(lambda x: tiny_step(probes.hold(tmp_path, "a", x)), np.ones(2))
        expected = tiny_step(np.ones(2))
    probes.release(tmp_path)
    assert future.result().dtype == np.float64
    assert np.array_equal(future.result(), expected)
    assert ex.submit(tiny_step, np.ones(2)).result().dtype == np.float32


def test_global_setting_changes_while_the_task_runs(ex, tmp_path):
    jax.config.update("jax_enable_x64", True)
    try:
        future = ex.submit(lambda x: tiny_step(probes.hold(tmp_path, "a", x)), np.ones(2))
        until(lambda: probes.holders(tmp_path))
    finally:
        jax.config.update("jax_enable_x64", False)
        probes.release(tmp_path)
    assert future.result().dtype == np.float64


@pytest.mark.parametrize(
    ("block", "probe"),
    [
        (
            lambda: jax.default_matmul_precision("highest"),
            lambda: str(jax.make_jaxpr(jnp.dot)(1.0, 1.0)).count("HIGH"),
        ),
        (lambda: jax.default_prng_impl("rbg"), lambda: jax.random.key_data(jax.random.key(0)).size),
        (jax.disable_jit, lambda: int(jax.jit(lambda x: isinstance(x, float))(1.0))),
        (lambda: jax.numpy_dtype_promotion("strict"), lambda: str(jax.config.jax_numpy_dtype_promotion)),
        (
            lambda: jax.threefry_partitionable(False),
            lambda: float(jax.random.uniform(jax.random.key(0), (3,))[0]),
        ),
    ],
)
def test_with_blocks(ex, block, probe):
    with block():
        future, inside = ex.submit(probe), probe()
    assert future.result() == inside != probe()
    assert ex.submit(probe).result() == probe()


def test_nan_checks(ex):
    logarithm = jax.jit(lambda x: jnp.log(x))
    with jax.debug_nans(True):
        future = ex.submit(logarithm, -1.0)
    assert isinstance(future.exception(), FloatingPointError)
    assert np.isnan(ex.submit(logarithm, -1.0).result())


def test_64_bit_array_is_not_narrowed_outside_its_block(remote):
    with jax.enable_x64(True):
        wide = jnp.ones(2) + 1e-12
    assert_same(remote.submit(probes.identity, wide).result(), wide)


def test_threads_that_a_task_starts_see_the_settings(remote):
    def task():
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(tiny_step, np.ones(2)).result().dtype

    with jax.enable_x64(True):
        assert remote.submit(task).result() == np.float64


def test_a_task_may_change_settings_for_itself_alone(remote):
    def task():
        jax.config.update("jax_enable_x64", True)
        return jnp.ones(1).dtype

    for _ in range(3):
        assert remote.submit(task).result() == np.float64
        assert remote.submit(lambda: jnp.ones(1).dtype).result() == np.float32


@pytest.mark.slow
def test_overlapping_tasks_on_one_worker_keep_their_own(tmp_path):
    def task(name):
        probes.hold(tmp_path, name)
        return jnp.ones(1).dtype

    with opened("dask", workers=1, threads=3) as ex:
        futures = []
        for name, wide in enumerate([True, False, True]):
            with jax.enable_x64(wide):
                futures.append(ex.submit(task, name))
        until(lambda: len(probes.holders(tmp_path)) == 3)
        probes.release(tmp_path)
        assert [future.result() for future in futures] == [np.float64, np.float32, np.float64]


def test_settings_apply_when_only_the_task_imports_jax(tmp_path):
    output = run_script(
        """
        import os, safeexec

        def task():
            import jax.numpy
            return str(jax.numpy.ones(1).dtype)

        with safeexec.pool(1) as ex:
            ex.submit(int).result()
            os.environ["JAX_ENABLE_X64"] = "1"
            import jax
            print(ex.submit(task).result(), ex.stats().compiles > 0)
        """,
        tmp_path,
    )
    assert output.split() == ["float64", "True"]


def test_a_setting_that_a_module_makes_lasts_if_the_driver_has_no_jax(tmp_path):
    (tmp_path / "wide.py").write_text("import jax\njax.config.update('jax_enable_x64', True)\n")
    output = run_script(
        """
        import safeexec

        def task():
            import wide
            return str(wide.jax.numpy.ones(1).dtype)

        with safeexec.pool(1) as ex:
            print(*[ex.submit(task).result() for _ in range(2)])
        """,
        tmp_path,
    )
    assert output.split() == ["float64", "float64"]


def double_precision():
    jax.config.update("jax_enable_x64", True)


class Setup:
    def run(self):
        double_precision()


@pytest.mark.parametrize("way", ["function", "method", "alias"])
def test_a_thread_task_may_turn_on_x64_through_another_function(way):
    update = jax.config.update
    helper = {
        "function": lambda: double_precision(),
        "method": lambda: Setup().run(),
        "alias": lambda: update("JAX_ENABLE_X64".lower(), True),
    }[way]
    try:
        with opened("thread") as ex:
            assert ex.submit(lambda: (helper(), jnp.ones(1).dtype)[1]).result() == np.float64
    finally:
        jax.config.update("jax_enable_x64", False)


def test_a_thread_task_whose_update_cannot_be_foreseen_is_told():
    hidden = {"set": double_precision}
    try:
        with opened("thread") as ex, advice() as texts:
            assert ex.submit(lambda: (hidden["set"](), jnp.ones(1).dtype)[1]).result() == np.float32
    finally:
        jax.config.update("jax_enable_x64", False)
    assert len(texts) == 1
    assert "jax.enable_x64" in texts[0]


@pytest.mark.slow
def test_the_choice_of_devices_is_followed_or_reported(tmp_path):
    output = run_script(
        """
        import os, warnings, safeexec

        def devices():
            import jax
            return jax.config.jax_platforms, jax.device_count()

        late, early = safeexec.pool(1), safeexec.pool(1)
        with late, early, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            late.submit(devices).result(), early.submit(int).result()
            os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
            import jax
            jax.config.update("jax_platforms", "cpu")
            print(early.submit(devices).result(), [late.submit(devices).result()[1] for _ in range(2)])
        print(*(each.message for each in caught), sep="\\n")
        """,
        tmp_path,
        env={"JAX_PLATFORMS": "", "XLA_FLAGS": ""},
    )
    followed, reported = output.splitlines()
    assert followed == "('cpu', 3) [1, 1]"
    assert reported.startswith("The driver chose 3 CPU devices for JAX, but a worker has 1")
