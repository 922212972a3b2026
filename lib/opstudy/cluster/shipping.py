"""What a cluster's host needs to run a user's notebooks: each one, and the modules beside it that it imports."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from opstudy.errors import UsageError
from opstudy.run.notebooks import Notebook


def files_of(notebooks: Iterable[Notebook]) -> dict[str, bytes]:
    """By their paths in the one folder that a host runs them all in."""
    files: dict[str, bytes] = {}
    for notebook in notebooks:
        for path in [notebook.path, *_imported_files(notebook)]:
            name, content = str(path.relative_to(notebook.path.parent)), path.read_bytes()
            if files.setdefault(name, content) != content:
                raise UsageError(f"two of these notebooks have different files named {name}; run them one at a time")
    return files


def _imported_files(notebook: Notebook) -> set[Path]:
    from IPython.core.inputtransformer2 import TransformerManager  # slow to import

    folder, found = notebook.path.parent, set[Path]()
    sources = [TransformerManager().transform_cell(cell.source) for cell in notebook.cells if cell.cell_type == "code"]
    unread: list[str | bytes] = [*sources]
    while unread:
        for name in _imported_names(unread.pop()):
            # A package goes whole, for its templates. A plain folder may be the user's data, so only its code goes.
            inside = (folder / name).rglob("*" if (folder / name / "__init__.py").is_file() else "*.py")
            paths = {path for path in [folder / f"{name}.py", *inside] if _is_source(path, folder)}
            unread += [path.read_bytes() for path in paths - found if path.suffix == ".py"]
            found |= paths
    return found


def _is_source(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.is_file() and path.suffix != ".pyc" and not is_hidden


def _imported_names(source: str | bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):  # running it will say where
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names=names):
                    yield from (alias.name.partition(".")[0] for alias in names)
                case ast.ImportFrom(module=str(module), level=0):
                    yield module.partition(".")[0]
