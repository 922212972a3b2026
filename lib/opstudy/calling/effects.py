"""Observe all that a call does: what it returns, and what it changes in its arguments and in what it holds.

What happens to a change depends on where it is, and on whether the variant has `mutates=True`:

    where the change is                 without mutates             with mutates
    an argument's values                refused                     part of the result; each call gets a copy
    a buffer or a gradient              part of the result          part of the result
    a cache on an argument              undone before each call     on the copy
    an array that the function holds    its workspace               part of the result; undone before each call

A cache or a workspace is refused too if a second call changes it again, since no two calls then do the same work.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from opstudy.calling import arrays, opening, plain_data, snapshots, trees
from opstudy.calling.calls import Call
from opstudy.calling.gradients import Backward, WithGradients
from opstudy.calling.snapshots import REMEDY, InputChanged, Snapshot, is_buffer_or_gradient, is_in_arguments
from opstudy.calling.trees import Path


@dataclass
class Result:
    """All that one call did. The paths are those of a `Snapshot`."""

    output: Any
    gradients: tuple = ()  # of the inputs
    parameters: dict[str, Any] = field(default_factory=dict)  # their gradients, by name
    changed: dict[Path, Any] = field(default_factory=dict)  # leaves as the call left them; None for one that it removed
    names: dict[Path, str] = field(default_factory=dict)  # of the changed leaves, for messages
    unchanged: dict[Path, Any] = field(default_factory=dict)  # all the other leaves
    unopened: dict[Path, Any] = field(default_factory=dict)  # large data without arrays, whose leaves are not listed
    changed_by_every_call: set[Path] = field(default_factory=set)  # what a second call changes further
    returned: set[Path] = field(default_factory=set)  # what it changed and also gives as its output
    mutates: bool = False
    was_prepared: bool = False  # its prepare step may have called it, and so moved its buffers on
    returns_nothing: bool = False  # the arguments that it changed then stand for its output

    @classmethod
    def of(cls, returned: Any) -> "Result":
        """Return the result of a call of which only the return value is known."""
        if isinstance(returned, WithGradients):
            return cls(returned.output, returned.gradients, returned.parameters)
        return cls(returned)

    def opened(self) -> "Result":
        """Return the result with the leaves of its unopened data among those that are unchanged."""
        unchanged = dict(self.unchanged)
        for start, data in self.unopened.items():
            unchanged |= {(*start, *path): leaf for path, leaf in trees.held_by(data).items() if leaf is not None}
        return replace(self, unchanged=unchanged, unopened={})

    @property
    def fingerprint(self) -> int | None:
        """A hash that is equal for two results that are the same bit for bit. None if a part cannot be read."""
        changed_arguments = []
        if self.mutates:
            changed_arguments = [leaf for path, leaf in self.changed.items() if is_in_arguments(path)]
        parts = (self.output, self.gradients, self.parameters, changed_arguments)
        if not all(map(opening.is_readable, trees.leaves(parts))):
            return None
        return trees.fingerprint(parts)


@dataclass(frozen=True)
class _Changes:
    """Where one call changed something."""

    before: Snapshot
    after: Snapshot
    in_copies: list[Path]  # leaves of the copy of its arguments that a mutating call gets, which no other call sees
    left_behind: list[Path]  # all that the next call would see

    @classmethod
    def between(cls, before: Snapshot, after: Snapshot, mutates: bool) -> "_Changes":
        in_copies, left_behind = [], []
        for path in before.differences(after):
            if not (mutates and is_in_arguments(path)):
                left_behind.append(path)
            elif path in before.leaves or path in after.leaves:
                in_copies.append(path)
        return cls(before, after, in_copies, left_behind)

    @property
    def left_in_arrays(self) -> list[Path]:
        return [path for path in self.left_behind if self.after.has_array_at(path)]

    @property
    def left_in_arguments(self) -> list[Path]:
        return [path for path in self.left_behind if is_in_arguments(path)]

    @property
    def overwritten_arrays(self) -> list[Path]:
        """The arrays that were there before the call, and that it left changed or removed."""
        return [path for path in self.left_behind if self.before.has_array_at(path)]

    @property
    def caches_on_arguments(self) -> list[Path]:
        """What it left on its arguments, such as `x.sorted = ...`, other than gradients and a module's layers."""
        module_state = {*trees.MODULE_KEYS, "grad"}
        return [path for path in self.left_in_arguments if module_state.isdisjoint(path)]

    @property
    def used_up_an_iterator(self) -> bool:
        """Whether it read an iterator among its copied arguments. A generator or a file cannot be copied."""
        return any(isinstance(self.before.leaves.get(path), Iterator) for path in self.in_copies)


