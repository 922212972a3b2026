"""Run a module eagerly, under torch.compile, or exported and compiled ahead of time."""

import gc
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opstudy.spec import Function
from opstudy.system import devices

MODES = ("eager", "compile", "export")
BACK_END_FALLBACK = "its compile back end would rewrite nothing"
ATTENTION_FALLBACK = "its attention op would silently run ATen's"


@dataclass(frozen=True)
class Way:
    library: str  # "stock" or "zentorch"; for models also "unfused" and "opstudy", which differ in attention alone
    mode: str = "eager"
    dtype: str = ""  # a model's; for bmm and attention it is part of the case

    @property
    def family(self) -> str:
        return self.library if self.mode == "eager" else f"{self.library} {self.mode}"

    @property
    def name(self) -> str:
        return f"{self.family}, {self.dtype}" if self.dtype else self.family


def start_case() -> None:
    """Inference only; and the last case's compiled graphs go, with the weights that were frozen into them."""
    torch.set_grad_enabled(False)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
        gc.collect()


def compiled(module: torch.nn.Module, inputs: tuple[Tensor, ...], library: str) -> Function:
    devices.compile_options(inputs[0].device)  # declines without a C++ compiler
    # With fullgraph, dynamo raises where it would otherwise run part of the module uncompiled.
    backend = "zentorch" if library == "zentorch" else "inductor"
    ready = torch.compile(module, backend=backend, dynamic=False, fullgraph=True)
    ready(*inputs)
    return ready


def exported(build: Function, inputs: tuple[Tensor, ...], package: Path, *, zentorch_pass: bool = False) -> Function:
    """The first worker builds the package with AOTInductor, and the others load it, as a deployment would."""
    devices.compile_options(inputs[0].device)
    inductor = importlib.import_module("torch._inductor")
    if not package.exists():
        options: dict[str, Any] = {}
        if zentorch_pass:
            options["joint_custom_post_pass"] = importlib.import_module("zentorch").export_optimize_pass
        unfinished = package.with_name(f"unfinished {package.name}")
        program = torch.export.export(build(), inputs)
        inductor.aoti_compile_and_package(program, package_path=str(unfinished), inductor_configs=options)
        unfinished.rename(package)
    return inductor.aoti_load_package(str(package))
