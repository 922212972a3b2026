"""Whether every order of the table gives the same posterior."""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from advi_support.steps import Function
from opstudy.environments import Environment

_FIT = "import sys; from advi_support import steps; steps.print_posteriors(sys.argv[1])"
_SAME = 1e-3  # of a posterior's standard deviation


def compare(
    environment: Environment,
    model: Function,
    conversions: Iterable[Function],
    back_ends: Mapping[str, str],
    setup: Function,
    true_weights: np.ndarray,
) -> pd.DataFrame:
    """A row for each back end, from a whole fit in each order. `setup` returns the arguments of a timed call."""

    def row(back_end: str) -> dict[str, Any]:
        if environment.missing:
            return {"back end": back_end, "posteriors": f"not measured: {environment.missing}"}
        packed = cloudpickle.dumps((model, list(conversions), back_ends[back_end], setup))
        fits = json.loads(environment.run(_FIT, packed.hex()).splitlines()[-1])
        return {"back end": back_end, **agreement(fits, true_weights)}

    with ThreadPoolExecutor() as pool:  # nothing is timed here
        return pd.DataFrame(pool.map(row, back_ends))


def agreement(fits: list, true_weights: np.ndarray) -> dict[str, Any]:
    """Each fit is the weights' means and their deviations."""
    if not fits:
        return {"posteriors": "not measured: there is no C++ compiler"}
    posteriors = np.array(fits)
    means, deviations = posteriors[-1]
    gap = np.max(np.abs(posteriors - posteriors[-1]) / deviations)
    return {
        "posteriors": "the same, bit for bit" if gap == 0 else "the same" if gap < _SAME else "different",
        "largest gap, in deviations": gap,
        "correlation with the true weights": np.corrcoef(means, true_weights)[0, 1],
    }
