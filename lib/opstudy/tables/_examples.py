"""Real data for the studies. data/NOTICE.md gives its sources and their terms."""

from pathlib import Path

import numpy as np
import pandas as pd

_DATA = Path(__file__).parent / "data"


def rand_health() -> tuple[pd.DataFrame, pd.Series]:
    """Return the features of the RAND Health Insurance Experiment, and who spent anything (public domain).

    The copy comes from statsmodels.

    >>> features, spent = rand_health()
    >>> features.shape, int(spent.sum())
    ((20190, 31), 15737)
    """
    table = pd.read_csv(_DATA / "rand_health.csv.xz")
    return table.drop(columns="binexp"), table["binexp"]


def sp500() -> pd.Series:
    """Return the S&P 500's adjusted close from 1999 to 2018 (from arch).

    >>> sp500().idxmin()
    Timestamp('2009-03-09 00:00:00')
    """
    return pd.read_csv(_DATA / "sp500.csv.xz", index_col=0, parse_dates=True)["Adj Close"]


def oil() -> pd.Series:
    """Return the price of West Texas Intermediate crude, with its gaps (FRED, from arch).

    >>> int(oil().isna().sum())
    290
    """
    return pd.read_csv(_DATA / "oil.csv.xz", index_col=0, parse_dates=True)["DCOILWTICO"]


def standardised(features: pd.DataFrame) -> np.ndarray:
    """Return the columns with mean 0 and standard deviation 1, and with each gap filled with the mean.

    The array has the memory order that pandas gives it.

    >>> standardised(pd.DataFrame({"age": [20, None, 30, 40]})).ravel().tolist()
    [-1.0, 0.0, 0.0, 1.0]
    """
    deviations = features.std().replace(0, 1)
    scores = (features - features.mean()) / deviations
    return scores.fillna(0).to_numpy(np.float64)
