"""Tell the user's code from the installed libraries."""

import contextlib
import functools
import importlib.util
import re
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IN_LIBRARY_FOLDER = re.compile(r".*/(?:site|dist)-packages(?:/[^/]+|$)")
_STDLIB_AND_OPSTUDY = (f"{sysconfig.get_path('stdlib')}/", f"{PACKAGE}/")
_BUILT_IN_NOTEBOOKS = f"{PACKAGE}/notebooks/"


@functools.cache
def is_installed(file: str | Path) -> bool:
    """Return whether a file or folder belongs to the standard library, to opstudy or to an installed package.

    The code beside the built-in notebooks counts as the user's, even in a wheel.
    """
    path = f"{file}/"
    if path.startswith(_BUILT_IN_NOTEBOOKS):
        return False
    return path.startswith(_STDLIB_AND_OPSTUDY) or bool(IN_LIBRARY_FOLDER.match(str(file)))


def source_of(path: str) -> str:
    """Return the source of a cached module, which an import does not open, and any other path as it is."""
    if path.endswith(".pyc"):
        with contextlib.suppress(ValueError):
            return importlib.util.source_from_cache(path)
    return path
