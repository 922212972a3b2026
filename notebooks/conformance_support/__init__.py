"""The cases of the conformance study, and what becomes of their checks. See docs/conformance.md.

Only `page` needs Jupyter, so it is not imported here.
"""

from conformance_support import repro
from conformance_support.calls import CALLS, Call
from conformance_support.cases import Case
from conformance_support.outcomes import classify, conclusion
from conformance_support.selection import as_options, select

__all__ = ["CALLS", "Call", "Case", "as_options", "classify", "conclusion", "repro", "select"]
