"""`opstudy diff`: read two runs, apply the gate, and write the page."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from opstudy.analysis.diff import Diff, Finding, compare
from opstudy.analysis.runs import Run
from opstudy.errors import UsageError
from opstudy.run import machines
from opstudy.show.diff import DiffView
from opstudy.system import files

_DEFAULT_PERCENT = 10.0


@dataclass(frozen=True)
class Gate:
    """What `--fail-on` asks for."""

    wrong: bool = True
    slower: float | None = _DEFAULT_PERCENT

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

    def apply(self, diff: Diff) -> DiffView:
        outcomes = {"broken": "broken"} | ({"wrong": "regression"} if self.wrong else {"no longer timed": "broken"})
        rules = ["wrong"] if self.wrong else []
        if self.slower:
            outcomes |= {"slower": "regression", "unclear": "too noisy"}
            rules.append(f"slower:{self.slower:g}%")
        # The effects are listed worst first, so the first reason gives the outcome.
        reasons = [finding for effect in outcomes for finding in diff.findings if finding.effect == effect]
        return DiffView(diff, outcomes[reasons[0].effect] if reasons else "passed", reasons, ",".join(rules))


def report(before: Path, after: Path, fail_on: Gate | None) -> tuple[DiffView, Path]:
    """The diff, and the page that was written. Without `fail_on`, the default gate still gives an outcome to read."""
    folders, gate = [before, after], fail_on or Gate()
    limit_percent = gate.slower or _DEFAULT_PERCENT  # times are judged even if they cannot fail the gate
    try:
        first, second = machines.load(folders)
    except UsageError as error:
        if not fail_on:
            raise
        first, second = (Run(name, {}, {}) for name in machines.names(folders))
        diff = replace(compare(first, second, limit_percent), findings=[Finding("broken", "unreadable", error=error)])
    else:
        diff = compare(first, second, limit_percent)
    view, path = gate.apply(diff), machines.page_path("diff", folders)
    files.write_text(path, view.as_page())
    return view, path
