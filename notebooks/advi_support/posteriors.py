"""Check that every order of the table gives the same posterior."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from advi_support.steps import Function, compile_options

_NEGLIGIBLE_GAP = 1e-3  # as a share of a posterior's standard deviation


def fit(model: Function, conversions: Iterable[Function], mode: str, setup: Function) -> list:
    """Fit the model in each order, and return each fit's means and deviations of the weights.

    It runs where PyMC is installed. The list is empty if this back end cannot run there.
    """
    table, labels, iterations, seed = setup()
    try:
        options = compile_options(mode)
    except NotImplementedError:
        return []
    fits = []
    for convert in conversions:
        advi, optimiser = model(convert(table), labels, seed)
        fitted = advi.fit(iterations, obj_optimizer=optimiser, compile_kwargs=options, progressbar=False)
        weights_slice = fitted.groups[0].ordering["weights"][1]
        mean, rho = fitted.params
        deviation = np.logaddexp(0, rho.get_value())  # PyMC stores a deviation as the inverse of its softplus
        fits.append([mean.get_value()[weights_slice].tolist(), deviation[weights_slice].tolist()])
    return fits


def agreement(fits: list, true_weights: np.ndarray) -> dict[str, Any]:
    """Return a table's row that says how far the results of `fit` agree with each other, and with the truth."""
    if not fits:
        return {"posteriors": "not measured: there is no C++ compiler"}
    posteriors = np.array(fits)
    means, deviations = posteriors[-1]
    gap = np.max(np.abs(posteriors - posteriors[-1]) / deviations)
    return {
        "posteriors": _describe_gap(gap),
        "largest gap, in deviations": gap,
        "correlation with the true weights": np.corrcoef(means, true_weights)[0, 1],
    }


def _describe_gap(gap: float) -> str:
    if gap == 0:
        return "the same, bit for bit"
    if gap < _NEGLIGIBLE_GAP:
        return "the same"
    return "different"
