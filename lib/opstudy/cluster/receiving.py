"""Store what a host sent back as a run, and record why for each study that is missing.

A host's answer is only data. Only the expected files are looked up in it, so no name from a host becomes a path.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy import store
from opstudy.errors import UsageError
from opstudy.run import notebooks
from opstudy.system.files import staging
from opstudy.system.progress import say

LOST = "The host was lost, or the command was stopped, before the run came back."
_STUDY_FILES = [store.NOTEBOOK, *(f"{table}.parquet" for table in store.SCHEMAS)]


@dataclass(frozen=True)
class Host:
    name: str  # for the terminal only
    dask_worker: str  # the address of the one that runs its studies
    folder: Path  # of its run, on this machine


@dataclass(frozen=True)
class _Failure:
    """Why a host has no result for a study."""

    reason: str  # stored with the run
    private_reason: str = ""  # shown on the terminal in its place, if there is more to say than may be stored


def store_answer(host: Host, answer: Any, studies: list[str], is_private: bool) -> None:
    """Store each study in a host's answer, or mark it as failed, and say which on the terminal.

    `answer` is what `opstudy.host.report` returned or raised, or None if the host was lost.
    """
    for study in studies:
        failure = _receive_study(host.folder, study, answer, is_private)
        if failure is None:
            say(f"{host.folder.name}: {study}: done")
            continue
        without_host = re.sub(rf"(?<![\w.-]){re.escape(host.name)}(?![\w-])", "HOST", failure.reason)
        store.mark_failed(host.folder, study, without_host)
        first_line, _, _ = (failure.private_reason or failure.reason).partition("\n")
        say(f"{host.folder.name}: {study}: failed: {first_line}")


def _receive_study(run: Path, study: str, answer: Any, is_private: bool) -> _Failure | None:
    """Store one study from a host's answer. Return None, or why it could not be stored."""
    if not isinstance(answer, dict) or not isinstance(answer.get("files"), dict):
        return _why_no_run(answer)
    files = answer["files"]
    marker = files.get(f"{study}.failed")
    # Exit code 1 means that a study failed. If the command was killed, its ending says more than the marker it left.
    if isinstance(marker, bytes) and answer.get("code") == 1:
        return _Failure(marker.decode(errors="replace"))
    contents = {name: files.get(f"{study}/{name}") for name in _STUDY_FILES}
    if any(content is not None for content in contents.values()):
        return _store_study(run, study, contents)
    ending = f"On the host, opstudy {answer.get('ending')}"
    if is_private:
        return _Failure("The host refused. Its reason may quote private data, so only the terminal has it.", ending)
    return _Failure(ending)


def _why_no_run(answer: Any) -> _Failure:
    if answer is None:
        return _Failure(LOST)
    if isinstance(answer, ImportError):
        return _Failure("The host's Dask worker cannot import opstudy. Install this version in its environment.")
    if isinstance(answer, Exception):
        reason = f"The run did not come back, because of {type(answer).__name__}."
        return _Failure(reason, private_reason=f"{reason} {answer}")  # its text may hold addresses
    return _Failure("The host's answer is not a run. Install this version of opstudy in its environment.")


def _store_study(run: Path, study: str, contents: dict[str, Any]) -> _Failure | None:
    """Store a study's files if they can be read as that study. Return None, or why they cannot."""
    with staging(run) as folder:
        for name, content in contents.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
        try:
            tables = store.read_study(folder)
            notebooks.read(folder / store.NOTEBOOK)
        except UsageError as error:
            problem = str(error).replace(f"{folder}/", "")
            return _Failure(f"What came back cannot be read: {problem}")
        if set(tables["provenance"].study) != {study}:
            return _Failure("What came back is another study.")
        folder.rename(run / study)
    (run / f"{study}.failed").unlink(missing_ok=True)
    return None
