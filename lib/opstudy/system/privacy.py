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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opstudy.system import cells

HIDDEN = "(private)"

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 8
_LONGEST_CUT = 200  # the longest start of a value that is looked for before "..."
# Shorter values, and numbers rounded further, occur by chance on any page. Hiding them there would point at them.
_SHORTEST_TEXT = 3
_SHORTEST_NUMBER = 4
# Its groups are the digits and the exponent.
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
_TEXT_ATTRIBUTE = re.compile("alt|title|value|href|src|download|placeholder|aria-.*|data-.*")  # the others are layout
_COMMENT = re.compile("<!--(.*)-->", re.DOTALL)

_stand_in_cells: list[Sequence[str]] = []  # a stack, whose last entry stands in for the cells of this process
_labels: dict[tuple[Any, str], str] = {}  # (value, scrubbed value) -> its label


def scrub(text: str) -> str:
    """Return plain text without its private values, and with its control codes made visible.

    >>> scrub("cannot read /srv/client/prices.csv or https://ada:hunter2@example.org/prices")
    'cannot read …/prices.csv or https://…@example.org/prices'
    """
    return _scrub(text, private_values())


def scrub_markup(markup: str) -> str:
    """Return HTML or SVG with its text and its attributes' values scrubbed. Its tags stay as they are.

    >>> scrub_markup('<li title="/srv/client/a.csv">/srv/client/b.csv</li>')
    '<li title="…/a.csv">…/b.csv</li>'
    """
    private = private_values()

    @functools.cache  # markup repeats itself
    def scrub_escaped(escaped: str, is_text: bool = True) -> str:
        text = html.unescape(escaped)
        scrubbed = _scrub(text, private if is_text else ())
        return escaped if scrubbed == text else html.escape(scrubbed)

    pieces = _TAG.split(markup)  # text and tags in turn
    pieces[::2] = [scrub_escaped(text) for text in pieces[::2]]
    pieces[1::2] = [_scrub_tag(tag, scrub_escaped) for tag in pieces[1::2]]
    return "".join(pieces)


def scrub_source(source: str) -> str:
    """Return a cell's code or prose without the values of private parameters, and otherwise as it was written.

    A value that is a plain word could also be a name in the code, so it is removed only where it stands in quotes.
    """
    private = private_values()
    words = [value for value in private if isinstance(value, str) and value.isidentifier()]
    others = [value for value in private if value not in words]
    for word in words:
        source = re.sub(rf"""(?<=['"`]){word}(?=['"`])""", HIDDEN, source)
    return visible(_without_values(source, others))


def scrub_code(code: str) -> str:
    """Scrub code that is shown for pasting.

    If the notebook has private parameters, the numbers in top-level assignments go too, since they may follow from
    those parameters.
    """
    if private_values():
        code = re.sub(r"(?m)^\w+ = .*", lambda assignment: _NUMBER.sub(HIDDEN, assignment[0]), code)
    return scrub(code)


def visible(text: str) -> str:
    """Return text with its control codes written as escapes, so that it cannot command a terminal."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))


def label(value: Any) -> Any:
    """Return a name or a case's value as it may be stored.

    Different values keep different labels: if two are scrubbed to the same text, the second gets "#2" after it.
    """
    if _is_private_value(value):
        return _distinct_label(value, HIDDEN)
    if not isinstance(value, str):
        return value
    scrubbed = scrub(value)
    if scrubbed == value:
        return value
    return _distinct_label(value, scrubbed)


def withhold_data(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of a private comparison without what was computed from its data, which would give that away."""
    emptied: dict[str, Any] = {key: "" for key in ("input", "expected", "actual", "script") if key in row}
    if row["status"] in ("error", "crashed"):
        message = f"{row.get('error_type', 'its worker ended')}; the details are private"
    elif row["status"] == "wrong":
        message = "it does not pass the check; the details are private"
    elif row.get("variation"):
        message = "it takes too long; the details are private"
    else:
        message = _QUOTED_ERROR.sub("", row.get("message", ""))
    if row.get("remedy"):
        message += f". {row['remedy']}"
    return {**row, **emptied, "max_error": None, "message": message}


def private_values() -> tuple[Any, ...]:
    """Return the numbers and texts in the private parameters of the cells that have run."""
    sources = _stand_in_cells[-1] if _stand_in_cells else cells.executed()
    return _private_values_in(tuple(sources))


@contextlib.contextmanager
def after_cells(sources: Sequence[str]) -> Iterator[None]:
    """Inside this context, scrub as a notebook would that had run these cells."""
    _stand_in_cells.append(sources)
    try:
        yield
    finally:
        _stand_in_cells.pop()


