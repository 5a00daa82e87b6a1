"""`nox` runs lint, types and tests. With `--no-venv` they use the current environment as it is."""

import os
import shutil
import subprocess
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]

ROOT = Path(__file__).parent
PYTEST = ("python", "-m", "pytest", "--numprocesses=2", "--dist=worksteal")
WITH_SLOW = ("-m", "not cluster")
NEWEST_PYTHON = "3.14"
# Every pair that JAX has releases for: from 0.11 on, it needs Python 3.12.
PAIRS = [
    nox.param(python, jax, id=f"{python}-{name}")
    for python in ("3.11", "3.12", "3.13", NEWEST_PYTHON)
    for name, jax in (("0.10", "jax==0.10.2"), ("0.11", "jax==0.11.*"), ("newest", "jax"))
    if python != "3.11" or name == "0.10"
]
# What rests on the internals of JAX, of Python's bytecode, or of other libraries.
INTERNALS = (
    "tests/driver/test_rough_use.py::test_ctrl_c_at_any_point_of_a_submit_leaves_the_executor_whole",
    "tests/driver/test_scale.py::test_a_worker_evicts_by_what_its_executables_hold",
    "tests/jax",
    "tests/program/test_program.py",
    "tests/state/test_own_modules.py",
    "tests/state/test_settings.py",
    "tests/serialize/test_annotations.py",
    "tests/serialize/test_handles.py",
    "tests/serialize/test_stored.py",
    "tests/serialize/test_transfer.py",
    "tests/worker/test_compiled_once.py",
    "tests/quimb/test_main_job.py",
)
OTHER_ENGINES = "dask or loky or spawn or multiprocessing"


def install(session, *requirements):
    if session.venv_backend != "none":
        session.install(*requirements)


@nox.session
def lint(session):
    install(session, "import-linter", "ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": str(ROOT)})


@nox.session
def types(session):
    install(session, "--editable", ".[test]")
    session.run("mypy")


@nox.session
def tests(session):
    install(session, "--editable", ".[test]")
    session.run(*PYTEST, *session.posargs)


@nox.session
def slow_share(session):
    """A share of the slow tests. The commit's hash chooses it, so that in time every one is run."""
    install(session, "--editable", ".[test]")
    commit = session.run("git", "rev-parse", "HEAD", external=True, silent=True).strip()
    session.run(*PYTEST, "-m", "slow and not cluster", f"--share={commit}", *session.posargs)


@nox.session
@nox.parametrize("python,jax", PAIRS)
def pairs(session, jax):
    """All the tests, slow ones included, on one supported pair of Python and JAX."""
    session.install("--upgrade", "--editable", ".[test]", jax)
    session.run(*PYTEST, *WITH_SLOW, *session.posargs)


@nox.session(python=NEWEST_PYTHON)
def internals(session):
    """The tests that a new release is likely to break, on the newest Python and JAX."""
    install(session, "--upgrade", "--editable", ".[test]", "jax")
    session.run("python", "-m", "safeexec")
    session.run(*PYTEST, *INTERNALS, "-k", f"not ({OTHER_ENGINES})", *session.posargs)


def python_with_its_tests():
    """Most builds of Python leave out its test suite. Those of pyenv and python.org have it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")]
    for python in (found for folder in folders for found in sorted(folder.glob("python3.1[1-9]"))):
        probe = subprocess.run([python, "-c", "import test.test_concurrent_futures"], capture_output=True)
        if probe.returncode == 0:
            return python
    return None


@nox.session(venv_backend="none")
def cpython(session):
    """CPython's own tests of executors, against `pool()`. An interpreter may be named after `--`."""
    python = session.posargs[0] if session.posargs else python_with_its_tests()
    if python is None:
        session.error("No Python here ships its tests. Install one with pyenv, or name one after `--`.")
    folder = Path(session.create_tmp()) / "venv"
    session.run(python, "-m", "venv", "--clear", folder)
    python = folder / "bin" / "python"
    session.run(python, "-m", "pip", "install", "--quiet", "--editable", ".", "hypothesis", "pytest-timeout")
    session.run(python, "-c", "import test.test_concurrent_futures")  # Otherwise they would only skip.
    session.run(python, "-m", "pytest", *WITH_SLOW, "tests/driver/test_cpython_suite.py")


@nox.session
def cluster(session):
    """A dask cluster across network namespaces. Skips without the privilege to make them."""
    install(session, "--editable", ".[test]")
    session.run("python", "-m", "pytest", "-m", "cluster", *session.posargs)


@nox.session
def docs(session):
    """Build the manual into site/."""
    install(session, "--editable", ".[docs]")
    session.run("mkdocs", "build", "--strict")


@nox.session
@nox.parametrize("source", ["wheel", "git"])
def package(session, source):
    """Install from a built wheel, or from the last commit by a git URL, and run the example elsewhere."""
    folder = Path(session.create_tmp()).resolve()
    if source == "wheel":
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(folder), ".")
        session.install(f"{next(folder.glob('safeexec-*.whl'))}[quimb]")
    else:
        session.install(f"safeexec[quimb] @ git+{ROOT.resolve().as_uri()}")
    shutil.copy(ROOT / "examples" / "vqe.py", folder)
    session.chdir(folder)
    session.run("python", "-m", "safeexec")
    session.run("python", "vqe.py")
