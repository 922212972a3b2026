"""A user's file as a DataFrame or as arrays for a study, and the real example data."""

from opstudy.tables._examples import oil, rand_health, sp500, standardised
from opstudy.tables._features import features
from opstudy.tables._options import Options
from opstudy.tables._prices import prices
from opstudy.tables._read import read_table

__all__ = ["Options", "features", "oil", "prices", "rand_health", "read_table", "sp500", "standardised"]
