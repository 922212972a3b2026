"""Give a variant several of setup's inputs in turn, since a CPU learns the branches that one input takes."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opstudy.calling import calls, inputs, trees
from opstudy.calling.calls import Call
from opstudy.calling.case import BuiltCase
from opstudy.calling.inputs import Context
from opstudy.job import Task
from opstudy.spec import Pool

MOST_INPUTS = 512  # a Zen 5 core learnt all the branches of 21 inputs of 2,000 values, but not those of 64
_MOST_BYTES = 2**20  # for all of them, so that they stay in or near a core's own cache, and the calls stay warm


def other_inputs(context: Context, task: Task, count: int) -> list[tuple]:
    """Return what setup gives under other seeds: up to `count` inputs, as far as they are small.

    Call this before the case is built, since a setup may reset what it shares with the variants.
    """
    seeds = [(context.job.seed + number) % 2**32 for number in range(1, count + 1)]
    others: list[tuple] = []
    for arguments in _inputs(context, task, seeds):
        if len(others) == 1 and trees.fingerprint(arguments) == trees.fingerprint(others[0]):
            return []  # setup does not draw from the seeded generators
        others.append(arguments)
    return others


def copies(case: BuiltCase, count: int) -> list[tuple]:
    """Return inputs with the values of the case's own. They need as much cache as other inputs would."""
    return list(_inputs(case.context, case.task, [case.job.seed] * count))


def can_take(case: BuiltCase, others: list[tuple]) -> bool:
    """Return whether these inputs have the shapes of the case's own."""
    return all(_shapes(arguments) == _shapes(case.inputs.on_host) for arguments in others)


def seconds_for_one(case: BuiltCase, name: str) -> float:
    """Return how long it takes to make one more input for a variant."""
    if _prepares_its_input(case, name):
        return case.setup_seconds + (case.prepare_seconds[name] or 0)
    return case.setup_seconds


def call_on(case: BuiltCase, name: str, others: list[tuple]) -> Call:
    """Return a variant's call on its own input and these others in turn."""
    call = case.calls[name]
    argument_sets = list(call.argument_sets)
    for arguments in others:
        placed = case.place(arguments)
        prepared = case.prepare(name, placed).arguments if _prepares_its_input(case, name) else placed.on_device
        argument_sets += calls.argument_sets(prepared)
    return replace(call, argument_sets=argument_sets)


def _prepares_its_input(case: BuiltCase, name: str) -> bool:
    """Return whether a variant's prepare step gives new arguments. Any other step is done once, for all inputs."""
    prepared = case.prepare(name, case.inputs)
    return prepared.function is None and prepared.arguments is not case.inputs.on_device


def _inputs(context: Context, task: Task, seeds: Iterable[int]) -> Iterator[tuple]:
    for count, seed in enumerate(seeds, 2):  # the case's own input counts too
        try:
            arguments = inputs.set_up(context, task, None, seed)
        except Exception:  # it need not work under every seed
            return
        has_pool = any(isinstance(argument, Pool) for argument in arguments)
        if has_pool or count * _size(arguments) > _MOST_BYTES:
            return
        yield arguments


def _size(arguments: tuple) -> int:
    return sum(trees.byte_count(leaf) or sys.getsizeof(leaf) for leaf in trees.leaves(arguments))


def _shapes(arguments: tuple) -> list[object]:
    return [getattr(leaf, "shape", None) for leaf in trees.leaves(arguments)]
