"""The interpreters that one comparison is using."""

import contextlib
from collections.abc import Callable, Sequence

from opstudy.workers import idle
from opstudy.workers.interpreter import Environment, Interpreter, StartError


class InterpreterPool:
    """Interpreters are known by their environment and a number. Those with different numbers share nothing."""

    def __init__(self, preload_function: str, modules_for: Callable[[Environment], Sequence[str]]) -> None:
        self._preload_function = preload_function
        self._modules_for = modules_for
        self._interpreters: dict[tuple[Environment, int], Interpreter] = {}

    def start(self, environment: Environment, number: int) -> None:
        """Start an interpreter that will be needed later, so that it imports beside the next one that is needed."""
        if (environment, number) not in self._interpreters:
            self._interpreters[environment, number] = idle.take(environment, number)

    def ready(self, environment: Environment, number: int) -> Interpreter:
        """Return an interpreter once all of them have finished importing, since none may do so during a timing."""
        spent = self._interpreters.get((environment, number))
        if spent and not spent.is_usable:
            self._interpreters.pop((environment, number)).close()
        self.start(environment, number)
        wanted = self._interpreters[environment, number]
        self.preload(required=wanted)
        return wanted

    def preload(self, required: Interpreter | None = None) -> None:
        """Have every free interpreter import its libraries. Raise StartError if the `required` one fails at that."""
        usable = [other for other in self._interpreters.values() if other is required or other.is_usable]
        free = [interpreter for interpreter in usable if not interpreter.is_busy]
        for interpreter in free:
            interpreter.preload(self._preload_function, self._modules_for(interpreter.environment))
        for interpreter in free:
            if interpreter is not required:
                with contextlib.suppress(StartError):  # it is started again when its turn comes
                    interpreter.wait_until_ready()
        if required:
            required.wait_until_ready()

    def release(self, environment: Environment, number: int, *, is_spare: bool = False) -> None:
        """Leave an interpreter for later comparisons."""
        if (environment, number) in self._interpreters:
            idle.keep(self._interpreters.pop((environment, number)), is_spare=is_spare)

    def release_all(self) -> None:
        for environment, number in list(self._interpreters):
            self.release(environment, number)

    def close(self) -> None:
        while self._interpreters:
            self._interpreters.popitem()[1].close()
