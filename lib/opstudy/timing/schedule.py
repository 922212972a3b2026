"""Decide which passes each of a worker's processes makes, and which variants take part in them.

That depends on what a pass costs, and never on a result. Results are looked at once, to decide on extra workers.
"""

from collections.abc import Mapping

from opstudy.spec import PASSES_PER_STRETCH, Preset


def passes_by_process(preset: Preset) -> list[range]:
    """Split a worker's passes among its processes."""
    starts = range(0, preset.passes, PASSES_PER_STRETCH)
    return [range(start, min(start + PASSES_PER_STRETCH, preset.passes)) for start in starts]


def affordable(preset: Preset, pass_number: int, baseline: str, costs: Mapping[str, float]) -> tuple[str, ...]:
    """Return the variants that take part in a pass, given the seconds that one more pass would cost for each."""
    # In the order of their reversed bits (0, 4, 2, 6, 1, ...), the first few passes always lie far apart.
    priorities = sorted(range(preset.passes), key=lambda number: f"{number:016b}"[::-1])
    later_passes = priorities.index(pass_number)  # how many a variant makes, if it makes this one
    spent = {name: later_passes * cost for name, cost in costs.items()}
    names = [name for name in spent if spent[name] <= preset.allowance]
    if not names or baseline not in spent:
        return tuple(names)
    # Every ratio needs the baseline, so it may cost more, and the others stay only as long as it does.
    if spent[baseline] > preset.allowance * max(2, len(spent) / 2):
        return ()
    return tuple(dict.fromkeys([baseline, *names]))
