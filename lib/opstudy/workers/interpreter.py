"""Start workers' interpreters, keep them for the next comparison, and have them run processes."""

import atexit
import contextlib
import json
import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from opstudy.system import machine, modules
from opstudy.system.processes import describe_exit, joining_group, kill_group, module_command, start_guard
from opstudy.system.progress import PROGRESS_FILE
from opstudy.workers import handover, other_python

START_SECONDS = 300.0
_KEPT_SECONDS = 280  # just short of when an idle interpreter ends itself
# Variables that differ between two notebooks of a report, or two tests, and that no worker reads.
_CALLERS_OWN = ("JPY_PARENT_PID", "OPSTUDY_KEEP_IN", "OPSTUDY_REUSE_FROM", PROGRESS_FILE, "PYTEST_CURRENT_TEST")
_SERVER = "opstudy.workers.forkserver"

Wait = Callable[[float], int | None]  # takes seconds, and gives the exit code if the process has ended by then


class StartError(Exception):
    """The interpreter ended or hung before it could measure anything."""


class Interpreter:
    """The parent's end of a `forkserver`. It starts at once, and several can import side by side."""

    def __init__(self, python: str, variables: dict[str, str], will_fork: bool, key: str) -> None:
        self.key, self._will_fork = key, will_fork
        self.can_fork, self.last_used = False, time.monotonic()
        self._is_loading, self._cleanup = False, contextlib.ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._preloaded: set[str] | None = None
        self._process: Any  # a Popen, or what stands for one
        waiting = handover.take(key) if will_fork else None
        self._channel, self._process = waiting or self._start(python, variables)
        self._cleanup.callback(self._channel.close)
        if waiting:
            self._cleanup.callback(kill_group, os.getpgid(self._process.pid))

    def _start(self, python: str, variables: dict[str, str]) -> tuple[socket.socket, subprocess.Popen]:
        entry_point = f"from {_SERVER} import main; main()"
        command = other_python.command(python, entry_point) if python else module_command(_SERVER)
        channel, theirs = socket.socketpair()
        with theirs, handover.lifeline() as lifeline:
            guard = start_guard(lifeline=lifeline)
            self._cleanup.callback(guard.communicate)
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
            command += [str(theirs.fileno()), handover.address(self.key)]
            streams |= {"pass_fds": [theirs.fileno()], **joining_group(guard.pid)}
            child = subprocess.Popen(command, env=variables, **streams)
        self._cleanup.callback(child.wait)
        self._cleanup.callback(child.kill)  # in case it left the group
        self._cleanup.callback(kill_group, guard.pid)
        return channel, child

    @property
    def is_usable(self) -> bool:
        return self._wait_for_interpreter(0) is None and time.monotonic() - self.last_used < _KEPT_SECONDS

    def preload(self, names: Sequence[str]) -> None:
        """Begin to import modules. `wait_until_ready` must follow."""
        missing = [name for name in names if name not in (self._preloaded or ())]
        if missing or self._preloaded is None:
            self._preloaded, self._is_loading = {*(self._preloaded or ()), *missing}, True
            self._send({"preload": missing, "will_fork": self._will_fork})

    def wait_until_ready(self) -> None:
        if self._is_loading:
            if not select.select([self._channel], [], [], START_SECONDS)[0]:
                raise StartError(f"the start took more than {START_SECONDS:g} s")
            if (answer := self._receive()) is None:
                raise StartError(f"during the start, the worker {describe_exit(self._process.wait(), self._log)}")
            self.can_fork, self._is_loading = bool(answer), False

    @contextlib.contextmanager
    def running(self, descriptors: list[int]) -> Iterator[Wait]:
        """Measure in a fork, or else in the interpreter itself, which is then spent. Leaving ends the process."""
        request = {"folder": str(Path.cwd()), "fork": self.can_fork}
        if not self.can_fork:
            with contextlib.closing(self):
                self._send(request, descriptors)
                yield self._wait_for_interpreter
            return
        codes: list[int] = []

        def wait(seconds: float) -> int | None:
            if not codes and select.select([self._channel], [], [], seconds)[0]:
                code = self._receive()
                codes.append(self._process.wait() if code is None else code)
            return codes[0] if codes else None

        lifeline, held = os.pipe()
        try:
            self._send(request, [*descriptors, lifeline])
            yield wait
        finally:
            os.close(lifeline)
            os.close(held)
            self.last_used = time.monotonic()
            if wait(5) is None:  # it has left its group
                self.close()

    def close(self) -> None:
        self._cleanup.close()

    def _wait_for_interpreter(self, seconds: float) -> int | None:
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def _send(self, request: dict, descriptors: Sequence[int] = ()) -> None:
        text = json.dumps(request).encode()
        size = f"{len(text):8}".encode()
        with contextlib.suppress(ConnectionError):  # whoever waits for the answer finds out why
            if descriptors:
                socket.send_fds(self._channel, [size], descriptors)
            else:  # macOS refuses an empty list of them
                self._channel.sendall(size)
            self._channel.sendall(text)

    def _receive(self) -> int | None:
        try:
            return int(self._channel.recv(8, socket.MSG_WAITALL))
        except (ConnectionError, ValueError):
            return None


_kept: list[Interpreter] = []  # idle, with the most recently used last
_inherited: list[Interpreter] = []  # in a fork of the caller: its parent's, which it must neither use nor end


def _disown() -> None:
    _inherited.extend(_kept)
    _kept.clear()


os.register_at_fork(after_in_child=_disown)


def take(python: str, variables: dict[str, str], worker: int, will_fork: bool) -> Interpreter:
    """A kept interpreter that started under the same conditions, or else a new one."""
    key = _key(python, variables, worker, will_fork)
    for interpreter in [each for each in _kept if each.key == key or not each.is_usable]:
        _kept.remove(interpreter)
        if interpreter.is_usable:
            return interpreter
        interpreter.close()
    return Interpreter(python, variables, will_fork, key)


def most_kept() -> int:
    """An idle interpreter holds up to 400 MB."""
    return min(10, max(1, machine.memory_bytes() // (2 * 2**30)))


def keep(interpreter: Interpreter, is_spare: bool = False) -> None:
    """A spare one is the first to go."""
    if not (interpreter.can_fork and interpreter.is_usable):
        interpreter.close()
        return
    _kept.insert(0 if is_spare else len(_kept), interpreter)
    while len(_kept) > most_kept():
        _kept.pop(0).close()


@atexit.register
def close_all() -> None:
    while _kept and not handover.address(""):  # or they wait for the next notebook
        _kept.pop().close()


def _key(python: str, variables: dict[str, str], worker: int, will_fork: bool) -> str:
    """Installing a package changes its folder, and so retires the interpreters that imported what was there."""
    folders = [Path(entry) for entry in variables["PYTHONPATH"].split(os.pathsep) if modules.is_installed(entry)]
    folders += Path(python).parents[1].glob("lib/python*/site-packages") if python else []
    stamps = [folder.stat().st_mtime_ns for folder in folders if folder.exists()]
    lasting = sorted(item for item in variables.items() if item[0] not in _CALLERS_OWN)
    conditions = python, lasting, worker, will_fork, stamps, machine.usable_cpus()
    return xxhash.xxh3_64_hexdigest(ascii(conditions).encode())
