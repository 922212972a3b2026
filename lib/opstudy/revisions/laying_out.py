"""Write a repository's files as they stood at a commit, in the caller.

Only Python files and files that have changed are written. The rest are links to today's, so large data is neither
copied nor fetched.
"""

import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from opstudy.revisions import git

_LINK, _SUBMODULE = "120000", "160000"  # git's modes
_LFS_POINTER = re.compile(rb"version https://git-lfs\.\S+\noid sha256:(\w{64})\n")
_LONGEST_POINTER = 1024


@dataclass(frozen=True)
class Unfetched:
    """A changed file whose old contents are not on this machine. A short text stands in for it."""

    repository: Path
    name: str  # as git knows it: "commit:path"

    def fetch_to(self, file: Path) -> None:
        """Replace the stand-in in one step, since another process may be reading it."""
        contents = git.output(self.repository, "cat-file", "--filters", self.name)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as fetched:
            fetched.write(contents)
        Path(fetched.name).replace(file)


@dataclass
class Layout:
    """The files of one commit. Every path in its fields is today's, and `old` gives the one that was laid out."""

    folder: Path  # stands for the root of the file system, so that a path such as ../data leads where it does today
    folders: set[Path] = field(default_factory=set)  # that the commit has
    changed: set[Path] = field(default_factory=set)  # the commit's files that are different today, or gone
    added: set[Path] = field(default_factory=set)  # the tracked files that the commit lacks
    unfetched: dict[Path, Unfetched] = field(default_factory=dict)
    missing_submodules: dict[Path, str] = field(default_factory=dict)  # each with the commit that it lacks

    def old(self, path: Path) -> Path:
        return self.folder / path.relative_to("/")

    def today(self, path: Path) -> Path:
        """Return the path that a laid-out one stands for. Any other is returned as it is."""
        return "/" / path.relative_to(self.folder) if path.is_relative_to(self.folder) else path


def lay_out(repository: Path, commit: str, folder: Path) -> Layout:
    """Write a commit's files under `folder`. The user's working tree and index are not touched."""
    layout = Layout(folder)
    _add_repository(layout, repository, commit)
    for existing in layout.folders:
        _link_what_is_new(layout, existing)
    for parent in repository.parents:
        for entry in _entries(parent):
            _link(layout, entry)
    return layout


def _add_repository(layout: Layout, repository: Path, commit: str) -> None:
    _add_folder(layout, repository)
    differences = _differences(repository, commit)
    to_write, submodules, blobs = [], {}, {}
    for entry in git.entries(repository, "ls-tree", "-r", commit):
        description, name = entry.split("\t", 1)
        mode, _, identity = description.split()
        path = repository / name
        _add_folder(layout, path.parent)
        if mode == _SUBMODULE:
            submodules[path] = identity
        elif path in differences:
            blobs[name] = identity
        elif mode == _LINK or (name.endswith(".py") and path.exists()):  # `Path(__file__).resolve()` must stay here
            to_write.append(name)
        elif path.exists():
            _link(layout, path)
    changed = {repository / name for name in blobs}
    layout.changed |= changed
    layout.added |= differences - changed - submodules.keys()

    absent = _absent_blobs(repository, commit)
    remote = {name for name, blob in blobs.items() if blob in absent and not name.endswith(".py")}
    _write(layout, repository, commit, [*to_write, *blobs.keys() - remote])
    for name in blobs:
        _fetch_or_defer(layout, repository, commit, name, is_remote=name in remote)
    for path, identity in submodules.items():
        _add_submodule(layout, path, identity)


def _add_folder(layout: Layout, folder: Path) -> None:
    if folder not in layout.folders:
        layout.old(folder).mkdir(parents=True, exist_ok=True)
        if layout.folders:  # the first is the repository itself
            _add_folder(layout, folder.parent)
        layout.folders.add(folder)


def _add_submodule(layout: Layout, path: Path, commit: str) -> None:
    is_checked_out = (path / ".git").exists()
    if is_checked_out and git.commit_if_any(path, commit):
        _add_repository(layout, path, commit)
    else:
        layout.missing_submodules[path] = commit
        _link(layout, path)


def _differences(repository: Path, commit: str) -> set[Path]:
    """Return the paths at which the working tree differs from a commit. git diff may write to its index."""
    index = repository / git.text(repository, "rev-parse", "--git-path", "index")
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GIT_INDEX_FILE": str(shutil.copy2(index, folder))}
        options = ["--name-only", "--no-renames", "--ignore-submodules"]
        names = git.entries(repository, "diff", *options, commit, "--", variables=variables)
    return {repository / name for name in names}


def _absent_blobs(repository: Path, commit: str) -> set[str]:
    """Return the contents that a partial clone has not fetched."""
    listed = git.text(repository, "rev-list", "--objects", "--no-object-names", "--missing=print", "--no-walk", commit)
    return {line[1:] for line in listed.splitlines() if line.startswith("?")}


def _write(layout: Layout, repository: Path, commit: str, names: list[str]) -> None:
    """Write these files through a separate index. A file in Git LFS is written as its pointer."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"GIT_INDEX_FILE": f"{folder}/index", "GIT_LFS_SKIP_SMUDGE": "1"}
        git.output(
            repository, "-c", "core.splitIndex=false", "read-tree", "--no-sparse-checkout", commit, variables=variables
        )
        listed = b"".join(os.fsencode(name) + b"\0" for name in names)
        prefix = f"--prefix={layout.old(repository)}/"
        git.output(repository, "checkout-index", prefix, "-z", "--stdin", stdin=listed, variables=variables)


def _fetch_or_defer(layout: Layout, repository: Path, commit: str, name: str, *, is_remote: bool) -> None:
    """Replace an LFS pointer by its file if that is on this machine. Leave a remote file until it is opened."""
    unfetched, file = Unfetched(repository, f"{commit}:{name}"), layout.old(repository / name)
    if not is_remote:
        is_small = not file.is_symlink() and file.stat().st_size <= _LONGEST_POINTER
        pointer = _LFS_POINTER.match(file.read_bytes()) if is_small else None
        if not pointer:
            return
        digest = pointer[1].decode()
        store = repository / git.text(repository, "rev-parse", "--git-common-dir") / "lfs/objects"
        if (store / digest[:2] / digest[2:4] / digest).exists():
            unfetched.fetch_to(file)
            return
    file.write_bytes(os.fsencode(f"Not fetched. Run: git cat-file --filters {unfetched.name} >/dev/null\n"))
    layout.unfetched[repository / name] = unfetched


def _link_what_is_new(layout: Layout, folder: Path) -> None:
    """Link today's other files, such as ignored data. New modules are left out, lest they hide old ones."""
    for entry in _entries(folder):
        is_module = entry.suffix == ".py" or os.path.exists(entry / "__init__.py")  # noqa: PTH110 - it may be unreadable
        if not is_module and entry.name not in (".git", "__pycache__"):
            _link(layout, entry)


def _entries(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # it may be gone, or closed to this user
        return list(folder.iterdir())
    return []


def _link(layout: Layout, path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        layout.old(path).symlink_to(path)
