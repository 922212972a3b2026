"""In the caller: find a function as it stood at a git revision, and lay that revision out for the workers."""

import ast
import contextlib
import functools
import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from opstudy.errors import UsageError
from opstudy.job import RevisedVariant
from opstudy.revisions import earlier_code
from opstudy.sending import sources
from opstudy.spec import Variant
from opstudy.system import modules
from opstudy.system.compiling import Compiler
from opstudy.system.processes import scratch_folder


@dataclass(frozen=True)
class EarlierFunction:
    """Stands for a function at a revision, and becomes that function when a worker unpickles it."""

    repository: Path
    commit: str
    checkouts: Path  # holds a folder for each commit
    folders: tuple[str, ...]  # of the repository, in which its modules are looked for
    module: str
    name: str
    script: str  # the file, if importing it would also run the comparison

    def __call__(self) -> None:
        raise TypeError("only a worker has this function")

    def __reduce__(self) -> tuple:
        return earlier_code.load, (self.checkouts, self.commit, self.folders, self.module, self.name, self.script)


@contextlib.contextmanager
def checked_out(variants: Mapping[str, Variant]) -> Iterator[dict[str, RevisedVariant]]:
    """Yield a replacement for each variant that names a revision. The checkouts are removed on leaving."""
    with_revision = {name: variant for name, variant in variants.items() if variant.revision}
    if not with_revision:
        yield {}
        return
    with scratch_folder() as checkouts:
        yield {name: _revised(variant, checkouts) for name, variant in with_revision.items()}


def _revised(variant: Variant, checkouts: Path) -> RevisedVariant:
    """Replace a variant's function, or else its prepare step, by the one at its revision."""
    compiler = variant.prepare if isinstance(variant.prepare, Compiler) else None
    current: Any = compiler.compiles if compiler else variant.function or variant.prepare
    is_partial = isinstance(current, functools.partial)
    earlier = _find(current.func if is_partial else current, variant.revision or "", checkouts)
    if not (checkouts / earlier.commit).exists():
        _check_out(earlier.repository, earlier.commit, checkouts)
    function = functools.partial(earlier, *current.args, **current.keywords) if is_partial else earlier
    if compiler:
        variant = replace(variant, prepare=replace(compiler, compiles=function))
    elif variant.function:
        variant = replace(variant, function=function)
    else:
        variant = replace(variant, prepare=function)
    # torch keeps one definition of a custom operator, so two revisions of one cannot share a process. Naming the
    # state that a variant changes is what isolates it, and its rows give that state as the reason.
    changed_state = "custom operators" if _defines_operators(earlier.repository) else ""
    return RevisedVariant(variant, earlier.commit, changed_state)


def _defines_operators(repository: Path) -> bool:
    values = (value for module in _modules_in(repository).values() for value in vars(module).values())
    return any(str(type(value).__module__).startswith(("torch.library", "torch._library")) for value in values)


