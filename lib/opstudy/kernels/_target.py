"""Whether Numba compiles, and what the processor that it compiles for can do."""

import os
import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features


def _cpu_features() -> list[str]:
    """Return the features that Numba compiles for, such as "+fma": those that the user set, or else the host's."""
    features = vars(config)["CPU_FEATURES"]
    if features is None:
        features = get_host_cpu_features()
    return features.split(",")


def _vector_bits(features: list[str]) -> int:
    """Return the width of the loops' vectors. LLVM splits one that is wider than the registers, so either runs."""
    setting = os.environ.get("OPSTUDY_VECTOR_BITS")
    if not setting:
        return 512 if "+avx512bw" in features else 256
    if setting not in ("256", "512"):
        raise ValueError(f"OPSTUDY_VECTOR_BITS must be 256 or 512, not {setting!r}")
    return int(setting)


_FEATURES = _cpu_features()
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

# The loops are made of LLVM intrinsics, so under NUMBA_DISABLE_JIT they cannot run as Python either.
CAN_COMPILE = not vars(config)["DISABLE_JIT"]

# Elsewhere LLVM converts float16 by calling a runtime library that Numba does not link.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or _IS_ARM

FUSES_MULTIPLY_ADD = "+fma" in _FEATURES or _IS_ARM

VECTOR_BITS = _vector_bits(_FEATURES)
