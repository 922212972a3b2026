"""Pass idle interpreters from one notebook of a report to the next, so that each imports its libraries once."""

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
from typing import Any

from opstudy.system.processes import kill_group, scratch_folder

_FOLDER = "OPSTUDY_INTERPRETERS"
_LIFELINE = "lifeline"


@contextlib.contextmanager
def between_notebooks() -> Iterator[dict[str, str]]:
    """Yield the variables for the notebooks. Their interpreters end on leaving, or when this process does."""
    with scratch_folder() as folder:
        os.mkfifo(folder / _LIFELINE)
        with (folder / _LIFELINE).open("r+b", buffering=0):
            yield {_FOLDER: str(folder)} if sys.platform == "linux" else {}


def address(key: str) -> str:
    """Where an interpreter waits once its notebook has ended. Empty outside a report."""
    return f"{os.environ[_FOLDER]}/{key}.socket" if _FOLDER in os.environ else ""


def lifeline() -> contextlib.AbstractContextManager:
    """For the guard of a new interpreter."""
    return Path(os.environ[_FOLDER], _LIFELINE).open("rb") if address("") else contextlib.nullcontext(subprocess.PIPE)


def wait_for_next(address: str, seconds: float) -> socket.socket:
    """In the interpreter. It raises OSError if no notebook comes."""
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        server.settimeout(seconds)
        channel, _ = server.accept()
    Path(address).unlink()
    return channel


def take(key: str) -> tuple[socket.socket, Any] | None:
    """The channel and the process of a waiting interpreter. If none fits, another ends, to make room for a new one."""
    if not address(key):
        return None
    for path in [address(key), *map(str, Path(os.environ[_FOLDER]).glob("*.socket"))]:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as channel:
            channel.connect(path)
            pid, _, _ = struct.unpack("3i", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if path == address(key):
                return (kept := channel.dup()), _Adopted(pid, kept)
            kill_group(os.getpgid(pid))
            Path(path).unlink()
            break
    return None


@dataclass(frozen=True)
class _Adopted:
    """It stands for a `Popen`. Only a parent learns an exit code."""

    pid: int
    channel: socket.socket  # an idle one can be read only once the interpreter has ended

    def wait(self, timeout: float | None = None) -> int:
        if self.channel.fileno() >= 0 and not select.select([self.channel], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired("an interpreter", timeout or 0)
        return 1
