"""Keep the baseline's results in files, for variants that have no reference and cannot run beside the baseline."""

import contextlib
import pickle
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import xxhash

from opstudy.calling import arrays, trees
from opstudy.calling.effects import Result
from opstudy.job import Job, Task


@dataclass(frozen=True)
class SavedAnswer:
    result: Result
    marks: frozenset  # of the arguments that it is the result for
    data_marks: frozenset  # of the arrays among them, without any module's

    def is_for(self, arguments: tuple) -> bool:
        """Return whether these hold the same data, settings and weights."""
        return _one_holds_the_other(self.marks, _marks(arguments))

    def is_for_data_of(self, arguments: tuple) -> bool:
        return _one_holds_the_other(self.data_marks, _data_marks(arguments))


def save(job: Job, task: Task, input_name: str, arguments: tuple, result: Result) -> None:
    with contextlib.suppress(Exception):  # whoever looks for it will say that it is missing
        saved = SavedAnswer(result, _marks(arguments), _data_marks(arguments))
        _file(job, task, input_name).write_bytes(cloudpickle.dumps(saved))


def load(job: Job, task: Task, input_name: str) -> SavedAnswer | None:
    """Return what the baseline gave for one of a task's inputs, or None if that is not known."""
    if job.answers_folder:
        with contextlib.suppress(Exception):
            return pickle.loads(_file(job, task, input_name).read_bytes())
    return None


def _marks(arguments: tuple) -> frozenset:
    """Return hashes of the data and of the modules' weights. All else about a module is code, which may differ."""
    marks: set[object] = set()
    for path, leaf in trees.flatten(arguments, closed=callable).items():
        if callable(leaf):
            marks.update(map(trees.leaf_hash, filter(arrays.is_array, trees.leaves(leaf))))
        else:
            marks.add((ascii(path), trees.leaf_hash(leaf)))
    return frozenset(marks)


def _data_marks(arguments: tuple) -> frozenset:
    return frozenset(map(trees.leaf_hash, filter(arrays.is_array, trees.leaves(arguments, closed=callable))))


def _one_holds_the_other(first: frozenset, second: frozenset) -> bool:
    """One revision's arguments may have a field or a buffer more."""
    return first <= second or second <= first


def _file(job: Job, task: Task, input_name: str) -> Path:
    identity = ascii((task.name, bool(task.edge_case), input_name))
    return Path(job.answers_folder, xxhash.xxh3_128_hexdigest(identity.encode()))
