"""Flag the variants whose calls would be timed without all of their work. `shortcuts.py` has the search."""

import functools
from dataclasses import replace

from opstudy.calling.case import BuiltCase
from opstudy.checking import shortcuts
from opstudy.checking.checker import Checker
from opstudy.records import Check, Outcome


def check(checker: Checker, checks: dict[str, Check]) -> dict[str, Check]:
    amended = {}
    for name, first in checks.items():
        shortcut = _search(checker.case, name) if first.outcome.may_be_timed else ""
        if not shortcut:
            continue
        if first.outcome.status == "wrong":  # that is the worse fault, and it is now not timed either
            amended[name] = replace(first, outcome=replace(first.outcome, only_values_differ=False))
        else:
            amended[name] = replace(first, outcome=Outcome("flagged", shortcut, first.outcome.checked_against))
    return amended


def _search(case: BuiltCase, name: str) -> str:
    announce = functools.partial(case.announce, "call", name)
    search = shortcuts.Search(case.calls[name], case.device, announce, case.job.memory_budget)
    try:
        with case.compilations.paused():
            shortcut = search.run(case.first_calls[name].seconds)
    except BaseException as error:  # if it raises on its usual inputs too, the check of a later call will say so
        announce()
        case.exit_if_device_is_lost(error)
        shortcut = ""
    case.calls[name].undo()
    case.record_changed_settings(name)
    return shortcut
