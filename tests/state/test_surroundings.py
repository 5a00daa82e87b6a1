"""The state around a call: path, directory, warnings, and what was set in other libraries."""

import importlib
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from checks import run_script
from engines import opened
from own_modules import Workspace, advice

pytestmark = pytest.mark.slow_on("spawn", "loky", "multiprocessing", "dask")


@pytest.mark.slow
def test_path_and_directory_also_on_a_replacement(tmp_path, monkeypatch):
    with opened("pool", 1) as ex:
        first = ex.submit(os.getpid).result()
        with Workspace(tmp_path) as own:
            own.write("late", "ANSWER = 7")
            monkeypatch.chdir(tmp_path)

            def look(name=own.name("late")):  # noqa: B008
                return importlib.import_module(name).ANSWER, os.getcwd(), os.getpid()

            assert ex.submit(look).result() == (7, str(tmp_path), first)
            os.kill(first, signal.SIGKILL)
            answer, directory, second = ex.submit(look).result()
            assert (answer, directory) == (7, str(tmp_path))
            assert second != first
        assert str(tmp_path) not in ex.submit(lambda: sys.path).result()


def test_each_task_starts_in_the_directory_of_its_submit(remote, tmp_path, monkeypatch):
    futures = []
    for name in "abab":
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        futures += [remote.submit(lambda: (Path.cwd().name, os.chdir("/"))[0]) for _ in range(3)]
    assert "".join(future.result() for future in futures) == "aaabbbaaabbb"


def test_a_worker_that_lacks_the_directory_stays_in_its_own_and_says_so(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    with opened("pool", 1) as ex, advice() as texts:
        own = ex.submit(os.getcwd).result()
        blocker = ex.submit(lambda: [None for _ in iter((tmp_path / "gone").exists, False)][:0])
        monkeypatch.chdir(tmp_path / "gone")
        futures = [ex.submit(os.getcwd) for _ in range(3)]
        (tmp_path / "gone").rmdir()
        assert [future.result() for future in (blocker, *futures)] == [[], own, own, own]
    assert len(texts) == 1
    assert str(tmp_path / "gone") in texts[0]


def test_an_initializers_directory_and_filters_stay(tmp_path):
    (tmp_path / "scratch").mkdir()
    output = run_script(
        """
        import os, warnings, safeexec

        def start():
            os.chdir("scratch")
            warnings.simplefilter("error", FutureWarning)

        with safeexec.pool(1, initializer=start) as ex:
            print(os.path.basename(ex.submit(os.getcwd).result()))
            print(type(ex.submit(warnings.warn, "soon", FutureWarning).exception()).__name__)
            os.chdir("/")
            print(ex.submit(os.getcwd).result())
        """,
        tmp_path,
    )
    assert output.split() == ["scratch", "FutureWarning", "/"]


def test_warning_filters(remote):
    class SlowWarning(UserWarning):
        pass

    def outcomes():
        calls = [("did not converge", UserWarning), ("other", UserWarning), ("x", SlowWarning)]
        return [type(remote.submit(warnings.warn, *call).exception()) for call in calls]

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "did not")
        assert outcomes() == [UserWarning, type(None), type(None)]
        warnings.simplefilter("error", SlowWarning)
        assert outcomes() == [UserWarning, type(None), SlowWarning]
    with warnings.catch_warnings(action="ignore"):
        assert outcomes() == [type(None)] * 3


def test_numpy_error_state(ex):
    def refuse(kind, flag):
        raise ArithmeticError(kind)

    with np.errstate(divide="raise"):
        raising = ex.submit(np.divide, np.ones(1), 0)
    with np.errstate(divide="call", call=refuse):
        calling = ex.submit(np.divide, np.ones(1), 0)
    assert isinstance(raising.exception(), FloatingPointError)
    assert calling.exception().args == ("divide by zero",)
    assert ex.submit(np.geterr).result() == np.geterr()


