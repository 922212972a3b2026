"""Record the state that a call can reach, so as to see what the call changed, and to put that back."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from opstudy.calling import arrays, calls, plain_data, trees
from opstudy.calling.opening import Attribute
from opstudy.calling.trees import Path

Undo = Callable[[], None]

# A snapshot walks the pair (arguments, function), so each of its paths starts with one of these.
_ARGUMENTS, _FUNCTION = 0, 1

REMEDY = "If it is meant to, give it mutates=True"


class InputChanged(Exception):
    """A variant wrote to what the others share, so that must be built again."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what, remedy)
        self.what = what  # such as "changed its input `x`"
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.what}. {self.remedy}"


class Snapshot:
    """A call's arguments, and what its function holds, at one moment.

    It keeps the objects themselves and a hash of each. Only `save` copies any values. Large data without arrays
    that the function holds is one leaf, a `plain_data.Record`: a change in it is only ever undone, and never named.
    """

    def __init__(self, arguments: tuple, function: Any = None) -> None:
        self.leaves: dict[Path, Any] = {}  # without those that are None
        self._containers: dict[Path, Any] = {}
        for path, value, is_leaf in trees.walk((arguments, function), inspect.isbuiltin, records_under=(_FUNCTION,)):
            if not is_leaf:
                self._containers[path] = value
            elif value is not None:
                self.leaves[path] = value
        self._add_gradients()
        self._marks = self._take_marks()
        self._undoers: dict[Path, Callable[[], object]] = {}

    def _add_gradients(self) -> None:
        """Treat each parameter as the container of its gradient too, which the walk does not see."""
        for path, leaf in list(self.leaves.items()):
            if arrays.is_parameter(leaf):
                self._containers[path] = leaf
                if leaf.grad is not None:
                    gradient_path = (*path, "grad")
                    self.leaves[gradient_path] = leaf.grad

    def _take_marks(self) -> dict[Path, int | None]:
        """Return the length of each list and dict, and the hash of each leaf."""
        marks: dict[Path, int | None] = {}
        for path, container in self._containers.items():
            if isinstance(container, (list, dict)):
                marks[path] = len(container)
        marks_by_id = {id(leaf): _mark_if_possible(leaf) for leaf in trees.distinct(self.leaves.values())}
        for path, leaf in self.leaves.items():
            marks[path] = marks_by_id[id(leaf)]
        return marks

    def differences(self, later: "Snapshot") -> list[Path]:
        """Return the paths at which something was changed, added or removed."""
        if self._marks == later._marks:
            return []
        return [path for path in later._marks | self._marks if self._marks.get(path) != later._marks.get(path)]

    def require_intact(self, later: "Snapshot", function: Any, remedy: str = REMEDY) -> None:
        """Raise InputChanged if an argument has changed in a way that needs `mutates=True`, or was used up."""
        for path in self.differences(later):
            was_added = path not in self._marks  # such as a new attribute, which may be a cache
            if was_added or not is_in_arguments(path):
                continue
            if isinstance(self.leaves.get(path), Iterator):
                raise InputChanged(f"used up its input `{name_of(function, path)}`", "Return a list from setup")
            if not self._may_change(path):
                raise InputChanged(f"changed its input `{name_of_argument(function, path)}`", remedy)

    def _may_change(self, path: Path) -> bool:
        """Return whether a call may change this part of its arguments without `mutates=True`.

        A module may update all but its parameters. Any object may fill a cache, as in `table.cache[key] = value`.
        """
        if arrays.is_parameter(self.leaves.get(path)):
            return False
        is_cache = path not in self.leaves and is_in_attribute(path)
        return is_cache or self.is_in_module(path) or is_buffer_or_gradient(path)

    def is_in_module(self, path: Path) -> bool:
        return any(arrays.is_module(self._containers.get(path[:end])) for end in range(len(path)))

    def has_array_at(self, path: Path) -> bool:
        return arrays.is_array(self.leaves.get(path))

    def save(self, mutates: bool) -> None:
        """Keep what `restorer` will need: what each container holds, and the values that a call may change.

        Those are buffers and gradients, and for a call that mutates, all that its function holds. Such a call gets a
        copy of its arguments, so they need no saving.
        """
        for path, value in (self._containers | self.leaves).items():
            with_values = is_buffer_or_gradient(path) or (mutates and path[:1] == (_FUNCTION,))
            undoer = _undoer(value, with_values)
            if undoer:
                self._undoers[path] = undoer

    def restorer(self, paths: Iterable[Path]) -> Undo:
        """Return a function that puts back, in place, what was at these paths and in the containers along them."""
        with_ancestors = dict.fromkeys(path[:end] for path in paths for end in range(len(path) + 1))
        undoers = [self._undoers[path] for path in with_ancestors if path in self._undoers]
        records = [leaf for leaf in map(self.leaves.get, with_ancestors) if isinstance(leaf, plain_data.Record)]
        return functools.partial(_call_all, undoers + [record.restorer() for record in records])


def is_in_arguments(path: Path) -> bool:
    """Return whether a snapshot's path leads into the arguments, and not into what the function holds."""
    return path[0] == _ARGUMENTS


def is_in_attribute(path: Path) -> bool:
    return any(isinstance(key, Attribute) for key in path)


def is_buffer_or_gradient(path: Path) -> bool:
    """Return whether it is a module's buffer or a parameter's gradient, which any call may update."""
    is_gradient = path[-1:] == ("grad",) and not isinstance(path[-1], Attribute)
    return is_gradient or "_buffers" in path


def argument_position(path: Path) -> int:
    return int(path[1])


def name_of_argument(function: Any, path: Path) -> str:
    """Return the name of the argument that a snapshot's path leads into."""
    return name_of(function, path[:2])


def name_of(function: Any, path: Path) -> str:
    """Return a snapshot's path as a user would write it, such as "model.norm.running_mean"."""
    if is_in_arguments(path):
        return trees.name((calls.argument_name(function, argument_position(path)), *path[2:]))
    return trees.name(path[1:])


def _mark_if_possible(leaf: Any) -> int | None:
    if type(leaf) is plain_data.Record:
        return id(leaf)  # the snapshot keeps it alive, and so later ones get it too unless its data has changed
    try:
        return trees.leaf_hash(leaf)
    except Exception:  # such as a tensor that holds no values
        return None


def _undoer(value: Any, with_values: bool) -> Callable[[], object] | None:
    """Return a function that puts one object back as it is at this moment, or None if there is nothing to put back."""
    if arrays.is_tensor(value):
        if not with_values and not arrays.is_parameter(value):
            return None
        values = value.detach().clone() if with_values else None
        gradient = value.grad if arrays.is_parameter(value) else None
        return functools.partial(_restore_tensor, value, values, gradient)
    if isinstance(value, plain_data.Record):
        return None
    if isinstance(value, np.ndarray):
        if with_values and value.flags.writeable:
            return functools.partial(np.copyto, value, value.copy())
        return None
    if isinstance(value, list):
        return functools.partial(_restore_list, value, list(value))
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if isinstance(items, dict) and not inspect.ismodule(value):
        return functools.partial(_restore_dict, items, dict(items))
    return None


def _restore_tensor(tensor: Any, values: Any, gradient: Any) -> None:
    if values is not None:
        with sys.modules["torch"].inference_mode():  # in which any tensor may be written to
            tensor.copy_(values)
    if arrays.is_parameter(tensor):
        tensor.grad = gradient


def _restore_list(items: list, saved_items: list) -> None:
    items[:] = saved_items


def _restore_dict(items: dict, saved_items: dict) -> None:
    items.clear()
    items.update(saved_items)


def _call_all(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
