"""Write a script that shows a failure to someone who has only torch."""

import functools
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import pandas as pd
import torch

from conformance_support import calls, inputs, standalone
from conformance_support.cases import Case
from opstudy import Results, UsageError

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
CHECKS = {checks}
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
# A script must judge as the study does. For each dtype: the `relative` and `scaled` tolerances, and the floor.
TOLERANCES = {
    "float64": (2.0**-42, 2.0**-40, 2.0**-1022),
    "float32": (2.0**-16, 2.0**-15, 2.0**-126),
    "float16": (2.0**-9, 2.0**-8, 2.0**-24),
    "bfloat16": (2.0**-6, 2.0**-5, 2.0**-126),
}
_source_of = functools.cache(inspect.getsource)
_COMPILE = """\
    torch.compiler.reset()
    call = torch.compile(call, dynamic=False, fullgraph=True, backend={backend!r})
"""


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
        """Read it from the results of one experiment."""
        facts = results.provenance.set_index("key").value.map(json.loads)
        machine = facts["machine"]
        cards = [process["device_name"] for process in facts["processes"].values() if "device_name" in process]
        versions = [f"{name} {version}" for name, version in machine["versions"].items()]
        description = ", ".join([*cards[:1], machine["cpu"], machine["system"], *versions])
        return cls(facts["device"], hpu_mode, facts["seed"], facts["threads"], description)


def script_for(outcomes: pd.DataFrame, setting: Setting) -> str:
    """The script for some rows of what `classify` gave."""
    if outcomes.operation.nunique() != 1 or outcomes.variant.nunique() != 1:
        raise UsageError("a script needs at least one row, and all its rows must be of one operation and one variant")
    first = outcomes.iloc[0]
    return script(list(outcomes["case"]), first.message, setting, compiled=first.variant == "compiled")


def script(cases: Sequence[Case], first_message: str, setting: Setting, *, compiled: bool) -> str:
    """For failing cases of one operation, which share a function, a reference and a check."""
    call, kind = calls.CALLS[cases[0].call], setting.device.partition(":")[0]
    mode = "compiled" if compiled else "eager"
    given = [f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}" for x in cases[0].build() if torch.is_tensor(x)]
    header = (
        f"{cases[0].name} ({mode}, on {setting.device})\nArguments: {cases[0].source}\nInput: {'; '.join(given)}\n"
        f"Result: {first_message}\nSeen with: {setting.description}"
    )
    function = call.function.__name__ if inspect.isfunction(call.function) else f"torch.{call.function.__name__}"
    lines = [
        f"    {case.name!r}: (torch.{case.dtype}, lambda dtype: ({case.source},), {case.backward})," for case in cases
    ]
    used = [call.function, call.reference, *_mentioned(" ".join(case.arguments for case in cases), vars(inputs))]
    used += [call.drive, call.check, standalone.problem_with]
    checks = [f"torch.{dtype}: {_check(call.check, dtype)}" for dtype in dict.fromkeys(case.dtype for case in cases)]
    return _SCRIPT.format(
        header="\n".join("# " + "".join(filter(str.isprintable, line)) for line in header.splitlines()),
        preamble=_preamble(setting),
        kind=kind,
        function=function,
        reference=call.reference.__name__,
        cases="\n".join(lines),
        functions="\n\n".join(_sources(used)),
        checks="{\n" + "".join(f"    {check},\n" for check in checks) + "}",
        seed=setting.seed,
        compile=_COMPILE.format(backend="hpu_backend" if kind == "hpu" else "inductor") if compiled else "",
        drive=call.drive.__name__,
    )


def _preamble(setting: Setting) -> str:
    """The lines that import torch and choose the device."""
    kind, _, index = setting.device.partition(":")
    lines = ["import torch"]
    if kind == "hpu":
        mode = f"os.environ['PT_HPU_LAZY_MODE'] = '{int(setting.hpu_mode == 'lazy')}'"
        lines = ["import os", mode, "import torch", "import habana_frameworks.torch.core"]
    if index and kind != "mps":  # a Mac has one GPU
        lines.append(f"torch.{kind}.set_device({index})")
    return "\n".join([*lines, f"torch.set_num_threads({setting.threads})"])


def _check(check: Any, dtype: str) -> str:
    """The study's own tolerances, for outputs and for gradients."""
    if callable(check):
        return check.__name__
    exact = (0, 0, 0)
    if dtype not in TOLERANCES:
        return repr((exact, exact))
    relative, scaled, floor = TOLERANCES[dtype]
    rules = {"exact": exact, "scaled": (scaled, scaled, floor), "relative": (relative, 0, floor)}
    return repr((rules[check], rules["scaled"]))


def _sources(functions: Sequence[Any]) -> list[str]:
    """The source of these functions, and of those in their modules that they call."""
    found: dict[Any, str] = {}
    waiting = list(filter(inspect.isfunction, functions))
    while waiting:
        if (function := waiting.pop(0)) not in found:
            found[function] = _source_of(function)
            waiting += _mentioned(found[function], function.__globals__)
    return list(found.values())


def _mentioned(source: str, names: Mapping[str, Any]) -> list[FunctionType]:
    called = re.findall(r"(?<![\w.])(\w+)\(", source)
    return [names[name] for name in called if isinstance(names.get(name), FunctionType)]
