"""What differs between the devices cpu, cuda, hpu, xpu and mps.

Only workers open a device, because a Gaudi card takes one process. The caller's process asks a child what is there.
"""

import contextlib
import functools
import importlib
import json
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypedDict

from opstudy.errors import UsageError, require_choice
from opstudy.system import fallbacks, files, machine, nvml
from opstudy.system.processes import inherited_environment, module_command

HOST = "cpu"
_HOW_TO_GET = {
    "cuda": "it needs an NVIDIA or AMD driver and a CUDA or ROCm build of torch (pytorch.org)",
    "hpu": "it needs a Gaudi card and habana_frameworks, from Intel's installer or container (docs/devices.md)",
    "xpu": "it needs an Intel GPU driver and an XPU build of torch (pytorch.org)",
    "mps": "it needs a Mac with Apple silicon and the macOS build of torch",
}
_ACCELERATORS = tuple(_HOW_TO_GET)
_HPU_MODES = {"eager": "0", "lazy": "1"}  # the values of PT_HPU_LAZY_MODE
_RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
_ACQUIRE_SECONDS = 10.0
_SURVEY_SECONDS = 120.0
_CARDS_IN_FULL_GAUDI_SERVER = 8
_ASSUMED_CACHE_BYTES = 2**27
_HIGHEST_HERTZ = 2.5e9  # of any card's clock, roughly. A slower card is only held for longer


class Availability(TypedDict):
    """What `survey` learned of one kind of device. It comes from a child process, as JSON."""

    count: int
    reason: str  # why there are none
    broken: bool  # whether its software is installed and fails, as against being absent
    memory: list[int]  # the bytes of each device, where it tells them without being taken
    warning: str  # what torch warned of while counting


def parse(name: str) -> tuple[str, int]:
    """Split a name such as "cuda:1" into its kind and index. Raise UsageError if it names no known kind."""
    kind, index = name, 0
    match = re.fullmatch(r"(\w+):([0-9]+)", str(name))
    if match and match[1] in _ACCELERATORS:
        kind, index = match[1], int(match[2])
    require_choice("device", kind, [HOST, *_ACCELERATORS])
    return kind, index


def is_accelerator(name: str) -> bool:
    kind, _ = parse(name)
    return kind != HOST


def how_to_get(kind: str) -> str:
    return _HOW_TO_GET[kind]


def environment(name: str, hpu_mode: str) -> dict[str, str]:
    """Return the variables that a worker on this device needs before it imports torch."""
    require_choice("hpu_mode", hpu_mode, _HPU_MODES)
    kind, _ = parse(name)
    if kind == "hpu":
        return {"PT_HPU_LAZY_MODE": _HPU_MODES[hpu_mode], **_recipe_cache()}
    if kind == "xpu":
        return {"PYTORCH_DEBUG_XPU_FALLBACK": "1"}  # so that the warning of a fallback names the operation
    return {}


def _recipe_cache() -> dict[str, str]:
    """Return the variable that tells Gaudi where to keep compiled graphs, so that workers do not compile them again.

    The plug-in ends its process if it cannot make the folder, so without a usable one there is no cache.
    """
    if _RECIPE_CACHE in os.environ:
        return {_RECIPE_CACHE: os.environ[_RECIPE_CACHE]}
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError is for a user without a home folder
        folder = files.cache_folder() / "gaudi-recipes"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and "," not in str(folder):
            return {_RECIPE_CACHE: f"{folder},false,1024"}  # the folder, whether to clear it, and its size in MB
    return {}


@functools.cache
def require(name: str, hpu_mode: str = "eager") -> int | None:
    """Raise UsageError if a device is not available, and otherwise return the bytes of its memory.

    The result is None for the CPU, and for a device that would have to be taken to tell.
    """
    kind, index = parse(name)
    variables = environment(name, hpu_mode)
    if kind == HOST:
        return None
    availability = survey((kind,), **variables)[kind]
    count = availability["count"]
    if not count:
        raise UsageError(f"device {name} is not available: {availability['reason']}; {_HOW_TO_GET[kind]}")
    if index >= count:
        choices = ", ".join(f"{kind}:{number}" for number in range(count))
        raise UsageError(f"device {name} is not available; choose from: {choices}")
    if kind == "hpu" and _chooses_card(name):
        _require_gaudi_index(name, index, count)
    if availability["warning"]:
        warnings.warn(f"torch warns about {name}: {availability['warning']}", stacklevel=3)
    if not availability["memory"]:
        return None
    return availability["memory"][index]


