"""Whether every order of the table gives the same posterior."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from advi_support.steps import Function, compile_options

_SAME = 1e-3  # of a posterior's standard deviation


def fit(model: Function, conversions: Iterable[Function], mode: str, setup: Function) -> list:
    """Where PyMC is installed: the weights' means and deviations after a whole fit in each order."""
    table, labels, iterations, seed = setup()
    try:
        options = compile_options(mode)
    except NotImplementedError:
        return []
    fits = []
    for convert in conversions:
        advi, optimiser = model(convert(table), labels, seed)
        fitted = advi.fit(iterations, obj_optimizer=optimiser, compile_kwargs=options, progressbar=False)
        weights, (mean, rho) = fitted.groups[0].ordering["weights"][1], fitted.params
        fits.append([mean.get_value()[weights].tolist(), np.logaddexp(0, rho.get_value())[weights].tolist()])
    return fits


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
