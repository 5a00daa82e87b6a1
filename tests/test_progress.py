"""The progress display that `map`, `TNOptimizer` and `sweep` share."""

import os
import sys
import termios
import types

import pytest

from safeexec._progress import Progress


def count_to_three(**options):
    with Progress("work", 3, **options) as progress:
        for _ in range(3):
            progress.advance()


def test_a_terminal_gets_a_bar(monkeypatch):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        count_to_three()
        monkeypatch.undo()
        text = ""
        while "3/3" not in text:
            text += shown.read(4096).decode(errors="replace")
    assert "\rwork: 100%|" in text


@pytest.mark.parametrize("notebook", [True, False])
def test_a_notebook_gets_a_bar_and_a_log_plain_lines(notebook, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    count_to_three()
    text = capsys.readouterr().err
    assert "3/3" in text
    assert ("\r" in text) == notebook
    count_to_three(enabled=False)
    assert capsys.readouterr().err == ""


def test_a_log_ends_with_the_latest_note(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with Progress("work", 3) as progress:
        progress.advance(0, "loss -1.5")
    assert capsys.readouterr().err.endswith("loss -1.5\n")
