"""An input on which some variants are right, and all the variations that start from it."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from opstudy.calling import arrays, trees
from opstudy.calling.effects import Result
from opstudy.checking.answers import Answer
from opstudy.checking.tolerances import Leeway
from opstudy.checking.varying import sizes, strides
from opstudy.checking.varying.caller import Caller
from opstudy.checking.varying.data import Data
from opstudy.checking.varying.properties import Properties
from opstudy.checking.varying.sizes import Sizes
from opstudy.checking.varying.trial import Trial
from opstudy.checking.varying.values import Values
from opstudy.checking.varying.variation import Variation
from opstudy.spec import VARIATIONS

_CALLS_IN_A_ROW = 5
_SLOWEST_SETUP = 0.5  # seconds, for it to be called with other sizes
_TOLERANCE_FOR_A_BATCH = 0.01


class Base:
    def __init__(self, caller: Caller, trial: Trial, properties: Properties, original_sizes: Sizes) -> None:
        assert trial.answer
        self.data = trial.variation.data
        self.standard = trial.as_standard()
        self.sizes = original_sizes
        self.values = Values(self.data, properties, caller.job.seed)
        self._caller = caller
        self._result = trial.answer.result
        self._properties = properties

    def variations(self, kinds: Sequence[str], given_up: Container[str]) -> Iterator[Variation]:
        """Yield the first of each kind, then the second, and so on. NaN comes last, since it can fail nothing.

        No more are made of a kind once the caller has added it to `given_up`.
        """

        def stream(kind: str) -> Iterator[Variation]:
            for variation in self._of_kind(kind):
                yield variation
                if kind in given_up:
                    return

        streams = [stream(kind) for kind in kinds if kind != "nan"]
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*streams))
        in_order: Iterator[Variation] = filter(None, in_turns)
        if "nan" in kinds:
            in_order = itertools.chain(in_order, stream("nan"))
        seen = {_fingerprint(self.data)}
        for variation in in_order:
            if variation.data is not self.data:
                fingerprint = _fingerprint(variation.data)
                if fingerprint in seen:
                    continue
                seen.add(fingerprint)
            yield variation

    def admits(self, trial: Trial) -> bool:
        """Return whether a variation counts. A leading dim does only if the standard takes it for a batch."""
        if not trial.answer or trial.variation.kind != "dims":
            return bool(trial.answer)
        with contextlib.suppress(IndexError):
            first = trees.rebuilt(trial.answer.result.output, lambda leaf: leaf[0] if arrays.is_native(leaf) else leaf)
            expected = Answer(Result(self._result.output), "scaled")
            return not expected.findings(Result(first), Leeway(tolerance=_TOLERANCE_FOR_A_BATCH)).problem
        return False

    def _of_kind(self, kind: str) -> Iterable[Variation]:
        values = self.values
        makers: dict[str, Callable[[], Iterable[Variation]]] = {
            "memory": lambda: [Variation("memory", VARIATIONS["memory"], self.data)],
            "sizes": self._other_sizes,
            "weights": self._other_weights,
            "strides": lambda: strides.variations(self.data, backward=self._caller.job.backward),
            "large": values.large,
            "signs": values.signs,
            "shifted": values.shifted,
            "tiny": values.tiny,
            "zeros": values.zeros,
            "booleans": values.booleans,
            "integers": values.integers,
            "ties": values.ties,
            "dims": lambda: sizes.with_leading_dim(self.data, self._properties),
            "calls": self._several_calls,
            "nan": values.not_finite,
        }
        return makers[kind]()

    def _other_sizes(self) -> Iterator[Variation]:
        for data in itertools.islice(self.sizes.cuts(), 1):
            yield Variation("sizes", VARIATIONS["sizes"], data, tuple(data.slots))
        from_setup = self._from_setup()
        yield from itertools.islice(from_setup, 1)
        yield from self.sizes.variations(self.data)
        yield from from_setup

    def _from_setup(self) -> Iterator[Variation]:
        if self._caller.setup_seconds > _SLOWEST_SETUP:
            return
        for case in sizes.neighbours(self._caller.case, self._caller.original.size):
            try:
                data = self._caller.set_up(case)
            except Exception:  # setup need not take every size
                continue
            yield Variation("sizes", VARIATIONS["sizes"], data)

    def _other_weights(self) -> Iterator[Variation]:
        constants = self._caller.standards_weights.constants
        if constants:
            yield Variation("weights", VARIATIONS["weights"], self.data, other_weights=constants)
        # Zeros that a call changes may be meant as room for its output.
        yield from self.values.constants(with_zeros=not self._result.changed)

    def _several_calls(self) -> Iterator[Variation]:
        if self._result.changed:
            yield Variation("calls", VARIATIONS["calls"], self.data, calls=_CALLS_IN_A_ROW)


def _fingerprint(data: Data) -> int:
    leaves: list[Any] = [leaf for leaf in data.leaves.values() if not callable(leaf)]
    return trees.fingerprint(tuple(leaves))
