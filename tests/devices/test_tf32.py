"""TF32 and device-side asserts: on a real card under `make test-device`, and otherwise on the STAND-IN for one.

The same tests serve both, so what is expected of a card cannot fall behind what opstudy says.
"""

import os
from pathlib import Path

import pytest
import torch

import opstudy
from opstudy.system import devices

DEVICE = os.environ.get("DEVICE", "")
HAS_CARD = DEVICE.startswith("cuda")
if DEVICE not in ("", "cpu") and not HAS_CARD:
    pytest.skip("TF32 is a matter of CUDA", allow_module_level=True)
pytestmark = pytest.mark.slow


def allow_tf32(*_):
    torch.backends.cuda.matmul.allow_tf32 = True


def compare(asserts, exact, rounds, **options):
    leaky = opstudy.Variant(exact, prepare=allow_tf32)
    variants = {"asserts": asserts, "exact": exact, "sets TF32": leaky, "cuDNN": rounds}
    return opstudy.compare(variants, preset="smoke", **options)


def on_the_card():
    def out_of_range(layer, x):
        return x[torch.tensor([99], device=x.device)]

    def in_float64(layer, x):
        return torch.nn.functional.conv2d(x.double(), layer.weight.double(), layer.bias.double()).float()

    def setup():
        return torch.nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)

    def convolve(layer, x):
        return layer(x)

    return compare(out_of_range, in_float64, convolve, setup=setup, reference=convolve, device=DEVICE)


def on_the_stand_in(patch):
    def launches():
        torch.cuda.kernel()
        return 1.0

    def rounds_to_tf32():
        return launches() + 1e-3 * torch.backends.cudnn.allow_tf32

    patch.syspath_prepend(Path(__file__).parent / "stand_in_cuda")
    patch.setattr(devices, "require", devices.require.__wrapped__)  # so that no later test remembers this card
    return compare(lambda: torch.cuda.fail_an_assert(), launches, rounds_to_tf32, reference=lambda: 1.0, device="cuda")


@pytest.fixture(scope="module")
def results():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):  # many containers set these
            patch.delenv(name, raising=False)
        return on_the_card() if HAS_CARD else on_the_stand_in(patch)


def test_a_device_side_assert_costs_only_its_own_row(results):
    assert list(results.summary.status[:2]) == ["crashed", "ok"], list(results.summary.message)


def test_tf32_is_recorded_and_cannot_leak_to_a_neighbour(results):
    assert "it ran apart from the others, since it changes the TF32 settings" in results.summary.message[2]
    assert results.experiments[0].facts["processes"]["0"]["tf32"] == {"matmul": False, "cudnn": True}


def test_an_error_that_tf32_caused_says_so(results):
    if HAS_CARD and results.summary.status[3] == "ok":
        pytest.skip("this card has no TF32, or cuDNN chose a method that does not round to it")
    assert "It is right with TF32 off" in results.summary.message[3]
