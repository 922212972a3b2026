"""Whether Numba compiles, and what the processor that it compiles for can do."""

import os
import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_chosen_features = vars(config)["CPU_FEATURES"]
_FEATURES = (get_host_cpu_features() if _chosen_features is None else _chosen_features).split(",")
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

# The loops are made of LLVM intrinsics, so under NUMBA_DISABLE_JIT they cannot run as Python either.
CAN_COMPILE = not vars(config)["DISABLE_JIT"]

# Elsewhere LLVM converts float16 by calling a runtime library that Numba does not link.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or _IS_ARM

FUSES_MULTIPLY_ADD = "+fma" in _FEATURES or _IS_ARM

# LLVM splits a vector that is wider than the registers, so either width runs anywhere.
_bits = os.environ.get("OPSTUDY_VECTOR_BITS") or ("512" if "+avx512bw" in _FEATURES else "256")
if _bits not in ("256", "512"):
    raise ValueError(f"OPSTUDY_VECTOR_BITS must be 256 or 512, not {_bits!r}")
VECTOR_BITS = int(_bits)
