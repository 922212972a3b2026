"""The device that `make test DEVICE=...` names, or else the CPU. These test opstudy on it, not its kernels."""

import os

import pytest
import torch

import opstudy
from opstudy.errors import UsageError
from opstudy.system import devices

pytestmark = pytest.mark.slow

DEVICE = os.environ.get("DEVICE") or "cpu"
KIND = devices.parse(DEVICE)[0]
SIDE = 512 if KIND == "cpu" else 4096


@pytest.fixture(scope="module", params=["eager", "lazy"] if KIND == "hpu" else ["eager"])
def results(request):
    def where_it_ran(x):
        assert x.device.type == KIND
        assert x.stride() in [(SIDE, 1), (2,)], "the strides were lost"
        return x + 1

    def thirty_times_the_work(x):
        for _ in range(30 if x.ndim == 2 else 0):
            x = x @ x  # the identity, but no compiler can know that
        return x + 1

    try:
        devices.require(DEVICE, request.param)
    except UsageError as error:
        if "lazy mode needs" in str(error):
            pytest.skip(str(error))
        raise
    return opstudy.compare(
        {"add": where_it_ran, "products": thirty_times_the_work, "wrong": lambda x: x + 2},
        setup=lambda: torch.eye(SIDE),
        reference=lambda x: x + 1,
        edge_cases={
            "gaps": (torch.arange(8.0)[::2],),
            "float64": (torch.full((4,), 2**-30, dtype=torch.float64)[::2],),
        },
        device=DEVICE,
        hpu_mode=request.param,
        preset="smoke",
    )


def test_inputs_arrive_with_their_strides_and_outputs_are_judged(results):
    assert list(results.summary.status) == ["ok", "ok", "wrong"], results.summary.message.tolist()
    assert list(results.checks.query("edge_case == 'gaps'").status) == ["ok", "ok", "wrong"]


def test_the_work_is_timed_and_not_only_its_launch(results):
    # No device multiplies float32 matrices at 10^15 operations a second.
    assert results.summary.seconds[1] > 30 * 2 * SIDE**3 / 1e15


def test_float64_is_right_or_refused(results):
    (row,) = results.checks.query("edge_case == 'float64' and variant == 'add'").itertuples()
    assert row.status == "ok" or "does not hold float64" in row.message


def test_peak_memory_holds_the_output(results):
    if results.summary.peak_bytes.isna().all():
        pytest.skip("this device does not tell its peak memory")
    assert results.summary.peak_bytes[1] >= 0.5 * 4 * SIDE**2
