"""The inputs that each operation is tried on.

A case holds its arguments as source text, so that the check and the repro script build them from the same words.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from conformance_support import calls, inputs

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int32", "int64")
DTYPES = (*FLOATS, *INTEGERS)

# Kernels change their method at such sizes: a vector, a block, a tile.
_EDGES = (16, 256, 1024, 4096)
_AROUND_EDGES = [edge + step for edge in _EDGES for step in (-1, 0, 1)]
_PAST_EDGES = [edge + 1 for edge in _EDGES]
# For each preset: the lengths that are tried, and those of them that are also tried in every layout and with gradients.
_PRESET_LENGTHS = {
    "smoke": ([17, 257], [17]),
    "quick": (_AROUND_EDGES, _PAST_EDGES),
    "full": (_AROUND_EDGES, _AROUND_EDGES),
}
# For each layout, the source text that puts a tensor in it.
_LAYOUTS = {
    "contiguous": "{}",
    "transposed": "transposed({})",
    "with gaps": "spaced({})",
    "broadcast": "broadcast({})",
    "along dim 0": "{}.T.contiguous()",
}
_SOFTMAXES = ("softmax", "safe_softmax", "log_softmax")
_SCANS = ("cummax", "cummin")
_SORTS = ("sort", "argsort")


@dataclass(frozen=True)
class Case:
    """One call on one input.

    >>> call, x, dim = Case("cummax", "float32", "ties", "torch.ones(3, dtype=dtype), -1").build()
    >>> call.function(x, dim).indices
    tensor([0, 1, 2])
    """

    call: str  # a key of calls.CALLS
    dtype: str
    label: str
    arguments: str  # source text, in which `dtype` and the functions of inputs.py are defined
    backward: bool = False

    @property
    def operation(self) -> str:
        return calls.CALLS[self.call].operation

    @property
    def name(self) -> str:
        name = f"{self.call}, {self.dtype}, {self.label}"
        return f"{name}, gradient" if self.backward else name

    @property
    def source(self) -> str:
        """The source text of all the call's arguments: the case's, and then those that the call fixes."""
        return ", ".join([self.arguments, *map(repr, calls.CALLS[self.call].fixed)])

    def is_out_of_range(self) -> bool:
        """Return whether an index is out of range, so that the right answer is a refusal."""
        try:
            calls.reference(*self.build())
        except IndexError:
            return True
        return False

    def build(self) -> tuple:
        """Return the `Call`, and then its arguments, on the CPU."""
        names = vars(inputs) | {"inf": math.inf, "nan": math.nan, "dtype": getattr(torch, self.dtype)}
        return calls.CALLS[self.call], *eval(f"({self.source},)", names)


OUT_OF_RANGE = Case("index_select", "float32", "row out of range", "noise(5, 3, dtype=dtype), 0, torch.tensor([5])")


def eager_cases(preset: str, huge: bool) -> list[Case]:
    """Return all of a preset's cases, the small ones first."""
    cases = [*_special_cases(), *_sweep(preset)]
    if huge:
        cases += _huge_cases()
    # On some devices an index out of range spoils every later call, so it comes last.
    return [*cases, OUT_OF_RANGE]


def compiled_cases() -> list[Case]:
    """Return a few cases that still cover every operation in every dtype. Compiling each takes seconds."""
    cases = [case for case in _special_cases() if case.dtype == "float32" and case.label in ("masked row", "NaN")]
    for case in _one_case_per_operation(_SweepPoint(15, "transposed", "float32")):
        if _has_gradient(case):
            cases.append(replace(case, backward=True))
    # Each dtype gets another length, so that several edges are met.
    for dtype, length in zip(DTYPES, [4097, 1025, 255, 17, 1023, 257], strict=True):
        cases += _one_case_per_operation(_SweepPoint(length, "contiguous", dtype))
    return cases


# The sweep: every call, at lengths around the edges, in each layout and dtype.


