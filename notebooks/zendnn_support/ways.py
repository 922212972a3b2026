"""A way to run a module: eagerly, under torch.compile, or exported and compiled ahead of time."""

import gc
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opstudy.system import machine

Function = Callable[..., Any]

# Workers inherit the temporary folder. As part of a variant, it would make every run look like a changed one.
FOLDER_VARIABLE = "OPSTUDY_SCRATCH_FOLDER"
CACHE_VARIABLE = "OPSTUDY_INDUCTOR_CACHE"


@dataclass(frozen=True, kw_only=True)
class Way:
    """The notebook's functions that make up one variant."""

    bmm: Function | None = None
    attention: Function | str = "sdpa"  # for a model, this may name one of transformers' own
    masks: str = "sdpa"  # a model's attention function gets the masks that this one of transformers' gets
    compile: Function | None = None  # module -> compiled module
    export: Function | None = None  # (module, inputs, path) writes a package
    name: str = ""  # the variant's, which is filled in when the variant is built
    dtype: str = ""  # a model's; for bmm and attention it is part of the case

    @property
    def mode(self) -> str:
        if self.export:
            return "export"
        if self.compile:
            return "compile"
        return "eager"

    @property
    def is_for_models(self) -> bool:
        """Whether it runs whole models, and not bmm and attention alone."""
        return bool(self.dtype)

    @property
    def is_zentorch(self) -> bool:
        """Whether its name says zentorch. The name decides, so that nothing is timed under it without proof."""
        return self.name.startswith("zentorch")


def folder() -> Path:
    """Return the temporary folder that the notebook shares with its workers."""
    return Path(os.environ[FOLDER_VARIABLE])


def start_case() -> None:
    """Turn gradients off, and drop the last case's compiled graphs with the weights that were frozen into them."""
    torch.set_grad_enabled(False)
    cache = os.environ.get(CACHE_VARIABLE)
    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder() / cache)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
        gc.collect()


def package(way: Way, inputs_name: str) -> Path:
    """Return the file that holds the way's exported program for these inputs."""
    return folder() / f"{way.name.replace('/', ' ')} {inputs_name}.pt2"


def made_ready(
    way: Way, build: Callable[[], torch.nn.Module], inputs: tuple[Tensor, ...], inputs_name: str
) -> Function:
    """Return the module that `build` returns, in the way's mode, with nothing left to compile."""
    if way.mode != "eager" and not machine.has_cpp_compiler():
        raise NotImplementedError(f"torch.{way.mode} needs a C++ compiler on the CPU")
    if way.export:
        from torch._inductor import aoti_load_package

        # The first process builds the package, and the others load it, as a deployment would.
        path = package(way, inputs_name)
        if not path.exists():
            # Cases are checked side by side, and two whose inputs are laid out alike have the same package.
            unfinished = path.with_name(f"unfinished {os.getpid()} {path.name}")
            way.export(build(), inputs, str(unfinished))
            unfinished.rename(path)
        return aoti_load_package(str(path))
    if way.compile:
        compiled = way.compile(build())
        compiled(*inputs)
        return compiled
    return build()
