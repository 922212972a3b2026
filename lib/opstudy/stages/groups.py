"""Split a job into groups of variants that can share a process, and give each group its environment."""

import sys
from dataclasses import dataclass

from opstudy.job import Job, PackedVariant
from opstudy.stages import preloading
from opstudy.system import devices
from opstudy.system.processes import NO_ALLOCATOR_THREAD, inherited_environment
from opstudy.workers import other_python
from opstudy.workers.interpreter import Environment

# glibc moves both thresholds as a process runs, so one variant's temporary could speed up another for good.
PINNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Numba is among them because its first parallel call sets torch's count to its own.
_THREADED_LIBRARIES = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMBA")


@dataclass(frozen=True)
class Group:
    """Variants that take turns in one process, and their tasks at one thread count."""

    number: int  # the same for each thread count of a sweep
    variants: tuple[str, ...]
    tasks: tuple[int, ...]
    threads: int
    environment: Environment


def may_fork(job: Job) -> bool:
    """Return whether interpreters may fork. macOS's libraries do not survive it, and a card takes seconds to reopen."""
    return sys.platform == "linux" and not devices.is_accelerator(job.device)


def variants_by_group(job: Job) -> list[list[str]]:
    names: dict[object, list[str]] = {}
    for name in job.variants:
        names.setdefault(job.group_of(name), []).append(name)
    return list(names.values())


def groups_of(job: Job, *, shares_cores: bool = False) -> list[Group]:
    """Return the groups, the baseline's first. `shares_cores` is for processes that will compete for cores."""
    groups = []
    for number, names in enumerate(variants_by_group(job)):
        variant = job.variants[names[0]]
        modules = _libraries(job, variant)
        for count in dict.fromkeys(task.threads for task in job.tasks):
            tasks = tuple(index for index, task in enumerate(job.tasks) if task.threads == count)
            threads = _threads_of(variant) or count
            variables = _variables(job, variant, threads, shares_cores)
            environment = Environment(variant.python, tuple(variables.items()), may_fork(job), modules)
            groups.append(Group(number, tuple(names), tasks, threads, environment))
    return groups


def _libraries(job: Job, variant: PackedVariant) -> tuple[str, ...]:
    """Return the libraries that are worth importing ahead, for all the variants that share this one's interpreter."""
    modules: list[str] = []
    for other in job.variants.values():
        if other.environment == variant.environment:
            modules += filter(preloading.is_harmless, other.needs)
            if other.compiles:
                modules.append(preloading.COMPILER)
    return tuple(dict.fromkeys(modules))


def _threads_of(variant: PackedVariant) -> int | None:
    setting = variant.env.get("OMP_NUM_THREADS") or ""
    return int(setting) if setting.isdecimal() else None


def _variables(job: Job, variant: PackedVariant, threads: int, shares_cores: bool) -> dict[str, str]:
    variables = other_python.environment() if variant.python else inherited_environment()
    variables |= PINNED_ALLOCATOR
    variables |= {f"{library}_NUM_THREADS": str(threads) for library in _THREADED_LIBRARIES}
    if sys.platform == "darwin":
        variables["VECLIB_MAXIMUM_THREADS"] = str(threads)  # for Apple's Accelerate
    if shares_cores:  # a thread that spins while it waits can make a 2 µs call of another process take 8 ms
        variables["OMP_WAIT_POLICY"] = "PASSIVE"
    variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would still be starting during a timing
    variables |= NO_ALLOCATOR_THREAD
    with_variants = {**variables, **job.device_variables, **variant.env}
    return {name: value for name, value in with_variants.items() if value is not None}
