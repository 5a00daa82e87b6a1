"""A bad task fails its own future with the true cause, and the pool lives on."""

import importlib
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from checks import on_every_worker
from engines import opened, raw

import safeexec
from safeexec import SafeExecError


class Log:
    def __init__(self):
        self.lock = threading.Lock()


class Unloadable:
    def __init__(self, function, *args):
        self.reduction = function, args

    def __reduce__(self):
        return self.reduction


def failure(ex, function, *args, **kwargs):
    """The error of one task, submitted between two that must succeed."""
    futures = [ex.submit(abs, -1), ex.submit(function, *args, **kwargs), ex.submit(abs, -2)]
    assert [futures[0].result(), futures[2].result(), ex.submit(abs, -3).result()] == [1, 2, 3]
    return futures[1].exception()


def test_unpicklable_input_is_named_by_its_path(remote):
    log = Log()
    cases = {
        "fn.__closure__['log'].lock": (lambda: log,),
        "fn.__closure__['log'].lock, a lock": (jax.jit(lambda: log),),
        "args[1]['logs'][0].lock": (print, 0, {"logs": [log]}),
        "args[0], a generator": (print, (x for x in ())),
        "fn.__self__": (log.lock.locked,),
        "args[0], a SafeExecutor": (print, remote),
    }
    for path, call in cases.items():
        error = failure(remote, *call)
        assert isinstance(error, SafeExecError)
        assert path in str(error)
    assert "kwargs['end'].lock" in str(failure(remote, print, end=log))


def test_unpicklable_result_is_named_by_its_path(remote):
    error = failure(remote, lambda: {"log": Log()})
    assert isinstance(error, SafeExecError)
    assert re.search(r"result\['log'\]\.lock.*register_reducer", str(error))


def test_donated_array_says_so(pool):
    x = jnp.ones(3) + 1
    x.delete()
    assert "deleted" in str(failure(pool, abs, x))


def test_exception_keeps_type_message_cause_and_traceback(ex):
    def deep_inside():
        try:
            {}["key"]
        except KeyError as error:
            raise FileNotFoundError(2, "no such thing", "name") from error

    error = failure(ex, deep_inside)
    assert (type(error), str(error)) == (FileNotFoundError, "[Errno 2] no such thing: 'name'")
    assert type(error.__cause__) is KeyError
    assert '{}["key"]' in "".join(traceback.format_exception(error))


def test_awkward_exceptions(ex):
    class KeywordError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code

    def with_keywords():
        raise KeywordError(code=7)

    def with_lock():
        error = ValueError("held", threading.Lock())
        error.log = Log()
        raise error

    error = failure(ex, with_keywords)
    assert (type(error), str(error), error.code) == (KeywordError, "code 7", 7)
    error = failure(ex, with_lock)
    assert type(error) is ValueError
    assert re.match(r"\('held', <unlocked", str(error))
    assert (
        type(failure(ex, jax.jit(lambda x: 1 if x > 0 else 0), 1.0)) is jax.errors.TracerBoolConversionError
    )
    error = failure(ex, sys.exit, 3)
    assert (type(error), error.code) == (SystemExit, 3)


def test_exception_whose_class_cannot_travel(remote):
    def task():
        class LockedError(Exception):
            lock = threading.Lock()

        raise LockedError("the real cause")

    error = failure(remote, task)
    assert isinstance(error, SafeExecError)
    assert "LockedError: the real cause" in str(error)


def test_payloads_that_do_not_load(remote):
    error = failure(remote, print, Unloadable(divmod, 1, 0))
    assert isinstance(error, SafeExecError)
    assert re.search("cannot load this task: ZeroDivisionError", str(error))
    assert "SystemExit" in str(failure(remote, print, Unloadable(sys.exit, 1)))
    assert "ZeroDivisionError" in str(failure(remote, lambda: Unloadable(divmod, 1, 0)))


def test_module_missing_on_the_worker(remote, tmp_path, monkeypatch):
    on_every_worker(remote, int, tmp_path)
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "only_on_driver.py").write_text("def f(): return 1")
    monkeypatch.syspath_prepend(installed)
    monkeypatch.delitem(sys.modules, "only_on_driver", raising=False)
    error = failure(remote, importlib.import_module("only_on_driver").f)
    assert isinstance(error, ModuleNotFoundError)
    assert re.search("only_on_driver.*Install", str(error))


def test_failure_that_surfaces_only_when_the_result_is_read(remote):
    def refuse(x):
        raise ValueError("refused")

    assert "refused" in str(failure(remote, jax.jit(lambda x: jax.pure_callback(refuse, x, x)), np.ones(1)))


def pretend(module, name, value):
    setattr(importlib.import_module(module), name, value)
    safeexec._protocol.messages._prefix.cache_clear()


@pytest.mark.slow_on("disguise1", "disguise2")
@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        (
            ("safeexec._protocol.messages", "_PYTHON", "Python 3.2"),
            rf"Python 3\.{sys.version_info.minor} .*Python 3\.2 ",
        ),
        (
            ("safeexec._system.version", "__version__", "0.0.1"),
            rf"safeexec {safeexec.__version__}.*safeexec 0\.0\.1",
        ),
        (("jax", "__version__", "0.4.1"), rf"JAX {jax.__version__}.*JAX 0\.4\.1"),
    ],
)
def test_versions_that_cannot_work_together_are_both_named(disguise, message):
    with opened("loky", 1, initializer=pretend, initargs=disguise) as ex:
        error = ex.submit(jax.jit(lambda x: x), 1.0).exception()
    assert isinstance(error, SafeExecError)
    assert re.search(message, str(error))


@pytest.mark.parametrize("thing", [None, 4, "loky", ThreadPoolExecutor])
def test_wrap_says_what_it_accepts(thing):
    with pytest.raises(TypeError, match=r"concurrent\.futures\.Executor.*dask Client") as caught:
        safeexec.wrap(thing)
    assert isinstance(caught.value, SafeExecError)


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1.5}, {"workers": True}, {"retries": -1}, {"devices": "quantum"}]
)
def test_pool_checks_its_options(options):
    with pytest.raises(SafeExecError, match=next(iter(options))):
        safeexec.pool(**options)


def test_closing_the_dask_client_ends_every_future(tmp_path):
    with raw("dask", workers=1) as client:
        ex = safeexec.wrap(client.get_executor())
        futures = [ex.submit(probes.hold, tmp_path, name) for name in "abc"]
        client.close()
        assert all("closed" in str(future.exception(timeout=30)) for future in futures)
        probes.release(tmp_path)
        with pytest.raises(RuntimeError, match="closed"):
            ex.submit(int)
        ex.shutdown()
