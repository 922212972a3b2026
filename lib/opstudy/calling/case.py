"""One case inside a process: its inputs, and its variants made ready to call. Checking and timing both start here."""

import contextlib
import importlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from opstudy.calling import arrays, calls, effects, gradients, inputs, settings, trees
from opstudy.calling.calls import Call
from opstudy.calling.effects import Result
from opstudy.calling.failures import ON_A_LATER_CALL, OverBudgetError, exit_if_device_is_lost, outcome_of
from opstudy.calling.inputs import Context, Style
from opstudy.job import Task
from opstudy.records import Outcome
from opstudy.sending import pickling
from opstudy.spec import EdgeCase, Function
from opstudy.system import clock
from opstudy.system.compiling import Compilations, Compiler


@dataclass(frozen=True)
class Prepared:
    """What a variant's prepare step gave: new arguments, or the function to call."""

    arguments: tuple
    function: Function | None = None
    seconds: float | None = None
    step: Function | None = None


@dataclass(frozen=True)
class Inputs:
    """One set of arguments. Variants share it, so no copy can lose its strides, and none gets a luckier address."""

    on_host: tuple  # for the reference
    on_device: tuple
    prepared: dict[tuple[bytes, bool], Prepared] = field(default_factory=dict)  # variants with equal steps share one


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    fallback: str  # the operations that the device ran on the CPU
    records_graph: bool


