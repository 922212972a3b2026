"""What differs between two runs: their conditions, statuses and times. See docs/diff.md."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from opstudy.analysis.conditions import CPU, DEVICE, DEVICE_NAME, THREADS, Condition, digest_keys_differ, side_by_side
from opstudy.analysis.experiment import Experiment, Run, StudyRecord, is_check_only
from opstudy.diff import changes, rule
from opstudy.diff.statuses import Status, statuses
from opstudy.show import wording
from opstudy.spec import JUDGED

_WIDE_MARGIN = 2.5  # times the limit: a gate that could miss so much has not done its job
_HARDWARE = (CPU, DEVICE, DEVICE_NAME, THREADS)
_PLATFORM = ("machine", "software", "variable")  # the kinds of condition that can move every variant at once
_DIGESTS_NOTE = (
    "A notebook, a module or a private input may differ. They could not be compared, because the runs’ digests were "
    "not keyed with the same secret, as when the runs come from two machines or one comes from an earlier release."
)


@dataclass
class Diff:
    """Everything that was found by comparing two runs. `compare` fills it in, step by step."""

    names: list[str]
    differences: list[Condition] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)  # of every row
    times: list[changes.Change] = field(default_factory=list)
    has_only_checks: bool = False  # both runs come from `opstudy.check`
    digest_keys_differ: bool = False  # so `differences` cannot show a changed notebook, module or private input
    # These three hold sentences.
    broken: list[str] = field(default_factory=list)
    too_little_evidence: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lost_studies: set[str] = field(default_factory=set)  # that the first run has and the second lacks

    @property
    def newly_unchecked(self) -> list[Status]:
        """The rows that were right and have lost their evidence. `broken` speaks for those of a whole study."""
        return [row for row in self.statuses if row.newly_unchecked and row.study not in self.lost_studies]


def compare(before: Run, after: Run, limit_percent: float) -> Diff:
    """Compare two runs. A variant is slower if its time rose by more than `limit_percent`, as `rule.py` defines."""
    limit = math.log1p(limit_percent / 100)
    diff = Diff(
        names=[before.name, after.name],
        differences=[condition for condition in side_by_side([before, after]) if condition.differs],
        statuses=list(statuses([before, after])),
        has_only_checks=is_check_only([*before.experiments.values(), *after.experiments.values()]),
        digest_keys_differ=digest_keys_differ([before, after]),
        lost_studies=before.studies.keys() - after.studies.keys(),
    )
    if diff.digest_keys_differ:
        diff.notes.append(_DIGESTS_NOTE)
    diff.broken += _what_is_broken(before, after, diff.statuses)

    earlier_experiments = before.experiments
    reused = after.shared_with(before)
    for key, experiment in after.experiments.items():
        # A measurement agrees with itself, which says nothing of speed. So a reused one is left out.
        if key in earlier_experiments and key not in reused:
            _add_times(diff, earlier_experiments[key], experiment)
    _judge_times(diff, limit)

    studies_with_cases = wording.distinct(row.study for row in diff.statuses if row.case and row.before in JUDGED)
    for study in studies_with_cases:
        if study in after.studies:
            reused_names = [name for reused_study, name in reused if reused_study == study]
            _report_missing_times(diff, before.studies[study], after.studies[study], reused_names)
            _report_wide_intervals(diff, study, limit)
    return diff


def _what_is_broken(before: Run, after: Run, rows: list[Status]) -> Iterator[str]:
    for run in (before, after):
        for study, error in run.failures.items():
            first_line = next(iter(error.splitlines()), "")
            yield f"The {study} study failed in {run.name}: {first_line}"
    for study in before.studies:
        if study not in after.studies and study not in after.failures:
            yield f"{after.name} lacks the {study} study."
    if not any(row.before and row.after for row in rows):
        yield "The two runs have no row in common."


def _add_times(diff: Diff, before: Experiment, after: Experiment) -> None:
    """Add the changes in one experiment's times, with any reason to doubt them."""
    if not (after.cases and before.provenance.timed and after.provenance.timed):
        return
    title = f"{after.study}, {after.name}"
    if before.provenance.cache != after.provenance.cache:
        diff.too_little_evidence.append(
            f"{title}: the cache was {before.provenance.cache} in the first run and {after.provenance.cache} in the "
            "second, so the times were not compared."
        )
        return

    times = changes.between(before, after)
    diff.times += times
    _report_withheld_cases(diff, title, times)
    if not times:
        return
    baseline = times[0].baseline
    if baseline != before.baseline or baseline != after.baseline:
        diff.notes.append(f"{title}: the runs share no working baseline, so “{baseline}” is used as the baseline.")


