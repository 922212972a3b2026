"""Show how far a comparison has come, and how long it should take."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

# Set by `opstudy report`, which draws the bar in its terminal so that none lands in the notebook.
PROGRESS_FILE = "OPSTUDY_PROGRESS_FILE"
_LONG_SECONDS = 20


def say(text: str) -> None:
    """Standard output is kept for a command's answer."""
    print(text, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """As roughly as a forecast deserves."""
    return f"{max(5, 5 * round(seconds / 5))} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def bar(label: str, *, show: bool = True) -> tqdm:
    layout = "{desc} {percentage:3.0f}%|{bar:24}| {elapsed}"
    return tqdm(total=1.0, desc=label, bar_format=layout, leave=False, disable=not show, miniters=0)


@contextlib.contextmanager
def progress(label: str, least_seconds: float = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done."""
    path, start = os.environ.get(PROGRESS_FILE), time.monotonic()
    if least_seconds >= _LONG_SECONDS and not path:
        say(f"{label} should take at least {duration(least_seconds)}.")
    with bar(label, show=not path and (sys.stderr.isatty() or "ipykernel" in sys.modules)) as shown:

        def update(fraction: float) -> None:
            text = f"{label}, at least {duration(least_seconds)}" if least_seconds else label
            if fraction >= 0.25:  # before that, first calls and compilation would mislead
                text = f"{label}, about {duration((time.monotonic() - start) * (1 / fraction - 1))} left"
            shown.set_description_str(text, refresh=False)
            shown.update(min(fraction, 1.0) - shown.n)
            if path:
                with contextlib.suppress(OSError):
                    Path(path).write_text(f"{fraction:.3f} {text}")

        update(0.0)
        yield update
