"""A mean that follows change."""

from dataclasses import dataclass

_GUESS_WEIGHT = 0.25  # of one observation


@dataclass(slots=True)
class Average:
    value: float  # a guess, until something is added
    memory: int = 16  # about this many observations count
    count: int = 0

    def add(self, observed: float) -> None:
        self.count = min(self.count + 1, self.memory)
        self.value += (observed - self.value) / (self.count + _GUESS_WEIGHT)
