"""Choose the files that a host needs to run a user's notebooks: each one, and the modules beside it that it imports."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from opstudy.errors import UsageError
from opstudy.run.notebooks import Notebook


def files_of(notebooks: Iterable[Notebook]) -> dict[str, bytes]:
    """Return the contents of the files to send, by their paths in the one folder that a host runs them all in."""
    files: dict[str, bytes] = {}
    for notebook in notebooks:
        for path in [notebook.path, *_imported_files(notebook)]:
            name = str(path.relative_to(notebook.path.parent))
            content = path.read_bytes()
            if name in files and files[name] != content:
                raise UsageError(f"two of these notebooks have different files named {name}; run them one at a time")
            files[name] = content
    return files


def _imported_files(notebook: Notebook) -> set[Path]:
    """Return the files beside a notebook that it imports, directly or through one another."""
    from IPython.core.inputtransformer2 import TransformerManager  # slow to import

    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    unread_sources: list[str | bytes] = [TransformerManager().transform_cell(cell.source) for cell in code_cells]
    files: set[Path] = set()
    while unread_sources:
        for name in _imported_names(unread_sources.pop()):
            new_files = _files_of_module(notebook.path.parent, name) - files
            unread_sources += [path.read_bytes() for path in new_files if path.suffix == ".py"]
            files |= new_files
    return files


def _files_of_module(folder: Path, name: str) -> set[Path]:
    """Return the files in `folder` that make up a top-level module or package. An installed one has none there."""
    # A package goes whole, for its templates. A plain folder may be the user's data, so only its code goes.
    is_package = (folder / name / "__init__.py").is_file()
    pattern = "*" if is_package else "*.py"
    candidates = [folder / f"{name}.py", *(folder / name).rglob(pattern)]
    return {path for path in candidates if _is_source(path, folder)}


def _is_source(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.is_file() and path.suffix != ".pyc" and not is_hidden


def _imported_names(source: str | bytes) -> Iterator[str]:
    """Yield the top-level name of each module that some code imports by an absolute name."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # running it will say where
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name.partition(".")[0] for alias in aliases)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
