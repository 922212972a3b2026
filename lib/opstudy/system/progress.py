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
_MESSAGES_SUFFIX = ".said"  # of the file beside it, which holds the messages of `say_privately`
_LONG_SECONDS = 20  # a log mentions only the steps that take this long
_LEAST_FRACTION_TO_EXTRAPOLATE = 0.25  # before that, first calls and compilation would mislead


@dataclass(frozen=True)
class _Status:
    label: str
    least_seconds: float = 0
    fraction: float = 0
    elapsed_seconds: float = 0

    def __str__(self) -> str:
        if self.fraction >= _LEAST_FRACTION_TO_EXTRAPOLATE:
            seconds_left = self.elapsed_seconds * (1 / self.fraction - 1)
            return f"{self.label}, about {duration(seconds_left)} left"
        if self.least_seconds >= 5:
            return f"{self.label}, at least {duration(self.least_seconds)}"
        return self.label


_Show = Callable[[_Status], None]


def say(text: str) -> None:
    """Print a message on standard error. Standard output is kept for a command's answer."""
    print(visible(text), file=sys.stderr, flush=True)


def say_privately(text: str) -> None:
    """Show a message to the user, and keep it out of every page.

    `opstudy report` drops a notebook's standard error, so there the message goes to a file, which `follow` prints.
    """
    progress_file = os.environ.get(PROGRESS_FILE)
    if not progress_file:
        say(text)
        return
    with Path(progress_file).with_suffix(_MESSAGES_SUFFIX).open("a", encoding="utf-8") as file:
        print(visible(text), file=file)


def duration(seconds: float) -> str:
    """Write a duration as roughly as a forecast deserves: to 5 seconds, or to a minute."""
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min"


@contextlib.contextmanager
def progress(label: str, least_seconds: float = 0) -> Iterator[Callable[[float], None]]:
    """Show the progress of one step. Yield a function that takes the fraction done."""
    start = time.monotonic()
    with _display() as show:

        def update(fraction: float) -> None:
            show(_Status(label, least_seconds, min(fraction, 1.0), time.monotonic() - start))

        show(_Status(label, least_seconds))
        yield update


def once_a_second(show: Callable[[float], None]) -> Callable[[float], None]:
    """Return a function that passes few updates on. Drawing a bar takes a core from a process that is timing."""
    last_shown = time.monotonic()

    def show_if_due(fraction: float) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown >= 1:
            last_shown = time.monotonic()
            show(fraction)

    return show_if_due


@contextlib.contextmanager
def follow(name: str, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that shows the latest progress of a process whose `PROGRESS_FILE` is `path`.

    On leaving, print the messages that the process gave to `say_privately`.
    """
    with _display() as show:

        def refresh() -> None:
            with contextlib.suppress(OSError, ValueError):  # it is not there yet, or is being written
                label, *figures = json.loads(path.read_text())
                show(_Status(f"{name}: {label}", *figures))

        show(_Status(name))
        yield refresh
    messages = path.with_suffix(_MESSAGES_SUFFIX)
    if messages.exists():
        say(messages.read_text("utf-8").rstrip())


def _display() -> AbstractContextManager[_Show]:
    """Choose how to show progress, by where this process's output goes."""
    progress_file = os.environ.get(PROGRESS_FILE)
    if progress_file:
        return _in_file(Path(progress_file))
    if hasattr(cells.shell(), "kernel"):
        return _in_notebook()
    if sys.stderr.isatty():
        return _in_terminal()
    return _in_log()


@contextlib.contextmanager
def _in_file(path: Path) -> Iterator[_Show]:
    def show(status: _Status) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the measuring
            path.write_text(json.dumps(astuple(status)))

    yield show


@contextlib.contextmanager
def _in_notebook() -> Iterator[_Show]:
    """Show an HTML bar. tqdm writes to standard error, which JupyterLab shows as a red band even once it is blank."""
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
