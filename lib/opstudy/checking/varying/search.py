"""Try the variations of one case on some variants, until each has failed one or has been through them all.

Most variations start from a base: the smallest cut of the user's input on which a variant is right.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace

from opstudy.calling.inputs import Context
from opstudy.checking.varying import literals
from opstudy.checking.varying.base import Base
from opstudy.checking.varying.caller import Caller
from opstudy.checking.varying.controls import Controls
from opstudy.checking.varying.data import Data
from opstudy.checking.varying.properties import Properties
from opstudy.checking.varying.shrinking import Shrinker
from opstudy.checking.varying.sizes import Sizes
from opstudy.checking.varying.trial import Standard, Trial, Verdict
from opstudy.checking.varying.variation import Variation
from opstudy.job import Task
from opstudy.records import Trying, Varied
from opstudy.spec import VARIATIONS
from opstudy.system import clock

SECONDS_FOR_A_VARIANT = 5  # with its standard's calls. After that it gets no further variation
_SECONDS_FOR_SHRINKING = 2
_MOST_VALUES_UNCUT = 2**24
_MOST_BYTES_WIDENED = 2**26  # of weights, which would be converted for every call
_CLEAR_SEVERITY = 0.1  # shrinking keeps the error this large, so that nobody takes it for rounding

_TOO_SLOW = "its calls take too long"
_NO_BASE = "no input could be made on which it is right to begin with"
_UNCOMPILED = "it was varied without torch.compile, which would take seconds for each input"

Reports = Iterator[Trying | Varied]


class Search:
    """Making one runs the user's setup."""

    def __init__(self, context: Context, task: Task, kinds: Collection[str]) -> None:
        self._caller = Caller(context, task)
        self._kinds = [kind for kind in VARIATIONS if kind in kinds]
        self._properties = Properties(self._caller.original)
        self._sizes = Sizes(self._caller.original, self._properties)
        self._seconds: Counter[str] = Counter()  # by variant

    def run(self, names: Sequence[str]) -> Reports:
        """Yield what is about to be called, so that a crash can be blamed, and what came of each variation."""
        waiting = list(names)
        on_original: Trial | None = None
        for data, widens in itertools.product(self._inputs_for_a_base(), self._precisions()):
            candidates = [name for name in waiting if self._has_time(name)]
            if not candidates:
                break
            trial = yield from self._trial(Variation("sizes", VARIATIONS["sizes"], data), Standard(widens), candidates)
            if not trial.answer or trial.answer.is_blank:
                continue
            if data is self._caller.original:
                on_original = trial
            passed = []
            for name in candidates:
                verdict = yield from self._verdict(trial, name, fills_memory=False)
                if verdict.status == "ok":
                    passed.append(name)
            if passed:
                waiting = [name for name in waiting if name not in passed]
                yield from self._vary(Base(self._caller, trial, self._properties, self._sizes), passed)
        for name in waiting:
            yield from self._without_base(name, on_original)

    def _inputs_for_a_base(self) -> Iterator[Data]:
        if "sizes" in self._kinds:
            yield from self._sizes.cuts()
        if self._caller.original.size <= _MOST_VALUES_UNCUT:
            yield self._caller.original

    def _precisions(self) -> list[bool]:
        """Return whether to widen the standard to float64, in the order of preference."""
        return [True, False] if self._caller.standards_weights.byte_count <= _MOST_BYTES_WIDENED else [False]

    def _without_base(self, name: str, on_original: Trial | None) -> Reports:
        """A variant that passed its check and now fails on the same input may return memory that it never wrote."""
        if on_original and "memory" in self._kinds and self._has_time(name):
            verdict = yield from self._verdict(on_original, name, fills_memory=True)
            if verdict.status == "wrong" and math.isinf(verdict.severity):
                found = self._varied(name, on_original, verdict)
                yield replace(found, kind="memory", phrase=VARIATIONS["memory"], code="")
                return
        yield from self._left_out(name, self._kinds, _NO_BASE if self._has_time(name) else _TOO_SLOW)

    def _vary(self, base: Base, names: list[str]) -> Reports:
        controls = Controls(self._caller, base)
        unbroken = list(names)
        given_up: set[str] = set()
        for variation in base.variations(self._kinds, given_up):
            in_time = [name for name in unbroken if self._has_time(name)]
            if not in_time:  # one variation is enough to report that its kind was left out
                given_up.add(variation.kind)
            for name in unbroken:
                if name not in in_time:
                    yield from self._left_out(name, [variation.kind], _TOO_SLOW)
            broken = yield from self._try_on_all(base, controls, variation, in_time)
            unbroken = [name for name in unbroken if name not in broken]
            if not unbroken:
                return
            yield Trying("sizes", VARIATIONS["sizes"], None)  # making the next variation may call setup

    def _try_on_all(
        self, base: Base, controls: Controls, variation: Variation, names: list[str]
    ) -> Generator[Trying | Varied, None, list[str]]:
        """Yield what comes of one variation, and return the variants that it breaks."""
        broken: list[str] = []
        if names:
            trial = yield from self._trial(variation, base.standard, names)
            if base.admits(trial):
                for name in names:
                    is_broken = yield from self._try(base, controls, trial, name)
                    broken += [name] if is_broken else []
        return broken

    def _try(self, base: Base, controls: Controls, trial: Trial, name: str) -> Generator[Trying | Varied, None, bool]:
        """Yield what comes of one variation for one variant, and return whether it breaks the variant."""
        verdict = yield from self._verdict_unless_unlike(trial, name)
        if verdict.status == "wrong":
            with self._timing([name]):
                verdict = controls.excuse(trial, name) or verdict
        yield self._varied(name, trial, verdict)
        if verdict.status == "wrong":
            yield from self._shrunk(controls, base, name, trial.variation, verdict)
        return verdict.status == "wrong"

    def _verdict_unless_unlike(self, trial: Trial, name: str) -> Generator[Trying, None, Verdict]:
        caller = self._caller
        if trial.variation.other_weights and not caller.weights_of(name).can_change_with(caller.standards_weights):
            return Verdict("left out", "its weights are not those of the reference or the baseline")
        fills_memory = "memory" in self._kinds
        return (yield from self._verdict(trial, name, fills_memory=fills_memory))

    def _trial(
        self, variation: Variation, standard: Standard, names: Collection[str]
    ) -> Generator[Trying, None, Trial]:
        yield Trying(variation.kind, variation.phrase, None)
        with self._timing(names):
            return Trial(self._caller, variation, standard)

    def _verdict(self, trial: Trial, name: str, *, fills_memory: bool) -> Generator[Trying, None, Verdict]:
        yield Trying(trial.variation.kind, trial.variation.phrase, name, trial.input_text)
        with self._timing([name]):
            return trial.verdict(name, fills_memory=fills_memory)

    def _shrunk(self, controls: Controls, base: Base, name: str, variation: Variation, verdict: Verdict) -> Reports:
        """Yield the failure again on a smaller input, and then on a rounder one, if the full check confirms them."""
        deadline = clock.now() + _SECONDS_FOR_SHRINKING
        least_severity = (
            verdict.severity if math.isinf(verdict.severity) else min(verdict.severity / 2, _CLEAR_SEVERITY)
        )
        fills_memory = "memory" in self._kinds

        def still_fails(candidate: Variation) -> bool:
            trial = Trial(self._caller, candidate, base.standard) if clock.now() < deadline else None
            if not trial or not trial.answer:
                return False
            rough = trial.verdict(name, fills_memory=fills_memory, is_rough=True)
            return rough.status == "wrong" and rough.severity >= least_severity

        if not self._has_time(name) or controls.relied_on(name, base.data.slots):
            return
        has_base_shapes = variation.kind not in ("sizes", "dims")
        shrinker = Shrinker(variation, base.data if has_base_shapes else None, self._properties, still_fails)
        for step in (shrinker.cut, shrinker.round):
            step()
            trial = Trial(self._caller, shrinker.variation, base.standard)
            if trial.answer and (smaller := trial.verdict(name, fills_memory=fills_memory)).status == "wrong":
                yield self._varied(name, trial, smaller)

    def _varied(self, name: str, trial: Trial, verdict: Verdict) -> Varied:
        variation = trial.variation
        varied = Varied(name, variation.kind, variation.phrase, verdict.status, verdict.problem)
        if verdict.status == "differs" and variation.kind == "nan":
            return replace(varied, message=f"for {variation.phrase}, {self._difference(name, verdict)}")
        if verdict.status == "ok" and self._caller.is_left_uncompiled(name, variation):
            return replace(varied, message=_UNCOMPILED)
        if verdict.status != "wrong":
            return varied
        given = f"for {trial.input_text}, " if trial.input_text else ""
        return replace(
            varied,
            message=given + self._difference(name, verdict),
            checked_against=self._caller.source,
            was_widened=trial.standard.widens,
            input=trial.input_text,
            expected=verdict.difference.expected if verdict.difference else "",
            actual=verdict.difference.actual if verdict.difference else "",
            code=literals.code(variation),
        )

    def _difference(self, name: str, verdict: Verdict) -> str:
        """Say what the variant gave. Without a reference, nothing shows that the baseline is the one that is right."""
        job, difference = self._caller.job, verdict.difference
        witness = "" if job.reference or name == job.baseline else f", going by {job.baseline}"
        if not difference or not difference.actual:
            return verdict.problem + witness
        place = f" ({difference.place})" if difference.place else ""
        return f"it gives {difference.actual}{place}, and {difference.expected} is due{witness}"

    def _left_out(self, name: str, kinds: Sequence[str], reason: str) -> Reports:
        for kind in kinds:
            yield Varied(name, kind, VARIATIONS[kind], "left out", reason)

    def _has_time(self, name: str) -> bool:
        return self._seconds[name] < SECONDS_FOR_A_VARIANT

    @contextlib.contextmanager
    def _timing(self, names: Collection[str]) -> Iterator[None]:
        start = clock.now()
        yield
        self._seconds.update(dict.fromkeys(names, clock.now() - start))
