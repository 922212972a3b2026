"""The matrix and the list of failures, as HTML for a notebook or a report."""

import base64
import re
from typing import Any

import jinja2
import pandas as pd
from IPython.display import HTML

from conformance_support import repro
from conformance_support.calls import OPERATIONS
from conformance_support.cases import DTYPES
from conformance_support.outcomes import STATUSES

_ORDER = {"operation": OPERATIONS, "dtype": DTYPES, "status": STATUSES}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def matrix(outcomes: pd.DataFrame) -> HTML:
    """Return a table for each variant, which counts the checks of each operation and dtype by their status."""
    return _render("matrix.html", outcomes=_ordered(outcomes))


def failures(outcomes: pd.DataFrame, setting: repro.Setting) -> HTML:
    """Return the list of failures, with their repro scripts.

    It has one entry for each operation and status, so that the page stays small however many cases fail.
    """
    not_right = _ordered(outcomes).query("status != 'right'")
    groups = not_right.groupby(["variant", "status", "operation"], observed=True)
    return _render("failures.html", groups=list(groups), script=lambda rows: repro.script_for(rows, setting))


def _ordered(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Make columns categorical, so that groups come in the study's order and not the alphabet's."""
    order = _ORDER | {"variant": outcomes.variant.unique()}
    return outcomes.astype({column: pd.CategoricalDtype(values, ordered=True) for column, values in order.items()})


def _render(template: str, **values: Any) -> HTML:
    return HTML(_TEMPLATES.get_template(template).render(slug=_slug, download=_data_url, **values))


def _slug(*words: str) -> str:
    return re.sub(r"\W+", "_", " ".join(words))


def _data_url(script: str) -> str:
    return "data:text/x-python;base64," + base64.b64encode(script.encode()).decode()
