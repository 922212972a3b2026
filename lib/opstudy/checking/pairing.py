"""Pair each part of a call's result with the same part of the right result: outputs, gradients and changes.

These functions compare no values. They raise Mismatch when one result has a part that the other lacks.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from opstudy.calling import arrays, snapshots, trees
from opstudy.calling.effects import Result
from opstudy.calling.failures import Mismatch
from opstudy.calling.snapshots import is_in_arguments
from opstudy.calling.trees import Path


class Kind(enum.Enum):
    OUTPUT = enum.auto()
    INPUT_GRADIENT = enum.auto()
    PARAMETER_GRADIENT = enum.auto()
    CHANGE = enum.auto()  # something that the call changed

    @property
    def is_gradient(self) -> bool:
        return self in (Kind.INPUT_GRADIENT, Kind.PARAMETER_GRADIENT)

    @property
    def is_output_or_input_gradient(self) -> bool:
        return self in (Kind.OUTPUT, Kind.INPUT_GRADIENT)


@dataclass(frozen=True)
class Part:
    """One leaf of a result, with the leaf that is expected in its place."""

    kind: Kind
    label: str  # starts each message about it: "gradient for `weight`: ". It is empty for a lone output
    actual: Any
    expected: Any


class PartMismatch(Mismatch):
    """Parts of one kind that both results have differ in more than their values, such as in number or shape."""

    def __init__(self, message: str, kind: Kind) -> None:
        super().__init__(message)
        self.kind = kind


def parts(result: Result, expected: Result, notes: list[str], with_output: bool = True) -> Iterator[Part]:
    """Yield all the parts to compare. Add to `notes` what is worth saying, though it is no fault."""
    if with_output and not _output_repeats_changes(result, expected):
        yield from _leaves_in_order(Kind.OUTPUT, "", result.output, expected.output)
    yield from _leaves_in_order(Kind.INPUT_GRADIENT, "gradient: ", result.gradients, expected.gradients)
    yield from _parameter_gradients(result.parameters, expected.parameters, notes)
    yield from _changes(result, expected, notes)


def _output_repeats_changes(result: Result, expected: Result) -> bool:
    """Return whether both calls returned None, so that their outputs only stand for what they changed."""
    return result.returns_nothing and expected.returns_nothing and bool(result.changed or expected.changed)


def _leaves_in_order(kind: Kind, label: str, actual: Any, expected: Any) -> Iterator[Part]:
    """Pair the leaves of two trees by name if both have names, and otherwise in their order.

    So a tuple may stand for a dict, but `{"min": a}` may not stand for `{"max": a}`.
    """
    actual_leaves, expected_leaves = trees.flatten(actual), trees.flatten(expected)
    count = len(expected_leaves)
    if len(actual_leaves) != count:
        raise PartMismatch(f"{label}returned {len(actual_leaves)} outputs, expected {count}", kind)
    if actual_leaves.keys() == expected_leaves.keys():
        actual_leaves = {path: actual_leaves[path] for path in expected_leaves}

    actual_names, expected_names = _key_names(actual_leaves), _key_names(expected_leaves)
    if any(actual_names) and any(expected_names) and actual_names != expected_names:
        actual_keys, expected_keys = list(filter(None, actual_names)), list(filter(None, expected_names))
        raise PartMismatch(f"{label}returned the keys {actual_keys}, expected {expected_keys}", kind)

    named_leaves = zip(expected_names, actual_leaves.values(), expected_leaves.values(), strict=True)
    for number, (name, actual_leaf, expected_leaf) in enumerate(named_leaves, start=1):
        yield Part(kind, label + _place_label(number, count, name), actual_leaf, expected_leaf)


def _key_names(paths: Iterable[Path]) -> list[str]:
    """Return each path's name without its positions. It is empty for a leaf that lies only in tuples and lists."""
    return [trees.name(tuple(key for key in path if isinstance(key, str))) for path in paths]


def _place_label(number: int, count: int, name: str) -> str:
    if count == 1:
        return ""
    if name:
        return f"output {number} of {count} ({name}): "
    return f"output {number} of {count}: "


def _parameter_gradients(actual: dict[str, Any], expected: dict[str, Any], notes: list[str]) -> Iterator[Part]:
    """Pair the parameters' gradients by name, and those with other names in their order."""
    if _are_regrouped(actual, expected):
        notes.append("its parameters have other shapes, so their gradients are timed and not checked")
        return
    under_other_names = (gradient for name, gradient in actual.items() if name not in expected)
    for name, expected_gradient in expected.items():
        gradient = actual[name] if name in actual else next(under_other_names, None)
        if expected_gradient is None:
            if _is_significant(gradient):
                raise Mismatch(f"a gradient for `{name}`, expected none")
        elif gradient is None:
            raise Mismatch(f"no gradient for `{name}`")
        else:
            yield Part(Kind.PARAMETER_GRADIENT, f"gradient for `{name}`: ", gradient, expected_gradient)


