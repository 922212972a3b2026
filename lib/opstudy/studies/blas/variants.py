"""The libraries, their environments, and the switches that hold each to one vector width."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opstudy import environments
from opstudy.environments import Environment
from opstudy.errors import require_choice, require_whole_number
from opstudy.spec import Function, Op, Variant
from opstudy.studies.blas import kernels, work
from opstudy.studies.blas.kernels import AVX2, AVX512, NO_AVX
from opstudy.system import machine

LIBRARIES = ("OpenBLAS", "MKL", "BLIS", "torch")
WIDTHS = (AVX2, AVX512, NO_AVX)
ONE_THREAD, ALL_THREADS = "1 thread", "all threads"

_SWITCHES = {
    "OPENBLAS_CORETYPE": {NO_AVX: "Prescott", AVX2: "Haswell", AVX512: "SkylakeX"},
    "BLIS_ARCH_TYPE": {NO_AVX: "generic", AVX2: "haswell", AVX512: "skx"},
    "MKL_ENABLE_INSTRUCTIONS": {NO_AVX: "SSE4_2", AVX2: "AVX2", AVX512: "AVX512"},
    "ATEN_CPU_CAPABILITY": {NO_AVX: "default", AVX2: "avx2", AVX512: "avx512"},
    "ONEDNN_MAX_CPU_ISA": {NO_AVX: "SSE41", AVX2: "AVX2", AVX512: "AVX512_CORE"},
}
# Whatever else would choose for a library.
OVERRIDES = (
    *_SWITCHES,
    *("OPENBLAS_L2_SIZE", "MKL_CBWR", "MKL_DEBUG_CPU_TYPE", "MKL_DOMAIN_NUM_THREADS", "MKL_THREADING_LAYER"),
    *("DNNL_MAX_CPU_ISA", "NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES", "BLIS_JC_NT", "BLIS_IC_NT"),
)
# A forced kernel is not checked against the CPU, and would die on its first instruction.
_FLAGS = {NO_AVX: {"sse4_2"}, AVX2: {"avx2", "fma"}, AVX512: {"avx512f", "avx512bw", "avx512dq", "avx512vl"}}


@dataclass(frozen=True)
class Library:
    name: str
    read: Function  # the probe that says which kernel runs
    environment: Environment | None = None  # None: the notebook's own
    paste: str = ""

    def variant(self, function: Function, setting: str, *, in_torch: bool = False) -> Variant:
        """`setting` is a thread count, or a width, which runs on one thread."""
        variables: dict[str, str | None] = dict.fromkeys(OVERRIDES)
        if setting != ALL_THREADS:
            variables["OMP_NUM_THREADS"] = "1"
        if setting in WIDTHS:
            if not _FLAGS[setting] <= set(machine.identity()["cpu_flags"]):
                return environments.unavailable(f"this CPU has no {'SSE4.2' if setting == NO_AVX else setting}")
            variables |= {name: values[setting] for name, values in _SWITCHES.items()}
            variables["NPY_DISABLE_CPU_FEATURES"] = None if self.environment else _wider_numpy_features(setting)
        read, name = self.read, self.name

        def confirm(*arguments: Any) -> tuple:
            if in_torch:
                arguments = tuple(map(sys.modules["torch"].from_numpy, arguments))
            found = read(function, *arguments)
            if setting in WIDTHS and {kernels.width_of(k) for k in found["kernel"].split(" and ")} != {setting}:
                raise NotImplementedError(f"not measured: the switch to {setting} was not confirmed ({found['note']})")
            if name in LIBRARIES[:3] and found["library"] != name:
                raise NotImplementedError(f"not measured: NumPy loaded {found['library']} in place of {name}")
            return arguments

        paste = self.paste + "\nexport OMP_NUM_THREADS=1" * (setting == ONE_THREAD)
        make = self.environment.variant if self.environment else Variant
        return make(function, prepare=confirm, probe=read, env=variables, paste=paste)


def install() -> list[Library]:
    libraries = []
    for name in LIBRARIES[:3]:
        build = f"libblas=*=*_{name.lower()}"
        environment = environments.from_conda(f"numpy-{name.lower()}", ["numpy", build])
        libraries.append(
            Library(name, kernels.numpy_blas, environment, f'conda install -c conda-forge numpy "{build}"')
        )
    return [*libraries, Library("torch", kernels.torch_blas, paste="# the same call on torch tensors")]


def across(libraries: list[Library], function: Function, settings: tuple[str, ...]) -> dict[str, Variant]:
    return {
        f"{library.name}, {setting}": library.variant(function, setting, in_torch=library.name == "torch")
        for library in libraries
        for setting in settings
    }


def by_width() -> dict[str, dict[str, Variant]]:
    """For each operation other than matmul, its variants."""
    softmax = across([Library("torch", kernels.aten)], work.torch_softmax, WIDTHS)
    softmax |= across([Library("NumPy", kernels.numpy_exp)], work.numpy_softmax, WIDTHS)
    return {"softmax": softmax, "inference": across([Library("oneDNN", kernels.onednn)], work.infer, WIDTHS)}


def _wider_numpy_features(width: str) -> str:
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    wider = {AVX512: (), AVX2: (AVX512,), NO_AVX: (AVX512, AVX2)}[width]
    return " ".join(feature for feature in features if kernels.width_of(feature) in wider)


def _footprint(n: int, dtype: str) -> float:
    require_whole_number("a matrix's side", n, least=8)
    require_choice("dtype", dtype, ["float32", "float64"])
    return 64 * n**2


MATMUL = Op(
    "matmul",
    reference=work.product_on_signs,
    check=work.is_the_product,
    setup=work.two_matrices,
    cases=[],
    footprint=_footprint,
)
MATVEC = replace(MATMUL, name="matrix-vector", reference=work.times, check="scaled", setup=work.matrix_and_vector)
CHOLESKY = replace(
    MATMUL, name="Cholesky", reference=work.matrix_on_signs, check=work.is_the_factor, setup=work.positive_definite
)
GIGAFLOPS: Mapping[str, Function] = {
    MATMUL.name: lambda n, **_: 2 * n**3 / 1e9,
    MATVEC.name: lambda n, **_: 2 * n**2 / 1e9,
    CHOLESKY.name: lambda n, **_: n**3 / 3e9,
}
