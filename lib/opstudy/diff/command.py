"""`opstudy diff`: read two runs, apply the gate, and write the page."""

from pathlib import Path

from opstudy.diff import stored_runs
from opstudy.diff.comparing import Diff, compare
from opstudy.diff.gate import DEFAULT_PERCENT, Gate
from opstudy.diff.view import DiffView
from opstudy.errors import UsageError
from opstudy.system import files


def report(before: Path, after: Path, gate: Gate | None) -> tuple[DiffView, Path]:
    """Compare the runs in two folders, and return the diff with the path of its page."""
    view = DiffView(_compare_folders([before, after], gate), gate)
    path = stored_runs.page_path("diff", [before, after])
    files.write_text(path, view.as_page())
    return view, path


def _compare_folders(folders: list[Path], gate: Gate | None) -> Diff:
    try:
        before, after = stored_runs.load(folders)
    except UsageError as error:
        if gate is None:
            raise
        return Diff(stored_runs.names(folders), broken=[str(error)])  # a gate has an exit code for a damaged run
    if gate and gate.slower:
        return compare(before, after, gate.slower)
    return compare(before, after, DEFAULT_PERCENT)  # times are judged even if they cannot fail the gate
