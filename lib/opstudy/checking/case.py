"""Inside a measuring process: build one task's inputs, and check each variant on them."""

import contextlib
import functools
import importlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from opstudy.calling import arrays, calls, effects, gradients, settings, trees
from opstudy.calling.calls import Call
from opstudy.calling.effects import InputChanged, Result, Snapshot
from opstudy.calling.failures import Mismatch, OverBudgetError, exit_if_device_is_lost, failure, is_wrong_argument_count
from opstudy.checking import shortcuts
from opstudy.checking.answers import BadCheck
from opstudy.checking.judge import REFERENCE, CallAgain, Judge
from opstudy.checking.perturbing import Change, swapped
from opstudy.errors import UsageError
from opstudy.job import REFUSED_INDEX, Heartbeat, Job, Row, Task
from opstudy.sending import bulk
from opstudy.spec import NOT_CHECKED, EdgeCase, Function, Pool
from opstudy.system import clock
from opstudy.system.compiling import Compilations, Compiler
from opstudy.system.devices import HOST, Device


@dataclass(frozen=True)
class _Prepared:
    arguments: tuple
    function: Function | None = None
    seconds: float | None = None


@dataclass
class Inputs:
    host: tuple  # for the reference
    placed: tuple
    prepared: dict[tuple[bytes, bool], _Prepared] = field(default_factory=dict)  # variants with equal steps share one


