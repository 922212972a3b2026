"""Run a function in one library, on a given number of threads or held to one vector width."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blas_support import kernels
from blas_support.kernels import AVX2, AVX512, NO_AVX
from opstudy import Variant, environments
from opstudy.system import machine

ALL_THREADS, ONE_THREAD = "all threads", "1 thread"
THREADS = (ALL_THREADS, ONE_THREAD)
WIDTHS = (AVX2, AVX512, NO_AVX)

# The variable that holds each library to a width, and its value for each width.
_SWITCHES = {
    "OPENBLAS_CORETYPE": {NO_AVX: "Prescott", AVX2: "Haswell", AVX512: "SkylakeX"},
    "BLIS_ARCH_TYPE": {NO_AVX: "generic", AVX2: "haswell", AVX512: "skx"},
    "MKL_ENABLE_INSTRUCTIONS": {NO_AVX: "SSE4_2", AVX2: "AVX2", AVX512: "AVX512"},
    "ATEN_CPU_CAPABILITY": {NO_AVX: "default", AVX2: "avx2", AVX512: "avx512"},
    "ONEDNN_MAX_CPU_ISA": {NO_AVX: "SSE41", AVX2: "AVX2", AVX512: "AVX512_CORE"},
}
# Every variable that would choose for a library. The workers run without them.
OVERRIDES = (
    *_SWITCHES,
    *("OPENBLAS_L2_SIZE", "MKL_CBWR", "MKL_DEBUG_CPU_TYPE", "MKL_DOMAIN_NUM_THREADS", "MKL_THREADING_LAYER"),
    *("DNNL_MAX_CPU_ISA", "NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES", "BLIS_JC_NT", "BLIS_IC_NT"),
)
# A forced kernel is not checked against the CPU, and would die on its first instruction.
_NEEDED_FLAGS = {NO_AVX: {"sse4_2"}, AVX2: {"avx2", "fma"}, AVX512: {"avx512f", "avx512bw", "avx512dq", "avx512vl"}}


@dataclass(frozen=True)
class Library:
    """A library, and how to ask it which kernel it runs."""

    name: str
    probe: Callable[..., dict[str, Any]]  # one of kernels.py
    environment: environments.Environment | None = None  # None: the notebook's own
    install: str = ""  # the shell command that gives a reader this library
    takes_tensors: bool = False  # arrays become tensors before the call, untimed

    def variant(self, function: Callable, setting: str) -> Variant:
        """Return the function as a variant in this library.

        `setting` is one of THREADS, or one of WIDTHS, which run on one thread.
        """
        if setting in WIDTHS and not _NEEDED_FLAGS[setting] <= cpu_flags():
            instructions = "SSE4.2" if setting == NO_AVX else setting
            return environments.unavailable(f"this CPU has no {instructions}")
        make_variant = self.environment.variant if self.environment else Variant
        return make_variant(
            function,
            prepare=self._confirmation(function, setting),
            probe=self.probe,
            env=self._variables(setting),
            paste=self._paste(setting),
        )

    def _variables(self, setting: str) -> dict[str, str | None]:
        """Return the environment variables for a setting. None clears one."""
        variables: dict[str, str | None] = dict.fromkeys(OVERRIDES)
        if setting != ALL_THREADS:
            variables["OMP_NUM_THREADS"] = "1"
        if setting in WIDTHS:
            variables |= {name: values[setting] for name, values in _SWITCHES.items()}
            if not self.environment:  # another NumPy build may have other features than the one that is asked here
                variables["NPY_DISABLE_CPU_FEATURES"] = _wider_numpy_features(setting)
        return variables

    def _confirmation(self, function: Callable, setting: str) -> Callable:
        """Return a prepare step that declines unless it finds the library and the width that the variant promises."""
        # The step must not hold `self`, or a worker would have to import this module's dependencies.
        name, probe, takes_tensors = self.name, self.probe, self.takes_tensors
        is_numpy_build = self.environment is not None

        def confirm(*arguments: Any) -> tuple:
            if takes_tensors:
                import torch

                arguments = tuple(map(torch.from_numpy, arguments))
            reading = probe(function, *arguments)
            widths = {kernels.width_of(kernel) for kernel in reading["kernel"].split(" and ")}
            if setting in WIDTHS and widths != {setting}:
                note = reading["note"]
                raise NotImplementedError(f"not measured: the switch to {setting} was not confirmed ({note})")
            if is_numpy_build and reading["library"] != name:
                raise NotImplementedError(f"not measured: NumPy loaded {reading['library']} in place of {name}")
            return arguments

        return confirm

    def _paste(self, setting: str) -> str:
        """Return what a reader pastes to get this variant: shell commands for a NumPy build, and Python for torch."""
        lines = []
        if self.install:
            lines.append(self.install)
            if setting == ONE_THREAD:
                lines.append("export OMP_NUM_THREADS=1")
        elif self.takes_tensors:
            lines += ["import torch", ""]
            if setting == ONE_THREAD:
                lines.append("torch.set_num_threads(1)")
            lines.append("# Call torch on tensors: torch.from_numpy(array) makes one without a copy.")
        return "\n".join(lines)


def across(libraries: Iterable[Library], function: Callable, settings: tuple[str, ...]) -> dict[str, Variant]:
    """Return a variant for each library and setting, with a name such as "MKL, 1 thread"."""
    variants = {}
    for library in libraries:
        for setting in settings:
            variants[f"{library.name}, {setting}"] = library.variant(function, setting)
    return variants


def cpu_flags() -> set[str]:
    """Return the CPU's feature flags. Outside Linux there are none, so no width is forced."""
    return set(machine.identity()["cpu_flags"])


def _wider_numpy_features(width: str) -> str:
    """Return the features that this NumPy must do without to stay at a width."""
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    wider = {AVX512: (), AVX2: (AVX512,), NO_AVX: (AVX512, AVX2)}[width]
    return " ".join(feature for feature in features if kernels.width_of(feature) in wider)
