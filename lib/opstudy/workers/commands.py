"""What an interpreter can be asked to do, and how that travels over its socket."""

import contextlib
import pickle
import socket
from collections.abc import Sequence
from dataclasses import dataclass

_NUMBER_BYTES = 8
_MOST_DESCRIPTORS = 8


@dataclass(frozen=True)
class Preload:
    """Import modules. The answer is 1 if the interpreter can then be forked, and 0 if not."""

    function: str  # "module:name" of the function that takes the list of modules and imports them
    modules: tuple[str, ...]
    may_fork: bool


@dataclass(frozen=True)
class Run:
    """Do the work whose files come with this command. If it runs in a fork, the answer is that one's exit code."""

    folder: str
    session_variables: dict[str, str]  # the interpreter may have been started with other values
    in_fork: bool


def send(channel: socket.socket, command: Preload | Run, descriptors: Sequence[int] = ()) -> None:
    pickled = pickle.dumps(command)
    with contextlib.suppress(ConnectionError):  # whoever waits for the answer finds out why
        if descriptors:
            socket.send_fds(channel, [_encoded(len(pickled))], descriptors)
        else:  # macOS refuses an empty list of them
            channel.sendall(_encoded(len(pickled)))
        channel.sendall(pickled)


def receive(channel: socket.socket) -> tuple[Preload | Run | None, list[int]]:
    """Return the next command with its descriptors. The command is None if the other end has been closed."""
    length, descriptors, *_ = socket.recv_fds(channel, _NUMBER_BYTES, _MOST_DESCRIPTORS)
    if not length:
        return None, []
    pickled = b""
    while len(pickled) < int(length):
        part = channel.recv(int(length) - len(pickled))
        if not part:
            return None, []
        pickled += part
    return pickle.loads(pickled), descriptors


def send_answer(channel: socket.socket, answer: int) -> None:
    channel.sendall(_encoded(answer))


def receive_answer(channel: socket.socket) -> int | None:
    """Return the interpreter's answer, or None if it has ended."""
    try:
        return int(channel.recv(_NUMBER_BYTES, socket.MSG_WAITALL))
    except (ConnectionError, ValueError):
        return None


def _encoded(number: int) -> bytes:
    return f"{number:{_NUMBER_BYTES}}".encode()