def test_quimbs_contraction_defaults(ex):
    import quimb.tensor as qtn

    def defaults():
        import autoray
        import quimb.tensor as qtn

        backend = autoray.get_backend(False) or autoray.get_backend(True)
        return qtn.get_contract_strategy(), qtn.get_contract_backend(), backend

    with qtn.contract_strategy("auto-hq"), qtn.contract_backend("jax"):
        inside = ex.submit(defaults).result()
    with sys.modules["autoray"].backend_like("numpy", set_globally=True):
        with_backend = ex.submit(defaults).result()
    assert inside == ("auto-hq", "jax", None)
    assert with_backend == ("greedy", None, "numpy")
    assert ex.submit(defaults).result() == ("greedy", None, None)


def test_registrations_in_autoray_and_flax(tmp_path):
    output = run_script(
        """
        import autoray, flax.serialization, flax.struct, numpy as np, scipy.special, safeexec

        class Dual:
            def __init__(self, x): self.x = x

        @flax.struct.dataclass
        class State:
            step: int

        def use():
            import autoray
            x = np.float64(2)
            calls = [("double", x), ("erf", x), ("sine", x), ("exp", x), ("sin", Dual(3))]
            return [float(autoray.do(*call)) for call in calls]

        def save():
            from flax.serialization import to_state_dict
            return to_state_dict([Dual(1), State(2)])

        with safeexec.pool(1) as ex:
            ex.submit(lambda: autoray.do("exp", np.ones(1))).result()
            autoray.register_function("numpy", "double", lambda x: FACTOR * x)
            autoray.register_function("numpy", "erf", scipy.special.erf)
            autoray.register_function("numpy", "sine", alias="sin")
            autoray.register_function("numpy", "exp", lambda old: lambda x: -old(x), wrap=True)
            autoray.register_backend(Dual, "dual")
            autoray.register_function("dual", "sin", lambda d: d.x)
            flax.serialization.register_serialization_state(Dual, vars, lambda d, s: Dual(**s))
            for FACTOR in (2, 3):
                assert ex.submit(use).result() == use(), (ex.submit(use).result(), use())
            assert ex.submit(save).result() == save()
            print(use()[0], save())
        """,
        tmp_path,
        flags=["-W", "error::UserWarning"],
    )
    assert output.strip() == "6.0 {'0': {'x': 1}, '1': {'step': 2}}"


def test_a_registration_that_cannot_travel_draws_one_warning(pool):
    import autoray

    source = (each for each in "ab")
    autoray.register_function("nowhere", "next", lambda: next(source))
    try:
        with advice() as texts:
            assert [pool.submit(abs, -1).result() for _ in range(3)] == [1] * 3
    finally:
        autoray.register_function("nowhere", "next", alias="next")
    assert len(texts) == 1
    assert "('nowhere', 'next') in autoray" in texts[0]


def test_an_autoray_whose_tables_are_written_directly(tmp_path):
    script = """
        import autoray.autoray as tables, safeexec

        with safeexec.pool(1) as ex:
            ex.submit(lambda: delattr(tables, "register_func_alias")).result()  # as in autoray 0.8
            tables._FUNC_ALIASES["numpy", "sine"] = "sin"
            print(ex.submit(tables.do, "sine", 0.0, like="numpy").result())
    """
    assert run_script(script, tmp_path).split() == ["0.0"]


def test_context_variables(ex, define):
    code = define(
        """
        import contextvars
        UNIT, STEP = contextvars.ContextVar("unit", default="eV"), contextvars.ContextVar("step")
        def read(_): return UNIT.get(), STEP.get(None)
        def spoil(_): return read(0), UNIT.set("J") and None
        """
    )
    assert set(ex.map(code.read, range(4))) == {("eV", None)}
    code.STEP.set(3)
    token = code.UNIT.set("hartree")
    future, spoilt = ex.submit(code.read, 0), set(ex.map(code.spoil, range(30)))
    code.UNIT.reset(token)
    assert (future.result(), spoilt) == (("hartree", 3), {(("hartree", 3), None)})
    assert set(ex.map(code.read, range(4))) == {("eV", 3)}


