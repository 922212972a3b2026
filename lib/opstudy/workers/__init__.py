"""Start processes, send them work, and survive their crashes. This package knows nothing of tensors."""

from opstudy.errors import refuse_windows

refuse_windows()
