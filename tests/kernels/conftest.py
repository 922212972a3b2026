from collections.abc import Callable, Iterator

import pytest
import torch

from opstudy.kernels._threads import stall_guard


@pytest.fixture
def set_threads(monkeypatch) -> Iterator[Callable[[int], None]]:
    monkeypatch.setattr(stall_guard, "_LONGEST_PAUSE", 0)  # or a busy machine would leave the threads untested
    monkeypatch.setattr(stall_guard, "_resume_at", 0)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
