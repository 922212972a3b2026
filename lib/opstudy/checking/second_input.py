"""Check each variant on other values of the same shapes, which no constant and no cache by shape can follow."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opstudy.calling import arrays, calls, trees
from opstudy.calling.effects import Result
from opstudy.checking.judge import Judge
from opstudy.checking.perturbing import made_up
from opstudy.checking.tolerances import Leeway
from opstudy.job import Row
from opstudy.spec import NOT_CHECKED

if TYPE_CHECKING:
    from opstudy.checking.case import Trial

_STALE = "its output does not follow its input: other values gave the same result"


def check(trial: "Trial", rows: dict[str, Row]) -> None:
    """Amend the rows that have passed on the first input."""
    names, was_unmoved = [name for name, row in rows.items() if row["status"] == "ok"], False
    for number, (other, is_real) in enumerate(_inputs(trial) if names else [], 1):
        varied = [i for i, mark in enumerate(_marks(other)) if mark != trial.argument_marks[i]]
        if not varied or not (judge := trial.judge_on(other, number)):
            continue
        if not _has_moved(trial, judge):
            was_unmoved = True
            continue
        inputs = trial.inputs_from(other)
        for name in names:
            rows[name] |= _verdict(trial, name, rows[name], judge, inputs, varied, is_real)
        return
    first = calls.argument_sets(trial.host_arguments)[0]
    is_kept = was_unmoved and any(_holds(trial, trial.judge.source, argument) for argument in first)
    for name in names:
        if was_unmoved and not is_kept:
            rows[name] |= _not_checked("the answer does not depend on the input")
        elif any(map(arrays.is_array, trees.leaves(first))):
            rows[name]["message"] += "; its input could not be varied"


def _inputs(trial: "Trial") -> Iterator[tuple[tuple, bool]]:
    """What setup gave under another seed, and then made-up values, which may break what a variant relies on."""
    first, other = calls.argument_sets(trial.host_arguments)[0], trial.take_other_arguments()
    if other is not None and _shapes(calls.argument_sets(other)[0]) == _shapes(first):
        yield other, True
    del other
    for seed in (1, 2):
        yield trial.with_first(made_up(first, 0.5, seed, rotate=seed == 2)), False


def _shapes(arguments: tuple) -> dict[trees.Path, Any]:
    return {path: getattr(leaf, "shape", None) for path, leaf in trees.flatten(arguments).items()}


def _marks(arguments: tuple) -> list[int]:
    return [trees.fingerprint(argument) for argument in calls.argument_sets(arguments)[0]]


def _has_moved(trial: "Trial", judge: Judge) -> bool:
    assert trial.judge.answer and judge.answer
    second = replace(judge.answer, check="scaled")
    found = second.findings(trial.judge.answer.result, Leeway(tolerance=sys.float_info.min))  # in any precision
    return bool(found.problem or found.unchecked)


def _verdict(trial: "Trial", name: str, first: Row, judge: Judge, inputs: Any, varied: list[int], is_real: bool) -> Row:
    result, row = _try(trial, name, judge, inputs)
    if row["status"] != "wrong":
        return {}
    if not (trial.has_prepared_function(name) or trial.has_prepared_function(judge.source)):
        return _wrong(row, result, first, is_real)
    # A prepare step may fairly pack a weight once, so see which arguments are followed, one at a time.
    own, other, kept = calls.argument_sets(trial.host_arguments)[0], calls.argument_sets(inputs.host)[0], []
    for position in varied:
        alone = trial.with_first((*own[:position], other[position], *own[position + 1 :]))
        single = trial.judge_on(alone, 0)
        outcome, verdict = _try(trial, name, single, trial.inputs_from(alone)) if single else (None, {})
        if not (single and outcome and _has_moved(trial, single)) or outcome.signature == first["fingerprint"]:
            kept.append(position)
        elif verdict["status"] == "wrong":
            return _wrong(verdict, outcome, first, is_real)
    listed = " and ".join(f"`{calls.argument_name(trial.calls[name].own, position)}`" for position in kept)
    if not kept or varied[0] not in kept or any(_holds(trial, each, own[varied[0]]) for each in (name, judge.source)):
        return {"message": first["message"] + f"; {listed} was not varied, since prepare kept it" * bool(kept)}
    return (
        _wrong(row, result, first, is_real) if kept == varied else _not_checked(f"its output does not follow {listed}")
    )


def _try(trial: "Trial", name: str, judge: Judge, inputs: Any) -> tuple[Result | None, Row]:
    """Only a wrong answer counts. A variant need not take every input, as when it was built for the first one."""
    try:
        result = trial.observe(name, inputs, judge.seed)
        row = judge.verdict(name, result, trial.caller(inputs))
        return result, row | ({"max_error": judge.largest_error(result)} if row["status"] == "wrong" else {})
    except Exception as error:
        trial.require_device(error)
        return None, {"status": "error"}


def _wrong(row: Row, result: Result | None, first: Row, is_real: bool) -> Row:
    if result and first["fingerprint"] and result.signature == first["fingerprint"]:
        return row | {"message": _STALE, "is_off": False}
    return row | {"message": f"on a second input: {row['message']}"} if is_real else {}


def _not_checked(reason: str) -> Row:
    return {"status": NOT_CHECKED, "message": f"not checked: {reason}", "checked_against": ""}


def _holds(trial: "Trial", name: str, argument: Any) -> bool:
    """Whether what prepare returned holds a form of this argument, and not just the answer."""
    if not trial.has_prepared_function(name) or not trial.judge.answer:
        return False
    answers = set(map(trees.mark, trees.leaves(trial.judge.answer.rounded)))
    held = [leaf for leaf in trees.held_by(trial.calls[name].own).values() if arrays.is_native(leaf)]
    sizes = {_size(leaf) for leaf in trees.leaves(argument) if arrays.is_native(leaf)}
    return any(_size(leaf) in sizes and trees.mark(leaf) not in answers for leaf in held)


def _size(leaf: Any) -> int:
    return leaf.numel() if arrays.is_tensor(leaf) else leaf.size