class Trial:
    """Variants share one set of inputs: no copy can lose their strides, and none gets a luckier address.

    Unless it `judges`, it only takes each output's fingerprint, for a case that another process has checked in full.
    """

    def __init__(self, job: Job, task: Task, device: Device, beat: Heartbeat, judges: bool = True) -> None:
        self._job, self._task, self._device, self._beat, self._judges = job, task, device, beat, judges
        bulk.reader.forget(watched=job.shared_data if judges else ())
        self._edge: EdgeCase | None = pickle.loads(task.edge_case) if task.edge_case else None
        self._backward = bool(self._edge.backward) if self._edge else job.backward
        self._mode = calls.inference_mode if job.in_inference and not self._backward else contextlib.nullcontext
        self.calls: dict[str, Call] = {}
        self.compilations = Compilations()
        self.output_bytes = 0
        self.changes: dict[str, str] = {}  # by variant: the process-wide state that it has changed
        self._is_answer_foreign = False

        self._other: tuple | None = None
        if judges and job.is_first and not self._edge:  # before the real one, since a setup may reset what it shares
            with contextlib.suppress(Exception):
                self._other = self._set_up(job.seed ^ 1)
        start = clock.now()
        self.host_arguments = self._set_up(job.seed)
        self._refuse_other_devices(self.host_arguments, "an input")
        self.has_tensors = any(map(arrays.is_tensor, trees.leaves(self.host_arguments, callable)))
        self._note = self._narrowing()
        self._state = settings.read(device.tf32)  # as setup left it, for all the variants
        self.inputs = self.inputs_from(self.host_arguments)
        self.setup_seconds = clock.now() - start
        self._snapshots = {id(self.inputs.placed): (self.inputs.placed, Snapshot(self.inputs.placed))} if judges else {}
        self.judge = Judge(job, self._edge, device, calls.argument_sets(self.host_arguments)[0], job.seed)
        self.reference_seconds = 0.0
        if job.reference and judges:
            beat("reference")
            start = clock.now()
            self.judge.run_reference()
            self.reference_seconds = clock.now() - start
            if changed := settings.changes(self._state, settings.read(device.tf32)):
                raise RuntimeError(f"it changed {changed[0]} for the variants too; do that in setup")
        bulk.reader.has_changed()  # by setup, which is free to

    def take_over_answer(self) -> None:
        """Use what the baseline returned in its own kind of process."""
        self._is_answer_foreign = True
        if not self._read_answer(self.judge, self.host_arguments):
            self._note = NOT_CHECKED

    def check(self, name: str) -> Row:
        """Prepare a variant, call it and judge all that it does."""
        row: Row = {}
        try:
            row["prepare_seconds"] = self._build(name)
            call = self.calls[name]

            def first_call(arguments: tuple) -> Any:
                if "fallback" in row:
                    return self.call(name, arguments)
                with self._device.watch_fallback() as fallback:
                    self.start_call(name)
                    start = clock.now()
                    output = call.run(arguments)
                    self._device.synchronize()
                    call.function = calls.waiting_for(output, call.function) or call.function
                    row["first_call_seconds"] = clock.now() - start
                self._beat("check", name)
                self._refuse_other_devices(output, "its output")
                tensors = filter(arrays.is_tensor, trees.leaves(output))
                row["records_graph"] = not self._backward and any(tensor.requires_grad for tensor in tensors)
                row["fallback"] = ", ".join(fallback)
                return output

            if self._judges or call.mutates:
                result = effects.observe(call, call.argument_sets[0], first_call)
            else:
                result = Result.of(first_call(call.argument_sets[0]))
            if not self._edge:  # a variant whose input caches its work must be observed in each pass
                row["fingerprint"] = None if call.fresh and not call.mutates else result.signature
                self.output_bytes = trees.byte_count((result.output, result.gradients, result.parameters))
            row |= self.verdict(name, result) if self._judges else {}
            if self._judges and self._job.is_first and not self._edge:
                row["max_error"] = self.judge.largest_error(result)
                row["metrics"], notes = self.judge.metrics(result)
                row["message"] += notes
        except InputChanged:
            raise
        except BadCheck as error:
            row |= {"status": "error", "refusal": str(error)}
        except Mismatch as error:
            row |= {"status": "wrong", "message": str(error)}
        except BaseException as error:  # sys.exit() included
            self._beat("check", name)
            # A kernel cannot raise IndexError, so CUDA refuses an index with an assert.
            is_refusal = self.judge.raises is IndexError and "device-side assert triggered" in str(error)
            exit_if_device_is_lost(self._device.synchronize, error, REFUSED_INDEX if is_refusal else 1)
            row |= self._judge_exception(name, error)
            self.require_intact(self.calls[name].own if name in self.calls else None)
        if bulk.reader.has_changed():
            self.changes[name] = "data that it closes over"
        self.watch(name)
        return row

    def verdict(self, name: str, result: Result) -> Row:
        self._beat("check", name)
        self._answer_with(self.judge, name, result, self.host_arguments)
        row = self.judge.verdict(name, result, self.caller(self.inputs))
        if row["status"] == "ok" and self._note == NOT_CHECKED:
            reason = "the baseline's process had other inputs, or an output that cannot be sent here"
            return {"status": NOT_CHECKED, "message": f"not checked: {reason}"}
        row["message"] += self._note if row["status"] == "ok" else ""
        if row["status"] != "wrong" and (changes := self._job.variants[name].changes):
            row["message"] += f"; it ran apart from the others, since it changes {changes}"
        return row

    def observe(self, name: str, inputs: Inputs, seed: int, change: Change | None = None) -> Result:
        """One more call of a variant that is built, on these inputs, perhaps with all of its floats changed."""
        if name not in self.calls and not self._job.variants[name].changes:  # a baseline from another process
            self._build(name)
        call = self.calls[name]
        if isinstance(call.function, gradients.Backward) and inputs is not self.inputs:
            call = replace(call, function=call.function.for_other_inputs())
        arguments = calls.argument_sets(self._arguments_of(name, inputs))[0]
        with swapped(call.own if change else None, change or abs), self.compilations.paused():
            arguments = trees.rebuilt(arguments, change) if change else arguments
            return effects.observe(call, arguments, lambda given: self.call(name, given, seed, call))

    def caller(self, inputs: Inputs) -> CallAgain:
        return lambda name, seed, change: self.observe(name, inputs, seed, change)

    def start_call(self, name: str, seed: int | None = None) -> None:
        """The generators are seeded alike for every checked call."""
        self._beat("call", name)
        calls.seed(self._job.seed if seed is None else seed, self._device)

    def call(self, name: str, arguments: tuple, seed: int | None = None, call: Call | None = None) -> Any:
        self.start_call(name, seed)
        output = (call or self.calls[name]).run(arguments)
        self._device.synchronize()
        self._beat("check", name)
        return output

    def inputs_from(self, host_arguments: tuple) -> Inputs:
        return Inputs(host_arguments, self._as_arguments(calls.on_device(host_arguments, self._device)))

    def take_other_arguments(self) -> tuple | None:
        other, self._other = self._other, None
        return other

    def with_first(self, arguments: tuple) -> tuple:
        """The arguments of one call as those of a setup, with a Pool wherever this one has one."""
        pairs = zip(self.host_arguments, arguments, strict=True)
        return tuple(Pool([new]) if isinstance(old, Pool) else new for old, new in pairs)

    def judge_on(self, host_arguments: tuple, number: int) -> Judge | None:
        """A judge that has the answer for other inputs; None if there is none to be had."""
        source, seed = self.judge.source, (self._job.seed + number) % 2**32
        judge = Judge(self._job, None, self._device, calls.argument_sets(host_arguments)[0], seed)
        self._beat("reference")
        try:
            if source == REFERENCE:
                judge.run_reference()
            elif self._is_answer_foreign:
                self._read_answer(judge, host_arguments)
            else:
                self._answer_with(
                    judge, source, self.observe(source, self.inputs_from(host_arguments), seed), host_arguments
                )
        except Exception as error:
            self.require_device(error)
        return judge if judge.answer and not judge.answer.is_blank else None

    @functools.cached_property
    def argument_marks(self) -> list[int]:
        return [trees.fingerprint(argument) for argument in calls.argument_sets(self.host_arguments)[0]]

    def has_prepared_function(self, name: str) -> bool:
        return name in self.calls and self.calls[name].was_prepared

    def watch(self, name: str) -> None:
        """Lay any change of process-wide state at the door of the variant that has just run."""
        before, self._state = self._state, settings.read(self._device.tf32)
        if changed := settings.changes(before, self._state):
            self.changes[name] = " and ".join(changed)

    def find_shortcut(self, name: str, first_call_seconds: float) -> Row:
        """Flag a variant whose calls would be timed without all of their work."""
        announce = functools.partial(self._beat, "call", name)
        search = shortcuts.Search(self.calls[name], self._device, announce, self._job.memory_budget)
        try:
            with self.compilations.paused():
                found = search.run(first_call_seconds)
        except BaseException as error:  # on its usual inputs it will do so again, in the timing
            announce()
            self.require_device(error)
            found = ""
        self.calls[name].undo()
        self.watch(name)
        return {"status": "flagged", "message": found, "is_off": False} if found else {}

    def require_device(self, error: BaseException) -> None:
        exit_if_device_is_lost(self._device.synchronize, error)

    def require_intact(self, function: Any = None, remedy: str = effects.REMEDY) -> None:
        """Raise InputChanged unless every variant's inputs are as they were built."""
        self._beat("check")
        for arguments, before in self._snapshots.values():
            before.require_intact(Snapshot(arguments), function, remedy)

    def _set_up(self, seed: int) -> tuple:
        self._beat("setup")
        calls.seed(seed, self._device)
        if self._edge:
            return self._as_arguments(
                self._edge.arguments() if callable(self._edge.arguments) else self._edge.arguments
            )
        return self._as_arguments(pickle.loads(self._job.setup)(**(self._task.case or {})))

    def _answer_with(self, judge: Judge, name: str, result: Result, host_arguments: tuple) -> None:
        if not judge.source:
            judge.accept(name, result)
            if self._job.needs_answers and name == self._job.baseline and self._job.is_first and judge.answer:
                with contextlib.suppress(Exception):  # those who look for it will say that it is missing
                    self._answer_file(host_arguments).write_bytes(pickle.dumps(judge.answer.result))

    def _read_answer(self, judge: Judge, host_arguments: tuple) -> bool:
        with contextlib.suppress(Exception):
            judge.accept(self._job.baseline, pickle.loads(self._answer_file(host_arguments).read_bytes()))
        return bool(judge.answer)

    def _answer_file(self, host_arguments: tuple) -> Path:
        """It is named after the inputs too, so that an answer to other inputs is never found."""
        identity = ascii((self._task.name, bool(self._edge), trees.fingerprint(host_arguments)))
        return Path(self._job.scratch, xxhash.xxh3_128_hexdigest(identity.encode()))

    def _build(self, name: str) -> float | None:
        """Add the variant to `calls`. Returns the seconds that preparing it took."""
        self._beat("prepare", name)
        variant = self._job.variants[name]
        self._require_needs(name)
        compiler: Compiler | None = pickle.loads(variant.prepare or b"") if variant.compiles else None
        prepared = self._prepare(name, self.inputs)
        own = compiler.compiles if compiler else prepared.function
        if own is None and (own := pickle.loads(variant.function)) is None:
            raise TypeError("the variant has no function, so its prepare step must return one")
        function = calls.placed(own, self._device)
        if compiler:
            function = compiler.start_afresh(trees.leaves(self.inputs.placed))
        if autocast := self._job.autocast_of(name):
            function = calls.with_autocast(function, self._device.kind, autocast)
        if self._backward:
            function = gradients.Backward(function, self._edge and self._edge.upstream, own)
        fresh = (gradients.copied if self._backward else trees.copied) if variant.mutates else None
        self.calls[name] = Call(
            function,
            calls.argument_sets(prepared.arguments),
            fresh,
            self._mode,
            own,
            variant.mutates,
            prepared.function is not None,
        )
        return self._compile(name, own) if compiler else prepared.seconds

    def _compile(self, name: str, function: Function) -> float:
        """It compiles the very calls that will be timed, under the longer time limit of a prepare step."""
        call, beat, device, compilations = self.calls[name], self._beat, self._device, self.compilations

        # These must not refer to the trial, whose inputs would then outlive it until the next collection.
        def call_each() -> None:
            beat("prepare", name)
            with effects.undone(call):
                for position in range(len(call.argument_sets)):
                    output = call.run(call.arguments(position))
                    device.synchronize()
                    del output

        @contextlib.contextmanager
        def watched_mode() -> Iterator[None]:
            with compilations.watch(name), call.mode():
                yield

        self.compilations.compile(name, function, call_each)
        self.calls[name] = replace(call, mode=watched_mode)
        self.require_intact(function)
        return self.compilations.facts(name)["compile_seconds"]

    def _require_needs(self, name: str) -> None:
        variant = self._job.variants[name]
        if variant.devices and self._device.kind not in variant.devices:
            raise NotImplementedError(f"runs on {', '.join(variant.devices)} only")
        if missing := [module for module in variant.needs if not _loads(module)]:
            raise NotImplementedError(f"needs {', '.join(missing)}, which cannot be imported")
        if variant.memory:
            estimate = pickle.loads(variant.memory)(*calls.argument_sets(self.inputs.placed)[0])
            if estimate > self._job.memory_budget:
                budget = self._job.memory_budget / 2**30
                raise OverBudgetError(f"needs about {estimate / 2**30:,.1f} GiB; the budget is {budget:.3g} GiB")

    def _arguments_of(self, name: str, inputs: Inputs) -> tuple:
        """The function that a prepare step returned is kept. New arguments that it returned are made again."""
        if inputs is not self.inputs and self.has_prepared_function(name):
            return inputs.placed
        return self._prepare(name, inputs).arguments

    def _prepare(self, name: str, inputs: Inputs) -> _Prepared:
        variant = self._job.variants[name]
        if not variant.prepare or variant.compiles:
            return _Prepared(inputs.placed)
        if (key := (variant.prepare, variant.mutates)) not in inputs.prepared:
            self._beat("prepare", name)
            prepare = pickle.loads(variant.prepare)
            arguments = trees.copied(inputs.placed) if variant.mutates else inputs.placed
            calls.seed(self._job.seed, self._device)
            start = clock.now()
            with self._mode():
                made = prepare(*arguments)
            self._device.synchronize()
            seconds = clock.now() - start
            is_function = callable(made) or made is None
            given = arguments if is_function else self._as_arguments(made)
            inputs.prepared[key] = _Prepared(given, made if is_function else None, seconds)
            if inputs is self.inputs and self._judges:
                self.require_intact(prepare, "Its prepare step must work on a copy")
                self._snapshots.setdefault(id(given), (given, Snapshot(given)))
        return inputs.prepared[key]

    def _judge_exception(self, name: str, error: BaseException) -> Row:
        expected = self.judge.raises
        if expected and name in self.calls and isinstance(error, expected) and not is_wrong_argument_count(error):
            return {"status": "ok", "message": f"raises {expected.__name__}", "checked_against": REFERENCE}
        return failure(error, f"expected {expected.__name__}, got " if expected else "")

    def _refuse_other_devices(self, values: Any, what: str) -> None:
        """Nobody would wait for that device's work, so only the launch would be timed."""
        for tensor in filter(arrays.is_tensor, trees.leaves(values, callable)):
            if (kind := tensor.device.type) not in (HOST, "meta", self._device.kind):
                raise UsageError(f"{what} is on {kind}, but the device is {self._device.kind}: give device={kind!r}")

    def _narrowing(self) -> str:
        """Refuse inputs that the device would silently cut to 32 bits; note the integers that survive it."""
        note = ""
        for tensor in filter(arrays.is_tensor, trees.leaves(self.host_arguments, callable)):
            if self._device.narrows(tensor.dtype):
                narrowing = f"{self._device.kind} does not hold {arrays.dtype_name(tensor)} in 64 bits"
                if tensor.is_floating_point() or not tensor.equal(tensor.int().long()):
                    raise NotImplementedError(narrowing)
                note = f" ({narrowing}, but these values fit in 32)"
        return note

    def _as_arguments(self, made: Any) -> tuple:
        arguments = made if type(made) is tuple else (made,)
        return gradients.require_gradients(arguments) if self._backward else arguments


def _loads(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True
