"""All that differs between cpu, cuda, hpu, xpu and mps. Only workers open a device: a Gaudi card takes one process."""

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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstudy.errors import UsageError, require_choice
from opstudy.system import files, machine, nvml
from opstudy.system.processes import inherited_environment, module_command

HOST = "cpu"
_HOW_TO_GET = {
    "cuda": "it needs an NVIDIA or AMD driver and a CUDA or ROCm build of torch (pytorch.org)",
    "hpu": "it needs a Gaudi card and habana_frameworks, from Intel's installer or container (docs/devices.md)",
    "xpu": "it needs an Intel GPU driver and an XPU build of torch (pytorch.org)",
    "mps": "it needs a Mac with Apple silicon and the macOS build of torch",
}
_HPU_MODES = {"eager": "0", "lazy": "1"}
_RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
_ACQUIRE_SECONDS = 10.0
_PROBE_SECONDS = 120.0
_FULL_GAUDI_SERVER = 8  # cards
_ASSUMED_CACHE_BYTES = 2**27
_HIGHEST_HERTZ = 2.5e9  # of any card's clock, roughly. A slower card is only held for longer
_FALLBACK_WARNING = re.compile(r"operator '([\w:.]+?)(?:'| ?on the XPU).*fall(?:ing)? back|fallback from XPU")
_UNNAMED = "an unnamed operation"


def parse(name: str) -> tuple[str, int]:
    """Split "cuda:1" into its kind and index."""
    match = re.fullmatch(r"(\w+):([0-9]+)", str(name))
    kind, index = (match[1], int(match[2])) if match and match[1] in _HOW_TO_GET else (name, 0)
    require_choice("device", kind, [HOST, *_HOW_TO_GET])
    return kind, index


def is_accelerator(name: str) -> bool:
    return parse(name)[0] != HOST


def environment(name: str, hpu_mode: str) -> dict[str, str]:
    """Variables that a worker needs before it imports torch."""
    require_choice("hpu_mode", hpu_mode, _HPU_MODES)
    kind, _ = parse(name)
    if kind == "hpu":
        return {"PT_HPU_LAZY_MODE": _HPU_MODES[hpu_mode], **_recipe_cache()}
    return {"PYTORCH_DEBUG_XPU_FALLBACK": "1"} if kind == "xpu" else {}  # so that its warning names the operation


def how_to_get(kind: str) -> str:
    return _HOW_TO_GET[kind]


@functools.cache
def require(name: str, hpu_mode: str = "eager") -> int | None:
    """Refuse a device that is absent. Return the bytes of its own memory, if it tells them without being taken."""
    kind, index = parse(name)
    variables = environment(name, hpu_mode)
    if kind == HOST:
        return None
    found = survey((kind,), **variables)[kind]
    if not found["count"]:
        raise UsageError(f"device {name} is not available: {found['reason']}; {_HOW_TO_GET[kind]}")
    if index >= found["count"]:
        choices = ", ".join(f"{kind}:{number}" for number in range(found["count"]))
        raise UsageError(f"device {name} is not available; choose from: {choices}")
    if kind == "hpu" and _chooses_card(name):
        if os.environ.get("HLS_MODULE_ID"):  # the plug-in would take that card, whatever the index
            raise UsageError(f"HLS_MODULE_ID already chooses a card: unset it, or ask for hpu and not {name}")
        if index and found["count"] < _FULL_GAUDI_SERVER and "HABANA_VISIBLE_MODULES" not in os.environ:
            raise UsageError(f"for {name}, set HABANA_VISIBLE_MODULES to the cards' module IDs, which hl-smi lists")
    if found["warning"]:
        warnings.warn(f"torch says of {name}: {found['warning']}", stacklevel=3)
    return found["memory"][index] if found["memory"] else None


