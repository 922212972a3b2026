"""Describe the machine and its software, without saying whose it is."""

import contextlib
import importlib.metadata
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
# Folders and secrets are private, and threadpoolctl sets KMP_DUPLICATE_LIB_OK itself, on import.
_UNRECORDED_ENDINGS = ("_DIR", "_PATH", "_TOKEN", "_KEY", "_LIB_OK")
_POOL_KEYS = ("user_api", "internal_api", "version", "num_threads", "threading_layer", "architecture")
MEMORY_SHARE = 0.6  # the most of a machine's or a card's memory that data takes by default
_WRITTEN_BY_A_RUN = ("data/results", "data/example", "reports", "__pycache__", ".ipynb_checkpoints")
_VECTOR_FLAG = re.compile(r"avx\w*|amx\w*|fma|f16c|sse4_2|asimd\w*|sve\w*|bf16|i8mm")


def usable_cpus() -> list[int]:
    """Return the numbers of the logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def default_threads() -> int:
    """Return the number of physical cores that this process may use."""
    limits = [len(usable_cpus()), psutil.cpu_count(logical=False), _performance_cores(), _container_cores()]
    return min(limit for limit in limits if limit)


def _performance_cores() -> int | None:
    """Return Apple silicon's performance cores. psutil counts its efficiency cores, which hold the others back."""
    if sys.platform != "darwin":
        return None
    cores = output_of("sysctl", "-n", "hw.perflevel0.physicalcpu")
    return int(cores) if cores else None


