"""List the parts of this process's memory that map a file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_MAPS = Path("/proc/self/maps")
# The first and last address, the permissions, the offset and the file. Other memory has no name, or one like [heap].
_LINE = re.compile(r"^(\w+)-(\w+) (\S+) (\w+) \S+ \d+ +([^\s\[].*)$", re.MULTILINE)


@dataclass(frozen=True)
class FileMapping:
    start: int
    end: int
    permissions: str  # such as "rw-p"
    offset: int
    file: str  # it need not exist: it may have been deleted, or be the kernel's name for a device's memory


def file_mappings() -> list[FileMapping]:
    """Return them in the order of their addresses. Only Linux tells, so elsewhere there seem to be none."""
    if not _MAPS.exists():
        return []
    return [
        FileMapping(int(start, 16), int(end, 16), permissions, int(offset, 16), file)
        for start, end, permissions, offset, file in _LINE.findall(os.fsdecode(_MAPS.read_bytes()))
    ]
