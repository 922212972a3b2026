"""Compile the Triton kernels for a card that is not there, and print what was compiled as JSON.

test_triton.py runs it as `python compile_ahead.py 90`, where 90 stands for sm_90.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from opstudy.kernels import _triton_cummax, _triton_softmax

# Every way of tiling, along dim 1. Between them they have each kind of dtype, mask and offset.
SOFTMAX_CASES = [
    ((4096, 1024), torch.float32, None),
    ((2**16, 2**16), torch.bfloat16, torch.bool),
    ((4, 2**20), torch.float32, torch.float32),
    ((8, 64, 4096), torch.float64, torch.bool),
    ((1, 2**16, 128), torch.float16, None),
]
CUMMAX_CASES = [  # the last item is both `reverse` and `skip_nan`
    ((4096, 128), torch.float32, False),
    ((2**16, 2**16), torch.bfloat16, True),
    ((4, 2**20), torch.int64, False),
    ((8, 16, 4096), torch.bool, False),
    ((1, 2**16, 128), torch.float32, True),
]


class AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    compiled = []

    def compile_only(kernel, tiling, parts, *arguments, **options):
        result = kernel.warmup(*arguments, grid=(tiling.tiles, parts), **tiling.arguments, **options)
        compiled.append({"name": result.name, "shared_bytes": result.metadata.shared, "ptx": result.asm["ptx"]})

    triton.runtime.driver.set_active(AbsentCard())
    _triton_softmax.launch = _triton_cummax.launch = compile_only
    torch.set_default_device("meta")
    for shape, dtype, mask_dtype in SOFTMAX_CASES:
        x = torch.empty(shape, dtype=dtype)
        mask = torch.empty(shape[1:], dtype=mask_dtype) if mask_dtype else None
        _triton_softmax.forward(x, 1, mask, 0.5)
        _triton_softmax.backward(x, x, 1, mask if mask_dtype == torch.bool else None, 0.5)
    for shape, dtype, has_options in CUMMAX_CASES:
        x = torch.empty(shape, dtype=dtype)
        _triton_cummax.scan(x, x, None if has_options else x.long(), 1, has_options, has_options)
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
