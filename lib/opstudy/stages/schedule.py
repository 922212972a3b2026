"""Which passes each fork makes, and which variants take part in them.

That depends on what a pass costs, and never on a result. Results are looked at once, between the two stages.
"""

from collections.abc import Iterator, Mapping, Sequence

from opstudy.job import Job, Todo
from opstudy.stages.record import Record

_PASSES_IN_A_FORK = 4


def forks(job: Job, worker: int) -> Iterator[range]:
    """The passes of each fork. The very first makes one only, to learn what the others would cost."""
    passes = job.preset.passes
    starts = [start for start in range(passes) if start % _PASSES_IN_A_FORK == 0 or (start, worker) == (1, 0)]
    return map(range, starts, [*starts[1:], passes])


def todo(job: Job, passes: Sequence[int], tasks: Sequence[int], names: Sequence[str], record: Record) -> Todo:
    """A variant that is costly to build or to call takes part in fewer passes, spread over the worker's time."""
    # In the order of their reversed bits (0, 4, 2, 6, 1, ...), the first few passes always lie far apart.
    order = sorted(range(job.preset.passes), key=lambda number: f"{number:016b}"[::-1])
    found = {}
    for number in passes:
        for task in tasks:
            spent = {name: order.index(number) * record.costs.get((task, name), 0) for name in names}
            staying = [name for name in names if spent[name] <= job.preset.allowance]
            if job.baseline in names and job.baseline not in record.failed.get(task, ()):
                # Every ratio needs the baseline, so it may cost more, and the others stay only as long as it does.
                stays = staying and spent[job.baseline] <= job.preset.allowance * max(2, len(names) / 2)
                staying = list(dict.fromkeys([job.baseline, *staying])) if stays else []
            found[number, task] = staying
    return found


def without_failures(todo: Todo, failed: Mapping[int, set[str]]) -> Todo:
    left = {step: [name for name in names if name not in failed.get(step[1], ())] for step, names in todo.items()}
    return {step: names for step, names in left.items() if names}
