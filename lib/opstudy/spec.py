"""What a comparison is made of: variants, cases, operations and presets."""

import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from opstudy.errors import UsageError, require_choice, require_flag

Function = Callable[..., Any]
Case = dict[str, Any]

CONTROL = "(control)"  # the baseline, timed a second time under another name
NOT_CHECKED = "not checked"  # the status of a row that was timed, though no check could have failed it
JUDGED = ("ok", NOT_CHECKED)  # the statuses that get a verdict
PASSES_PER_STRETCH = 4  # consecutive passes that share a process, and give one value in the statistics
CACHES = ("warm", "cold")
RULES = ("scaled", "relative", "exact")
# The kinds of variation that `vary=` chooses from, each with the words that follow "wrong for".
VARIATIONS = {
    "memory": "new memory that holds NaN",
    "sizes": "other sizes",
    "weights": "other weights",
    "strides": "other strides",
    "large": "large values",
    "signs": "values of one sign",
    "shifted": "shifted values",
    "tiny": "tiny values",
    "zeros": "a row of zeros",
    "booleans": "flipped booleans",
    "integers": "repeated integers",
    "ties": "ties",
    "dims": "one more leading dim",
    "calls": "several calls in a row",
    "nan": "NaN or infinity in the input",
}
# The most that one comparison takes. That is far above real use: at the quick preset, a row takes at least 0.2 s.
_LIMITS = {"cases": 10_000, "variants": 1_000, "rows": 100_000}
_AMBIGUOUS_ITEM = re.compile(r"""|[-+.\d][-+.\de]*|True|False|None|nan|-?inf|.*[,()'"].*""")


