import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from habana_frameworks.torch._card import card


@contextlib.contextmanager
def metric_localcontext(name: str) -> Iterator[SimpleNamespace]:
    assert name == "cpu_fallback"
    counts: dict[str, int] = {}
    card.fallback_counters.append(counts)
    try:
        yield SimpleNamespace(stats=lambda: [("TotalNumber", sum(counts.values())), ("FallbackOps", counts)])
    finally:
        card.fallback_counters.pop()
