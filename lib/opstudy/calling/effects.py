"""Observe all that a call does: what it returns, and what it changes in its arguments and in what it holds."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opstudy.calling import arrays, calls, trees
from opstudy.calling.calls import Call
from opstudy.calling.gradients import Backward, WithGradients
from opstudy.calling.trees import Path

ARGUMENTS, HELD = 0, 1  # how a path of a snapshot starts
REMEDY = "If it is meant to, give it mutates=True"


class InputChanged(Exception):
    """A variant wrote to what the others share, so that must be built again."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what, remedy)
        self.what = what  # such as "changed its input `x`"
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.what}. {self.remedy}"


@dataclass
class Result:
    """All that one call did."""

    output: Any
    gradients: tuple = ()  # of the inputs
    parameters: dict[str, Any] = field(default_factory=dict)  # their gradients
    changed: dict[Path, Any] = field(default_factory=dict)  # as the call left them; None for one that it removed
    names: dict[Path, str] = field(default_factory=dict)  # of what it changed
    unchanged: dict[Path, Any] = field(default_factory=dict)
    lasting: set[Path] = field(default_factory=set)  # what a second call changes further
    returned: set[Path] = field(default_factory=set)  # what it changed and also gives as its output
    mutates: bool = False
    was_prepared: bool = False  # its prepare step may have called it, and so moved its buffers on
    returns_nothing: bool = False  # the arguments that it changed then stand for its output

    @classmethod
    def of(cls, returned: Any) -> "Result":
        return cls(*returned) if isinstance(returned, WithGradients) else cls(returned)

    @property
    def signature(self) -> int | None:
        """Equal for two results that are the same bit for bit. None if part of one cannot be read."""
        changed = [leaf for path, leaf in self.changed.items() if path[0] == ARGUMENTS and self.mutates]
        parts = (self.output, self.gradients, self.parameters, changed)
        return trees.fingerprint(parts) if all(map(trees.is_plain, trees.leaves(parts))) else None


class Snapshot:
    """Arguments, and what a function holds, at one moment."""

    def __init__(self, arguments: tuple, function: Any = None) -> None:
        nodes = trees.walk((arguments, function), closed=inspect.isbuiltin)
        self.leaves = {node.path: node.value for node in nodes if node.is_leaf and node.value is not None}
        self._holders = {node.path: node.value for node in nodes if not node.is_leaf}
        for path, tensor in [(path, leaf) for path, leaf in self.leaves.items() if arrays.is_parameter(leaf)]:
            self._holders[path] = tensor
            self.leaves |= {} if tensor.grad is None else {(*path, "grad"): tensor.grad}
        marks = {key: _mark(leaf) for key, leaf in {id(leaf): leaf for leaf in self.leaves.values()}.items()}
        self._marks: dict[Path, int | None] = {
            path: len(each) for path, each in self._holders.items() if isinstance(each, list | dict)
        }
        self._marks |= {path: marks[id(leaf)] for path, leaf in self.leaves.items()}
        self._undoers: dict[Path, Callable[[], object]] = {}

    def differences(self, later: "Snapshot") -> list[Path]:
        return [path for path in later._marks | self._marks if self._marks.get(path) != later._marks.get(path)]

    def require_intact(self, later: "Snapshot", function: Any, remedy: str = REMEDY) -> None:
        """An argument may gain an attribute, as a cache, and a module may update all but its parameters."""
        for path in (path for path in self.differences(later) if path[0] == ARGUMENTS and path in self._marks):
            is_cache = path not in self.leaves and any(isinstance(key, trees.Attribute) for key in path)
            is_free = is_cache or self.is_in_module(path) or _is_module_state(path)
            if isinstance(self.leaves.get(path), Iterator):
                raise InputChanged(f"used up its input `{_name(function, path)}`", "Return a list from setup")
            if arrays.is_parameter(self.leaves.get(path)) or not is_free:
                raise InputChanged(f"changed its input `{_name(function, path[:2])}`", remedy)

    def is_in_module(self, path: Path) -> bool:
        return any(arrays.is_module(self._holders.get(path[:end])) for end in range(len(path)))

    def save(self, mutates: bool) -> None:
        """Keep what `restorer` will need: what each container holds, and the values that a call may change."""
        for path, each in (self._holders | self.leaves).items():
            if undo := _undoer(each, with_values=_is_module_state(path) or (mutates and path[:1] == (HELD,))):
                self._undoers[path] = undo

    def restorer(self, paths: Iterable[Path]) -> Callable[[], None]:
        """A function that puts these back in place, with what holds them."""
        places = dict.fromkeys(path[:end] for path in paths for end in range(len(path) + 1))
        return functools.partial(_call_each, [self._undoers[path] for path in places if path in self._undoers])


