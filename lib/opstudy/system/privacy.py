"""The one place where private values are removed: private parameters, folders, logins and secrets.

Only whole values in a known form are replaced. A bare word never is, since a user may be called `max` or `li`.
"""

import contextlib
import functools
import getpass
import html
import json
import math
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opstudy.system import cells

HIDDEN = "(private)"

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET, _LONGEST_CUT = 8, 200
# Shorter values, and numbers rounded further, occur by chance on any page. Hiding them there would point at them.
_SHORTEST_TEXT, _SHORTEST_NUMBER = 3, 4
_NUMBER = re.compile(r"(?:(?<![\w.])|(?<=[_x]))(\d+(?:[,_]\d{3})*(?:\.\d+)?|\.\d+)([eE][-+]?\d+)?(?!\d|[a-f]\w*\d)")
_QUOTED_ERROR = re.compile(r"(?:(?<=cannot be compared)|(?<= raised)) .*", re.DOTALL)  # in a row that did not fail
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# A password may hold a slash or an @, so this runs to the last @. Digits and a slash after the colon are a port.
_URL_LOGIN = re.compile(r'://(?:[^\s/:"<>]*:(?!\d+/)[^\s"]{0,2000}|[^\s/"<>]*)@')
_URL_SECRET = re.compile(
    r"""([?&;][\w-]{0,40}(?:token|secret|passw|pwd|key|credential|sig)[\w-]*=)[^\s&'"<>)]+""", re.I
)

# A slash that follows a name or a bracket divides, and one that follows "<" closes a tag.
_PATH_START = r"(?:(?<![\w.:/<~…)\]-])|(?<=file://)|(?<=:)(?!//)|(?<=\s-[A-Z]))"
_FOLDER = r"[\w.@+-]+"
_ANY_HOME = re.compile(rf"{_PATH_START}/(?:home|Users)/{_FOLDER}(?:(?: [\w.'-]+){{1,3}}(?=/))?")
# Spaces are part of any other folder's name only where quotes show how far the path goes.
_QUOTED_FOLDERS = re.compile(r"""(?<=['"])[~…]?/[\w.][^'"\n<>:]*/(?=[\w.(][^'"\n<>/]*['"])""")
_FOLDERS = re.compile(rf"{_PATH_START}[~…]?(?:/{_FOLDER})+/(?=[\w.]|\(private)")

_EMBEDDED_FILE = re.compile(r"(;base64,\n?(?:[A-Za-z0-9+/=]+|\n(?=[A-Za-z0-9+/=]{40})|&#10;)+)")
_TAG = re.compile(r"(<style\b.*?</style>|<[A-Za-z/!?][^<>]*>)", re.DOTALL)
_ATTRIBUTE = re.compile(r"""([\w:-]+)=(["'])(.*?)\2""", re.DOTALL)
_TEXT_ATTRIBUTE = re.compile("alt|title|value|href|src|download|placeholder|aria-.*|data-.*")  # the others lay out

_notebook: list[Sequence[str]] = []  # cells that stand in for those of this process
_labels: dict[tuple[Any, str], str] = {}  # (value, scrubbed value) -> its label


def scrub(text: str) -> str:
    """Plain text without private values, and with its control codes made visible.

    >>> scrub("cannot read /srv/client/prices.csv or https://ada:hunter2@example.org/prices")
    'cannot read …/prices.csv or https://…@example.org/prices'
    """
    return _scrub(text, private_values())


def scrub_markup(markup: str) -> str:
    """HTML or SVG with its text and its attributes' values scrubbed. Its tags stay as they are.

    >>> scrub_markup('<li title="/srv/client/a.csv">/srv/client/b.csv</li>')
    '<li title="…/a.csv">…/b.csv</li>'
    """
    private = private_values()

    @functools.cache  # markup repeats itself
    def scrub_escaped(escaped: str, is_text: bool = True) -> str:
        text = html.unescape(escaped)
        scrubbed = _scrub(text, private if is_text else ())
        return escaped if scrubbed == text else html.escape(scrubbed)

    pieces = _TAG.split(markup)
    pieces[::2] = map(scrub_escaped, pieces[::2])
    pieces[1::2] = [_scrub_tag(tag, scrub_escaped) for tag in pieces[1::2]]
    return "".join(pieces)


