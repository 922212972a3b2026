"""Judge intervals by repeating a comparison. precision.py and report.py share this, so it imports no opstudy."""

import numpy as np
import pandas as pd


def margins(rows: pd.DataFrame) -> pd.Series:
    """Return how far each row's interval reaches to either side of its speed-up, as a fraction."""
    return np.sqrt(rows.speedup_high / rows.speedup_low) - 1


def coverage(rows: pd.DataFrame, keys: list[str]) -> str:
    """Return the percentage of intervals that hold the geometric mean of the other runs of the same comparison.

    Rows with the same `keys` are runs of one comparison. The text is empty if none was repeated.
    """
    logs = np.log(rows.speedup)
    runs = logs.groupby([rows[key] for key in keys])
    mean_of_others = np.exp((runs.transform("sum") - logs) / (runs.transform("size") - 1))
    holds_it = mean_of_others.between(rows.speedup_low, rows.speedup_high)[mean_of_others.notna()]
    if holds_it.empty:
        return ""
    return f"{holds_it.mean():.0%}"
