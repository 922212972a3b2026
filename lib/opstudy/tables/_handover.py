"""Read a user's file once for a whole command.

The command's check of the plan, the notebook and each worker are separate processes. The first leaves plain arrays in
a temporary folder. The others find that folder through an environment variable, and it is removed when the first ends.
"""

import atexit
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pyarrow as pa

from opstudy.errors import UsageError
from opstudy.system.processes import scratch_folder
from opstudy.system.variables import TABLE_FOLDER
from opstudy.tables import _read


@dataclass(frozen=True)
class Prepared:
    """A user's data as arrays that workers can load, and what a report can say about it."""

    folder: Path  # holds the arrays
    rows: int
    findings: list[str]  # sentences that are safe to share
    private: list[str]  # sentences that name the file, its columns and its dates
    cols: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.cols


def prepare_once(path: str, settings: object, noun: str, prepare: Callable[[Path, Path], Prepared]) -> Prepared:
    """Return what `prepare(file, folder)` returns. It is called only if this file and these settings are new.

    `noun` is what the study calls the data, such as "table".
    """
    with _read.naming_errors(path):
        file = _read.existing_file(path)
        identity = (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns, noun, settings)
        folder = _shared_folder() / hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        # The description names the file, so it lies beside the folder: equal data then gives folders of equal content.
        description_file = folder.with_suffix(".json")
        if not description_file.exists():
            try:
                folder.mkdir(exist_ok=True)
                prepared = prepare(file, folder)
                prepared = replace(prepared, private=[f"The {noun} is {file.name}.", *prepared.private])
                _save_description(prepared, description_file)
            except OSError as error:
                raise UsageError(
                    f"a copy of the {noun} cannot be written in {folder.parents[1]} ({error}); set TMPDIR to a folder "
                    "with more room"
                ) from None
            print(*prepared.private, file=sys.stderr)  # it reaches the terminal, and is never stored
            pa.default_memory_pool().release_unused()
    return Prepared(folder, **json.loads(description_file.read_text()))


def _save_description(prepared: Prepared, file: Path) -> None:
    description = asdict(prepared)
    del description["folder"]
    file.write_text(json.dumps(description))


def _shared_folder() -> Path:
    """Return the folder that the command's processes share, and create it if this is the first of them."""
    inherited = os.environ.get(TABLE_FOLDER)
    if inherited and Path(inherited).is_dir():
        return Path(inherited)
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    folder = Path(stack.enter_context(scratch_folder()))
    os.environ[TABLE_FOLDER] = str(folder)
    return folder
