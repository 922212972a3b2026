"""Find a study's notebook, and check its parameters before anything is measured."""

import ast
import contextlib
import hashlib
import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from opstudy.errors import UsageError, require_choice
from opstudy.system import files

DEFAULT_STUDIES = ("softmax", "cummax", "layout", "conformance")
SET_BY_COMMAND = ("run_dir", "preset", "device")
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the notebooks in the package; a checkout holds them beside lib/.
_BUILT_IN = _PACKAGE / "notebooks" if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parents[1] / "notebooks"
_TEMPLATE = "template"
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


@dataclass(frozen=True)
class Parameter:
    default: Any
    kind: str  # int, float, bool, str, or list[...] of one of them
    private: bool = False  # its value may be a path, or a name from the user's data

    def parse(self, name: str, text: str) -> Any:
        is_list = self.kind.startswith("list")
        item = self.kind[5:-1] or "any" if is_list else self.kind
        try:
            if not is_list:
                return _parse_scalar(item, text)
            items = text.strip().removeprefix("[").removesuffix("]").split(",")
            return [_parse_scalar(item, each.strip().strip("'\"") or None) for each in items]
        except ValueError:
            wanted = _TYPE_NAMES.get(item, "a value")
            wanted = f"a list such as [a,b], each item {wanted}" if is_list else wanted
            raise UsageError(f"parameter {name} must be {wanted}, not {text!r}") from None


@dataclass(frozen=True)
class Notebook:
    name: str
    path: Path
    cells: list[Any]
    parameters: dict[str, Parameter]

    @property
    def digest(self) -> str:
        return _digest(cell.source.encode() for cell in self.cells)

    @property
    def folder(self) -> Path:
        """Where it runs. As in JupyterLab, a user's notebook finds the modules and files that lie beside it."""
        return Path.cwd() if self.path.parent == _BUILT_IN else self.path.parent

    def private(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self.parameters[name].private and value}

    def shareable(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | dict.fromkeys(self.private(values), "(private)")

    def private_digest(self, values: dict[str, Any]) -> str:
        """Changes when a private value does, or a file that one names."""
        hidden = sorted(self.private(values).items())
        parts = [repr(hidden)]
        for _, value in hidden:
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                status = (self.folder / Path(str(value)).expanduser()).stat()
                parts.append(f"{status.st_size} {status.st_mtime_ns}")
        return _digest(part.encode() for part in parts) if hidden else ""

    def check_plan(self, values: dict[str, Any]) -> None:
        """Run the cells up to the one tagged `plan`, where a study refuses the values that it cannot use."""
        code = [cell for cell in self.cells if cell.cell_type == "code"]
        last = max((position for position, cell in enumerate(code) if _tagged(cell, "plan")), default=-1)
        namespace: dict[str, Any] = {"__name__": "__plan__"}
        for cell in code[: last + 1]:
            try:
                with contextlib.chdir(self.folder), _importing_from(self.path.resolve().parent):
                    exec(compile(cell.source, self.path.name, "exec"), namespace)
            except UsageError:
                raise
            except (Exception, SystemExit):
                return  # a fault in the notebook, or IPython's syntax: running it will tell
            if _tagged(cell, "parameters"):
                namespace |= values


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.ipynb"))}


def new(name: str) -> Path:
    """Write the template, under this name, into the working directory."""
    name = name.removesuffix(".ipynb")
    _require_study_name(name)
    path, text = Path(f"{name}.ipynb"), built_in()[_TEMPLATE].read_text("utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text.replace(rf"Study(\"{_TEMPLATE}\"", rf"Study(\"{name}\""))
    except FileExistsError:
        raise UsageError(f"{path} already exists, and is left as it is; choose another name") from None
    return path


def choose(studies: list[str]) -> dict[str, Notebook]:
    """By the name or path that was given."""
    chosen = {study: find(study) for study in studies or DEFAULT_STUDIES}
    if len({notebook.name for notebook in chosen.values()}) < len(chosen):
        raise UsageError("two of these notebooks have the same name; rename one")
    return chosen


def find(study: str) -> Notebook:
    if not study.endswith(".ipynb"):
        if study not in built_in() and Path(f"{study}.ipynb").is_file():
            raise UsageError(f"{study} is not a built-in study; for your notebook, give its file: {study}.ipynb")
        require_choice("study", study, built_in())
    path = built_in().get(study, Path(study))
    _require_study_name(path.stem)
    cells = read(path).cells
    tagged = [cell for cell in cells if _tagged(cell, "parameters")]
    parameters = _parameters(path, tagged[0].source) if tagged else {}
    if missing := [name for name in SET_BY_COMMAND if name not in parameters]:
        raise UsageError(f"{path} needs a cell tagged `parameters` that sets {', '.join(missing)}")
    return Notebook(path.stem, path, cells, parameters)


def read(path: Path) -> Any:
    try:
        return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing") from None
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise UsageError(f"{path} is damaged, or not a notebook: {str(error).splitlines()[0]}") from None


def split_settings(text: str) -> list[str]:
    """Split "a=1 b=[2, 3]" as a shell would, but keep a list in one piece."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the parameters {text!r}: {error}") from None
    settings: list[str] = []
    for word in words:
        if settings and re.fullmatch(r"\w+=\[[^]]*", settings[-1]):
            settings[-1] += word
        else:
            settings.append(word)
    return settings


def assign(notebooks: list[Notebook], settings: list[str]) -> dict[str, dict[str, Any]]:
    """Give each setting to the studies that declare it, as the type that they declare."""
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


def as_setting(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name}=[{','.join(as_setting('', item)[1:] for item in value)}]"
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def library_digest() -> str:
    return _digest(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))


def _require_study_name(name: str) -> None:
    files.require_name("study", name)
    if name.lower() == "index":
        raise UsageError("a study cannot be named index, which is the summary's page; choose another name")


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def _parameters(path: Path, source: str) -> dict[str, Parameter]:
    parameters = {}
    try:
        for statement in ast.parse(source).body:
            comment = source.split("\n")[(statement.end_lineno or 1) - 1].encode()[statement.end_col_offset :]
            private = comment.strip().startswith(b"# private")
            match statement:
                case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                    kind = ast.unparse(annotation).removesuffix(" | None")
                    parameters[name] = Parameter(ast.literal_eval(value), kind, private)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    default = ast.literal_eval(value)
                    items = isinstance(default, list) and default
                    kind = f"list[{type(items[0]).__name__}]" if items else type(default).__name__
                    parameters[name] = Parameter(default, kind, private)
                case _:
                    raise ValueError
    except (SyntaxError, ValueError):
        raise UsageError(
            f"the parameters cell of {path} may hold only lines such as `name = 1`, with literals"
        ) from None
    return parameters


def _parse_scalar(kind: str, text: str | None) -> Any:
    if text is None:
        raise ValueError
    if kind == "str":
        return text
    if kind == "bool":
        return bool(["false", "true"].index(text.lower()))
    if kind in ("int", "float"):
        value = int(text) if kind == "int" else float(text)
        if value != value or abs(value) == float("inf"):
            raise ValueError
        return value
    try:  # the notebook declares no type
        return json.loads(text)
    except ValueError:
        return text
