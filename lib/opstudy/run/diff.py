"""Two runs: what differs in their conditions, statuses and times, and whether that fails a gate."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opstudy import store
from opstudy.analysis import changes
from opstudy.analysis.experiment import FAULTS, Experiment
from opstudy.analysis.intervals import Estimate
from opstudy.errors import UsageError
from opstudy.results import Results, load_any
from opstudy.run import conditions
from opstudy.show import wording

_USUAL_PERCENT = 10.0


@dataclass(frozen=True)
class Gate:
    wrong: bool
    slower: float | None  # in percent

    @classmethod
    def parse(cls, text: str) -> "Gate":
        wrong, limits = False, []
        for word in (word.strip() for word in text.split(",")):
            if word == "wrong":
                wrong = True
            elif (match := re.fullmatch(r"slower:([0-9]{1,6}(?:\.[0-9]+)?)%", word)) and float(match[1]):
                limits.append(float(match[1]))
            else:
                raise UsageError(f"--fail-on takes wrong, a limit above zero such as slower:10%, or both; not {word!r}")
        if len(limits) > 1:
            raise UsageError("--fail-on takes one limit for slower")
        return cls(wrong, limits[0] if limits else None)


@dataclass(frozen=True)
class StatusChange:
    study: str
    experiment: str
    variant: str
    case: str | None  # one of these two is given
    edge_case: str | None
    label: str
    before: str | None  # None if that run lacks the row
    after: str | None
    message: str
    newly_wrong: bool


@dataclass(frozen=True)
class Ratio:
    """The second run's time over the first's, in one case or over all of a variant's trusted cases."""

    study: str
    experiment: str
    variant: str
    case: str | None
    label: str
    baseline: str
    before: float  # seconds; over several cases, their geometric mean
    after: float
    seconds: Estimate
    relative: Estimate
    verdict: str | None
    note: str


@dataclass
class Diff:
    names: list[str]
    gate: Gate
    differences: list[conditions.Condition] = field(default_factory=list)
    statuses: list[StatusChange] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    untimed: list[str] = field(default_factory=list)
    slower: list[str] = field(default_factory=list)
    noisy: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        return next((outcome for outcome, reasons in self._reasons.items() if reasons), "passed")

    @property
    def reasons(self) -> list[str]:
        return [reason for reasons in self._reasons.values() for reason in reasons]

    @property
    def _reasons(self) -> dict[str, list[str]]:
        wrong, timed = self.gate.wrong, self.gate.slower is not None
        return {
            "broken": self.broken + self.untimed * (not wrong),
            "regression": self.wrong * wrong + self.slower * timed,
            "too noisy": self.noisy * timed,
        }


def compare(first: Path, second: Path, gate: Gate | None) -> Diff:
    """Without a gate, the usual one still gives an outcome to read."""
    folders = [first, second]
    names = conditions.names(folders)
    diff = Diff(names, gate or Gate(True, _USUAL_PERCENT))
    try:
        before, after = map(load_any, folders)
    except UsageError as error:
        if not gate:
            raise
        diff.broken.append(str(error))
        return diff
    failures = [store.failures(folder) for folder in folders]
    for name, failed in zip(names, failures, strict=True):
        diff.broken += [f"The {s} study failed in {name}: {why.partition(chr(10))[0]}" for s, why in failed.items()]
    lacking = [study for study in before.studies if study not in after.studies and study not in failures[1]]
    diff.broken += [f"{names[1]} lacks the {study} study." for study in lacking]
    fill(diff, before, after)
    return diff


