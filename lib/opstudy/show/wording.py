"""Numbers, names and cases as a reader sees them. A number has three significant digits, and its unit."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from opstudy.analysis.intervals import Estimate

_Item = TypeVar("_Item")

MISSING = "–"
SMALLEST_PEAK = 2**18  # less can hide in pages that the process already holds
SHAPE = re.compile(r"[0-9]+(x[0-9]+)+")
CASE_WITHOUT_KEYS = "{}"  # the name of the only case of a comparison that was given none
_COMMON_SHARE = 0.65  # of the cases; a brief label leaves out a setting that so many have


def number(value: float) -> str:
    if not math.isfinite(value):
        return MISSING
    return _without_exponent(value, digits=3)


def seconds(value: float) -> str:
    return _with_unit(value, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def size(value: float) -> str:
    return _with_unit(value, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1})


def peak(value: float) -> str:
    return f"under {size(SMALLEST_PEAK)}" if value < SMALLEST_PEAK else size(value)


def rate(bytes_per_second: float) -> str:
    return _with_unit(bytes_per_second, {"GB/s": 1e9, "MB/s": 1e6})


def error(value: float) -> str:
    """Write the size of an error with two significant digits, which is all that it needs."""
    if math.isnan(value):
        return MISSING
    if math.isinf(value):
        return "∞"
    rounded = float(f"{value:.2g}")
    if rounded == 0 or 0.001 <= rounded < 1e6:
        return _without_exponent(rounded, digits=2)
    mantissa, exponent = f"{rounded:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def metric(value: float) -> str:
    """Write a metric with six significant digits, since a similarity that matters is often 0.9999."""
    return MISSING if math.isnan(value) else f"{value:.6g}"


def times(value: float) -> str:
    return f"{number(value)}×"


def ratio(estimate: Estimate) -> str:
    """Write a ratio with its interval, as in "2.00× (1.98–2.02)"."""
    if math.isnan(estimate.value):
        return MISSING
    interval = "no interval" if math.isnan(estimate.low) else span(estimate)
    return f"{times(estimate.value)} ({interval})"


def span(estimate: Estimate) -> str:
    return f"{number(estimate.low)}–{number(estimate.high)}"


def share(value: float) -> str:
    return f"{number(100 * value)}%"


def unit(column: str) -> Callable[[float], str]:
    """Return the function that writes a column's values. The end of the column's name decides which."""
    writers: dict[str, Callable[[float], str]] = {
        "bytes_per_second": rate,
        "peak_bytes": peak,
        "seconds": seconds,
        "bytes": size,
        "speedup": times,
        "max_error": error,
        "share": share,
    }
    for ending, writer in writers.items():
        if column.endswith(ending):
            return writer
    return number


def _without_exponent(value: float, digits: int) -> str:
    rounded = float(f"{value:.{digits}g}")
    if rounded == 0:
        return "0"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(rounded))))
    return f"{rounded:,.{decimals}f}"


def _with_unit(value: float, scales: dict[str, float]) -> str:
    """Write a value in the largest unit of which it has at least 1.00. The units come from largest to smallest."""
    if not math.isfinite(value):
        return MISSING
    reached = [name for name, scale in scales.items() if value >= 0.9995 * scale]
    name = reached[0] if reached else list(scales)[-1]
    return f"{number(value / scales[name])} {name}"


def distinct(items: Iterable[_Item]) -> list[_Item]:
    """Return the items in order, without repeats."""
    return list(dict.fromkeys(items))


def joined(separator: str, parts: Iterable[str]) -> str:
    """Join the parts that are not empty."""
    return separator.join(part for part in parts if part)


def listed(items: Sequence[str], most: int = 4, joint: str = "and") -> str:
    """Write a list such as "a, b and c", or "a, b, c and 5 more" if there are more than `most` items."""
    shown = list(items)
    if len(items) > most:
        shown = [*items[: most - 1], f"{len(items) - most + 1} more"]
    has_unquoted_commas = any(", " in item and not item.startswith("“") for item in shown)
    if has_unquoted_commas or len(shown) < 2:
        return "; ".join(shown)
    return f"{', '.join(shown[:-1])} {joint} {shown[-1]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def threads(counts: Iterable[int], joint: str = "and") -> str:
    """Write a phrase such as "1, 2 and 4 threads"."""
    *smaller, largest = sorted(set(counts))
    items = [*map(str, smaller), counted(largest, "thread")]
    return listed(items, len(items), joint)


def sentence(text: str) -> str:
    """Turn a message into a sentence. Its first word is left alone if it may be a name, such as torch.cummax."""
    if re.match(r"[a-z]+ ", text):
        text = text[0].upper() + text[1:]
    if text and not text.endswith((".", "?", "!", "…")):
        text += "."
    return text


def quoted(name: str) -> str:
    """Put a name in quotes if it has several words."""
    return f"“{name}”" if " " in name else name


def named(names: Iterable[str], most: int = 4, joint: str = "and") -> str:
    """List the distinct names, quoted where they need it."""
    return listed([quoted(name) for name in distinct(names)], most, joint)


def case_labels(names: Iterable[str], *, brief: bool = True) -> dict[str, str]:
    """Label each case by its first setting, and by the settings that not all of the cases share.

    A `brief` label also leaves out a setting that most cases share, unless it is a number that tells the case from
    another with the same first setting. Cases that would share a label get fuller ones.
    """
    cases = {name: list(json.loads(name).items()) for name in names}
    counts = Counter(pair for pairs in cases.values() for pair in pairs)
    counts_after_first = Counter((pairs[0], pair) for pairs in cases.values() for pair in pairs)

    def is_shown(pair: tuple[str, object], first: tuple[str, object]) -> bool:
        if pair == first:
            return True
        _, value = pair
        tells_twins_apart = not isinstance(value, str) and counts_after_first[first, pair] < counts[first]
        if brief and not tells_twins_apart:
            return counts[pair] / len(cases) < _COMMON_SHARE
        return counts[pair] < len(cases)

    labels = {name: _label(pair for pair in pairs if is_shown(pair, pairs[0])) for name, pairs in cases.items()}
    for fuller_label in (case_label, _label_with_keys):
        uses = Counter(labels.values())
        labels |= {name: fuller_label(name) for name in labels if uses[labels[name]] > 1}
    return labels


def case_label(name: str) -> str:
    """Label a case by all of its settings."""
    return _label(json.loads(name).items())


def _label_with_keys(name: str) -> str:
    return ", ".join(f"{key} {value!r}" for key, value in json.loads(name).items())


def _label(pairs: Iterable[tuple[str, object]]) -> str:
    return ", ".join(setting(key, value) for key, value in pairs) or "one case"


def setting(key: str, value: object) -> str:
    """Write one setting of a case. Text stands without its key, as "float32" does."""
    if isinstance(value, str):
        return value.replace("x", "×") if SHAPE.fullmatch(value) else value
    if type(value) is not int:
        return f"{key} {value}"
    if key == "threads":
        return threads([value])
    return f"{key} {value:,}"
