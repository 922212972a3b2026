"""Tensors that say they are on hpu, and the mode that keeps them apart from the host's."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from habana_frameworks import IS_LAZY
from habana_frameworks.torch._card import Work, card

_FALLBACKS = {"cummax": "aten::_cummax_helper", "cummin": "aten::_cummin_helper"}
_TAKE_HOST_TENSORS = {"copy_", "__getitem__", "__setitem__"}
_READS = {"item", "tolist", "equal", "__bool__", "__int__", "__float__"}
_NARROWED = {torch.float64: torch.float32} | ({torch.int64: torch.int32} if IS_LAZY else {})
_stock_compile = torch.compile


class HpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("hpu", 0)
    is_cpu = False
    work: Work | None = None


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        held = [tensor for tensor in tensors if isinstance(tensor, HpuTensor)]
        if name in ("to", "cpu"):
            return _move(name, *args, **kwargs)
        if "hpu" in str(kwargs.get("device")):
            kwargs["device"] = "cpu"
        elif not held or kwargs.get("device") is not None:
            return func(*args, **kwargs)
        if name == "numpy":
            raise TypeError("can't convert hpu:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name not in _TAKE_HOST_TENSORS and any(x.ndim and not isinstance(x, HpuTensor) for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found hpu:0 and cpu")
        if name in _FALLBACKS:
            card.fall_back(_FALLBACKS[name])
        if name in _READS:
            card.synchronize()
        result = func(*args, **kwargs)
        if not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            return result
        return tree_map_only(torch.Tensor, lambda output: _on_card(output, name, held), result)


def _move(name: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    places = [x for x in (*args, kwargs.pop("device", None)) if isinstance(x, str | torch.device)]
    was_on_card = isinstance(tensor, HpuTensor)
    to_card = name == "to" and ("hpu" in str(places[0]) if places else was_on_card)
    rest = [x for x in args if not isinstance(x, str | torch.device)]
    if not (was_on_card or to_card):
        return tensor.to(*places, *rest, **kwargs)
    moved = tensor.to(*rest, **kwargs)
    if not to_card:
        card.synchronize()
        return moved.as_subclass(torch.Tensor).clone()
    if not was_on_card:  # a 64-bit tensor keeps its dtype and loses its bits
        moved = moved.to(_NARROWED.get(moved.dtype, moved.dtype), copy=True).to(moved.dtype)
    return _on_card(moved, name, [tensor] if was_on_card else [])


def _on_card(output: torch.Tensor, op: str, inputs: list) -> torch.Tensor:
    if isinstance(output, HpuTensor):
        return output
    storage = output.untyped_storage()
    if all(storage is not x.untyped_storage() for x in inputs):
        card.allocate(storage.nbytes())
        weakref.finalize(storage, card.allocate, -storage.nbytes())
    output = output.as_subclass(HpuTensor)
    output.work = Work(op, tuple(output.shape), [x.work for x in inputs if x.work])
    card.submit(output.work)
    return output


def _compile(function: Callable, *, backend: str = "inductor", **options: Any) -> Callable:
    def compiled(*arguments: Any) -> Any:
        if not any(isinstance(x, HpuTensor) for x in arguments):
            return _stock_compile(function, backend=backend, **options)(*arguments)
        if backend != "hpu_backend" or IS_LAZY:
            raise RuntimeError(f"cannot compile for hpu with {backend} in this mode")
        card.compile(compiled, *(x.shape for x in arguments if isinstance(x, HpuTensor)))
        return function(*arguments)

    return compiled


def install() -> None:
    _Mode().__enter__()
    torch.compile = _compile