def _require_gaudi_index(name: str, index: int, count: int) -> None:
    """Raise UsageError if the Gaudi plug-in would take another card than the one at this index."""
    if os.environ.get("HLS_MODULE_ID"):  # the plug-in would take that card, whatever the index
        raise UsageError(f"HLS_MODULE_ID already chooses a card: unset it, or ask for hpu and not {name}")
    if index > 0 and count < _CARDS_IN_FULL_GAUDI_SERVER and "HABANA_VISIBLE_MODULES" not in os.environ:
        raise UsageError(f"for {name}, set HABANA_VISIBLE_MODULES to the cards' module IDs, which hl-smi lists")


def _chooses_card(name: str) -> bool:
    """Return whether a name asks for one particular card.

    Without an index the back end chooses, and Gaudi then takes any free card. A Mac has one GPU.
    """
    kind, _ = parse(name)
    return ":" in name and kind != "mps"


def survey(kinds: tuple[str, ...] = _ACCELERATORS, **variables: str) -> dict[str, Availability]:
    """Ask a child process, with these extra variables, how many devices of each kind there are, or why none."""
    command = module_command("opstudy.system.device_survey", *kinds)
    variables = inherited_environment() | {"PT_HPU_LAZY_MODE": _HPU_MODES["eager"]} | variables
    try:
        child = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=_SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        reason = f"a driver did not answer within {_SURVEY_SECONDS:g} s"
        return {kind: unavailable(reason, broken=True) for kind in kinds}

    answer = re.search(r"^survey: (.+)$", child.stdout, re.MULTILINE)  # drivers print too, even at exit
    if answer:
        return json.loads(answer[1])
    errors = child.stderr.strip().splitlines()
    reason = errors[-1] if errors else f"the process that looks for devices exited with code {child.returncode}"
    return {kind: unavailable(reason, broken=True) for kind in kinds}


def unavailable(reason: str, *, broken: bool) -> Availability:
    return Availability(count=0, reason=reason, broken=broken, memory=[], warning="")


def compile_backend(kind: str) -> str:
    return "hpu_backend" if kind == "hpu" else "inductor"


def compile_options(tensor_device: Any) -> dict[str, Any]:
    """Return the arguments for torch.compile on a tensor's device. Raise NotImplementedError if it cannot compile."""
    if tensor_device.type == "hpu":
        if os.environ.get("PT_HPU_LAZY_MODE") == _HPU_MODES["lazy"]:
            raise NotImplementedError("torch.compile needs hpu_mode=eager on Gaudi")
        return {"backend": compile_backend("hpu")}
    if tensor_device.type == HOST and not machine.has_cpp_compiler():
        raise NotImplementedError("torch.compile needs a C++ compiler on the CPU")
    return {}


