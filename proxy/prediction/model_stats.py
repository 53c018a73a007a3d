"""What one model's requests are usually like, wherever they go."""

import math
from dataclasses import dataclass, field

from proxy.prediction.average import Average
from proxy.prediction.speeds import Rates

MOST_TOKENS = 1 << 24  # Clients and engines can name numbers that no float holds.
_GUESSED_OUTPUT = 256
_SHORTEST_SAMPLE = 400  # A prompt of fewer bytes than this is mostly its template.
_GAPS_UNTIL_OVER = 4
_SHORTEST_GAP = 0.01


@dataclass
class ModelStats:
    tokens_per_byte: Average = field(default_factory=lambda: Average(0.25))
    # How many prompts go on from an earlier one, and after how many seconds.
    returning: Average = field(default_factory=lambda: Average(0.5, 32))
    gap: Average = field(default_factory=lambda: Average(30.0))
    # A few long pauses say nothing of most, so this is the mean of their logarithms.
    log_of_gap: Average = field(default_factory=lambda: Average(math.log(30.0), 32))
    has_a_tight_cache: bool = False  # Until one has overflowed, no request looks for room.
    # By the magnitude of a limit, this has the share that replies use. With no limit, it has
    # tokens.
    outputs: dict[int, Average] = field(default_factory=dict)
    any_output: float = _GUESSED_OUTPUT
    # These are the latest of any backend, and stand in for those that have none.
    rates: Rates | None = None
    seconds_served: float = 0.0

    def likely_output(self, limit: int | None) -> float:
        if known := self.outputs.get((limit or 0).bit_length()):
            return known.value * (limit or 1)
        return min(self.any_output, limit) if limit else self.any_output

    def note_reply(self, size: int, prompt: int, limit: int | None, output: int) -> None:
        if prompt and size >= _SHORTEST_SAMPLE:
            self.tokens_per_byte.add(prompt / size)
        magnitude = (limit or 0).bit_length()
        share = output / (limit or 1)
        if magnitude not in self.outputs:
            self.outputs[magnitude] = Average(share)
        self.outputs[magnitude].add(share)
        self.any_output = self.likely_output(limit)

    def note_gap(self, seconds: float) -> None:
        self.gap.add(seconds)
        self.log_of_gap.add(math.log(seconds + _SHORTEST_GAP))

    @property
    def usual_gap(self) -> float:
        """It is infinite if most prompts do not come back."""
        return math.exp(self.log_of_gap.value) if self.returning.value > 1 / 2 else math.inf

    @property
    def longest_gap(self) -> float:
        """After this long, a conversation is taken to be over."""
        return _GAPS_UNTIL_OVER * self.gap.value
