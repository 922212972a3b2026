"""The program of a checking process. It checks the variants on each of its tasks, and times nothing."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from opstudy.calling import trees
from opstudy.calling.failures import CaseFailed
from opstudy.calling.inputs import Context
from opstudy.checking import all_checks
from opstudy.job import Announce, Step
from opstudy.records import Check, Observer
from opstudy.sending import sources
from opstudy.stages import in_process
from opstudy.stages.messages import Assignment, CheckReport, Imports, ProcessSummary, Refusal, Report


def run(
    assignment: Assignment, new_observer: Callable[[], Observer] | None, announce: Announce, data_descriptor: int
) -> Iterator[Report]:
    preloaded = set(sys.modules)
    context = in_process.start(assignment, announce, data_descriptor)
    observer = new_observer() if new_observer else None
    revisions_problem = assignment.tree.watch() if assignment.tree else None
    state = in_process.StateWatch(context, assignment.is_forked)
    module_count = 0
    for step in state.while_unchanged(assignment.steps):
        report = _check(context, assignment, step, state, fingerprints_inputs=bool(observer))
        if revisions_problem and (problem := revisions_problem()):
            yield Refusal(problem)
            return
        if len(sys.modules) != module_count:
            module_count = len(sys.modules)
            yield Imports(tuple(name for name in list(sys.modules) if name not in preloaded), sources.imported())
        yield report
    observation = observer.finish() if observer else None
    yield ProcessSummary(in_process.describe(assignment, context), observation)


def _check(
    context: Context, assignment: Assignment, step: Step, state: in_process.StateWatch, *, fingerprints_inputs: bool
) -> CheckReport:
    task = context.job.tasks[step.task]
    check = all_checks.check_edge_case if task.edge_case else all_checks.check_case
    try:
        case, checks = check(context, task, step.variants, baseline_failed=step.task in assignment.failed_baselines)
    except CaseFailed as failure:
        state.after_failed_case()
        return CheckReport(dict.fromkeys(step.variants, Check(failure.outcome)))
    state.after_case(case)
    if task.edge_case:  # nothing is timed on it, so no neighbour's time can be disturbed
        return CheckReport(checks)
    if fingerprints_inputs:
        fingerprint = trees.fingerprint(case.inputs.on_host)
        checks = {name: replace(checks[name], input_fingerprint=fingerprint) for name in checks}
    if context.job.revisions:
        checks = {name: replace(checks[name], input_bytes=trees.byte_count(case.inputs.on_host)) for name in checks}
    return CheckReport(checks, in_process.disturbers(context.job, case, step.variants))
