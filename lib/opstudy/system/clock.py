"""The clock that times calls. It is taken before any of the user's code runs, which may replace `time`'s."""

import time

_taken = [time.perf_counter]  # in a list, since freezegun replaces the names that modules have for it


def take() -> None:
    _taken[0] = time.perf_counter


def now() -> float:
    return _taken[0]()
