"""A worker's interpreter. It imports the libraries once, and forks a process for each request to measure."""

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import socket
import sys

from opstudy.calling import settings
from opstudy.stages import worker
from opstudy.system.processes import guarded_group
from opstudy.workers import handover

_IDLE_SECONDS = 300
# Importing these changes no setting and opens no device, so forks that do not use them lose nothing.
_HARMLESS_PACKAGES = ("llvmlite", "numba", "numpy", "pandas", "scipy", "sympy", "torch")


def is_harmless(module: str) -> bool:
    return module.partition(".")[0] in _HARMLESS_PACKAGES


def _preload(modules: list[str]) -> None:
    gc.disable()  # collections take a tenth of an import's time, and find nothing
    for module in modules:
        with contextlib.suppress(Exception):  # a fork that needs it will say what is wrong
            importlib.import_module(module)
    # Each of these takes most of a second, which every fork would otherwise spend on its first call.
    with contextlib.suppress(Exception):
        if "numba" in modules:
            importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
        if "torch._inductor.compile_fx" in modules:
            importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()
    settings.thread_pools.cache_clear()
    settings.thread_pools()
    gc.freeze()
    gc.enable()


def _can_fork() -> bool:
    """A fork has only the thread that made it, and would wait for ever on any other."""
    if not (child := os.fork()):  # OpenBLAS starts its pool on import, and shuts it down before a fork
        os._exit(0)
    os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task")) == 1  # noqa: PTH208


def _measure(request: dict, descriptors: list[int]) -> None:
    """It never returns: a variant may have left threads that would not let the interpreter end."""
    *files, log = descriptors
    os.dup2(log, 1)
    os.dup2(log, 2)
    code = 1
    try:
        os.chdir(request["folder"])
        importlib.invalidate_caches()
        worker.work(*files)
        code = 0
    except BaseException as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(code)


def _measure_in_fork(request: dict, descriptors: list[int], channel: socket.socket) -> int:
    """The last descriptor is a lifeline: when the caller lets go of it, the fork and its children end."""
    with guarded_group(lifeline=descriptors[-1]) as group:
        if not (child := os.fork()):
            os.close(channel.detach())
            os.setpgid(0, group)
            _measure(request, descriptors[:-1])
        for descriptor in descriptors:
            os.close(descriptor)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    gc.disable()
    if importlib.util.find_spec("torch"):
        try:
            importlib.import_module("torch")
        except Exception as error:
            sys.exit(f"{type(error).__name__}: {error}")
    while True:
        try:
            channel.settimeout(_IDLE_SECONDS)
            size, descriptors, *_ = socket.recv_fds(channel, 8, 8)
            if not size and sys.argv[2]:
                channel = handover.wait_for_next(sys.argv[2], _IDLE_SECONDS)
                continue
        except OSError:
            os._exit(0)
        if not size:
            os._exit(0)
        text = b""
        while len(text) < int(size):
            text += channel.recv(int(size) - len(text))
        request = json.loads(text)
        if "preload" in request:
            _preload(request["preload"])
            answer = int(request["will_fork"] and _can_fork())
        elif request["fork"]:
            answer = _measure_in_fork(request, descriptors, channel)
        else:
            _measure(request, descriptors)
        channel.sendall(f"{answer:8}".encode())


if __name__ == "__main__":
    main()
