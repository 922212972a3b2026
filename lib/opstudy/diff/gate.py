"""The gate of `opstudy diff --fail-on`: whether a diff passes, and why not."""

import re
from dataclasses import dataclass
from typing import Literal

from opstudy.diff.changes import Change
from opstudy.diff.comparing import Diff
from opstudy.diff.statuses import Status
from opstudy.errors import UsageError
from opstudy.spec import JUDGED

DEFAULT_PERCENT = 10.0

Outcome = Literal["broken", "regression", "too noisy", "passed"]


@dataclass(frozen=True)
class Ruling:
    """The worst outcome that applies to a diff, and all that kept it from passing besides `Diff.broken`."""

    outcome: Outcome
    sentences: list[str]
    statuses: list[Status]
    changes: list[Change]


@dataclass(frozen=True)
class Gate:
    """What `--fail-on` asks for."""

    wrong: bool = True
    slower: float | None = DEFAULT_PERCENT

    @classmethod
    def parse(cls, text: str) -> "Gate":
        """Read a rule such as "wrong,slower:10%"."""
        words = [word.strip() for word in text.split(",")]
        limits = [_percent(word) for word in words if word != "wrong"]
        if len(limits) > 1:
            raise UsageError("--fail-on takes one limit for slower")
        return cls(wrong="wrong" in words, slower=limits[0] if limits else None)

    @classmethod
    def default_for(cls, diff: Diff) -> "Gate":
        """Return the gate whose outcome is shown when the user asks for none."""
        if diff.has_only_checks:
            return cls(slower=None)
        if diff.statuses and not any("ok" in row.by_run for row in diff.statuses):  # as with check=False
            return cls(wrong=False)
        return cls()

    def __str__(self) -> str:
        words = []
        if self.wrong:
            words.append("wrong")
        if self.slower:
            words.append(f"slower:{self.slower:g}%")
        return ",".join(words)

    def apply(self, diff: Diff) -> Ruling:
        failures = [row for row in diff.statuses if row.newly_wrong]
        if not self.wrong:
            # A gate on speed alone still cannot pass a row that it can no longer time.
            failures = [row for row in failures if row.case and row.before in JUDGED]

        unchecked = diff.newly_unchecked if self.wrong else []
        nothing_is_right = []
        if self.wrong and not (diff.broken or failures or unchecked or any(row.after == "ok" for row in diff.statuses)):
            nothing_is_right = [f"No row of {diff.names[1]} has the status ok, so nothing was shown to be right."]

        slower, unclear, too_little_evidence = [], [], []
        if self.slower:
            reported = [change for change in diff.times if change.is_worth_reporting]
            slower = [change for change in reported if change.verdict == "slower"]
            unclear = [change for change in reported if change.verdict == "unclear"]
            too_little_evidence = diff.too_little_evidence

        outcome: Outcome
        if diff.broken or (failures and not self.wrong):
            outcome = "broken"
        elif failures or slower:
            outcome = "regression"
        elif unchecked or nothing_is_right:
            outcome = "broken"
        elif unclear or too_little_evidence:
            outcome = "too noisy"
        else:
            outcome = "passed"
        return Ruling(outcome, nothing_is_right + too_little_evidence, failures + unchecked, slower + unclear)


def _percent(word: str) -> float:
    """Return the limit in a word such as "slower:10%"."""
    match = re.fullmatch(r"slower:([0-9]{1,6}(?:\.[0-9]+)?)%", word)
    if not match or float(match[1]) == 0:
        raise UsageError(f"--fail-on takes wrong, a limit above zero such as slower:10%, or both; not {word!r}")
    return float(match[1])
