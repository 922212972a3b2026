"""Show how far a comparison has come."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

# Set by `opstudy report`, which draws the bar in its terminal so that none lands in the notebook.
PROGRESS_FILE = "OPSTUDY_PROGRESS_FILE"


def bar(label: str, *, show: bool = True) -> tqdm:
    layout = "{desc} {percentage:3.0f}%|{bar:24}| {elapsed}"
    return tqdm(total=1.0, desc=label, bar_format=layout, leave=False, disable=not show, miniters=0)


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done."""
    path = os.environ.get(PROGRESS_FILE)
    with bar(label, show=not path and (sys.stderr.isatty() or "ipykernel" in sys.modules)) as shown:

        def update(fraction: float) -> None:
            shown.update(min(fraction, 1.0) - shown.n)
            if path:
                with contextlib.suppress(OSError):
                    Path(path).write_text(f"{fraction:.3f} {label}")

        update(0.0)
        yield update
