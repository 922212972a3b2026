"""Describe the machine and its software, without saying whose it is."""

import contextlib
import importlib.metadata
import math
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl

from opstudy.errors import UsageError
from opstudy.spec import PRESETS

_LIBRARIES = ("opstudy", "torch", "numpy", "numba", "pandas", "pyarrow", "habana-torch-plugin")
_WORKER_LIBRARIES = ("torch", "numpy", "numba", "triton")
_SPEED_VARIABLE = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|NUMBA|MALLOC|ONEDNN|DNNL|ZENDNNL?|ZENTORCH|PT_HPU|PYTORCH|TORCHINDUCTOR)_\w+"
    r"|ATEN_CPU_CAPABILITY|PYTENSOR_FLAGS|NPY_DISABLE_CPU_FEATURES|NUMPY_MADVISE_HUGEPAGE|THP_MEM_ALLOC_ENABLE|GLIBC_TUNABLES"
    r"|LD_PRELOAD|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    r"|TRITON_(F32_DEFAULT|INTERPRET)|PT_ENABLE_INT64_SUPPORT"
)
_WRITTEN_BY_A_RUN = ("data/results", "data/example", "reports", "__pycache__", ".ipynb_checkpoints")
_VECTOR_FLAG = re.compile(r"avx\w*|amx\w*|fma|f16c|sse4_2|asimd\w*|sve\w*|bf16|i8mm")


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def default_threads() -> int:
    """The physical cores that this process may use. More threads than a container's quota would be throttled."""
    limits = [len(usable_cpus()), psutil.cpu_count(logical=False) or math.inf]
    if sys.platform == "darwin":  # psutil counts Apple's efficiency cores too, which would hold the others back
        limits.append(int(output_of("sysctl", "-n", "hw.perflevel0.physicalcpu") or limits[0]))
    quota = _read("/sys/fs/cgroup/cpu.max").split()
    if quota and quota[0].isdigit():
        limits.append(max(1, int(quota[0]) // int(quota[1])))
    return int(min(limits))


def memory_bytes() -> int:
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


def cache_bytes() -> int | None:
    """What the caches of the usable CPUs hold together; None where the system does not say."""
    sizes = {}
    for cpu in usable_cpus():
        for folder in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            if size := re.fullmatch(r"(\d+)K\s*", _read(f"{folder}/size")):
                sizes[folder.name, _read(f"{folder}/shared_cpu_list")] = 1024 * int(size[1])
    return sum(sizes.values()) or None


def memory_budget(preset: str, memory_gib: float | None, card_bytes: int | None = None) -> float:
    """The bytes that one worker's data may take. With a card, the host still builds the inputs and the reference."""
    if memory_gib is None:
        return min(0.6 * card_bytes if card_bytes else PRESETS[preset].memory_gib * 2**30, 0.6 * memory_bytes())
    most, whose = (card_bytes or memory_bytes()) / 2**30, "the card's" if card_bytes else "this machine's"
    if isinstance(memory_gib, bool) or not isinstance(memory_gib, int | float) or not 0 < memory_gib <= most:
        raise UsageError(f"memory_gib must be above 0 and at most {whose} {most:.3g}, not {memory_gib!r}")
    return memory_gib * 2**30


def speed_variables() -> dict[str, str]:
    # threadpoolctl sets KMP_DUPLICATE_LIB_OK itself, on import.
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _SPEED_VARIABLE.fullmatch(name) and not name.endswith(("_DIR", "_PATH", "_TOKEN", "_KEY", "_LIB_OK"))
    }


def identity() -> dict[str, Any]:
    """What must stay the same for two studies to belong to one run."""
    cpuinfo = _read("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    family = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", cpuinfo, re.MULTILINE)
    huge_pages = re.search(r"\[(\w+)\]", _read("/sys/kernel/mm/transparent_hugepage/enabled"))
    cpu = model[1] if model else _cpu_without_model_name()
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return {
        "cpu": f"{cpu} (family {family[1]}, model {family[2]})" if family else cpu,
        "cpu_flags": sorted(filter(_VECTOR_FLAG.fullmatch, _cpu_flags(cpuinfo))),
        "cpus": len(usable_cpus()),
        "memory_gib": round(memory_bytes() / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "huge_pages": huge_pages[1] if huge_pages else "unknown",
        "versions": versions,
        "variables": speed_variables(),
    }


def is_virtual() -> bool:
    """Whether the CPU says that a hypervisor runs it. Only x86 under Linux does."""
    return "hypervisor" in _cpu_flags(_read("/proc/cpuinfo"))


def replaced_allocator(variables: Mapping[str, str]) -> str:
    """The allocator that is preloaded in place of glibc's, as tcmalloc is in Intel's containers; empty if none is."""
    match = re.search(r"(tc|je|mi|tbb)malloc", variables.get("LD_PRELOAD", ""))
    return match[0] if match else ""


def loaded_versions(modules: Iterable[str]) -> dict[str, str]:
    """Of the modules that this process really imported, whatever is installed."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in (*_WORKER_LIBRARIES, *modules)}
    return {"python": platform.python_version()} | {name: str(version) for name, version in found.items() if version}


def thread_pools() -> list[dict[str, Any]]:
    """The BLAS and OpenMP libraries loaded in this process."""
    keys = ("user_api", "internal_api", "version", "num_threads", "threading_layer", "architecture")
    pools = [
        {"file": Path(pool["filepath"]).name, **{key: pool[key] for key in keys if pool.get(key)}}
        for pool in threadpoolctl.threadpool_info()
    ]
    # torch links its BLAS statically, out of threadpoolctl's sight.
    if (torch := sys.modules.get("torch")) and (blas := re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())):
        pools.append(
            {"file": "torch", "user_api": "blas", "internal_api": blas[1], "num_threads": torch.get_num_threads()}
        )
    return pools


def pool_name(pool: Mapping[str, Any]) -> str:
    return " ".join(str(pool[key]) for key in ("internal_api", "version", "architecture") if key in pool)


def has_cpp_compiler() -> bool:
    return any(map(shutil.which, [os.environ.get("CXX", "g++"), "clang++"]))


def git_commit() -> str:
    """Of the checkout that holds the working folder, if one does. What a run itself writes is no change."""
    if not (commit := output_of("git", "rev-parse", "--verify", "--short=12", "HEAD")):
        return ""
    ignored = [f":(top,exclude,glob)**/{folder}/**" for folder in _WRITTEN_BY_A_RUN]
    changed = output_of("git", "--no-optional-locks", "status", "--porcelain", "--", ":/", *ignored)
    return f"{commit} with changes" if changed else commit


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def _cpu_flags(cpuinfo: str) -> list[str]:
    flags = re.search(r"^(?:flags|Features)\s*: (.+)", cpuinfo, re.MULTILINE)
    return flags[1].split() if flags else []


def _cpu_without_model_name() -> str:
    """On Arm, /proc/cpuinfo gives only a part number, which lscpu knows by name. macOS has neither."""
    models = re.findall(r"^\s*Model name:\s*(\w.*)", output_of("env", "LC_ALL=C", "lscpu"), re.MULTILINE)
    return " and ".join(models) or output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
