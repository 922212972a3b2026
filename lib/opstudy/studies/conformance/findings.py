"""From checks to a matrix, a list of failures and sentences."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opstudy.errors import require_choice
from opstudy.results import Results
from opstudy.show import wording
from opstudy.show.markup import Shown, templates
from opstudy.studies.conformance import repro
from opstudy.studies.conformance.calls import COMPILED, OPERATIONS
from opstudy.studies.conformance.cases import DTYPES, OUT_OF_RANGE, Case

STATUSES = ("wrong", "crashed", "unsupported", "fell back", "right")  # the worst first
_FAILURES = STATUSES[:2]
# Many back ends say so with a RuntimeError or a TypeError.
_REFUSAL = re.compile(r"not (\w+ )?(implemented|supported)|unsupported|does(n't| not) support", re.IGNORECASE)
# An accelerator's kernel cannot raise IndexError.
_BOUNDS_ERROR = re.compile(r"out of (bounds|range)|device-side assert", re.IGNORECASE)
_NARROWED = re.compile(r"\w+ does not hold \w+ in 64 bits")
_TEMPLATES = templates("opstudy.studies.conformance")


@dataclass(frozen=True)
class Outcome:
    case: Case
    status: str
    message: str


class Findings:
    """What one variant of a comparison gave on `cases`: its only one, unless another is named."""

    def __init__(self, results: Results, cases: Sequence[Case], hpu_mode: str = "eager", variant: str = "") -> None:
        (experiment,) = results.experiments
        self._variant = variant or experiment.variants[0]
        require_choice("variant", self._variant, experiment.variants)
        checks = results.checks
        rows = {row.edge_case: row for row in checks[checks.variant == self._variant].itertuples()}
        self.outcomes = [_outcome(case, rows[case.name]) for case in cases]
        self._narrowed = sorted({found[0] for row in rows.values() if (found := _NARROWED.search(row.message))})
        facts, machine = experiment.facts, experiment.facts["machine"]
        names = [process["device_name"] for process in facts["processes"].values() if "device_name" in process]
        versions = [f"{name} {version}" for name, version in machine["versions"].items()]
        description = ", ".join([*names[:1], machine["cpu"], machine["system"], *versions])
        self._setting = repro.Setting(facts["device"], hpu_mode, facts["seed"], facts["threads"], description)

    @property
    def conclusion(self) -> str:
        total, place = wording.counted(len(self.outcomes), "check"), f"On {self._setting.device}, {self._variant}"
        groups = _grouped(self.outcomes, lambda outcome: outcome.status)
        if set(groups) == {"right"}:
            return f"{place}: right in all {total}."
        parts = []
        for status in filter(groups.__contains__, STATUSES):
            operations = list(dict.fromkeys(outcome.case.operation for outcome in groups[status]))
            where = "" if status == "right" else f" ({wording.listed(operations)})"
            parts.append(f"{len(groups[status]):,} {status}{where}")
        return f"{place}, of {total}: {'; '.join(parts)}."

    @property
    def sentences(self) -> list[str]:
        narrowed = [f"{fact}: checks that need all 64 count as unsupported." for fact in self._narrowed]
        return [self.conclusion, *narrowed]

    def claim(self) -> dict[str, Any]:
        """The arguments of `Study.claim`."""
        own = [outcome for outcome in self.outcomes if outcome.case.operation in ("sort", "random numbers")]
        wrong = sum(outcome.status == "wrong" for outcome in own)
        return {
            "claim": "Hacker News: a vendor's back end sorted wrongly, and repeated its random numbers",
            "published": "wrong past 16 values; the same draws each time",
            "measured": f"{wrong:,} of {wording.counted(len(own), 'check')} of sort and random numbers are wrong",
            "holds": bool(wrong) if own else None,
            "differs": f"torch on {self._setting.device}, not TensorFlow on Apple's Metal",
        }

    def script(self, *names: str) -> str:
        """The repro script for the cases of these names, which are of one operation."""
        by_name = {outcome.case.name: outcome for outcome in self.outcomes}
        for name in names:
            require_choice("case", name, by_name)
        cases, message = [by_name[name].case for name in names], by_name[names[0]].message
        return repro.script(cases, message, self._setting, compiled=self._variant in COMPILED)

    def matrix(self) -> Shown:
        cells = _grouped(self.outcomes, lambda outcome: (outcome.case.operation, outcome.case.dtype))
        dtypes = [dtype for dtype in DTYPES if any(key[1] == dtype for key in cells)]
        rows = {
            operation: {dtype: _counts(cells.get((operation, dtype), [])) for dtype in dtypes}
            for operation in OPERATIONS
            if any(key[0] == operation for key in cells)
        }
        return self._show("matrix.html", self.conclusion, dtypes=dtypes, rows=rows)

    def failures(self) -> Shown:
        """An entry for each operation and status, so that the page stays small however many cases fail."""
        faulty = [outcome for outcome in self.outcomes if outcome.status != "right"]
        groups = _grouped(faulty, lambda outcome: (outcome.status, outcome.case.operation))
        entries = []
        for status, operation in sorted(groups, key=lambda key: (STATUSES.index(key[0]), OPERATIONS.index(key[1]))):
            group = groups[status, operation]
            names = [outcome.case.name for outcome in group]
            entries.append(
                {
                    "status": status,
                    "operation": operation,
                    "count": len(group),
                    # A dtype's first failure is its smallest.
                    "examples": [same[0] for same in _grouped(group, lambda outcome: outcome.case.dtype).values()],
                    "first": self.script(names[0]) if status in _FAILURES else "",
                    "all": self.script(*names) if status in _FAILURES and len(names) > 1 else "",
                }
            )
        text = "\n".join(f"{entry['operation']}: {entry['count']} {entry['status']}" for entry in entries)
        return self._show("failures.html", text or "No failure.", entries=entries, download=_data_url)

    def _show(self, template: str, text: str, **values: Any) -> Shown:
        def slug(operation: str, status: str) -> str:
            return re.sub(r"\W+", "_", f"{operation} {self._variant} {status}")

        html = _TEMPLATES.get_template(template).render(variant=self._variant, slug=slug, wording=wording, **values)
        return Shown(text, html)


def _outcome(case: Case, row: Any) -> Outcome:
    if row.status == "ok" and row.fallback:
        return Outcome(case, "fell back", f"right, but ran on the CPU: {row.fallback}")
    if row.status == "error" and case == OUT_OF_RANGE and _BOUNDS_ERROR.search(row.message):
        return Outcome(case, "right", row.message)
    if row.status == "error" and _REFUSAL.search(row.message):
        return Outcome(case, "unsupported", row.message)
    status = {"ok": "right", "wrong": "wrong", "unsupported": "unsupported"}.get(row.status, "crashed")
    return Outcome(case, status, row.message)


def _grouped(outcomes: Iterable[Outcome], key: Callable[[Outcome], Any]) -> dict[Any, list[Outcome]]:
    groups: dict[Any, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def _counts(outcomes: Iterable[Outcome]) -> dict[str, int]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {status: counts[status] for status in STATUSES if counts[status]}


def _data_url(script: str) -> str:
    return "data:text/x-python;base64," + base64.b64encode(script.encode()).decode()
