"""In the caller: find a function as it stood at a git revision, and lay that revision out for the workers."""

import ast
import functools
import inspect
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError
from opstudy.revisions import earlier_code
from opstudy.sending import sources
from opstudy.spec import Variant
from opstudy.system import modules
from opstudy.system.compiling import Compiler


@dataclass(frozen=True)
class Earlier:
    """It stands for a function, which it becomes when a worker unpickles it."""

    repository: Path
    commit: str
    folders: tuple[str, ...]  # of the repository, in which its modules are looked for
    module: str
    name: str
    script: str  # the file, if importing it would also run the comparison

    def __call__(self) -> None:
        raise TypeError("only a worker has this function")

    def __reduce__(self) -> tuple:
        return earlier_code.load, (self.commit, self.folders, self.module, self.name, self.script)


def resolved(variant: Variant) -> tuple[Variant, Earlier]:
    """The variant with its function, or else its prepare step, replaced."""
    compiler = variant.prepare if isinstance(variant.prepare, Compiler) else None
    own: Any = compiler.compiles if compiler else variant.function or variant.prepare
    earlier = _find(own.func if isinstance(own, functools.partial) else own, variant.revision or "")
    new = functools.partial(earlier, *own.args, **own.keywords) if isinstance(own, functools.partial) else earlier
    if compiler:
        return replace(variant, prepare=replace(compiler, compiles=new)), earlier
    return replace(variant, function=new) if variant.function else replace(variant, prepare=new), earlier


def defines_operators(repository: Path) -> bool:
    """torch keeps one definition of a custom operator, so two revisions of one cannot share a process."""
    values = (value for module in _modules_in(repository).values() for value in vars(module).values())
    return any(str(type(value).__module__).startswith(("torch.library", "torch._library")) for value in values)


def check_out(repository: str, commit: str, folder: Path) -> None:
    """Through an index of its own, so that the user's is never touched."""
    index = {"GIT_INDEX_FILE": str(folder / f"{commit}.index")}
    _git(repository, "-c", "core.splitIndex=false", "read-tree", "--no-sparse-checkout", commit, **index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder / commit}/", **index)
    ignored = _git(repository, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    for name in ignored.split("\0"):  # such as a _version.py that the build writes
        if name.endswith(".py") and (target := folder / commit / name).parent.is_dir() and not target.exists():
            shutil.copyfile(Path(repository, name), target)


def _find(given: Any, revision: str) -> Earlier:
    function = inspect.unwrap(given)
    name, module = getattr(function, "__qualname__", "<"), sys.modules.get(getattr(function, "__module__", ""))
    if "<" in name or not inspect.isfunction(function):
        raise UsageError(
            "revision= needs a function that is defined by name at the top level of its file. "
            "For a module or a closure, give the function that builds it as prepare="
        )
    file = Path(function.__code__.co_filename).resolve()
    if not file.is_file() or not getattr(module, "__file__", None) or modules.is_installed(file):
        raise UsageError(f"{name} is not in a file of a git repository, so it has no revision {revision!r}")
    failure = f"{name} is in {file}, which is not in a git repository"
    repository = Path(_git(file.parent, "rev-parse", "--show-toplevel", failure=failure)).resolve()
    failure = f"the repository {repository} has no revision {revision!r}"
    commit = _git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", failure=failure)

    place = file.relative_to(repository)
    stem = (place.parent if file.stem == "__init__" else place.with_suffix("")).parts
    parts = tuple(getattr(function.__globals__.get("__spec__"), "name", function.__module__).split("."))
    parts = parts if stem[-len(parts) :] == parts else stem[-1:]
    tail = Path(*place.parts[len(stem) - len(parts) :])
    tracked = list(map(Path, _git(repository, "ls-tree", "-rz", "--name-only", commit).split("\0")))
    moved = [path for path in tracked if path.parts[-len(tail.parts) :] == tail.parts]  # as into src/
    then = place if place in tracked or len(moved) != 1 or len(tail.parts) == 1 else moved[0]
    source = _git(repository, "show", f"{commit}:{then}", failure=f"{place} did not exist at {revision}")
    if not any(name.rpartition(".")[2] in sources.bound_by(node) for node in ast.walk(ast.parse(source))):
        raise UsageError(f"{name} did not exist in {then} at {revision}")

    today = [Path(module.__file__ or "") for top, module in _modules_in(repository).items() if "." not in top]
    roots = [*map(Path, sys.path), *(path.parents[path.stem == "__init__"] for path in today)]
    inside = [root.resolve() for root in roots if not modules.is_installed(root.resolve())]
    folders = [
        then.parents[len(tail.parts) - 1],
        *(x.relative_to(repository) for x in inside if x.is_relative_to(repository)),
    ]
    searched = tuple(dict.fromkeys([*map(str, folders), "src", "."]))
    return Earlier(repository, commit, searched, ".".join(parts), name, str(then) * (function.__module__ == "__main__"))


def _modules_in(repository: Path) -> dict[str, Any]:
    own = sources.imported().items()
    return {name: sys.modules[name] for name, file in own if Path(file).resolve().is_relative_to(repository)}


def _git(folder: str | Path, *arguments: str, failure: str = "", **variables: str) -> str:
    if not shutil.which("git"):
        raise UsageError("revision= needs git, which is not installed")
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(["git", "-C", str(folder), *arguments], env=inherited | variables, capture_output=True)
    if done.returncode:
        raise UsageError(failure or f"git could not read {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
