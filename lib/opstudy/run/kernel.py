"""What runs inside the kernel of a notebook that `opstudy report` executes."""

import atexit
import functools
import json
import os
from pathlib import Path
from typing import Any

from opstudy.run import startup
from opstudy.system import cells, changes, observe
from opstudy.system.privacy import scrub

KERNEL_ARGUMENT = f"--ext={__name__}"  # makes a kernel call `load_ipython_extension` as it starts
_observer = functools.cache(observe.Observer)


def load_ipython_extension(shell: Any) -> None:
    def before_cell(cell: Any) -> None:
        _observer().look_at_source(cell.raw_cell)
        _observer().start()

    startup.collect_less_often()
    # Without this, ipykernel can close its output while that thread is flushing it, and then hangs until it is killed.
    atexit.register(shell.kernel.control_thread.join, timeout=1)
    _scrub_figures()
    # Only while a cell runs, since a notebook that waits for its turn must not see what another reads.
    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", lambda _: _observer().stop())


def write_used(path: str) -> None:
    """Leave the digests of what the notebook and its experiments used."""
    used = _observer().finish()
    values = [setting.value for source in cells.executed() for setting in cells.settings(source) or []]
    named = [os.path.abspath(os.path.expanduser(str(part))) for part in cells.parts(values)]  # noqa: PTH100, PTH111
    found = changes.states([*used, *filter(observe.stamp, named)], {}) | changes.used_by_experiments
    unsettled = [name for name, stamp in used.items() if stamp and observe.stamp(name) not in (stamp, [])]
    Path(path).write_text(json.dumps(found | dict.fromkeys(unsettled, "changed while in use")))


def _scrub_figures() -> None:
    """Scrub text as it enters any matplotlib figure. In a stored PNG it would be pixels, and out of reach."""
    from matplotlib.text import Text

    set_text = Text.set_text

    @functools.wraps(set_text)
    def set_scrubbed_text(self: Text, s: Any) -> None:
        text = "" if s is None else str(s)
        is_unchanged = text == self.get_text()  # every step of a layout sets the tick labels again
        set_text(self, text if is_unchanged else scrub(text))

    Text.set_text = set_scrubbed_text  # type: ignore[method-assign]
