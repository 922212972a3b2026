"""Progress, as a log, a terminal and a notebook get it."""

import sys

import nbformat
import pytest
from nbclient import NotebookClient

from opstudy.system import progress


def measure(label="sizes", least_seconds=30):
    with progress.progress(label, least_seconds) as show:
        show(0.1)
        show(0.5)


def test_a_log_gets_one_line_for_a_long_step_and_no_bar(capsys):
    measure()
    measure("short", 1)
    assert capsys.readouterr() == ("", "sizes should take at least 30 s.\n")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    measure()
    assert "\rsizes, at least 30 s  10%|" in capsys.readouterr().err


def test_a_command_logs_the_progress_of_its_notebook(tmp_path, capsys, monkeypatch):
    with progress.follow("softmax", tmp_path / "status") as refresh:
        refresh()
        monkeypatch.setenv(progress.PROGRESS_FILE, str(tmp_path / "status"))
        measure()
        refresh()
        refresh()
    assert capsys.readouterr().err == "softmax: sizes should take at least 30 s.\n"


@pytest.mark.slow
def test_a_notebook_shows_a_bar_that_leaves_nothing_behind():
    shown = []

    class Watching(NotebookClient):
        def process_message(self, message, *arguments):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *arguments)

    source = "from opstudy.system.progress import progress\nwith progress('<sizes>', 30) as show:\n    show(0.1)"
    notebook = Watching(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])).execute()
    assert '<progress value="0.100"></progress> &lt;sizes&gt;, at least 30 s' in shown
    assert not any(output.get("data") or output.get("text") for output in notebook.cells[0].outputs)
