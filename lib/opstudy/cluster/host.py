"""The task that a cluster's host runs: `opstudy report` in a child process."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import dask.config
from distributed import get_worker

from opstudy.system.privacy import scrub
from opstudy.system.processes import describe_exit, guarded, inherited_environment, module_command, scratch_folder

# Not under TMPDIR, which a batch system sets anew for each job on one machine.
_LOCK = Path("/tmp/opstudy-measuring.lock")
_POLL_SECONDS = 0.5
_DASK_HASH_SEED = 6640


def report(arguments: list[str], notebooks: dict[str, bytes]) -> dict[str, Any]:
    """Run `opstudy report` with these arguments, and return its `files`, its exit `code` and its `ending`.

    `notebooks` has the user's notebooks and the modules that they import, by their relative paths. What comes and goes
    is plain data, because the client may have another version of opstudy.
    """
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def is_abandoned() -> bool:  # Dask cannot interrupt a task, only mark it
        return task.state == "cancelled" or worker.status.name in ("closing", "closed")

    with contextlib.ExitStack() as stack:
        _wait_for_turn(stack, is_abandoned)
        folder = stack.enter_context(scratch_folder())
        log = stack.enter_context(tempfile.TemporaryFile())
        _write_files(folder, notebooks)
        exit_code = _run_report(arguments, folder, log, is_abandoned)
        run = folder / "data/results/run"
        files = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}
        return {"files": files, "code": exit_code, "ending": scrub(describe_exit(exit_code, log))}


def _wait_for_turn(stack: contextlib.ExitStack, is_abandoned: Callable[[], bool]) -> None:
    """Take this machine's lock until `stack` closes, so that one run measures at a time, whoever asks for it.

    The file may be another user's. filelock refuses that, and Linux refuses to open it with O_CREAT alone.
    """
    with contextlib.suppress(FileExistsError), _LOCK.open("x") as new_file:
        os.fchmod(new_file.fileno(), 0o444)
    lock = os.open(_LOCK, os.O_RDONLY | os.O_NOFOLLOW)
    stack.callback(os.close, lock)
    while not is_abandoned():
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        else:
            return
    raise InterruptedError("the client no longer wants this run")


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} is not a path inside the run's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _run_report(arguments: list[str], folder: Path, log: IO[bytes], is_abandoned: Callable[[], bool]) -> int:
    """Run the command in `folder`, and return its exit code. It is killed if the task is abandoned."""
    command = module_command("opstudy", "report", "--run=run", *arguments)
    with guarded(command, cwd=folder, env=_environment(), stdout=log, stderr=log) as child:
        while child.poll() is None and not is_abandoned():
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
    return child.returncode


def _environment() -> dict[str, str]:
    """Return this process's variables without those from Dask: one thread, an eager allocator and one hash seed."""
    set_by_dask = {"PYTHONHASHSEED": _DASK_HASH_SEED, **dask.config.get("distributed.nanny.pre-spawn-environ", {})}
    return {name: value for name, value in inherited_environment().items() if value != str(set_by_dask.get(name))}
