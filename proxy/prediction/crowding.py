"""Whether a prompt should wait, because it would push out conversations that are going on.

An engine drops what was used longest ago. When more conversations take turns than fit, each one
pushes out the next, and every prompt is read whole. It is faster to let some go on for a while.
"""

from typing import NamedTuple

from proxy.prediction.prefix_cache import CachedPrompt, PrefixCache

# A prompt may push others out once the last one to be read whole is this many readings ago.
_READINGS_APART = 2.5
_MOST_SKEW = 2  # An engine's speed changes that by at most this factor.
# Reading stalls the replies beside it, so it waits this many more for the engine to fall idle.
_READINGS_FOR_A_LULL = 3
# A prompt's place in line moves by this many times what it costs more, or less, than elsewhere.
_PLACES_MOVED = 20
_TOLERATED = 0.3  # It may push out this share of its own size.
_SMALL = 1 / 16  # A prompt that takes less than this share of the cache never waits.


class Arrival(NamedTuple):
    """One request at one cache. Sizes are in bytes."""

    size: int
    cached: float
    own: CachedPrompt | None  # This is its conversation's earlier prompt there.
    priority: int
    seconds_per_byte: float
    usual_turn: float  # the seconds of a reply and the pause after it
    is_busy: bool  # The engine is running other requests.
    typical: float  # This is the mean of the seconds for a byte, over the model's engines.

    @property
    def is_cold(self) -> bool:
        return 2 * self.cached < self.size

    @property
    def reading(self) -> float:
        return (self.size - self.cached) * self.seconds_per_byte

    @property
    def readings_apart(self) -> float:
        """Reading costs less on a fast engine, so a slow one keeps its conversations longer."""
        slowness = self.seconds_per_byte / self.typical
        return _READINGS_APART * min(max(slowness, 1 / _MOST_SKEW), _MOST_SKEW)

    @property
    def handicap(self) -> float:
        """It stands in this cache's line as if it had come so many seconds later.

        Long prompts then go to the engines that read fast, and a slow one holds more short ones.
        """
        return _PLACES_MOVED * self.size * (self.seconds_per_byte - self.typical)


class Line(NamedTuple):
    """Those who wait for room in one cache, as one request sees them."""

    ahead: int  # It is 0 for the request whose turn is next, and otherwise at most this many.
    top_priority: int


class Crowding(NamedTuple):
    wait: float  # Its turn comes after about this many seconds, if the engine is idle then.
    time_to_fill: float
    handicap: float


def time_to_fill(cache: PrefixCache, arrival: Arrival) -> float:
    """Keeping room for an idle conversation any longer would cost more than reading it again."""
    return (cache.room.bytes or 0) * arrival.seconds_per_byte


def _needs_room(cache: PrefixCache, arrival: Arrival) -> bool:
    return arrival.is_cold and arrival.size - arrival.cached >= _SMALL * (cache.room.bytes or 0)


def _turnover_for(cache: PrefixCache, arrival: Arrival) -> float:
    return cache.next_turnover + arrival.is_busy * _READINGS_FOR_A_LULL * arrival.reading


def must_wait(cache: PrefixCache, arrival: Arrival, line: Line, now: float) -> bool:
    room = cache.room.bytes
    uncached = arrival.size - arrival.cached
    if not room or not _needs_room(cache, arrival):
        return False
    if line.top_priority > arrival.priority:
        return True
    grace = time_to_fill(cache, arrival)
    # An engine that reads so fast would only stand idle while its conversations pause.
    if grace < arrival.usual_turn or (not line.ahead and now >= _turnover_for(cache, arrival)):
        return False
    wanted = sum(
        kept
        for entry, kept in cache.contents()
        if entry is not arrival.own and entry.priority >= arrival.priority
        if entry.wanted_until > now and now - entry.last_used < grace
    )
    return min(wanted + arrival.size - room, wanted, uncached) > _TOLERATED * arrival.size


def crowding(cache: PrefixCache, arrival: Arrival, line: Line, now: float) -> Crowding:
    """A lull usually comes early. If none does, the picker's limit on holding out ends the wait."""
    wait = max(cache.next_turnover - now, 0) + line.ahead * arrival.readings_apart * arrival.reading
    return Crowding(wait, time_to_fill(cache, arrival), arrival.handicap)


def next_turnover(cache: PrefixCache, arrival: Arrival, now: float) -> float:
    """Gives when the next prompt may push others out, now that this one has been let in."""
    if not _needs_room(cache, arrival):
        return cache.next_turnover
    due = max(cache.next_turnover, now) + arrival.readings_apart * arrival.reading
    return min(due, now + arrival.readings_apart * time_to_fill(cache, arrival))