@dataclass(frozen=True)
class Variant:
    """A way to compute the operation, with what it needs.

    >>> Variant(take, prepare=lambda table, rows: (np.ascontiguousarray(table), rows))
    """

    function: Function | None = None  # or a torch.nn.Module
    _: KW_ONLY
    prepare: Function | None = None  # untimed: returns new arguments, or the function to time
    mutates: bool = False  # it changes its arguments, so each call gets a fresh copy, untimed
    autocast: Any = None  # torch.bfloat16 or torch.float16, to run the forward pass under torch.autocast
    tolerance: float | None = None  # the error that it may have, relative to the output's scale
    check: str | Function | None = None  # in place of the comparison's, for this variant alone
    needs: Sequence[str] = ()  # modules; without one the variant is `unsupported`
    devices: Sequence[str] = ()  # the kinds of device that it runs on; empty for all
    memory: Callable[..., float] | None = None  # arguments -> bytes; over the budget the variant is `skipped`
    isolated: bool = False  # run in workers that no other variant uses
    env: Mapping[str, str | None] = field(default_factory=dict)  # variables for its workers; None clears one
    python: str | os.PathLike | None = None  # another interpreter for its workers
    revision: str | None = None  # a git revision, against whose files its workers run
    probe: Function | None = None  # (function, *arguments) -> a dict to store; untimed, in each worker
    paste: str = ""  # the line that a report tells readers to paste
    advice: str = ""  # what a report's headline says in place of "Use <name>"

    def __post_init__(self) -> None:
        self._validate_functions()
        self._validate_names("needs")
        self._validate_names("devices")
        self._validate_types()
        self._validate_precision()
        if self.revision == "":
            raise UsageError('a Variant\'s revision is empty; name one, such as "HEAD" or "main"')
        if self.revision and not self.paste:  # the source in the working tree is not what is timed
            object.__setattr__(self, "paste", f"# The code as it stood at the git revision {self.revision!r}.")

    def _validate_functions(self) -> None:
        if self.function is None and self.prepare is None:
            raise UsageError("a Variant needs a function, or a prepare step that returns one")
        for name in ("function", "prepare", "memory", "probe"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise UsageError(f"a Variant's {name} must be callable, not {type(value).__name__}")
        if isinstance(self.function, type) and hasattr(self.function, "named_parameters"):  # torch may not be imported
            raise UsageError(f"a variant must be a module, such as {self.function.__name__}(...), and not its class")

    def _validate_names(self, field_name: str) -> None:
        """Raise unless the field is a list of names. One name alone becomes such a list."""
        names = getattr(self, field_name)
        if isinstance(names, str):
            object.__setattr__(self, field_name, (names,))
        elif not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"a Variant's {field_name} must be a list of names, not {names!r}")

    def _validate_types(self) -> None:
        require_flag("a Variant's mutates", self.mutates)
        require_flag("a Variant's isolated", self.isolated)
        for name in ("paste", "advice", "revision"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise UsageError(f"a Variant's {name} must be text, not {type(value).__name__}")
        if not isinstance(self.env, Mapping) or not all(isinstance(key, str) for key in self.env):
            raise UsageError(f"a Variant's env must be a dict of names and values, not {self.env!r}")
        if not isinstance(self.python, str | os.PathLike | None):
            raise UsageError(f"a Variant's python must be the path of an interpreter, not {self.python!r}")

    def _validate_precision(self) -> None:
        """Raise if `check`, `tolerance` or `autocast` is invalid. A dtype for `autocast` is stored by its name."""
        if self.check is not None and not callable(self.check):
            require_choice("check", self.check, RULES)
        if self.check is not None and self.tolerance is not None:
            raise UsageError("a Variant takes a check or a tolerance, not both")
        if self.tolerance is not None:
            is_number = isinstance(self.tolerance, int | float) and not isinstance(self.tolerance, bool)
            if not (is_number and 0 < self.tolerance < 1):
                raise UsageError(f"a Variant's tolerance is a fraction between 0 and 1, not {self.tolerance!r}")
        if self.autocast is not None:
            object.__setattr__(self, "autocast", as_label(self.autocast))
            require_choice("autocast dtype", self.autocast, ["bfloat16", "float16"])


@dataclass(frozen=True)
class EdgeCase:
    """An input that is checked and not timed, for when a plain tuple of arguments does not say enough.

    >>> EdgeCase((torch.zeros(3),), backward=True, upstream=torch.ones(3))
    """

    arguments: tuple | Callable[[], tuple]  # or a function that builds them in the worker
    _: KW_ONLY
    backward: bool | None = None  # whether to check the gradient too; by default, as the comparison does
    upstream: Any = None  # the gradient that flows in; seeded noise by default
    check: str | Function | None = None  # in place of the comparison's


class Pool(tuple):
    """An argument that takes the next of these values on each call, so that no call finds its rows in the cache.

    >>> def setup(rows):
    ...     return np.ones((rows, 50)), Pool(np.random.randint(rows, size=(64, 1000)))
    """

    def __new__(cls, values: Iterable[Any]) -> "Pool":
        pool = super().__new__(cls, values)
        if not pool:
            raise UsageError("a Pool needs at least one value")
        return pool


@dataclass(frozen=True)
class Op:
    """An operation: its rivals (the first is the baseline), its reference, its inputs and its edge cases.

    >>> gelu = Op("GELU", reference=exact_gelu, setup=lambda n: (torch.randn(n),), cases=grid(n=[1000]))
    >>> compare({"erf": by_erf, "tanh": by_tanh}, op=gelu)
    """

    name: str
    _: KW_ONLY
    setup: Function
    variants: Mapping[str, Any] = field(default_factory=dict)  # functions become Variants
    reference: Function | None = None
    check: str | Function = "scaled"
    cases: Sequence[Case] = ({},)
    edge_cases: Mapping[str, tuple | EdgeCase] = field(default_factory=dict)
    gradient_cases: Mapping[str, EdgeCase] = field(default_factory=dict)  # edge cases for backward=True
    footprint: Callable[..., float] | None = None  # case -> bytes that a worker needs; refuses a bad case
    reads_all_input: bool = True  # a gather reads only as much as it writes

    def __post_init__(self) -> None:
        variants = {}
        for name, variant in self.variants.items():
            variants[name] = variant if isinstance(variant, Variant) else Variant(variant)
        object.__setattr__(self, "variants", variants)

    def only(self, *names: str) -> "Op":
        """Return the operation with only these rivals. With no names, it has none.

        >>> compare({"mine": my_cummax}, op=ops.cummax.only("torch.cummax"))
        """
        for name in names:
            require_choice("variant", name, self.variants)
        return replace(self, variants={name: self.variants[name] for name in names})


@dataclass(frozen=True)
class Preset:
    """How much to measure. docs/method.md explains workers, passes, rounds and blocks."""

    workers: int
    rounds: int  # in each pass
    least_rounds: int  # that a slow variant takes part in, in a worker's first pass
    block_seconds: float
    retries: int  # of a case that another process disturbed
    memory_gib: float  # for one process's data
    passes: int = 1  # over all the cases, in each worker
    more_workers: int = 0  # the extra ones, for cases whose verdict is still open
    allowance: float = 0  # the seconds that a variant may cost on one case, in all of a worker's later passes
    slow_seconds: float = 0.015  # what a variant gets in each pass, if one call outlasts a block
    sustained_seconds: float = 0  # what a comparison spends on sustained runs, unless they find something

    @property
    def seconds(self) -> float:
        """How long a variant with short calls is timed for, in each case and worker."""
        return self.passes * self.rounds * self.block_seconds

    def for_pass(self, number: int, build_seconds: float = 0) -> "Preset":
        """Return the preset for one pass over a case that took `build_seconds` to build for each variant.

        A case that is slow to build gets few passes, so each times it for longer, up to half its building time.
        """
        seconds = min(build_seconds / 2, self.allowance)
        affordable_rounds = int(seconds / self.block_seconds / 2)  # a round costs about two blocks
        rounds = min(max(self.rounds, affordable_rounds), self.rounds * self.passes)
        least_rounds = self.least_rounds if number == 0 else 1
        return replace(self, rounds=rounds, least_rounds=least_rounds, slow_seconds=max(self.slow_seconds, seconds))

    def in_one_pass(self) -> "Preset":
        """Return the preset with all of a worker's rounds in one pass, in blocks four times as long.

        This is for where a new process is slow to start.
        """
        if self.passes == 1:
            return self
        return replace(self, passes=1, rounds=self.rounds * self.passes, block_seconds=4 * self.block_seconds)


PRESETS = {
    "smoke": Preset(workers=1, rounds=3, least_rounds=1, block_seconds=0.004, retries=0, memory_gib=2.5),
    "quick": Preset(
        workers=4,
        passes=4,
        more_workers=4,
        rounds=3,
        least_rounds=3,
        block_seconds=0.001,
        allowance=0.05,
        slow_seconds=0.004,
        sustained_seconds=1,
        retries=2,
        memory_gib=2.5,
    ),
    "full": Preset(
        workers=10,
        passes=12,
        more_workers=10,
        rounds=3,
        least_rounds=3,
        block_seconds=0.002,
        allowance=0.4,
        sustained_seconds=10,
        retries=2,
        memory_gib=8,
    ),
}


def as_label(value: Any) -> Any:
    """Return a case's value as it is stored: a dtype by its name, and a tuple as text.

    >>> as_label(torch.float16), as_label((8, 16))
    ('float16', '8x16')
    """
    torch = sys.modules.get("torch")  # no value is a torch.dtype unless torch has been imported
    if torch and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        dtype = np.dtype(value)
        return dtype.name if dtype.isnative and not dtype.names else str(dtype)  # these others share their names
    if isinstance(value, tuple):
        return _tuple_as_label(value)
    if isinstance(value, np.generic):
        return value.item()
    return value


def _tuple_as_label(value: tuple) -> str | tuple:
    """Return a shape as "8x16", and other scalars as "(a, 0.5)". A tuple of anything else is returned as it is."""
    items = [as_label(item) for item in value]
    if not all(isinstance(item, bool | int | float | str | None) for item in items):
        return value
    texts = list(map(_item_as_text, value))
    if items and all(type(item) is int and item >= 0 for item in items):
        return "x".join(texts)
    return f"({', '.join(texts)})"


def _item_as_text(item: Any) -> str:
    """Write one item of a tuple. A text gets quotes if it would read as a number, or as several items."""
    if isinstance(item, str) and _AMBIGUOUS_ITEM.fullmatch(item):
        return repr(str(item))
    return str(as_label(item))


def require_within_limit(what: str, count: int) -> None:
    """Raise if one comparison cannot take this many "cases", "variants" or "rows"."""
    if count > _LIMITS[what]:
        raise _limit_error(what, f"{count:,}")


def limited(what: str, values: Iterable[Any]) -> list[Any]:
    """Return the values as a list, or raise if there are too many. An endless iterator is refused too."""
    if isinstance(values, Sized):
        require_within_limit(what, len(values))
    limit = _LIMITS[what]
    first_values = list(itertools.islice(values, limit + 1))
    if len(first_values) > limit:
        raise _limit_error(what, f"over {limit:,}")
    return first_values


def _limit_error(what: str, amount: str) -> UsageError:
    return UsageError(
        f"that is {amount} {what}, and one comparison takes at most {_LIMITS[what]:,}; split it into several"
    )


def grid(**axes: Iterable[Any]) -> list[Case]:
    """Return a case for every combination of the values. A single value needs no list.

    >>> grid(a=[1, 2], b=3)
    [{'a': 1, 'b': 3}, {'a': 2, 'b': 3}]
    """
    values_by_axis = []
    for axis in axes.values():
        if isinstance(axis, str) or not isinstance(axis, Iterable):
            values_by_axis.append([axis])
        else:
            values_by_axis.append(limited("cases", axis))
    require_within_limit("cases", math.prod(map(len, values_by_axis)))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*values_by_axis)]