@functools.lru_cache(maxsize=1)
def _private_values_in(sources: tuple[str, ...]) -> tuple[Any, ...]:
    """Return the parts of the last literal value of each parameter that any of these cells marks as private."""
    settings: list[cells.Setting] = []
    for source in sources:
        settings += cells.settings_if_any(source)
    last_values = {setting.name: setting.value for setting in settings if setting.value is not ...}
    if last_values.get("reveal") is True:
        return ()
    private = [last_values.get(setting.name) for setting in settings if setting.is_private]
    return tuple(dict.fromkeys(cells.texts_and_numbers(private)))


def _is_private_value(value: Any) -> bool:
    """Return whether a value is a private one, or a float that is a private one rounded."""
    private = private_values()
    if private and isinstance(value, float) and HIDDEN in _without_values(repr(value), private):
        return True
    return value in private and not isinstance(value, bool)


def _distinct_label(value: Any, scrubbed: str) -> str:
    if (value, scrubbed) not in _labels:
        namesakes = [other for other, other_scrubbed in _labels if other_scrubbed == scrubbed]
        _labels[value, scrubbed] = f"{scrubbed} #{len(namesakes) + 1}" if namesakes else scrubbed
    return _labels[value, scrubbed]


def _scrub(text: str, private: Sequence[Any]) -> str:
    if not text.strip():
        return visible(text)
    pieces = _EMBEDDED_FILE.split(text)  # text and base64 in turn. base64 has slashes, but no paths
    pieces[::2] = [_scrub_piece(piece, private) for piece in pieces[::2]]
    return visible("".join(pieces))


def _scrub_piece(text: str, private: Sequence[Any]) -> str:
    # The order matters. A value or a secret may hold a path, and a login is known by what the others leave behind.
    text = _without_values(text, private)
    text = _without_secrets(text)
    text = _without_folders(text)
    return _without_login(text)


def _scrub_tag(tag: str, scrub_escaped: Callable[..., str]) -> str:
    def scrub_attribute(attribute: re.Match) -> str:
        name, quote_mark, value = attribute.groups()
        is_text = bool(_TEXT_ATTRIBUTE.fullmatch(name))
        return f"{name}={quote_mark}{scrub_escaped(value, is_text)}{quote_mark}"

    comment = _COMMENT.fullmatch(tag)
    if comment:  # matplotlib repeats a figure's text in comments
        return f"<!--{scrub_escaped(comment[1])}-->"
    return _ATTRIBUTE.sub(scrub_attribute, tag)


def _without_values(text: str, private: Sequence[Any]) -> str:
    """Hide the texts and the numbers of private parameters."""
    if not private:
        return text
    text = _without_texts(text, [value for value in private if isinstance(value, str)])
    return _without_numbers(text, [abs(value) for value in private if not isinstance(value, str)])


def _without_texts(text: str, values: Sequence[str]) -> str:
    for spelling in sorted(_spellings(values), key=len, reverse=True):  # one may hold another
        text = _without_cut_value(text, spelling, HIDDEN)
        if len(spelling) < _SHORTEST_TEXT or spelling not in text or spelling in HIDDEN:
            continue
        pattern = re.escape(spelling)
        if spelling.isalpha():
            pattern = rf"(?<![^\W\d_]){pattern}(?![^\W\d_])"  # with no letter on either side
        text = re.sub(pattern, HIDDEN, text)
    return text


def _spellings(values: Sequence[str]) -> set[str]:
    """Return each value, and the name of the file that it may be, as plain text, Python, JSON and a URL write them."""
    spellings = set()
    for value in values:
        for name in (value, Path(value).name):
            spellings.update([name, repr(name)[1:-1], json.dumps(name)[1:-1], quote(name)])
    return spellings


def _without_cut_value(text: str, value: str, replacement: str) -> str:
    """Replace the start of a value that is followed by three dots, which is how pandas cuts a long text short."""
    if value[:_SHORTEST_SECRET] in text and "..." in text:
        for length in range(min(len(value), _LONGEST_CUT), _SHORTEST_SECRET, -1):
            text = text.replace(f"{value[:length]}...", replacement)
    return text


def _without_numbers(text: str, numbers: Sequence[float]) -> str:
    def hide_if_private(written: re.Match) -> str:
        if any(_is_same_number(written, number) for number in numbers):
            return HIDDEN
        return written[0]

    if not numbers:
        return text
    return _NUMBER.sub(hide_if_private, text)


