"""Offsets beyond 32 bits. They need about 9 GiB, so run them with OPSTUDY_TEST_HUGE=1."""

import os

import numpy as np
import pytest
import torch

from opstudy.kernels import cummax_values, safe_softmax, take_rows

pytestmark = pytest.mark.skipif(not os.environ.get("OPSTUDY_TEST_HUGE"), reason="set OPSTUDY_TEST_HUGE=1")
ELEMENTS = 2**31 + 2**20


@pytest.mark.parametrize(("shape", "dim"), [((-1, 512), 1), ((-1, 4096), 1), ((-1, 16, 256), 1)])
def test_softmax(shape, dim):
    x = torch.zeros(ELEMENTS, dtype=torch.bfloat16).view(shape)
    x[-1].normal_()
    torch.testing.assert_close(safe_softmax(x, dim)[-1], torch.softmax(x[-1:], dim)[0], rtol=0.01, atol=0)


@pytest.mark.parametrize(("shape", "dim"), [((-1,), 0), ((-1, 4096), 1), ((-1, 4096), 0)])
def test_cummax(shape, dim):
    x = torch.zeros(ELEMENTS, dtype=torch.int8)
    x[-8192:].random_(0, 100)
    ending = x[-8192:].view(shape)
    assert torch.equal(cummax_values(x.view(shape), dim)[-len(ending) :], ending.cummax(dim).values)


@pytest.mark.parametrize("order", "CF")
def test_take_rows(order):
    table = np.zeros((ELEMENTS // 4096, 4096), np.uint8, order=order)
    table[-1] = np.arange(4096) % 251
    assert (take_rows(table, [len(table) - 1] * 100) == table[-1]).all()
