"""The one test of "has anything changed?": digests of what a process used, then and now."""

import functools
import glob
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path

from opstudy.system import modules
from opstudy.system.observe import stamp
from opstudy.system.processes import SCRATCH_PREFIX

States = dict[str, str]  # a digest of each file, package, glob pattern, "import name" and "variable NAME"

_LARGEST_HASHED = 2**24  # bytes. A larger file, such as a model's weights, counts by its size and times
_NEVER_RUN = {"__pycache__", "include", "tests"}  # these hold most of the files of an installed package
_NONCE_BYTES = 8
# These say where a command was typed, or how it was started. Each counts only for code that names it.
_OF_THE_SESSION = re.compile(
    r"_|(OLD)?PWD|SHLVL|LINES|COLUMNS|DISPLAY|WINDOWID|STY|HOSTNAME|(CLI|FORCE_)COLOR(_FORCE)?|COLORTERM|(GIT_)?PAGER"
    r"|(SSH|TERM|TMUX|XDG_SESSION|DBUS|VSCODE|JPY|JUPYTER|PYDEVD|PYTEST|SLURM|PBS|GITHUB|RUNNER|CI)(_\w+)?|PYTHONPATH"
    r"|MAKE(FLAGS|LEVEL|OVERRIDES|_TERMOUT|_TERMERR)|MFLAGS|MPLBACKEND|KMP_(DUPLICATE_LIB_OK|INIT_AT_FORK)"
    r"|OPSTUDY_(INTERPRETERS|KEEP_IN|REUSE_FROM|PROGRESS_FILE)"
)
_SET_BY_MAKE = ("STUDY", "PRESET", "DEVICE", "RUN", "REUSE", "PARAMS", "PYTHON")

used_by_experiments: States = {}  # of this process, whether they were measured or reused


def states(used: Iterable[str], environment: Mapping[str, str], search_path: list[str] | None = None) -> States:
    """Native code reads the environment unseen, so nearly all of it is added."""
    variables = [
        f"variable {name}"
        for name, value in environment.items()
        if not _OF_THE_SESSION.fullmatch(name) and SCRATCH_PREFIX not in value
        if not (name in _SET_BY_MAKE and "MAKELEVEL" in environment)
    ]
    return {name: _state(name, environment, search_path) for name in dict.fromkeys([*used, *variables])}


def since(before: States, environment: Mapping[str, str], search_path: list[str] | None = None) -> list[str]:
    """What has changed, in words."""
    now = states(before, environment, search_path)
    # A notebook may have found a module by changing its import path. That module's own file is compared.
    now |= {name: before[name] for name in before if name.startswith("import ") and search_path and not now[name]}
    return list(dict.fromkeys(map(_described, differing(before, now))))


def differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def seal(used: States, key: str) -> str:
    """Paths may be private, so they are stored for those alone who can work out the key again."""
    nonce = os.urandom(_NONCE_BYTES)
    return (nonce + _cipher(zlib.compress(json.dumps(used).encode()), key, nonce)).hex()


def unseal(sealed: str, key: str) -> States | None:
    try:
        data = bytes.fromhex(sealed)
        return json.loads(zlib.decompress(_cipher(data[_NONCE_BYTES:], key, data[:_NONCE_BYTES])))
    except (ValueError, zlib.error):
        return None


def text_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _cipher(data: bytes, key: str, nonce: bytes) -> bytes:
    stream = hashlib.shake_256(nonce + ascii(key).encode()).digest(len(data))
    return bytes(a ^ b for a, b in zip(data, stream, strict=True))


def _state(name: str, environment: Mapping[str, str], search_path: list[str] | None) -> str:
    """Empty for what is not there."""
    kind, _, own_name = name.partition(" ")
    if kind == "variable":
        return text_digest(environment.get(own_name))
    if kind == "import":
        spec = PathFinder.find_spec(own_name, search_path)
        return text_digest(os.path.realpath(spec.origin)) if spec and spec.origin else ""
    if modules.is_installed(name) and os.path.isdir(name):  # noqa: PTH112
        return package_state(name, Path(name).stat().st_ctime_ns)
    if found := stamp(name):
        return _file_state(name, *found)
    if "/*" in name:
        return text_digest(sorted(glob.glob(name)))  # noqa: PTH207
    return "a folder" if os.path.isdir(name) else ""  # noqa: PTH112 - pathlib raises on a text too long for a name


@functools.cache
def _file_state(name: str, size: int, *times: int) -> str:
    if size > _LARGEST_HASHED or not os.access(name, os.R_OK):
        return text_digest([size, times])
    return hashlib.sha256(Path(name).read_bytes()).hexdigest()[:16]


@functools.cache
def package_state(folder: str, _installed_at: int) -> str:
    """A command is too short for an edit to be missed. In a long session, an old state only makes a mismatch."""
    times = []
    for root, folders, names in os.walk(folder):
        folders[:] = set(folders) - _NEVER_RUN
        times += [os.lstat(f"{root}/{name}").st_ctime_ns for name in names]
    return text_digest(sorted(times))


def _described(name: str) -> str:
    if name.startswith(("variable ", "import ")):
        return f"the {name.replace('import ', 'location of the module ')}"
    if "/*" in name:
        return f"the list of files named {Path(name).name}"
    return f"the {'package' if modules.is_installed(name) else 'file'} {Path(name).name}"


def sentence(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "") + " changed"
