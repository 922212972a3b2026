"""Show how far a comparison has come, and how long it should take.

A terminal and a notebook get a bar, which goes away at the end. A log gets one plain line for each long step.
"""

import contextlib
import html
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from pathlib import Path

from tqdm import tqdm

from opstudy.system import cells
from opstudy.system.privacy import visible

# Set by `opstudy report`, which shows the progress itself so that none lands in the notebook.
PROGRESS_FILE = "OPSTUDY_PROGRESS_FILE"
_SAID = ".said"
_LONG_SECONDS = 20


@dataclass(frozen=True)
class _Status:
    label: str
    least_seconds: float = 0
    fraction: float = 0
    elapsed_seconds: float = 0

    def __str__(self) -> str:
        if self.fraction >= 0.25:  # before that, first calls and compilation would mislead
            return f"{self.label}, about {duration(self.elapsed_seconds * (1 / self.fraction - 1))} left"
        return f"{self.label}, at least {duration(self.least_seconds)}" if self.least_seconds >= 5 else self.label


_Show = Callable[[_Status], None]


def say(text: str) -> None:
    """Standard output is kept for a command's answer."""
    print(visible(text), file=sys.stderr, flush=True)


def say_privately(text: str) -> None:
    """Tell the user, and no page. `opstudy report` drops a notebook's standard error, so it passes this on itself."""
    if path := os.environ.get(PROGRESS_FILE):
        with Path(path).with_suffix(_SAID).open("a", encoding="utf-8") as file:
            print(visible(text), file=file)
    else:
        say(text)


def duration(seconds: float) -> str:
    """As roughly as a forecast deserves."""
    return f"{max(5, 5 * round(seconds / 5))} s" if seconds < 90 else f"{seconds / 60:.0f} min"


@contextlib.contextmanager
def progress(label: str, least_seconds: float = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the fraction done."""
    start = time.monotonic()
    with _display() as show:
        show(_Status(label, least_seconds))
        yield lambda fraction: show(_Status(label, least_seconds, min(fraction, 1.0), time.monotonic() - start))


@contextlib.contextmanager
def following(name: str, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the latest progress of a process whose `PROGRESS_FILE` is `path`."""
    with _display() as show:

        def refresh() -> None:
            with contextlib.suppress(OSError, ValueError):  # it is not there yet, or is being written
                label, *figures = json.loads(path.read_text())
                show(_Status(f"{name}: {label}", *figures))

        show(_Status(name))
        yield refresh
    if path.with_suffix(_SAID).exists():
        say(path.with_suffix(_SAID).read_text("utf-8").rstrip())


def _display() -> AbstractContextManager[_Show]:
    if path := os.environ.get(PROGRESS_FILE):
        return _in_file(Path(path))
    if hasattr(cells.shell(), "kernel"):
        return _in_notebook()
    return _in_terminal() if sys.stderr.isatty() else _in_log()


@contextlib.contextmanager
def _in_file(path: Path) -> Iterator[_Show]:
    def show(status: _Status) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the measuring
            path.write_text(json.dumps(astuple(status)))

    yield show


@contextlib.contextmanager
def _in_notebook() -> Iterator[_Show]:
    """tqdm would write to standard error, which JupyterLab shows as a red band even once it is blank."""
    from IPython.display import DisplayHandle

    def show(status: _Status) -> None:
        bar = f'<progress value="{status.fraction:.3f}"></progress> {html.escape(str(status))}'
        output.update({"text/html": bar, "text/plain": str(status)}, raw=True)

    output = DisplayHandle()
    output.display({}, raw=True)
    try:
        yield show
    finally:
        output.update({}, raw=True)


@contextlib.contextmanager
def _in_terminal() -> Iterator[_Show]:
    def show(status: _Status) -> None:
        bar.n = status.fraction
        bar.set_description_str(str(status))

    with tqdm(total=1.0, bar_format="{desc} {percentage:3.0f}%|{bar:24}| {elapsed}", leave=False) as bar:
        yield show


@contextlib.contextmanager
def _in_log() -> Iterator[_Show]:
    announced = set()

    def show(status: _Status) -> None:
        if status.least_seconds >= _LONG_SECONDS and status.label not in announced:
            announced.add(status.label)
            say(f"{status.label} should take at least {duration(status.least_seconds)}.")

    yield show
