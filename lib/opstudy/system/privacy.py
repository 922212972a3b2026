"""Keep the user's folders, login and secrets out of text that is stored or shared.

Only whole values in a known form are replaced. A bare word never is, since a user may be called `max` or `li`.
"""

import contextlib
import getpass
import html
import os
import re
import socket
from pathlib import Path
from urllib.parse import quote

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 8
# A password may hold any character, so this runs to the last @ before the host. Digits and a slash are a port.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^\s/:]*:(?!\d+/)[^\s@]*@)?(?:[^\s/\"<>]*@)?(?<=@)")
_URL_SECRET = re.compile(
    r"([?&](?:amp;)?[\w-]*(?:token|secret|passw|pwd|key|credential|sig)[\w-]*=)[^\s&'\"<>)]+", re.I
)
_PATH_START = r"(?:(?<![\w.:/<~…)\]-])|(?<=file://))"
_FOLDER = r"[\w.@+-]+"
# Spaces are part of a folder's name only where a quote shows how far the path goes.
_QUOTED_FOLDERS = re.compile(r"""(?<=['"])~?/[\w.][^'"\n<>:]*/(?=[\w.][^'"\n<>/]*['"])""")
_FOLDERS = re.compile(rf"{_PATH_START}~?(?:/{_FOLDER})+/(?=[\w.])")
_EMBEDDED_FILE = re.compile(r"(;base64,(?:[A-Za-z0-9+/=]|(?<=,)\n|\n(?=[A-Za-z0-9+/=]{40})|&#10;)+)")
_TAG = re.compile(r"(<style\b.*?</style>|<[A-Za-z/!?][^<>]*>)", re.DOTALL)
_ATTRIBUTE_VALUE = re.compile(r"""(?<==)(["'])(.*?)\1""", re.DOTALL)


def scrub(text: str) -> str:
    """Plain text without folders, logins and secrets.

    >>> scrub("cannot read /srv/client/prices.csv or https://ada:hunter2@example.org/prices")
    'cannot read …/prices.csv or https://…@example.org/prices'
    """
    pieces = _EMBEDDED_FILE.split(text)  # base64 has slashes, but no paths
    return "".join(piece if position % 2 else _scrub_values(piece) for position, piece in enumerate(pieces))


def scrub_markup(markup: str) -> str:
    """HTML or SVG with its text and its attributes' values scrubbed. Its tags stay as they are.

    >>> scrub_markup('<li title="/srv/client/a.csv">/srv/client/b.csv</li>')
    '<li title="…/a.csv">…/b.csv</li>'
    """
    pieces = _TAG.split(markup)
    pieces[::2] = [_scrub_escaped(text) for text in pieces[::2]]
    pieces[1::2] = [_scrub_tag(tag) for tag in pieces[1::2]]
    return "".join(pieces)


def _scrub_tag(tag: str) -> str:
    if tag.startswith("<!--"):  # matplotlib repeats a figure's text in comments
        return _scrub_escaped(tag[:-3].removeprefix("<!--")).join(["<!--", tag[-3:]])
    return _ATTRIBUTE_VALUE.sub(lambda found: found[1] + _scrub_escaped(found[2]) + found[1], tag)


def _scrub_escaped(escaped: str) -> str:
    if not escaped.strip():
        return escaped
    text = html.unescape(escaped)
    scrubbed = scrub(text)
    return escaped if scrubbed == text else html.escape(scrubbed)


def _scrub_values(text: str) -> str:
    if len(text) >= _SHORTEST_SECRET:
        for name, value in _secrets():
            text = text.replace(value, f"${name}")
    if "/" in text:
        text = _URL_SECRET.sub(r"\1…", _URL_LOGIN.sub("…@", text))
        text = _FOLDERS.sub("…/", _QUOTED_FOLDERS.sub("…/", _without_known_folders(text)))
    return _without_login(text)


def _secrets() -> list[tuple[str, str]]:
    named = [(name, os.environ[name]) for name in os.environ if _SECRET_NAME.search(name)]
    long_enough = [(name, value) for name, value in named if len(value) >= _SHORTEST_SECRET]
    return sorted(long_enough, key=lambda secret: -len(secret[1]))  # one secret may hold another


def _without_known_folders(text: str) -> str:
    """The home and working folders are known in full, so they are found whatever characters they hold."""
    folders = {str(Path.home()): "~"}
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        folders.setdefault(str(Path.cwd()), "~/…")
    for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
        for spelling in dict.fromkeys([folder, quote(folder), folder.replace(" ", r"\ "), repr(folder)[1:-1]]):
            text = re.sub(rf"(?<![\w.…-]){re.escape(spelling)}(?![\w-])", folders[folder], text)
    return re.sub(rf"~/…(?:(?:/{_FOLDER})*(/)(?=[\w.]))?", r"…\1", text)


def _without_login(text: str) -> str:
    host = socket.gethostname()
    names = f"(?:{re.escape(host)}|{re.escape(host.partition('.')[0])})"
    if "@" in text:
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            user = re.escape(getpass.getuser())
            # `max@w` is a product of matrices, so the other side must look like a host.
            text = re.sub(
                rf"(?<![\w.-]){user}@(?={names}(?![\w-])|[\w-]+(?:\.[\w-]+)*\.[a-z]{{2,}}(?![\w(]))", "USER@", text
            )
    if host == "localhost" or host.partition(".")[0] not in text:
        return text
    # A name with a dot, a digit or a hyphen is no word. Any other is taken for the host only where a host stands.
    anywhere = [re.escape(name) for name in (host, host.partition(".")[0]) if len(name) > 7 and not name.isalpha()]
    places = [rf"(?:(?<=USER@)|(?<=…@)|(?<=://)){names}", *(rf"(?<![\w-]){name}" for name in anywhere)]
    return re.sub(rf"(?:{'|'.join(places)})(?![\w-])", "HOST", text)
