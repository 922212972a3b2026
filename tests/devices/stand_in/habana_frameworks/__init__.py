"""A stand-in for Intel Gaudi's plug-in, for tests. It computes on the CPU and simulates the rest.

STAND_IN_FOLDER   holds the card's lock and the log of events
STAND_IN_CARDS    how many cards there are; 1 by default
STAND_IN_TORCH    the torch that it was "built for"; any by default
"""

import importlib
import os

# Read once, as torch loads its plug-ins: setting it after `import torch` changes nothing.
IS_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"


def autoload() -> None:
    if not IS_LAZY:
        importlib.import_module("habana_frameworks.torch")
