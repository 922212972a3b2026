"""A diff as text, as JSON and as a page."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import pandas as pd

from opstudy.run import conditions
from opstudy.run.diff import Diff, Ratio
from opstudy.show import pages, wording
from opstudy.system import files
from opstudy.system.privacy import scrub

_ABSENT = "absent"
_MOST_PRINTED = 30  # changes of status; a back end that breaks can have thousands


def write_page(diff: Diff) -> Path:
    path = conditions.page_path("diff", diff.names)
    experiments: dict[str, list[Ratio]] = {}
    for ratio in diff.ratios:
        experiments.setdefault(f"{ratio.study}, {ratio.experiment}", []).append(ratio)
    template = pages.templates().get_template("diff.html")
    text = template.render(
        title=f"opstudy: from {diff.names[0]} to {diff.names[1]}",
        diff=diff,
        headline=_headline(diff),
        reasons=[scrub(reason) for reason in diff.reasons],  # one may name a damaged file
        statuses=_statuses(diff),
        experiments=experiments,
        cells=_cells,
    )
    files.write_text(path, text)
    return path


def as_text(diff: Diff) -> str:
    first, second = diff.names
    differences = [f"  {c.label}: {' → '.join(value or 'none' for value in c.values)}" for c in diff.differences]
    statuses = [
        f"  {row['place']}: {row['variant']}: {row['before']} → {row['after']} at {row['inputs']}"
        + (f": {row['message'].splitlines()[0]}" if row["message"] else "")
        for row in _statuses(diff)
    ]
    if len(statuses) > _MOST_PRINTED:
        statuses[_MOST_PRINTED:] = [f"  and {len(statuses) - _MOST_PRINTED} more, on the page"]
    means = {(r.study, r.experiment, r.variant): r.verdict for r in diff.ratios if r.case is None}
    # The page has every case. Here, those that a variant's mean does not speak for.
    shown = [
        {"experiment": f"{r.study}, {r.experiment}", **_cells(r)}
        for r in diff.ratios
        if r.case is None
        or (key := (r.study, r.experiment, r.variant)) not in means
        or r.verdict not in (None, means[key])
    ]
    sections = {
        f"What differs, from {first} to {second}": differences,
        "Changes of status": statuses,
        f"Time in {second} over time in {first}, with 95% intervals": _aligned(shown),
    }
    parts = ["\n".join([title, *(lines or ["  none"])]) for title, lines in sections.items()]
    notes = [f"  Note: {note}" for note in diff.notes]
    return "\n\n".join([*parts, "\n".join([_headline(diff), *(f"  {reason}" for reason in diff.reasons), *notes])])


def as_json(diff: Diff, page: Path) -> str:
    def fields(row: Any, *left_out: str) -> dict[str, Any]:
        kept = {name: value for name, value in dataclasses.asdict(row).items() if name not in left_out}
        return kept | {"case": row.case and json.loads(row.case)}

    document = {
        "runs": diff.names,
        "outcome": diff.outcome,
        "reasons": diff.reasons,
        "notes": diff.notes,
        "conditions": [
            {"kind": c.kind, "name": c.name, "studies": c.where or None, "before": c.values[0], "after": c.values[1]}
            for c in diff.differences
        ],
        "statuses": [fields(row, "label") for row in diff.statuses],
        "ratios": [fields(row, "label") for row in diff.ratios],
        "page": str(page),
    }
    return json.dumps(_finite(document), indent=1, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _headline(diff: Diff) -> str:
    gate = diff.gate
    rules = ["wrong"] * gate.wrong + ([f"slower:{gate.slower:g}%"] if gate.slower else [])
    drifted = gate.slower and diff.outcome == "passed" and any(ratio.verdict == "drift" for ratio in diff.ratios)
    warning = "; but some times rose, by no more than drift can explain" if drifted else ""
    return f"{diff.outcome.capitalize()}, by the rule {','.join(rules)}{warning}."


def _statuses(diff: Diff) -> list[dict[str, str]]:
    """One line for each variant and kind of change, the worst first."""
    groups: dict[tuple, list[Any]] = {}
    for row in sorted(diff.statuses, key=lambda row: (not row.newly_wrong, not (row.before and row.after))):
        groups.setdefault((row.study, row.experiment, row.variant, row.before, row.after), []).append(row)
    return [
        {
            "place": f"{study}, {experiment}",
            "variant": variant,
            "before": before or _ABSENT,
            "after": after or _ABSENT,
            "inputs": wording.listed([row.label for row in rows]),
            "message": rows[0].message,
        }
        for (study, experiment, variant, before, after), rows in groups.items()
    ]


def _cells(ratio: Ratio) -> dict[str, str]:
    doubted = ratio.note and not ratio.verdict
    return {
        "variant": ratio.variant,
        "case": ratio.label,
        "before": wording.seconds(ratio.before),
        "after": wording.seconds(ratio.after),
        "in seconds": wording.ratio(ratio.seconds),
        "relative to the baseline": "baseline" if ratio.variant == ratio.baseline else wording.ratio(ratio.relative),
        "verdict": "not evidence" if doubted else ratio.verdict or "",
    }


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    lines = []
    for experiment, own in pd.DataFrame(rows).groupby("experiment", sort=False) if rows else ():
        table = [list(own.columns[1:]), *own.iloc[:, 1:].to_numpy()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += [f"  {experiment}", *("    " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
    return lines