def _check_out(repository: Path, commit: str, checkouts: Path) -> None:
    """Write a commit's files to a folder. It goes through a separate index, so that the user's is never touched."""
    index = {"GIT_INDEX_FILE": str(checkouts / f"{commit}.index")}
    _git(repository, "-c", "core.splitIndex=false", "read-tree", "--no-sparse-checkout", commit, **index)
    _git(repository, "checkout-index", "--all", f"--prefix={checkouts / commit}/", **index)
    ignored = _git(repository, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    for name in ignored.split("\0"):  # such as a _version.py that the build writes
        target = checkouts / commit / name
        if name.endswith(".py") and target.parent.is_dir() and not target.exists():
            shutil.copyfile(repository / name, target)


def _find(wrapped: Any, revision: str, checkouts: Path) -> EarlierFunction:
    """Find where a function was at a revision, or raise UsageError."""
    function = inspect.unwrap(wrapped)
    file = _source_file(function, revision)
    name = function.__qualname__
    failure = f"{name} is in {file}, which is not in a git repository"
    repository = Path(_git(file.parent, "rev-parse", "--show-toplevel", failure=failure)).resolve()
    failure = f"the repository {repository} has no revision {revision!r}"
    commit = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", failure=failure)

    path_today = file.relative_to(repository)
    module, module_path = _module_of(function, path_today)
    path_then = _path_at(repository, commit, path_today, module_path)
    source = _git(repository, "show", f"{commit}:{path_then}", failure=f"{path_today} did not exist at {revision}")
    short_name = name.rpartition(".")[2]
    if not any(short_name in sources.bound_by(node) for node in ast.walk(ast.parse(source))):
        raise UsageError(f"{name} did not exist in {path_then} at {revision}")

    import_root = path_then.parents[len(module_path.parts) - 1]
    folders = tuple(dict.fromkeys([str(import_root), *_import_roots(repository), "src", "."]))
    script = str(path_then) if function.__module__ == "__main__" else ""
    return EarlierFunction(repository, commit, checkouts, folders, module, name, script)


def _source_file(function: Any, revision: str) -> Path:
    if not inspect.isfunction(function) or "<" in function.__qualname__:
        raise UsageError(
            "revision= needs a function that is defined by name at the top level of its file. "
            "For a module or a closure, give the function that builds it as prepare="
        )
    file = Path(function.__code__.co_filename).resolve()
    module_file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if not file.is_file() or not module_file or modules.is_installed(file):
        raise UsageError(
            f"{function.__qualname__} is not in a file of a git repository, so it has no revision {revision!r}"
        )
    return file


def _module_of(function: FunctionType, path: Path) -> tuple[str, Path]:
    """Return the name under which to import a function's file, and the end of its path that spells that name.

    For src/kit/core.py these are "kit.core" and kit/core.py.
    """
    path_parts = (path.parent if path.stem == "__init__" else path.with_suffix("")).parts
    imported_as = getattr(function.__globals__.get("__spec__"), "name", function.__module__)
    name_parts = tuple(imported_as.split("."))
    if path_parts[-len(name_parts) :] != name_parts:  # a script, or a file that pytest loaded
        name_parts = path_parts[-1:]
    return ".".join(name_parts), Path(*path.parts[len(path_parts) - len(name_parts) :])


def _path_at(repository: Path, commit: str, path_today: Path, module_path: Path) -> Path:
    """Return where a module lay at a commit. Its package may have been moved since, as into src/."""
    tracked = [Path(name) for name in _git(repository, "ls-tree", "-rz", "--name-only", commit).split("\0")]
    length = len(module_path.parts)
    if path_today in tracked or length == 1:
        return path_today
    candidates = [path for path in tracked if path.parts[-length:] == module_path.parts]
    return candidates[0] if len(candidates) == 1 else path_today


def _import_roots(repository: Path) -> list[str]:
    """Return the folders of a repository from which modules are imported today."""
    roots = [Path(entry) for entry in sys.path]
    for name, module in _modules_in(repository).items():
        if "." not in name:
            file = Path(module.__file__ or "")
            roots.append(file.parent.parent if file.stem == "__init__" else file.parent)
    resolved = [root.resolve() for root in roots]
    inside = [root for root in resolved if root.is_relative_to(repository) and not modules.is_installed(root)]
    return [str(root.relative_to(repository)) for root in inside]


def _modules_in(repository: Path) -> dict[str, ModuleType]:
    files = sources.imported()
    return {name: sys.modules[name] for name in files if Path(files[name]).resolve().is_relative_to(repository)}


def _git(folder: Path, *arguments: str, failure: str = "", **variables: str) -> str:
    """Return what a git command prints. If it fails, raise UsageError with `failure`, or else with git's reason."""
    if not shutil.which("git"):
        raise UsageError("revision= needs git, which is not installed")
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(["git", "-C", str(folder), *arguments], env=inherited | variables, capture_output=True)
    if done.returncode:
        raise UsageError(failure or f"git could not read {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
