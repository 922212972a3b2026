"""Write a script that shows a failure to someone who has only torch."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import pandas as pd

from conformance_support import calls, inputs, standalone
from conformance_support.cases import Case
from opstudy import Results, UsageError
from opstudy.system import devices

_SCRIPT = """\
{header}
# Run this file with Python. It needs only torch, and exits with 0 once the fault is gone.

from __future__ import annotations

import faulthandler
import math
import sys
from itertools import accumulate
from math import inf, nan

{preamble}


{functions}

DEVICE = {kind!r}
CHECKS = {{
{checks}
}}
# name: dtype, arguments, whether to check gradients too
CASES = {{
{cases}
}}

faulthandler.enable()
print("torch", torch.__version__, "on", DEVICE)
failed = 0
for name, (dtype, arguments, backward) in CASES.items():
    print(name, flush=True)
    call, reference = {function}, {reference}
    torch.manual_seed({seed})
{compile}    try:
        function = lambda *arguments: {drive}(call, *arguments)
        problem = problem_with(function, reference, CHECKS[dtype], arguments(dtype), backward, DEVICE)
    except Exception as error:
        problem = f"{{type(error).__name__}}: {{error}}"
    print(" ", problem or "right", flush=True)
    failed += bool(problem)
sys.exit(1 if failed else 0)
"""
_COMPILE = """\
    torch.compiler.reset()
    call = torch.compile(call, dynamic=False, fullgraph=True, backend={backend!r})
"""
# A script must judge as the study does. For each dtype: the `relative` and `scaled` tolerances, and the floor.
TOLERANCES = {
    "float64": (2.0**-42, 2.0**-40, 2.0**-1022),
    "float32": (2.0**-16, 2.0**-15, 2.0**-126),
    "float16": (2.0**-9, 2.0**-8, 2.0**-24),
    "bfloat16": (2.0**-6, 2.0**-5, 2.0**-126),
}
# A function that is called by its bare name, and not as an attribute.
_CALLED_NAME = re.compile(r"(?<![\w.])(\w+)\(")

_source_of = functools.cache(inspect.getsource)


@dataclass(frozen=True)
class Setting:
    """Where and how the cases ran."""

    device: str
    hpu_mode: str
    seed: int
    threads: int
    description: str  # the hardware and the versions

    @classmethod
    def of(cls, results: Results, hpu_mode: str = "eager") -> "Setting":
        """Read the setting from the results of one experiment."""
        facts = results.provenance.set_index("key").value.map(json.loads)
        machine = facts["machine"]
        cards = [process["device_name"] for process in facts["processes"].values() if "device_name" in process]
        versions = [f"{name} {version}" for name, version in machine["versions"].items()]
        description = ", ".join([*cards[:1], machine["cpu"], machine["system"], *versions])
        return cls(facts["device"], hpu_mode, facts["seed"], facts["threads"], description)

    @property
    def device_kind(self) -> str:
        """The device without its index, such as "cuda"."""
        return self.device.partition(":")[0]


def script_for(outcomes: pd.DataFrame, setting: Setting) -> str:
    """Return the script for some of the rows that `classify` gave."""
    if outcomes.operation.nunique() != 1 or outcomes.variant.nunique() != 1:
        raise UsageError("a script needs at least one row, and all its rows must be of one operation and one variant")
    first = outcomes.iloc[0]
    return script(list(outcomes["case"]), first.message, setting, compiled=first.variant == "compiled")


def script(cases: Sequence[Case], first_message: str, setting: Setting, *, compiled: bool) -> str:
    """Return the script for failing cases of one operation, which share a function, a reference and a check."""
    call = calls.CALLS[cases[0].call]
    return _SCRIPT.format(
        header=_header(cases[0], first_message, setting, compiled),
        preamble=_preamble(setting),
        functions=_definitions(call, cases),
        kind=setting.device_kind,
        checks=_check_entries(call, cases),
        cases="\n".join(map(_case_entry, cases)),
        function=_name_in_script(call.function),
        reference=call.reference.__name__,
        seed=setting.seed,
        compile=_compile_lines(setting) if compiled else "",
        drive=call.drive.__name__,
    )


def _header(case: Case, message: str, setting: Setting, compiled: bool) -> str:
    """Return the comment that records the failure. Whatever the message holds, none of it can run as code."""
    mode = "compiled" if compiled else "eager"
    tensors = [f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}" for x in standalone.tensors_in(case.build())]
    text = (
        f"{case.name} ({mode}, on {setting.device})\n"
        f"Arguments: {case.source}\n"
        f"Input: {'; '.join(tensors)}\n"
        f"Result: {message}\n"
        f"Seen with: {setting.description}"
    )
    return "\n".join("# " + "".join(filter(str.isprintable, line)) for line in text.splitlines())


def _preamble(setting: Setting) -> str:
    """Return the lines that import torch and choose the device."""
    kind, _, index = setting.device.partition(":")
    if kind == "hpu":
        lazy_flag = "1" if setting.hpu_mode == "lazy" else "0"
        set_mode = f"os.environ['PT_HPU_LAZY_MODE'] = '{lazy_flag}'"
        lines = ["import os", set_mode, "import torch", "import habana_frameworks.torch.core"]
    else:
        lines = ["import torch"]
    if index and kind != "mps":  # a Mac has one GPU
        lines.append(f"torch.{kind}.set_device({index})")
    lines.append(f"torch.set_num_threads({setting.threads})")
    return "\n".join(lines)


def _compile_lines(setting: Setting) -> str:
    return _COMPILE.format(backend=devices.compile_backend(setting.device_kind))


def _name_in_script(function: Callable) -> str:
    """Return the bare name of a Python function, which the script carries. A built-in one comes from torch."""
    return function.__name__ if inspect.isfunction(function) else f"torch.{function.__name__}"


def _case_entry(case: Case) -> str:
    return f"    {case.name!r}: (torch.{case.dtype}, lambda dtype: ({case.source},), {case.backward}),"


def _check_entries(call: calls.Call, cases: Sequence[Case]) -> str:
    dtypes = dict.fromkeys(case.dtype for case in cases)
    return "\n".join(f"    torch.{dtype}: {_check_source(call.check, dtype)}," for dtype in dtypes)


def _check_source(check: str | Callable, dtype: str) -> str:
    """Return the name of a function that checks, or else the study's tolerances for outputs and for gradients."""
    if callable(check):
        return check.__name__
    exact = (0, 0, 0)
    if dtype not in TOLERANCES:  # integers
        return repr((exact, exact))
    relative, scaled, floor = TOLERANCES[dtype]
    tolerances = {"exact": exact, "scaled": (scaled, scaled, floor), "relative": (relative, 0, floor)}
    return repr((tolerances[check], tolerances["scaled"]))


def _definitions(call: calls.Call, cases: Sequence[Case]) -> str:
    """Return the source of each Python function that the script calls, directly or through another."""
    builders = _functions_called_in(" ".join(case.arguments for case in cases), vars(inputs))
    needed = [call.function, call.reference, *builders, call.drive, call.check, standalone.problem_with]
    waiting = [function for function in needed if isinstance(function, FunctionType)]
    sources: dict[FunctionType, str] = {}
    while waiting:
        function = waiting.pop(0)
        if function not in sources:
            sources[function] = _source_of(function)
            waiting += _functions_called_in(sources[function], function.__globals__)
    return "\n\n".join(sources.values())


def _functions_called_in(source: str, namespace: Mapping[str, Any]) -> list[FunctionType]:
    called = [namespace.get(name) for name in _CALLED_NAME.findall(source)]
    return [function for function in called if isinstance(function, FunctionType)]
