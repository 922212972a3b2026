"""One input to try."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opstudy.calling.trees import Change
from opstudy.checking.varying.data import Data, Place


@dataclass(frozen=True)
class Variation:
    kind: str  # one of `spec.VARIATIONS`
    phrase: str  # the words that follow "wrong for"
    data: Data
    made_up: tuple[Place, ...] = ()  # the slots that setup did not give like this
    layouts: Mapping[Place, Change] = field(default_factory=dict)  # give these arrays other strides
    upstream_layout: Change | None = None  # does that for the gradient that flows in
    other_weights: frozenset = frozenset()  # the keys of the weights that get other values
    calls: int = 1  # in a row, of which the last is judged
