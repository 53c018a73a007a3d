"""One target as it stands, in the few numbers from which any request's time there follows."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class TieBreak(NamedTuple):
    """What decides between equals. Less is better, in this order."""

    is_full: bool = False
    is_unloaded: bool = False
    load: float = 0.0
    lack_of_vram: int = 1  # the free bytes, negated, so that no reading ranks after every reading
    last_picked: int = 0
    is_unavailable: bool = False  # It is not up, or not enabled.


class Prediction(NamedTuple):
    """The parts of one request's predicted time, in seconds."""

    wait: float  # for a slot
    load: float
    prefill: float
    decode: float
    # Others lose this much, by having their prompts pushed out of the cache or being held up.
    to_others: float


@dataclass(slots=True)
class LoadSnapshot:
    tie_break: TieBreak
    # This is the turn at which it was last picked. It is infinite unless it is idle and ready.
    idle_since: float
    frees_at: float  # 0 while it has a free slot
    loaded_at: float  # 0 unless it is being started
    load: float  # the seconds of a load that has yet to begin
    per_request: float
    per_prompt_token: float
    per_output_token: float
    backlog_ends_at: float
    backlog_share: float  # One more request would lose this share of the time until then.
    # These say what one more request's tokens would cost all of the requests beside it.
    others_per_prompt_token: float
    others_per_output_token: float
    prompts_at_stake: float
    bytes_at_stake: float

    def predict(
        self, size: int, cached: float | None, tokens_per_byte: float, output: float, now: float
    ) -> tuple[float, float, float, float, float]:
        """The fields of a Prediction. `size` and `cached` are in bytes.

        `cached` is None where caches are to be ignored.
        """
        uncached = tokens_per_byte * (size - (cached or 0))
        wait = 0.0
        load = self.load
        prefill = self.per_request + self.per_prompt_token * uncached
        to_others = self.others_per_prompt_token * uncached + self.others_per_output_token * output
        if self.frees_at:
            wait = time_until(self.frees_at, now)
        elif self.backlog_ends_at > now:
            prefill += self.backlog_share * (self.backlog_ends_at - now)
        if self.loaded_at:
            load = time_until(self.loaded_at, now)
        if self.bytes_at_stake and cached is not None:  # What they share with this prompt stays.
            lost = max(self.bytes_at_stake - self.prompts_at_stake * cached, 0)
            to_others += self.per_prompt_token * tokens_per_byte * lost
        return wait, load, prefill, self.per_output_token * output, to_others


def totals_on(
    snapshots: list[LoadSnapshot],
    size: int,
    cached: Literal[0] | None,
    tokens_per_byte: float,
    output: float,
    now: float,
) -> list[float]:
    """The sum of each one's prediction. In a large fleet most are quiet, and need few terms."""
    prompt = tokens_per_byte * size
    return [
        sum(each.predict(size, cached, tokens_per_byte, output, now))
        if each.frees_at or each.loaded_at or each.bytes_at_stake or each.backlog_ends_at > now
        else each.load
        + each.per_request
        + (each.per_prompt_token + each.others_per_prompt_token) * prompt
        + (each.per_output_token + each.others_per_output_token) * output
        for each in snapshots
    ]


def time_until(due: float, now: float) -> float:
    """The longer something is overdue, the longer it is likely to go on."""
    return due - now if due > now else (now - due) / 2
