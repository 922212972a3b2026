"""A diff as text, as JSON and as a page."""

import functools
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from opstudy.analysis.diff import Diff, Finding
from opstudy.show import machines, markup, pages, wording
from opstudy.show.diff_sentences import estimate, explanation, place, sentence
from opstudy.system.privacy import scrub

_MOST_PRINTED = 30  # changes of status; a back end that breaks can have thousands


@dataclass(frozen=True)
class DiffView:
    """A diff, with what the gate made of it."""

    diff: Diff
    outcome: str
    reasons: list[Finding]
    rule: str

    def as_page(self) -> str:
        template = pages.templates().get_template("diff.html")
        return template.render(
            title=f"opstudy: from {self.diff.names[0]} to {self.diff.names[1]}",
            names=self.diff.names,
            outcome=self.outcome,
            headline=self._headline(),
            reasons=[scrub(reason) for reason in self._said(self.reasons)],  # one may name a damaged file
            notes=self._notes(),
            conditions=machines.labelled(self.diff.conditions),
            statuses=self._statuses(),
            experiments=self._experiments(),
            table=self._table,
        )

    def as_text(self) -> str:
        first, second = self.diff.names
        differences = [f"{label}: {' → '.join(values)}" for label, values in machines.labelled(self.diff.conditions)]
        statuses = [
            "{place}: {variant}: {before} → {after} at {inputs}".format(**row)
            + (f": {row['message'].splitlines()[0]}" if row["message"] else "")
            for row in self._statuses()
        ]
        if len(statuses) > _MOST_PRINTED:
            statuses[_MOST_PRINTED:] = [f"and {len(statuses) - _MOST_PRINTED} more, on the page"]
        times = []
        for title, rows in self._experiments().items():
            cells = [self._cells(row) for row in rows if not row.follows_mean]  # the page has every case
            table = [list(cells[0]), *(list(row.values()) for row in cells)]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            times += [title, *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
        sections = {
            f"What differs, from {first} to {second}": differences or ["none"],
            "Changes of status": statuses or ["none"],
            f"Time in {second} over time in {first}, with 95% intervals": times or ["none"],
            self._headline(): self._said(self.reasons) + [f"Note: {note}" for note in self._notes()],
        }
        return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())

    def as_json(self, page: Path) -> str:
        document = {
            "runs": self.diff.names,
            "outcome": self.outcome,
            "reasons": self._said(self.reasons),
            "notes": self._notes(),
            "conditions": [
                {"kind": row.kind, "name": row.name, "studies": row.studies or None}
                | {"before": row.settings[0], "after": row.settings[1]}
                for row in self.diff.conditions.itertuples()
            ],
            "statuses": [
                row | {key: row[key] or None for key in ("edge_case", "before", "after")} | _case_field(row["case"])
                for row in self._changed_statuses().to_dict("records")
            ],
            "ratios": [_ratio_fields(row) for row in self.diff.times.itertuples()],
            "page": str(page),
        }
        return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1)  # NaN as null

    @functools.cached_property
    def _case_labels(self) -> dict[tuple[str, str], dict[str, str]]:
        cases = self.diff.statuses.query("case != ''").groupby(["study", "experiment"])["case"]
        return {key: wording.case_labels(names, brief=False) for key, names in cases}

    def _label(self, row: Any) -> str:
        if row.case:
            return self._case_labels[row.study, row.experiment][row.case]
        return row.edge_case if hasattr(row, "edge_case") else f"mean of {wording.counted(row.case_count, 'case')}"

    def _said(self, findings: list[Finding]) -> list[str]:
        return [sentence(finding, self._label) for finding in findings]

    def _notes(self) -> list[str]:
        others = [each for each in self.diff.findings if each not in self.reasons]
        return self._said([each for each in others if each.effect in ("drift", "note") or each.kind == "reused"])

    def _headline(self) -> str:
        sentences = [f"{self.outcome.capitalize()}, by the rule {self.rule}."]
        if self.outcome == "passed" and self.rule != "wrong":
            if any(each.effect == "drift" for each in self.diff.findings):
                sentences.append("Some times rose, but by no more than drift can explain.")
            if any(each.kind == "reused" for each in self.diff.findings):
                sentences.append("The speed of the reused experiments was not compared.")
        return " ".join(sentences)

    def _changed_statuses(self) -> pd.DataFrame:
        return self.diff.statuses.query("before != after")

    def _statuses(self) -> list[dict[str, str]]:
        """One row for each kind of change, the worst first. Variants that changed in the same way share a row."""
        rows = self._changed_statuses().assign(in_both=lambda rows: rows.before.ne("") & rows.after.ne(""))
        rows = rows.sort_values(["newly_wrong", "in_both"], ascending=False)
        variants: dict[tuple, list[str]] = {}
        for (*key, variant), group in rows.groupby(["study", "experiment", "before", "after", "variant"], sort=False):
            inputs = tuple(map(self._label, group.itertuples()))
            variants.setdefault((*key, inputs, group.message.iloc[0]), []).append(wording.quoted(variant))
        return [
            {
                "place": f"{study}, {experiment}",
                "variant": wording.listed(names, len(names)),
                "before": before or "absent",
                "after": after or "absent",
                "inputs": wording.listed(inputs),
                "message": message,
            }
            for (study, experiment, before, after, inputs, message), names in variants.items()
        ]

    def _experiments(self) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {}
        for row in self.diff.times.itertuples():
            groups.setdefault(place(row), []).append(row)
        return groups

    def _table(self, rows: list[Any]) -> Markup:
        cells = pd.DataFrame(map(self._cells, rows), dtype=object)
        cells["verdict"] = pd.Series([verdict and markup.status(verdict) for verdict in cells.verdict], dtype=object)
        return markup.html_table(cells.loc[:, cells.ne("").any()])

    def _cells(self, row: Any) -> dict[str, str]:
        relative = "baseline" if row.variant == row.baseline else wording.ratio(estimate(row, "relative"))
        return {
            "variant": row.variant,
            "case": self._label(row),
            "before": wording.seconds(row.before),
            "after": wording.seconds(row.after),
            "in seconds": wording.ratio(estimate(row, "seconds")),
            "relative to the baseline": relative,
            "verdict": "not evidence" if row.reason_withheld else row.verdict,
            "deciding step": row.step,
        }


def _ratio_fields(row: Any) -> dict[str, Any]:
    return {
        **{key: getattr(row, key) for key in ("study", "experiment", "variant")},
        **_case_field(row.case),
        **{key: getattr(row, key) for key in ("baseline", "before", "after")},
        **{key: asdict(estimate(row, key)) for key in ("seconds", "relative")},
        **{key: getattr(row, key) or None for key in ("verdict", "step", "rival")},
        "note": explanation(row) if row.verdict and (row.rival or row.case) else row.reason_withheld,
    }


def _case_field(case: str) -> dict[str, Any]:
    return {"case": json.loads(case) if case else None}
