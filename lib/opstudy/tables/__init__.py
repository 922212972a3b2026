"""Read a user's file as a DataFrame or as arrays for a study, and load the real example data.

`_read` tells the format. Parquet and npy state their own types, and `_typed` reads them. Text (`_text`) and xlsx
(`_excel`) become rows of cells, which then take the same steps: `_layout` finds the header and the data, `_grid` turns
rows into columns, `_columns` converts those, and `_totals` refuses rows of totals. `_dates` converts dates on request.
"""

from opstudy.tables._examples import oil, rand_health, sp500, standardised
from opstudy.tables._features import features
from opstudy.tables._options import Options
from opstudy.tables._prices import prices
from opstudy.tables._read import read_table

__all__ = ["Options", "features", "oil", "prices", "rand_health", "read_table", "sp500", "standardised"]
