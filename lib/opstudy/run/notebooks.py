"""Find a study's notebook, copy it, and give it its parameters."""

import contextlib
import functools
import hashlib
import json
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from opstudy.errors import UsageError, require_choice
from opstudy.run.parameters import Parameter, as_json, declared_in
from opstudy.system import files, privacy, private_marks
from opstudy.system.modules import PACKAGE
from opstudy.system.secret import keyed_digest

DEFAULT_STUDIES = ("softmax", "cummax", "layout", "conformance")
SET_BY_COMMAND = ("run_dir", "preset", "device")
# A wheel holds the notebooks in the package; a checkout holds them beside lib/.
_BUILT_IN = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parents[1] / "notebooks"
_TEMPLATE = "template"
# In the scratch folder of a notebook that is being run:
RUN_DIR = "results"  # what it saves
EXECUTED = "executed.ipynb"  # the notebook, with its outputs
MORE_PARAMETERS = "more-parameters"  # the tag of a later cell, for the parameters of one section


@dataclass(frozen=True)
class Notebook:
    """A study's notebook, as it was read from its file."""

    name: str
    path: Path
    cells: list[Any]
    parameters: dict[str, Parameter]

    @property
    def digest(self) -> str:
        """A digest of its cells. It is keyed, since they may hold private values."""
        return keyed_digest([cell.source for cell in self.cells])

    @property
    def folder(self) -> Path:
        """The folder that it runs in. As in JupyterLab, a user's notebook finds the modules and files beside it."""
        return Path.cwd() if self.path.parent == _BUILT_IN else self.path.parent

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.parameters.items() if name != "run_dir"}

    @property
    def search_path(self) -> list[str]:
        """The folders in which its imports are looked for."""
        return [str(self.path.resolve().parent), str(self.folder.resolve()), *sys.path]

    def private(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that must be hidden. An empty one says only that nothing was given."""
        return {name: value for name, value in values.items() if self.parameters[name].private and value}

    def given_to(self, cell: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that replace the defaults of one cell of parameters."""
        return {name: values[name] for name in declared_in(self.path, cell.source) if name in values}

    def shareable(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values, with the private ones hidden."""
        return values | dict.fromkeys(self.private(values), privacy.HIDDEN)

    def private_digest(self, values: dict[str, Any]) -> str:
        """Return a digest that changes when a private value does, or a file that one names. Empty if there is none."""
        hidden = sorted(as_json(self.private(values)).items())
        if not hidden:
            return ""
        parts = [repr(hidden)]
        for _, value in hidden:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # most values name no file
                status = (self.folder / Path(str(value)).expanduser()).stat()
                parts.append(f"{status.st_size} {status.st_mtime_ns}")
        return keyed_digest(parts)


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.ipynb"))}


def published() -> dict[str, list[str]]:
    """Return the claim that each built-in study tests, and its published figure."""
    return json.loads((_BUILT_IN / "published.json").read_text("utf-8"))


def new(name: str, source: str = _TEMPLATE) -> list[Path]:
    """Copy a built-in study and the code beside it into the working folder. Return the paths that were written."""
    name = name.removesuffix(".ipynb")
    _require_study_name(name)
    require_choice("study", source, built_in())
    path = Path(f"{name}.ipynb")
    text = built_in()[source].read_text("utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text.replace(rf"Study(\"{source}\"", rf"Study(\"{name}\""))
    except FileExistsError:
        raise UsageError(f"{path} already exists, and is left as it is; choose another name") from None
    support = Path(f"{source}_support")
    if not (_BUILT_IN / support).is_dir():
        return [path]
    if support.exists():
        if not _holds_built_in_code(support):
            print(
                f"{support}/ already exists and differs from the built-in one, and is left as it is. If {path} cannot "
                f"import from it, run this command in another folder, or move {support}/ and {path} away and repeat "
                f"it. Your other notebooks may still need that {support}/.",
                file=sys.stderr,
            )
        return [path]
    shutil.copytree(_BUILT_IN / support, support, ignore=shutil.ignore_patterns("__pycache__"))
    return [support, path]


def _holds_built_in_code(support: Path) -> bool:
    """Return whether a folder has every module of its built-in namesake, unchanged."""
    for original in (_BUILT_IN / support).rglob("*.py"):
        copy = original.relative_to(_BUILT_IN)
        if not copy.is_file() or copy.read_bytes() != original.read_bytes():
            return False
    return True


def choose(studies: list[str]) -> dict[str, Notebook]:
    """Return the notebooks of these studies, or of the default ones, by the name or path that was given."""
    chosen = {study: find(study) for study in studies or DEFAULT_STUDIES}
    if len({notebook.name for notebook in chosen.values()}) < len(chosen):
        raise UsageError("two of these notebooks have the same name; rename one")
    return chosen


def find(study: str) -> Notebook:
    """Read a study's notebook. `study` is the name of a built-in one, or a path that ends in .ipynb."""
    if not study.endswith(".ipynb"):
        if study not in built_in() and Path(f"{study}.ipynb").is_file():
            raise UsageError(f"{study} is not a built-in study; for your notebook, give its file: {study}.ipynb")
        require_choice("study", study, built_in())
    path = built_in().get(study, Path(study))
    _require_study_name(path.stem)
    cells = read(path).cells
    for cell in cells:
        if cell.cell_type == "code" and (reason := private_marks.refusal(cell.source)):
            raise UsageError(f"in {path}, {reason}")
    first_parameters = [cell.source for cell in cells if tagged(cell, "parameters")][:1]
    more_parameters = [cell.source for cell in cells if tagged(cell, MORE_PARAMETERS)]
    parameters = declared_in(path, "\n".join(first_parameters + more_parameters))
    missing = [name for name in SET_BY_COMMAND if name not in parameters]
    if missing:
        raise UsageError(f"{path} needs a cell tagged `parameters` that sets {', '.join(missing)}")
    return Notebook(path.stem, path, cells, parameters)


def read(path: Path) -> Any:
    """Return a notebook's document, as nbformat has it. Raise UsageError if the file is missing or damaged."""
    try:
        return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing") from None
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise UsageError(f"{path} is damaged, or not a notebook: {str(error).splitlines()[0]}") from None


def assign(notebooks: list[Notebook], settings: list[str]) -> dict[str, dict[str, Any]]:
    """Return each study's values: a setting goes to the studies that declare it, as the type that they declare."""
    known = [name for notebook in notebooks for name in notebook.parameters if name not in SET_BY_COMMAND]
    values: dict[str, dict[str, Any]] = {notebook.name: {} for notebook in notebooks}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise UsageError(f"a parameter is given as name=value, not {setting!r}")
        if name in SET_BY_COMMAND:
            option = name.removesuffix("_dir")
            raise UsageError(f"{name} is not set as a parameter: use --{option}, or {option.upper()}= with make")
        require_choice("parameter", name, dict.fromkeys(known))
        for notebook in notebooks:
            if name in notebook.parameters:
                values[notebook.name][name] = notebook.parameters[name].parse(name, text)
    return values


@functools.cache
def library_digest() -> str:
    """Return a digest of all of opstudy's source. That is no secret, so the digest is the same on every machine."""
    sources = [path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]


def _require_study_name(name: str) -> None:
    files.require_name("study", name)
    if name.lower() == "index":
        raise UsageError("a study cannot be named index, which is the summary's page; choose another name")


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])
