"""Stored optimisers, losses and results: those of the release, and those of today."""

import copy
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import quimb.tensor as qtn
from circuit_samples import energy
from stored_optimizers import OPTIMIZERS, TERMS, chain, make, mps, stepped, swept

from safeexec import SafeExecError, dumps, loads
from safeexec.quimb import SweepResult, TNOptimizer, _memory_limit, expectation

GOLDEN = Path(__file__).parents[1] / "golden" / "quimb-1"
as_when_stored = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the files hold bytecode of Python 3.11, and objects of its SciPy"
)


def step(optimizer):
    loss, gradient = optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy())
    return np.append(gradient, loss)


def assert_goes_on_alike(stored, fresh):
    assert type(stored) is TNOptimizer
    assert (stored.nevals, stored.optimizer) == (fresh.nevals, fresh.optimizer)
    assert stored.losses[:4] == pytest.approx(fresh.losses[:4], abs=1e-7)
    if stored.losses:  # A line search magnifies rounding, so the runs have drifted apart.
        fresh.vectorizer.vector[:] = stored.res.x
    assert np.array_equal(stored.bounds, fresh.bounds)
    assert (stored.handler.jit_fn, stored.handler.cache is None) == (
        fresh.handler.jit_fn,
        fresh.handler.cache is None,
    )
    assert step(stored) == pytest.approx(step(fresh), abs=1e-6)
    for optimizer in (stored, fresh):
        optimizer.optimize(1)
    assert stored.loss == pytest.approx(fresh.loss, abs=1e-6)


@as_when_stored
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("suffix", [pytest.param("", marks=pytest.mark.slow), "-stepped"])
def test_an_optimiser_that_the_release_stored_goes_on(name, suffix):
    stored = loads((GOLDEN / f"{name}{suffix}.bin").read_bytes())
    data = dumps(stored)
    assert not re.search(rb"safeexec\.quimb\._", data)
    assert_goes_on_alike(loads(data), stepped(name) if suffix else OPTIMIZERS[name]())


def test_a_loss_and_a_result_that_the_release_stored():
    loss = loads((GOLDEN / "expectation.bin").read_bytes())
    assert (loss.optimize, loss(chain())) == ("greedy", pytest.approx(energy(chain(), TERMS)))
    result = loads((GOLDEN / "sweep_result.bin").read_bytes())
    assert (type(result), result.sweeps, result.converged) == (SweepResult, 1, False)
    assert result.loss == result.losses[-1] == pytest.approx(energy(result.circuit, TERMS), abs=1e-10)
    assert result.losses[0] == pytest.approx(swept().losses[0])


def test_only_public_names_are_stored_and_no_path(monkeypatch, tmp_path):
    monkeypatch.setenv("SAFEEXEC_CACHE_DIR", str(tmp_path / "own-cache"))
    result = swept()
    data = dumps([stepped("named_and_shared"), expectation(TERMS), result])
    assert not re.search(rb"safeexec\.quimb\._|own-cache", data)
    again = loads(data)[2]
    assert (again.losses, energy(again.circuit, TERMS)) == (result.losses, pytest.approx(result.loss))


class Counted(TNOptimizer):
    def __init__(self, label):
        self.label = label
        super().__init__(chain(), expectation(TERMS), autodiff_backend="jax", progbar=False)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_keeps_the_terms_that_were_read_and_the_users_attributes(copier):
    terms = list(TERMS)
    optimizer = make(chain(), expectation(terms))
    terms[0] = ("XX", (0, 1), 3.0)
    twin = copier(optimizer)
    assert step(twin)[-1] == pytest.approx(energy(chain(), TERMS))
    twin.reset()
    assert step(twin)[-1] == pytest.approx(energy(chain(), terms))
    assert copier(Counted("first")).label == "first"


def test_a_copy_has_the_constants_in_use_until_it_is_reset():
    target = mps(2)
    optimizer = make(mps(1), qtn.tensor_network_distance, loss_constants={"tnB": target})
    before = step(optimizer)
    target.multiply_(2)
    twin = loads(dumps(optimizer))
    assert step(twin) == pytest.approx(before)
    twin.reset()
    assert step(twin)[-1] == pytest.approx(qtn.tensor_network_distance(mps(1), target))


@as_when_stored
@pytest.mark.parametrize("name", ["nearly_hermitian", "builder_with_an_order", "constant_changed_later"])
def test_the_releases_optimiser_keeps_its_loss_where_the_rules_have_changed(name):
    stored = loads(dumps(loads((GOLDEN / f"{name}.bin").read_bytes())))
    assert step(stored)[-1] == pytest.approx(stored._loss_in_the_release, abs=1e-6)


@pytest.mark.slow
def test_a_stored_optimiser_opens_where_its_step_would_not_fit(monkeypatch):
    circuit = qtn.circ_ansatz_1D_brickwork(22, depth=14, seed=1)
    data = dumps(make(circuit, expectation([("Z" * 22, range(22), 1.0)])))
    monkeypatch.setattr(_memory_limit, "_USABLE_SHARE", 1e-6)
    stored = loads(data)
    assert stored.get_tn_opt().num_gates == circuit.num_gates
    with pytest.raises(SafeExecError, match="memory"):
        step(stored)


def test_a_result_keeps_the_users_attributes():
    result = swept()
    result.label, result._weight = "first", 2
    twin = loads(dumps(result))
    assert (twin.label, twin._weight) == ("first", 2)