class BuiltCase:
    """Making one runs the user's setup, unless it is given `arguments`. `build` then adds the variants, one by one."""

    def __init__(
        self,
        context: Context,
        task: Task,
        arguments: tuple | None = None,
        style: Style | None = None,
        load: Callable[[bytes], Any] | None = None,
    ) -> None:
        self._load = load or pickling.unpack
        self.context = context
        self.job = context.job
        self.device = context.device
        self.announce = context.announce
        self.task = task
        self.edge_case: EdgeCase | None = pickle.loads(task.edge_case) if task.edge_case else None
        self._style = style or Style.of(self.job, self.edge_case)

        start = clock.now()
        if arguments is None:
            arguments = inputs.set_up(context, task, self.edge_case, self.job.seed)
        tensors = inputs.tensors_in(arguments)
        inputs.refuse_other_devices(tensors, "an input", self.device)
        self.has_tensors = bool(tensors)
        self.narrowing_note = inputs.narrowing_note(tensors, self.device)
        self._settings = settings.read(self.device.tf32)  # as setup left them, for all the variants
        self.inputs = self.place(arguments)
        self.setup_seconds = clock.now() - start

        self.calls: dict[str, Call] = {}
        self.prepare_seconds: dict[str, float | None] = {}
        self.load_seconds: dict[str, float] = {}  # of unpickling the function
        self.first_calls: dict[str, FirstCall] = {}
        self.compilations = Compilations()
        self.changed_state: dict[str, str] = {}  # by variant: the process-wide state that it has changed
        self.output_bytes = 0

    def place(self, arguments: tuple) -> Inputs:
        """Put arguments like those of setup on the device."""
        on_device = self._style.lay_out(calls.on_device(arguments, self.device))
        return Inputs(arguments, self._style.as_arguments(on_device))

    def require_runnable(self, name: str) -> None:
        """Raise if a variant cannot run on this device, lacks a module, or would take too much memory."""
        self.announce("prepare", name)
        variant = self.job.variants[name]
        if variant.devices and self.device.kind not in variant.devices:
            raise NotImplementedError(f"runs on {', '.join(variant.devices)} only")
        missing = [module for module in variant.needs if not _can_import(module)]
        if missing:
            raise NotImplementedError(f"needs {', '.join(missing)}, which cannot be imported")
        if variant.memory:
            estimate = pickle.loads(variant.memory)(*calls.first_arguments(self.inputs.on_device))
            if estimate > self.job.memory_budget:
                budget = self.job.memory_budget / 2**30
                raise OverBudgetError(f"needs about {estimate / 2**30:,.1f} GiB; the budget is {budget:.3g} GiB")

    def prepare(self, name: str, case_inputs: Inputs) -> Prepared:
        """Run a variant's prepare step on these inputs, unless an equal step has run on them already."""
        variant = self.job.variants[name]
        if not variant.prepare or variant.compiles:
            return Prepared(case_inputs.on_device)
        key = (variant.prepare, variant.mutates)
        if key not in case_inputs.prepared:
            self.announce("prepare", name)
            step = pickling.unpack(variant.prepare)
            arguments = trees.copied(case_inputs.on_device) if variant.mutates else case_inputs.on_device
            case_inputs.prepared[key] = self._run_prepare_step(step, arguments)
        return case_inputs.prepared[key]

    def build(self, name: str) -> None:
        """Add a variant to `calls`, with its prepare step done and its function compiled."""
        self.announce("prepare", name)
        variant = self.job.variants[name]
        prepared = self.prepare(name, self.inputs)
        compiler: Compiler | None = pickling.unpack(variant.prepare or b"") if variant.compiles else None
        users_function = compiler.compiles if compiler else prepared.function
        if users_function is None:
            start = clock.now()
            users_function = self._load(variant.function)
            self.load_seconds[name] = clock.now() - start
        if users_function is None:
            raise TypeError("the variant has no function, so its prepare step must return one")
        calls.move_module(users_function, self.device)
        self.calls[name] = Call(
            function=self._wrapped(name, users_function, compiler),
            argument_sets=calls.argument_sets(prepared.arguments),
            fresh_arguments=self._style.copy_arguments if variant.mutates else None,
            mode=self._style.mode,
            users_function=users_function,
            mutates=variant.mutates,
            was_prepared=prepared.function is not None,
        )
        self.prepare_seconds[name] = self._compile(name) if compiler else prepared.seconds

    def first_result(self, name: str, *, observe: bool) -> Result:
        """Make a variant's first call, and add it to `first_calls`. `observe` also reads all that the call changes."""

        def run(arguments: tuple) -> Any:
            if name in self.first_calls:  # observing may take a second call
                return self.call(name, arguments)
            return self._first_call(name, arguments)

        result = self.result_of(name, run, observe=observe)
        if not self.edge_case:
            self.output_bytes = trees.byte_count((result.output, result.gradients, result.parameters))
        return result

    def result_of(self, name: str, run: Callable[[tuple], Any], *, observe: bool = False) -> Result:
        """Return the result of one call that `run` makes. What a variant mutates is always part of its result."""
        call = self.calls[name]
        if observe or call.mutates:
            return effects.observe(call, call.argument_sets[0], run)
        call.undo()
        return Result.of(run(call.arguments()))

    def call(self, name: str, arguments: tuple, seed: int | None = None, call: Call | None = None) -> Any:
        """Call a variant under a known seed, and wait for the device. `call` stands in for the variant's usual one."""
        self._start_call(name, seed)
        output = (call or self.calls[name]).run(arguments)
        self.device.synchronize()
        self.announce("check", name)
        return output

    def restore_compiled(self, name: str) -> Outcome | None:
        """Compile a variant again if a later one's fresh start threw its code away. Return an outcome if that fails."""
        try:
            self.compilations.restore(name)
        except BaseException as error:
            return self.outcome_of_later_error(error)
        return None

    def outcome_of_later_error(self, error: BaseException) -> Outcome:
        """Return the outcome of a variant that raised after its first call."""
        self.exit_if_device_is_lost(error)
        return outcome_of(error, ON_A_LATER_CALL)

    def changed_settings(self) -> list[str]:
        """Return the process-wide settings that have changed since setup, or since this was last asked."""
        before = self._settings
        self._settings = settings.read(self.device.tf32)
        return settings.changes(before, self._settings)

    def record_changed_settings(self, name: str) -> None:
        """Record which process-wide settings the variant that has just run changed."""
        changed = self.changed_settings()
        if changed:
            self.changed_state[name] = " and ".join(changed)

    def exit_if_device_is_lost(self, error: BaseException, code: int = 1) -> None:
        exit_if_device_is_lost(self.device.synchronize, error, code)

    def _run_prepare_step(self, step: Function, arguments: tuple) -> Prepared:
        calls.seed(self.job.seed, self.device)
        start = clock.now()
        with self._style.mode():
            returned = step(*arguments)
        self.device.synchronize()
        seconds = clock.now() - start
        if callable(returned) or returned is None:
            return Prepared(arguments, returned, seconds, step)
        return Prepared(self._style.as_arguments(returned), None, seconds, step)

    def _wrapped(self, name: str, users_function: Function, compiler: Compiler | None) -> Function:
        """Return the user's function with whichever of the compiler, autocast and the backward pass apply."""
        function = users_function
        if compiler:
            function = compiler.start_afresh(trees.leaves(self.inputs.on_device))
        autocast = self.job.autocast_of(name)
        if autocast:
            function = calls.with_autocast(function, self.device.kind, autocast)
        if self._style.backward:
            function = gradients.Backward(function, self._style.upstream, users_function, self._style.upstream_layout)
        return function

    def _compile(self, name: str) -> float:
        """Compile the very calls that will be timed, under the longer time limit of a prepare step."""
        # The functions below must not refer to `self`, whose inputs would then live until the next collection.
        call, announce, device, compilations = self.calls[name], self.announce, self.device, self.compilations

        def call_on_each_argument_set() -> None:
            announce("prepare", name)
            with effects.undone(call):
                for position in range(len(call.argument_sets)):
                    output = call.run(call.arguments(position))
                    device.synchronize()
                    del output

        @contextlib.contextmanager
        def watched_mode() -> Iterator[None]:
            with compilations.watch(name), call.mode():
                yield

        seconds = compilations.compile(name, call.users_function, call_on_each_argument_set)
        self.calls[name] = replace(call, mode=watched_mode)
        return seconds

    def _start_call(self, name: str, seed: int | None = None) -> None:
        self.announce("call", name)
        calls.seed(self.job.seed if seed is None else seed, self.device)

    def _first_call(self, name: str, arguments: tuple) -> Any:
        call = self.calls[name]
        with self.device.watch_fallback() as fallback:
            self._start_call(name)
            start = clock.now()
            output = call.run(arguments)
            self.device.synchronize()
            if calls.is_asynchronous(output):
                calls.wait_for(output)
                call.function = calls.waiting(call.function)
            seconds = clock.now() - start
        self.announce("check", name)
        inputs.refuse_other_devices(inputs.tensors_in(output), "its output", self.device)
        needs_gradient = any(arrays.is_tensor(leaf) and leaf.requires_grad for leaf in trees.leaves(output))
        self.first_calls[name] = FirstCall(seconds, ", ".join(fallback), needs_gradient and not self._style.backward)
        return output


def _can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
