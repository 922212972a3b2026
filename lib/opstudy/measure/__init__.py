"""Check and time variants in worker processes. Knows no particular operation, and draws nothing."""

import sys

from opstudy.errors import UsageError

if sys.platform == "win32":  # before the modules here import what Windows lacks
    raise UsageError("opstudy cannot measure on Windows itself: run it in WSL")
