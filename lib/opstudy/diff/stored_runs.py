"""Reading several stored runs, and naming the page that is written about them."""

import re
from collections.abc import Sequence
from pathlib import Path

from opstudy import store
from opstudy.analysis.experiment import Run
from opstudy.results import load_any
from opstudy.run.rendering import REPORTS

_MOST_BYTES_OF_A_NAME = 100  # two of them must fit in a file's name, which has 255 bytes


def load(folders: Sequence[Path]) -> list[Run]:
    named_folders = zip(names(folders), folders, strict=True)
    return [Run(name, load_any(folder).studies, store.failures(folder)) for name, folder in named_folders]


def names(folders: Sequence[Path]) -> list[str]:
    """Return a name for each run. Paths stay out of pages, so folders of one name are told apart by a number."""
    folder_names = [folder.resolve().name for folder in folders]
    return [
        f"{name} ({number})" if folder_names.count(name) > 1 else name for number, name in enumerate(folder_names, 1)
    ]


def page_path(kind: str, folders: Sequence[Path]) -> Path:
    """Return the path for a page about these runs, such as reports/diff-before-to-after.html."""
    run_names = names(folders)
    return REPORTS / f"{kind}-{_for_file_name(run_names[0])}-to-{_for_file_name(run_names[-1])}.html"


def _for_file_name(name: str) -> str:
    safe_name = re.sub(r"[^\w.+-]+", "-", name).strip("-")
    return safe_name.encode()[-_MOST_BYTES_OF_A_NAME:].decode(errors="ignore")
