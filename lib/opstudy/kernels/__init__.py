"""Fast replacements for safe softmax, token sampling and cummax in PyTorch, and for NumPy's row gather.

Each operation has a file with its public functions, which choose a route: Numba's loops (`_numba_*` launches them, and
`*_loops` holds them), Triton's kernels (`_triton_*`), or PyTorch's stock ops (`_stock`). On a small input that choice
takes as long as the work, so those functions spell out conditions that would otherwise be calls.
"""

from ._cummax import cummax, cummax_values
from ._generation import generate
from ._sampling import sample, truncated_softmax
from ._softmax import safe_softmax
from ._take import take_rows

__all__ = ["cummax", "cummax_values", "generate", "safe_softmax", "sample", "take_rows", "truncated_softmax"]
