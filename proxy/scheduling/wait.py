"""How long a request has waited for a lease, and for what."""

from collections.abc import Callable
from typing import NamedTuple

from proxy.core.clock import Clock
from proxy.fleet.backend import Backend


class Obstacle(NamedTuple):
    """What keeps a request from going on. Both texts are for people."""

    reason: str
    awaited: str = ""  # If it waits for a card or a group, this names that and its holders.


class Wait:
    """The one account of a wait. Its request opens and ends it, and a queue fills it in.

    A start has a timeout of its own, so the time that goes on starting a server is kept apart from
    the time in the queue. Both figures can be read while the wait lasts.
    """

    # Most requests never enter a queue, and keep these values.
    ended = 0.0
    was_queued = False
    obstacle: Obstacle | None = None  # This is the latest, even if it has since gone.
    sleeper = ""  # It has counted on the machine of this backend to wake.
    _clock: Clock | None = None  # It is set only while the request is in a queue.
    _queued = _starting = _obstructed_until = 0.0
    _is_obstructed = False

    def __init__(self, began: float, on_sleeper: Callable[[], None] | None = None) -> None:
        self.began = began
        self._on_sleeper = on_sleeper

    def enter_queue(self, clock: Clock) -> None:
        self.was_queued = True
        self._clock = clock
        self._entered = clock()
        # These hold how long each backend had spent on starting, when the request came to it.
        self._own: dict[Backend, float] = {}
        self._others: dict[Backend, float] = {}

    def leave_queue(self, *, was_served: bool) -> None:
        if not was_served:
            self._obstructed_until = self.obstructed_until
        self._queued = self.queued
        self._starting = self.starting
        self._clock = None
        self._is_obstructed = False

    def end(self, now: float) -> None:
        self.ended = now
        self._on_sleeper = None  # The record outlives the reply that this refers to.

    def note_sleeper(self, backend: Backend) -> None:
        self.sleeper = backend.name
        if self._on_sleeper:
            self._on_sleeper()

    def watch_start_of(self, backend: Backend) -> None:
        """The request could go to this backend, so it would wait for a start there."""
        self._own.setdefault(backend, backend.lifecycle.seconds_starting)

    def wait_behind(self, other: Backend) -> None:
        """The other backend is loading on a card, or in a group, that this request needs."""
        if self._clock and other not in self._own:
            so_far = self._clock() - max(self._entered, other.lifecycle.phase_began)
            self._others.setdefault(other, other.lifecycle.seconds_starting - so_far)

    def note_obstacle(self, obstacle: Obstacle | None) -> None:
        if self._clock and (obstacle or self._is_obstructed):
            self._obstructed_until = self._clock()
        self._is_obstructed = obstacle is not None
        self.obstacle = obstacle or self.obstacle

    @property
    def queued(self) -> float:
        """Seconds that it has waited for a slot or a card."""
        if self._clock is None:
            return self._queued
        return self._queued + max(self._clock() - self._entered - self._starting_lately(), 0)

    @property
    def starting(self) -> float:
        """Seconds that it has waited for servers to start or wake."""
        return self._starting + self._starting_lately() if self._clock else self._starting

    @property
    def obstructed_until(self) -> float:
        return self._clock() if self._clock and self._is_obstructed else self._obstructed_until

    def _starting_lately(self) -> float:
        """Its own backends may start side by side, but those that it waits behind come first."""
        own = (backend.lifecycle.seconds_starting - then for backend, then in self._own.items())
        others = (
            backend.lifecycle.seconds_starting - then for backend, then in self._others.items()
        )
        return max(own, default=0.0) + sum(others)
