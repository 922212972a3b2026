"""Start processes, send them work, and survive their crashes. This package knows nothing of tensors."""

import sys

from opstudy.errors import UsageError

if sys.platform == "win32":  # before the modules here import what Windows lacks
    raise UsageError("opstudy cannot measure on Windows itself: run it in WSL")