def scrub_source(source: str) -> str:
    """Code or prose as it was written, but for private parameters. One that is a plain word goes only from quotes."""
    private = private_values()
    words = [value for value in private if isinstance(value, str) and value.isidentifier()]
    for word in words:
        source = re.sub(rf"""(?<=['"`]){word}(?=['"`])""", HIDDEN, source)
    return visible(_without_values(source, [value for value in private if value not in words]))


def visible(text: str) -> str:
    """Text that cannot command a terminal."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))


def label(value: Any) -> Any:
    """A name or a case's value as it is stored. Different values keep different labels."""
    private = private_values()
    is_rounded = private and isinstance(value, float) and HIDDEN in _without_values(repr(value), private)
    if is_rounded or (value in private and not isinstance(value, bool)):
        scrubbed = HIDDEN
    elif not isinstance(value, str) or (scrubbed := scrub(value)) == value:
        return value
    if (value, scrubbed) not in _labels:
        earlier = sum(other == scrubbed for _, other in _labels)
        _labels[value, scrubbed] = f"{scrubbed} #{earlier + 1}" if earlier else scrubbed
    return _labels[value, scrubbed]


def withhold_data(row: dict[str, Any]) -> dict[str, Any]:
    """A row of a private comparison, without what was computed from its data, which would give that away."""
    row = row | dict.fromkeys(row.keys() & {"input", "expected", "actual"}, "") | {"max_error": None}
    if row["status"] in ("error", "crashed"):
        return row | {"message": f"{row.get('error_type', 'its worker ended')}; the details are private"}
    if row["status"] == "wrong":
        return row | {"message": "it does not pass the check; the details are private"}
    return row | {"message": _QUOTED_ERROR.sub("", row.get("message", ""))}


def scrub_code(code: str) -> str:
    """Code to paste. The numbers that it took from a notebook with private parameters may follow from those."""
    if private_values():
        code = re.sub(r"(?m)^\w+ = .*", lambda line: _NUMBER.sub(HIDDEN, line[0]), code)
    return scrub(code)


def private_values() -> tuple[Any, ...]:
    """The numbers and texts in the private parameters of the cells that have run."""
    return _declared(tuple(_notebook[-1] if _notebook else cells.executed()))


@contextlib.contextmanager
def after_cells(sources: Sequence[str]) -> Iterator[None]:
    """Scrub as a notebook would that had run these cells."""
    _notebook.append(sources)
    try:
        yield
    finally:
        _notebook.pop()


@functools.lru_cache(maxsize=1)
def _declared(sources: tuple[str, ...]) -> tuple[Any, ...]:
    settings = [setting for source in sources for setting in cells.settings(source) or []]
    values = {setting.name: setting.value for setting in settings if setting.value is not ...}
    private = [values.get(setting.name) for setting in settings if setting.is_private]
    return () if values.get("reveal") is True else tuple(dict.fromkeys(cells.parts(private)))


def _scrub(text: str, private: Iterable[Any]) -> str:
    if not text.strip():
        return visible(text)
    pieces = _EMBEDDED_FILE.split(text)  # base64 has slashes, but no paths
    for remove in (functools.partial(_without_values, private=private), _without_secrets, _without_folders):
        pieces[::2] = map(remove, pieces[::2])
    pieces[::2] = map(_without_login, pieces[::2])
    return visible("".join(pieces))


def _scrub_tag(tag: str, scrub_escaped: Callable[..., str]) -> str:
    def scrub_attribute(found: re.Match) -> str:
        name, mark, value = found.groups()
        return f"{name}={mark}{scrub_escaped(value, bool(_TEXT_ATTRIBUTE.fullmatch(name)))}{mark}"

    if comment := re.fullmatch("<!--(.*)-->", tag, re.DOTALL):  # matplotlib repeats a figure's text in comments
        return f"<!--{scrub_escaped(comment[1])}-->"
    return _ATTRIBUTE.sub(scrub_attribute, tag)


