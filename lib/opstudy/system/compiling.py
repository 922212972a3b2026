"""A variant that goes through torch.compile."""

from typing import Any

from opstudy.spec import Function, Variant
from opstudy.system import devices


def compiled(function: Function, *, paste: str = "") -> Variant:
    """`function` under torch.compile, compiled afresh for each case. Compiling is not timed.

    >>> variants = {"eager": gelu, "compiled": opstudy.compiled(gelu)}
    """

    def compile_for(*arguments: Any) -> Function:
        import torch

        torch.compiler.reset()  # or dynamo, after eight shapes, would silently run the function uncompiled
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        options = devices.compile_options(tensors[0].device if tensors else torch.device(devices.HOST))
        ready = torch.compile(function, dynamic=False, fullgraph=True, **options)
        output = ready(*arguments)  # compile now, under the longer time limit of a prepare step
        del output
        return ready

    compile_for.compiles = function  # type: ignore[attr-defined]  # for the code that a page shows
    return Variant(prepare=compile_for, paste=paste)
