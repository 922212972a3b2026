"""Prove that ZenDNN's code ran. zentorch falls back on stock code without a word, so nothing is taken on trust."""

import importlib
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from zendnn_support.ways import Function

# What two parts of zentorch do on a CPU without AVX-512.
BACK_END_FALLBACK = "its compile back end would rewrite nothing"
ATTENTION_FALLBACK = "its attention op would silently run ATen's"
_WHOLE_CALL = "opstudy: whole call"


def cpu_support() -> dict[str, bool]:
    """Return what zentorch's checks say of this CPU."""
    checks = importlib.import_module("zentorch")._C
    return {"AVX-512": bool(checks.is_avx512_supported()), "bfloat16": bool(checks.is_bf16_supported())}


def version_and_support() -> tuple[str, dict[str, bool]]:
    return str(importlib.import_module("zentorch").__version__), cpu_support()


def require_cpu(dtype: torch.dtype, without_avx512: str = "") -> None:
    """Raise NotImplementedError if zentorch's checks say that ZenDNN's code would not run on this CPU.

    `without_avx512` is what this part of zentorch does on a CPU that lacks AVX-512. It is empty if it still runs there.
    """
    supported = cpu_support()
    if without_avx512 and not supported["AVX-512"]:
        raise NotImplementedError(f"not measured: zentorch's check finds no AVX-512 with BF16, so {without_avx512}")
    if dtype == torch.bfloat16 and not supported["bfloat16"]:
        raise NotImplementedError("not measured: zentorch's check finds no bfloat16 instructions on this CPU")


def require_zentorch_ops(reading: dict[str, Any]) -> None:
    if not reading["zentorch_ops"]:
        raise NotImplementedError("not measured: a call ran no zentorch op, so this is stock code")


def ops_in_package(package: Path) -> dict[str, int]:
    """Count the calls of each of zentorch's ops in the code of an exported program.

    They are direct C calls, which the profiler cannot see. The generated code has no branch, so each of them runs.
    """
    with zipfile.ZipFile(package) as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".cpp")).decode()
    return dict(Counter(re.findall(r"aoti_torch_cpu_(zentorch_\w+)\(", code)))


def profiled(function: Function, *arguments: Any) -> dict[str, Any]:
    """Profile one call. Return how often it ran each of zentorch's ops, and softmax's share of its time."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler, record_function(_WHOLE_CALL):
        function(*arguments)
    zentorch_calls: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profiler.events():
        microseconds[event.name] += event.cpu_time_total
        if event.name.startswith("zentorch::"):
            zentorch_calls[event.name.rpartition(":")[2]] += 1
    return {
        "zentorch_ops": dict(zentorch_calls),
        "softmax_share": microseconds["aten::_softmax"] / microseconds[_WHOLE_CALL],
    }