def _report_withheld_cases(diff: Diff, title: str, times: list[changes.Change]) -> None:
    reason_by_case = {change.case: change.reason_withheld for change in times if not change.is_mean}
    reasons = [reason for reason in reason_by_case.values() if reason]
    if not reasons:
        return
    sentence = f"{title}: {len(reasons)} of {len(reason_by_case)} cases cannot be judged. In the first, {reasons[0]}."
    if 2 * len(reasons) > len(reason_by_case):
        diff.too_little_evidence.append(sentence)
    else:
        diff.notes.append(sentence)


def _judge_times(diff: Diff, limit: float) -> None:
    """Give the changes their verdicts. A study that ran on different hardware gets none."""
    changed_hardware, same_platform = {}, {}
    for study in wording.distinct(change.study for change in diff.times):
        differences = [
            condition for condition in diff.differences if study in condition.studies or not condition.studies
        ]
        changed_hardware[study] = [condition.name for condition in differences if condition.name in _HARDWARE]
        same_platform[study] = not any(condition.kind in _PLATFORM for condition in differences)

    times = [replace(change, is_judged=False) if changed_hardware[change.study] else change for change in diff.times]
    diff.times = rule.judge(times, limit, same_platform)
    hardware = wording.distinct(name for names in changed_hardware.values() for name in names)
    if hardware:
        diff.too_little_evidence.append(
            f"The runs differ in their {' and '.join(hardware)}. The times are shown, but none counts as a regression."
        )


def _report_missing_times(diff: Diff, before: StudyRecord, after: StudyRecord, reused_names: list[str]) -> None:
    """Say why a study's speed was not compared, in whole or in part."""
    study = after.name
    if reused_names:
        diff.notes.append(
            f"{study}: both runs hold the same measurement of {' and '.join(reused_names)}, so that speed was not "
            "compared. To compare it, make a run without --reuse."
        )
        if not diff.times:
            diff.too_little_evidence.append("Every experiment that could be compared was reused.")
    elif is_check_only([*before.experiments, *after.experiments]):
        sentence = f"{study}: nothing was timed in either run, so only the statuses were compared."
        if diff.times:
            diff.notes.append(sentence)
        else:
            diff.too_little_evidence.append(sentence)
    elif is_check_only(before.experiments) or is_check_only(after.experiments):
        checked_run = diff.names[0] if is_check_only(before.experiments) else diff.names[1]
        diff.too_little_evidence.append(
            f"{study}: the run {checked_run} comes from opstudy.check, which times nothing, so only the statuses were "
            "compared."
        )
    elif not any(change.study == study for change in diff.times):
        diff.too_little_evidence.append(f"The {study} study has no case that both runs timed alike.")


def _report_wide_intervals(diff: Diff, study: str, limit: float) -> None:
    margins = [change.margin for change in diff.times if change.study == study and change.is_mean and change.is_judged]
    if not margins:
        return
    margin = statistics.median(margins)
    if margin > _WIDE_MARGIN * limit:
        diff.too_little_evidence.append(
            f"{study}: the median variant’s change is known only to within {math.expm1(margin):.0%}, which is too "
            "coarse for the limit. Use the full preset, a quieter machine or a higher limit."
        )
