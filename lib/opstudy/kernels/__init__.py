"""Fast replacements for safe softmax, token sampling and cummax in PyTorch, and for NumPy's row gather."""

from ._cummax import cummax, cummax_values
from ._sampling import SamplingProcessor, sample, truncated_softmax
from ._softmax import safe_softmax
from ._take import take_rows

__all__ = ["SamplingProcessor", "cummax", "cummax_values", "safe_softmax", "sample", "take_rows", "truncated_softmax"]
