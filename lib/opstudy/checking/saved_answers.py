"""Keep the baseline's results in files, for variants that have no reference and cannot run beside the baseline."""

import contextlib
import pickle
from pathlib import Path

import xxhash

from opstudy.calling import trees
from opstudy.calling.effects import Result
from opstudy.job import Job, Task


def save(job: Job, task: Task, arguments: tuple, result: Result) -> None:
    with contextlib.suppress(Exception):  # whoever looks for it will say that it is missing
        _file(job, task, arguments).write_bytes(pickle.dumps(result))


def load(job: Job, task: Task, arguments: tuple) -> Result | None:
    """Return what the baseline gave for these very arguments, or None if that is not known."""
    if job.answers_folder:
        with contextlib.suppress(Exception):
            return pickle.loads(_file(job, task, arguments).read_bytes())
    return None


def _file(job: Job, task: Task, arguments: tuple) -> Path:
    identity = ascii((task.name, bool(task.edge_case), trees.fingerprint(arguments)))
    return Path(job.answers_folder, xxhash.xxh3_128_hexdigest(identity.encode()))
