"""Write a script that shows a failure to someone who has only torch."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd

from conformance_support import calls, inputs, standalone
from conformance_support.cases import Case
from opstudy import Results, UsageError
from opstudy.show.scripts import Script
from opstudy.system import devices

_IMPORTS = ["import faulthandler", "import sys", "from math import inf, nan"]
_BODY = """\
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
        problem = {problem_with}(function, reference, CHECKS[dtype], arguments(dtype), backward, DEVICE)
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
    written = Script(_header(cases[0], first_message, setting, compiled), _IMPORTS)
    for builder in _builders_of(cases):
        written.define(builder)
    if callable(call.check):
        written.define(call.check)
    body = _BODY.format(
        kind=setting.device_kind,
        checks=_check_entries(call, cases),
        cases="\n".join(map(_case_entry, cases)),
        function=written.define(call.function),
        reference=written.define(call.reference),
        seed=setting.seed,
        compile=_compile_lines(setting) if compiled else "",
        drive=written.define(call.drive),
        problem_with=written.define(standalone.problem_with),
    )
    return written.text(body, _preamble(setting))


def _header(case: Case, message: str, setting: Setting, compiled: bool) -> str:
    mode = "compiled" if compiled else "eager"
    tensors = [f"{x.dtype} {tuple(x.shape)}, strides {x.stride()}" for x in standalone.tensors_in(case.build())]
    return (
        f"{case.name} ({mode}, on {setting.device})\n"
        f"Arguments: {case.source}\n"
        f"Input: {'; '.join(tensors)}\n"
        f"Result: {message}\n"
        f"Seen with: {setting.description}\n"
        "Run this file with Python. It needs only torch, and exits with 0 once the fault is gone."
    )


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


def _builders_of(cases: Sequence[Case]) -> list[Callable]:
    """Return the functions of inputs.py that the cases' arguments call."""
    names = dict.fromkeys(_CALLED_NAME.findall(" ".join(case.arguments for case in cases)))
    return [getattr(inputs, name) for name in names if hasattr(inputs, name)]