@dataclass(frozen=True)
class _SweepPoint:
    """One length, layout and dtype. Its methods write the source text of arguments that have them."""

    length: int
    layout: str
    dtype: str

    def case(self, call: str, arguments: str, detail: str = "") -> Case:
        label = f"length {self.length}, {self.layout}"
        if detail:
            label += f", {detail}"
        return Case(call, self.dtype, label, arguments)

    def laid_out(self, tensor: str) -> str:
        return _LAYOUTS[self.layout].format(tensor)

    def with_dim(self, rows: str) -> str:
        """Return two arguments: these rows in the layout, and the dim that then runs along a row."""
        dim = 0 if self.layout == "along dim 0" else -1
        return f"{self.laid_out(rows)}, {dim}"


def _sweep(preset: str) -> Iterator[Case]:
    lengths, thorough_lengths = _PRESET_LENGTHS[preset]
    for length in lengths:
        is_thorough = length in thorough_lengths
        layouts = list(_LAYOUTS) if is_thorough else ["contiguous"]
        for layout in layouts:
            with_gradients = is_thorough and (layout == "contiguous" or preset == "full")
            for dtype in _swept_dtypes(preset, length, layout):
                for case in _cases_at(_SweepPoint(length, layout, dtype)):
                    yield case
                    if with_gradients and _has_gradient(case):
                        yield replace(case, backward=True)


def _swept_dtypes(preset: str, length: int, layout: str) -> Sequence[str]:
    if preset == "smoke" and (length, layout) != (17, "contiguous"):
        return ["float32"]
    return DTYPES


def _has_gradient(case: Case) -> bool:
    return case.dtype in FLOATS and case.operation not in ("argsort", "random numbers")


def _one_case_per_operation(point: _SweepPoint) -> list[Case]:
    first_cases: dict[str, Case] = {}
    for case in _cases_at(point):
        first_cases.setdefault(case.operation, case)
    return list(first_cases.values())


def _cases_at(point: _SweepPoint) -> Iterator[Case]:
    yield from _calls_along_a_dim(point)
    if point.layout == "along dim 0":  # the rest take no dim
        return
    if point.dtype in FLOATS:
        yield from _matrix_products(point)
    if point.layout != "broadcast":  # nothing can be written to such a tensor
        yield from _random_draws(point)


def _calls_along_a_dim(point: _SweepPoint) -> Iterator[Case]:
    length = point.length
    if point.dtype in FLOATS:
        logits = _tensor("noise", 3, length, spread=4)
        yield point.case("softmax", point.with_dim(logits))
        yield point.case("safe_softmax", point.with_dim(f"padded({logits})"))
        yield point.case("log_softmax", point.with_dim(logits))

    noise = point.with_dim(_tensor("noise", 3, length))
    distinct = point.with_dim(_tensor("distinct", 3, length))
    tied = point.with_dim(_tensor("tied", 3, length))
    yield point.case("cummax", point.with_dim(_tensor("drifting", 3, length, slope=1)))
    yield point.case("cummin", point.with_dim(_tensor("drifting", 3, length, slope=-1)))
    yield point.case("cumsum", noise)
    yield point.case("sort", distinct)
    yield point.case("sort", f"{tied}, True, True", "stable and descending")
    yield point.case("argsort", f"{distinct}, True", "descending")
    yield point.case("argsort", f"{tied}, False, True", "stable")
    yield point.case("topk", f"{distinct}, 5", "5 largest")
    yield point.case("topk", f"{distinct}, {length - 1}, False", "all but the largest")
    yield point.case("index_select", f"{noise}, torch.randint({length}, ({length},))")


def _matrix_products(point: _SweepPoint) -> Iterator[Case]:
    def matrices(rows: int, columns: int) -> str:
        return point.laid_out(_tensor("noise", 2, rows, columns))

    length = point.length
    yield point.case("bmm", f"{matrices(3, length)}, {matrices(length, 5)}", "inner")
    yield point.case("bmm", f"{matrices(length, 7)}, {matrices(7, 5)}", "outer")

    # Sharp weights or equal queries make a key's gradient a sum that cancels, beyond what 16 bits can hold.
    queries = _tensor("noise", 1, 2, 5, 8, spread=1)
    keys = _tensor("noise", 1, 2, length, 8)
    if point.layout == "broadcast":  # the heads share their keys and values
        keys = f"{keys}[:, :1].expand(-1, 2, -1, -1)"
    else:
        queries, keys = point.laid_out(queries), point.laid_out(keys)
    yield point.case("attention", f"{queries}, {keys}, {keys}")


