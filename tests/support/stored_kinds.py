"""One call for each kind of object that `dumps` rebuilds with code of safeexec's.

The files in `golden/dumps-1-python3.11` hold what these makers returned under commit 80e340d.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from samples import SAMPLES, X

import safeexec

# Not the samples of equinox and flax, whose bytes last only until those libraries are upgraded.
_SAMPLES = """static_and_donated_arguments jitted_method registered_pytrees enums_and_sentinels pmap jacobians
memoised_helpers closures_that_share_a_variable weak_types_keys_and_odd_dtypes jits_at_depth single_dispatch
transforms_over_and_under custom_derivatives device_and_shardings library_objects recursive_jits
classes_with_hooks settings_as_decorators_and_by_name numba_functions scan_inside_the_task
exported_function_and_integer_cotangent"""
KINDS = {name: SAMPLES[name] for name in _SAMPLES.split()}


def kind(maker):
    KINDS[maker.__name__] = maker
    return maker


@kind
def cached_wrappers():
    class Chain:
        @functools.cached_property
        def length(self):
            return 4

    double = functools.cache(lambda x: 2 * x)
    typed = functools.lru_cache(3, typed=True)(lambda x: type(x)(1.5))
    return lambda chain: (double(chain.length), typed(1), typed(1.0), typed.cache_info().maxsize), Chain()


@kind
def jit_with_attributes():
    jitted = jax.jit(lambda x: x + 1)
    jitted.steps = 3
    return lambda f, x: f(x) * f.steps, jitted, X


@kind
def placed_and_large_arrays():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("d",))
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
    committed, large = jax.device_put(X, jax.devices()[0]), np.zeros(1 << 16, np.int8)
    (literal,) = jax.make_jaxpr(lambda x: x + X)(X).consts

    def read(*arrays):
        return [array.sum() for array in arrays], arrays[0].sharding.mesh.size, arrays[1].committed

    return read, sharded, committed, large, literal


@kind
def public_names():
    names = [getattr(safeexec, name) for name in _RELEASED_NAMES.split()]

    def same(found):
        import safeexec

        return [each is getattr(safeexec, each.__name__) for each in found]

    return same, names


_RELEASED_NAMES = """Backend Program SafeExecError SafeExecutor Spec dumps explain fingerprint freeze
loads pool register_reducer spec wrap"""


@kind
def subclass_of_backend():
    class Single(safeexec.Backend):
        workers = 1

    return (
        lambda backend, submit: (backend.workers, submit is type(backend).submit),
        Single(None),
        Single.submit,
    )


@kind
def errors():
    def raise_with_a_lock():
        raise KeyError(threading.Lock())

    with safeexec.pool(1) as ex:
        found = [ex.submit(raise_with_a_lock).exception(), ex.submit(abs, threading.Lock()).exception()]
        found += [found[0].__cause__, ex.submit(__import__("os")._exit, 1).exception()]

    def read(errors):
        import safeexec

        return [(isinstance(error, safeexec.SafeExecError), len(str(error)) > 20) for error in errors]

    return read, found


@kind
def stats_and_explanation():
    with safeexec.wrap(ThreadPoolExecutor(1)) as ex:
        ex.submit(jax.jit(lambda x: x + 0.375), X).result()
    explanation = safeexec.explain(X)
    repr(explanation)

    def read(stats, explanation):
        (usage,), (compiled,) = stats.workers.values(), stats.compile_log
        shown = "total" in repr(stats), stats.to_dict()["tasks"], "array" in explanation
        return stats.tasks, usage.compiles, compiled.seconds > 0, shown

    return read, ex.stats(), explanation


@kind
def sweep_result():
    import quimb
    import quimb.tensor as qtn

    from safeexec.quimb import sweep

    result = sweep(qtn.circ_ansatz_1D_brickwork(2, 1, seed=1), {0: quimb.pauli("Z")}, progbar=False)
    return lambda r: (round(r.loss, 3), bool(r.losses[0] > r.loss), r.circuit.N), result


@kind
def optimizer_in_mid_run():
    import quimb.tensor as qtn

    from safeexec.quimb import TNOptimizer

    def distance(psi):
        return ((psi.H | psi).contract(all, optimize="greedy") - 4) ** 2

    start = qtn.MPS_rand_state(3, 2, seed=1, dtype="float32")
    optimizer = TNOptimizer(start, distance, autodiff_backend="jax", progbar=False)
    optimizer.optimize(1)

    def finish(optimizer):
        before = len(optimizer.losses)
        optimizer.optimize(50)
        return before > 0, round(float(optimizer.losses[0]), 3), bool(optimizer.loss < 1e-3)

    return finish, optimizer
