"""The Python blocks of each page run as one script, and the manual quotes real error messages."""

import re

import pytest
from checks import ROOT, run_script

import safeexec
import safeexec.quimb

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run_script("\n".join(BLOCK.findall(page.read_text())), tmp_path, env=cache)


def test_troubleshooting_quotes_messages_that_exist():
    source = re.sub(r'"\n\s*f?"', "", "".join(path.read_text() for path in ROOT.glob("safeexec/**/*.py")))
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 10
    assert [part for message in quoted for part in message.split("…") if part.strip() not in source] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*nox --no-venv$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_every_public_name_is_in_the_reference():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = [
        f"{package.__name__}.{name}" for package in (safeexec, safeexec.quimb) for name in package.__all__
    ]
    assert sorted(listed) == sorted(name for name in public if name != "safeexec.__version__")
