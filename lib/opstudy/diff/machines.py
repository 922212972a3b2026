"""Several stored runs on one page. `opstudy render` sets them side by side."""

import re
from collections.abc import Sequence
from pathlib import Path

from opstudy import store
from opstudy.analysis.experiment import Run
from opstudy.diff import machines_page
from opstudy.errors import UsageError
from opstudy.results import load_any
from opstudy.run.runs import REPORTS
from opstudy.system import files


def render(folders: Sequence[Path]) -> Path:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError("one of these runs is given twice")
    path = page_path("machines", folders)
    files.write_text(path, machines_page.page(load(folders)))
    return path


def names(folders: Sequence[Path]) -> list[str]:
    """Paths stay out of pages, so folders of one name are told apart by their places in the list."""
    given = [folder.resolve().name for folder in folders]
    return [f"{name} ({place})" if given.count(name) > 1 else name for place, name in enumerate(given, 1)]


def load(folders: Sequence[Path]) -> list[Run]:
    named = zip(names(folders), folders, strict=True)
    return [Run(name, load_any(folder).studies, store.failures(folder)) for name, folder in named]


def page_path(kind: str, folders: Sequence[Path]) -> Path:
    ends = (re.sub(r"[^\w.+-]+", "-", names(folders)[end]).strip("-") for end in (0, -1))
    first, last = (name.encode()[-100:].decode(errors="ignore") for name in ends)  # a file's name has 255 bytes
    return REPORTS / f"{kind}-{first}-to-{last}.html"