def fill(diff: Diff, before: Results, after: Results) -> None:
    diff.differences = [each for each in conditions.side_by_side([before, after]) if each.differs]
    earlier, later = ({(each.study, each.name): each for each in run.experiments} for run in (before, after))
    shared_rows = 0
    for key in later | earlier:
        rows = list(_statuses(*key, earlier.get(key), later.get(key)))
        shared_rows += sum(bool(row.before and row.after) for row in rows)
        diff.statuses += [row for row in rows if row.before != row.after]
    if not shared_rows:
        diff.broken.append("The two runs have no row in common.")
    newly_wrong = [row for row in diff.statuses if row.newly_wrong]
    diff.wrong = _failing(newly_wrong)
    diff.untimed = _failing([row for row in newly_wrong if row.case and row.before == "ok"])
    pairs = [changes.Pair(earlier[key], later[key]) for key in later if key in earlier]
    _compare_times(diff, [pair for pair in pairs if pair.timed])
    for study in dict.fromkeys(study for (study, _), each in earlier.items() if each.rows.status.eq("ok").any()):
        if study in after.studies and not any(pair.timed for pair in pairs if pair.after.study == study):
            diff.noisy.append(f"The {study} study has no case that both runs timed, so its speed was not checked.")


def _statuses(study: str, name: str, before: Experiment | None, after: Experiment | None) -> Iterator[StatusChange]:
    """Every row that either run has."""
    sides: list[dict[tuple[str, str | None, str | None], tuple[str, str]]] = []
    cases: dict[str, str] = {}
    for experiment in (before, after):
        sides.append({})
        if experiment:
            cases |= {changes.case_key(case): case for case in experiment.times}
            for row in experiment.rows.itertuples():
                sides[-1][row.variant, changes.case_key(row.case), None] = row.status, row.message
            for row in experiment.checks.itertuples():
                sides[-1][row.variant, None, row.edge_case] = row.status, row.message
    labels = wording.case_labels(cases.values(), brief=False)
    known_unsound = before.failed_variants if before else set()
    for key in sides[1] | sides[0]:
        variant, case, edge_case = key
        (was, old_message), (now, message) = (side.get(key, (None, "")) for side in sides)
        # One more input that a variant known to be faulty fails is no news.
        newly_wrong = now in FAULTS and (was not in FAULTS if was else variant not in known_unsound)
        newly_wrong |= now == "wrong" and was in ("error", "crashed", "timeout")
        case = case and cases[case]
        label, message = labels[case] if case else str(edge_case), old_message if now in ("ok", None) else message
        message = message if {was, now} - {"ok", None} else ""
        yield StatusChange(study, name, variant, case, edge_case, label, was, now, message, newly_wrong)


def _failing(rows: list[StatusChange]) -> list[str]:
    places: dict[tuple[str, str, str, str | None], list[str]] = {}
    for row in rows:
        places.setdefault((row.study, row.experiment, row.variant, row.after), []).append(row.label)
    return [
        f"{study}, {experiment}: {wording.quoted(variant)} now has the status {status}, at {wording.listed(labels)}."
        for (study, experiment, variant, status), labels in places.items()
    ]


