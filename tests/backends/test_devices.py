"""Placement and shardings: on several CPU devices everywhere, and on a GPU where there is one."""

import os

import jax
import numpy as np
import pytest
from checks import on_every_worker, run_script

import safeexec
from safeexec._backends.pool import cores_and_devices

pytestmark = pytest.mark.slow_on("dask", "loky")

SEVERAL_CPUS = """
    import sys, jax, jax.numpy as jnp, numpy as np, engines
    from checks import assert_same

    def main():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        devices = jax.devices()
        mesh = jax.sharding.Mesh(np.array(devices).reshape(2, 2), ("a", "b"))
        rows, columns = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (("a", None), (None, "b")))
        x = np.arange(16.0, dtype=np.float32).reshape(4, 4)
        resharded = jax.jit(lambda x: 2 * x, in_shardings=rows, out_shardings=columns)
        calls = [
            (resharded, x),
            (resharded.lower(x).compile(), x),
            (jax.jit(lambda x: x + 1), jax.device_put(x, rows)),
            (jax.jit(lambda x: x + 1), jax.device_put(x, devices[3])),
            (jax.pmap(lambda x: jax.lax.psum(x, "i"), "i"), x),
            (lambda x: jax.device_put(x, devices[2]), x),
        ]
        with engines.opened(sys.argv[1], workers=1) as ex:
            def check(function, *args):
                remote, local = ex.submit(function, *args).result(), function(*args)
                assert_same(remote, local)
                assert (remote.sharding, remote.committed) == (local.sharding, local.committed)

            for call in calls:
                check(*call)
            with jax.default_device(devices[1]):
                check(lambda: jnp.ones(2))
            with jax.set_mesh(jax.make_mesh((4,), ("d",))):
                check(jax.jit(lambda x: jax.reshard(x, jax.P("d")) + 1), x)
        print("placed")

    if __name__ == "__main__":
        main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pool", "dask", "thread"])
def test_several_cpu_devices(backend, tmp_path):
    assert run_script(SEVERAL_CPUS, tmp_path, backend).strip() == "placed"


def test_a_device_that_the_other_side_lacks(tmp_path):
    script = """
        import jax, safeexec
        jax.config.update("jax_platforms", "cpu")
        with safeexec.pool(1) as ex:
            ex.submit(lambda: len(jax.devices())).result()
            jax.config.update("jax_num_cpu_devices", 2)
            second = jax.devices()[1]
            print(ex.submit(abs, jax.device_put(-3, second)).result())
            print(ex.submit(jax.device_put, 1, second).exception())
    """
    value, error = run_script(script, tmp_path).splitlines()
    assert value == "3"
    assert "no cpu device 1" in error


def test_gpus_are_dealt_out_and_never_preallocated(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    workers = cores_and_devices.for_workers(3, "gpu", ["4", "7"])
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["4", "7", "4"]
    assert {(w["XLA_PYTHON_CLIENT_PREALLOCATE"], w["JAX_PLATFORMS"]) for w in workers} == {("false", "")}


def test_without_a_gpu_the_pool_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(safeexec.SafeExecError, match="no GPU"):
        safeexec.pool(devices="gpu")


def test_on_a_gpu(tmp_path):
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU here")
    square = jax.jit(lambda x: x @ x)

    def task():
        result = square(np.eye(4, dtype=np.float32) * 2)
        return result, [device.platform for device in jax.devices()], os.environ["CUDA_VISIBLE_DEVICES"]

    with safeexec.pool(2, devices="gpu") as ex:
        results, platforms, visible = zip(*on_every_worker(ex, task, tmp_path), strict=True)
        assert ex.stats().compiles == 1
    assert platforms == (["gpu"], ["gpu"])
    assert len(set(visible)) == min(2, jax.device_count())
    assert all(np.array_equal(result, 4 * np.eye(4)) for result in results)


LISTING = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aaaa-1111)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 3g.20gb     Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbbb-2222)
"""


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["MIG-a0", "MIG-a1", "1"]),
        (["0"], ["MIG-a0", "MIG-a1"]),
        (["GPU-aaaa"], ["MIG-a0", "MIG-a1"]),
        (["MIG-a1", "MIG-a0"], ["MIG-a1", "MIG-a0"]),
        (["1"], ["1"]),
    ],
)
def test_a_gpu_that_is_split_counts_as_its_slices(visible, expected):
    assert cores_and_devices._with_slices(visible, 1, LISTING) == expected
