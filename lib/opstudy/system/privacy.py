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
import string
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from opstudy.errors import UsageError
from opstudy.system import cells, private_marks
from opstudy.system.secret import keyed_digest

HIDDEN = "(private)"
_INJECTED_HEADING = "# Parameters\n"

_SECRET_NAME = re.compile("SECRET|PASSW|CREDENTIAL|(API|ACCESS|AUTH)_?KEY|TOKEN$", re.IGNORECASE)
# Under these names, a plain word is a setting, as in SORT_KEY=timestamp. TOKENIZER and KEYBOARD are not among them.
_MAYBE_SECRET_NAME = re.compile("(TOKEN|KEY|PROXY)S?(?![A-Z])", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[A-Za-z_-]{1,12}\d{0,3}")
_SHORTEST_SECRET = 8
_LONGEST_CUT = 200  # the longest start of a value that is looked for before "..."
# Shorter values, and numbers rounded further, occur by chance on any page. Hiding them there would point at them.
_SHORTEST_TEXT = 3
_SHORTEST_NUMBER = 4
# Its groups are the digits and the exponent.
_NUMBER = re.compile(r"(?:(?<![\w.])|(?<=[_x]))(\d+(?:[,_]\d{3})*(?:\.\d+)?|\.\d+)([eE][-+]?\d+)?(?!\d|[a-f]\w*\d)")
_TAG_LETTERS = 8  # of a label's tag. A digit there could be taken for a private number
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
_QUOTED_FOLDERS = re.compile(r"""(?<=['"])[~…]?/[\w.][^'"\n<>:]*/(?=[^'"\n<>/]*['"])""")
# Without quotes, a folder's name goes on after a space if the next words have capitals, or if more of a path follows.
_WORD = r"""(?:[^\s/'"`<>:;|]|(?<=\w)'(?=\w))+"""
_EXTENSION = r"\.[A-Za-z]\w{0,7}\b"
_LATER_WORD = rf" (?!\S*=[~…]?/){_WORD}"  # but not the PATH of "PATH=/bin"
_MORE_OF_A_PATH = rf"/(?:{_WORD} ){{0,5}}{_WORD}(?:/|{_EXTENSION})"
_MORE_WORDS = rf"(?:(?:(?= [A-Z(&-]){_LATER_WORD}){{1,5}}|(?:{_LATER_WORD}){{1,5}}(?={_MORE_OF_A_PATH}))"
_LATER_FOLDER = rf"(?:{_WORD}|(?!{_WORD}{_EXTENSION}\W? ){_WORD}{_MORE_WORDS})"
_FOLDERS = re.compile(rf"{_PATH_START}(?:[~…]/{_LATER_FOLDER}|/{_FOLDER})/(?:{_LATER_FOLDER}/)*")
_WHOLE_PATH = re.compile(r"\A[~…]?/.+/")

_EMBEDDED_FILE = re.compile(r"(;base64,\n?(?:[A-Za-z0-9+/=]+|\n(?=[A-Za-z0-9+/=]{40})|&#10;)+)")
_TAG = re.compile(r"(<style\b.*?</style>|<[A-Za-z/!?][^<>]*>)", re.DOTALL)
_ATTRIBUTE = re.compile(r"""([\w:-]+)=(["'])(.*?)\2""", re.DOTALL)
_TEXT_ATTRIBUTE = re.compile("alt|title|value|href|src|download|placeholder|aria-.*|data-.*")  # the others are layout
_COMMENT = re.compile("<!--(.*)-->", re.DOTALL)

_stand_in_cells: list[Sequence[str]] = []  # a stack, whose last entry stands in for the cells of this process
_cells_with_checked_marks = 0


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
    """Scrub a cell's code or prose.

    A private value that is a plain word could also be a name in the code, so it is removed only within quotes.
    """
    private = private_values()
    words = [value for value in private if isinstance(value, str) and value.isidentifier()]
    others = [value for value in private if value not in words]
    for word in words:
        source = re.sub(rf"""(?<=['"`]){word}(?=['"`])""", HIDDEN, source)
    return _scrub(source, others)


def scrub_code(code: str) -> str:
    """Scrub code that is shown for pasting.

    If the notebook has private parameters, the numbers in top-level assignments go too, since they may follow from
    those parameters.
    """
    code = without_marked_values(code)
    if private_values():
        code = re.sub(r"(?m)^\w+ = .*", lambda assignment: _NUMBER.sub(HIDDEN, assignment[0]), code)
    return scrub(code)


def without_marked_values(code: str, private_names: Collection[str] = ()) -> str:
    """Hide the values that code marks as private or assigns to these names, however short they are."""
    return private_marks.with_values_replaced(code, private_names, f'"{HIDDEN}"')


def visible(text: str) -> str:
    """Return text with its control codes written as escapes, so that it cannot command a terminal."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text.replace("\r\n", "\n"))


def label(value: Any) -> Any:
    """Return a name or a case's value as it may be stored.

    One that has to be scrubbed gets a tag, as in "…/x.npy #kqzmwhrd", so that different values keep different labels.
    """
    scrubbed = hidden(value)
    if isinstance(scrubbed, str):
        scrubbed = _WHOLE_PATH.sub("…/", scrubbed)  # a name is one value, so any character may be part of a folder
    if scrubbed is value or scrubbed == value:
        return value
    return scrubbed + _tag(value)


def is_label_of(stored: Any, value: Any) -> bool:
    """Return whether a stored label stands for a value. What was private there need not be known in this process."""
    return stored == value or (isinstance(stored, str) and " #" in stored and stored.endswith(_tag(value)))


def hidden(value: Any) -> Any:
    """Return a number or a text as it may be shown."""
    if _is_private_value(value):
        return HIDDEN
    return scrub(value) if isinstance(value, str) else value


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
    """Return the numbers and texts that the cells which have run mark as private."""
    sources = _stand_in_cells[-1] if _stand_in_cells else cells.executed()
    return _private_values_in(tuple(sources))


def require_effective_marks() -> None:
    """Raise UsageError if a cell that has run since the last call has a `# private` that cannot take effect."""
    global _cells_with_checked_marks
    executed = cells.executed()
    new_cells, _cells_with_checked_marks = executed[_cells_with_checked_marks:], len(executed)
    for source in new_cells:
        if reason := private_marks.refusal(source):
            raise UsageError(reason)


def secret_variables() -> dict[str, str]:
    """Return this process's environment variables that hold a secret."""
    variables = {name: os.environ[name] for name in _candidate_names(tuple(os.environ))}
    return {name: value for name, value in variables.items() if _is_secret(name, value)}


def injected_cell(values: Mapping[str, str]) -> str:
    """Return a cell whose values, which are Python source, replace the defaults before it as the private ones."""
    return _INJECTED_HEADING + "".join(f"{name} = {value}\n" for name, value in values.items())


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
    """Return the parts of each value that these cells give to a name which one of them marks as private."""
    values: dict[str, list[Any]] = {}
    reveal = False
    for source in sources:
        for literal in private_marks.read(source).literals:
            earlier = [] if source.startswith(_INJECTED_HEADING) else values.get(literal.name, [])
            values[literal.name] = [*earlier, literal.value]
        reveal = {setting.name: setting.value for setting in cells.settings_if_any(source)}.get("reveal", reveal)
    if reveal is True:
        return ()
    private_names = private_marks.private_names(sources)
    private = [given for name, given in values.items() if name in private_names]
    return tuple(dict.fromkeys(cells.texts_and_numbers(private)))


def _is_private_value(value: Any) -> bool:
    """Return whether a value is a private one, or a float that is a private one rounded."""
    private = private_values()
    if private and isinstance(value, float) and HIDDEN in _without_values(repr(value), private):
        return True
    return value in private and not isinstance(value, bool)


def _tag(value: Any) -> str:
    """Return what tells a value from others that are scrubbed alike. It is keyed, so it confirms no guess."""
    number = int(keyed_digest(value), 16)
    letters = string.ascii_lowercase
    return " #" + "".join(letters[number // len(letters) ** place % len(letters)] for place in range(_TAG_LETTERS))


def _scrub(text: str, private: Sequence[Any]) -> str:
    if not text.strip():
        return visible(text)
    pieces = _EMBEDDED_FILE.split(text)  # text and base64 in turn. base64 has slashes, but no paths
    pieces[::2] = [_scrub_piece(piece, private) for piece in pieces[::2]]
    return visible("".join(pieces))


def _scrub_piece(text: str, private: Sequence[Any]) -> str:
    # The order matters. A value or a secret may hold a path, and a login is known by what the others leave behind.
    text = _without_values(text, private)
    text = without_secrets(text)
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


def without_secrets(text: str) -> str:
    """Replace the value of a secret environment variable by its name, and remove logins and tokens from URLs."""
    if len(text) < _SHORTEST_SECRET:
        return text
    variable_of = {value: name for name, value in secret_variables().items()}
    for secret in sorted(variable_of, key=len, reverse=True):  # one may hold another
        replacement = f"${variable_of[secret]}"
        text = text.replace(secret, replacement)
        text = _without_cut_value(text, secret, replacement)
    if "/" in text:
        text = _URL_LOGIN.sub("://…@", text)
        text = _URL_SECRET.sub(r"\1…", text)
    return text


@functools.lru_cache(maxsize=1)
def _candidate_names(variables: tuple[str, ...]) -> list[str]:
    return [name for name in variables if _SECRET_NAME.search(name) or _MAYBE_SECRET_NAME.search(name)]


def _is_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and bool(_SECRET_NAME.search(name) or not _PLAIN_WORD.fullmatch(value))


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
