"""Say why a variant's values are wrong. An explanation is given only where another call has shown it."""

import contextlib
from collections.abc import Callable

from opstudy.calling.effects import Result
from opstudy.checking.answers import Answer
from opstudy.checking.reference import frozen_result
from opstudy.checking.tolerances import Leeway
from opstudy.system.devices import Device

TF32 = "It is right with TF32 off: turn that off in setup, or give it a tolerance"
WIDENING = (
    "It differs only because the reference gets its inputs in float64; without that widening, the two agree. "
    "If a default such as eps depends on the dtype, pass it explicitly"
)
_TO_TIME_IT = "To time it, give check= a function that tests what every draw must satisfy"
RANDOM = f"Its output is random, and it draws other numbers than the answer does from the same seed. {_TO_TIME_IT}"
UNSEEDED = f"Its output is random, or depends on earlier calls: the same input gave two results. {_TO_TIME_IT}"


def is_right_without_tf32(device: Device, answer: Answer, leeway: Leeway, call: Callable[[], Result]) -> bool:
    """Call again with TF32 off. cuDNN uses it by default, which fails float32's tolerance in right code too."""
    switches = device.tf32()
    if not any(switches.values()):
        return False
    device.set_tf32(dict.fromkeys(switches, False))
    try:
        return not answer.findings(call(), leeway).problem
    finally:
        device.set_tf32(switches)


def randomness(result: Result, seed: int, call_with_seed: Callable[[int], Result]) -> str:
    """Return RANDOM or UNSEEDED if further calls show that the output is random, and otherwise nothing."""
    with contextlib.suppress(Exception):  # it is wrong already
        first = Answer(frozen_result(result), "scaled")
        if first.findings(call_with_seed(seed ^ 1)).problem:
            return UNSEEDED if first.findings(call_with_seed(seed)).problem else RANDOM
    return ""
