"""Child processes that cannot outlive their parent."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

SCRATCH_PREFIX = "opstudy-scratch-"
# For a child that will fork. That is safe only with one thread, and importing pandas would start a second, in pyarrow.
NO_ALLOCATOR_THREAD = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
# The read ends when the parent does, however it dies. A shell still acts while the child hangs holding the GIL,
# and killing the group takes the child's own children too.
_GUARD = 'read line; [ -z "$1" ] || rm -rf -- "$1"; kill -s KILL 0'
# Like `python -P -m`, which Python 3.10 lacks: a file in the working folder must not stand in for a library.
WITHOUT_WORKING_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)"
_RUN_MODULE = f"{WITHOUT_WORKING_FOLDER}; import runpy; runpy.run_module(sys.argv.pop(1), None, '__main__', True)"


def start_group(cleanup: contextlib.ExitStack, scratch: Path | None = None, lifeline: Any = subprocess.PIPE) -> int:
    """Return a new process group, whose members are killed when `cleanup` is closed.

    They are also killed, and `scratch` is removed, when the other end of the pipe `lifeline` is closed. By default this
    process holds that end, so that happens if it is killed.
    """
    command = ["/bin/sh", "-c", _GUARD, "opstudy-guard", str(scratch or "")]
    guard = cleanup.enter_context(subprocess.Popen(command, stdin=lifeline, **_joining_group(0)))
    cleanup.callback(kill_group, guard.pid)
    return guard.pid


def start_in_group(
    cleanup: contextlib.ExitStack, group: int, command: Sequence[str], **options: Any
) -> subprocess.Popen:
    """Start a command in a process group. It and its children end when `cleanup` is closed."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, **_joining_group(group), **options)
    cleanup.callback(child.wait)
    cleanup.callback(child.kill)  # in case it left the group
    cleanup.callback(kill_group, group)
    return child


@contextlib.contextmanager
def guarded(command: Sequence[str], *, scratch: Path | None = None, **options: Any) -> Iterator[subprocess.Popen]:
    """Run a command, and end it and its children on leaving. If this process is killed, remove `scratch` too."""
    with contextlib.ExitStack() as cleanup:
        yield start_in_group(cleanup, start_group(cleanup, scratch), command, **options)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder that is removed even if this process is killed.

    >>> with scratch_folder() as folder:
    ...     torch.save(inputs, folder / "inputs.pt")
    """
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX) as name, contextlib.ExitStack() as cleanup:
        start_group(cleanup, scratch=Path(name))
        yield Path(name)


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-c", _RUN_MODULE, module, *map(str, arguments)]


def inherited_environment() -> dict[str, str]:
    """Return this process's variables and import path, so that a child finds the same modules."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def describe_exit(code: int, log: IO[bytes]) -> str:
    """Say how a child ended, with the last of what it printed."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - 600))
    tail = log.read().decode(errors="replace").strip()
    if code >= 0:
        ending = f"exited with code {code}"
    else:
        names = {member.value: member.name for member in signal.Signals}
        ending = "was killed by " + names.get(-code, f"signal {-code}")
        if -code == signal.SIGKILL:
            ending += " (out of memory?)"
    return f"{ending}: {tail}" if tail else ending


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second if all have ended
        os.killpg(group, signal.SIGKILL)


def _joining_group(group: int) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        return {"process_group": group}
    return {"preexec_fn": functools.partial(os.setpgid, 0, group)}
