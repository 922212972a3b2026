"""Real data, read from the packages that ship it."""

import importlib.util
from pathlib import Path

import numpy as np
import pandas as pd

from opstudy.errors import UsageError

_RAND_LABEL = "binexp"
# The other outcomes, which would give the label away, and the person's id.
_RAND_DROPPED = "outpdol drugdol suppdol mentdol inpdol meddol lnmeddol totadm inpmis mentvis mdvis notmdvis zper"


def rand_health() -> tuple[pd.DataFrame, pd.Series]:
    """The RAND Health Insurance Experiment (public domain, from statsmodels): features, and who spent anything.

    >>> features, spent = rand_health()
    >>> features.shape, int(spent.sum())
    ((20190, 31), 15737)
    """
    table = pd.read_csv(_packaged("statsmodels", "datasets/randhie/src/randhie.csv"))
    return table.drop(columns=[_RAND_LABEL, *_RAND_DROPPED.split()]), table[_RAND_LABEL]


def sp500() -> pd.Series:
    """The S&P 500's adjusted close, 1999 to 2018 (from arch).

    >>> sp500().idxmin()
    Timestamp('2009-03-09 00:00:00')
    """
    return _prices("sp500", "Adj Close")


def oil() -> pd.Series:
    """The price of West Texas Intermediate crude, with its gaps (FRED, from arch).

    >>> int(oil().isna().sum())
    290
    """
    return _prices("wti", "DCOILWTICO")


def standardised(features: pd.DataFrame) -> np.ndarray:
    """Columns with mean 0 and deviation 1, gaps at the mean, in the order that pandas hands over.

    >>> standardised(pd.DataFrame({"age": [20, None, 30, 40]})).ravel().tolist()
    [-1.0, 0.0, 0.0, 1.0]
    """
    return ((features - features.mean()) / features.std().replace(0, 1)).fillna(0).to_numpy(np.float64)


def _prices(name: str, column: str) -> pd.Series:
    path = _packaged("arch", f"data/{name}/{name}.csv.gz")
    return pd.read_csv(path, index_col=0, parse_dates=True, na_values=".")[column]


def _packaged(package: str, path: str) -> Path:
    """Found without importing the package, which takes seconds."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        raise UsageError(f"this data comes with {package}: pip install {package}")
    return Path(spec.origin).parent / path
