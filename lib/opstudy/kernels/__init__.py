"""Fast replacements for PyTorch's safe softmax and cummax, and for NumPy's row gather."""

from ._cummax import cummax, cummax_values
from ._softmax import safe_softmax
from ._take import take_rows

__all__ = ["cummax", "cummax_values", "safe_softmax", "take_rows"]
