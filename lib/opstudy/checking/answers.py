"""The right result of a call, and how the parts of another result pair up with its parts."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opstudy.calling import arrays, trees
from opstudy.calling.effects import ARGUMENTS, Result
from opstudy.calling.failures import Mismatch
from opstudy.checking import tolerances
from opstudy.checking.tolerances import Leeway, Pair
from opstudy.spec import Function

_REAL_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class BadCheck(Exception):
    """A check whose answer is neither a pass nor a failure."""


@dataclass
class Findings:
    """How a result differs from the answer."""

    problem: str = ""
    failed: list[Pair] = field(default_factory=list)  # empty if more than values differ
    unchecked: list[str] = field(default_factory=list)  # why the result as a whole is not checked
    notes: list[str] = field(default_factory=list)

    @property
    def problem_is_in_gradient(self) -> bool:
        return self.problem.startswith("gradient")


@dataclass(frozen=True)
class Answer:
    """`dtypes` gives, by the id of each floating leaf of `result`, the dtype in which it is due."""

    result: Result
    check: str | Function
    dtypes: Mapping[int, str] = field(default_factory=dict)

    @functools.cached_property
    def rounded(self) -> Any:
        """The output, in the dtypes that are due."""
        return trees.rebuilt(self.result.output, self._rounded)

    def _rounded(self, leaf: Any) -> Any:
        return arrays.cast(leaf, self.dtypes[id(leaf)]) if id(leaf) in self.dtypes else leaf

    @property
    def is_blank(self) -> bool:
        """Whether it is empty or all NaN, so that any such result would pass."""
        own = self.result
        found = [leaf for leaf in trees.leaves((own.output, own.gradients, own.changed)) if leaf is not None]
        values = (arrays.to_numpy(part) for leaf in found for part in arrays.dense_parts(leaf))
        return all(not x.size or (x.dtype.kind in "fc" and np.isnan(x.flat[0]) and np.isnan(x).all()) for x in values)

    def findings(self, result: Result, leeway: Leeway = Leeway()) -> Findings:  # noqa: B008
        found = Findings()
        is_custom = callable(self.check) and not leeway.tolerance
        try:
            if is_custom and not (result.returns_nothing and self.result.returns_nothing and result.output is None):
                found.problem = self._ask(trees.on_host(result.output), self.rounded)
            for label, leaf, due, rule in self._parts(result, found, with_output=not is_custom):
                self._judge(found, label, leaf, due, rule, leeway, is_custom)
        except Mismatch as mismatch:
            found.problem, found.failed = found.problem or str(mismatch), []
        return found

    def pairs(self, result: Result, *, outputs_only: bool = False) -> Iterator[Pair]:
        """The numbers that both have. `outputs_only` keeps the output and the inputs' gradients."""
        for label, leaf, due, rule in self._parts(result, Findings()):
            if not outputs_only or "`" not in label:
                found = tolerances.pairs(label, leaf, due, self.dtypes.get(id(due), ""), rule)
                yield from (pair for pair in found if {pair.actual.dtype.kind, pair.expected.dtype.kind} <= {*"biufc"})

    def _judge(self, found: Findings, label: str, leaf: Any, due: Any, rule: str, leeway: Leeway, ask: bool) -> None:
        if not (trees.is_plain(leaf) and trees.is_plain(due)):
            kind = type(due if trees.is_plain(leaf) else leaf).__name__
            found.unchecked += [] if leaf is due and callable(leaf) else [f"{label}a {kind} cannot be opened"]
        elif ask and label.startswith("gradient"):
            problem = self._ask(trees.on_host(leaf), self._rounded(due))
            found.problem = found.problem or (problem and label + problem)
        else:
            try:
                pairs = tolerances.pairs(label, leaf, due, self.dtypes.get(id(due), ""), rule)
                problems = [(problem, pair) for pair in pairs if (problem := pair.problem(leeway))]
            except (TypeError, ValueError, RuntimeError) as error:
                found.unchecked.append(f"{label}a {type(leaf).__name__} cannot be compared ({error})")
                return
            if problems and not (ask and self._accepts(leaf, due)):
                found.problem = found.problem or problems[0][0]
                found.failed += [pair for _, pair in problems]

    def _ask(self, actual: Any, expected: Any) -> str:
        assert callable(self.check)
        try:
            answer = self.check(actual, expected)
        except AssertionError as error:
            return str(error).strip() or "the check failed"
        if answer is not None and not (arrays.dtype_name(answer) == "bool" and arrays.to_numpy(answer).size == 1):
            raise BadCheck(f"check must return True, False or None, not a {type(answer).__name__}")
        return "" if answer is None or answer else "the check returned False"

    def _accepts(self, leaf: Any, due: Any) -> bool:
        """A check that was written for the output may suit what the call changed, too."""
        try:
            return not self._ask(trees.on_host(leaf), self._rounded(due))
        except Exception:
            return False

    def _parts(self, result: Result, found: Findings, with_output: bool = True) -> Iterator[tuple[str, Any, Any, str]]:
        """A label, the result's leaf, the answer's, and the rule. All but outputs are sums, even if those are exact."""
        due, rule = self.result, self.check if isinstance(self.check, str) else "scaled"
        if with_output and not (result.returns_nothing and due.returns_nothing and (due.changed or result.changed)):
            yield from ((*part, rule) for part in _in_order("", result.output, due.output))
        yield from ((*part, "scaled") for part in _in_order("gradient: ", result.gradients, due.gradients))
        yield from ((*part, "scaled") for part in parameter_gradients(result, due, found))
        yield from ((*part, rule if rule == "exact" else "scaled") for part in _changes(result, due, found))


