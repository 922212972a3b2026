"""Keep idle interpreters for the next comparison, since importing torch takes seconds."""

import atexit
import os
from pathlib import Path

import xxhash

from opstudy.system import machine, modules
from opstudy.system.variables import is_session_variable
from opstudy.workers import handover
from opstudy.workers.interpreter import Environment, Interpreter

_idle: list[Interpreter] = []  # the most recently used comes last
_inherited: list[Interpreter] = []  # in a fork of the caller: its parent's, which it must neither use nor end


def take(environment: Environment, number: int) -> Interpreter:
    """Return an idle interpreter that was started in the same way and under the same number, or else a new one."""
    key = _key(environment, number)
    for interpreter in list(_idle):
        if not interpreter.is_usable:
            _idle.remove(interpreter)
            interpreter.close()
        elif interpreter.key == key:
            _idle.remove(interpreter)
            interpreter.environment = environment  # its session variables may differ
            return interpreter
    return Interpreter(environment, key)


def keep(interpreter: Interpreter, *, is_spare: bool = False) -> None:
    """Keep an interpreter if it can serve again. When there are too many, spare ones are closed first."""
    if not (interpreter.can_fork and interpreter.is_usable):
        interpreter.close()
        return
    _idle.insert(0 if is_spare else len(_idle), interpreter)
    while len(_idle) > capacity():
        _idle.pop(0).close()


def capacity() -> int:
    """Return how many interpreters may be idle at once. Each holds up to 400 MB."""
    return min(10, max(1, machine.memory_bytes() // (2 * 2**30)))


@atexit.register
def close_all() -> None:
    """Close the idle interpreters, unless they are to wait for a report's next notebook."""
    if not handover.is_active():
        while _idle:
            _idle.pop().close()


def _key(environment: Environment, number: int) -> str:
    variables = dict(environment.variables)
    import_path = variables["PYTHONPATH"]
    folders = [Path(entry) for entry in import_path.split(os.pathsep) if modules.is_installed(entry)]
    if environment.python:
        folders += Path(environment.python).parents[1].glob("lib/python*/site-packages")
    # Installing a package changes its folder, and so retires the interpreters that imported what was there.
    change_times = [folder.stat().st_mtime_ns for folder in folders if folder.exists()]
    lasting_variables = sorted(item for item in variables.items() if not is_session_variable(item[0]))
    how_started = environment.python, environment.may_fork, import_path, lasting_variables
    return xxhash.xxh3_64_hexdigest(ascii((how_started, number, change_times, machine.usable_cpus())).encode())


def _disown() -> None:
    _inherited.extend(_idle)
    _idle.clear()


os.register_at_fork(after_in_child=_disown)
