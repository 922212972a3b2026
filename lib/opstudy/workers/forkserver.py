"""The program of a worker's interpreter. It imports the libraries once, and forks a process for each piece of work.

Its arguments are the descriptor of its socket, and the address at which to wait for the next notebook, if any.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import socket
import sys
from typing import NoReturn

from opstudy.system.processes import start_group
from opstudy.system.variables import is_session_variable
from opstudy.workers import commands, handover, process
from opstudy.workers.interpreter import IDLE_SECONDS


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    handover_address = sys.argv[2]
    while True:
        try:
            channel.settimeout(IDLE_SECONDS)
            command, descriptors = commands.receive(channel)
            if command is None and handover_address:
                channel = handover.wait_for_next(handover_address, IDLE_SECONDS)
                continue
        except OSError:
            os._exit(0)
        if command is None:
            os._exit(0)
        if isinstance(command, commands.Preload):
            commands.send_answer(channel, _preload(command))
        elif command.in_fork:
            commands.send_answer(channel, _run_in_fork(command, descriptors, channel))
        else:
            _run(command, descriptors)


def _preload(command: commands.Preload) -> int:
    gc.disable()  # collections take a tenth of an import's time, and find nothing
    pkgutil.resolve_name(command.function)(command.modules)
    gc.freeze()
    gc.enable()
    return int(command.may_fork and _has_one_thread())


def _has_one_thread() -> bool:
    """A fork has only the thread that made it, and would wait for ever on any other."""
    child = os.fork()  # OpenBLAS starts its pool on import, and shuts it down before a fork
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208


def _run_in_fork(command: commands.Run, descriptors: list[int], channel: socket.socket) -> int:
    """Return the fork's exit code. The last descriptor is a pipe: when the caller closes it, the fork is killed."""
    *files, lifeline = descriptors
    with contextlib.ExitStack() as cleanup:
        group = start_group(cleanup, lifeline=lifeline)
        child = os.fork()
        if child == 0:
            os.close(channel.detach())
            os.setpgid(0, group)
            _run(command, files)
        for descriptor in descriptors:
            os.close(descriptor)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _run(command: commands.Run, descriptors: list[int]) -> NoReturn:
    """Do the work and exit at once. A variant may have left threads that would not let the interpreter end."""
    *files, log = descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    exit_code = 1
    try:
        os.chdir(command.folder)
        _replace_session_variables(command.session_variables)
        importlib.invalidate_caches()
        process.serve(*files)
        exit_code = 0
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(exit_code)


def _replace_session_variables(variables: dict[str, str]) -> None:
    for name in list(os.environ):
        if is_session_variable(name) and name not in variables:
            del os.environ[name]
    os.environ.update(variables)


if __name__ == "__main__":
    main()
