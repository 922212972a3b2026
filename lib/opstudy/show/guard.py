"""The message of a test that failed, or could not tell."""

import pandas as pd

from opstudy.analysis import guard
from opstudy.analysis.intervals import Estimate
from opstudy.show import wording

_MOST_ROWS = 30


def message(claim: str, rows: pd.DataFrame) -> str:
    """What was to be shown, and a table of the rows that did not pass, failures first."""
    if rows.empty:
        return f"Cannot tell whether {claim}: these results hold nothing to judge that by."
    failed, undecided = (rows[rows.outcome == outcome] for outcome in (guard.FAILED, guard.INCONCLUSIVE))
    if len(failed):
        headline = f"Expected that {claim}, but {len(failed)} of {wording.counted(len(rows), 'check')} failed."
    else:
        headline = f"Cannot tell whether {claim} ({undecided.reason.iloc[0]})."
    labels = wording.case_labels(filter(None, rows["case"].unique()), brief=False)
    shown = pd.concat([failed, undecided])
    cells = [
        {
            "experiment": row.experiment if rows.experiment.nunique() > 1 else "",
            "case": f"edge case: {row.edge_case}" if row.edge_case else labels[row.case],
            "variant": row.variant,
            "time (95% interval)": (
                "" if pd.isna(row.ratio) else f"{wording.ratio(Estimate(row.ratio, row.low, row.high))} {row.over}’s"
            ),
            "outcome": row.outcome,
            "why": " ".join(row.reason.split()),
        }
        for row in shown.head(_MOST_ROWS).itertuples()
    ]
    more = [f"There are {len(shown) - _MOST_ROWS} more."] if len(shown) > _MOST_ROWS else []
    return "\n".join([headline, *_aligned(cells), *more])


def _aligned(cells: list[dict[str, str]]) -> list[str]:
    """To the left, so that a long reason does not pad the others. Empty columns are left out."""
    columns = [[heading, *(row[heading] for row in cells)] for heading in cells[0]]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns if any(column[1:])]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
