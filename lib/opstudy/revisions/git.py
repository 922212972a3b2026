"""Run git, and turn a name into a commit."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from opstudy.errors import UsageError


def output(folder: Path, *arguments: str, stdin: bytes = b"", variables: Mapping[str, str] = {}) -> bytes:
    """Return what a git command prints. If it fails, raise UsageError with git's reason."""
    if not shutil.which("git"):
        raise UsageError("revision= needs git, which is not installed")
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = ["git", "-C", str(folder), *arguments]
    done = subprocess.run(command, env={**inherited, **variables}, input=stdin, capture_output=True)
    if done.returncode:
        raise UsageError(f"git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return done.stdout


def text(folder: Path, *arguments: str) -> str:
    return os.fsdecode(output(folder, *arguments)).removesuffix("\n")


def entries(folder: Path, command: str, *arguments: str, variables: Mapping[str, str] = {}) -> list[str]:
    """Return the entries that a command lists. Their paths may hold any character."""
    return os.fsdecode(output(folder, command, "-z", *arguments, variables=variables)).split("\0")[:-1]


def commit_if_any(repository: Path, revision: str) -> str:
    try:
        return text(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except UsageError:
        return ""


def commit_of(repository: Path, revision: str) -> str:
    """Return the commit that a revision names. A pull request's checkout has `main` only as `origin/main`."""
    commit = commit_if_any(repository, revision) or commit_if_any(repository, f"origin/{revision}")
    if commit:
        return commit
    problem = f"the repository {repository} has no revision {revision!r}"
    if "origin" not in text(repository, "remote").split():
        raise UsageError(problem)
    raise UsageError(f"{problem}. If it has not been fetched, run: {_fetch_command(repository, revision)}")


def _fetch_command(repository: Path, revision: str) -> str:
    is_shallow = text(repository, "rev-parse", "--is-shallow-repository") == "true"
    name = revision.removeprefix("origin/")
    try:
        output(repository, "check-ref-format", "--branch", name)
    except UsageError:  # it counts back from a commit, as HEAD~1 does
        return "git fetch --unshallow origin" if is_shallow else "git fetch origin"
    depth = "--depth=1 " if is_shallow else ""
    return f"git fetch {depth}origin {shlex.quote(f'{name}:refs/remotes/origin/{name}')}"
