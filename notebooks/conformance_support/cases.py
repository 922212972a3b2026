"""What each operation is tried on.

A case holds its arguments as source text, so that the worker and the repro script build them from the same words.
"""

import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance_support import calls, inputs
from opstudy import EdgeCase, UsageError
from opstudy.errors import require_choice

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int32", "int64")
DTYPES = (*FLOATS, *INTEGERS)

# Kernels change their method at such sizes: a vector, a block, a tile.
_LENGTHS = [edge + step for edge in (16, 256, 1024, 4096) for step in (-1, 0, 1)]
_PAST_EDGES = _LENGTHS[2::3]
_LAYOUTS = {
    "contiguous": "{}",
    "transposed": "transposed({})",
    "with gaps": "spaced({})",
    "broadcast": "broadcast({})",
    "along dim 0": "{}.T.contiguous()",
}


@dataclass(frozen=True)
class Case:
    """One call on one input.

    >>> Case("cummax", "float32", "ties", "torch.ones(3, dtype=dtype), -1").build()
    ('cummax', tensor([1., 1., 1.]), -1)
    """

    call: str
    dtype: str
    label: str
    arguments: str  # source text, in which `dtype` and the functions of inputs.py are defined
    backward: bool = False

    @property
    def operation(self) -> str:
        return calls.CALLS[self.call].operation

    @property
    def name(self) -> str:
        return f"{self.call}, {self.dtype}, {self.label}" + ", gradient" * self.backward

    @property
    def source(self) -> str:
        return ", ".join([self.arguments, *map(repr, calls.CALLS[self.call].fixed)])

    def is_out_of_range(self) -> bool:
        """Whether the right answer is a refusal."""
        try:
            calls.reference(*self.build())
        except IndexError:
            return True
        return False

    def build(self) -> tuple:
        """The call's name, and then its arguments, on the CPU."""
        names = vars(inputs) | {"inf": math.inf, "nan": math.nan, "dtype": getattr(torch, self.dtype)}
        return self.call, *eval(f"({self.source},)", names)


OUT_OF_RANGE = Case("index_select", "float32", "row out of range", "noise(5, 3, dtype=dtype), 0, torch.tensor([5])")


def select(
    preset: str,
    operations: Sequence[str] | None = None,
    dtypes: Sequence[str] | None = None,
    *,
    compiled: bool = False,
    huge: bool = False,
    extra: Sequence[Case] = (),
) -> list[Case]:
    """Your `extra` cases, and then a preset's, the small ones first. Compiling is slow, so `compiled` gives few."""
    spelt = {name.replace(" ", "_"): name for name in calls.OPERATIONS}  # a space would end a PARAMS value
    operations = [spelt.get(name, name) for name in operations or calls.OPERATIONS]
    for operation in operations:
        require_choice("operation", operation, calls.OPERATIONS)
    for dtype in dtypes or ():
        require_choice("dtype", dtype, DTYPES)
    # On some devices an index out of range spoils every later call, so it comes last.
    cases = _for_compiling() if compiled else [*_special(), *_sweep(preset), *(_huge() if huge else ()), OUT_OF_RANGE]
    chosen = [case for case in cases if case.operation in operations and case.dtype in (dtypes or DTYPES)]
    if not chosen:
        raise UsageError(f"there is no case of {', '.join(operations)} in {', '.join(dtypes or DTYPES)}")
    for case in extra:
        _require_usable(case)
        if sum(other.name == case.name for other in [*extra, *chosen]) > 1:
            raise UsageError(f"two cases are named {case.name!r}; give yours another label")
    return [*extra, *chosen]


def as_options(cases: Sequence[Case]) -> dict[str, Any]:
    """The keywords with which `compare` checks these cases and times nothing."""
    edge_cases = {
        case.name: EdgeCase(case.build, backward=case.backward, check=calls.CALLS[case.call].check) for case in cases
    }
    return {"cases": [], "edge_cases": edge_cases, "reference": calls.reference, "timeout": 180}


def _require_usable(case: Case) -> None:
    """A slip in a case of your own must not count against the back end."""
    require_choice("call", case.call, calls.CALLS)
    require_choice("dtype", case.dtype, DTYPES)
    try:
        _, *arguments = case.build()
        inspect.signature(calls.CALLS[case.call].reference).bind(*arguments)
    except Exception as error:
        raise UsageError(f"the arguments of {case.name!r} cannot be used: {type(error).__name__}: {error}") from None
    if getattr(arguments[0], "dtype", None) != getattr(torch, case.dtype):
        raise UsageError(f"the first argument of {case.name!r} must be a {case.dtype} tensor; give it dtype=dtype")


def _sweep(preset: str) -> Iterator[Case]:
    contiguous, strided = {
        "smoke": ([17, 257], [17]),
        "quick": (_LENGTHS, _PAST_EDGES),
        "full": (_LENGTHS, _LENGTHS),
    }[preset]
    for length in contiguous:
        for layout in _LAYOUTS if length in strided else ["contiguous"]:
            with_gradient = length in strided and (layout == "contiguous" or preset == "full")
            for dtype in DTYPES if preset != "smoke" or (length, layout) == (17, "contiguous") else ["float32"]:
                for case in _at(length, layout, dtype):
                    yield case
                    if with_gradient and _has_gradient(case):
                        yield replace(case, backward=True)