def _in_order(label: str, actual: Any, expected: Any) -> Iterator[tuple[str, Any, Any]]:
    """Leaves are paired by name where both have names, and otherwise in their order."""
    found, due = trees.flatten(actual), trees.flatten(expected)
    if len(found) != len(due):
        raise Mismatch(f"{label}returned {len(found)} outputs, expected {len(due)}")
    found = {path: found[path] for path in due} if found.keys() == due.keys() else found
    own_names, names = ([trees.name(tuple(k for k in path if isinstance(k, str))) for path in x] for x in (found, due))
    if any(own_names) and any(names) and own_names != names:
        raise Mismatch(f"{label}returned the keys {[*filter(None, own_names)]}, expected {[*filter(None, names)]}")
    for position, (name, leaf, wanted) in enumerate(zip(names, found.values(), due.values(), strict=True), 1):
        place = f"output {position} of {len(due)}{f' ({name})' * bool(name)}: " * (len(due) > 1)
        yield label + place, leaf, wanted


def parameter_gradients(result: Result, due: Result, found: Findings) -> Iterator[tuple[str, Any, Any]]:
    """Parameters are paired by name, and those with other names in their order."""
    sizes, due_sizes = ([g.numel() for g in x.parameters.values() if g is not None] for x in (result, due))
    if sum(sizes) == sum(due_sizes) and sorted(sizes) != sorted(due_sizes):  # as when projections are fused into one
        found.notes.append("its parameters have other shapes, so their gradients are timed and not checked")
        return
    renamed = (gradient for name, gradient in result.parameters.items() if name not in due.parameters)
    for name, expected in due.parameters.items():
        gradient = result.parameters[name] if name in result.parameters else next(renamed, None)
        if gradient is not None and expected is not None:
            yield f"gradient for `{name}`: ", gradient, expected
        elif expected is not None:
            raise Mismatch(f"no gradient for `{name}`")
        elif _holds_something(gradient):
            raise Mismatch(f"a gradient for `{name}`, expected none")


def _changes(result: Result, due: Result, found: Findings) -> Iterator[tuple[str, Any, Any]]:
    """What the answer's call changed must change alike, and nothing else that both calls were given."""
    # A function that works in place does what one that returns a new array does.
    in_place = [x.returned | {p for p in x.changed if p[0] == ARGUMENTS and x.returns_nothing} for x in (result, due)]
    is_pure = not result.changed and not result.returns_nothing and (due.returns_nothing or not result.mutates)
    own = result.unchanged | result.changed
    others = [path for path in result.changed if path not in due.changed]
    strangers = [path for path in others if path not in due.unchanged]
    for path, expected in due.changed.items():
        name = due.names[path]
        if (is_pure and path in in_place[1]) or (path[0] != ARGUMENTS and (result.was_prepared or due.was_prepared)):
            continue
        partner = path
        if path not in own and (path[0] == ARGUMENTS or path in due.lasting or due.returns_nothing):
            alike = [each for each in strangers if each[0] == path[0]]
            named = [each for each in alike if result.names[each].endswith(name.partition(".")[2] or name)]
            if alike and expected is not None:
                strangers.remove(partner := (named or alike)[0])
            elif _holds_something(expected):
                raise Mismatch(f"it does not change `{name}`")
        if own.get(partner) is not None and expected is not None:
            yield f"after the call, `{name}`: ", own[partner], expected
        elif partner in own and (_holds_something(own[partner]) or _holds_something(expected)):
            raise Mismatch(f"after the call, only one of the two has `{name}`")
    for path in (path for path in others if due.changed or path not in in_place[0]):
        is_new_item = path in strangers and path[0] == ARGUMENTS and trees.Attribute not in map(type, path)
        if (due.changed or due.mutates) and (path in due.unchanged or is_new_item):
            raise Mismatch(f"it changes `{result.names[path]}`, which should stay as it is")
        if path[0] == ARGUMENTS and not due.changed and not any(" also changes " in note for note in found.notes):
            found.notes.append(f"it also changes `{result.names[path]}`")


def _holds_something(leaf: Any) -> bool:
    """A gradient of zeros is as good as none."""
    return leaf is not None and not (arrays.is_tensor(leaf) and not arrays.nonzeros(leaf)[1].size)


def from_reference(run: Callable[[Callable[[Any], Any]], Result], given: list[Any], check: str | Function) -> Answer:
    """`run` calls the reference with its arrays changed. They are widened, and its results are due in their dtype."""
    precisions = list(dict.fromkeys(arrays.dtype_name(leaf) for leaf in given if arrays.is_floating(leaf)))
    wide = native = run(_widened)
    if len(precisions) > 1:  # only the reference knows which of several precisions comes out
        try:
            native = run(lambda leaf: leaf)
        except RuntimeError:  # a module need not take inputs of another precision than its own
            native = wide

    def due(dtype: str) -> str:
        if not precisions or dtype in precisions or dtype not in ("float64", "complex128"):
            return dtype
        if dtype == "complex128":
            return dtype if "float64" in precisions else "complex32" if precisions == ["complex32"] else "complex64"
        return _REAL_PARTS.get(precisions[0], precisions[0])

    values, like = (trees.flatten((x.output, x.gradients, x.parameters, x.changed)) for x in (wide, native))
    floating = {path: leaf for path, leaf in values.items() if arrays.is_floating(leaf)}
    return Answer(wide, check, {id(x): due(arrays.dtype_name(like.get(path, x))) for path, x in floating.items()})


def _widened(leaf: Any) -> Any:
    if not arrays.is_floating(leaf):
        return leaf
    return arrays.cast(leaf, "complex128" if arrays.dtype_name(leaf).startswith("complex") else "float64")
