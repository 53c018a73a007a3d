"""The arithmetic of a window: does a prompt fit, and how long may the reply be."""

import math
from typing import NamedTuple

from proxy.config.schema import ContextSettings
from proxy.config.values import LIMIT_FIELDS
from proxy.core.jsonio import Json

_ROOMY_OUTPUT = 4096
_SHARE_OF_ROOM_TO_USE = 0.9


def requested_limit(body: Json) -> int | None:
    """A negative limit means none."""
    for name in LIMIT_FIELDS:
        limit = body.get(name)
        if limit is not None and isinstance(limit, (int, float)) and 0 <= limit < math.inf:
            return int(limit)
    return None


def with_limit(body: Json, limit: int | None, field: str | None) -> Json:
    """The body with one spelling of the limit: `field`, or else the client's own."""
    uses_new_name = body.get("max_completion_tokens") is not None
    limited = body.copy()
    for name in LIMIT_FIELDS:
        limited.pop(name, None)
    if limit is not None:
        limited[field or ("max_completion_tokens" if uses_new_name else "max_tokens")] = limit
    return limited


class Count(NamedTuple):
    """A prompt's size. It is refused by `low`, and its reply is limited by `high`."""

    low: int
    tokens: int
    high: int
    estimated: bool = False

    @classmethod
    def exactly(cls, tokens: int) -> "Count":
        return cls(tokens, tokens, tokens)

    @classmethod
    def between(cls, low: int, high: int) -> "Count":
        return cls(max(low, 0), high, high)

    @property
    def is_exact(self) -> bool:
        return self.low == self.high and not self.estimated


class Budget:
    def __init__(self, cap: int, wanted: int | None, min_output: int, shared: bool = False) -> None:
        self.cap = cap
        self._min_output = min_output
        self.wanted = wanted  # the output limit, before the window has its say
        self.shared = shared  # the count also decides admission to a shared pool
        self.least_room = max(min(min_output, cap // 4, cap if wanted is None else wanted), 1)
        # What a backend should leave for the reply to be preferred.
        self.good_room = _ROOMY_OUTPUT if wanted is None else min(wanted, _ROOMY_OUTPUT)
        # What to set aside for a reply whose length is not known yet.
        self.likely_output = max(min(self.good_room, cap // 4), self.least_room)

    def with_cap(self, cap: int) -> "Budget":
        return Budget(cap, self.wanted, self._min_output, self.shared)

    def may_fit(self, count: Count) -> bool:
        return count.low + self.least_room <= self.cap

    def surely_fits(self, count: Count) -> bool:
        return count.high + self.least_room <= self.cap

    def is_roomy(self, count: Count) -> bool:
        return count.tokens + self.good_room <= self.cap

    def is_settled_by(self, count: Count) -> bool:
        """Whether a better count could change nothing that matters."""
        room = self.cap - count.high
        if room < self.least_room:
            return count.is_exact or not self.may_fit(count)
        if self.wanted is not None and self.wanted <= room and not self.shared:
            return True
        return room >= _SHARE_OF_ROOM_TO_USE * (self.cap - count.low)

    def is_ample_for(self, count: Count) -> bool:
        return count.high + self.least_room <= self.cap and self.is_settled_by(count)

    def output_limit(self, count: Count) -> int:
        room = max(self.cap - count.high, self.least_room)
        return room if self.wanted is None else min(self.wanted, room)

    def refusal_numbers(self, tokens: int) -> tuple[int, int]:
        """N and L for "N tokens > L maximum", which must stay true when only room is missing."""
        limit = self.cap if tokens > self.cap else self.cap - self.least_room
        return max(tokens, limit + 1), limit


def budget_for(cap: int, requested: int | None, settings: ContextSettings, shared: bool) -> Budget:
    most = settings.max_output
    wanted = requested if most is None else most if requested is None else min(requested, most)
    return Budget(cap, wanted, settings.min_output, shared)
