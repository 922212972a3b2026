"""The program of a searching process. It tries variations of each of its cases, and times nothing."""

from collections.abc import Collection, Iterator

from opstudy.checking.varying.search import Search
from opstudy.job import Announce
from opstudy.records import Varied
from opstudy.sending import bulk
from opstudy.spec import VARIATIONS
from opstudy.stages import in_process
from opstudy.stages.messages import Assignment, Report, SearchReport


def run(assignment: Assignment, kinds: Collection[str], announce: Announce, data_descriptor: int) -> Iterator[Report]:
    context = in_process.start(assignment, announce, data_descriptor)
    state = in_process.StateWatch(context, assignment.is_forked)
    for step in state.while_unchanged(assignment.steps):
        bulk.reader.reset(watched=())
        try:
            yield from Search(context, context.job.tasks[step.task], kinds).run(step.variants)
        except Exception as error:  # an input that cannot be varied must not cost the comparison
            reason = f"its input could not be varied: {type(error).__name__}: {error}"
            for name in step.variants:
                yield from (Varied(name, kind, VARIATIONS[kind], "left out", reason) for kind in kinds)
        yield SearchReport()
        state.after_failed_case()
