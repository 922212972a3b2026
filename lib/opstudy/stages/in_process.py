"""What checking and timing processes have in common: how they start, and when they must stop early."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from opstudy.calling import settings
from opstudy.calling.case import BuiltCase
from opstudy.calling.inputs import Context
from opstudy.checking.answers import BadCheck
from opstudy.job import Announce, Job, Step
from opstudy.records import Row
from opstudy.sending import bulk
from opstudy.stages.messages import Assignment, Program, Refusal, Report
from opstudy.system import clock, devices, machine


def start(assignment: Assignment, announce: Announce, data_descriptor: int) -> Context:
    """Take on the caller's modes, open the device and enter any revision. None of the user's code has run yet."""
    bulk.reader.descriptor = data_descriptor
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(assignment.threads)
    settings.adopt(assignment.job.modes)
    device = devices.open_device(assignment.job.device)
    clock.save()
    if assignment.tree:
        assignment.tree.enter()
    return Context(assignment.job, device, announce, assignment.tree)


def refusing_bad_checks(program: Program, announce: Announce, data_descriptor: int) -> Iterator[Report]:
    """Run a program in its process. A bad check is the user's mistake, and not a variant's."""
    try:
        yield from program(announce, data_descriptor)
    except BadCheck as error:
        yield Refusal(str(error))


class StateWatch:
    """Tells when a process is no longer as it started, so that the next case needs a new one."""

    def __init__(self, context: Context, is_forked: bool) -> None:
        self._device = context.device
        self._is_forked = is_forked
        self._settings_at_start = settings.read(self._device.tf32)
        self._needs_new_process = False

    def while_unchanged(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yield the steps that this process may take. The runner gives the rest to a new one."""
        for step in steps:
            yield step
            if self._needs_new_process:
                return

    def after_case(self, case: BuiltCase) -> None:
        """A variant's change always calls for a new process. One that setup made does only where that is cheap."""
        if case.changed_state or (self._is_forked and self._settings_have_changed()):
            self._needs_new_process = True

    def after_failed_case(self) -> None:
        if self._settings_have_changed():
            self._needs_new_process = True

    def _settings_have_changed(self) -> bool:
        return bool(settings.changes(self._settings_at_start, settings.read(self._device.tf32)))


def disturbers(job: Job, case: BuiltCase, names: Sequence[str]) -> dict[str, str]:
    """Return the variants that changed the state of a process which is not theirs alone, with what they changed."""
    alone = [name for name in case.changed_state if name in names and job.runs_alone(name)]
    return {name: state for name, state in case.changed_state.items() if name not in alone}


def describe(assignment: Assignment, context: Context) -> Row:
    """Return this process's libraries, variables and device, as they are stored."""
    names = {name for step in assignment.steps for name in step.variants}
    needs = [module for name, variant in assignment.job.variants.items() if name in names for module in variant.needs]
    return {
        "thread_pools": machine.thread_pools(),
        "variables": machine.speed_variables(),
        "versions": machine.loaded_versions(needs),
        **context.device.describe(),
    }
