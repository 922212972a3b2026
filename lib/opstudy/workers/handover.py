"""Pass idle interpreters from one notebook of a report to the next, so that each imports its libraries once.

An interpreter whose notebook has ended listens on a socket in a folder that the report shares with its notebooks.
"""

import contextlib
import os
import select
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opstudy.system.processes import kill_group, scratch_folder

_FOLDER_VARIABLE = "OPSTUDY_INTERPRETERS"
_LIFELINE = "lifeline"  # a named pipe that the report holds open. The interpreters are killed when it is closed
_CREDENTIALS = struct.Struct("3i")  # a process's id, its user and its group


@dataclass(frozen=True)
class Adopted:
    """An interpreter that an earlier notebook started. It stands in for a `Popen`."""

    pid: int
    channel: socket.socket  # while the interpreter is idle, this becomes readable only when it ends

    def wait(self, timeout: float | None = None) -> int:
        """Wait for it to end, and return 1. Only its parent could learn the true exit code."""
        if self.channel.fileno() >= 0:
            readable, _, _ = select.select([self.channel], [], [], timeout)
            if not readable:
                raise subprocess.TimeoutExpired("an interpreter", timeout or 0)
        return 1


@contextlib.contextmanager
def between_notebooks() -> Iterator[dict[str, str]]:
    """Yield the variables to give the notebooks. Their interpreters end on leaving, or when this process does."""
    with scratch_folder() as folder:
        os.mkfifo(folder / _LIFELINE)
        with (folder / _LIFELINE).open("r+b", buffering=0):
            yield {_FOLDER_VARIABLE: str(folder)} if sys.platform == "linux" else {}


def is_active() -> bool:
    """Return whether this process is a notebook that a report has started."""
    return _FOLDER_VARIABLE in os.environ


def address(key: str) -> str:
    """Return where an interpreter waits once its notebook has ended, or nothing outside a report."""
    return str(_folder() / f"{key}.socket") if is_active() else ""


def lifeline() -> contextlib.AbstractContextManager:
    """Open the pipe whose closing kills a new interpreter: the report's, or else one that this process holds."""
    if is_active():
        return (_folder() / _LIFELINE).open("rb")
    return contextlib.nullcontext(subprocess.PIPE)


def wait_for_next(address: str, seconds: float) -> socket.socket:
    """In an interpreter, return the connection to the next notebook. Raise OSError if none comes."""
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        server.settimeout(seconds)
        channel, _ = server.accept()
    Path(address).unlink()
    return channel


def take(key: str) -> Adopted | None:
    """Return the waiting interpreter with this key. If there is none, end another, to make room for a new one."""
    if not is_active():
        return None
    wanted = _connect(Path(address(key)))
    if wanted:
        return wanted
    for path in _folder().glob("*.socket"):
        other = _connect(path)
        if other:
            with other.channel, contextlib.suppress(OSError):
                kill_group(os.getpgid(other.pid))
                path.unlink()
            break
    return None


def _connect(path: Path) -> Adopted | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as channel:
        channel.connect(str(path))
        pid, _, _ = _CREDENTIALS.unpack(channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        return Adopted(pid, channel.dup())
    return None


def _folder() -> Path:
    return Path(os.environ[_FOLDER_VARIABLE])
