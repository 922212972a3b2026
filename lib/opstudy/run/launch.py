"""Start a notebook in a child process, which imports its libraries and then waits for its turn to measure."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from opstudy.run import notebooks, parameters
from opstudy.system import files, progress
from opstudy.system.processes import describe_exit, guarded, inherited_environment, module_command, scratch_folder

_PROGRESS = "progress"
_REFRESH_SECONDS = 0.5


@dataclass(frozen=True)
class Launched:
    """A notebook that has been started. `execute.py` is the other end."""

    name: str
    scratch: Path  # a hidden folder in the run, in which it leaves everything
    child: subprocess.Popen
    turn: socket.socket  # the child writes when it is idle, and goes on when this end is closed
    failure: IO[bytes]  # the child writes why the notebook failed
    log: IO[bytes]
    close: Callable[[], None]  # ends its processes and removes `scratch`

    @property
    def run_dir(self) -> Path:
        return self.scratch / notebooks.RUN_DIR

    def wait_until_idle(self) -> None:
        self.turn.recv(1)  # it also returns if the child has ended

    def finish(self) -> str:
        """Run the rest of the notebook, showing its progress. Return why it failed, or "" if it did not."""
        self.turn.close()
        with progress.follow(self.name, self.scratch / _PROGRESS) as show_progress:
            while self.child.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.child.wait(_REFRESH_SECONDS)
                show_progress()
        if self.child.returncode == 0:
            return ""
        self.failure.seek(0)
        return self.failure.read().decode() or f"papermill {describe_exit(self.child.returncode, self.log)}"

    def executed_notebook(self) -> str:
        return (self.scratch / notebooks.EXECUTED).read_text("utf-8")


@contextlib.contextmanager
def launch(
    notebook: notebooks.Notebook, values: Mapping[str, Any], run: Path, variables: Mapping[str, str]
) -> Iterator[Launched]:
    """Start a notebook with these `values` for its parameters, and with `variables` added to its environment."""
    path = notebook.path.resolve()
    value_sources = json.dumps({name: parameters.as_source(value) for name, value in values.items()})
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(files.staging(run)).resolve()
        # Not in `scratch`: Jupyter will not write a kernel's key where files cannot be private, as on a mounted drive.
        temporary = stack.enter_context(scratch_folder())
        failure = stack.enter_context(tempfile.TemporaryFile())
        log = stack.enter_context(tempfile.TemporaryFile())
        turn, childs_end = map(stack.enter_context, socket.socketpair())

        environment = {**inherited_environment(), **variables, progress.PROGRESS_FILE: str(scratch / _PROGRESS)}
        environment["PYTHONPATH"] = os.pathsep.join([str(path.parent), environment["PYTHONPATH"]])
        command = module_command("opstudy.run.execute", path, scratch, temporary, value_sources, childs_end.fileno())
        streams: dict[str, Any] = {"stdout": failure, "stderr": log, "pass_fds": [childs_end.fileno()]}
        child = stack.enter_context(guarded(command, scratch=scratch, cwd=notebook.folder, env=environment, **streams))
        childs_end.close()
        stack.callback(_kill_kernel, child)
        yield Launched(notebook.name, scratch, child, turn, failure, log, stack.close)


def _kill_kernel(child: subprocess.Popen) -> None:
    """Kill the child's kernel, which is in another session and would take a second to notice the child's end."""
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for kernel in psutil.Process(child.pid).children():
                kernel.kill()
