"""The tools that every kind of check uses: call a variant on some input, and have its result judged."""

from dataclasses import replace

from opstudy.calling import calls, effects, gradients, trees
from opstudy.calling.case import BuiltCase, Inputs
from opstudy.calling.effects import Result
from opstudy.calling.failures import failing_the_case
from opstudy.calling.guard import InputGuard
from opstudy.calling.trees import Change
from opstudy.checking import saved_answers
from opstudy.checking.judge import REFERENCE, CallAgain, Judge, not_checked
from opstudy.checking.perturbing import with_changed_weights
from opstudy.job import REFERENCE_FAILED, SETUP_FAILED
from opstudy.records import Outcome
from opstudy.system import clock

_FIRST_INPUT = "first"


class Checker:
    """Checks variants on one case. Making one runs the reference, and raises CaseFailed if that fails."""

    def __init__(self, case: BuiltCase, *, saves_answers: bool = False, other_arguments: tuple | None = None) -> None:
        self.case = case
        self.other_arguments = other_arguments  # what setup gave under another seed
        self.reference_seconds = 0.0
        self._job = case.job
        self._saves_answers = saves_answers
        self._uses_saved_answers = False
        self._lacks_saved_answer = False
        self._answer_is_for_other_inputs = False
        with failing_the_case(SETUP_FAILED):
            self.guard = InputGuard(case)
            self.first_arguments = calls.first_arguments(case.inputs.on_host)
            self.judge = Judge(self._job, case.edge_case, case.device, self.first_arguments, self._job.seed)
        if self._job.reference:
            with failing_the_case(REFERENCE_FAILED):
                self._run_reference()

    def use_saved_answers(self) -> None:
        """Take the answers from what the baseline returned in another process."""
        self._uses_saved_answers = True
        saved = saved_answers.load(self._job, self.case.task, _FIRST_INPUT)
        marks = saved_answers.Marks.of(self.case.inputs.on_host)
        if saved and saved.marks.match_in_data(marks):
            self.judge.accept(self._job.baseline, saved.result)
            self._answer_is_for_other_inputs = not saved.marks.match(marks)
        else:
            self._lacks_saved_answer = True

    def build(self, name: str) -> None:
        """Make a variant ready to call. Raise InputChanged if preparing or compiling it changes the inputs."""
        case = self.case
        case.require_runnable(name)
        steps_before = len(case.inputs.prepared)
        prepared = case.prepare(name, case.inputs)
        if len(case.inputs.prepared) > steps_before:  # the step has run, and was not shared with an earlier variant
            self.guard.require_intact(prepared.step, "Its prepare step must work on a copy")
            self.guard.add(prepared.arguments)
        case.build(name)
        if self._job.variants[name].compiles:
            self.guard.require_intact(case.calls[name].users_function)

    def outcome(self, name: str, result: Result) -> Outcome:
        """Judge a result on the case's inputs. If there is no answer yet, this result becomes the answer."""
        self.case.announce("check", name)
        if not self.judge.source:
            self._accept(self.judge, name, result, _FIRST_INPUT, self.case.inputs.on_host)
        outcome = self.judge.outcome(name, result, self.caller(self.case.inputs))
        if outcome.status == "wrong" and self._answer_is_for_other_inputs:
            return not_checked(
                f"its result differs, but {self._job.baseline} had other weights or settings. "
                "Have setup give both the same ones"
            )
        if outcome.status != "ok":
            return outcome
        if self._lacks_saved_answer:
            return not_checked("the baseline's process had other inputs, or an output that cannot be sent here")
        return replace(outcome, message=outcome.message + self.case.narrowing_note)

    def observe(self, name: str, inputs: Inputs, seed: int, change: Change | None = None) -> Result:
        """Call a variant once more, on these inputs. `change` is applied to the inputs and to the weights."""
        case = self.case
        if name not in case.calls and not self._job.variants[name].changed_state:
            self.build(name)  # it is a baseline whose first answer came from another process
        call = case.calls[name]
        is_other_input = inputs is not case.inputs
        if is_other_input and isinstance(call.function, gradients.Backward):
            call = replace(call, function=call.function.for_other_inputs())
        if is_other_input and call.was_prepared:  # the function that prepare returned is the one that is timed
            arguments = calls.first_arguments(inputs.on_device)
        else:
            arguments = calls.first_arguments(case.prepare(name, inputs).arguments)

        def run(arguments: tuple) -> object:
            return case.call(name, arguments, seed, call)

        with case.compilations.paused():
            if change is None:
                return effects.observe(call, arguments, run)
            with with_changed_weights(call.users_function, change):
                return effects.observe(call, trees.rebuilt(arguments, change), run)

    def caller(self, inputs: Inputs) -> CallAgain:
        """Return the function through which a judge calls variants again on these inputs."""
        return lambda name, seed, change: self.observe(name, inputs, seed, change)

    def judge_for(self, arguments: tuple, seed_offset: int, input_name: str) -> Judge | None:
        """Return a judge that has the answer for other arguments, or None if no useful answer can be had.

        `input_name` must be the same for the same arguments in the baseline's process.
        """
        case, source = self.case, self.judge.source
        seed = (self._job.seed + seed_offset) % 2**32
        judge = Judge(self._job, None, case.device, calls.first_arguments(arguments), seed)
        case.announce("reference")
        try:
            if source == REFERENCE:
                judge.run_reference()
            elif self._uses_saved_answers:
                self._load_answer(judge, input_name, arguments)
            else:
                self._accept(judge, source, self.observe(source, case.place(arguments), seed), input_name, arguments)
        except Exception as error:
            case.exit_if_device_is_lost(error)
        if judge.answer and not judge.answer.is_blank:
            return judge
        return None

    def _run_reference(self) -> None:
        self.case.announce("reference")
        start = clock.now()
        self.judge.run_reference()
        self.reference_seconds = clock.now() - start
        changed = self.case.changed_settings()
        if changed:
            raise RuntimeError(f"it changed {changed[0]} for the variants too; do that in setup")

    def _accept(self, judge: Judge, name: str, result: Result, input_name: str, arguments: tuple) -> None:
        judge.accept(name, result)
        if self._saves_answers and name == self._job.baseline and judge.answer:
            saved_answers.save(self._job, self.case.task, input_name, arguments, judge.answer.result)

    def _load_answer(self, judge: Judge, input_name: str, arguments: tuple) -> None:
        saved = saved_answers.load(self._job, self.case.task, input_name)
        if saved and saved.marks.match(saved_answers.Marks.of(arguments)):
            judge.accept(self._job.baseline, saved.result)