def observe(call: Call, given: tuple, run: Callable[[tuple], Any]) -> Result:
    """Make one call on the given arguments, or on a copy, and then undo what would reach the next call."""
    call.undo()
    arguments = call.fresh(given) if call.fresh else given
    before = Snapshot(arguments, call.own)
    before.save(call.mutates)
    result = Result.of(run(arguments))
    after = Snapshot(arguments, call.own)
    if isinstance(call.function, Backward):
        call.function.require_upstream_intact()
    changed = before.differences(after)
    leaves = after.leaves.keys() | before.leaves.keys()
    copies = [path for path in changed if path[0] == ARGUMENTS and call.mutates and path in leaves]
    if not call.mutates or any(isinstance(before.leaves.get(path), Iterator) for path in copies):
        before.require_intact(after, call.own)
    left = [path for path in changed if not (path[0] == ARGUMENTS and call.mutates)]  # and would reach the next call
    in_arrays = [path for path in left if arrays.is_array(after.leaves.get(path))]
    outputs = set(map(id, trees.leaves(result.output)))
    result.returned = {path for path in copies if id(after.leaves.get(path)) in outputs}
    result.was_prepared = call.was_prepared and not call.mutates
    result.mutates, result.returns_nothing = call.mutates, result.output is None
    if call.mutates and result.returns_nothing and (copies or (arguments and not in_arrays)):
        result.output = _in_place(arguments, copies, after)
    elif in_arrays:
        result.output = frozen(result.output)
    values = {path: frozen(after.leaves[path]) for path in in_arrays}

    shared = [path for path in left if path[0] == ARGUMENTS]
    if call.lasting is None and (in_arrays or shared or (call.mutates and left)):
        run(call.fresh(given) if call.fresh else given)
        call.lasting = set(after.differences(Snapshot(arguments, call.own))) & set(left)
        _adapt(call, before, left)
    result.lasting = call.lasting or set()
    before.restorer([*shared, *result.lasting, *in_arrays * call.mutates])()

    is_result = call.mutates or result.returns_nothing  # otherwise an array that it overwrites is its own workspace
    result.changed = {path: after.leaves.get(path) for path in copies if not _is_setting(path, after)}
    result.changed |= {path: value for path, value in values.items() if is_result or _is_module_state(path)}
    result.names = {path: _name(call.own, path) for path in result.changed}
    result.unchanged = {path: leaf for path, leaf in after.leaves.items() if path not in result.changed}
    return result


@contextlib.contextmanager
def undone(call: Call) -> Iterator[None]:
    """The calls made inside leave no mark on the state that a checked call starts from."""
    before = Snapshot(call.argument_sets[0], call.own)
    before.save(call.mutates)
    yield
    after = Snapshot(call.argument_sets[0], call.own)
    before.restorer(path for path in before.differences(after) if arrays.is_array(after.leaves.get(path)))()


def _name(function: Any, path: Path) -> str:
    return trees.name((calls.argument_name(function, int(path[1])), *path[2:]) if path[0] == ARGUMENTS else path[1:])


def _adapt(call: Call, before: Snapshot, left: list[Path]) -> None:
    """Refuse a call that leaves the next another task, or else have each call start as the first did."""
    lasting = call.lasting or set()
    in_arrays = [path for path in left if arrays.is_array(before.leaves.get(path))]
    cached = [path for path in left if path[0] == ARGUMENTS and not set(path) & {*trees.MODULE_KEYS, "grad"}]
    for path in () if call.mutates else [*cached, *in_arrays]:
        if path in lasting and not _is_module_state(path):
            if path in cached:
                raise InputChanged(f"changed its input `{_name(call.own, path[:2])}`", REMEDY)
            raise InputChanged(f"changed `{_name(call.own, path)}`, which it holds or closes over", REMEDY)
    undo = call.undo = before.restorer([*lasting, *cached, *in_arrays * call.mutates])
    if call.mutates or cached:
        fresh = call.fresh or tuple
        call.fresh = lambda arguments: (undo(), fresh(arguments))[1]


def _in_place(arguments: tuple, changed: list[Path], after: Snapshot) -> Any:
    """What stands for the output of a function that returns None: the weights or the arguments that it changed."""
    if weights := {id(leaf): leaf for leaf in map(after.leaves.get, changed) if arrays.is_parameter(leaf)}:
        return list(weights.values())
    found = tuple(arguments[int(position)] for position in dict.fromkeys(path[1] for path in changed))
    return found if len(found) > 1 else (found or arguments)[0]


def _is_module_state(path: Path) -> bool:
    """A forward pass may update buffers, and a backward pass gradients, without being said to mutate."""
    return "_buffers" in path or (path[-1:] == ("grad",) and not isinstance(path[-1], trees.Attribute))


def _is_setting(path: Path, snapshot: Snapshot) -> bool:
    """What a module notes about itself, other than in arrays, is no part of a result."""
    return snapshot.is_in_module(path) and path[-1] != "grad" and not arrays.is_array(snapshot.leaves.get(path))


def frozen(tree: Any) -> Any:
    """A copy on the host, since variants may share an output buffer, and would then agree with anything."""

    def copy_of(leaf: Any) -> Any:
        with contextlib.suppress(Exception):
            if arrays.is_tensor(leaf):
                return leaf.detach().cpu().clone()
            return leaf.copy() if arrays.is_native(leaf) else copy.deepcopy(leaf)
        return leaf

    return trees.rebuilt(tree, copy_of)


def _mark(leaf: Any) -> int | None:
    try:
        return trees.mark(leaf)
    except Exception:  # such as a tensor that holds no values
        return None


def _undoer(value: Any, with_values: bool) -> Callable[[], object] | None:
    if arrays.is_tensor(value):
        gradient = value.grad if arrays.is_parameter(value) else None
        return functools.partial(_restore_tensor, value, value.detach().clone() if with_values else None, gradient)
    if isinstance(value, np.ndarray):
        return functools.partial(np.copyto, value, value.copy()) if with_values and value.flags.writeable else None
    if isinstance(value, list):
        return functools.partial(value.__setitem__, slice(None), list(value))
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(items, dict) or inspect.ismodule(value):
        return None
    return functools.partial(_call_each, [items.clear, functools.partial(items.update, dict(items))])


def _restore_tensor(tensor: Any, values: Any, gradient: Any) -> None:
    if values is not None:
        with sys.modules["torch"].inference_mode():  # in which any tensor may be written to
            tensor.copy_(values)
    if arrays.is_parameter(tensor):
        tensor.grad = gradient


def _call_each(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()
