"""A mean that follows change."""

from dataclasses import dataclass

_GUESS_WEIGHT = 0.25  # A guess weighs this much, where one observation weighs 1.


@dataclass(slots=True)
class Average:
    value: float  # It is a guess until something is added.
    memory: int = 16  # About this many observations count.
    count: int = 0

    def add(self, observed: float) -> None:
        self.count = min(self.count + 1, self.memory)
        self.value += (observed - self.value) / (self.count + _GUESS_WEIGHT)