def test_only_the_environment_variables_that_the_driver_changed_travel(tmp_path):
    script = """
        import os, pickle
        os.environ["EARLY"] = "set before the import"
        import safeexec
        from safeexec._state import environment

        def start():
            os.environ["TOKEN"] = os.environ["OMP_NUM_THREADS"] = "own"

        def read():
            return [os.getenv(name) for name in ("TOKEN", "OMP_NUM_THREADS", "RUN", "OLD")]

        os.environ["RUN"] = os.environ["OLD"] = "first"
        with safeexec.pool(1, initializer=start) as ex:
            print(*ex.submit(read).result())
            os.environ.update(RUN="second", OMP_NUM_THREADS="7", OLD="inherited")
            ex.submit(os.environ.__setitem__, "RUN", "spoilt").result()
            print(*ex.submit(read).result())
            sent = pickle.dumps(environment.recorder.changes())
            print(b"EARLY" in sent, b"secret" in sent, b"inherited" in sent)
            del os.environ["RUN"], os.environ["OLD"]
            print(*ex.submit(read).result())
    """
    assert run_script(script, tmp_path, env={"TOKEN": "secret", "OLD": "inherited"}).splitlines() == [
        "own own first first",
        "own own second inherited",
        "True False False",
        "own own None None",
    ]


def test_what_a_task_sets_around_itself_is_undone_but_setup_stays(tmp_path):
    (tmp_path / "late.py").write_text("import os\nos.environ['IMPORTED'] = '1'")
    script = """
        import logging, os, safeexec
        LOG, READY = logging.getLogger("run"), False

        def start(): os.environ["STARTED"] = "1"
        def task(mode):
            global READY
            import late
            if not READY:
                os.environ["LOADED"] = "1"
                READY = True
            if mode:
                os.environ.update(MODE=mode)
                del os.environ["STARTED"]
                LOG.setLevel(logging.ERROR)
            names = "MODE", "STARTED", "IMPORTED", "LOADED", "NUM_LOADER_THREADS"
            return [os.getenv(name) for name in names], LOG.level

        with safeexec.pool(1, initializer=start) as ex:
            ex.submit(int).result()
            os.environ["NUM_LOADER_THREADS"] = "4"
            right = [(["a", None, "1", "1", "4"], 40), ([None, "1", "1", "1", "4"], 0)]
            assert [ex.submit(task, mode).result() for mode in ("a", None)] == right
            assert list(ex.map(task, ["a", None] * 20)) == right * 20
    """
    run_script(script, tmp_path)


def test_what_a_task_sets_in_logging_is_undone_but_setup_stays(tmp_path):
    script = """
        import logging, safeexec

        class Model:
            weights = None
            def load(self):
                if self.weights is None:
                    logging.getLogger("model").addHandler(logging.NullHandler())
                    self.weights = [1]

        MODEL = Model()

        def task(name):
            MODEL.load()
            log = logging.getLogger("run")
            seen = logging.root.level, logging.root.handlers[:], log.propagate, hasattr(log, "done")
            logging.basicConfig(filename=name, filemode="w", level=logging.DEBUG, format="%(message)s")
            logging.debug(name)
            log.propagate, log.done = False, True
            return seen, len(logging.getLogger("model").handlers)

        with safeexec.pool(1) as ex:
            results = [ex.submit(task, "a").result(), *ex.map(task, "bc")]
            assert results == [((logging.WARNING, [], True, False), 1)] * 3, results
    """
    run_script(script, tmp_path)
    assert [(tmp_path / name).read_text().split() for name in "abc"] == [["a"], ["b"], ["c"]]
