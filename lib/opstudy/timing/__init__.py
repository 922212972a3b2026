"""Measure how long a call takes. This package knows nothing of processes or of references."""

from opstudy.errors import refuse_windows

refuse_windows()