def _are_regrouped(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Return whether as many weights lie in tensors of other sizes, as when three projections are fused into one."""
    actual_sizes = sorted(gradient.numel() for gradient in actual.values() if gradient is not None)
    expected_sizes = sorted(gradient.numel() for gradient in expected.values() if gradient is not None)
    return sum(actual_sizes) == sum(expected_sizes) and actual_sizes != expected_sizes


def _changes(result: Result, expected: Result, notes: list[str]) -> Iterator[Part]:
    """Pair what the two calls changed.

    What the right call changed must change alike, and nothing else may change that both calls were given.
    """
    if not result.changed and not expected.changed:
        return
    unopened_paths = [*result.unopened, *expected.unopened]
    if any(path[: len(start)] == start for start in unopened_paths for path in [*result.changed, *expected.changed]):
        result, expected = result.opened(), expected.opened()
    leaves = result.unchanged | result.changed
    extra_paths = [path for path in result.changed if path not in expected.changed]
    # The right call has nothing at these paths. They may hold the same state under other names.
    unmatched_paths = [path for path in extra_paths if path not in expected.unchanged]

    for path, expected_leaf in expected.changed.items():
        if _is_excused(path, result, expected):
            continue
        name = expected.names[path]
        if path in leaves:
            yield from _changed_leaf(name, leaves[path], expected_leaf)
        elif _needs_counterpart(path, expected):
            counterpart = _counterpart(path, unmatched_paths, result, expected)
            if counterpart is not None:
                unmatched_paths.remove(counterpart)
                yield from _changed_leaf(name, leaves[counterpart], expected_leaf)
            elif _is_significant(expected_leaf):
                raise Mismatch(f"it does not change `{name}`")

    _judge_extra_changes(extra_paths, unmatched_paths, result, expected, notes)


def _is_excused(path: Path, result: Result, expected: Result) -> bool:
    """Return whether a change that the right call made need not be compared."""
    if not is_in_arguments(path) and (result.was_prepared or expected.was_prepared):
        return True  # a prepare step may have called the function, and so moved its buffers on
    return _is_output_in_place(path, expected) and _returns_new_arrays_instead(result, expected)


def _is_output_in_place(path: Path, result: Result) -> bool:
    """Return whether a leaf that a call changed is also its output, as `x` is in `x.relu_()` and in `x.sort()`."""
    return path in result.returned or (result.returns_nothing and is_in_arguments(path))


def _returns_new_arrays_instead(result: Result, expected: Result) -> bool:
    """Return whether a call gives as new arrays what the right call gave in place, as `x.relu()` does for `x.relu_()`.

    If it has `mutates=True` and the right call returns what it changed, it is meant to work in place too.
    """
    if result.changed or result.returns_nothing:
        return False
    return expected.returns_nothing or not result.mutates


def _needs_counterpart(path: Path, expected: Result) -> bool:
    """Return whether a variant must make this change somewhere, though it has nothing at that path.

    It need not copy what the right function sets up once for itself, such as a cached mask in a buffer.
    """
    return is_in_arguments(path) or path in expected.changed_by_every_call or expected.returns_nothing


def _counterpart(path: Path, unmatched_paths: list[Path], result: Result, expected: Result) -> Path | None:
    """Return the path at which a variant keeps the state that the right call has at `path`, or None.

    Two functions may close over `norm.running_mean` and `fused_norm.running_mean`. A name that ends alike is preferred,
    and otherwise they are paired in their order. Arguments are paired only with arguments.
    """
    candidates = [other for other in unmatched_paths if is_in_arguments(other) == is_in_arguments(path)]
    if not candidates or expected.changed[path] is None:
        return None
    name = expected.names[path]
    ending = name.partition(".")[2] or name
    for candidate in candidates:
        if result.names[candidate].endswith(ending):
            return candidate
    return candidates[0]


def _changed_leaf(name: str, actual: Any, expected: Any) -> Iterator[Part]:
    """Yield the part for one change, unless a call removed the leaf and the other left nothing that matters."""
    if actual is not None and expected is not None:
        yield Part(Kind.CHANGE, f"after the call, `{name}`: ", actual, expected)
    elif _is_significant(actual) or _is_significant(expected):
        raise Mismatch(f"after the call, only one of the two has `{name}`")


def _judge_extra_changes(
    extra_paths: list[Path], unmatched_paths: list[Path], result: Result, expected: Result, notes: list[str]
) -> None:
    """Raise Mismatch for a change that the right call shows to be wrong, or note one that it says nothing about.

    A right call that changes nothing and has no `mutates=True` does not forbid a variant to overwrite its input.
    """
    if not expected.changed:  # `x.relu_()` may then stand for `x.relu()`
        extra_paths = [path for path in extra_paths if not _is_output_in_place(path, result)]
    changes_are_specified = bool(expected.changed) or expected.mutates
    has_note = False
    for path in extra_paths:
        name = result.names[path]
        # An argument may gain an attribute, as a cache, but not an item.
        is_new_item = path in unmatched_paths and is_in_arguments(path) and not snapshots.is_in_attribute(path)
        if changes_are_specified and (path in expected.unchanged or is_new_item):
            raise Mismatch(f"it changes `{name}`, which should stay as it is")
        if is_in_arguments(path) and not expected.changed and not has_note:
            notes.append(f"it also changes `{name}`")
            has_note = True


def _is_significant(leaf: Any) -> bool:
    """Return whether it is neither None nor a tensor of zeros, since a gradient of zeros is as good as none."""
    if arrays.is_tensor(leaf):
        _, values = arrays.nonzeros(leaf)
        return values.size > 0
    return leaf is not None