def observe(call: Call, case_arguments: tuple, run: Callable[[tuple], Any]) -> Result:
    """Make one call, return all that it did, and undo what would reach the next call.

    `run` makes the call, on `case_arguments` or on a copy of them. The first time that a call leaves something
    behind, it is made twice, and `call` is amended so that later calls start as the first did. This raises
    InputChanged for a change that the variant may not make.
    """
    call.undo()
    arguments = _arguments_for(call, case_arguments)
    before = Snapshot(arguments, call.users_function)
    before.save(call.mutates)
    result = Result.of(run(arguments))
    changes = _Changes.between(before, Snapshot(arguments, call.users_function), call.mutates)
    _require_allowed(call, changes)

    # These come first, since the second call and the undoing both overwrite what this call left.
    _record_output(result, call, arguments, changes)
    arrays_left = {path: host_copy(changes.after.leaves[path]) for path in changes.left_in_arrays}

    if call.changed_by_every_call is None and _may_affect_next_call(call, changes):
        run(_arguments_for(call, case_arguments))
        changed_again = changes.after.differences(Snapshot(arguments, call.users_function))
        call.changed_by_every_call = set(changed_again) & set(changes.left_behind)
        if not call.mutates:
            _refuse_lasting_changes(call, changes, call.changed_by_every_call)
        _make_repeatable(call, changes, call.changed_by_every_call)
    result.changed_by_every_call = call.changed_by_every_call or set()

    _undo(call, changes, result.changed_by_every_call)
    _record_changes(result, call, changes, arrays_left)
    return result


def _arguments_for(call: Call, arguments: tuple) -> tuple:
    return call.fresh_arguments(arguments) if call.fresh_arguments else arguments


def _require_allowed(call: Call, changes: _Changes) -> None:
    """Raise if the call changed its upstream gradient, or arguments that other calls share."""
    if isinstance(call.function, Backward):
        call.function.require_upstream_intact()
    if not call.mutates or changes.used_up_an_iterator:
        changes.before.require_intact(changes.after, call.users_function)


def _record_output(result: Result, call: Call, arguments: tuple, changes: _Changes) -> None:
    """Note how the output relates to what the call changed, and keep it safe from later calls."""
    output_ids = set(map(id, trees.leaves(result.output)))
    result.returned = {path for path in changes.in_copies if id(changes.after.leaves.get(path)) in output_ids}
    result.returns_nothing = result.output is None
    if call.mutates and result.returns_nothing and _works_on_its_arguments(arguments, changes):
        result.output = _stand_in_for_output(arguments, changes)
    elif changes.left_in_arrays:
        result.output = host_copy(result.output)  # it may be one of those arrays


def _works_on_its_arguments(arguments: tuple, changes: _Changes) -> bool:
    """Return whether a mutating call's work shows in its arguments, and not in arrays that it holds.

    That is assumed of a call that changed neither, as `x.sort()` does when `x` is sorted already.
    """
    if changes.in_copies:
        return True
    return bool(arguments) and not changes.left_in_arrays


def _stand_in_for_output(arguments: tuple, changes: _Changes) -> Any:
    """Return what stands for the output of a function that returns None.

    That is the weights that it changed, as in `optimizer.step()`, or else the arguments that it changed, as in
    `x.sort()`, or else its first argument.
    """
    changed_leaves = [changes.after.leaves.get(path) for path in changes.in_copies]
    weights = trees.distinct(filter(arrays.is_parameter, changed_leaves))
    if weights:
        return weights
    positions = list(dict.fromkeys(map(snapshots.argument_position, changes.in_copies)))
    if not positions:
        return arguments[0]
    if len(positions) == 1:
        return arguments[positions[0]]
    return tuple(arguments[position] for position in positions)


def _may_affect_next_call(call: Call, changes: _Changes) -> bool:
    """Return whether a call left behind something that matters.

    Without `mutates=True`, a function may keep notes that are not arrays, such as a count of its calls.
    """
    if call.mutates:
        return bool(changes.left_behind)
    return bool(changes.left_in_arrays or changes.left_in_arguments)


