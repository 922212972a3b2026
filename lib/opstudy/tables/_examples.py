"""Real data for the studies. data/NOTICE.md gives its sources and their terms."""

from pathlib import Path

import numpy as np
import pandas as pd

_DATA = Path(__file__).parent / "data"


def rand_health() -> tuple[pd.DataFrame, pd.Series]:
    """The RAND Health Insurance Experiment (public domain, from statsmodels): features, and who spent anything.

    >>> features, spent = rand_health()
    >>> features.shape, int(spent.sum())
    ((20190, 31), 15737)
    """
    table = pd.read_csv(_DATA / "rand_health.csv.xz")
    return table.drop(columns="binexp"), table["binexp"]


def sp500() -> pd.Series:
    """The S&P 500's adjusted close, 1999 to 2018 (from arch).

    >>> sp500().idxmin()
    Timestamp('2009-03-09 00:00:00')
    """
    return pd.read_csv(_DATA / "sp500.csv.xz", index_col=0, parse_dates=True)["Adj Close"]


def oil() -> pd.Series:
    """The price of West Texas Intermediate crude, with its gaps (FRED, from arch).

    >>> int(oil().isna().sum())
    290
    """
    return pd.read_csv(_DATA / "oil.csv.xz", index_col=0, parse_dates=True)["DCOILWTICO"]


def standardised(features: pd.DataFrame) -> np.ndarray:
    """Columns with mean 0 and deviation 1, gaps at the mean, in the order that pandas hands over.

    >>> standardised(pd.DataFrame({"age": [20, None, 30, 40]})).ravel().tolist()
    [-1.0, 0.0, 0.0, 1.0]
    """
    return ((features - features.mean()) / features.std().replace(0, 1)).fillna(0).to_numpy(np.float64)
