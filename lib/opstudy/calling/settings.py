"""Settings that hold for a whole process, so that a variant which changes one changes its neighbours' times."""

import functools
import gc
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from opstudy.spec import as_label

State = dict[str, Any]

_TORCH_SWITCHES = (
    *("mkldnn.enabled", "mkldnn.deterministic", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "opt_einsum.enabled"),
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
)
_SMALLEST_FLOAT = 5e-324


def read(tf32: Callable[[], object]) -> State:
    """Each setting, under the name that a message gives it."""
    found = {"the TF32 settings": tf32()}
    for name, getter in _getters().items():
        try:
            found[name] = getter()
        except Exception:  # this torch lacks it, or refuses to read it after a change
            found[name] = None
    found["a BLAS or OpenMP thread count"] = [pool.num_threads for pool in thread_pools()]
    return found


def callers_modes() -> State:
    """The modes that the caller has set, which its workers take on. Only those that are not torch's defaults."""
    if not (torch := sys.modules.get("torch")):
        return {}
    kinds = [kind for kind in ("cpu", "cuda", "hpu", "xpu", "mps") if _autocasts(torch, kind)]
    modes = {
        "no_grad": not torch.is_grad_enabled(),
        "inference_mode": torch.is_inference_mode_enabled(),
        "autocast": {kind: as_label(torch.get_autocast_dtype(kind)) for kind in kinds},
        "default_dtype": torch.get_default_dtype() != torch.float32 and as_label(torch.get_default_dtype()),
    }
    return {name: value for name, value in modes.items() if value}


def adopt(modes: State) -> None:
    """Those that hold for a whole process. Autocast and inference mode are entered around the calls."""
    if modes and (torch := sys.modules.get("torch")):
        torch.set_grad_enabled("no_grad" not in modes)
        torch.set_default_dtype(getattr(torch, modes.get("default_dtype", "float32")))


def _autocasts(torch: Any, kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def changes(before: State, after: State) -> list[str]:
    changed = [name for name in before if before[name] != after[name]]
    if "torch's thread count" in changed:  # which sets OpenMP's too
        return [name for name in changed if name != "a BLAS or OpenMP thread count"]
    return changed


@functools.cache
def thread_pools() -> list[Any]:
    """Those that were loaded when this was first called, since looking takes 10 ms."""
    return threadpoolctl.ThreadpoolController().lib_controllers


@functools.cache
def _getters() -> dict[str, Callable[[], object]]:
    getters: dict[str, Callable[[], object]] = {
        "the flushing of denormals": lambda: _SMALLEST_FLOAT * 2 == 0,
        "the CPUs that it may use": lambda: os.sched_getaffinity(0),
        "its priority": lambda: os.getpriority(os.PRIO_PROCESS, 0),
        "garbage collection": lambda: (gc.isenabled(), gc.get_threshold()),
        "Python's tracing": lambda: (sys.gettrace(), sys.getprofile()),
        "NumPy's error handling": np.geterr,
    }
    if not (torch := sys.modules.get("torch")):
        return getters
    attention = ("flash", "mem_efficient", "math", "cudnn")
    getters |= {
        "torch's thread count": torch.get_num_threads,
        "the default dtype": torch.get_default_dtype,
        "grad mode": lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "autocast": lambda: [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")],
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "the precision of matrix products": torch.get_float32_matmul_precision,
        "the back ends for attention": lambda: [getattr(torch.backends.cuda, f"{x}_sdp_enabled")() for x in attention],
        "the default device, or another mode": lambda: (
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
        ),
    }
    for switch in _TORCH_SWITCHES:
        getters[f"torch.backends.{switch}"] = functools.partial(operator.attrgetter(switch), torch.backends)
    return getters
