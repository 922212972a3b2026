"""`opstudy doctor`: what this machine has, what would skew a timing on it, and what to do about that."""

import importlib
import json
import re
import subprocess
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from opstudy.system import devices, machine, nvml
from opstudy.system.processes import inherited_environment, module_command

_LOAD_SECONDS = 0.5
_BUSY_CORES = 0.2
_LIBRARY_ADVICE = {
    "torch": "No study can run. Repair torch; with a vendor's plug-in, restore the torch that came with it.",
    "numba": "The rows of opstudy's kernels will be unsupported. For them, run: pip install numba",
}
# The first pattern that matches a variable's name says what it does.
_SKEWING = {
    r"(OMP|MKL|OPENBLAS|BLIS|NUMBA)_NUM_THREADS": "is overridden in workers, so your own programs may run at other "
    "speeds than a report shows. Unset it, or give studies the same count with threads=N.",
    r"ATEN_CPU_CAPABILITY|OPENBLAS_CORETYPE|NPY_DISABLE_CPU_FEATURES|NUMBA_CPU_\w+|MKL_(ENABLE_INSTRUCTIONS|CBWR|"
    r"DEBUG_CPU_TYPE)|(ONEDNN|DNNL)_MAX_CPU_ISA": "overrides one library's choice of CPU instructions. Unset it.",
    r"NUMBA_(DISABLE_JIT|BOUNDSCHECK|OPT|DEBUG\w*)": "changes how opstudy's kernels are compiled. Unset it.",
    r"(MKL|ONEDNN|DNNL)_VERBOSE": "logs every call. Unset it.",
    r"CUDA_LAUNCH_BLOCKING": "makes every launch wait. Unset it.",
    r"NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|TRITON_F32_DEFAULT": "can change the speed and precision "
    "of float32 products. Unset it.",
    r"TRITON_INTERPRET": "runs Triton's kernels in Python. Unset it.",
    r"PT_HPU_LAZY_MODE": "is overridden in workers. Choose the mode with hpu_mode=lazy or hpu_mode=eager.",
    r"PT_HPU_PLACE_ON_CPU|PYTORCH_ENABLE_MPS_FALLBACK": "changes which operations run on the CPU instead of the "
    "device. Unset it unless your programs set it too.",
    r"(OMP|GOMP|KMP)_\w+": "changes where threads run or how they wait. Unset it unless your programs set it too.",
    r"LD_PRELOAD|GLIBC_TUNABLES|MALLOC_\w+|THP_MEM_ALLOC_ENABLE|NUMPY_MADVISE_HUGEPAGE": "can change what memory "
    "costs to allocate. Unset it unless your programs set it too.",
}


def report() -> str:
    # First, before the probes add their own load.
    busy_cores = _busy_cores()
    identity, found, loaded = machine.identity(), devices.survey(), _ask_child()
    cards = nvml.cards()
    free_gib = min(psutil.virtual_memory().available, machine.memory_bytes()) / 2**30
    facts = {
        "Devices": [f"{devices.HOST}: available", *(_device_line(kind, seen) for kind, seen in found.items())],
        "Cards": [_card_line(card) for card in cards],
        "Versions": [", ".join(f"{name} {version}" for name, version in identity["versions"].items())],
        "CPU": [f"{identity['cpu']}, {identity['system']}"],
        "CPU flags": [" ".join(identity["cpu_flags"]) or "unknown"],
        "BLAS": [_pool_line(pool) for pool in loaded["pools"] if pool["user_api"] == "blas"] or ["none found"],
        "Threads": [
            f"studies use {machine.default_threads()} by default, of {identity['cpus']} logical cores",
            *(_pool_line(pool) for pool in loaded["pools"] if pool["user_api"] != "blas"),
        ],
        "Memory": [f"{free_gib:.1f} of {identity['memory_gib']} GiB free; huge pages: {identity['huge_pages']}"],
        "Variables": [f"{name}={value}" for name, value in identity["variables"].items()] or ["none that affect speed"],
        "Load": [f"other processes are using {busy_cores:.1f} of {identity['cpus']} cores"],
    }
    broken = dict.fromkeys(seen["reason"] for seen in found.values() if seen["broken"])
    problems = [
        *(f"{name} cannot be imported ({why}). {_LIBRARY_ADVICE[name]}" for name, why in loaded["failed"].items()),
        *(f"A device is unusable: {reason}." for reason in broken),
        *(f"torch warns of {kind}: {seen['warning']}" for kind, seen in found.items() if seen.get("warning")),
        *(f"Other processes are working on the {card.name()}. Stop them." for card in cards if not card.was_idle),
        *variable_problems(identity["variables"]),
        *machine_problems(busy_cores, free_gib, loaded["pools"]),
    ]
    facts["Problems"] = [f"- {problem}" for problem in problems] or ["none found"]
    return "\n".join(
        textwrap.fill(line, 110, initial_indent=f"{'' if position else name:11}", subsequent_indent=" " * 13)
        for name, lines in facts.items()
        for position, line in enumerate(lines)
    )


def variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if effect := next((text for pattern, text in _SKEWING.items() if re.fullmatch(pattern, name)), None):
            yield f"{name}={value} {effect}"


def machine_problems(busy_cores: float, free_gib: float, pools: list[dict[str, Any]]) -> Iterator[str]:
    if busy_cores > _BUSY_CORES:
        yield f"Other processes are using {busy_cores:.1f} cores. Stop them, or leave them room with threads=N."
    if free_gib < 3:
        yield f"Only {free_gib:.1f} GiB of memory is free. Close other programs, or use the smoke preset."
    if len(runtimes := [pool["file"] for pool in pools if pool["user_api"] == "openmp"]) > 1:
        yield f"{' and '.join(runtimes)} compete for the cores. Install torch and NumPy from one source, pip or conda."
    if not machine.has_cpp_compiler():
        yield "There is no C++ compiler, so torch.compile is unsupported on the CPU. Install g++ or clang++."


def _busy_cores() -> float:
    percents = psutil.cpu_percent(_LOAD_SECONDS, percpu=True)
    return sum(percents[cpu] for cpu in machine.usable_cpus() if cpu < len(percents)) / 100


def _device_line(kind: str, seen: Mapping[str, Any]) -> str:
    if seen["count"]:
        return f"{kind}: {seen['count']} found; use DEVICE={kind}"
    return f"{kind}: {'unusable, see below' if seen['broken'] else 'none'}; {devices.how_to_get(kind)}"


def _card_line(card: nvml.Card) -> str:
    facts = card.describe()
    clock = f"{card.mhz()} of {facts['highest_mhz']} MHz"
    return f"{card.name()}, driver {facts['driver']}, {clock}, open in {card.processes()} processes"


def _pool_line(pool: Mapping[str, Any]) -> str:
    return f"{machine.pool_name(pool)} in {pool['file']}, threads: {pool.get('num_threads', 'unknown')}"


def _ask_child() -> dict[str, Any]:
    """The libraries load in a child, because a broken one can take its process down."""
    child = subprocess.run(module_command(__name__), env=inherited_environment(), capture_output=True, text=True)
    if answer := re.search(r"^loaded: (.+)$", child.stdout, re.MULTILINE):
        return json.loads(answer[1])
    culprit = (re.findall(r"^loading: (\w+)$", child.stdout, re.MULTILINE) or ["torch"])[-1]
    return {"pools": [], "failed": {culprit: f"it ended its process with code {child.returncode}"}}


def _load_libraries() -> dict[str, Any]:
    failed = {}
    for name in _LIBRARY_ADVICE:
        print("\nloading:", name, flush=True)
        try:
            importlib.import_module(name)
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {error}"
    return {"pools": machine.thread_pools(), "failed": failed}


if __name__ == "__main__":
    print("\nloaded:", json.dumps(_load_libraries()), flush=True)