def _compare_times(diff: Diff, pairs: list[changes.Pair]) -> None:
    percent = diff.gate.slower or _USUAL_PERCENT
    limit = math.log1p(percent / 100)
    evidence = [each for pair in pairs for each in changes.gather(pair)]
    means = sum(each.case is None for each in evidence)
    platform = [each for each in diff.differences if each.kind in conditions.PLATFORM]
    judged = {}
    for each in evidence:
        same_platform = all(c.where and each.pair.after.study not in c.where for c in platform)
        comparisons = means if each.case is None else len(evidence) - means
        judged[each.pair, each.variant, each.case] = (each, *changes.judge(each, limit, comparisons, same_platform))

    for pair in pairs:
        place = f"{pair.after.study}, {pair.after.name}"
        labels = wording.case_labels(pair.after.times, brief=False)
        together: dict[str, list[changes.Evidence]] = {"unclear": [], "drift": []}
        for variant, cases in pair.timed.items():
            said = None
            for case in [None, *cases]:
                found, verdict, rival = judged.get((pair, variant, case), (None, "", ""))
                if said == "slower" != verdict:  # one case's doubt does not qualify its variant's verdict
                    verdict = ""
                label = labels[case] if case else f"mean of {wording.counted(len(pair.trusted(variant)), 'case')}"
                note = pair.doubt(case) if case else ""
                if found and verdict and (rival or case):
                    note = _explain(found, verdict, rival)
                    if said not in (verdict, "slower"):  # a variant's mean speaks for its rows
                        sentence = f"{place}: {wording.quoted(variant)}{f' at {label}' if case else ''} {note}"
                        {"slower": diff.slower, "unclear": diff.noisy, "drift": diff.notes}[verdict].append(sentence)
                elif found and verdict:
                    together[verdict].append(found)
                said = said if case else verdict
                if case or found:
                    diff.ratios.append(_ratio(pair, variant, case, label, verdict or None, note))
        if slowed := together["unclear"]:
            diff.noisy.append(
                f"{place}: {_in_seconds(slowed)} No steady rival tells a slower program from a slower machine: "
                "repeat both runs, or alternate the two in one run."
            )
        if slowed := together["drift"]:
            diff.notes.append(f"{place}: {_in_seconds(slowed)} Drift can do that, so it is not counted.")
        _mention_gaps(diff, pair, place)
    for study in dict.fromkeys(pair.after.study for pair in pairs):
        if margin := changes.could_hide([each for each in evidence if each.pair.after.study == study], limit):
            diff.noisy.append(
                f"{study}: the median variant’s change is known only to within {math.expm1(margin):.0%}, too coarse "
                f"for a limit of {percent:g}%. Use the full preset, a quieter machine or a higher limit."
            )


def _mention_gaps(diff: Diff, pair: changes.Pair, place: str) -> None:
    cases = {case for timed in pair.timed.values() for case in timed}
    if doubts := [doubt for case in pair.earlier if case in cases and (doubt := pair.doubt(case))]:
        sentence = (
            f"{place}: {len(doubts)} of {wording.counted(len(cases), 'case')} left out. In the first, {doubts[0]}."
        )
        (diff.noisy if 2 * len(doubts) > len(cases) else diff.notes).append(sentence)
    if not pair.before.variants[0] == pair.after.variants[0] == pair.baseline:
        diff.notes.append(f"{place}: the runs share no working baseline, so {wording.quoted(pair.baseline)} stands in.")


def _ratio(pair: changes.Pair, variant: str, case: str | None, label: str, verdict: str | None, note: str) -> Ratio:
    cases = [case] if case else pair.trusted(variant)
    seconds = pair.change(variant, cases)
    after = Estimate.from_logs([math.log(pair.after.times[each].seconds(variant).value) for each in cases]).value
    relative = Estimate() if variant == pair.baseline else pair.change(variant, cases, pair.baseline).estimate
    return Ratio(
        *(pair.after.study, pair.after.name, variant, case, label, pair.baseline),
        *(after / seconds.estimate.value, after, seconds.estimate, relative, verdict, note),
    )


def _explain(evidence: changes.Evidence, verdict: str, rival: str) -> str:
    seconds = wording.ratio(evidence.seconds.estimate)
    if not rival:
        return f"takes {seconds} as long in seconds, with no steady rival to tell that from drift."
    relative = f"{wording.ratio(evidence.against[rival].estimate)} as long relative to {wording.quoted(rival)}"
    doubt = " Noise, drift or a faster rival could explain that." if verdict != "slower" else ""
    return f"takes {relative}, and {seconds} in seconds.{doubt}"


def _in_seconds(slowed: list[changes.Evidence]) -> str:
    names = wording.listed([wording.quoted(each.variant) for each in slowed])
    ratios = dict.fromkeys(f"{wording.number(pick(e.seconds.estimate.value for e in slowed))}×" for pick in (min, max))
    return f"{names} took {' to '.join(ratios)} as long in seconds."
