import os
import sys

import torch

_built_for = os.environ.get("STAND_IN_TORCH", torch.__version__)
if _built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
    raise AssertionError(f"Compile-time PyTorch version {_built_for} differs from run-time {torch.__version__}.")

from habana_frameworks.torch import _tensors, hpu  # noqa: E402

torch.hpu = sys.modules["torch.hpu"] = hpu
_tensors.install()
