"""The arithmetic of a window: does a prompt fit, and how long may the reply be."""

from dataclasses import dataclass

from proxy.config.values import LIMIT_FIELDS
from proxy.jsonio import Json

_ROOMY_OUTPUT = 4096
_SHARE_OF_ROOM_TO_USE = 0.9


def requested_limit(body: Json) -> int | None:
    """A negative limit means none."""
    for name in LIMIT_FIELDS:
        limit = body.get(name)
        if isinstance(limit, int | float) and limit >= 0:
            return int(limit)
    return None


def with_limit(body: Json, limit: int | None, field: str | None) -> Json:
    """The body with one spelling of the limit: `field`, or else the client's own."""
    uses_new_name = body.get("max_completion_tokens") is not None
    limited = {key: value for key, value in body.items() if key not in LIMIT_FIELDS}
    if limit is not None:
        limited[field or ("max_completion_tokens" if uses_new_name else "max_tokens")] = limit
    return limited


@dataclass(frozen=True, slots=True)
class Count:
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


@dataclass(frozen=True, slots=True)
class Budget:
    cap: int
    wanted: int | None  # the output limit, before the window has its say
    min_output: int
    shared: bool = False  # the count also decides admission to a shared pool

    @property
    def least_room(self) -> int:
        wanted = self.cap if self.wanted is None else self.wanted
        return max(min(self.min_output, self.cap // 4, wanted), 1)

    @property
    def good_room(self) -> int:
        """What a backend should leave for the reply to be preferred."""
        return _ROOMY_OUTPUT if self.wanted is None else min(self.wanted, _ROOMY_OUTPUT)

    @property
    def likely_output(self) -> int:
        """What to set aside for a reply whose length is not known yet."""
        return max(min(self.good_room, self.cap // 4), self.least_room)

    def may_fit(self, count: Count) -> bool:
        return count.low + self.least_room <= self.cap

    def surely_fits(self, count: Count) -> bool:
        return count.high + self.least_room <= self.cap

    def is_roomy(self, count: Count) -> bool:
        return count.tokens + self.good_room <= self.cap

    def is_settled_by(self, count: Count) -> bool:
        """Whether a better count could change nothing that matters."""
        if count.is_exact or not self.may_fit(count):
            return True
        if not self.surely_fits(count):
            return False
        room = self.cap - count.high
        if room >= _SHARE_OF_ROOM_TO_USE * (self.cap - count.low):
            return True
        return not self.shared and self.wanted is not None and self.wanted <= room

    def output_limit(self, count: Count) -> int:
        room = max(self.cap - count.high, self.least_room)
        return room if self.wanted is None else min(self.wanted, room)

    def refusal_numbers(self, tokens: int) -> tuple[int, int]:
        """N and L for "N tokens > L maximum", which must stay true when only room is missing."""
        limit = self.cap if tokens > self.cap else self.cap - self.least_room
        return max(tokens, limit + 1), limit