@dataclass(frozen=True)
class Device:
    """A device that this process has opened."""

    kind: str
    backend: Any = None  # a module such as torch.cuda; None on the CPU
    card: nvml.Card | None = None
    index: int | None = None  # the one that its tensors have, where a process can use several cards

    @property
    def is_accelerator(self) -> bool:
        return self.backend is not None

    @property
    def synchronize(self) -> Callable[[], object]:
        """The function that waits for the device's queued work. On Gaudi it also flushes the lazy graph."""
        if self.backend:
            return self.backend.synchronize
        return int  # the cheapest call that does nothing

    def describe(self) -> dict[str, Any]:
        """Return the facts about the device that are stored with an experiment."""
        if not self.backend:
            return {}
        name = self.backend.get_device_name() if hasattr(self.backend, "get_device_name") else self.kind
        if self.kind != "cuda":
            return {"device_name": name}
        properties = self.backend.get_device_properties(self.backend.current_device())
        gpu = {"memory_bytes": properties.total_memory, "l2_bytes": properties.L2_cache_size}
        if self.card:
            gpu.update(self.card.describe())
        return {"device_name": name, "gpu": gpu, "tf32": self.tf32()}

    @property
    def has_events(self) -> bool:
        """Whether events can time the device. Others have events too, but without `hold` those time the host."""
        return self.kind == "cuda"

    def event(self) -> Any:
        return self.backend.Event(enable_timing=True)

    def hold(self, seconds: float) -> None:
        """Queue a kernel that only spins, so that later work waits behind it."""
        self.backend._sleep(int(seconds * _HIGHEST_HERTZ))

    def cache_bytes(self) -> int:
        """Return a size that is at least what the device's caches hold."""
        if not self.backend:
            return machine.cache_bytes() or _ASSUMED_CACHE_BYTES
        l2_bytes = self.describe().get("gpu", {}).get("l2_bytes", 0)
        return max(l2_bytes, _ASSUMED_CACHE_BYTES)

    def tf32(self) -> dict[str, bool]:
        """Return whether matrix products, and cuDNN's convolutions, may round float32 to TF32. Only CUDA has this."""
        if self.kind != "cuda":
            return {}
        backends = sys.modules["torch"].backends
        if hasattr(backends.cudnn, "conv"):  # from torch 2.9 on, reading allow_tf32 can raise
            switches = {"matmul": backends.cuda.matmul, "cudnn": backends.cudnn.conv}
            return {name: switch.fp32_precision == "tf32" for name, switch in switches.items()}
        return {"matmul": backends.cuda.matmul.allow_tf32, "cudnn": backends.cudnn.allow_tf32}

    def set_tf32(self, settings: dict[str, bool]) -> None:
        """Apply settings of the form that `tf32` returns."""
        backends = sys.modules["torch"].backends
        backends.cuda.matmul.allow_tf32 = settings["matmul"]
        backends.cudnn.allow_tf32 = settings["cudnn"]
        if hasattr(backends.cudnn, "conv") and not settings["cudnn"]:  # or they inherit backends.fp32_precision
            backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"

    def place(self, tensor: Any) -> Any:
        """Move a tensor to this device and keep its strides. `to` alone closes up gaps and overlaps."""
        if not self.backend:
            return tensor
        moved = tensor.to(self.kind)
        if moved.stride() == tensor.stride() or not tensor.numel():
            return moved
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        flat = tensor.as_strided((span,), (1,)).to(self.kind)
        return flat.as_strided(tensor.shape, tensor.stride())

    @functools.cache  # noqa: B019 - one Device lives as long as its worker
    def narrows(self, dtype: Any) -> bool:
        """Return whether the device cannot hold a 64-bit type in full. Some silently keep it in 32 bits."""
        import torch

        needs_64_bits = {torch.float64: 1 + 2**-40, torch.int64: 2**40 + 1}
        if not self.backend or dtype not in needs_64_bits:
            return False
        value = needs_64_bits[dtype]
        try:
            return torch.tensor([value], dtype=dtype).to(self.kind).cpu().item() != value
        except (RuntimeError, TypeError):  # mps has no float64, and says so
            return True

    def watch_fallback(self) -> AbstractContextManager[list[str]]:
        """Return a context that yields a list. On leaving, the list names the operations that ran on the CPU."""
        return fallbacks.watch(self.kind)

    def peak_bytes(self, call: Callable[[], object]) -> int | None:
        """Make the call, and return the most device memory that it added. None if the back end cannot tell."""
        if not hasattr(self.backend, "reset_peak_memory_stats"):
            call()
            return None
        self.backend.synchronize()  # or earlier work may free its memory during the call
        self.backend.reset_peak_memory_stats()
        before = self.backend.memory_allocated()
        call()
        return max(0, self.backend.max_memory_allocated() - before)


def open_device(name: str) -> Device:
    """Open a device in this process. It tries for a while, since the last worker may still be releasing a Gaudi."""
    kind, _ = parse(name)
    if kind == HOST:
        return Device(kind)
    backend = import_backend(kind)
    deadline = time.monotonic() + _ACQUIRE_SECONDS
    while True:
        try:
            return _acquire(name, backend)
        except RuntimeError as error:
            if "acquire" not in str(error).lower():
                raise
            if time.monotonic() > deadline:
                raise RuntimeError(f"another process holds {name} (hl-smi lists it): {error}") from None
            time.sleep(0.25)


def _acquire(name: str, backend: Any) -> Device:
    kind, index = parse(name)
    if _chooses_card(name):
        backend.set_device(index)
    card = None
    if kind == "cuda":
        card = nvml.find(backend.get_device_properties(index).uuid)
    backend.synchronize()
    return Device(kind, backend, card, index if kind in ("cuda", "xpu") else None)


def import_backend(kind: str) -> Any:
    """Return torch's module for a kind of accelerator, such as `torch.cuda`."""
    import torch

    if kind == "hpu":
        importlib.import_module("habana_frameworks.torch.core")
    return getattr(torch, kind)
