"""The task that a cluster's host runs: `opstudy report` in a child process."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.config
from distributed import get_worker

from opstudy.system.privacy import scrub
from opstudy.system.processes import describe_exit, guarded, inherited_environment, module_command, scratch_folder

# Not under TMPDIR, which a batch system sets anew for each job on one machine.
_LOCK = Path("/tmp/opstudy-measuring.lock")
_POLL_SECONDS = 0.5


def report(arguments: list[str], notebooks: dict[str, bytes]) -> dict[str, Any]:
    """The files of the run, and how the command ended. All plain data, for a client that may have another version.

    `notebooks` has the user's notebooks and the modules that they import, by their relative paths.
    """
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def abandoned() -> bool:  # Dask cannot interrupt a task, only mark it
        return task.state == "cancelled" or worker.status.name in ("closing", "closed")

    with contextlib.ExitStack() as stack:
        _wait_for_turn(stack, abandoned)
        folder = stack.enter_context(scratch_folder())
        log = stack.enter_context(tempfile.TemporaryFile())
        for name, content in notebooks.items():
            path = (folder / name).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise ValueError(f"{name!r} is not a path inside the run's folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        command = module_command("opstudy", "report", "--run=run", *arguments)
        with guarded(command, cwd=folder, env=_environment(), stdout=log, stderr=log) as child:
            while child.poll() is None and not abandoned():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        run = folder / "data/results/run"
        files = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}
        return {"files": files, "code": child.returncode, "ending": scrub(describe_exit(child.returncode, log))}


def _wait_for_turn(stack: contextlib.ExitStack, abandoned: Callable[[], bool]) -> None:
    """One measurement at a time on this machine, whichever worker, client or user asks.

    The file may be another user's. filelock refuses that, and Linux refuses to open it with O_CREAT alone.
    """
    with contextlib.suppress(FileExistsError), _LOCK.open("x") as made:
        os.fchmod(made.fileno(), 0o444)
    lock = os.open(_LOCK, os.O_RDONLY | os.O_NOFOLLOW)
    stack.callback(os.close, lock)
    while not abandoned():
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
    raise InterruptedError("the client no longer wants this run")


def _environment() -> dict[str, str]:
    """Without what Dask sets for its own workers: one thread, an eager allocator and one hash seed for all."""
    of_dask = {"PYTHONHASHSEED": 6640, **dask.config.get("distributed.nanny.pre-spawn-environ", {})}
    return {name: value for name, value in inherited_environment().items() if value != str(of_dask.get(name))}