def _for_compiling() -> list[Case]:
    """Each call in each dtype, at lengths that take turns; then float32 strided, and with its gradient."""
    lengths = dict(zip(DTYPES, [4097, 1025, 255, 17, 1023, 257], strict=True))
    plain = [case for dtype, length in lengths.items() for case in _one_of_each(length, "contiguous", dtype)]
    strided = _one_of_each(15, "transposed", "float32")
    gradients = [replace(case, backward=True) for case in strided if _has_gradient(case)]
    masked = [case for case in _special() if case.dtype == "float32" and case.label in ("masked row", "NaN")]
    return [*masked, *gradients, *plain]


def _one_of_each(length: int, layout: str, dtype: str) -> list[Case]:
    first: dict[str, Case] = {}
    for case in _at(length, layout, dtype):
        first.setdefault(case.operation, case)
    return list(first.values())


def _has_gradient(case: Case) -> bool:
    return case.dtype in FLOATS and case.operation not in ("argsort", "random numbers")


def _at(length: int, layout: str, dtype: str) -> Iterator[Case]:
    """Every call at one length, in one layout."""
    lay, dim = _LAYOUTS[layout].format, 0 if layout == "along dim 0" else -1

    def case(call: str, arguments: str, detail: str = "") -> Case:
        return Case(call, dtype, ", ".join(filter(None, [f"length {length}", layout, detail])), arguments)

    def made(builder: str, *shape: int, more: str = "") -> str:
        return f"{builder}({', '.join(map(str, shape or (3, length)))}, dtype=dtype{more})"

    def rows(builder: str, more: str = "") -> str:
        return f"{lay(made(builder, more=more))}, {dim}"

    if dtype in FLOATS:
        yield case("softmax", rows("noise", ", spread=4"))
        yield case("safe_softmax", f"{lay('padded(' + made('noise', more=', spread=4') + ')')}, {dim}")
        yield case("log_softmax", rows("noise", ", spread=4"))
    yield case("cummax", rows("drifting", ", slope=1"))
    yield case("cummin", rows("drifting", ", slope=-1"))
    yield case("cumsum", rows("noise"))
    yield case("sort", rows("distinct"))
    yield case("sort", rows("tied") + ", True, True", "stable and descending")
    yield case("argsort", rows("distinct") + ", True", "descending")
    yield case("argsort", rows("tied") + ", False, True", "stable")
    yield case("topk", rows("distinct") + ", 5", "5 largest")
    yield case("topk", rows("distinct") + f", {length - 1}, False", "all but the largest")
    yield case("index_select", rows("noise") + f", torch.randint({length}, ({length},))")
    if dim == 0:  # the rest take no dim
        return
    if dtype in FLOATS:
        yield case("bmm", f"{lay(made('noise', 2, 3, length))}, {lay(made('noise', 2, length, 5))}", "inner")
        yield case("bmm", f"{lay(made('noise', 2, length, 7))}, {lay(made('noise', 2, 7, 5))}", "outer")
        # Sharp weights or equal queries make a key's gradient a sum that cancels, beyond what 16 bits can hold.
        queries, keys = made("noise", 1, 2, 5, 8, more=", spread=1"), made("noise", 1, 2, length, 8)
        if layout == "broadcast":  # the heads share their keys and values
            keys = f"{keys}[:, :1].expand(-1, 2, -1, -1)"
        else:
            queries, keys = lay(queries), lay(keys)
        yield case("attention", f"{queries}, {keys}, {keys}")
    if layout != "broadcast":  # nothing can be written to such a tensor
        draws = ["rand", "randn"] if dtype in FLOATS else ["randint"]
        fills = ["fill_uniform", "fill_normal", "fill_bernoulli"] if dtype in FLOATS else []
        for call in draws + fills if layout == "contiguous" else fills:
            yield case(call, lay(made("torch.zeros", 8, length)))


