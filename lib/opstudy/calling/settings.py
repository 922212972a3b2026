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

State = dict[str, Any]  # each setting's value, under the name that a message gives it

_TORCH_SWITCHES = (
    *("mkldnn.enabled", "mkldnn.deterministic", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "opt_einsum.enabled"),
    *("cuda.matmul.allow_fp16_reduced_precision_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction"),
)
_ATTENTION_BACK_ENDS = ("flash", "mem_efficient", "math", "cudnn")
_AUTOCAST_DEVICES = ("cpu", "cuda", "hpu", "xpu", "mps")
_TORCH_THREADS = "torch's thread count"
_POOL_THREADS = "a BLAS or OpenMP thread count"
_SMALLEST_FLOAT = 5e-324

_Getters = dict[str, Callable[[], object]]


def read(tf32: Callable[[], object]) -> State:
    """Return the value of every setting that is watched. `tf32` reads those that depend on the device."""
    state = {"the TF32 settings": tf32()}
    for name, getter in _getters().items():
        try:
            state[name] = getter()
        except Exception:  # this torch lacks it, or refuses to read it after a change
            state[name] = None
    state[_POOL_THREADS] = [pool.num_threads for pool in thread_pools()]
    return state


def changes(before: State, after: State) -> list[str]:
    """Return the names of the settings that differ."""
    changed = [name for name in before if before[name] != after[name]]
    if _TORCH_THREADS in changed:  # which sets OpenMP's too
        return [name for name in changed if name != _POOL_THREADS]
    return changed


def callers_modes() -> State:
    """Return the torch modes that the caller has set, for its workers to take on. Defaults are left out."""
    torch = sys.modules.get("torch")
    if not torch:
        return {}
    modes: State = {}
    if not torch.is_grad_enabled():
        modes["no_grad"] = True
    if torch.is_inference_mode_enabled():
        modes["inference_mode"] = True
    autocast_devices = [kind for kind in _AUTOCAST_DEVICES if _is_autocasting(torch, kind)]
    if autocast_devices:
        modes["autocast"] = {kind: as_label(torch.get_autocast_dtype(kind)) for kind in autocast_devices}
    if torch.get_default_dtype() != torch.float32:
        modes["default_dtype"] = as_label(torch.get_default_dtype())
    return modes


def adopt(modes: State) -> None:
    """Set the caller's grad mode and default dtype here. Autocast and inference mode are entered around the calls."""
    torch = sys.modules.get("torch")
    if modes and torch:
        torch.set_grad_enabled("no_grad" not in modes)
        torch.set_default_dtype(getattr(torch, modes.get("default_dtype", "float32")))


def _is_autocasting(torch: Any, device_kind: str) -> bool:
    return torch.amp.is_autocast_available(device_kind) and torch.is_autocast_enabled(device_kind)


@functools.cache
def thread_pools() -> list[Any]:
    """Return the BLAS and OpenMP libraries that were loaded when this was first called, since looking takes 10 ms."""
    return threadpoolctl.ThreadpoolController().lib_controllers


@functools.cache
def _getters() -> _Getters:
    getters: _Getters = {
        "the flushing of denormals": lambda: _SMALLEST_FLOAT * 2 == 0,
        "the CPUs that it may use": lambda: os.sched_getaffinity(0),
        "its priority": lambda: os.getpriority(os.PRIO_PROCESS, 0),
        "garbage collection": lambda: (gc.isenabled(), gc.get_threshold()),
        "Python's tracing": lambda: (sys.gettrace(), sys.getprofile()),
        "NumPy's error handling": np.geterr,
    }
    torch = sys.modules.get("torch")
    if torch:
        getters |= _torch_getters(torch)
    return getters


def _torch_getters(torch: Any) -> _Getters:
    def attention_back_ends() -> list[bool]:
        return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_BACK_ENDS]

    def active_mode_counts() -> tuple[int, int]:
        return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()

    getters: _Getters = {
        _TORCH_THREADS: torch.get_num_threads,
        "the default dtype": torch.get_default_dtype,
        "grad mode": lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "autocast": lambda: [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")],
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "the precision of matrix products": torch.get_float32_matmul_precision,
        "the back ends for attention": attention_back_ends,
        "the default device, or an active torch function or dispatch mode": active_mode_counts,
    }
    for switch in _TORCH_SWITCHES:
        getters[f"torch.backends.{switch}"] = functools.partial(operator.attrgetter(switch), torch.backends)
    return getters
