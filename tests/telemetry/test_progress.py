"""The progress display that `map`, `TNOptimizer` and `sweep` share."""

import importlib
import inspect
import os
import sys
import termios

from checks import run_notebook

from safeexec._telemetry.progress import Progress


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


def test_a_notebook_gets_a_bar(tmp_path):
    cells = "from safeexec._telemetry.progress import Progress", inspect.getsource(count_to_three)
    printed = run_notebook([*cells, "count_to_three()"], tmp_path)
    assert "\rwork: 100%|" in "".join(message.get("text", "") for message in printed)


def test_a_log_gets_plain_lines_even_if_ipykernel_is_imported(capsys):
    importlib.import_module("ipykernel")
    count_to_three()
    text = capsys.readouterr().err
    assert "3/3" in text
    assert "\r" not in text
    count_to_three(enabled=False)
    assert capsys.readouterr().err == ""


def test_a_log_ends_with_the_latest_note(capsys):
    with Progress("work", 3) as progress:
        progress.advance(0, "loss -1.5")
    assert capsys.readouterr().err.endswith("loss -1.5\n")