def _random_draws(point: _SweepPoint) -> Iterator[Case]:
    names = []
    if point.layout == "contiguous":  # these make a new tensor, so other layouts would add nothing
        names += ["rand", "randn"] if point.dtype in FLOATS else ["randint"]
    if point.dtype in FLOATS:
        names += ["fill_uniform", "fill_normal", "fill_bernoulli"]
    for name in names:
        yield point.case(name, point.laid_out(_tensor("torch.zeros", 8, point.length)))


def _tensor(builder: str, *shape: int, **options: int) -> str:
    """Return source text such as "noise(3, 17, dtype=dtype, spread=4)"."""
    keywords = [f"{name}={value}" for name, value in options.items()]
    return f"{builder}({', '.join([*map(str, shape), 'dtype=dtype', *keywords])})"


# Special cases: inputs on which some back end has been wrong, and their relatives.


def _special_cases() -> Iterator[Case]:
    yield from _special_softmaxes()
    yield from _empty_and_0d_inputs()
    yield from _special_scans()
    yield from _large_integers()
    yield from _special_cumsums()
    yield from _special_sorts()
    yield from _special_index_selects()
    yield from _special_matrix_products()
    yield from _special_draws()


def _cases(
    call_names: Sequence[str], dtypes: Sequence[str], arguments_by_label: dict[str, str], backward: bool = False
) -> Iterator[Case]:
    """Yield a case for every combination of an input, a call and a dtype."""
    for label, arguments in arguments_by_label.items():
        for call in call_names:
            for dtype in dtypes:
                yield Case(call, dtype, label, arguments, backward)


def _last_dim_of(values: str) -> str:
    """Return two arguments: a tensor of these values, and its last dim."""
    return f"torch.tensor({values}, dtype=dtype), -1"


def _special_softmaxes() -> Iterator[Case]:
    logits = {
        "masked row": _last_dim_of("[[-inf, -inf], [0, 1]]"),
        "NaN in a masked row": _last_dim_of("[-inf, nan, -inf]"),
        "positive infinity": _last_dim_of("[inf, 1, 2]"),
        "large values": _last_dim_of("[1000, 1004]"),
        "large values along dim 0": "torch.full((64, 64), 200, dtype=dtype), 0",
        "odd width": "torch.zeros(2, 513, dtype=dtype), -1",
        "long sum": "torch.zeros(1, 4096, dtype=dtype), -1",
        "a vocabulary": "noise(1, 50_000, dtype=dtype), -1",
        "transposed": "torch.arange(12).to(dtype).reshape(3, 4).T, -1",
    }
    yield from _cases(_SOFTMAXES, FLOATS, logits)
    yield from _cases(["softmax", "safe_softmax"], FLOATS, {"exact zeros": _last_dim_of("[0, 0, -6e4, -inf]")})
    yield from _cases(["safe_softmax"], FLOATS, {"masked row": _last_dim_of("[[-inf, -inf], [0, 0]]")}, backward=True)


def _empty_and_0d_inputs() -> Iterator[Case]:
    degenerate = {"empty axis": "torch.zeros(3, 0, dtype=dtype), -1", "0-d": _last_dim_of("2")}
    yield from _cases([*_SOFTMAXES, *_SCANS, "cumsum", *_SORTS], ["float32"], degenerate)


def _special_scans() -> Iterator[Case]:
    special_floats = {
        "NaN": _last_dim_of("[1, 3, nan, 5, nan, 4]"),
        "infinities": _last_dim_of("[[-inf, -inf, -3, -5], [inf, inf, 3, 5]]"),
        "signed zeros": _last_dim_of("[0.0, -0.0, 0.0]"),
    }
    yield from _cases(_SCANS, FLOATS, special_floats)
    yield from _cases(_SCANS, DTYPES, {"ties": _last_dim_of("[1, 1, 1]")})
    repeats = {"one value, many times": _last_dim_of("[[2, 1, 2, 3, 0], [1, 2, 1, 0, 3]]")}
    yield from _cases(_SCANS, FLOATS, repeats, backward=True)


