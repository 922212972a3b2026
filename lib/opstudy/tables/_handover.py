"""Read a user's file once for a whole command.

The command's check of the plan, the notebook and each worker are separate processes. The first leaves plain arrays
in a temporary folder, which the others find through a variable, and which ends with the first.
"""

import atexit
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from opstudy.errors import UsageError
from opstudy.system.processes import scratch_folder
from opstudy.tables import _read

_FOLDER = "OPSTUDY_TABLE_FOLDER"


@dataclass(frozen=True)
class Prepared:
    folder: Path  # workers load the arrays from it
    rows: int
    findings: list[str]  # sentences that are safe to share
    private: list[str]  # sentences that name the file, its columns and its dates
    cols: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.cols


def once(path: str, settings: object, noun: str, prepare: Callable[[Path, Path], dict[str, Any]]) -> Prepared:
    """The facts that `prepare(file, folder)` returns, and the `folder` in which it left its arrays.

    The facts name the file, so they are kept beside the folder: equal data then gives folders of equal content.
    """
    with _read.opening(path) as file:
        state = (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns, noun, settings)
        folder = _shared_folder() / hashlib.sha256(ascii(state).encode()).hexdigest()[:16]
        saved = folder.with_suffix(".json")
        if not saved.exists():
            try:
                folder.mkdir(exist_ok=True)
                facts = prepare(file, folder)
                facts["private"].insert(0, f"The {noun} is {file.name}.")
                saved.write_text(json.dumps(facts))
            except OSError as error:
                raise UsageError(f"its copy does not fit in {folder.parents[1]} ({error}); set TMPDIR") from None
            print(*facts["private"], file=sys.stderr)  # it reaches the terminal, and is never stored
            pa.default_memory_pool().release_unused()
    return Prepared(folder, **json.loads(saved.read_text()))


def _shared_folder() -> Path:
    if not os.environ.get(_FOLDER) or not Path(os.environ[_FOLDER]).is_dir():
        stack = contextlib.ExitStack()
        atexit.register(stack.close)
        os.environ[_FOLDER] = str(stack.enter_context(scratch_folder()))
    return Path(os.environ[_FOLDER])