def _special() -> Iterator[Case]:
    """Inputs on which some back end has been wrong, and their relatives."""

    def each(names: str, dtypes: Sequence[str], table: dict[str, str], backward: bool = False) -> Iterator[Case]:
        for label, arguments in table.items():
            yield from (Case(name, dtype, label, arguments, backward) for name in names.split() for dtype in dtypes)

    def line(values: str, rest: str = "") -> str:
        return f"torch.tensor({values}, dtype=dtype), -1{rest}"

    softmaxes, scans = "softmax safe_softmax log_softmax", "cummax cummin"
    yield from each(
        softmaxes,
        FLOATS,
        {
            "masked row": line("[[-inf, -inf], [0, 1]]"),
            "NaN in a masked row": line("[-inf, nan, -inf]"),
            "positive infinity": line("[inf, 1, 2]"),
            "large values": line("[1000, 1004]"),
            "large values along dim 0": "torch.full((64, 64), 200, dtype=dtype), 0",
            "odd width": "torch.zeros(2, 513, dtype=dtype), -1",
            "long sum": "torch.zeros(1, 4096, dtype=dtype), -1",
            "a vocabulary": "noise(1, 50_000, dtype=dtype), -1",
            "transposed": "torch.arange(12).to(dtype).reshape(3, 4).T, -1",
        },
    )
    yield from each("softmax safe_softmax", FLOATS, {"exact zeros": line("[0, 0, -6e4, -inf]")})
    yield from each("safe_softmax", FLOATS, {"masked row": line("[[-inf, -inf], [0, 0]]")}, backward=True)
    yield from each(
        f"{softmaxes} {scans} cumsum sort argsort",
        ["float32"],
        {"empty axis": "torch.zeros(3, 0, dtype=dtype), -1", "0-d": line("2")},
    )
    yield from each(
        scans,
        FLOATS,
        {
            "NaN": line("[1, 3, nan, 5, nan, 4]"),
            "infinities": line("[[-inf, -inf, -3, -5], [inf, inf, 3, 5]]"),
            "signed zeros": line("[0.0, -0.0, 0.0]"),
        },
    )
    yield from each(scans, DTYPES, {"ties": line("[1, 1, 1]")})
    yield from each(scans, FLOATS, {"one value, many times": line("[[2, 1, 2, 3, 0], [1, 2, 1, 0, 3]]")}, backward=True)
    for dtype, bits in {"int32": 24, "int64": 53}.items():  # where a float32 and a float64 stop counting
        big = f"[2**{bits} + 1, 2**{bits}, 2**{bits} + 3, 2**{bits} + 2]"
        yield from each(f"{scans} cumsum sort argsort", [dtype], {"large integers": line(big)})
        yield from each("topk", [dtype], {"large integers": line(big, ", 3")})
        yield from each("index_select", [dtype], {"large integers": line(big, ", torch.tensor([2, 0])")})
    yield from each("cumsum", FLOATS, {"long sum": "torch.ones(4096, dtype=dtype), -1"})
    yield from each("cumsum", FLOATS, {"NaN and infinities": line("[[1, nan, 2], [inf, 1, -inf]]")})
    yield from each("sort argsort", DTYPES, {"17 falling": "torch.arange(17, 0, -1).to(dtype), -1"})
    yield from each("sort argsort", FLOATS, {"NaN": line("[1, nan, -inf, inf, 0]")})
    yield from each("topk", FLOATS, {"NaN": line("[1, nan, -inf, inf, 0]", ", 3")})
    table = "transposed(torch.arange(6).to(dtype).reshape(2, 3)), 0"
    yield from each("index_select", DTYPES, {"Fortran order": f"{table}, torch.tensor([1, 0])"})
    yield from each("index_select", ["float32"], {"no rows": f"{table}, torch.zeros(0, dtype=torch.int64)"})
    yield from each(
        "bmm", FLOATS, {"long sum": "torch.ones(1, 2, 4096, dtype=dtype), torch.ones(1, 4096, 2, dtype=dtype)"}
    )
    heads = ", ".join(["noise(2, 2, 17, 16, dtype=dtype, spread=1)"] * 3)
    attentions = {
        "permuted": ", ".join(["noise(84, 3, 3, 64, dtype=dtype, spread=1).permute(0, 2, 1, 3)"] * 3),
        "causal": f"{heads}, None, True",
        "masked row": f"{heads}, torch.ones(17, 17, dtype=torch.bool).tril(-1)",
    }
    yield from each("attention", FLOATS, attentions)
    yield from each("attention", FLOATS, attentions, backward=True)
    yield from each("fill_uniform", FLOATS, {"transposed": "torch.zeros(4, 5, dtype=dtype).T"})
    for name in calls.DRAWS:
        # torch has no binomial, gamma or Dirichlet in 16 bits.
        dtypes: Sequence[str] = (
            ("float32", "float64") if name.startswith(("binomial", "gamma", "dirichlet")) else FLOATS
        )
        dtypes = INTEGERS if name in ("randint", "randperm", "fill_random") else dtypes
        yield from each(name, dtypes, {"distribution": "torch.zeros(256, 256, dtype=dtype)"})
        yield from each(name, dtypes[:1], {"odd sizes, transposed": "torch.zeros(33, 17, dtype=dtype).T"})


def _huge() -> Iterator[Case]:
    """The rows span 4 GiB. The CPU touches only their ends, but an accelerator gets it all."""
    rows = "far_apart(noise(2, 1024, dtype=dtype))"
    for call in ("softmax", "safe_softmax", "log_softmax", "cummax", "cummin", "cumsum"):
        yield Case(call, "bfloat16", "offset past 2^31", f"{rows}, -1")
    yield Case("index_select", "bfloat16", "offset past 2^31", f"{rows}, 0, torch.tensor([1, 0])")
