"""Decide which passes each of a worker's processes makes, and which variants take part in them.

That depends on what a pass costs, and never on a result. Results are looked at once, to decide on extra workers.
"""

from collections.abc import Mapping, Sequence

from opstudy.job import Step
from opstudy.spec import PASSES_PER_STRETCH, Preset

Costs = Mapping[tuple[int, str], float]  # by task and variant: the seconds that one more pass would take


def passes_by_process(preset: Preset, worker: int) -> list[range]:
    """Split a worker's passes. The very first process makes only one, to learn what the others would cost."""
    starts = list(range(0, preset.passes, PASSES_PER_STRETCH))
    if worker == 0 and preset.passes > 1:
        starts.insert(1, 1)
    ends = [*starts[1:], preset.passes]
    return [range(start, end) for start, end in zip(starts, ends, strict=True)]


def steps(
    preset: Preset, passes: Sequence[int], variants_by_task: Mapping[int, Sequence[str]], baseline: str, costs: Costs
) -> list[Step]:
    """Return the work of these passes. A costly variant takes part in fewer, spread over the worker's time."""
    # In the order of their reversed bits (0, 4, 2, 6, 1, ...), the first few passes always lie far apart.
    priorities = sorted(range(preset.passes), key=lambda number: f"{number:016b}"[::-1])
    work = []
    for number in passes:
        for task, names in variants_by_task.items():
            spent = {name: priorities.index(number) * costs.get((task, name), 0) for name in names}
            affordable = _affordable(spent, baseline, preset.allowance)
            if affordable:
                work.append(Step(task, affordable, number))
    return work


def _affordable(spent: dict[str, float], baseline: str, allowance: float) -> tuple[str, ...]:
    """Return the variants that stay within their allowance, given the seconds that each would then have spent."""
    names = [name for name in spent if spent[name] <= allowance]
    if not names or baseline not in spent:
        return tuple(names)
    # Every ratio needs the baseline, so it may cost more, and the others stay only as long as it does.
    if spent[baseline] > allowance * max(2, len(spent) / 2):
        return ()
    return tuple(dict.fromkeys([baseline, *names]))