def _refuse_lasting_changes(call: Call, changes: _Changes, lasting: set[Path]) -> None:
    """Raise InputChanged if each call leaves the next one another task.

    `torch.add(x, 1, out=workspace)` is fine, since a second call leaves the workspace as the first did. `total.add_(x)`
    is not. Buffers and gradients are expected to move on.
    """
    for path in changes.caches_on_arguments:
        if path in lasting and not is_buffer_or_gradient(path):
            raise InputChanged(f"changed its input `{snapshots.name_of_argument(call.users_function, path)}`", REMEDY)
    for path in changes.overwritten_arrays:
        if path in lasting and not is_buffer_or_gradient(path):
            raise InputChanged(
                f"changed `{snapshots.name_of(call.users_function, path)}`, which it holds or closes over", REMEDY
            )


def _make_repeatable(call: Call, changes: _Changes, lasting: set[Path]) -> None:
    """Amend `call`, so that each later call starts as the first did.

    `call.undo` runs before each observed call. `call.fresh_arguments` runs before timed calls too, which is needed
    where they would otherwise find their work done, or have other work to do.
    """
    caches = changes.caches_on_arguments
    paths = [*lasting, *caches]
    if call.mutates:
        paths += changes.overwritten_arrays
    call.undo = changes.before.restorer(paths)
    if call.mutates or caches:
        call.fresh_arguments = functools.partial(_undo_then_copy, call.undo, call.fresh_arguments)


def _undo_then_copy(undo: snapshots.Undo, fresh: Callable[[tuple], tuple] | None, arguments: tuple) -> tuple:
    undo()
    return fresh(arguments) if fresh else arguments


def _undo(call: Call, changes: _Changes, lasting: set[Path]) -> None:
    """Put back what this call left behind. A workspace stays, as does whatever a first call sets up for good."""
    paths = [*changes.left_in_arguments, *lasting]
    if call.mutates:
        paths += changes.left_in_arrays
    restore = changes.before.restorer(paths)
    restore()


def _record_changes(result: Result, call: Call, changes: _Changes, arrays_left: dict[Path, Any]) -> None:
    """Add to the result those changes that are part of the call's work."""
    after = changes.after
    for path in changes.in_copies:
        if not _is_module_bookkeeping(path, after):
            result.changed[path] = after.leaves.get(path)
    # A function that returns a result and does not mutate only uses the arrays that it overwrites as its workspace.
    works_by_changing = call.mutates or result.returns_nothing
    for path, values in arrays_left.items():
        if works_by_changing or is_buffer_or_gradient(path):
            result.changed[path] = values
    result.names = {path: snapshots.name_of(call.users_function, path) for path in result.changed}
    for path, leaf in after.leaves.items():
        if type(leaf) is plain_data.Record:
            result.unopened[path] = leaf.data
        elif path not in result.changed:
            result.unchanged[path] = leaf
    result.mutates = call.mutates
    result.was_prepared = call.was_prepared and not call.mutates


def _is_module_bookkeeping(path: Path, snapshot: Snapshot) -> bool:
    """Return whether it is something other than an array that a module notes about itself, such as `training`."""
    return snapshot.is_in_module(path) and path[-1] != "grad" and not snapshot.has_array_at(path)


@contextlib.contextmanager
def undone(call: Call) -> Iterator[None]:
    """Undo what the calls made inside do to arrays, so that a checked call starts from the state before them."""
    before = Snapshot(call.argument_sets[0], call.users_function)
    before.save(call.mutates)
    yield
    after = Snapshot(call.argument_sets[0], call.users_function)
    restore = before.restorer(filter(after.has_array_at, before.differences(after)))
    restore()


def host_copy(tree: Any) -> Any:
    """Return a copy on the host. Variants may share an output buffer, and would then agree with anything."""
    return trees.rebuilt(tree, _copy_if_possible)


def _copy_if_possible(leaf: Any) -> Any:
    try:
        if arrays.is_tensor(leaf):
            return leaf.detach().cpu().clone()
        if arrays.is_native(leaf):
            return leaf.copy()
        return copy.deepcopy(leaf)
    except Exception:
        return leaf
