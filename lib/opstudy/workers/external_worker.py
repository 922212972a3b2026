"""A script that lets another Python import a few of the caller's packages, and then runs some code there."""

import json
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _Lender:
    """An import hook that finds each lent package in its folder, and nothing else there."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    sys.meta_path.insert(0, _Lender(json.loads(sys.argv.pop(1))))
    exec(sys.argv.pop(1), {"__name__": "__main__"})
