"""The diff's chart of the largest changes. Its axis is logarithmic, and its middle is no change."""

import math

from opstudy.analysis.intervals import Estimate
from opstudy.diff.changes import Change
from opstudy.show import wording
from opstudy.show.cards import Bar

_MOST_BARS = 14
_MIDDLE = 50  # percent of the chart's width
_LEAST_REACH = 0.2  # the log of the change at the chart's edge, so that tiny changes look tiny
_ROOM_FOR_INTERVALS = 1.25


def bars(means: list[Change], name_experiments: bool) -> list[Bar]:
    """Return a bar for each of the largest changes, from the one that sped up most to the one that slowed most."""
    shown = sorted(_largest(means), key=lambda change: change.seconds.log)
    reach = max([_LEAST_REACH, *(_ROOM_FOR_INTERVALS * abs(change.seconds.log) for change in shown)])
    return [_bar(change, reach, name_experiments) for change in shown]


def _largest(means: list[Change]) -> list[Change]:
    """Choose clear changes first, and large ones next. Each direction has half of the bars, and any that are spare."""
    ranked = sorted(means, key=lambda change: (change.direction not in ("faster", "slower"), -abs(change.seconds.log)))
    faster = [change for change in ranked if change.seconds.log <= 0]
    slower = [change for change in ranked if change.seconds.log > 0]
    room_for_faster = max(_MOST_BARS // 2, _MOST_BARS - len(slower))
    room_for_slower = max(_MOST_BARS // 2, _MOST_BARS - len(faster))
    return faster[:room_for_faster] + slower[:room_for_slower]


def _bar(change: Change, reach: float, name_experiment: bool) -> Bar:
    ratio = change.seconds.estimate
    name = change.variant
    if name_experiment:
        name += f" ({change.study}, {change.experiment})"
    factor = wording.times(math.exp(abs(change.seconds.log)))
    text = f"{factor} as long" if ratio.value > 1 else f"{factor} as fast"
    positions = Estimate(_position(ratio.value, reach), _position(ratio.low, reach), _position(ratio.high, reach))
    return Bar(name, change.direction, text, positions, f"{wording.span(ratio)} as long", _MIDDLE)


def _position(ratio: float, reach: float) -> float:
    """Return where a ratio lies, as a percentage of the chart's width."""
    return min(max(_MIDDLE + _MIDDLE * math.log(ratio) / reach, 0), 100)
