"""In the caller: find the repository and the commit of each variant that names a revision, and lay that commit out."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError
from opstudy.job import Revision
from opstudy.revisions import git, laying_out
from opstudy.revisions.laying_out import Layout
from opstudy.revisions.old_tree import OldTree
from opstudy.revisions.substituting import Substitutes
from opstudy.sending import sources
from opstudy.spec import Variant
from opstudy.system import modules
from opstudy.system.compiling import Compiler
from opstudy.system.processes import scratch_folder

_USUAL_ROOTS = ("src", ".")


@contextlib.contextmanager
def checked_out(variants: Mapping[str, Variant]) -> Iterator[list[Revision]]:
    """Yield each revision that some variants name. Its files are removed on leaving."""
    by_commit: dict[tuple[Path, str], dict[str, Variant]] = {}
    for name, variant in variants.items():
        if variant.revision:
            repository = _repository_of(inspect.unwrap(_function_of(variant)), variant.revision)
            by_commit.setdefault((repository, git.commit_of(repository, variant.revision)), {})[name] = variant
    if not by_commit:
        yield []
        return
    with scratch_folder() as scratch:
        yield [_revision(*place, sharing, scratch.resolve()) for place, sharing in by_commit.items()]


def _revision(repository: Path, commit: str, variants: dict[str, Variant], scratch: Path) -> Revision:
    layout = laying_out.lay_out(repository, commit, scratch / commit[:12])
    revision = next(iter(variants.values())).revision or ""
    earlier_roots = [*_earlier_roots(repository, layout), *(repository / name for name in _USUAL_ROOTS)]
    tree = OldTree(revision, commit, repository, layout, _todays_roots(repository), earlier_roots)
    substitutes = Substitutes(tree, [inspect.unwrap(_function_of(variant)) for variant in variants.values()])
    revised = {
        name: _with_function(variant, substitutes.of_variant(_function_of(variant)))
        for name, variant in variants.items()
    }
    return Revision(tree, revised, substitutes.reduce)


def _given(variant: Variant) -> Any:
    """Return a variant's function, or else its prepare step. It may be a partial."""
    if isinstance(variant.prepare, Compiler):
        return variant.prepare.compiles
    return variant.function or variant.prepare


def _function_of(variant: Variant) -> Any:
    given = _given(variant)
    return given.func if isinstance(given, functools.partial) else given


def _with_function(variant: Variant, function: Any) -> Variant:
    given = _given(variant)
    if isinstance(given, functools.partial):
        function = functools.partial(function, *given.args, **given.keywords)
    if isinstance(variant.prepare, Compiler):
        return replace(variant, prepare=replace(variant.prepare, compiles=function))
    return replace(variant, function=function) if variant.function else replace(variant, prepare=function)


def _repository_of(function: Any, revision: str) -> Path:
    if not inspect.isfunction(function):
        raise UsageError(
            "revision= needs a function that is defined by name in a file. "
            "For a module, give the function that builds it as prepare="
        )
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if not file or modules.is_installed(file) or not Path(function.__code__.co_filename).is_file():
        raise UsageError(
            f"{function.__qualname__} is not in a file of a git repository, so it has no revision {revision!r}"
        )
    return Path(git.text(Path(file).resolve().parent, "rev-parse", "--show-toplevel")).resolve()


def _top_level_modules(repository: Path) -> dict[str, Path]:
    """Return the file of each top-level module that has been imported from a repository, or a package's folder."""
    places = {}
    for name, file in sources.imported().items():
        path = Path(file).resolve()
        if "." not in name and path.is_relative_to(repository):
            places[name] = path.parent if path.stem == "__init__" else path
    return places


def _todays_roots(repository: Path) -> list[Path]:
    """Return the folders of a repository from which modules are imported. An editable install may use a hook."""
    on_path = [Path(entry).resolve() for entry in sys.path]
    roots = [root for root in on_path if root.is_relative_to(repository) and not modules.is_installed(root)]
    return list(dict.fromkeys([*roots, *(place.parent for place in _top_level_modules(repository).values())]))


def _earlier_roots(repository: Path, layout: Layout) -> Iterator[Path]:
    """Yield the folder that held each module which has been moved since, as into src/."""
    for place in _top_level_modules(repository).values():
        ending = (place.name, "__init__.py") if place.is_dir() else (place.name,)
        moved = [file for file in layout.changed if file.parts[-len(ending) :] == ending and not file.exists()]
        if len(moved) == 1:
            yield moved[0].parents[len(ending) - 1]