def survey(kinds: tuple[str, ...] = tuple(_HOW_TO_GET), **variables: str) -> dict[str, dict[str, Any]]:
    """For each kind, how many devices there are or why there are none, as a child process sees it."""
    variables = inherited_environment() | {"PT_HPU_LAZY_MODE": _HPU_MODES["eager"]} | variables
    try:
        child = subprocess.run(
            module_command(__name__, *kinds), env=variables, capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        reason = f"a driver did not answer within {_PROBE_SECONDS:g} s"
    else:
        if answer := re.search(r"^survey: (.+)$", child.stdout, re.MULTILINE):  # drivers print too, at exit as well
            return json.loads(answer[1])
        reason = (child.stderr.strip().splitlines() or [f"the probe exited with code {child.returncode}"])[-1]
    return {kind: {"count": 0, "reason": reason, "broken": True} for kind in kinds}


def compile_backend(kind: str) -> str:
    return "hpu_backend" if kind == "hpu" else "inductor"


def compile_options(tensor_device: Any) -> dict[str, Any]:
    """Arguments for torch.compile on the device that holds a tensor."""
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
    backend: Any = None  # torch.cuda and its like; None on the CPU
    card: nvml.Card | None = None

    @property
    def is_accelerator(self) -> bool:
        return self.backend is not None

    @property
    def synchronize(self) -> Callable[[], object]:
        # On Gaudi this also flushes the lazy graph. int() is the cheapest call that does nothing.
        return self.backend.synchronize if self.backend else int

    def describe(self) -> dict[str, Any]:
        if not self.backend:
            return {}
        name = self.backend.get_device_name() if hasattr(self.backend, "get_device_name") else self.kind
        facts: dict[str, Any] = {"device_name": name}
        if self.kind == "cuda":
            properties = self.backend.get_device_properties(self.backend.current_device())
            facts["gpu"] = {"memory_bytes": properties.total_memory, "l2_bytes": properties.L2_cache_size}
            facts["gpu"] |= self.card.describe() if self.card else {}
            facts["tf32"] = self.tf32()
        return facts

    @property
    def has_events(self) -> bool:
        """Others have events too, but no way to `hold` them, without which events time the host."""
        return self.kind == "cuda"

    def event(self) -> Any:
        return self.backend.Event(enable_timing=True)

    def hold(self, seconds: float) -> None:
        """Queue a kernel that only spins, so that later work waits behind it."""
        self.backend._sleep(int(seconds * _HIGHEST_HERTZ))

    def cache_bytes(self) -> int:
        """At least what the device's caches hold."""
        if not self.backend:
            return machine.cache_bytes() or _ASSUMED_CACHE_BYTES
        return max(self.describe().get("gpu", {}).get("l2_bytes", 0), _ASSUMED_CACHE_BYTES)

    def tf32(self) -> dict[str, bool]:
        """Whether matrix products, and cuDNN's convolutions, may round float32 to TF32. Empty except on CUDA."""
        if self.kind != "cuda":
            return {}
        backends = sys.modules["torch"].backends
        if hasattr(backends.cudnn, "conv"):  # from torch 2.9 on, reading allow_tf32 can raise
            switches = {"matmul": backends.cuda.matmul, "cudnn": backends.cudnn.conv}
            return {name: switch.fp32_precision == "tf32" for name, switch in switches.items()}
        return {"matmul": backends.cuda.matmul.allow_tf32, "cudnn": backends.cudnn.allow_tf32}

    def set_tf32(self, settings: dict[str, bool]) -> None:
        backends = sys.modules["torch"].backends
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = settings["matmul"], settings["cudnn"]
        if hasattr(backends.cudnn, "conv") and not settings["cudnn"]:  # or they inherit backends.fp32_precision
            backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"

    def place(self, tensor: Any) -> Any:
        """Move a tensor here with its strides; `to` alone closes up gaps and overlaps."""
        if not self.backend:
            return tensor
        moved = tensor.to(self.kind)
        if moved.stride() == tensor.stride() or not tensor.numel():
            return moved
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.as_strided((span,), (1,)).to(self.kind).as_strided(tensor.shape, tensor.stride())

    @functools.cache  # noqa: B019 - one Device lives as long as its worker
    def narrows(self, dtype: Any) -> bool:
        """Whether the device silently holds a 64-bit type in 32 bits."""
        import torch

        value = {torch.float64: 1 + 2**-40, torch.int64: 2**40 + 1}.get(dtype)
        if not self.backend or value is None:
            return False
        try:
            return torch.tensor([value], dtype=dtype).to(self.kind).cpu().item() != value
        except (RuntimeError, TypeError):  # refused aloud: mps has no float64
            return True

    @contextlib.contextmanager
    def watch_fallback(self) -> Iterator[list[str]]:
        """Yield a list that afterwards names the operations which ran on the CPU instead."""
        names: list[str] = []
        watch = {"hpu": _count_fallbacks, "mps": _hear_fallbacks, "xpu": _hear_fallbacks}.get(self.kind)
        with watch(names) if watch else contextlib.nullcontext():
            yield names

    def peak_bytes(self, call: Callable[[], object]) -> int | None:
        """The device memory that a call adds at its highest, where the back end can tell."""
        if not hasattr(self.backend, "reset_peak_memory_stats"):
            call()
            return None
        self.backend.synchronize()  # or earlier work may free its memory during the call
        self.backend.reset_peak_memory_stats()
        before = self.backend.memory_allocated()
        call()
        return max(0, self.backend.max_memory_allocated() - before)


def open_device(name: str) -> Device:
    kind, index = parse(name)
    if kind == HOST:
        return Device(kind)
    backend = _import_backend(kind)
    deadline = time.monotonic() + _ACQUIRE_SECONDS
    while True:
        try:
            if _chooses_card(name):
                backend.set_device(index)
            card = nvml.find(backend.get_device_properties(index).uuid) if kind == "cuda" else None
            backend.synchronize()
            return Device(kind, backend, card)
        except RuntimeError as error:
            # The worker before may still be letting go of a Gaudi card.
            if "acquire" not in str(error).lower():
                raise
            if time.monotonic() > deadline:
                raise RuntimeError(f"another process holds {name} (hl-smi lists it): {error}") from None
            time.sleep(0.25)


def _recipe_cache() -> dict[str, str]:
    """Where Gaudi keeps compiled graphs, or each worker would compile them again.

    The plug-in ends its process if it cannot make the folder, so without a usable one there is no cache.
    """
    if _RECIPE_CACHE in os.environ:
        return {_RECIPE_CACHE: os.environ[_RECIPE_CACHE]}
    with contextlib.suppress(OSError, RuntimeError):  # the second is for a user without a home
        folder = files.cache_folder() / "gaudi-recipes"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and "," not in str(folder):
            return {_RECIPE_CACHE: f"{folder},false,1024"}  # the folder, whether to clear it, and its MB
    return {}


def _chooses_card(name: str) -> bool:
    """Without an index the back end chooses, and Gaudi then takes any free card. A Mac has one GPU."""
    return ":" in name and parse(name)[0] != "mps"


@contextlib.contextmanager
def _count_fallbacks(names: list[str]) -> Iterator[None]:
    metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
    with metrics.metric_localcontext("cpu_fallback") as metric:
        yield
    stats = dict(metric.stats())
    if stats.get("TotalNumber"):
        names.extend(sorted(stats.get("FallbackOps") or [_UNNAMED]))  # a dict of names and counts


@contextlib.contextmanager
def _hear_fallbacks(names: list[str]) -> Iterator[None]:
    """mps and xpu only warn, and by default only once in a process."""
    import torch

    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            yield
    finally:
        torch.set_warn_always(before)
    matches = filter(None, (_FALLBACK_WARNING.search(str(warning.message)) for warning in heard))
    names.extend(sorted({match[1] or _UNNAMED for match in matches}))


def _import_backend(kind: str) -> Any:
    import torch

    if kind == "hpu":
        importlib.import_module("habana_frameworks.torch.core")
    return getattr(torch, kind)


def _count(kind: str) -> dict[str, Any]:
    """Neither is_available() nor device_count() takes a Gaudi card."""
    try:
        backend = _import_backend(kind)
        with warnings.catch_warnings(record=True) as heard:  # torch only warns of a driver or a card that is too old
            warnings.simplefilter("always")
            count = backend.device_count() if backend.is_available() else 0
            memory = [backend.get_device_properties(i).total_memory for i in range(count) if kind in ("cuda", "xpu")]
        warning = " ".join(" ".join(str(each.message).split()) for each in heard if each.category is UserWarning)
        reason = "" if count else "torch sees none" + (f" ({warning})" if warning else "")
        return {"count": count, "reason": reason, "broken": False, "memory": memory, "warning": warning}
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "habana_frameworks"
        return {"count": 0, "reason": _explain(error), "broken": not is_absent}


def _explain(error: BaseException) -> str:
    cause = error.__cause__ or error  # torch loads a plug-in by itself, and wraps what that raises
    reason = " ".join(f"{type(cause).__name__}: {cause}".split())
    if not isinstance(cause, AssertionError):
        return reason
    if "lazy mode" in reason.lower():
        return f"lazy mode needs Intel's build of torch: use that, or hpu_mode=eager ({reason})"
    return f"the Gaudi plug-in was built for another torch: restore the one that came with it ({reason})"


if __name__ == "__main__":
    print("\nsurvey:", json.dumps({kind: _count(kind) for kind in sys.argv[1:]}), flush=True)
