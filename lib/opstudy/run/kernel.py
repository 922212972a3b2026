"""What runs inside the kernel of a notebook that `opstudy report` executes."""

import atexit
import functools
from typing import Any

from opstudy.run import startup
from opstudy.system.privacy import scrub, secret_variables

KERNEL_ARGUMENT = f"--ext={__name__}"  # makes a kernel call `load_ipython_extension` as it starts
SECRETS_PAYLOAD = "opstudy-secrets"


def load_ipython_extension(shell: Any) -> None:
    startup.collect_less_often()
    # Without this, ipykernel can close its output while that thread is flushing it, and then hangs until it is killed.
    atexit.register(shell.kernel.control_thread.join, timeout=1)
    _scrub_figures()
    shell.events.register("post_execute", lambda: _send_secrets(shell))


def _send_secrets(shell: Any) -> None:
    """Add the secret variables to a cell's reply. A cell may have set one, and another process scrubs the notebook."""
    shell.payload_manager.write_payload({"source": SECRETS_PAYLOAD, "variables": secret_variables()})


def _scrub_figures() -> None:
    """Scrub text as it enters any matplotlib figure. In a stored PNG it would be pixels, and out of reach."""
    from matplotlib.text import Text

    set_text = Text.set_text

    @functools.wraps(set_text)
    def set_scrubbed_text(self: Text, s: Any) -> None:
        text = "" if s is None else str(s)
        if text != self.get_text():  # every step of a layout sets the tick labels again, and scrubbing is slow
            text = scrub(text)
        set_text(self, text)

    Text.set_text = set_scrubbed_text  # type: ignore[method-assign]
