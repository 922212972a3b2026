"""The program of a profiling process. The profiler leaves marks, so such a process times nothing."""

import contextlib
import functools
from collections.abc import Iterator

from opstudy.calling.failures import CaseFailed
from opstudy.calling.inputs import Context
from opstudy.job import Announce, Step
from opstudy.stages import confirming, in_process
from opstudy.stages.messages import Assignment, ProfileReport
from opstudy.timing import profiling


def run(assignment: Assignment, announce: Announce, data_descriptor: int) -> Iterator[ProfileReport]:
    context = in_process.start(assignment, announce, data_descriptor)
    state = in_process.StateWatch(context, assignment.is_forked)
    for step in state.while_unchanged(assignment.steps):
        yield _profile(context, step, state)


def _profile(context: Context, step: Step, state: in_process.StateWatch) -> ProfileReport:
    try:
        case = confirming.build_case(context, context.job.tasks[step.task])
    except CaseFailed:
        state.after_failed_case()
        return ProfileReport({})
    operators = {}
    for name in step.variants:
        with contextlib.suppress(Exception):  # another interpreter may have no torch
            case.require_runnable(name)
            case.build(name)
            case.first_result(name, observe=True)
            announce = functools.partial(context.announce, "profile", name)
            operators[name] = profiling.operators(case.calls[name], context.device, announce)
        case.record_changed_settings(name)
    state.after_case(case)
    return ProfileReport(operators)