def _without_values(text: str, private: Iterable[Any]) -> str:
    names = [name for value in private if isinstance(value, str) for name in (value, Path(value).name)]
    spellings = {each for name in names for each in (name, repr(name)[1:-1], json.dumps(name)[1:-1], quote(name))}
    for spelling in sorted(spellings, key=len, reverse=True):  # one may hold another
        text = _without_start(text, spelling, HIDDEN)
        if len(spelling) >= _SHORTEST_TEXT and spelling in text and spelling not in HIDDEN:
            in_no_word = rf"(?<![^\W\d_]){re.escape(spelling)}(?![^\W\d_])"
            text = re.sub(in_no_word if spelling.isalpha() else re.escape(spelling), HIDDEN, text)
    if numbers := [abs(value) for value in private if not isinstance(value, str)]:
        text = _NUMBER.sub(lambda found: HIDDEN if any(_shows(found, each) for each in numbers) else found[0], text)
    return text


def _without_start(text: str, value: str, replacement: str) -> str:
    """pandas cuts a long text short, and ends it with three dots."""
    if value[:_SHORTEST_SECRET] in text and "..." in text:
        for length in range(min(len(value), _LONGEST_CUT), _SHORTEST_SECRET, -1):
            text = text.replace(f"{value[:length]}...", replacement)
    return text


def _shows(found: re.Match, number: float) -> bool:
    """Whether a number in a text is this one: exactly, rounded, as float32 holds it, or as a percentage."""
    digits, exponent = re.sub("[,_]", "", found[1]), found[2] or ""
    shown = float(digits + exponent) / (100 if found.string.startswith("%", found.end()) else 1)
    if len(found[0]) >= _SHORTEST_NUMBER and math.isclose(shown, number, rel_tol=2**-23):
        return True
    precision = len(digits.replace(".", "").strip("0"))
    return precision >= _SHORTEST_NUMBER and math.isclose(shown, float(f"{number:.{precision}g}"))


def _without_secrets(text: str) -> str:
    if len(text) < _SHORTEST_SECRET:
        return text
    secrets = {os.environ[name]: name for name in _secret_names(tuple(os.environ))}
    for value in sorted(secrets, key=len, reverse=True):  # one may hold another
        if len(value) >= _SHORTEST_SECRET:
            text = _without_start(text.replace(value, f"${secrets[value]}"), value, f"${secrets[value]}")
    return _URL_SECRET.sub(r"\1…", _URL_LOGIN.sub("://…@", text)) if "/" in text else text


@functools.lru_cache(maxsize=1)
def _secret_names(variables: tuple[str, ...]) -> list[str]:
    return list(filter(_SECRET_NAME.search, variables))


def _without_folders(text: str) -> str:
    if "/" not in text:
        return text
    # The home and working folders are known in full, so they are found whatever characters they hold.
    known = {str(Path.home()): "~", str(Path.home().resolve()): "~"}
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        known.setdefault(str(Path.cwd()), "…")
    for folder in sorted(known.keys() - {"/"}, key=len, reverse=True):
        for spelling in dict.fromkeys([folder, quote(folder), folder.replace(" ", r"\ "), repr(folder)[1:-1]]):
            if spelling in text:
                start = _PATH_START if folder.count("/") == 1 else ""  # "/data" could be a divisor or a tag
                text = re.sub(rf"{start}{re.escape(spelling)}(?![\w-])", known[folder], text)
    return _FOLDERS.sub("…/", _QUOTED_FOLDERS.sub("…/", _ANY_HOME.sub("~", text)))


def _without_login(text: str) -> str:
    host = socket.gethostname()
    if "@" not in text and "…/" not in text and host.partition(".")[0] not in text:
        return text
    host_names = dict.fromkeys([host, host.partition(".")[0]])
    own_host = f"(?:{'|'.join(map(re.escape, host_names))})(?![\\w-])"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = re.escape(getpass.getuser())
        if "@" in text:  # `max@w` is a product of matrices, so the other side must look like a host
            domain = r"(?!self\.)[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}(?![\w(])"
            text = re.sub(rf"(?<![\w.-]){user}@(?={own_host}|{domain})", "USER@", text)
        if "…/" in text:  # as in /scratch/ada and /tmp/torchinductor_ada
            text = re.sub(rf"(…/(?:[\w-]*[-_])?){user}(?![\w-]|\.\w)", r"\1USER", text)
    if host == "localhost" or host.partition(".")[0] not in text:
        return text
    # A long name with a dot, a digit or a hyphen is no word. Any other is taken for the host only where one stands.
    distinctive = [
        rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in host_names if len(name) > 7 and not name.isalpha()
    ]
    return re.sub("|".join([rf"(?:(?<=USER@)|(?<=…@)|(?<=://)){own_host}", *distinctive]), "HOST", text)
