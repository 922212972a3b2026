"""Inside a worker: ask each library which of its kernels it chose. Each function that asks is a `Variant`'s probe."""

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
_WIDTHS = {
    AVX512: r"avx.?512|avx.?10|x86_v4|skylakex|cooperlake|sapphirerapids|skx|knl|zen[4-9]",
    AVX2: r"avx2|x86_v3|haswell|zen",
    NO_AVX: r"sse|no avx|^DEFAULT$|baseline|generic|katmai|prescott|core2|penryn|nehalem",
}


def width_of(kernel: str) -> str:
    """The vector width that a kernel's name implies. It is empty where the name does not say."""
    if kernel == MKL_DEFAULT:
        return ""
    return next((width for width, pattern in _WIDTHS.items() if re.search(pattern, kernel, re.IGNORECASE)), "")


def is_generic(kernel: str) -> bool:
    """Whether the kernel is one that a library falls back on when it does not know the CPU."""
    return kernel == MKL_DEFAULT or width_of(kernel) == NO_AVX or kernel.lower() == "armv8"


def numpy_blas(*_: Any) -> dict[str, Any]:
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    if len(pools) != 1:
        raise NotImplementedError(f"not measured: NumPy loaded {len(pools)} BLAS libraries that can be identified")
    (pool,) = pools
    library = _BLAS_NAMES.get(pool["internal_api"], pool["internal_api"])
    kernel = _mkl_kernel(pool["filepath"], "MKL_Get_Version") if library == "MKL" else pool.get("architecture")
    return _reading(library, str(pool["version"]).removesuffix("-Product"), kernel, pool["num_threads"])


def torch_blas(*_: Any) -> dict[str, Any]:
    import torch

    settings, kernel = torch.__config__.show(), None
    name = re.search(r"BLAS_INFO=(\w+)", settings)
    version = re.search(r"Math Kernel Library Version ([\d.]+)", settings)
    if version:  # linked statically, which leaves only this name for the same function
        kernel = _mkl_kernel(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), "mkl_serv_get_version")
    library = _BLAS_NAMES.get(name[1], name[1]) if name else "unnamed BLAS"
    return _reading(
        library, version[1] if version else f"of torch {torch.__version__}", kernel, torch.get_num_threads()
    )


def aten(*_: Any) -> dict[str, Any]:
    import torch

    return _reading("ATen", torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())


def numpy_exp(*_: Any) -> dict[str, Any]:
    if not hasattr(np.lib, "introspect"):
        raise NotImplementedError("not measured: NumPy names its kernels from version 2")
    (loop,) = np.lib.introspect.opt_func_info("^exp$", "float32")["exp"].values()
    return _reading("NumPy", np.__version__, loop["current"], 1)


def onednn(function: Callable, *arguments: Any) -> dict[str, Any]:
    """From the log of a call, which oneDNN writes to the C library's standard output."""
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
        kernels = re.findall(r",convolution,\w+:(\w+),", log.read().decode(errors="replace"))
    version = re.search(r"MKL-DNN v([\d.]+)", torch.__config__.show())
    return _reading(
        "oneDNN", version[1] if version else "", " and ".join(sorted(set(kernels))), torch.get_num_threads()
    )


def _reading(library: str, version: str, kernel: str | None, threads: int) -> dict[str, Any]:
    kernel = kernel or "unnamed"
    note = f"{library} {version}, {kernel} kernel, {threads} thread{'s' * (threads != 1)}"
    return {"library": library, "version": str(version), "kernel": kernel, "threads": threads, "note": note}


class _MklVersion(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_int * 4),
        *((name, ctypes.c_char_p) for name in ("status", "build", "processor", "platform")),
    )


def _mkl_kernel(file: str, symbol: str) -> str | None:
    version = _MklVersion()
    try:
        getattr(ctypes.CDLL(file), symbol)(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return mkl_instructions((version.processor or b"").decode())


def mkl_instructions(processor: str) -> str:
    named = re.search(r"\(Intel\(R\) ((?:AVX|SSE)[^)]*)\)", processor)
    return named[1] if named else MKL_DEFAULT
