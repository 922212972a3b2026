"""The user's own modules, as against the installed libraries, whose versions speak for them."""

import hashlib
import json
import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_installed(file: str | Path) -> bool:
    """The code beside the built-in notebooks counts as the user's, even in a wheel."""
    path = Path(file)
    if path.is_relative_to(PACKAGE / "notebooks"):
        return False
    in_library_folder = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_library_folder or path.is_relative_to(_STANDARD_LIBRARY) or path.is_relative_to(PACKAGE)


def loaded() -> dict[str, str]:
    """The user's modules that this process has imported, each with a digest of its file."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None)
        if name == "__main__" or not file or not Path(file).is_file():
            continue
        if not is_installed(file) and not _is_generated(name, Path(file)):
            found[name] = _digest(file)
    return found


def _is_generated(name: str, file: Path) -> bool:
    """Inductor and PyTensor load what they compile from their caches, where no import would find it."""
    has_source = file.suffix == ".py" and file.stat().st_size > 0
    return not has_source and not _current_digest(name, sys.path)


def write_loaded(path: str) -> None:
    Path(path).write_text(json.dumps(loaded()))


def changed(digests: Mapping[str, str], search_path: list[str]) -> list[str]:
    """The modules that are not what they were, or can no longer be found."""
    return [name for name, digest in digests.items() if _current_digest(name, search_path) != digest]


def _current_digest(name: str, search_path: list[str]) -> str:
    """Of the file that importing a module would now load, without importing it. Empty if there is none."""
    spec, folders = None, search_path
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None and folders is search_path:  # an editable install has a finder of its own
            spec = next(filter(None, (finder.find_spec(part, None) for finder in sys.meta_path)), None)
        if spec is None:
            return ""
        folders = list(spec.submodule_search_locations or [])
    return _digest(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else ""


def _digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
