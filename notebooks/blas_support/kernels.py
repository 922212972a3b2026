"""Ask each library which of its kernels it chose, in the process that runs it. Each question is a `Variant`'s probe."""

import ctypes
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

NO_AVX, AVX2, AVX512 = "no AVX", "AVX2", "AVX-512"
MKL_DEFAULT = "default"  # it names no instruction set, as on other makers' CPUs
_BLAS_NAMES = {"openblas": "OpenBLAS", "mkl": "MKL", "blis": "BLIS"}
# The widest comes first, since "zen" would match "zen4" too.
_KERNEL_NAMES_BY_WIDTH = {
    AVX512: r"avx.?512|avx.?10|x86_v4|skylakex|cooperlake|sapphirerapids|skx|knl|zen[4-9]",
    AVX2: r"avx2|x86_v3|haswell|zen",
    NO_AVX: r"sse|no avx|^DEFAULT$|baseline|generic|katmai|prescott|core2|penryn|nehalem",
}


def width_of(kernel: str) -> str:
    """Return the vector width that a kernel's name implies, or "" where the name does not say."""
    if kernel == MKL_DEFAULT:
        return ""
    for width, pattern in _KERNEL_NAMES_BY_WIDTH.items():
        if re.search(pattern, kernel, re.IGNORECASE):
            return width
    return ""


def is_generic(kernel: str) -> bool:
    """Return whether the kernel is one that a library falls back on when it does not know the CPU."""
    return kernel == MKL_DEFAULT or width_of(kernel) == NO_AVX or kernel.lower() == "armv8"


def numpy_blas(*_: Any) -> dict[str, Any]:
    """Ask the BLAS that NumPy has loaded."""
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    if len(pools) != 1:
        raise NotImplementedError(f"not measured: NumPy loaded {len(pools)} BLAS libraries that can be identified")
    (pool,) = pools
    library = _BLAS_NAMES.get(pool["internal_api"], pool["internal_api"])
    kernel = _mkl_kernel(pool["filepath"], "MKL_Get_Version") if library == "MKL" else pool.get("architecture")
    return _reading(library, str(pool["version"]).removesuffix("-Product"), kernel, pool["num_threads"])


def torch_blas(*_: Any) -> dict[str, Any]:
    """Ask the BLAS that torch was built with."""
    import torch

    build_settings = torch.__config__.show()
    name = re.search(r"BLAS_INFO=(\w+)", build_settings)
    library = _BLAS_NAMES.get(name[1], name[1]) if name else "unnamed BLAS"
    mkl_version = re.search(r"Math Kernel Library Version ([\d.]+)", build_settings)
    if not mkl_version:
        return _reading(library, f"of torch {torch.__version__}", None, torch.get_num_threads())
    # MKL is linked statically, which leaves only this name for MKL_Get_Version.
    kernel = _mkl_kernel(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), "mkl_serv_get_version")
    return _reading(library, mkl_version[1], kernel, torch.get_num_threads())


def aten(*_: Any) -> dict[str, Any]:
    """Ask torch which instruction set its native kernels use."""
    import torch

    return _reading("ATen", torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())


def numpy_exp(*_: Any) -> dict[str, Any]:
    """Ask NumPy which loop computes `exp` in float32."""
    if not hasattr(np.lib, "introspect"):
        raise NotImplementedError("not measured: NumPy names its kernels from version 2")
    (loop,) = np.lib.introspect.opt_func_info("^exp$", "float32")["exp"].values()
    return _reading("NumPy", np.__version__, loop["current"], 1)


def onednn(function: Callable, *arguments: Any) -> dict[str, Any]:
    """Read oneDNN's convolution kernels from the log of one call."""
    import torch

    kernels = set(re.findall(r",convolution,\w+:(\w+),", _onednn_log(function, arguments)))
    version_match = re.search(r"MKL-DNN v([\d.]+)", torch.__config__.show())
    version = version_match[1] if version_match else ""
    return _reading("oneDNN", version, " and ".join(sorted(kernels)), torch.get_num_threads())


def _onednn_log(function: Callable, arguments: tuple) -> str:
    """Make a call, and return what oneDNN logged. It writes to the C library's standard output, and not Python's."""
    import torch

    with tempfile.TemporaryFile() as log:
        standard_output = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                function(*arguments)
            ctypes.CDLL(None).fflush(None)
        finally:
            os.dup2(standard_output, 1)
            os.close(standard_output)
        log.seek(0)
        return log.read().decode(errors="replace")


def _reading(library: str, version: str, kernel: str | None, threads: int) -> dict[str, Any]:
    """Return what every probe here returns."""
    kernel = kernel or "unnamed"
    thread_count = "1 thread" if threads == 1 else f"{threads} threads"
    note = f"{library} {version}, {kernel} kernel, {thread_count}"
    return {"library": library, "version": str(version), "kernel": kernel, "threads": threads, "note": note}


class _MklVersion(ctypes.Structure):
    """The C struct that MKL_Get_Version fills."""

    _fields_ = (
        ("numbers", ctypes.c_int * 4),
        ("status", ctypes.c_char_p),
        ("build", ctypes.c_char_p),
        ("processor", ctypes.c_char_p),
        ("platform", ctypes.c_char_p),
    )


def _mkl_kernel(file: str, symbol: str) -> str | None:
    """Call MKL's version function in a shared library, and return its kernel. Return None if it cannot be called."""
    version = _MklVersion()
    try:
        getattr(ctypes.CDLL(file), symbol)(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return mkl_instructions((version.processor or b"").decode())


def mkl_instructions(processor: str) -> str:
    """Return the instruction set in MKL's description of the processor, such as "AVX2"."""
    match = re.search(r"\(Intel\(R\) ((?:AVX|SSE)[^)]*)\)", processor)
    return match[1] if match else MKL_DEFAULT
