"""Keep the baseline's results in files, for variants that have no reference and cannot run beside the baseline."""

import contextlib
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle
import xxhash

from opstudy.calling import arrays, trees
from opstudy.calling.effects import Result
from opstudy.job import Job, Task


@dataclass(frozen=True)
class Marks:
    """Hashes of a call's arguments. Of a module only the weights count: all else is code, which may differ."""

    everything: frozenset  # data, settings and weights
    data: frozenset  # the arrays, without any module's

    @classmethod
    def of(cls, arguments: tuple) -> "Marks":
        everything: set[object] = set()
        data = set()
        for path, leaf in trees.flatten(arguments, closed=callable).items():
            if callable(leaf):
                everything.update(map(trees.leaf_hash, filter(arrays.is_array, trees.leaves(leaf))))
                continue
            mark = trees.leaf_hash(leaf, is_portable=True)
            everything.add((ascii(path), mark))
            if arrays.is_array(leaf):
                data.add(mark)
        return cls(frozenset(everything), frozenset(data))

    def match(self, other: "Marks") -> bool:
        return _one_holds_the_other(self.everything, other.everything)

    def match_in_data(self, other: "Marks") -> bool:
        return _one_holds_the_other(self.data, other.data)


@dataclass(frozen=True)
class SavedAnswer:
    result: Result
    marks: Marks  # of the arguments that it is the result for


def save(job: Job, task: Task, input_name: str, arguments: tuple, result: Result) -> None:
    with contextlib.suppress(Exception):  # whoever looks for it will say that it is missing
        places = dict.fromkeys(result.opened().unchanged)  # the reader may lack the classes of what lies there
        saved = SavedAnswer(replace(result, unchanged=places, unopened={}), Marks.of(arguments))
        _file(job, task, input_name).write_bytes(cloudpickle.dumps(saved))


def load(job: Job, task: Task, input_name: str) -> SavedAnswer | None:
    """Return what the baseline gave for one of a task's inputs, or None if that is not known."""
    if job.answers_folder:
        with contextlib.suppress(Exception):
            return pickle.loads(_file(job, task, input_name).read_bytes())
    return None


def _one_holds_the_other(first: frozenset, second: frozenset) -> bool:
    """One revision's arguments may have a field or a buffer more."""
    return first <= second or second <= first


def _file(job: Job, task: Task, input_name: str) -> Path:
    identity = ascii((task.name, bool(task.edge_case), input_name))
    return Path(job.answers_folder, xxhash.xxh3_128_hexdigest(identity.encode()))
