"""`opstudy doctor`: what this machine has, what would skew a timing on it, and what to do about that."""

import importlib
import json
import re
import subprocess
import textwrap
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import psutil

from opstudy.system import devices, machine, nvml
from opstudy.system.processes import inherited_environment, module_command
from opstudy.timing.load import LoadWatch

_LOAD_SECONDS = 0.5
_BUSY_CORES = 0.2
_LEAST_FREE_GIB = 3
_LINE_WIDTH = 110
_HEADING_WIDTH = 11
_LIBRARY_ADVICE = {
    "torch": "No study can run. Repair torch; with a vendor's plug-in, restore the torch that came with it.",
    "numba": "The rows of opstudy's kernels will be unsupported. To measure them, run: pip install numba",
}
# The first pattern that matches a variable's name says what it does.
_VARIABLE_EFFECTS = {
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


@dataclass(frozen=True)
class _Libraries:
    """What happened when a child process imported torch and Numba."""

    pools: list[dict[str, Any]]  # as `machine.thread_pools` describes them
    import_errors: dict[str, str]  # by library


@dataclass(frozen=True)
class _Findings:
    busy_cores: float
    identity: dict[str, Any]
    accelerators: dict[str, devices.Availability]
    libraries: _Libraries
    cards: list[nvml.Card]
    free_gib: float


def report() -> str:
    """Return the text that `opstudy doctor` prints."""
    findings = _Findings(
        busy_cores=_busy_cores(),  # first, before the child processes add their own load
        identity=machine.identity(),
        accelerators=devices.survey(),
        libraries=_load_libraries_in_child(),
        cards=nvml.cards(),
        free_gib=min(psutil.virtual_memory().available, machine.memory_bytes()) / 2**30,
    )
    sections = _facts(findings)
    sections["Problems"] = [f"- {problem}" for problem in _problems(findings)] or ["none found"]
    return _lay_out(sections)


def variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence, with its remedy, for each of these variables that would skew a timing."""
    for name, value in variables.items():
        for pattern, effect in _VARIABLE_EFFECTS.items():
            if re.fullmatch(pattern, name):
                yield f"{name}={value} {effect}"
                break


def machine_problems(busy_cores: float, free_gib: float, pools: list[dict[str, Any]]) -> Iterator[str]:
    """Yield a sentence, with its remedy, for other load, low memory, rival OpenMP libraries and a missing compiler."""
    if busy_cores > _BUSY_CORES:
        yield f"Other processes are using {busy_cores:.1f} cores. Stop them, or leave them room with threads=N."
    if free_gib < _LEAST_FREE_GIB:
        yield f"Only {free_gib:.1f} GiB of memory is free. Close other programs, or use the smoke preset."
    runtimes = [pool["file"] for pool in pools if pool["user_api"] == "openmp"]
    if len(runtimes) > 1:
        yield f"{' and '.join(runtimes)} compete for the cores. Install torch and NumPy from one source, pip or conda."
    if not machine.has_cpp_compiler():
        yield "There is no C++ compiler, so torch.compile is unsupported on the CPU. Install g++ or clang++."


def _facts(findings: _Findings) -> dict[str, list[str]]:
    """Return the lines that describe the machine, by heading."""
    identity = findings.identity
    accelerators = [_device_line(kind, availability) for kind, availability in findings.accelerators.items()]
    blas_pools = [_pool_line(pool) for pool in findings.libraries.pools if pool["user_api"] == "blas"]
    other_pools = [_pool_line(pool) for pool in findings.libraries.pools if pool["user_api"] != "blas"]
    variables = [f"{name}={value}" for name, value in identity["variables"].items()]
    threads = f"studies use {machine.default_threads()} by default, of {identity['cpus']} logical cores"
    memory = f"{findings.free_gib:.1f} of {identity['memory_gib']} GiB free; huge pages: {identity['huge_pages']}"
    return {
        "Devices": [f"{devices.HOST}: available", *accelerators],
        "Cards": [_card_line(card) for card in findings.cards],
        "Versions": [", ".join(f"{name} {version}" for name, version in identity["versions"].items())],
        "CPU": [f"{identity['cpu']}, {identity['system']}"],
        "CPU flags": [" ".join(identity["cpu_flags"]) or "unknown"],
        "BLAS": blas_pools or ["none found"],
        "Threads": [threads, *other_pools],
        "Memory": [memory],
        "Variables": variables or ["none that affect speed"],
        "Load": [f"other processes are using {findings.busy_cores:.1f} of {identity['cpus']} cores"],
    }


def _problems(findings: _Findings) -> Iterator[str]:
    for library, error in findings.libraries.import_errors.items():
        yield f"{library} cannot be imported ({error}). {_LIBRARY_ADVICE[library]}"
    yield from _device_problems(findings.accelerators, findings.cards)
    yield from variable_problems(findings.identity["variables"])
    yield from machine_problems(findings.busy_cores, findings.free_gib, findings.libraries.pools)


def _device_problems(accelerators: Mapping[str, devices.Availability], cards: list[nvml.Card]) -> Iterator[str]:
    reasons = [availability["reason"] for availability in accelerators.values() if availability["broken"]]
    for reason in dict.fromkeys(reasons):  # a broken torch gives every kind the same one
        yield f"A device is unusable: {reason}."
    for kind, availability in accelerators.items():
        if availability["warning"]:
            yield f"torch warns about {kind}: {availability['warning']}"
    for card in cards:
        if not card.was_idle:
            yield f"Other processes are working on the {card.name()}. Stop them."


def _lay_out(sections: Mapping[str, list[str]]) -> str:
    """Wrap each section's lines, with its heading to the left of the first."""
    continuation = " " * (_HEADING_WIDTH + 2)
    paragraphs = []
    for heading, lines in sections.items():
        margin = heading.ljust(_HEADING_WIDTH)
        for line in lines:
            paragraphs.append(textwrap.fill(line, _LINE_WIDTH, initial_indent=margin, subsequent_indent=continuation))
            margin = " " * _HEADING_WIDTH
    return "\n".join(paragraphs)


def _busy_cores() -> float:
    watch = LoadWatch()  # it leaves out this process, whose BLAS threads spin for a while after they start
    time.sleep(_LOAD_SECONDS)
    cores, _ = watch.read(machine.default_threads())
    return cores


def _device_line(kind: str, availability: devices.Availability) -> str:
    if availability["count"]:
        return f"{kind}: {availability['count']} found; use DEVICE={kind}"
    state = "unusable, see below" if availability["broken"] else "none"
    return f"{kind}: {state}; {devices.how_to_get(kind)}"


def _card_line(card: nvml.Card) -> str:
    facts = card.describe()
    clock = f"{card.mhz()} of {facts['highest_mhz']} MHz"
    return f"{card.name()}, driver {facts['driver']}, {clock}, open in {card.processes()} processes"


def _pool_line(pool: Mapping[str, Any]) -> str:
    return f"{machine.pool_name(pool)} in {pool['file']}, threads: {pool.get('num_threads', 'unknown')}"


def _load_libraries_in_child() -> _Libraries:
    """Run `_load_libraries` in a child process, because a broken library can take its process down."""
    child = subprocess.run(module_command(__name__), env=inherited_environment(), capture_output=True, text=True)
    answer = re.search(r"^loaded: (.+)$", child.stdout, re.MULTILINE)
    if answer:
        return _Libraries(**json.loads(answer[1]))
    attempted = re.findall(r"^loading: (\w+)$", child.stdout, re.MULTILINE)
    culprit = attempted[-1] if attempted else "torch"
    return _Libraries(pools=[], import_errors={culprit: f"it ended its process with code {child.returncode}"})


def _load_libraries() -> _Libraries:
    import_errors = {}
    for name in _LIBRARY_ADVICE:
        print("\nloading:", name, flush=True)
        try:
            importlib.import_module(name)
        except Exception as error:
            import_errors[name] = f"{type(error).__name__}: {error}"
    return _Libraries(machine.thread_pools(), import_errors)


if __name__ == "__main__":
    print("\nloaded:", json.dumps(asdict(_load_libraries())), flush=True)
