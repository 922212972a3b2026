"""Two runs: what differs in their conditions, statuses and times. See docs/diff.md."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from opstudy.analysis import conditions
from opstudy.analysis.experiment import Experiment, Run, case_key
from opstudy.analysis.frame import FAULTS, JUDGED
from opstudy.diff import changes
from opstudy.errors import UsageError

DEFAULT_PERCENT = 10.0
_WIDE_MARGIN = 2.5  # times the limit: a gate that could miss so much has not done its job
_HARDWARE = ("CPU", "device", "device’s name", "threads")
_PLATFORM = ("machine", "software", "variable")  # the kinds of condition that can move every variant at once


@dataclass(frozen=True)
class Status:
    """Of a variant in a case or an edge case, in several runs."""

    study: str
    experiment: str
    variant: str
    case: str
    edge_case: str
    by_run: tuple[str, ...]  # empty in a run that lacks the row
    message: str
    newly_wrong: bool  # in the last run, against the first

    @property
    def before(self) -> str:
        return self.by_run[0]

    @property
    def after(self) -> str:
        return self.by_run[-1]


@dataclass
class Diff:
    names: list[str]
    differences: list[conditions.Condition] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)  # of every row
    times: list[changes.Change] = field(default_factory=list)
    # These three hold sentences.
    broken: list[str] = field(default_factory=list)
    too_little_evidence: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Gate:
    """What `--fail-on` asks for."""

    wrong: bool = True
    slower: float | None = DEFAULT_PERCENT

    @classmethod
    def parse(cls, text: str) -> "Gate":
        words = [word.strip() for word in text.split(",")]
        limits = []
        for word in (word for word in words if word != "wrong"):
            if not (match := re.fullmatch(r"slower:([0-9]{1,6}(?:\.[0-9]+)?)%", word)) or not float(match[1]):
                raise UsageError(f"--fail-on takes wrong, a limit above zero such as slower:10%, or both; not {word!r}")
            limits.append(float(match[1]))
        if len(limits) > 1:
            raise UsageError("--fail-on takes one limit for slower")
        return cls("wrong" in words, limits[0] if limits else None)

    def __str__(self) -> str:
        return ",".join(["wrong"] * self.wrong + ([f"slower:{self.slower:g}%"] if self.slower else []))

    def apply(self, diff: Diff) -> tuple[str, list[Any]]:
        """The worst outcome that applies, and the sentences, statuses and changes behind each one that does."""
        wrong = [row for row in diff.statuses if row.newly_wrong]
        no_longer_timed = [] if self.wrong else [row for row in wrong if row.case and row.before in JUDGED]
        changed = [each for each in diff.times if each.is_news] if self.slower else []
        slower, unclear = ([each for each in changed if each.verdict == verdict] for verdict in ("slower", "unclear"))
        reasons: dict[str, list[Any]] = {
            "broken": [*diff.broken, *no_longer_timed],
            "regression": [*(wrong if self.wrong else []), *slower],
            "too noisy": [*unclear, *diff.too_little_evidence] if self.slower else [],
        }
        return next(filter(reasons.get, reasons), "passed"), [each for own in reasons.values() for each in own]


def compare(before: Run, after: Run, limit_percent: float) -> Diff:
    differences = [each for each in conditions.side_by_side([before, after]) if each.differs]
    diff = Diff([before.name, after.name], differences, list(statuses([before, after])))
    diff.broken += _broken(before, after, diff.statuses)
    earlier, reused = before.experiments, after.shared_with(before)
    for key, later in after.experiments.items():
        # A measurement agrees with itself, which says nothing of speed. So a reused one is left out.
        if key in earlier and key not in reused and later.cases:
            _compare_times(diff, earlier[key], later)

    def changed(study: str) -> list[conditions.Condition]:
        return [each for each in differences if study in each.studies or not each.studies]

    limit = math.log1p(limit_percent / 100)
    hardware = {study: [each.name for each in changed(study) if each.name in _HARDWARE] for study in after.studies}
    same_platform = {study: not any(each.kind in _PLATFORM for each in changed(study)) for study in after.studies}
    for each in diff.times:
        each.is_judged &= not hardware[each.study]
    changes.judge(diff.times, limit, same_platform)
    if names := dict.fromkeys(name for each in diff.times for name in hardware[each.study]):
        diff.too_little_evidence.append(
            f"The runs differ in their {' and '.join(names)}. So the times are a comparison, and none is a regression."
        )
    timed_before = [row.study for row in diff.statuses if row.case and row.before in JUDGED]
    for study in filter(after.studies.__contains__, dict.fromkeys(timed_before)):
        times = [each for each in diff.times if each.study == study]
        if same := [name for own, name in reused if own == study]:
            sentence = (
                f"{study}: both runs hold the same measurement of {' and '.join(same)}, so that speed was not "
                "compared. To compare it, make a run without --reuse."
            )
            diff.notes.append(sentence)
            diff.too_little_evidence += [] if diff.times else ["Every experiment that could be compared was reused."]
        elif not times:
            diff.too_little_evidence.append(f"The {study} study has no case that both runs timed alike.")
        margins = [each.margin for each in times if each.is_judged and not each.case]
        if margins and (margin := statistics.median(margins)) > _WIDE_MARGIN * limit:
            diff.too_little_evidence.append(
                f"{study}: the median variant’s change is known only to within {math.expm1(margin):.0%}, which is too "
                "coarse for the limit. Use the full preset, a quieter machine or a higher limit."
            )
    return diff


def _compare_times(diff: Diff, before: Experiment, after: Experiment) -> None:
    place, was, now = f"{after.study}, {after.name}", before.provenance.cache, after.provenance.cache
    if was != now:
        diff.too_little_evidence.append(
            f"{place}: the cache was {was} in the first run and {now} in the second, so the times were not compared."
        )
        return
    found = changes.between(before, after)
    diff.times += found
    cases = {each.case: each.reason_withheld for each in found if each.case}
    if reasons := list(filter(None, cases.values())):
        sentence = f"{place}: {len(reasons)} of {len(cases)} cases cannot be judged. In the first, {reasons[0]}."
        (diff.too_little_evidence if 2 * len(reasons) > len(cases) else diff.notes).append(sentence)
    if found and not before.variants[0] == after.variants[0] == found[0].baseline:
        diff.notes.append(f"{place}: the runs share no working baseline, so “{found[0].baseline}” stands in.")


def statuses(runs: Sequence[Run]) -> Iterator[Status]:
    experiments = [run.experiments for run in runs]
    for key in dict.fromkeys(key for each in experiments[::-1] for key in each):
        tables = [each[key].statuses.itertuples() if key in each else () for each in experiments]
        by_input = [{(case_key(row.case), row.edge_case, row.variant): row for row in rows} for rows in tables]
        known_faulty = experiments[0][key].failed_variants if key in experiments[0] else set()
        for place in dict.fromkeys(place for rows in by_input[::-1] for place in rows):
            by_run = tuple(rows[place].status if place in rows else "" for rows in by_input)
            row = max((rows[place] for rows in by_input[::-1] if place in rows), key=lambda row: row.status != "ok")
            was, now, message = by_run[0], by_run[-1], row.message * (row.status != "ok")
            # One more input that a faulty variant fails is no news, but a wrong answer in place of an error is.
            is_known = was in FAULTS if was else row.variant in known_faulty
            newly_wrong = now in FAULTS and (not is_known or (now == "wrong" and was not in ("", "wrong")))
            yield Status(*key, row.variant, row.case, row.edge_case, by_run, message, newly_wrong)


def _broken(before: Run, after: Run, rows: list[Status]) -> Iterator[str]:
    for run in (before, after):
        for study, error in run.failures.items():
            yield f"The {study} study failed in {run.name}: {''.join(error.splitlines()[:1])}"
    for study in before.studies:
        if study not in after.studies and study not in after.failures:
            yield f"{after.name} lacks the {study} study."
    if not any(row.before and row.after for row in rows):
        yield "The two runs have no row in common."