def _is_same_number(written: re.Match, number: float) -> bool:
    """Return whether a match of `_NUMBER` is this number: exactly, rounded, as float32 holds it, or as a percentage."""
    digits = re.sub("[,_]", "", written[1])
    exponent = written[2] or ""
    value = float(digits + exponent)
    if written.string.startswith("%", written.end()):
        value /= 100
    if len(written[0]) >= _SHORTEST_NUMBER and math.isclose(value, number, rel_tol=2**-23):
        return True
    significant_digits = len(digits.replace(".", "").strip("0"))
    if significant_digits < _SHORTEST_NUMBER:
        return False
    return math.isclose(value, float(f"{number:.{significant_digits}g}"))


def _without_secrets(text: str) -> str:
    """Replace the value of a secret environment variable by its name, and remove logins and tokens from URLs."""
    if len(text) < _SHORTEST_SECRET:
        return text
    variable_of = {os.environ[name]: name for name in _secret_names(tuple(os.environ))}
    for secret in sorted(variable_of, key=len, reverse=True):  # one may hold another
        if len(secret) >= _SHORTEST_SECRET:
            replacement = f"${variable_of[secret]}"
            text = text.replace(secret, replacement)
            text = _without_cut_value(text, secret, replacement)
    if "/" in text:
        text = _URL_LOGIN.sub("://…@", text)
        text = _URL_SECRET.sub(r"\1…", text)
    return text


@functools.lru_cache(maxsize=1)
def _secret_names(variables: tuple[str, ...]) -> list[str]:
    return list(filter(_SECRET_NAME.search, variables))


def _without_folders(text: str) -> str:
    """Replace a home folder by "~", and the other folders of a path by "…". A file's name stays."""
    if "/" not in text:
        return text
    text = _without_known_folders(text)
    text = _ANY_HOME.sub("~", text)
    text = _QUOTED_FOLDERS.sub("…/", text)
    return _FOLDERS.sub("…/", text)


def _without_known_folders(text: str) -> str:
    """Replace the home and working folders. They are known in full, so they are found whatever characters they hold."""
    replacements = {str(Path.home()): "~", str(Path.home().resolve()): "~"}
    with contextlib.suppress(OSError):  # the working folder may have been deleted
        replacements.setdefault(str(Path.cwd()), "…")
    for folder in sorted(replacements.keys() - {"/"}, key=len, reverse=True):
        start = _PATH_START if folder.count("/") == 1 else ""  # "/data" could be a divisor or a tag
        # As plain text, a URL, a shell and Python write it.
        spellings = [folder, quote(folder), folder.replace(" ", r"\ "), repr(folder)[1:-1]]
        for spelling in dict.fromkeys(spellings):
            if spelling in text:
                text = re.sub(rf"{start}{re.escape(spelling)}(?![\w-])", replacements[folder], text)
    return text


def _without_login(text: str) -> str:
    """Replace the user's name by USER and this machine's by HOST, where the text around them shows what they are."""
    host = socket.gethostname()
    short_host = host.partition(".")[0]
    if "@" not in text and "…/" not in text and short_host not in text:
        return text
    host_names = list(dict.fromkeys([host, short_host]))
    text = _without_user(text, host_names)
    if host == "localhost" or short_host not in text:
        return text
    return _without_host(text, host_names)


def _without_user(text: str, host_names: Sequence[str]) -> str:
    try:
        user = re.escape(getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return text
    if "@" in text:  # `max@w` is a product of matrices, so the other side must look like a host
        domain = r"(?!self\.)[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}(?![\w(])"
        text = re.sub(rf"(?<![\w.-]){user}@(?={_host_pattern(host_names)}|{domain})", "USER@", text)
    if "…/" in text:  # as in /scratch/ada and /tmp/torchinductor_ada
        text = re.sub(rf"(…/(?:[\w-]*[-_])?){user}(?![\w-]|\.\w)", r"\1USER", text)
    return text


def _without_host(text: str, host_names: Sequence[str]) -> str:
    # Any name is replaced where only a host can stand: after a login, or at the start of a URL.
    patterns = [rf"(?:(?<=USER@)|(?<=…@)|(?<=://)){_host_pattern(host_names)}"]
    for name in host_names:
        if len(name) > 7 and not name.isalpha():  # a long name with a dot, a digit or a hyphen is no ordinary word
            patterns.append(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
    return re.sub("|".join(patterns), "HOST", text)


def _host_pattern(host_names: Sequence[str]) -> str:
    any_name = "|".join(map(re.escape, host_names))
    return rf"(?:{any_name})(?![\w-])"
