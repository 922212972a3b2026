"""Take over an earlier run's timings, once the checks have run again and shown that nothing has changed.

`compare` calls `attempt.py`. Checking processes import `observer.py`, so nothing here may import pandas.
"""

from opstudy.errors import refuse_windows

refuse_windows()
