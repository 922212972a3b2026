"""Notice the operations that an accelerator hands to the CPU because it has no kernel for them."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager

_FALLBACK_WARNING = re.compile(r"operator '([\w:.]+?)(?:'| ?on the XPU).*fall(?:ing)? back|fallback from XPU")
_UNNAMED = "an unnamed operation"


def watch(device_kind: str) -> AbstractContextManager[list[str]]:
    """Return a context that yields a list. On leaving, the list names the operations that ran on the CPU."""
    if device_kind == "hpu":
        return _from_gaudi_metrics()
    if device_kind in ("mps", "xpu"):
        return _from_warnings()
    return contextlib.nullcontext([])


@contextlib.contextmanager
def _from_gaudi_metrics() -> Iterator[list[str]]:
    metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
    operations: list[str] = []
    with metrics.metric_localcontext("cpu_fallback") as metric:
        yield operations
    stats = dict(metric.stats())
    if stats.get("TotalNumber"):
        operations.extend(sorted(stats.get("FallbackOps") or [_UNNAMED]))  # a dict of names and counts


@contextlib.contextmanager
def _from_warnings() -> Iterator[list[str]]:
    """Read the fallbacks from torch's warnings. mps and xpu only warn, and by default only once in a process."""
    import torch

    operations: list[str] = []
    always_warned = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield operations
    finally:
        torch.set_warn_always(always_warned)
    matches = [_FALLBACK_WARNING.search(str(warning.message)) for warning in caught]
    operations.extend(sorted({match[1] or _UNNAMED for match in matches if match}))
