"""The figures that each worker takes once for a case, outside the timed blocks."""

import json
import pickle
from typing import Any

from opstudy.calling import calls, trees
from opstudy.calling.case import BuiltCase
from opstudy.calling.effects import Result
from opstudy.records import Traffic
from opstudy.timing import caches, memory, pages
from opstudy.timing.case import evictor


def traffic(case: BuiltCase) -> Traffic:
    case.announce("copy")
    if case.job.reads_all_input:
        bytes_read = trees.byte_count(calls.first_arguments(case.inputs.on_device))
    else:
        bytes_read = case.output_bytes
    moved = bytes_read + case.output_bytes
    return Traffic(moved, caches.copy_seconds(moved, case.device, case.has_tensors, evictor(case)))


def peak_bytes(case: BuiltCase, name: str) -> tuple[int | None, Result]:
    """Call a variant once. Return the memory that the call added at its highest, and the call's result."""
    peaks = []

    def run(arguments: tuple) -> Any:
        outputs = []
        peaks.append(memory.peak_bytes(lambda: outputs.append(case.call(name, arguments)), case.device))
        return outputs.pop()

    result = case.result_of(name, run)
    return peaks[0], result


def leaves_pages_unwritten(case: BuiltCase, name: str, peak_bytes: int | None) -> bool:
    """Return whether a variant's output has pages that are paid for later. A call that added them all has none."""
    if case.device.is_accelerator or case.output_bytes < pages.LEAST_BYTES:
        return False
    if peak_bytes is None or peak_bytes >= case.output_bytes:
        return False
    case.announce("call", name)
    return pages.are_left_unwritten(case.calls[name])


def probe(case: BuiltCase, name: str) -> Any:
    """Return what a variant's `probe` gives, as JSON would hold it, or None if the variant has no probe."""
    packed = case.job.variants[name].probe
    if not packed:
        return None
    case.announce("probe", name)
    call = case.calls[name]
    with call.mode():
        reading = pickle.loads(packed)(call.function, *call.arguments())
    return json.loads(json.dumps(reading))
