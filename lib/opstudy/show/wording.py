"""Numbers and cases as a reader sees them: three significant digits, with units."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from opstudy.analysis.intervals import Estimate

MISSING = "–"
SMALLEST_PEAK = 2**18  # less can hide in pages that the process already holds
SHAPE = re.compile(r"[0-9]+(x[0-9]+)+")


def number(value: float) -> str:
    if not math.isfinite(value):
        return MISSING
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}" if rounded else "0"


def seconds(value: float) -> str:
    return _scaled(value, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def size(value: float) -> str:
    return _scaled(value, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1})


def peak(value: float) -> str:
    return f"under {size(SMALLEST_PEAK)}" if value < SMALLEST_PEAK else size(value)


def rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, {"GB/s": 1e9, "MB/s": 1e6})


def error(value: float) -> str:
    """Two significant digits, which is all that the size of an error needs."""
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else "∞"
    rounded = float(f"{value:.2g}")
    if 0.001 <= rounded < 1e6:
        return f"{rounded:,.{max(0, 1 - math.floor(math.log10(rounded)))}f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{rounded:.1e}") if rounded else "0"


def metric(value: float) -> str:
    """Six significant digits, since a similarity that matters is often 0.9999."""
    return MISSING if math.isnan(value) else f"{value:.6g}"


def times(value: float) -> str:
    return f"{number(value)}×"


def ratio(of: Estimate) -> str:
    if math.isnan(of.value):
        return MISSING
    return f"{times(of.value)} ({'no interval' if math.isnan(of.low) else span(of)})"


def span(of: Estimate) -> str:
    return f"{number(of.low)}–{number(of.high)}"


def share(value: float) -> str:
    return f"{number(100 * value)}%"


def unit(column: str) -> Callable[[float], str]:
    """How to write a column's values, from the end of its name."""
    by_ending = {"bytes_per_second": rate, "peak_bytes": peak, "seconds": seconds, "bytes": size}
    by_ending |= {"speedup": times, "max_error": error, "share": share}
    return next((show for ending, show in by_ending.items() if column.endswith(ending)), number)


def listed(items: Sequence[str], most: int = 4, joint: str = "and") -> str:
    shown = [*items[: most - 1], f"{len(items) - most + 1} more"] if len(items) > most else list(items)
    if any(", " in item and not item.startswith("“") for item in shown):
        return "; ".join(shown)
    return f"{', '.join(shown[:-1])} {joint} {shown[-1]}" if len(shown) > 1 else "".join(shown)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def threads(counts: Iterable[int], joint: str = "and") -> str:
    """Such as "1, 2 and 4 threads"."""
    *fewer, most = sorted(set(counts))
    return listed([*map(str, fewer), counted(most, "thread")], len(fewer) + 1, joint)


def sentence(text: str) -> str:
    """A message as a sentence. Its first word is left alone if it may be a name, such as torch.cummax."""
    if re.match(r"[a-z]+ ", text):
        text = text[0].upper() + text[1:]
    return text if not text or text.endswith((".", "?", "!", "…")) else f"{text}."


def quoted(name: str) -> str:
    return f"“{name}”" if " " in name else name


def named(names: Iterable[str], most: int = 4, joint: str = "and") -> str:
    return listed([quoted(name) for name in dict.fromkeys(names)], most, joint)


def case_labels(names: Iterable[str], *, brief: bool = True) -> dict[str, str]:
    """Label each case by its first key and the keys that differ. `brief` drops a value that most cases share."""
    cases = {name: list(json.loads(name).items()) for name in names}
    counts = Counter(pair for pairs in cases.values() for pair in pairs)
    among_twins = Counter((pairs[0], pair) for pairs in cases.values() for pair in pairs)

    def tells_apart(first: tuple, pair: tuple) -> bool:
        is_needed = not isinstance(pair[1], str) and among_twins[first, pair] < counts[first]
        return pair == first or counts[pair] / len(cases) < (0.65 if brief and not is_needed else 1)

    return {
        name: ", ".join(setting(*pair) for pair in pairs if tells_apart(pairs[0], pair)) or "one case"
        for name, pairs in cases.items()
    }


def case_label(name: str) -> str:
    """With all its keys."""
    return ", ".join(setting(*pair) for pair in json.loads(name).items()) or "one case"


def setting(key: str, value: object) -> str:
    if isinstance(value, str):
        return value.replace("x", "×") if SHAPE.fullmatch(value) else value
    if key == "threads" and type(value) is int:
        return threads([value])
    return f"{key} {value:,}" if type(value) is int else f"{key} {value}"


def _scaled(value: float, units: dict[str, float]) -> str:
    if not math.isfinite(value):
        return MISSING
    unit = next((name for name, scale in units.items() if value >= 0.9995 * scale), list(units)[-1])
    return f"{number(value / units[unit])} {unit}"