def _container_cores() -> int | None:
    """Return the cores that a container's quota allows. More threads than that would be throttled."""
    fields = _read("/sys/fs/cgroup/cpu.max").split()
    if not fields or not fields[0].isdigit():
        return None
    quota, period = int(fields[0]), int(fields[1])
    return max(1, quota // period)


def memory_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is less."""
    total = psutil.virtual_memory().total
    container_limit = _read("/sys/fs/cgroup/memory.max").strip()
    if container_limit.isdigit():
        return min(total, int(container_limit))
    return total


def cache_bytes() -> int | None:
    """Return what the caches of the usable CPUs hold together, or None where the system does not say."""
    sizes = {}
    for cpu in usable_cpus():
        for folder in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            kibibytes = re.fullmatch(r"(\d+)K\s*", _read(f"{folder}/size"))
            if kibibytes:
                cache = folder.name, _read(f"{folder}/shared_cpu_list")  # so that a shared cache counts once
                sizes[cache] = 1024 * int(kibibytes[1])
    return sum(sizes.values()) or None


def memory_budget(preset: str, memory_gib: float | None, card_bytes: int | None = None) -> float:
    """Return the bytes that one worker's data may take. Raise UsageError if `memory_gib` is more than there is."""
    if memory_gib is not None:
        _require_memory(memory_gib, card_bytes)
        return memory_gib * 2**30
    wanted = MEMORY_SHARE * card_bytes if card_bytes else PRESETS[preset].memory_gib * 2**30
    # Even with a card, the host builds the inputs and the reference.
    return min(wanted, MEMORY_SHARE * memory_bytes())


def _require_memory(memory_gib: object, card_bytes: int | None) -> None:
    if card_bytes:
        owner, available_gib = "the card's", card_bytes / 2**30
    else:
        owner, available_gib = "this machine's", memory_bytes() / 2**30
    if isinstance(memory_gib, bool) or not isinstance(memory_gib, int | float) or not 0 < memory_gib <= available_gib:
        raise UsageError(f"memory_gib must be above 0 and at most {owner} {available_gib:.3g}, not {memory_gib!r}")


def speed_variables() -> dict[str, str]:
    """Return the environment variables that are set and can affect speed."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _SPEED_VARIABLE.fullmatch(name) and not name.endswith(_UNRECORDED_ENDINGS)
    }


def identity() -> dict[str, Any]:
    """Return the facts about this machine that must stay the same for two studies to belong to one run."""
    cpuinfo = _read("/proc/cpuinfo")
    huge_pages = re.search(r"\[(\w+)\]", _read("/sys/kernel/mm/transparent_hugepage/enabled"))
    return {
        "cpu": _cpu_name(cpuinfo),
        "cpu_flags": sorted(filter(_VECTOR_FLAG.fullmatch, _cpu_flags(cpuinfo))),
        "cpus": len(usable_cpus()),
        "memory_gib": round(memory_bytes() / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "huge_pages": huge_pages[1] if huge_pages else "unknown",
        "versions": _installed_versions(),
        "variables": speed_variables(),
    }


def _installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


def is_virtual() -> bool:
    """Return whether the CPU says that a hypervisor runs it. Only x86 under Linux says."""
    return "hypervisor" in _cpu_flags(_read("/proc/cpuinfo"))


def replaced_allocator(variables: Mapping[str, str]) -> str:
    """Return the allocator that these variables preload in place of glibc's, or "". Intel's images preload tcmalloc."""
    match = re.search(r"(tc|je|mi|tbb)malloc", variables.get("LD_PRELOAD", ""))
    return match[0] if match else ""


def loaded_versions(modules: Iterable[str]) -> dict[str, str]:
    """Return the versions of the usual libraries and of these modules, as this process really imported them."""
    versions = {"python": platform.python_version()}
    for name in (*_WORKER_LIBRARIES, *modules):
        version = getattr(sys.modules.get(name), "__version__", None)
        if version:
            versions[name] = str(version)
    return versions


def thread_pools() -> list[dict[str, Any]]:
    """Describe the BLAS and OpenMP libraries that are loaded in this process, with threadpoolctl's keys."""
    pools = []
    for pool in threadpoolctl.threadpool_info():
        details = {key: pool[key] for key in _POOL_KEYS if pool.get(key)}
        pools.append({"file": Path(pool["filepath"]).name, **details})

    torch = sys.modules.get("torch")
    if torch:  # it links its BLAS statically, out of threadpoolctl's sight
        blas = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
        if blas:
            threads = torch.get_num_threads()
            pools.append({"file": "torch", "user_api": "blas", "internal_api": blas[1], "num_threads": threads})
    return pools


def pool_name(pool: Mapping[str, Any]) -> str:
    """Name one of `thread_pools`, as in "openblas 0.3.30 Haswell"."""
    return " ".join(str(pool[key]) for key in ("internal_api", "version", "architecture") if key in pool)


def has_cpp_compiler() -> bool:
    return any(map(shutil.which, [os.environ.get("CXX", "g++"), "clang++"]))


def git_commit() -> str:
    """Return the commit of the checkout that holds the working folder, or "" if none does.

    It is followed by "with changes" if any file differs from it, other than those that a run itself writes.
    """
    commit = output_of("git", "rev-parse", "--verify", "--short=12", "HEAD")
    if not commit:
        return ""
    ignored = [f":(top,exclude,glob)**/{folder}/**" for folder in _WRITTEN_BY_A_RUN]
    changed = output_of("git", "--no-optional-locks", "status", "--porcelain", "--", ":/", *ignored)
    return f"{commit} with changes" if changed else commit


def output_of(*command: str) -> str:
    """Return what a command prints, or "" if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def _cpu_name(cpuinfo: str) -> str:
    model_name = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    name = model_name[1] if model_name else _cpu_name_from_commands()
    numbers = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", cpuinfo, re.MULTILINE)
    if numbers:
        return f"{name} (family {numbers[1]}, model {numbers[2]})"
    return name


def _cpu_flags(cpuinfo: str) -> list[str]:
    flags = re.search(r"^(?:flags|Features)\s*: (.+)", cpuinfo, re.MULTILINE)
    return flags[1].split() if flags else []


def _cpu_name_from_commands() -> str:
    """Ask lscpu, and then sysctl, for the CPU's name. On Arm, /proc/cpuinfo has only a number, and macOS lacks both."""
    models = re.findall(r"^\s*Model name:\s*(\w.*)", output_of("env", "LC_ALL=C", "lscpu"), re.MULTILINE)
    return " and ".join(models) or output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _read(path: str) -> str:
    """Return a file's text, or "" if this system has no such file."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""
