"""Keep the user's name, host, folders and secrets out of text that is stored or shared."""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.:/<~-])~?(?:/[\w.@+-]+)+/(?=[\w.])")
_EMBEDDED_FILE = re.compile(r"(;base64,[A-Za-z0-9+/=]+)")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|PROXY", re.IGNORECASE)
# These name nobody, and replacing them would garble "square root" or "user error".
_GENERIC_NAMES = {"root", "user", "admin", "test", "localhost", "runner", "worker"}


def scrub(text: str) -> str:
    pieces = _EMBEDDED_FILE.split(text)  # base64 has slashes, but no paths
    return "".join(piece if position % 2 else _scrub_words(piece) for position, piece in enumerate(pieces))


def _scrub_words(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, f"${name}")
    home = str(Path.home())
    if len(home) > 1:
        text = re.sub(re.escape(home) + r"(?![\w-])", "~", text)
    text = _FOLDERS.sub("…/", text)
    host = socket.gethostname()
    names = {host: "HOST", host.split(".")[0]: "HOST"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name, label in names.items():
        if name and name not in _GENERIC_NAMES:
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", label, text)
    return text
