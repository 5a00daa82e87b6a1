"""`nox` runs lint, types and tests. With `--no-venv` they use the current environment as it is."""

import shutil
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests"]

ROOT = Path(__file__).parent
PYTEST = ("python", "-m", "pytest", "--numprocesses=2", "--dist=worksteal")
WITH_SLOW = ("-m", "not cluster")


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


@nox.session(python="3.11")
def oldest(session):
    """All the tests on the oldest supported Python and JAX."""
    session.install("--editable", ".[test]", "jax==0.10.2")
    session.run(*PYTEST, *WITH_SLOW, *session.posargs)


@nox.session(python="3.13")
def newest(session):
    """All the tests on the newest supported Python and JAX."""
    session.install("--upgrade", "--editable", ".[test]", "jax")
    session.run(*PYTEST, *WITH_SLOW, *session.posargs)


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
    session.run("python", "vqe.py")