def _large_integers() -> Iterator[Case]:
    for dtype, bits in {"int32": 24, "int64": 53}.items():  # where a float32 and a float64 stop counting
        row = _last_dim_of(f"[2**{bits} + 1, 2**{bits}, 2**{bits} + 3, 2**{bits} + 2]")
        yield from _cases([*_SCANS, "cumsum", *_SORTS], [dtype], {"large integers": row})
        yield Case("topk", dtype, "large integers", f"{row}, 3")
        yield Case("index_select", dtype, "large integers", f"{row}, torch.tensor([2, 0])")


def _special_cumsums() -> Iterator[Case]:
    terms = {
        "long sum": "torch.ones(4096, dtype=dtype), -1",
        "NaN and infinities": _last_dim_of("[[1, nan, 2], [inf, 1, -inf]]"),
    }
    yield from _cases(["cumsum"], FLOATS, terms)


def _special_sorts() -> Iterator[Case]:
    yield from _cases(_SORTS, DTYPES, {"17 falling": "torch.arange(17, 0, -1).to(dtype), -1"})
    with_nan = _last_dim_of("[1, nan, -inf, inf, 0]")
    yield from _cases(_SORTS, FLOATS, {"NaN": with_nan})
    yield from _cases(["topk"], FLOATS, {"NaN": f"{with_nan}, 3"})


def _special_index_selects() -> Iterator[Case]:
    table = "transposed(torch.arange(6).to(dtype).reshape(2, 3))"
    yield from _cases(["index_select"], DTYPES, {"Fortran order": f"{table}, 0, torch.tensor([1, 0])"})
    yield Case("index_select", "float32", "no rows", f"{table}, 0, torch.zeros(0, dtype=torch.int64)")


def _special_matrix_products() -> Iterator[Case]:
    long_sum = "torch.ones(1, 2, 4096, dtype=dtype), torch.ones(1, 4096, 2, dtype=dtype)"
    yield from _cases(["bmm"], FLOATS, {"long sum": long_sum})

    heads = "noise(2, 2, 17, 16, dtype=dtype, spread=1)"
    permuted = "noise(84, 3, 3, 64, dtype=dtype, spread=1).permute(0, 2, 1, 3)"
    attentions = {
        "permuted": f"{permuted}, {permuted}, {permuted}",
        "causal": f"{heads}, {heads}, {heads}, None, True",
        "masked row": f"{heads}, {heads}, {heads}, torch.ones(17, 17, dtype=torch.bool).tril(-1)",
    }
    yield from _cases(["attention"], FLOATS, attentions)
    yield from _cases(["attention"], FLOATS, attentions, backward=True)


def _special_draws() -> Iterator[Case]:
    yield from _cases(["fill_uniform"], FLOATS, {"transposed": "torch.zeros(4, 5, dtype=dtype).T"})
    for name in calls.DRAWS:
        dtypes = _dtypes_of_draw(name)
        yield from _cases([name], dtypes, {"distribution": "torch.zeros(256, 256, dtype=dtype)"})
        yield Case(name, dtypes[0], "odd sizes, transposed", "torch.zeros(33, 17, dtype=dtype).T")


def _dtypes_of_draw(name: str) -> Sequence[str]:
    if name in ("randint", "randperm", "fill_random"):
        return INTEGERS
    if name.startswith(("binomial", "gamma", "dirichlet")):  # torch has none of these in 16 bits
        return ("float32", "float64")
    return FLOATS


def _huge_cases() -> Iterator[Case]:
    """Yield cases whose two rows span 4 GiB. The CPU touches only their ends, but an accelerator gets it all."""
    rows = "far_apart(noise(2, 1024, dtype=dtype))"
    for call in (*_SOFTMAXES, *_SCANS, "cumsum"):
        yield Case(call, "bfloat16", "offset past 2^31", f"{rows}, -1")
    yield Case("index_select", "bfloat16", "offset past 2^31", f"{rows}, 0, torch.tensor([1, 0])")
