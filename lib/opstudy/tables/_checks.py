"""An operation whose failures quote none of the values that it was given."""

from dataclasses import replace
from typing import Any

from opstudy.measure.checks import Expected
from opstudy.spec import EdgeCase, Function, Op


def without_values(rule: str | Function) -> Function:
    def check(actual: Any, expected: Any) -> None:
        if Expected(expected, rule).mismatch(actual):
            raise AssertionError("its result differs; the values are private")

    return check


def for_private_data(op: Op, name: str) -> Op:
    """Under a name of its own, it gets its own row in the summary. Its edge cases still show their values."""
    edge_cases = {
        label: case if isinstance(case, EdgeCase) else EdgeCase(case, check=op.check)
        for label, case in op.edge_cases.items()
    }
    return replace(op, name=name, check=without_values(op.check), edge_cases=edge_cases)
