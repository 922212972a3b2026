"""The user's own code, as against the installed libraries."""

import functools
import re
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
IN_LIBRARY_FOLDER = re.compile(r".*/(?:site|dist)-packages(?:/[^/]+|$)")
_BUILT_IN = (f"{sysconfig.get_path('stdlib')}/", f"{PACKAGE}/")


@functools.cache
def is_installed(file: str | Path) -> bool:
    """The code beside the built-in notebooks counts as the user's, even in a wheel."""
    path = f"{file}/"
    is_library = path.startswith(_BUILT_IN) or bool(IN_LIBRARY_FOLDER.match(str(file)))
    return is_library and not path.startswith(f"{PACKAGE}/notebooks/")
