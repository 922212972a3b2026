"""The caller's handle on a worker's interpreter, which runs `forkserver.py`."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opstudy.system.processes import describe_exit, kill_group, module_command, start_group, start_in_group
from opstudy.system.variables import is_session_variable
from opstudy.workers import commands, handover, other_python

START_SECONDS = 300.0
IDLE_SECONDS = 300  # after which an interpreter ends itself
_USABLE_SECONDS = IDLE_SECONDS - 20
_SERVER = "opstudy.workers.forkserver"

Wait = Callable[[float], int | None]  # takes seconds, and gives the exit code if the process has ended by then


class StartError(Exception):
    """The interpreter ended or hung before it could do any work."""


@dataclass(frozen=True)
class Environment:
    """How an interpreter is started."""

    python: str  # empty for the caller's
    variables: tuple[tuple[str, str], ...]
    may_fork: bool
    modules: tuple[str, ...] = ()  # the libraries that its processes are known to need


class Interpreter:
    """Making one starts it without waiting, so that several can import their libraries side by side."""

    def __init__(self, environment: Environment, key: str) -> None:
        self.environment = environment
        self.key = key  # equal for interpreters that can stand in for each other
        self.can_fork = False
        self.is_busy = False  # it takes no command while work is running
        self._last_used = time.monotonic()
        self._preloaded: set[str] | None = None
        self._answers_awaited = 0
        self._cleanup = contextlib.ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process: subprocess.Popen | handover.Adopted
        adopted = handover.take(key) if environment.may_fork else None
        if adopted:
            self._channel, self._process = adopted.channel, adopted
            self._cleanup.callback(kill_group, os.getpgid(adopted.pid))
        else:
            self._channel, self._process = self._start()
        self._cleanup.callback(self._channel.close)

    @property
    def is_usable(self) -> bool:
        if self._answers_awaited:  # whether it got that far is seen when its answer is read
            return True
        return self._exit_code(0) is None and time.monotonic() - self._last_used < _USABLE_SECONDS

    def preload(self, function: str, modules: Sequence[str]) -> None:
        """Begin to import the modules that it lacks. `wait_until_ready` must follow before it is used."""
        is_first = self._preloaded is None
        preloaded = self._preloaded or set()
        missing = tuple(module for module in modules if module not in preloaded)
        if missing or is_first:
            self._preloaded = preloaded | set(missing)
            self._answers_awaited += 1
            commands.send(self._channel, commands.Preload(function, missing, self.environment.may_fork))

    def wait_until_ready(self) -> None:
        """Wait for its imports. If it fails at them, close it and raise StartError."""
        try:
            while self._answers_awaited:
                self.can_fork = bool(self._read_preload_answer())
                self._answers_awaited -= 1
        except StartError:
            self.close()
            raise

    @contextlib.contextmanager
    def running(self, descriptors: list[int]) -> Iterator[Wait]:
        """Do some work in a fork, or else in the interpreter itself, which is then spent. Leaving ends the work."""
        session = {name: value for name, value in self.environment.variables if is_session_variable(name)}
        command = commands.Run(str(Path.cwd()), session, self.can_fork)
        if not self.can_fork:
            self.is_busy = True
            with contextlib.closing(self):
                commands.send(self._channel, command, descriptors)
                yield self._exit_code
            return
        exit_code = None

        def wait_for_fork(seconds: float) -> int | None:
            nonlocal exit_code
            if exit_code is None and self._has_answer(seconds):
                answer = commands.receive_answer(self._channel)
                exit_code = self._process.wait() if answer is None else answer
            return exit_code

        forks_end, our_end = os.pipe()
        self.is_busy = True
        try:
            commands.send(self._channel, command, [*descriptors, forks_end])
            yield wait_for_fork
        finally:
            os.close(forks_end)
            os.close(our_end)
            self.is_busy = False
            self._last_used = time.monotonic()
            if wait_for_fork(5) is None:  # it has left its process group, and so was not killed
                self.close()

    def close(self) -> None:
        self._answers_awaited = 0
        self._cleanup.close()

    def _start(self) -> tuple[socket.socket, subprocess.Popen]:
        if self.environment.python:
            command = other_python.command(self.environment.python, f"from {_SERVER} import main; main()")
        else:
            command = module_command(_SERVER)
        channel, childs_end = socket.socketpair()
        with childs_end, handover.lifeline() as lifeline:
            # `guarded` would kill it when this process exits, and it may have to wait for the next notebook.
            child = start_in_group(
                self._cleanup,
                start_group(self._cleanup, lifeline=lifeline),
                [*command, str(childs_end.fileno()), handover.address(self.key)],
                env=dict(self.environment.variables),
                stdout=self._log,
                stderr=self._log,
                pass_fds=[childs_end.fileno()],
            )
        return channel, child

    def _read_preload_answer(self) -> int:
        if not self._has_answer(START_SECONDS):
            raise StartError(f"the start took more than {START_SECONDS:g} s")
        answer = commands.receive_answer(self._channel)
        if answer is None:
            raise StartError(f"during the start, the worker {describe_exit(self._process.wait(), self._log)}")
        return answer

    def _has_answer(self, seconds: float) -> bool:
        readable, _, _ = select.select([self._channel], [], [], seconds)
        return bool(readable)

    def _exit_code(self, seconds: float) -> int | None:
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
