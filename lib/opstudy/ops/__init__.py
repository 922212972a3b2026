"""Operations for `compare(op=...)`: each has its rivals, reference, inputs and edge cases.

The rivals are written in the notebooks, from which `make export` copies them.

>>> compare({"mine": my_softmax}, op=ops.safe_softmax)
"""

from opstudy.ops._attention import OP as attention_softmax
from opstudy.ops._corner_pooling import OP as corner_pooling
from opstudy.ops._cummax import OP as cummax
from opstudy.ops._drawdown import OP as drawdown
from opstudy.ops._gather import OP as take_rows
from opstudy.ops._softmax import OP as safe_softmax

__all__ = ["attention_softmax", "corner_pooling", "cummax", "drawdown", "safe_softmax", "take_rows"]
