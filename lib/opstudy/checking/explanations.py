"""Say why a variant's values are wrong. An explanation is given only where another call has shown it."""

import contextlib
import math
from collections.abc import Callable

from opstudy.calling.effects import Result
from opstudy.checking import new_memory
from opstudy.checking.answers import Answer
from opstudy.checking.reference import frozen_result
from opstudy.checking.tolerances import Leeway, Pair
from opstudy.system.devices import Device

TF32 = "It is right with TF32 off: turn that off in setup, or give it a tolerance"
UNWRITTEN = "It reads or returns memory that it never wrote: with NaN in all new memory, NaN comes out"
_TO_TIME_IT = "To time it, give check= a function that tests what every draw must satisfy"
RANDOM = f"Its output is random, and it draws other numbers than the answer does from the same seed. {_TO_TIME_IT}"
UNSEEDED = f"Its output is random, or depends on earlier calls: the same input gave two results. {_TO_TIME_IT}"


def is_right_without_tf32(device: Device, answer: Answer, leeway: Leeway, call: Callable[[], Result]) -> bool:
    """Call again with TF32 on, and then off. cuDNN uses it by default, which is too coarse for float32."""
    switches = device.tf32()
    if not any(switches.values()) or not answer.findings(call(), leeway).problem:
        return False
    device.set_tf32(dict.fromkeys(switches, False))
    try:
        return not answer.findings(call(), leeway).problem
    finally:
        device.set_tf32(switches)


def leaves_memory_unwritten(answer: Answer, result: Result, call: Callable[[], Result]) -> bool:
    """Return whether a result that was finite is no longer so when new memory is filled with NaN."""
    with contextlib.suppress(Exception):  # it is wrong already
        if all(math.isfinite(pair.largest_error()) for pair in answer.pairs(result)):
            with new_memory.filled_with_nan(like=result.output):
                return any(math.isinf(pair.largest_error()) for pair in answer.pairs(call()))
    return False


def tolerance_that_passes(failed: list[Pair]) -> str:
    """Name the least tolerance that would accept these pairs, rounded up to two digits."""
    needed = max(
        pair.tolerance_needed() if pair.is_numeric and pair.actual.dtype.kind in "fc" else 1 for pair in failed
    )
    if not 0 < needed < 0.99:
        return ""
    step = 10 ** (math.floor(math.log10(needed)) - 1)
    passing = math.ceil(needed / step) * step
    return f"A tolerance is a share of each value plus the output's RMS, and {passing:.2g} would pass"


def randomness(result: Result, seed: int, call_with_seed: Callable[[int], Result]) -> str:
    """Return RANDOM or UNSEEDED if further calls show that the output is random, and otherwise nothing."""
    with contextlib.suppress(Exception):  # it is wrong already
        first = Answer(frozen_result(result), "scaled")
        if first.findings(call_with_seed(seed ^ 1)).problem:
            return UNSEEDED if first.findings(call_with_seed(seed)).problem else RANDOM
    return ""
