"""Files that appear whole or not at all, names that are safe as folders, and the cache folder."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opstudy.errors import UsageError


def is_name(name: object) -> bool:
    """Return whether this is text that is safe as the name of one folder."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.+-]{0,99}", name))


def require_name(what: str, name: object) -> None:
    """Raise UsageError unless `name` is safe as a folder's name. Runs and studies are stored as folders."""
    if not is_name(name):
        raise UsageError(
            f"{what} name {name!r} must be a name, not a path: up to 100 letters, digits and . _ + -, "
            "starting with a letter or digit"
        )


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder in `parent` to build files in, and remove what is left of it afterwards.

    It lies beside the files' destination because a rename cannot cross file systems.
    """
    folder = parent / f".partial-{uuid.uuid4().hex[:12]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_staging(parent: Path) -> None:
    """Remove the staging folders that a killed process left in `parent`."""
    for folder in parent.glob(".partial-*"):
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    """Write a file so that a reader sees all of it or none of it."""
    with staging(path.parent) as folder:
        (folder / path.name).write_text(text, encoding="utf-8")
        (folder / path.name).replace(path)


def cache_folder() -> Path:
    """Return the folder for what opstudy keeps on this machine between runs. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "opstudy"
