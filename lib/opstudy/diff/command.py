"""`opstudy diff`: read two runs, apply the gate, and write the page."""

from pathlib import Path

from opstudy.diff import machines
from opstudy.diff.comparing import DEFAULT_PERCENT, Diff, Gate, compare
from opstudy.diff.view import DiffView
from opstudy.errors import UsageError
from opstudy.system import files


def report(before: Path, after: Path, gate: Gate | None) -> tuple[DiffView, Path]:
    """The diff, and the page that was written."""
    folders = [before, after]
    try:
        first, second = machines.load(folders)
    except UsageError as error:
        if not gate:
            raise
        diff = Diff(machines.names(folders), broken=[str(error)])
    else:  # times are judged even if they cannot fail the gate
        diff = compare(first, second, (gate and gate.slower) or DEFAULT_PERCENT)
    view, path = DiffView(diff, gate), machines.page_path("diff", folders)
    files.write_text(path, view.as_page())
    return view, path
